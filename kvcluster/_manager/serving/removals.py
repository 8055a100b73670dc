"""Removals, which are acknowledged only once no failover, restart or returning pool can undo them."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np
from msgspec.structs import replace

from kvcluster._core import masks
from kvcluster._core.errors import KVClusterError, invalid_argument
from kvcluster._core.types import BoolArray, Int64Array, Records
from kvcluster._index.removal import PartFilter
from kvcluster._manager.catalog import ListedInstance
from kvcluster._manager.consensus.state import END_OF_TIME_US, Removal, State, pack_keys
from kvcluster._manager.context import Context
from kvcluster._manager.index import Index
from kvcluster._manager.pools.restoration import with_pending
from kvcluster._manager.serving.holders import Holders
from kvcluster._manager.serving.removal_table import RemovalTable
from kvcluster._manager.tasks import Task
from kvcluster._protocol import messages as m

_SLICE_PARTS = 4096


class Removals:
    def __init__(self, context: Context, index: Index | None = None, holders: Holders | None = None) -> None:
        self._context, self._election, self._index = context, context.election, index or context.index
        self._holders: Holders = holders or context.links
        self._in_progress: list[Removal] = []
        # Apart, since the removals in progress change far more often.
        self._missed_table, self._running_table = RemovalTable(), RemovalTable()
        self._is_clearing = False

    def selects(self, pool_id: str, entries: Records) -> BoolArray | None:
        """Which of a joining pool's entries were removed without it, if any can have been."""
        missed, running = self._election.state.missed_removals, self._in_progress
        choices = []
        if any(applies := [pool_id in removal.pools for removal in missed]):
            choices.append(self._missed_table.selects(missed, applies, entries))
        if running:
            choices.append(self._running_table.selects(running, [True] * len(running), entries))
        return np.logical_or.reduce(choices) if choices else None

    def on_remove(self, request: m.Remove, instance: ListedInstance, keys: Int64Array) -> Task[None]:
        return self.remove_keys(instance, keys[~masks.selected(request.mask, len(keys))])

    def on_trim(self, request: m.Trim, instance: ListedInstance) -> Task[None]:
        begin_us, end_us = request.begin_us or 0, END_OF_TIME_US if request.end_us is None else request.end_us
        if not 0 <= begin_us <= end_us <= END_OF_TIME_US:
            raise invalid_argument("the time range must not be negative, or end before it begins")
        return self.trim(instance, begin_us, end_us)

    def remove_keys(self, instance: ListedInstance, keys: Int64Array) -> Task[None]:
        if len(keys):
            removal = Removal(instance.uid, self._index.next_generation, pack_keys(keys))
            yield from self._remove(instance, removal, self._drop_keys(instance, keys))

    def trim(self, instance: ListedInstance, begin_us: int, end_us: int) -> Task[None]:
        removal = Removal(instance.uid, self._index.next_generation, None, begin_us, end_us)
        self._context.recorder.trimmed(instance, begin_us, end_us)
        only = PartFilter(before_generation=removal.before_generation, begin_us=begin_us, end_us=end_us)
        yield from self._remove(instance, removal, self._index.sweep(only, instance))

    def _drop_keys(self, instance: ListedInstance, keys: Int64Array) -> Iterator[None]:
        """A slice also takes what was written since the first, as a removal that overlaps a write may."""
        step = max(1, _SLICE_PARTS // instance.num_specs)
        self._index.num_sweeps += 1
        try:
            for start in range(0, len(keys), step):
                if start:
                    yield
                self._index.drop_keys(instance, keys[start : start + step])
                self._context.recorder.removed(instance, keys[start : start + step])
        finally:
            self._index.num_sweeps -= 1

    def _remove(self, instance: ListedInstance, removal: Removal, slices: Iterator[None]) -> Task[None]:
        self._in_progress.append(removal)
        try:
            for _ in slices:
                yield None
                if instance.uid not in self._index.catalog.by_uid:
                    break  # The instance has gone, and its number may soon be another's.
            yield from self._confirm(instance, removal)
        finally:
            self._in_progress.remove(removal)

    def _confirm(self, instance: ListedInstance, removal: Removal) -> Task[None]:
        # Every pool must confirm, not only those that had the parts: a part that was evicted a moment ago is no
        # longer in the index, and would come back with the next leader if its pool had not heard of that.
        confirmed = yield from self._holders.sync()
        # Without any member, the disks of an earlier run may yet be all that the next start finds.
        state = self._election.state
        if not confirmed or state.members.keys() - confirmed or state.is_holding_back:

            def edit(state: State) -> State:
                absent = state.members.keys() - confirmed - state.awaited_pools
                return with_pending(_with_missed(state, removal, absent), removal)

            yield from self._election.change_state(edit)
            yield from self._context.save_state_in_pools(must_succeed=True)
            yield from self._context.wait_for_old_lease()

    def _record(self, removal: Removal, absent: Callable[[State], set[str]]) -> Task[None]:
        return self._election.change_state(lambda state: _with_missed(state, removal, absent(state)))

    def on_tick(self) -> None:
        removals = self._election.state.missed_removals
        if removals and not self._is_clearing:
            serving = {link.pool_id for link in self._holders.serving()}
            if any(removal.pools & serving for removal in removals):
                self._context.tasks.start(self._clear_applied(removals))

    def _clear_applied(self, removals: list[Removal]) -> Task[None]:
        self._is_clearing = True
        confirmed = yield from self._holders.sync()
        with contextlib.suppress(KVClusterError):
            yield from self._election.change_state(lambda state: state.with_applied(removals, confirmed))
        self._is_clearing = False


def _with_missed(state: State, removal: Removal, absent: set[str]) -> State:
    return state.with_missed(replace(removal, pools=frozenset(absent))) if removal.uid in state.uids else state
