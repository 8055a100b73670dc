"""Small files that people write, as text."""

import codecs
import sys
from pathlib import Path


def read_text_file(path: Path | None, max_bytes: int = 1 << 20) -> str:
    """Read UTF-8, or UTF-16 with a byte-order mark as PowerShell saves it. None is standard input."""
    name = name_of_file(path)
    try:
        with open(path or sys.stdin.fileno(), "rb", closefd=path is not None) as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > max_bytes:
        raise ValueError(f"{name} is larger than {max_bytes} bytes")
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None


def name_of_file(path: Path | None) -> str:
    return str(path or "standard input")
