"""One line of any trace format, checked and with its numbers read."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from kvcluster._optimizer.lines import Line, read_lines

Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 40)]
Mask = int | list[bool] | None
_LONE_BYTE = re.compile(r"(?<!\\)((?:\\\\)*)\\x([0-9a-f]{2})")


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


def read_records(path: Path, warn: Callable[[str], None]) -> Iterator[tuple[Line, Record]]:
    for line in read_lines(path, warn):
        try:
            # The reader has escaped each byte that is not UTF-8; JSON spells that differently.
            record = _decode(_LONE_BYTE.sub(r"\1\\u00\2", line.text) if "\\x" in line.text else line.text)
        except msgspec.ValidationError as error:
            if line.is_ended or _is_json(line.text) or not line.text.startswith("{"):
                raise ValueError(f"{line.place}: {_describe(error, line)}") from None
            warn(f"{line.place}: the last line is cut short, and is left out")
        except (msgspec.DecodeError, RecursionError) as error:
            if line.is_ended or not line.text.startswith("{"):
                raise ValueError(f"{line.place}: {_describe(error, line)}") from None
            warn(f"{line.place}: the last line is cut short or damaged, and is left out ({error})")
        else:
            yield line, record


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def _describe(error: Exception, line: Line) -> str:
    if line.text.startswith("version https://git-lfs"):
        return "this is a Git LFS pointer; fetch the trace with `git lfs pull`"
    if line.text == "{" or not line.text.startswith("{"):
        return f"expected one JSON object a line, got {line.text[:40]!r}"
    if re.search(r"got `float` - at `\$\.(hash_ids|\w*keys)", str(error)):
        return f"{error}: keys are whole numbers, and a float loses the last digits of a large one".replace("`$.", "`")
    if position := re.search(r"\(byte (\d+)\)$", str(error)):
        excerpt = line.text.encode()[max(0, int(position[1]) - 20) :][:40].decode(errors="replace")
        return f"{error}, near {excerpt!r}"
    return str(error).replace("Input data was truncated", "the JSON is cut short").replace("`$.", "`")
