"""Allocating a write's parts, a slice at a time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kvcluster._core.errors import KVClusterError
from kvcluster._core.limits import MAX_PARTS_PER_CALL
from kvcluster._core.records import ROW
from kvcluster._core.types import Records
from kvcluster._index.write_rules import NEEDS_ANY_LOCATION, NEEDS_EACH_SPEC, SLICE_KEYS, SLICE_PARTS
from kvcluster._index.writes import are_wanted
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


class Survey(NamedTuple):
    """The room for all of a write's blocks, whether they fit, and how many of them have no part yet.

    The first of those comes after `num_leading_blocks`.
    """

    room_bytes: int
    fits: bool
    num_new_blocks: int
    num_leading_blocks: int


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
    keys, granted, last, num_cut = request.keys, _Rows(), NO_SLICE, 0
    needs_ends = request.skip_rule == NEEDS_EACH_SPEC and instance.num_dense_specs < instance.num_specs
    if first is None and _may_take_slices(index, instance, request):
        room_bytes, fits, _, num_leading = yield from survey(index, instance, request, check)
        if not fits and not request.takes_any_prefix:
            return Allocation(_NO_ROWS, len(keys), NO_SLICE)
        last = NO_SLICE._replace(room_bytes=max(0, room_bytes))
        if needs_ends and last.room_bytes < len(keys) * instance.dense_bytes:
            # Nothing is evicted for blocks that no end can follow.
            keys = keys[: max(num_leading, _last_end(request, last.room_bytes // instance.dense_bytes))]
            num_cut = int(np.count_nonzero(request.set_of_key[len(keys) :] >= 0))
            request = request._replace(keys=keys, set_of_key=request.set_of_key[: len(keys)])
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
    if last.num_declined:
        last, num_cut = last._replace(num_declined=last.num_declined + num_cut), 0
    rows = granted.add(last.rows) if len(granted.rows) else last.rows
    num_unplaced = last.num_unplaced and last.num_unplaced + int(np.count_nonzero(request.set_of_key[last.stop :] >= 0))
    if num_unplaced and not request.takes_any_prefix:
        yield from drop_rows(index, instance, rows[::-1])
        return Allocation(_NO_ROWS, num_unplaced, NO_SLICE)
    if num_unplaced and needs_ends:
        num_kept = int(np.searchsorted(rows["position"], _last_end(request, last.stop - last.num_unplaced)))
        num_last = max(0, len(last.rows) - (len(rows) - num_kept))
        num_cut += int(np.count_nonzero(np.diff(rows["position"][num_kept:], prepend=-1)))
        yield from drop_rows(index, instance, rows[num_kept:][::-1])
        rows, last = rows[:num_kept], last._replace(rows=last.rows[:num_last], entries=last.entries[:num_last])
        try:
            check()
        except KVClusterError:
            yield from drop_rows(index, instance, rows)
            raise
    return Allocation(rows, num_unplaced + num_cut, last)


def _last_end(request: WriteRequest, max_blocks: int) -> int:
    return int(request.ends[request.ends <= max_blocks].max(initial=0))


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


def _may_take_slices(index: Index, instance: ListedInstance, request: WriteRequest) -> bool:
    """Looking at the parts that blocks have counts towards a slice too, so only half of one is sure."""
    max_blocks = SLICE_PARTS // 2 // instance.num_specs
    if not max_blocks < len(request.keys) <= SLICE_KEYS:
        return len(request.keys) > max_blocks
    keys = request.keys[request.set_of_key >= 0]
    if len(keys) > max_blocks and request.skip_rule in (NEEDS_EACH_SPEC, NEEDS_ANY_LOCATION):
        keys = keys[index.table.tree.blocks["num_serving_specs"][index.find(instance, keys)] < instance.num_specs]
    return len(keys) > max_blocks


def survey(index: Index, instance: ListedInstance, request: WriteRequest, check: Callable[[], None]) -> Task[Survey]:
    """Go over a write without changing anything. Its first slice could not know of its last."""
    set_bytes, set_parts = request.spec_sets @ np.array(instance.spec_bytes), request.spec_sets.sum(1)
    tree, queue = index.table.tree, instance.group.queue
    num_bytes = held_bytes = num_new_parts = num_unheld_parts = num_new_blocks = 0
    num_leading = len(request.keys)
    for start in range(0, len(request.keys), SLICE_KEYS):
        if start:
            yield None
            check()
        keys, firsts = np.unique(request.keys[start : start + SLICE_KEYS], return_index=True)
        found, sets = index.find(instance, keys), request.set_of_key[start + firsts]
        blocks = tree.blocks.take(found)
        is_wanted = are_wanted(index.table, found, request.spec_sets, sets, request.skip_rule)
        num_new_blocks += int(np.count_nonzero(is_wanted & (blocks["num_bytes"] == 0)))
        num_leading = int((start + firsts[is_wanted & (blocks["num_bytes"] == 0)]).min(initial=num_leading))
        num_new_parts += int(set_parts[sets[is_wanted]].sum())
        num_unheld_parts += int(tree.num_parts[found[blocks["num_holds"] == 0]].sum())
        num_bytes += int(set_bytes[sets[is_wanted]].sum() + blocks["num_bytes"].sum())
        held_bytes += int(blocks["num_bytes"][blocks["num_holds"] > 0].sum())
    room_bytes = index.room_for(queue, request.avoided, held_bytes)
    fits = num_new_parts + num_unheld_parts <= index.room_for_parts(queue) and num_bytes <= room_bytes
    return Survey(room_bytes, fits or not num_new_parts, num_new_blocks, num_leading)
