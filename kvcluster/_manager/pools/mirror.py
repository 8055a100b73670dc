"""Loading a pool's directory into an index. A leader and a standby both do it here."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from kvcluster._core.records import ENTRY, GENERATION_EPOCH_SHIFT, ROW
from kvcluster._core.types import BoolArray, Int32Array, Records
from kvcluster._manager.consensus.state import Member, State
from kvcluster._manager.index import Index


class Cutoffs(NamedTuple):
    """Of a pool's parts, those of a generation below `first_kept` go, and those below `first_served` are held back."""

    first_kept: int
    first_served: int

    @classmethod
    def of(cls, state: State, pool_id: str) -> "Cutoffs":
        member = state.members.get(pool_id, Member(""))
        first_served_epoch = member.first_epoch if state.is_holding_back else 0
        return cls(member.first_kept_epoch << GENERATION_EPOCH_SHIFT, first_served_epoch << GENERATION_EPOCH_SHIFT)


class Mirror:
    """What a manager has been sent of one directory. Each of its parts is either in the index or in `unlisted`.

    The index takes no part that it has no room for, or whose instance it does not know. A leader frees those, once
    it has dropped what is stale. A standby offers them again, since it may only be behind.
    """

    def __init__(self, index: Index, number: int, granule_bytes: int, num_slots: int, cutoffs: Cutoffs) -> None:
        self.number, self.cutoffs = number, cutoffs
        self.is_whole = False
        self.unlisted: Records = np.empty(0, ENTRY)
        self._index = index
        self._is_free = np.ones(num_slots, np.bool_)
        # No part has been seen in a slot from here on.
        self._num_slots = 0
        index.open_pool(number, granule_bytes)

    def load(
        self, entries: Records, unwanted: BoolArray | None, on_new: Callable[[Int32Array], None] | None = None
    ) -> None:
        """List stored parts, as `Index.load` does."""
        self._num_slots = max(self._num_slots, int(entries["slot"].max(initial=-1)) + 1)
        if self._num_slots > len(self._is_free):
            self._is_free = np.append(self._is_free, np.ones(self._num_slots, np.bool_))
        self._is_free[entries["slot"]] = False
        if self.cutoffs.first_kept:
            is_discarded = entries["generation"] < self.cutoffs.first_kept
            unwanted = is_discarded if unwanted is None else unwanted | is_discarded
        taken = self._index.load(self.number, entries, unwanted, self.cutoffs.first_served, on_new)
        if not taken.all():
            self.unlisted = np.concatenate([self.unlisted, entries[~taken]])

    def load_unlisted(self, unwanted: BoolArray | None, on_new: Callable[[Int32Array], None] | None = None) -> None:
        entries, self.unlisted = self.unlisted, self.unlisted[:0].copy()
        self.load(entries, unwanted, on_new)

    def note_freed(self, changes: Records) -> None:
        """The pool has freed these parts, which the caller takes out of the index."""
        slots = changes["slot"]
        self._is_free[slots[slots < self._num_slots]] = True
        if len(self.unlisted):
            self.unlisted = self.unlisted[~self._is_free[self.unlisted["slot"]]]

    def take_unlisted(self) -> Records:
        """The rows of the parts that the index has not taken. The caller must have the pool free them."""
        rows = np.zeros(len(self.unlisted), ROW)
        rows["slot"], rows["generation"] = self.unlisted["slot"], self.unlisted["generation"]
        self.note_freed(rows)
        return rows

    def offer_slots(self) -> Iterator[int]:
        return self._index.offer_slots(self.number, self._is_free[: self._num_slots])
