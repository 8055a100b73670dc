"""The text of each record in a trace, which is JSON Lines, a JSON array, or objects indented as `jq` prints them."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from kvcluster._optimizer.files import read_text, trace_files

MAX_ENTRY_CHARS = 64 << 20
# Joined files have a byte-order mark in the middle, DOS ends a file with Ctrl-Z, and a crash can leave zeros.
_PADDING = " \t\n\ufeff\xa0\x1a\x00"
_BETWEEN_OBJECTS = re.compile(f"[{_PADDING},\\[\\]]*")
_NOT_JSON_LINES = re.compile(r"\[|\{[ \t]*\n")
# The longest token that is invalid until it is complete is an escaped pair of surrogates.
_MAX_TOKEN_CHARS = 12


class Entry(NamedTuple):
    path: Path
    # What `number` counts: "line" or "record".
    unit: str
    number: int
    text: str
    # False for a file's last line if no line break follows, so that it may have been cut short.
    is_ended: bool = True

    @property
    def place(self) -> str:
        return f"{self.path}, {self.unit} {self.number}"


def read_entries(path: Path, warn: Callable[[str], None]) -> Iterator[Entry]:
    try:
        for file in trace_files(path, warn):
            pieces, head = read_text(file, warn), ""
            while len(head.lstrip(_PADDING)) < 2 and len(head) < 1 << 20 and (piece := next(pieces, None)) is not None:
                head += piece
            pieces = chain([head], pieces)
            yield from (
                _objects(file, pieces, warn) if _NOT_JSON_LINES.match(head.lstrip(_PADDING)) else _lines(file, pieces)
            )
    except OSError as error:
        raise ValueError(f"cannot read {error.filename or path}: {error.strerror or error}") from None


def _lines(path: Path, pieces: Iterator[str]) -> Iterator[Entry]:
    number, num_open_chars = 1, 0
    open_line: list[str] = []
    for piece in pieces:
        *lines, rest = piece.split("\n")
        if num_open_chars + len(lines[0] if lines else rest) > MAX_ENTRY_CHARS:
            raise ValueError(f"{path}, line {number}: longer than {MAX_ENTRY_CHARS} characters")
        if lines:
            lines[0] = "".join([*open_line, lines[0]])
            open_line, num_open_chars = [], 0
        for line in lines:
            if text := line.strip(_PADDING):
                yield Entry(path, "line", number, text)
            number += 1
        open_line.append(rest)
        num_open_chars += len(rest)
    if text := "".join(open_line).strip(_PADDING):
        yield Entry(path, "line", number, text, is_ended=False)


def _objects(path: Path, pieces: Iterator[str], warn: Callable[[str], None]) -> Iterator[Entry]:
    """Reads an array of any length as a stream. `raw_decode` only finds where each object ends."""
    find_end = json.JSONDecoder(parse_int=str).raw_decode
    text, start, number, num_open_arrays = "", 0, 1, 0
    while True:
        between = _BETWEEN_OBJECTS.match(text, start)
        assert between is not None
        num_open_arrays += between[0].count("[") - between[0].count("]")
        start = between.end()
        if text[start : start + 1] not in ("{", ""):
            raise ValueError(f"{path}, record {number}: expected a JSON object, got {text[start : start + 40]!r}")
        try:
            end = find_end(text, start)[1]
        except RecursionError:
            raise ValueError(f"{path}, record {number}: it is nested too deeply") from None
        except json.JSONDecodeError as error:
            if len(text) - error.pos > _MAX_TOKEN_CHARS and not error.msg.startswith("Unterminated string"):
                near = text[max(start, error.pos - 20) : error.pos + 20]
                raise ValueError(f"{path}, record {number}: JSON is malformed: {error.msg}, near {near!r}") from None
            if len(text) - start > MAX_ENTRY_CHARS:
                raise ValueError(f"{path}, record {number}: longer than {MAX_ENTRY_CHARS} characters") from None
            # Doubling keeps the cost linear for a record that spans many pieces.
            if not (more := _take(pieces, len(text) - start)):
                break
            text, start = text[start:] + more, 0
        else:
            yield Entry(path, "record", number, text[start:end])
            start, number = end, number + 1
    if start < len(text) or num_open_arrays > 0:
        warn(f"{path}, record {number}: the file is cut short or damaged, so the rest is left out")


def _take(pieces: Iterator[str], num_chars: int) -> str:
    """More than so many characters, unless the file ends first."""
    taken = []
    for piece in pieces:
        taken.append(piece)
        if (num_chars := num_chars - len(piece)) < 0:
            break
    return "".join(taken)
