"""The lines of a JSON Lines file or folder, however it was saved."""

import codecs
import gzip
import io
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

MAX_LINE_CHARS = 64 << 20
_GZIP_MAGIC = b"\x1f\x8b"
# UTF-32's marks come first, since one of them begins with UTF-16's.
_ENCODING_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Joined files have a byte-order mark in the middle, DOS ends a file with Ctrl-Z, and a crash can leave zeros.
_PADDING = " \t\n\ufeff\xa0\x1a\x00"


class Line(NamedTuple):
    path: Path
    number: int
    text: str
    # False for a file's last line if no line break follows, so that it may have been cut short.
    is_ended: bool

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.number}"


def read_lines(path: Path, warn: Callable[[str], None]) -> Iterator[Line]:
    """The lines that are not blank. A folder's `*.jsonl` and `*.jsonl.gz` files are read in order of name."""
    try:
        for file_path in _files(path):
            yield from _read_file(file_path, warn)
    except OSError as error:
        raise ValueError(f"cannot read {error.filename or path}: {error.strerror or error}") from None


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.iterdir() if file.name.endswith((".jsonl", ".jsonl.gz")))
    files = [file for file in files if not file.name.startswith(".")]
    if not files:
        raise ValueError(f"{path} holds no .jsonl or .jsonl.gz file")
    return [file for file in files if file.name.startswith("events-")] or files


def _read_file(path: Path, warn: Callable[[str], None]) -> Iterator[Line]:
    number = 0
    try:
        with ExitStack() as stack:
            file = _open_text(path, stack)
            while text := file.readline(MAX_LINE_CHARS + 1):
                number += 1
                if len(text) > MAX_LINE_CHARS:
                    raise ValueError(f"{path}, line {number}: longer than {MAX_LINE_CHARS} characters")
                if stripped := text.strip(_PADDING):
                    yield Line(path, number, stripped, text.endswith("\n"))
    except EOFError:
        warn(f"{path}, line {number + 1}: the gzip stream is cut short, so the rest is left out")
    except (zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path}, line {number + 1}: damaged gzip data ({error})") from None


def _open_text(path: Path, stack: ExitStack) -> io.TextIOWrapper:
    # Peeking, unlike seeking, also works on a pipe.
    binary: Any = stack.enter_context(path.open("rb"))
    if binary.peek(2).startswith(_GZIP_MAGIC):
        binary = stack.enter_context(gzip.GzipFile(fileobj=binary))
    head = binary.peek(4)[:4]
    unmarked = "utf-16-le" if head[1::2] == b"\0\0" else "utf-16-be" if head[::2] == b"\0\0" else "utf-8"
    encoding = next((name for mark, name in _ENCODING_BY_MARK.items() if head.startswith(mark)), unmarked)
    # Escaping keeps names in a legacy encoding distinct.
    return stack.enter_context(io.TextIOWrapper(binary, encoding, errors="backslashreplace"))
