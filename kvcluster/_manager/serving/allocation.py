"""Allocating a write's parts, a slice at a time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kvcluster._core.errors import KVClusterError
from kvcluster._core.limits import MAX_PARTS_PER_CALL
from kvcluster._core.records import ROW
from kvcluster._core.types import Records
from kvcluster._index.write_rules import SLICE_KEYS, SLICE_PARTS
from kvcluster._manager.catalog import ListedInstance
from kvcluster._manager.index import NO_SLICE, Index, Slice, WriteRequest
from kvcluster._manager.tasks import Task

_NO_ROWS = np.empty(0, ROW)


class Allocation(NamedTuple):
    """The parts that a write got, and how many of its blocks there was no room for.

    `last` is the slice that has not been granted yet.
    """

    rows: Records
    num_unplaced: int
    last: Slice


def allocate(
    index: Index,
    instance: ListedInstance,
    request: WriteRequest,
    wall_s: float,
    grant: Callable[[Records, Records], None],
    check: Callable[[], None],
    first: Slice | None = None,
) -> Task[Allocation]:
    """`grant` gets the rows and entries of each slice but the last. After each pause, `check` may end it by raising.

    A usual write is one slice, and never yields. One that fails or is refused is left with no part. `first` is the
    first slice of a short write, if it has that already.
    """
    keys, granted, last = request.keys, _Rows(), NO_SLICE
    if len(keys) * instance.num_specs > SLICE_PARTS:
        room_bytes, fits = yield from _survey(index, instance, request, check)
        if not fits and not request.takes_any_prefix:
            return Allocation(_NO_ROWS, len(keys), NO_SLICE)
        last = NO_SLICE._replace(room_bytes=max(0, room_bytes))
    try:
        last = first or index.allocate(instance, request, wall_s, last)
        while last.stop < len(keys) and not last.num_unplaced:
            grant(last.rows, last.entries)
            granted.add(last.rows)
            yield None
            check()
            last = index.allocate(instance, request, wall_s, last)
    except KVClusterError:
        yield from drop_rows(index, instance, granted.rows)
        raise
    rows = granted.add(last.rows) if len(granted.rows) else last.rows
    num_unplaced = last.num_unplaced and last.num_unplaced + int(np.count_nonzero(request.set_of_key[last.stop :] >= 0))
    if num_unplaced and not request.takes_any_prefix:
        yield from drop_rows(index, instance, rows[::-1])
        return Allocation(_NO_ROWS, num_unplaced, NO_SLICE)
    return Allocation(rows, num_unplaced, last)


def drop_rows(index: Index, instance: ListedInstance, rows: Records) -> Task[None]:
    for start in range(0, len(rows), SLICE_PARTS):
        if start:
            yield None
        index.drop_generations(instance, rows[start : start + SLICE_PARTS])


class _Rows:
    """The rows of a write's slices. Joining them all at the end would hold the leader."""

    def __init__(self) -> None:
        self.rows = self._room = _NO_ROWS

    def add(self, rows: Records) -> Records:
        if not len(self._room):
            self._room = np.empty(MAX_PARTS_PER_CALL, ROW)
        self._room[len(self.rows) :][: len(rows)] = rows
        self.rows = self._room[: len(self.rows) + len(rows)]
        return self.rows


def _survey(
    index: Index, instance: ListedInstance, request: WriteRequest, check: Callable[[], None]
) -> Task[tuple[int, bool]]:
    """The room for all of a long write's blocks, and whether they fit. Its first slice could not know of its last."""
    set_bytes, set_parts = request.spec_sets @ np.array(instance.spec_bytes), request.spec_sets.sum(1)
    num_bytes = held_bytes = num_parts = 0
    for start in range(0, len(request.keys), SLICE_KEYS):
        if start:
            yield None
            check()
        keys, firsts = np.unique(request.keys[start : start + SLICE_KEYS], return_index=True)
        blocks, sets = index.table.tree.blocks.take(index.find(instance, keys)), request.set_of_key[start + firsts]
        new_sets = sets[(blocks["num_bytes"] == 0) & (sets >= 0)]
        num_parts += int(set_parts[new_sets].sum())
        num_bytes += int(set_bytes[new_sets].sum() + blocks["num_bytes"].sum())
        held_bytes += int(blocks["num_bytes"][blocks["num_holds"] > 0].sum())
    room_bytes = index.room_for(instance.group.queue, request.avoided, held_bytes)
    return room_bytes, not num_parts or (num_parts <= index.max_parts and num_bytes <= room_bytes)
