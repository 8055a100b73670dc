"""The files of a trace, and their text."""

import gzip
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from kvcluster._core.settings.text import decode

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES = 1 << 18


def trace_files(path: Path, warn: Callable[[str], None]) -> list[Path]:
    """The file itself, or a folder's traces in order of name."""
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.iterdir() if not file.name.startswith("."))
    jsonl = [file for file in files if file.name.lower().endswith((".jsonl", ".jsonl.gz"))]
    json = [file for file in files if file.name.lower().endswith((".json", ".json.gz")) and file.name != "config.json"]
    if event_log := [file for file in jsonl if file.name.startswith("events-")]:
        return event_log
    if not (jsonl or json):
        raise ValueError(f"{path} holds no .jsonl or .json file, plain or gzipped")
    # Beside JSON Lines, a .json file is as likely to be a report as a trace.
    if jsonl and json:
        warn(f"only the .jsonl files of {path} are read, and not {', '.join(file.name for file in json):.200}")
    return jsonl or json


def read_text(path: Path, warn: Callable[[str], None]) -> Iterator[str]:
    """A plain or gzipped file's text, in pieces."""
    is_all_read = False

    def chunks() -> Iterator[bytes]:
        nonlocal is_all_read
        yield from _read_bytes(path, warn)
        is_all_read = True

    try:
        yield from decode(chunks(), str(path))
    except ValueError:
        # A log that is being written can end inside a character. The record that has it is reported as cut short.
        if not is_all_read:
            raise


def _read_bytes(path: Path, warn: Callable[[str], None]) -> Iterator[bytes]:
    try:
        with ExitStack() as stack:
            file: Any = stack.enter_context(path.open("rb"))
            # Peeking, unlike seeking, also works on a pipe.
            if file.peek(2).startswith(_GZIP_MAGIC):
                file = stack.enter_context(gzip.GzipFile(fileobj=file))
            while chunk := file.read1(_CHUNK_BYTES):
                yield chunk
    except EOFError:
        warn(f"{path}: the gzip stream is cut short, so the rest is left out")
    except (zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"{path}: damaged gzip data ({error})") from None
