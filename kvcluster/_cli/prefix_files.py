"""Files of token ids or keys, as people save them: JSON, a table, or integers with anything usual between them."""

import csv
import json
import re
from pathlib import Path
from typing import Any

from kvcluster._contract.text import name_of_file, read_text_file

_MAX_BYTES = 64 << 20
# As in an answer of vLLM's /tokenize, a tokenizer's output and an event.
_FIELDS = {"tokens": ("tokens", "token_ids", "prompt_token_ids", "input_ids"), "keys": ("keys", "block_keys")}
_INTEGER = re.compile(r"[-+]?(?:\d{1,20}|0[xX][0-9a-fA-F]{1,16})", re.ASCII)
_BETWEEN = re.compile(r"[\s,;\"']+")
_BRACKETED = re.compile(r"(?:\w+\()?[\[(]+([^\[\]()]*)[\])]+")
# The space tells it from a spreadsheet's #N/A.
_COMMENT = re.compile(r"#(\s.*)?$")
_EMPTY_CELL = re.compile(r"\d\s*[,;]\s*[,;][\s,;]*[-+\d]")
_HEADING = re.compile(r"""[,;"'\t]*[A-Za-z_][A-Za-z_ ,;"'\t]*""")
_COLUMNS = {"tokens": ("token", "token_id", "input_id"), "keys": ("key", "block_key")}
# As pandas writes a column that once had a gap. Longer numbers have lost digits on the way.
_WHOLE_FLOAT = re.compile(r"(-?\d{1,15})\.0", re.ASCII)
_WITH_THOUSANDS = re.compile(r"-?\d{1,3}(?:[,' \u00a0\u202f]\d{3})*")

# Its number, and its text.
_Line = tuple[int, str]


def read_prefix(tokens_file: str | None, keys_file: str | None) -> tuple[list[int] | None, list[int] | None]:
    """The keys and the tokens, of which one is None."""
    if tokens_file is not None and keys_file is None:
        return None, read_integers(tokens_file, "tokens")
    if keys_file is not None and tokens_file is None:
        return read_integers(keys_file, "keys"), None
    raise ValueError("give either --tokens or --keys")


def read_integers(path: str, what: str) -> list[int]:
    """`what` is "tokens" or "keys". Raises `ValueError` with the file's name and the cause."""
    file = None if path == "-" else Path(path)
    text = read_text_file(file, _MAX_BYTES)
    try:
        numbers = _from_object(text, what) if text.lstrip().startswith("{") else _from_text(text, what)
        if not numbers:
            raise ValueError(f"it has no {what}")
    except ValueError as error:
        raise ValueError(f"cannot read {name_of_file(file)}: {error}") from None
    return numbers


def _from_object(text: str, what: str) -> list[int]:
    try:
        fields = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"it is not one JSON object: {error}") from None
    names = [name for name in _FIELDS[what] if name in fields]
    if len(names) != 1:
        raise ValueError(f"its object must have exactly one of the fields {', '.join(_FIELDS[what])}")
    values: Any = fields[names[0]]
    if isinstance(values, list) and len(values) == 1 and isinstance(values[0], list):
        values = values[0]  # A batch of one.
    if not isinstance(values, list):
        raise ValueError(f"{names[0]} is not a list")
    return [_integer(str(value), names[0]) for value in values]


def _from_text(text: str, what: str) -> list[int]:
    lines = [(number, _COMMENT.sub("", line).strip(" \xa0")) for number, line in enumerate(text.splitlines(), 1)]
    lines = [(number, line) for number, line in lines if line.strip(",;\"' \t")]
    if len(lines) > 1 and _HEADING.fullmatch(heading := lines[0][1]):
        del lines[0]
        if separator := re.search(r"[,;\t]", heading):
            lines = _column(heading, lines, separator[0], what)
    for number, line in lines:
        if _EMPTY_CELL.search(line):
            raise ValueError(f"line {number} lacks a number between two separators")
    if bracketed := _BRACKETED.fullmatch(" ".join(line for _, line in lines)):
        return [_integer(word, "the list") for word in _BETWEEN.split(bracketed[1]) if word]
    cells = [(number, line.strip(',;"')) for number, line in lines]
    if len(cells) > 1 and all(_WITH_THOUSANDS.fullmatch(cell) for _, cell in cells):
        for number, cell in cells:
            if not _INTEGER.fullmatch(cell):
                raise ValueError(
                    f"line {number} has {cell!r}, which may be one number or several; "
                    "leave out thousands separators, or put the list in brackets"
                )
    rows = [[_integer(word, f"line {number}") for word in _BETWEEN.split(line) if word] for number, line in lines]
    _check_not_numbered(rows)
    return [value for row in rows for value in row]


def _column(heading: str, lines: list[_Line], separator: str, what: str) -> list[_Line]:
    """The cells of a table's only named column, or of the one that is named for `what`."""

    def cells(line: str) -> list[str]:
        try:
            return [cell.strip() for cell in next(csv.reader([line], delimiter=separator))]
        except csv.Error as error:
            raise ValueError(f"it is not a table: {error}") from None

    names, known = [name.lower().replace(" ", "_") for name in cells(heading)], (*_COLUMNS[what], *_FIELDS[what])
    named = [index for index, name in enumerate(names) if name]
    chosen = named if len(named) == 1 else [index for index in named if names[index] in known]
    if len(chosen) != 1:
        raise ValueError(f"its table must have exactly one column named one of {', '.join(known)}")
    column = []
    for number, line in lines:
        row = cells(line)
        if len(row) <= chosen[0] or any(row[len(names) :]):
            raise ValueError(f"line {number} has {len(row)} cells, but the heading has {len(names)}")
        column.append((number, str(_integer(row[chosen[0]], f"line {number}"))))
    return column


def _check_not_numbered(rows: list[list[int]]) -> None:
    """pandas writes each row's number before it, and calls a column without a name 0."""
    rows = rows[1:] if rows[:1] == [[0]] else rows
    if len(rows) > 1 and any(all(row[:-1] == [first + n] for n, row in enumerate(rows)) for first in (0, 1)):
        raise ValueError("its first column seems to number the rows; name the columns, or put the list in brackets")


def _integer(word: str, where: str) -> int:
    if whole := _WHOLE_FLOAT.fullmatch(word):
        return int(whole[1])
    if not _INTEGER.fullmatch(word):
        raise ValueError(f"{where} has {word!r:.40}, which is not an integer")
    return int(word, 16 if "x" in word.lower() else 10)
