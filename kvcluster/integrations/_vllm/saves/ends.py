"""The points at which a request's prefix can be made resumable, for a model with windows or recurrent states.

Such a prefix resumes only at an end: a length, in blocks, whose window is stored. vLLM frees those pages as the request
goes on, so they are held from the step that fills them. An end is promised to the cluster only once all are in hand.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kvcluster._core.types import Int64Array
from kvcluster.integrations._vllm.geometry import Geometry
from kvcluster.integrations._vllm.jobs import NO_PAGE
from kvcluster.integrations._vllm.states import State

# Blocks may be filled this far ahead of their keys, through guessed tokens and a drafter's look-ahead.
_MAX_UNKEYED_BLOCKS = 2


class Ends:
    """Holds the windows of the wanted ends and of the latest one. That is about a block more than vLLM holds."""

    def __init__(self, geometry: Geometry, request_id: str, start: int, wanted: Iterable[int]) -> None:
        """The cluster can resume at `start`."""
        self._geometry, self._request_id, self._wanted = geometry, request_id, set(wanted)
        self._windows = {index: window for index, window in enumerate(geometry.windows) if window is not None}
        # By group and position.
        self._held: dict[int, dict[int, list[Any]]] = {index: {} for index in self._windows}
        # Those whose pages have not all been sent.
        self.promised: list[int] = []
        self.last_promised = self.latest = start
        self._num_sent = self._num_filled = self._num_keyed = start

    def advance(self, num_filled: int, num_keyed: int, states: Sequence[State]) -> None:
        """After this step `num_filled` blocks are full. Keys describe the first `num_keyed`."""
        if not states and num_filled <= self._num_filled and num_keyed == self._num_keyed:
            return
        self._num_keyed, block_size = num_keyed, self._geometry.block_size
        candidates = {*self._wanted, *self._coming_ends}
        for state in states:
            end, rest = divmod(state.num_tokens, block_size)
            if not rest and end - 1 not in self._held[state.group]:
                self._held[state.group][end - 1] = self._geometry.hold([state.page])
        for index in self._windows:
            if self._geometry.groups[index].is_recurrent:
                candidates.update(position + 1 for position in self._held[index])
        self._hold_windows(candidates, num_filled)
        self.latest = max([self.latest, *(end for end in candidates if self._is_in_hand(end))])
        self._release_unneeded()

    def promise(self) -> None:
        """The latest end is to be saved, with the wanted ones before it."""
        if self.latest > self.last_promised:
            self.promised += sorted(filter(self._is_in_hand, {*self._wanted, self.latest}))
            self._wanted, self.last_promised = {end for end in self._wanted if end > self.latest}, self.latest

    def run_from(self, start: int, stop: int) -> tuple[int, dict[int, Int64Array]]:
        """How far the same groups have promised pages, and a table for each of them."""
        edges = (edge for end in self.promised for window in self._windows.values() for edge in (end - window, end))
        stop = min([stop, *(edge for edge in edges if edge > start)])
        return stop, {
            index: np.array([[page.block_id for page in self._held[index][at]] for at in range(start, stop)], np.int64)
            for index, window in self._windows.items()
            if any(end - window <= start < end for end in self.promised)
        }

    def record_sent(self, stop: int) -> None:
        self._num_sent, self.promised = stop, [end for end in self.promised if end > stop]
        self._release_unneeded()

    @property
    def frees_any(self) -> bool:
        return any(self._geometry.frees_any(pages) for held in self._held.values() for pages in held.values())

    def make_way(self) -> bool:
        """Give up the unpromised pages that only this keeps from vLLM. False if there are none."""
        has_freed = False
        for index, held in self._held.items():
            for position in sorted(held.keys() - self._positions(index, self.promised), reverse=True):
                if self._geometry.frees_any(held[position]):
                    self._geometry.release(held.pop(position))
                    has_freed = True
        self.latest = max([self.last_promised, *filter(self._is_in_hand, {*self._wanted, self.latest})])
        return has_freed

    def close(self) -> None:
        for held in self._held.values():
            self._geometry.release([page for position in sorted(held) for page in held.pop(position)])

    @property
    def _coming_ends(self) -> range:
        return range(self._num_keyed, self._num_keyed + _MAX_UNKEYED_BLOCKS + 1)

    def _positions(self, index: int, ends: Iterable[int]) -> set[int]:
        """The unsent blocks of a group that these ends need."""
        return set().union(*(range(max(end - self._windows[index], self._num_sent), end) for end in ends))

    def _hold_windows(self, ends: set[int], num_filled: int) -> None:
        first, self._num_filled = self._num_filled, max(self._num_filled, num_filled)
        if num_filled <= first:
            return
        tables = self._geometry.pages_of(self._request_id, first, num_filled)
        for index, held in self._held.items():
            if not self._geometry.groups[index].is_recurrent:
                for position in self._positions(index, ends):
                    if first <= position < num_filled and NO_PAGE not in (
                        row := tables[index][position - first].tolist()
                    ):
                        held[position] = self._geometry.hold(row)

    def _is_in_hand(self, end: int) -> bool:
        """What lies before the last promised end is part of that one's window."""
        return self.last_promised < end <= self._num_keyed and all(
            self._held[index].keys() >= set(range(max(end - window, self.last_promised), end))
            for index, window in self._windows.items()
        )

    def _release_unneeded(self) -> None:
        ends = {*self._wanted, *self.promised, self.latest, *self._coming_ends}
        for index, held in self._held.items():
            unneeded = sorted(held.keys() - self._positions(index, ends))
            self._geometry.release([page for position in unneeded for page in held.pop(position)])
