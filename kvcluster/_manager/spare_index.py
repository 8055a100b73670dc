"""An empty index that a standby keeps ready for its term."""

import mmap

import numpy as np

from kvcluster._core.kernels import madvise
from kvcluster._core.settings.config import Config
from kvcluster._manager.index import Index

_MIN_PARTS_PER_STEP = 1 << 15
# Some 10 ms of page faults. A standby serves no look-ups, and heartbeats can wait that long.
_MAX_PARTS_PER_STEP = 1 << 17
# Builds of Python against old headers, such as conda-forge's, have no name for these.
_MADV_HUGEPAGE, _MADV_NOHUGEPAGE = 14, 15


class SpareIndex:
    """Fresh memory would double the time that loading the directories takes, so it is touched beforehand.

    It is taken in huge pages where the kernel has them, since loading goes all over it and would miss the TLB.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._index: Index | None = None
        self._num_ready = 0

    def grow_towards(self, num_parts: int) -> None:
        """Take one step, unless the memory for that many parts is nearly there."""
        start = self._num_ready
        stop = min(start + _MAX_PARTS_PER_STEP, num_parts, self._config.max_blocks)
        if stop - start < _MIN_PARTS_PER_STEP:
            return
        if self._index is None:
            self._index = self._new_index()
            self._advise(self._index, _MADV_HUGEPAGE)
        for rows in self._index.memory_for(start, stop):
            rows.view(np.uint8)[:: mmap.PAGESIZE] = 0
        self._num_ready = stop

    def take(self, first_generation: int) -> Index:
        if self._index is not None:
            # It keeps those that it has. Getting another can take milliseconds, which look-ups would wait for.
            self._advise(self._index, _MADV_NOHUGEPAGE)
        index, self._index, self._num_ready = self._index or self._new_index(), None, 0
        index.next_generation = first_generation
        return index

    def _new_index(self) -> Index:
        return Index(self._config.policy, self._config.max_blocks, first_generation=0)

    def _advise(self, index: Index, advice: int) -> None:
        for rows in index.memory_for(0, self._config.max_blocks):
            madvise(rows.ctypes.data, rows.nbytes, advice)  # A refusal only costs speed.
