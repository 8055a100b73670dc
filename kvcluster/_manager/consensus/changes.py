"""Changes of the state as bytes, and journals: a snapshot in pieces, followed by changes. docs/formats.md has both."""

import functools
import struct
from collections.abc import Generator, Iterable, Iterator
from typing import Any, TypeVar, get_args

import msgspec
from msgspec import Raw, msgpack
from msgspec.structs import replace

from kvcluster._manager.consensus.state import (
    NEWEST_VERSION,
    State,
    check_version,
    decode_state,
    encode_state,
    read_heading,
)
from kvcluster._manager.consensus.tracked import changed_keys, updated

# A state of up to this size is stored whole at each change, in the version that 0.1.0 reads.
MAX_WHOLE_BYTES = 16 << 10
# Encoding or decoding one piece of a snapshot takes well under a millisecond.
_PIECE_BYTES = 32 << 10
_PIECE_ENTRIES = 64
_MAGIC = b"kvcstate"
# The magic, the version, and how many of the records make up the snapshot.
_HEADER = struct.Struct("<8sII")
_LENGTH = struct.Struct("<I")
_Struct = TypeVar("_Struct", bound=msgspec.Struct)
_Result = TypeVar("_Result")
_encode = msgpack.Encoder(order="deterministic").encode


class _Patch(msgspec.Struct, omit_defaults=True):
    """By field: its new value, or the edit of its old one."""

    replaced: dict[str, Raw] = {}
    edited: dict[str, Raw] = {}


class Change(msgspec.Struct):
    version: int
    # In the GCS, the digest of the record before this one.
    previous: int
    patch: _Patch


def encode_change(old: State, new: State, previous: int = 0) -> bytes:
    return _encode(Change(NEWEST_VERSION, previous, _patch_between(old, new)))


def decode_record(data: bytes) -> State | Change:
    """Raises `ValueError` for anything but a state or a change."""
    if (heading := read_heading(data)).previous is None:
        return decode_state(data)
    check_version(heading.version)
    return msgpack.decode(data, type=Change)


def apply_change(state: State, change: Change) -> State:
    return _patched(state, change.patch)


def as_journal_records(records: Iterable[bytes]) -> bytes:
    """These changes as they are appended to a journal."""
    return b"".join(part for record in records for part in (_LENGTH.pack(len(record)), record))


def encode_snapshot(state: State) -> Generator[None, None, list[bytes]]:
    """Returns the pieces of a journal that holds only this state, and yields between them."""
    pieces = [as_journal_records([encode_state(replace(state, instances={}, pins={}))])]
    for field, entries in (("instances", state.instances), ("pins", state.pins)):
        for batch in _batches(entries):
            patch = _Patch(edited={field: Raw(_encode((batch, [])))})
            pieces.append(as_journal_records([_encode(Change(NEWEST_VERSION, 0, patch))]))
            yield None
    return [_HEADER.pack(_MAGIC, NEWEST_VERSION, len(pieces)), *pieces]


def decode_saved(data: bytes) -> Generator[None, None, State]:
    """Returns the state in a journal or a whole state, and yields between records. Raises `ValueError`."""
    if not data.startswith(_MAGIC) or len(data) < _HEADER.size:
        return decode_state(data)
    _, version, num_in_snapshot = _HEADER.unpack_from(data)
    check_version(version)
    records = _split(memoryview(data)[_HEADER.size :])
    if len(records) < max(1, num_in_snapshot):
        raise ValueError("the cluster's state is damaged: its snapshot is cut short")
    state = decode_state(records[0])
    for record in records[1:]:
        yield None
        state = apply_change(state, msgpack.decode(record, type=Change))
    return state


def at_once(slices: Generator[None, None, _Result]) -> _Result:
    """The result of sliced work, for a thread on which nobody waits."""
    while True:
        try:
            next(slices)
        except StopIteration as end:
            result: _Result = end.value
            return result


def _batches(entries: dict[str, Any]) -> Iterator[dict[str, Raw]]:
    batch, num_bytes = dict[str, Raw](), 0
    for key, value in entries.items():
        batch[key] = Raw(_encode(value))
        num_bytes += len(batch[key])
        if num_bytes >= _PIECE_BYTES or len(batch) >= _PIECE_ENTRIES:
            yield batch
            batch, num_bytes = {}, 0
    if batch:
        yield batch


def _split(data: memoryview) -> list[memoryview]:
    records = []
    while data:
        end = _LENGTH.size + int.from_bytes(data[: _LENGTH.size], "little")
        if end > len(data):
            raise ValueError("the cluster's state is damaged: its last record is cut short")
        records.append(data[_LENGTH.size : end])
        data = data[end:]
    return records


def _patch_between(old: msgspec.Struct, new: msgspec.Struct) -> _Patch:
    patch = _Patch()
    for field in old.__struct_fields__:
        was, now = getattr(old, field), getattr(new, field)
        if was is now:
            continue
        if (edit := _edit_between(was, now)) is not None:
            patch.edited[field] = Raw(_encode(edit))
        elif was != now:
            patch.replaced[field] = Raw(_encode(now))
    return patch


def _edit_between(old: Any, new: Any) -> _Patch | tuple[object, object] | None:
    """A collection's edit is what to add and what to drop. Any other value but a struct has none."""
    if isinstance(old, msgspec.Struct) and type(new) is type(old):
        return _patch_between(old, new)
    if isinstance(old, dict):
        keys = changed_keys(old, new)
        return {key: new[key] for key in keys if key in new}, [key for key in keys if key not in new]
    if isinstance(old, frozenset):
        added = new - old
        return added, [] if len(old) + len(added) == len(new) else old - new
    if isinstance(old, list):
        dropped, num_kept = [], 0
        for position, item in enumerate(old):
            if num_kept < len(new) and item == new[num_kept]:
                num_kept += 1
            else:
                dropped.append(position)
        return new[num_kept:], dropped
    return None


def _patched(old: _Struct, patch: _Patch) -> _Struct:
    types = _field_types(type(old))
    if unknown := (patch.replaced.keys() | patch.edited.keys()) - types.keys():
        raise ValueError(f"the cluster's state is damaged: a change names the field {min(unknown)!r:.80}")
    values = {field: msgpack.decode(raw, type=types[field]) for field, raw in patch.replaced.items()}
    values |= {field: _edited(getattr(old, field), types[field], raw) for field, raw in patch.edited.items()}
    return replace(old, **values)


def _edited(old: Any, kind: Any, raw: Raw) -> Any:
    if isinstance(old, msgspec.Struct):
        return _patched(old, msgpack.decode(raw, type=_Patch))
    added, dropped = _edit_decoder(kind).decode(raw)
    if isinstance(old, dict):
        return updated(old, added, dropped)
    if isinstance(old, frozenset):
        return (old - dropped) | added
    return [item for position, item in enumerate(old) if position not in dropped] + added


@functools.cache
def _field_types(kind: type[msgspec.Struct]) -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(kind)}


@functools.cache
def _edit_decoder(kind: Any) -> msgpack.Decoder[Any]:
    # A list's items are dropped by position, and those of a dict or set by key.
    key: Any = int if kind.__origin__ is list else get_args(kind)[0]
    return msgpack.Decoder(tuple[kind, frozenset[key]])
