"""An empty index that a standby keeps ready for its term."""

import mmap

import numpy as np

from kvcluster._contract.config import Config
from kvcluster._manager.index import Index

# About 2 ms of page faults. A standby serves no look-ups, and heartbeats can wait that long.
_PARTS_PER_STEP = 1 << 15


class SpareIndex:
    """Fresh memory costs a third of the time that loading the directories takes, so it is touched beforehand."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._index: Index | None = None
        self._num_ready = 0

    def grow_towards(self, num_parts: int) -> None:
        """Take one step, unless the memory for that many parts is nearly there."""
        start, stop = self._num_ready, self._num_ready + _PARTS_PER_STEP
        if stop <= min(num_parts, self._config.max_blocks):
            self._index, self._num_ready = self._index or self._new_index(), stop
            for rows in self._index.memory_for(start, stop):
                rows.view(np.uint8)[:: mmap.PAGESIZE] = 0

    def take(self, first_generation: int) -> Index:
        index, self._index, self._num_ready = self._index or self._new_index(), None, 0
        index.next_generation = first_generation
        return index

    def _new_index(self) -> Index:
        return Index(self._config.policy, self._config.max_blocks, first_generation=0)
