"""Files of token ids or keys, as people save them: JSON, or integers with anything usual between them."""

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
_HEADING = re.compile(r"[A-Za-z_][A-Za-z_ ]*")
_WITH_THOUSANDS = re.compile(r"-?\d{1,3}(?:[,' \u00a0\u202f]\d{3})*")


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
    text = read_text_file(file, _MAX_BYTES).strip()
    try:
        numbers = _from_object(text, what) if text.startswith("{") else _from_text(text)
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


def _from_text(text: str) -> list[int]:
    lines = [(number, _COMMENT.sub("", line).strip()) for number, line in enumerate(text.splitlines(), 1)]
    lines = [(number, line) for number, line in lines if line.strip(",;\"' \t")]
    for number, line in lines:
        if _EMPTY_CELL.search(line):
            raise ValueError(f"line {number} lacks a number between two separators")
    if bracketed := _BRACKETED.fullmatch(" ".join(line for _, line in lines)):
        return [_integer(word, "the list") for word in _BETWEEN.split(bracketed[1]) if word]
    if len(lines) > 1 and _HEADING.fullmatch(lines[0][1].strip(",;\"'")):
        del lines[0]
    cells = [(number, line.strip(',;"')) for number, line in lines]
    if len(cells) > 1 and all(_WITH_THOUSANDS.fullmatch(cell) for _, cell in cells):
        for number, cell in cells:
            if not _INTEGER.fullmatch(cell):
                raise ValueError(
                    f"line {number} has {cell!r}, which may be one number or several; "
                    "leave out thousands separators, or put the list in brackets"
                )
    return [_integer(word, f"line {number}") for number, line in lines for word in _BETWEEN.split(line) if word]


def _integer(word: str, where: str) -> int:
    if not _INTEGER.fullmatch(word):
        raise ValueError(f"{where} has {word!r:.40}, which is not an integer")
    return int(word, 16 if "x" in word.lower() else 10)
