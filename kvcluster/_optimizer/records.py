"""One record of any trace format, checked and with its numbers read."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from kvcluster._core.settings.text import SAVE_AS_UTF_8
from kvcluster._optimizer.entries import Entry, read_entries

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]
Mask = int | list[bool] | None


class Record(msgspec.Struct, gc=False):
    """The fields of all formats. Others are ignored."""

    # Mooncake and Qwen Bailian.
    hash_ids: list[int] | None = None
    input_length: Count | None = None
    timestamp: float | None = None
    chat_id: int | str | None = None
    # tair-kvcache's optimizer, and the queries of its event stream.
    type: str | None = None
    instance_id: str | int | None = None
    timestamp_ns: float | None = None
    keys: list[int] | None = None
    input_len: Count | None = None
    query_type: str | None = None
    block_mask: Mask = None
    block_keys: list[int] | None = None
    input_token_len: Count | None = None
    # Event logs.
    version: int | str | None = None
    source: str | int | None = None
    trigger_time_us: float | None = None
    tokens: list[int] | None = None
    num_tokens: Count | None = None
    block_size: Count | None = None
    num_hits: Count | None = None
    is_repeat: bool | None = None
    num_events: Count | None = None
    write_session_id: str | int | None = None
    success_block: Mask = None


_decode = msgspec.json.Decoder(Record, strict=False).decode


def read_records(path: Path, warn: Callable[[str], None]) -> Iterator[tuple[Entry, Record]]:
    for entry in read_entries(path, warn):
        try:
            record = _decode(entry.text)
        except msgspec.ValidationError as error:
            if entry.is_ended or _is_json(entry.text) or not entry.text.startswith("{"):
                raise ValueError(f"{entry.place}: {_describe(error, entry)}") from None
            warn(f"{entry.place}: the last line is cut short, and is left out")
        except (msgspec.DecodeError, RecursionError) as error:
            if entry.is_ended or not entry.text.startswith("{"):
                raise ValueError(f"{entry.place}: {_describe(error, entry)}") from None
            warn(f"{entry.place}: the last line is cut short or damaged, and is left out ({error})")
        else:
            yield entry, record


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _describe(error: Exception, entry: Entry) -> str:
    if "\0" in entry.text[:4]:
        return f"it {SAVE_AS_UTF_8}"
    if entry.text.startswith("version https://git-lfs"):
        return "this is a Git LFS pointer; fetch the trace with `git lfs pull`"
    if entry.text == "{" or not entry.text.startswith("{"):
        return f"expected one JSON object a line, got {entry.text[:40]!r}"
    if re.search(r"got `float` - at `\$\.(hash_ids|\w*keys)", str(error)):
        return f"{error}: keys are whole numbers, and a float loses the last digits of a large one".replace("`$.", "`")
    if position := re.search(r"\(byte (\d+)\)$", str(error)):
        excerpt = entry.text.encode()[max(0, int(position[1]) - 20) :][:40].decode(errors="replace")
        return f"{error}, near {excerpt!r}"
    return str(error).replace("Input data was truncated", "the JSON is cut short").replace("`$.", "`")
