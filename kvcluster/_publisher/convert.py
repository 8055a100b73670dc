"""A manager's records, as events."""

from typing import Any

import numpy as np

from kvcluster._core import events as e
from kvcluster._core import masks
from kvcluster._core.events import EVENT_VERSION, Event
from kvcluster._core.records import ROW
from kvcluster._core.types import Int64Array, QueryType
from kvcluster._protocol import telemetry as t
from kvcluster._protocol.messages import StartWrite

_QUERY_TYPES = {int(member): member.name.removeprefix("QT_").lower() for member in QueryType}
_WINDOW = int(QueryType.QT_REVERSE_ROLL_SW_MATCH)
_COMPONENT = "manager"


def to_event(record: t.AnyRecord, event_id: int) -> Event:
    time_us = int(record.wall_s * 1e6)
    if isinstance(record, t.Queried):
        return _query(record, event_id, time_us)
    if isinstance(record, t.Gap):
        return e.dropped_event(event_id, _COMPONENT, time_us, record.epoch, record.num_events)
    kind, fields = _describe(record)
    source = "" if isinstance(record, t.Elected) else record.source.instance_id
    return Event(EVENT_VERSION, event_id, kind, source, _COMPONENT, time_us, record.epoch, **fields)


def _query(record: t.Queried, event_id: int, time_us: int) -> Event:
    request, source = record.request, record.source
    keys = _keys(request.keys)
    mask = request.mask
    return Event(
        *(EVENT_VERSION, event_id, e.QUERY, source.instance_id, _COMPONENT, time_us, record.epoch),
        trace_id=request.trace_id,
        block_size=source.block_size,
        block_bytes=source.block_bytes,
        query_type=_QUERY_TYPES[record.query_type],
        num_tokens=max(0, request.num_tokens),
        num_hits=record.num_hits,
        is_repeat=record.is_repeat,
        block_mask=masks.simplest_mask(masks.selected(mask, len(keys))) if mask else 0,
        sw_size=request.window if record.query_type == _WINDOW else 0,
        location_spec_names=record.spec_names or [],
        keys=keys,
    )


def _describe(record: t.Record) -> tuple[str, dict[str, Any]]:
    match record:
        case t.WriteStarted():
            return e.START_WRITE, _write_started(record)
        case t.WriteEnded():
            return e.FINISH_WRITE, _write_ended(record)
        case t.Evicted():
            return e.RECLAIM, {"block_keys": _keys(record.keys)}
        case t.Removed():
            return e.REMOVE, {"block_keys": _keys(record.keys)}
        case t.Trimmed():
            return e.TRIM, {"begin_us": record.begin_us, "end_us": record.end_us}
        case t.Elected():
            return e.LEADER_CHANGED, {"leader": record.leader}
    assert isinstance(record, t.InstanceRemoved)
    return e.REMOVE_INSTANCE, {}


def _write_started(record: t.WriteStarted) -> dict[str, Any]:
    request = record.request
    keys = _keys(request.keys)
    is_skipped = np.ones(len(keys), np.bool_)
    is_skipped[np.frombuffer(record.positions, np.int32)] = False
    return {
        "trace_id": request.trace_id,
        "block_size": record.source.block_size,
        "num_tokens": max(0, request.num_tokens),
        "write_session_id": request.write_id,
        "block_mask": masks.simplest_mask(is_skipped),
        "location_spec_group_names": request.spec_groups if isinstance(request, StartWrite) else [],
        "write_timeout_seconds": max(0.0, min(request.timeout_s, 1e9)),
        "keys": keys,
        # A write that lacks room gets its leading blocks.
        "dropped_keys": keys[len(keys) - record.num_unplaced :],
    }


def _write_ended(record: t.WriteEnded) -> dict[str, Any]:
    rows = np.frombuffer(record.rows, ROW)
    positions = rows["position"]
    is_first = np.ones(len(rows), np.bool_)
    is_first[1:] = positions[1:] != positions[:-1]
    keys = rows["key"][is_first]
    is_written = masks.selected(len(keys) if record.success is None else record.success, len(keys))
    return {
        "trace_id": record.trace_id,
        "write_session_id": record.write_id,
        "success_block": masks.simplest_mask(is_written),
        "outcome": record.outcome,
        "dropped_keys": _keys(keys[~is_written].tobytes()),
    }


def _keys(data: bytes | bytearray) -> Int64Array:
    # Every sink gets the same array, so none may change it.
    return np.frombuffer(bytes(data), np.int64)
