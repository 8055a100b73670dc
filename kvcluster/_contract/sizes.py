"""Byte counts as people write them."""

import re
from decimal import Decimal

_PREFIXES = "KMGTP"
_SIZE = re.compile(rf"(\d+(?:_\d+)*(?:\.\d+)?)\s*(?:([{_PREFIXES}])(I)?)?B?", re.ASCII)


def parse_size(text: str) -> int:
    """Read `4096`, `8GiB`, `8Gi` or `1.5 GB`. Units with an `i` are powers of 1024, the others of 1000."""
    match = _SIZE.fullmatch(" ".join(text.split()).upper())
    if match is None:
        raise ValueError(f"{text!r} is not a size; write it like 4096, 512MiB or 1.5GB")
    number, prefix, binary = match.groups()
    unit_bytes = (1024 if binary else 1000) ** (_PREFIXES.index(prefix) + 1) if prefix else 1
    if unit_bytes == 1 and "." in number:
        raise ValueError(f"{text!r} is not a whole number of bytes; add a unit, as in 1.5GiB")
    return int(Decimal(number) * unit_bytes)


def format_size(num_bytes: float) -> str:
    unit = "B"
    for prefix in _PREFIXES:
        if abs(num_bytes) < 1024:
            break
        num_bytes /= 1024
        unit = f"{prefix}iB"
    return f"{num_bytes:.4g} {unit}"


def granule_bytes(memory_bytes: int) -> int:
    """The unit in which a pool of this size allocates: 64 bytes, or what keeps it to 2**26 units."""
    return max(64, 1 << ((memory_bytes - 1) >> 26).bit_length())
