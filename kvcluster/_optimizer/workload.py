"""A trace packed into arrays, so that it can be replayed many times: five bytes for each block that it names."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kvcluster._core.kernels import kernel, prefetch, subroutine
from kvcluster._core.types import BoolArray, Int32Array, Int64Array, Records
from kvcluster._optimizer.traces import Request

STEP = np.dtype(
    [
        # The request's blocks are ids[start:stop], and it writes ids[start:written_stop].
        ("start", "i8"),
        ("stop", "i8"),
        ("written_stop", "i8"),
        ("block_size", "i8"),
        ("num_tokens", "i8"),
        ("is_query", "?"),
        ("is_prefix_match", "?"),
    ],
    align=True,
)
_MAX_REFERENCES = (1 << 31) - 1
_MIN_SLOTS = 1 << 10


@dataclass(frozen=True)
class Workload:
    steps: Records
    # Blocks are numbered from 1, across instances.
    ids: Int32Array
    is_local: BoolArray
    num_ids: int
    num_queries: int
    num_tokens: int
    instance_ids: list[str]
    # The greatest common divisor of the instances' block sizes. Capacities count blocks of this size.
    block_size: int


def pack(requests: Iterable[Request]) -> Workload:
    """Raises `ValueError` if there is nothing to score."""
    numberings: dict[str, _Numbering] = {}
    steps, ids, is_local = bytearray(), bytearray(), bytearray()
    num_ids = num_queries = num_tokens = 0
    for request in requests:
        start, num_keys = len(is_local), len(request.keys)
        if start + num_keys > _MAX_REFERENCES:
            raise ValueError(f"the trace names blocks more than {_MAX_REFERENCES} times; use a part of it")
        if request.instance_id not in numberings:
            numberings[request.instance_id] = _Numbering()
        numbered, num_ids = numberings[request.instance_id].number(request.keys, num_ids)
        ids += numbered.data
        is_local += bytes(num_keys) if request.local is None else request.local.tobytes()
        written_stop = start + (num_keys if request.num_written is None else request.num_written)
        sizes = (request.block_size, request.num_tokens)
        step = (start, start + num_keys, written_stop, *sizes, request.is_query, request.is_prefix_match)
        steps += np.array(step, STEP).tobytes()
        num_queries += request.is_query
        num_tokens += request.num_tokens * request.is_query
    if num_tokens == 0:
        raise ValueError("the trace has no query with any tokens")
    packed_steps = np.frombuffer(steps, STEP)
    return Workload(
        steps=packed_steps,
        ids=np.frombuffer(ids, np.int32),
        is_local=np.frombuffer(is_local, np.bool_),
        num_ids=num_ids,
        num_queries=num_queries,
        num_tokens=num_tokens,
        instance_ids=list(numberings),
        block_size=math.gcd(*np.unique(packed_steps["block_size"]).tolist()),
    )


class _Numbering:
    """One instance's keys and their numbers, in an open-addressing table that is at most half full."""

    def __init__(self) -> None:
        self._slots = np.zeros((_MIN_SLOTS, 2), np.int64)
        self._num_used = 0

    def number(self, keys: Int64Array, num_ids: int) -> tuple[Int32Array, int]:
        """Each key's number, with new ones following `num_ids`, and the highest number given."""
        while 2 * (self._num_used + len(keys)) > len(self._slots):
            self._slots = _doubled(self._slots)
        ids = np.empty(len(keys), np.int32)
        highest = _number(self._slots, np.ascontiguousarray(keys, np.int64), num_ids, ids)
        self._num_used += highest - num_ids
        return ids, highest


@subroutine
def _home_slot(slots: NDArray[np.int64], key: int) -> int:
    mixed = (np.uint64(key) ^ (np.uint64(key) >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return int(np.int64((mixed >> np.uint64(32)) * np.uint64(len(slots)) >> np.uint64(32)))


@subroutine
def _slot_for(slots: NDArray[np.int64], key: int) -> int:
    slot = _home_slot(slots, key)
    while slots[slot, 1] and slots[slot, 0] != key:
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@kernel
def _number(slots: NDArray[np.int64], keys: Int64Array, num_ids: int, ids: Int32Array) -> int:
    for key in keys:
        prefetch(slots, 2 * _home_slot(slots, key))
    for position in range(len(keys)):
        slot = _slot_for(slots, keys[position])
        if slots[slot, 1] == 0:
            num_ids += 1
            slots[slot, 0], slots[slot, 1] = keys[position], num_ids
        ids[position] = slots[slot, 1]
    return num_ids


@kernel
def _doubled(slots: NDArray[np.int64]) -> NDArray[np.int64]:
    larger = np.zeros((2 * len(slots), 2), np.int64)
    for old in range(len(slots)):
        if slots[old, 1]:
            slot = _slot_for(larger, slots[old, 0])
            larger[slot, 0], larger[slot, 1] = slots[old, 0], slots[old, 1]
    return larger
