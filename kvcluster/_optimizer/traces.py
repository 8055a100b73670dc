"""Requests from a Mooncake, Qwen Bailian or tair-kvcache trace, or from an event log, as a stream."""

import logging
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np

from kvcluster._core import events
from kvcluster._core.kernels import kernel
from kvcluster._core.keys import as_int64
from kvcluster._core.limits import MAX_OPEN_WRITES
from kvcluster._core.masks import pack_mask, selected
from kvcluster._core.types import BoolArray, Int64Array
from kvcluster._optimizer.entries import Entry
from kvcluster._optimizer.records import Mask, Record, read_records

_Value = TypeVar("_Value")
_MOONCAKE_BLOCK_SIZE = 512
_BAILIAN_BLOCK_SIZE = 16
_NUM_LOOKAHEAD_RECORDS = 256
_MAX_WARNINGS = 20
_TAIR_TYPES = ("get", "write", "request")
# A key below this is no hash of content, but a number that the trace's maker gave out.
_MAX_SERIAL_KEY = 1 << 32
_QUERY_TYPES = ("prefix_match", "batch_get", "reverse_roll_sw_match")


class Request(NamedTuple):
    """A look-up of `keys`, and then a write. Formats that record the two apart give one of each."""

    # Of the full blocks. A key stands for its block and all before it.
    keys: Int64Array
    num_tokens: int
    block_size: int
    time_s: float = 0.0
    instance_id: str = "trace"
    is_query: bool = True
    # How many leading blocks are written; None for all.
    num_written: int | None = None
    # Whether hits count only up to the first miss.
    is_prefix_match: bool = True
    # The blocks that the engine already had, which count as hits.
    local: BoolArray | None = None


@dataclass
class TraceNotes:
    """What the reader has noticed so far."""

    format: str = ""
    num_unknown_lengths: int = 0
    num_dropped_events: int = 0
    warnings: list[str] = field(default_factory=list)

    def warn(self, message: str) -> None:
        if len(self.warnings) < _MAX_WARNINGS and message not in self.warnings:
            self.warnings.append(message)


def read_trace(
    path: str | os.PathLike[str], block_size: int | None = None, notes: TraceNotes | None = None
) -> Iterator[Request]:
    """Read a file, or a folder of them. Raises `ValueError` with the line and the cause.

    `block_size` is for formats that do not state it; by default the lengths tell. Without `notes`, warnings are logged.
    """
    taken = TraceNotes() if notes is None else notes
    try:
        yield from _requests(Path(path), block_size, taken)
    finally:
        for message in taken.warnings if notes is None else ():
            logging.getLogger(__name__).warning("%s", message)


def _requests(path: Path, block_size: int | None, notes: TraceNotes) -> Iterator[Request]:
    num_queries = 0
    salts: dict[Path, int] = {}
    for file, records in groupby(read_records(path, notes.warn), _file_that_numbers_blocks):
        # The first file's salt is 0, so a trace of one file keeps its ids.
        salt = 0 if file is None else salts.setdefault(file, len(salts) * 0x9E3779B97F4A7C15 % (1 << 63))
        for request in _Reader(records, block_size, salt, notes).requests():
            num_queries += request.is_query
            yield request
    if num_queries == 0:
        raise ValueError("; ".join([f"{path} holds no requests", *notes.warnings]))


def _file_that_numbers_blocks(read: tuple[Entry, Record]) -> Path | None:
    """Published traces each number their blocks from 0. None is for events, whose keys are global."""
    entry, record = read
    return entry.path if record.hash_ids is not None or record.type in _TAIR_TYPES else None


class _Reader:
    """Reads one file that numbers its own blocks, or all files of an event log."""

    def __init__(
        self, records: Iterator[tuple[Entry, Record]], block_size: int | None, salt: int, notes: TraceNotes
    ) -> None:
        self.notes = notes
        self._records = records
        self._salt = salt
        self._ahead: deque[tuple[Entry, Record]] = deque()
        self._given_block_size = block_size
        self._block_sizes: dict[str, int] = {}
        self._open_writes: dict[tuple[str, str], tuple[Int64Array, BoolArray]] = {}
        self._hash_ids_format = ""
        self._first_timestamp: float | None = None
        self._has_time_passed = False

    def requests(self) -> Iterator[Request]:
        while read := (self._ahead.popleft() if self._ahead else next(self._records, None)):
            entry, record = read
            instance_id = _instance_of(record)
            if instance_id not in self._block_sizes and (record.hash_ids is not None or _keys_of(record) is not None):
                self._block_sizes[instance_id] = self._find_block_size(record)
            if record.hash_ids is not None and record.timestamp is not None:
                self._notice_restart(entry, record.timestamp)
            try:
                request = self._convert(record, instance_id)
            except ValueError as error:
                raise ValueError(f"{entry.place}: {error}") from None
            if request is not None:
                yield self._apart_from_other_files(request, record) if self._salt else request

    def _notice_restart(self, entry: Entry, timestamp: float) -> None:
        if self._first_timestamp is None:
            self._first_timestamp = timestamp
        elif timestamp > self._first_timestamp:
            self._has_time_passed = True
        elif self._has_time_passed:
            self.notes.warn(
                f"the time in {entry.path} starts over; if it joins unrelated traces, their equal ids pass for reuse, "
                "so give them as files in a folder"
            )

    def _apart_from_other_files(self, request: Request, record: Record) -> Request:
        is_serial = (record.hash_ids is not None) | ((request.keys >= 0) & (request.keys < _MAX_SERIAL_KEY))
        if is_serial.any():
            self.notes.warn(
                "each file numbers its own blocks, so the files share none, and run one after another; "
                "if they are parts of one trace, join them with `cat`"
            )
        return request._replace(keys=np.where(is_serial, request.keys ^ self._salt, request.keys))

    def _find_block_size(self, first: Record) -> int:
        if first.block_size or self._given_block_size:
            return first.block_size or self._given_block_size or 0
        self._ahead.extend(islice(self._records, _NUM_LOOKAHEAD_RECORDS - len(self._ahead)))
        records = [first, *(record for _, record in self._ahead if _instance_of(record) == _instance_of(first))]
        if stated := next((record.block_size for record in records if record.block_size), None):
            return stated
        usual = _MOONCAKE_BLOCK_SIZE if first.hash_ids is not None and first.chat_id is None else _BAILIAN_BLOCK_SIZE
        block_size, is_certain = _infer_block_size(records, usual)
        # An event log states the block size with its first query, if one comes.
        if not is_certain and first.version is None:
            self.notes.warn(
                f"the trace does not tell the block size of {_instance_of(first)!r}, so {block_size} tokens is a guess"
            )
        return block_size

    def _convert(self, record: Record, instance_id: str) -> Request | None:
        if record.hash_ids is not None:
            return self._from_hash_ids(record, instance_id)
        if record.trigger_time_us is not None or record.type in (events.QUERY, events.DROPPED):
            return self._from_event(record, instance_id)
        if record.type is None and record.block_keys is not None:
            self._set_format("tair-kvcache")
            return self._query(record, instance_id, record.input_token_len or 0)
        if record.type is not None and record.input_length is None:
            return self._from_tair(record, instance_id)
        raise ValueError("not a request of a known trace format: it has neither `hash_ids` nor `type` and `keys`")

    def _set_format(self, name: str) -> None:
        if self.notes.format not in ("", name):
            raise ValueError(f"a {name} record in a {self.notes.format} trace")
        self.notes.format = name

    def _from_hash_ids(self, record: Record, instance_id: str) -> Request:
        block_size, ids = self._block_sizes[instance_id], _required(record.hash_ids, "hash_ids")
        if not self._hash_ids_format:
            is_mooncake = record.chat_id is None and block_size != _BAILIAN_BLOCK_SIZE
            self._hash_ids_format = "mooncake" if is_mooncake else "bailian"
            if self.notes.format not in ("mooncake", "bailian"):
                self._set_format(self._hash_ids_format)
        num_tokens = _required(record.input_length, "input_length")
        if not num_tokens // block_size <= len(ids) <= num_tokens // block_size + 1:
            raise ValueError(f"{len(ids)} hash_ids do not fit input_length {num_tokens} in {block_size}-token blocks")
        keys, time_s = as_int64(ids, "`hash_ids`")[: num_tokens // block_size], record.timestamp or 0.0
        if self._hash_ids_format == "mooncake" and block_size == _MOONCAKE_BLOCK_SIZE:
            return Request(keys, num_tokens, block_size, time_s / 1e3, instance_id)
        # Chaining does no harm to ids that already stand for prefixes.
        time_s /= 1e3 if self._hash_ids_format == "mooncake" else 1
        return Request(_chain_ids(keys), num_tokens, block_size, time_s, instance_id)

    def _from_tair(self, record: Record, instance_id: str) -> Request:
        self._set_format("tair-kvcache")
        if record.type not in _TAIR_TYPES:
            raise ValueError(f"`type` must be get, write or request, got {record.type!r:.40}")
        if record.timestamp_ns is not None and not record.timestamp_ns > 0:
            raise ValueError("`timestamp_ns` must be positive")
        if record.type == "write":
            return self._write(record, instance_id, as_int64(_required(record.keys, "keys"), "`keys`"))
        if not record.input_len:
            raise ValueError("`input_len` must be there and positive")
        request = self._query(record, instance_id, record.input_len)
        return request._replace(num_written=0) if record.type == "get" else request

    def _from_event(self, record: Record, instance_id: str) -> Request | None:
        self._set_format("event log")
        if record.version is not None and str(record.version) != str(events.EVENT_VERSION):
            raise ValueError(f"event log version {record.version!r:.20} is not known to this release")
        write_id = (instance_id, str(record.write_session_id))
        if record.type == events.DROPPED:
            self.notes.num_dropped_events += _required(record.num_events, "num_events")
        elif record.type == events.QUERY and not record.is_repeat:
            request = self._query(record, instance_id, _length_of(record))
            return request._replace(num_written=_num_found(request, record.num_hits or 0))
        elif record.type == events.START_WRITE:
            keys = as_int64(_required(record.keys, "keys"), "`keys`")
            skipped = _selection(record.block_mask, len(keys))
            if skipped.all():
                return self._write(record, instance_id, keys)
            if len(self._open_writes) >= MAX_OPEN_WRITES:
                del self._open_writes[next(iter(self._open_writes))]
            self._open_writes[write_id] = keys, skipped
        elif record.type == events.FINISH_WRITE and write_id in self._open_writes:
            keys, stored = self._open_writes.pop(write_id)
            stored[~stored] = _selection(record.success_block, int(np.count_nonzero(~stored)))
            return self._write(record, instance_id, keys if stored.all() else keys[: stored.argmin()])
        return None

    def _query(self, record: Record, instance_id: str, num_tokens: int) -> Request:
        keys = as_int64(_required(_keys_of(record), "keys"), "`keys`")
        block_size = self._block_sizes[instance_id] = record.block_size or self._block_sizes[instance_id]
        if num_tokens == 0:
            self.notes.num_unknown_lengths += len(keys) > 0
        elif num_tokens < len(keys) * block_size and self.notes.format != "event log":
            raise ValueError(f"{num_tokens} tokens cannot fill {len(keys)} blocks of {block_size}")
        query_type = record.query_type or "prefix_match"
        if query_type not in _QUERY_TYPES:
            raise ValueError(f"`query_type` must be one of {', '.join(_QUERY_TYPES)}, got {query_type!r:.40}")
        if query_type == "reverse_roll_sw_match":
            self.notes.warn("sliding-window queries are scored as batch gets, which overstates the hit rate")
        local = _selection(record.block_mask, len(keys)) if record.block_mask else None
        request = Request(keys, max(num_tokens, len(keys) * block_size), block_size, _time_s(record), instance_id)
        return request._replace(is_prefix_match=query_type == "prefix_match", local=local)

    def _write(self, record: Record, instance_id: str, keys: Int64Array) -> Request:
        block_size = self._block_sizes[instance_id]
        return Request(keys, len(keys) * block_size, block_size, _time_s(record), instance_id, is_query=False)


def _required(value: _Value | None, name: str) -> _Value:
    if value is None:
        raise ValueError(f"`{name}` is missing")
    return value


def _instance_of(record: Record) -> str:
    name = record.source if record.instance_id is None else record.instance_id
    return "trace" if name is None or record.hash_ids is not None else str(name)


def _keys_of(record: Record) -> list[int] | None:
    # A reclaim event has `block_keys` too.
    return record.block_keys if record.type is None else record.keys


def _length_of(record: Record) -> int:
    stated = record.input_length or record.input_len or record.input_token_len or record.num_tokens
    return stated or len(record.tokens or ())


def _time_s(record: Record) -> float:
    return (record.timestamp_ns or 0) / 1e9 or (record.trigger_time_us or 0) / 1e6


def _selection(mask: Mask, num_blocks: int) -> BoolArray:
    return selected(pack_mask(mask), num_blocks)


def _num_found(query: Request, num_hits: int) -> int:
    """The leading blocks that the real cache served. Had a smaller one missed them, the engine would write them."""
    if not query.is_prefix_match:
        return num_hits if num_hits == len(query.keys) else 0
    if query.local is None or num_hits == 0:
        return min(num_hits, len(query.keys))
    found = np.flatnonzero(~query.local)[:num_hits]
    return int(found[-1]) + 1 if len(found) else 0


def _infer_block_size(records: list[Record], usual: int) -> tuple[int, bool]:
    """The block size that fits the most lengths, and whether there is any reason to believe it."""
    # Formats with `hash_ids` also name the partial block.
    pairs = [
        (_length_of(record), len(record.hash_ids or _keys_of(record) or ()), record.hash_ids is not None)
        for record in records
        if _length_of(record)
    ]
    largest = min((length // count for length, count, _ in pairs if count), default=usual)
    candidates = [usual, *(1 << power for power in range(16, -1, -1)), max(1, largest)]

    def num_fitting(size: int) -> int:
        return sum(count in (length // size, -(-length // size) if partial else -1) for length, count, partial in pairs)

    best = max(candidates, key=num_fitting)
    if 2 * num_fitting(best) > len(pairs):
        return best, True
    return (usual if records[0].hash_ids is not None else 1 << (max(1, largest).bit_length() - 1)), False


@kernel
def _chain_ids(ids: Int64Array) -> Int64Array:
    """Prefix keys from per-block ids. tair-kvcache's formula would collide on small ids, so this mixes fully."""
    keys = np.empty(len(ids), np.int64)
    state = np.uint64(0)
    for position in range(len(ids)):
        state += (np.uint64(ids[position]) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
        keys[position] = np.int64(state)
    return keys
