"""Byte counts as people write them."""

import re
from decimal import Decimal

_PREFIXES = "KMGTP"
_SIZE = re.compile(rf"(\d+(?:_\d+)*(?:\.\d+)?(?:E\+?\d\d?)?)\s*(?:([{_PREFIXES}])(I)?)?B?", re.ASCII)
_MIN_CAPACITY_WITHOUT_UNIT = 1 << 20


def parse_size(text: str) -> int:
    """Read `4096`, `8GiB`, `8Gi` or `1.5 GB`. Units with an `i` are powers of 1024, the others of 1000."""
    match = _SIZE.fullmatch(" ".join(text.split()).upper())
    if match is None:
        raise ValueError(f"{text!r} is not a size; write it like 4096, 512MiB or 1.5GB")
    number, prefix, binary = match.groups()
    unit_bytes = (1024 if binary else 1000) ** (_PREFIXES.index(prefix) + 1) if prefix else 1
    # 1.000 is a thousand in much of the world, so it does not pass for a whole number.
    if unit_bytes == 1 and (Decimal(number) != int(Decimal(number)) or number.endswith(".000")):
        raise ValueError(f"{text!r} is not a whole number of bytes; add a unit, as in 1.5GiB")
    return int(Decimal(number) * unit_bytes)


def parse_capacity(text: str) -> int:
    """Like `parse_size`, for the size of a store. Whoever types 250 or 8192 for one has left out the unit."""
    num_bytes = parse_size(text)
    if 0 < num_bytes < _MIN_CAPACITY_WITHOUT_UNIT and text.strip()[-1].isdigit():
        raise ValueError(
            f"{text!r} would be only {num_bytes} bytes; add a unit, as in {num_bytes}MiB or {num_bytes}GiB"
        )
    return num_bytes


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
