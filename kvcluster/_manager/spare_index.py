"""The memory for an index, which a standby keeps ready for its term."""

import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcluster._core.kernels import madvise
from kvcluster._core.settings.config import Config
from kvcluster._index.tree import buckets_for
from kvcluster._manager.index import IndexMemory

_MIN_PARTS_PER_STEP = 1 << 15
# A step costs some 10 ms of page faults. A standby serves no look-ups, and heartbeats can wait that long.
_MAX_PARTS_PER_STEP = 1 << 17
# Builds of Python against old headers, such as conda-forge's, have no name for these.
_MADV_HUGEPAGE, _MADV_NOHUGEPAGE = 14, 15


class SpareIndex:
    """Fresh memory would double the time that loading the directories takes, so it is touched beforehand.

    It is taken in huge pages where the kernel has them, since loading goes all over it and would miss the TLB.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._memory: IndexMemory | None = None
        self._num_ready = 0

    def grow_towards(self, num_parts: int) -> None:
        """Take one step, unless the memory for that many parts is nearly there."""
        start = self._num_ready
        stop = min(start + _MAX_PARTS_PER_STEP, num_parts, self._config.max_blocks)
        if stop - start < _MIN_PARTS_PER_STEP:
            return
        if self._memory is None:
            self._memory = IndexMemory.reserve(self._config.policy, self._config.max_blocks)
            _advise(self._memory, _MADV_HUGEPAGE)
        for rows in _rows_for(self._memory, start, stop):
            rows.view(np.uint8)[:: mmap.PAGESIZE] = 0
        self._num_ready = stop

    def take(self) -> IndexMemory:
        memory, self._memory, self._num_ready = self._memory, None, 0
        if memory is None:
            return IndexMemory.reserve(self._config.policy, self._config.max_blocks)
        # It keeps the huge pages that it has. Getting another can take milliseconds, which look-ups would wait for.
        _advise(memory, _MADV_NOHUGEPAGE)
        return memory


def _rows_for(memory: IndexMemory, start: int, stop: int) -> list[NDArray[Any]]:
    """The rows that these parts, counted from 0, take in an index that is being loaded. They begin as zeros."""
    tables = memory.table.tree.blocks, memory.table.parts, memory.policy.links
    return [*(rows[start:stop] for rows in tables), buckets_for(memory.table.tree, start, stop)]


def _advise(memory: IndexMemory, advice: int) -> None:
    for rows in _rows_for(memory, 0, memory.max_parts):
        madvise(rows.ctypes.data, rows.nbytes, advice)  # A refusal only costs speed.
