"""Reading a `Query`'s frame and writing its reply's, in kernels.

They are the usual MessagePack frames, which a client makes faster than it could pack a layout of our own. Whatever is
unusual in one, be it valid or not, makes `read_query` refuse it, and Python decodes it instead.
"""

from typing import NamedTuple

import numba
import numpy as np

from kvcluster._core import limits
from kvcluster._core.kernels import i64, subroutine
from kvcluster._core.types import Int32Array, Int64Array, Records
from kvcluster._manager.telemetry.journal import UNKNOWN
from kvcluster._net.step_sockets import MAX_REQUEST_BYTES, Bytes

# The kinds of value that the step reads: no number is negative, and all text is ASCII.
_NUMBER, _NONE, _FLAG, _TEXT, _BYTES, _LIST = (1 << bit for bit in range(6))
# The fields of a `Query`, in order, with the kinds that each may be.
FIELDS = {
    "epoch": _NUMBER,
    "trace_id": _TEXT,
    "uid": _NUMBER,
    "keys": _BYTES,
    "num_tokens": _NUMBER,
    "query_type": _NUMBER,
    "mask": _NUMBER | _BYTES,
    "window": _NUMBER,
    "needs_every_spec": _FLAG,
    "specs": _LIST | _NONE,
    "pools_version": _NUMBER,
    "node_id": _TEXT,
    "is_repeat": _FLAG,
    "num_matched": _NUMBER | _NONE,
    "num_loaded": _NUMBER | _NONE,
}
_KINDS = np.array(list(FIELDS.values()))
_KEYS, _MASK = list(FIELDS).index("keys"), list(FIELDS).index("mask")
_LENGTH_BYTES = 4
# An array of the tag and the fields, and the tag.
_HEAD = np.frombuffer(b"\xdc" + (1 + len(FIELDS)).to_bytes(2, "big") + b"\xa5Query", np.uint8)
_memcpy = numba.types.ExternalFunction("memcpy", numba.uintp(numba.uintp, numba.uintp, numba.int64))


class ParsedQuery(NamedTuple):
    # One record. A field has its number, its length, or `UNKNOWN` for None. `values` is the same memory.
    fields: Records
    values: Int64Array
    # Likewise, where in the frame each field's content begins.
    starts: Records
    start_values: Int64Array
    keys: Int64Array
    specs: Int32Array


def new_parsed_query() -> ParsedQuery:
    values, starts = np.zeros((2, len(FIELDS)), np.int64)
    by_name, keys = [(name, "i8") for name in FIELDS], np.zeros(MAX_REQUEST_BYTES // 8, np.int64)
    specs = np.zeros(limits.MAX_SPECS, np.int32)
    return ParsedQuery(values.view(by_name), values, starts.view(by_name), starts, keys, specs)


@subroutine
def _read_head(frame: Bytes, at: int) -> tuple[int, int, int]:
    """The kind of the value at `at`, or 0; its number or length; and where that ends."""
    if at >= len(frame):
        return 0, 0, at
    lead, at = i64(frame[at]), at + 1
    if lead < 0x80:
        return _NUMBER, lead, at
    if 0x90 <= lead < 0xA0:
        return _LIST, lead - 0x90, at
    if 0xA0 <= lead < 0xC0:
        return _TEXT, lead - 0xA0, at
    if lead == 0xC0:
        return _NONE, UNKNOWN, at
    if 0xC2 <= lead <= 0xC3:
        return _FLAG, lead - 0xC2, at
    kind = num_bytes = value = 0
    if 0xCC <= lead <= 0xCF:
        kind, num_bytes = _NUMBER, 1 << (lead - 0xCC)
    elif 0xC4 <= lead <= 0xC6:
        kind, num_bytes = _BYTES, 1 << (lead - 0xC4)
    elif 0xD9 <= lead <= 0xDB:
        kind, num_bytes = _TEXT, 1 << (lead - 0xD9)
    elif lead == 0xDC:
        kind, num_bytes = _LIST, 2
    for byte in frame[at : at + num_bytes]:
        value = value << 8 | i64(byte)
    return kind if value >= 0 and at + num_bytes <= len(frame) else 0, value, at + num_bytes


@subroutine
def read_query(frame: Bytes, parsed: ParsedQuery) -> bool:
    """Whether the bytes are exactly one frame, of a `Query` that is not unusual. If so, `parsed` now has it."""
    at = _LENGTH_BYTES + len(_HEAD)
    if not at <= len(frame) <= MAX_REQUEST_BYTES:
        return False
    for place in range(_LENGTH_BYTES):
        if frame[place] != (len(frame) - _LENGTH_BYTES) >> (8 * place) & 0xFF:
            return False
    for place in range(len(_HEAD)):
        if frame[_LENGTH_BYTES + place] != _HEAD[place]:
            return False
    for field in range(len(_KINDS)):
        kind, value, at = _read_head(frame, at)
        if not kind & _KINDS[field] or (field == _MASK and kind == _BYTES and value):
            return False
        parsed.values[field], parsed.start_values[field] = value, at
        if kind == _TEXT:
            for byte in frame[at : at + value]:
                if byte >= 0x80:
                    return False
        if kind & (_TEXT | _BYTES):
            at += value
        elif kind == _LIST:
            if value > len(parsed.specs):
                return False
            for place in range(value):
                kind, spec, at = _read_head(frame, at)
                if kind != _NUMBER or spec >= limits.MAX_SPECS:
                    return False
                parsed.specs[place] = spec
    if at != len(frame) or parsed.values[_KEYS] % 8 or parsed.fields[0].trace_id > limits.MAX_TRACE_ID_CHARS:
        return False
    _memcpy(parsed.keys.ctypes.data, frame[parsed.start_values[_KEYS] :].ctypes.data, parsed.values[_KEYS])
    return True


@subroutine
def _write_bytes(reply: Bytes, at: int, address: int, num_bytes: int) -> int:
    _memcpy(reply[at:].ctypes.data, address, num_bytes)
    return at + num_bytes


@subroutine
def _write_head(reply: Bytes, at: int, lead: int, value: int) -> int:
    reply[at] = lead
    for place in range(4):
        reply[at + 4 - place] = value >> (8 * place) & 0xFF
    return at + 5


@subroutine
def _write_length(reply: Bytes, num_bytes: int) -> int:
    for place in range(_LENGTH_BYTES):
        reply[place] = (num_bytes - _LENGTH_BYTES) >> (8 * place) & 0xFF
    return num_bytes


@subroutine
def write_count(reply: Bytes, before: Bytes, count: int) -> int:
    """Write the frame of a `Count`, given its bytes before the count. Returns the frame's size."""
    at = _write_bytes(reply, _LENGTH_BYTES, before.ctypes.data, len(before))
    return _write_length(reply, _write_head(reply, at, 0xCE, count))


@subroutine
def write_located(reply: Bytes, before: Bytes, count: int, rows: Records, after: Bytes) -> int:
    """Write the frame of a `Located`, given its bytes before the count and after the rows."""
    num_bytes = len(rows) * rows.itemsize
    at = _write_head(reply, write_count(reply, before, count), 0xC6, num_bytes)
    at = _write_bytes(reply, at, rows.ctypes.data, num_bytes)
    return _write_length(reply, _write_bytes(reply, at, after.ctypes.data, len(after)))
