"""What has lately changed in a directory, so that neither a standby nor a new leader has to walk all of it."""

from typing import NamedTuple

import numpy as np

from kvcluster._core.kernels import reserve, subroutine
from kvcluster._core.records import CHANGE, FILLED, GRANTED
from kvcluster._core.types import Int32Array, Int64Array, Records

MAX_RING_CHANGES = 1 << 19
# A manager that is further behind than this is better served by a scan.
_RING_CHANGES_PER_SLOT = 4
_MIN_GRANTS_TO_PRUNE = 4096


class Changes(NamedTuple):
    """The parts that were last stored or freed. Change number n is at `ring[n % len(ring)]`, and `total[0]` is next."""

    ring: Records
    total: Int64Array

    def since(self, number: int, max_changes: int) -> Records | None:
        """The next changes from that number on, or None if the ring no longer has the first."""
        num_changes = int(self.total[0]) - number
        if num_changes > len(self.ring):
            return None
        return self.ring[number % len(self.ring) :][: min(num_changes, max_changes)]


def new_changes(max_slots: int) -> Changes:
    return Changes(reserve(min(MAX_RING_CHANGES, _RING_CHANGES_PER_SLOT * max_slots), CHANGE), np.zeros(1, np.int64))


@subroutine
def note_change(changes: Changes, entry: np.record, is_freed: np.bool_) -> None:
    change = changes.ring[changes.total[0] % len(changes.ring)]
    change.key, change.generation, change.instance_uid = entry["key"], entry["generation"], entry["instance_uid"]
    change.slot, change.spec, change.is_freed = entry["slot"], entry["spec"], is_freed
    changes.total[0] += 1


class OpenSlots:
    """The slots whose write may be unfinished: those granted lately, pruned whenever they have doubled."""

    def __init__(self) -> None:
        self._slots = [np.empty(0, np.int32)]
        self._num_until_pruning = _MIN_GRANTS_TO_PRUNE

    def add(self, granted: Records, entries: Records) -> None:
        """Call it before the grant."""
        if self._num_until_pruning <= 0:
            self.find(entries)
        self._slots.append(granted["slot"].copy())
        self._num_until_pruning -= len(granted) + 1

    def find(self, entries: Records) -> Int32Array:
        slots = np.concatenate(self._slots)
        slots = slots[(slots >= 0) & (slots < len(entries))]
        states = entries["state"][slots]
        slots = np.sort(slots[(states == GRANTED) | (states == FILLED)])
        distinct: Int32Array = slots[np.diff(slots, prepend=-1) != 0]
        self._slots, self._num_until_pruning = [distinct], max(_MIN_GRANTS_TO_PRUNE, len(distinct))
        return distinct
