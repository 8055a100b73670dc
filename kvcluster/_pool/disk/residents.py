"""Which parts in memory are also on disk, and which are cold. The order is CLOCK, on the marks that readers set."""

import numpy as np
from numpy.typing import NDArray

from kvcluster._arena.arena import Arena
from kvcluster._core.kernels import kernel, reserve
from kvcluster._core.types import Int32Array, Records

# A chain's status. UNLISTED is for one that is free or being filled.
UNLISTED = 0
UNSAVED = 1
SAVING = 2
SAVED = 3
_PICKED = 4

# Which parts `pick` takes. Only COLDEST clears marks.
ANY = 0
COLDEST = 1
ONLY_HOT = 2

_RESIDENT = np.dtype([("slot", "i4"), ("num_granules", "i4"), ("num_readers", "i4")])
_MAX_PICKED = 1 << 13


class Residents:
    """Indexed by a chain's first extent, since those ids are dense where most slots are on disk."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._rows = reserve(len(arena.all_extents), _RESIDENT)
        self.slots: Int32Array = self._rows["slot"]
        self._num_readers: Int32Array = self._rows["num_readers"]
        self._statuses: NDArray[np.uint8] = reserve(len(arena.all_extents), np.uint8)
        self._num_granules = np.zeros(_PICKED, np.int64)
        self._hands = np.zeros(_PICKED, np.int64)

    def bytes_in(self, status: int) -> int:
        return int(self._num_granules[status]) * self._arena.granule_bytes

    def add(self, parts: Records, status: int) -> None:
        """List these entries' chains, whether or not they were listed."""
        chains = parts["first_extent"].copy()
        self.change(chains, UNLISTED)
        self.slots[chains] = parts["slot"]
        self._rows["num_granules"][chains] = -(-parts["num_bytes"].astype(np.int64) // self._arena.granule_bytes)
        self._arena.extents["was_read"][chains] = 0
        self.change(chains, status)

    def add_readers(self, chains: Int32Array, change: int) -> None:
        """A chain stays in memory while it has readers."""
        self._num_readers[chains] += change

    def change(self, chains: Int32Array, status: int) -> None:
        _change(self._rows, self._statuses, self._num_granules, chains, status)

    def pick(self, status: int, num_bytes: int, which: int) -> Int32Array:
        """Chains with this status that add up to `num_bytes`, or fewer."""
        num_granules = min(-(-num_bytes // self._arena.granule_bytes), int(self._num_granules[status]))
        return _pick(self._arena.extents, self._rows, self._statuses, self._hands, status, num_granules, which)


@kernel
def _change(
    rows: Records, statuses: NDArray[np.uint8], num_granules: NDArray[np.int64], chains: Int32Array, status: int
) -> None:
    for chain in chains:
        num_granules[statuses[chain]] -= rows[chain].num_granules
        num_granules[status] += rows[chain].num_granules
        statuses[chain] = status


@kernel
def _pick(
    extents: Records,
    rows: Records,
    statuses: NDArray[np.uint8],
    hands: NDArray[np.int64],
    status: int,
    num_granules: int,
    which: int,
) -> Int32Array:
    picked, num_picked, chain = np.empty(_MAX_PICKED, np.int32), 0, hands[status]
    for step in range(len(extents) * (2 if which == COLDEST else 1)):
        if num_granules <= 0 or num_picked == _MAX_PICKED:
            break
        chain = chain + 1 if chain + 1 < len(extents) else 0
        if statuses[chain] != status or (which == COLDEST and status == SAVED and rows[chain].num_readers):
            continue
        if which == COLDEST and extents[chain].was_read and step < len(extents):
            extents[chain].was_read = 0
        elif which != ONLY_HOT or extents[chain].was_read:
            statuses[chain], picked[num_picked] = _PICKED, chain
            num_picked, num_granules = num_picked + 1, num_granules - rows[chain].num_granules
    hands[status] = chain
    for index in range(num_picked):
        statuses[picked[index]] = status
    return picked[:num_picked]
