"""Files that people write, as text."""

import io
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

import webencodings

SAVE_AS_UTF_8 = "is not UTF-8, or UTF-16 with a byte-order mark; save it as UTF-8"


def decode(chunks: Iterable[bytes], name: str) -> Iterator[str]:
    """UTF-8, or UTF-16 with a byte-order mark as PowerShell saves it, in pieces whose line breaks are all `\\n`."""
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        for text in webencodings.iter_decode(chunks, "utf-8", errors="strict")[0]:
            yield newlines.decode(text)
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} {SAVE_AS_UTF_8} ({error.reason}: {error.object[error.start]:#04x})") from None
    yield newlines.decode("", final=True)


def read_text_file(path: Path | None, max_bytes: int = 1 << 20) -> str:
    """None is standard input."""
    name = name_of_file(path)
    try:
        with open(path or sys.stdin.fileno(), "rb", closefd=path is not None) as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > max_bytes:
        raise ValueError(f"{name} is larger than {max_bytes} bytes")
    text = "".join(decode([data], name))
    if "\0" in text:
        raise ValueError(f"{name} {SAVE_AS_UTF_8}")
    return text


def name_of_file(path: Path | None) -> str:
    return str(path or "standard input")
