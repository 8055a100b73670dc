"""A policy that learns when blocks are used again, and evicts those that earn the fewest hits for their space.

`kinds` sorts blocks by how they were last used. `waits` counts, by kind and age, how long blocks wait and how often
a hit ends the wait, and `history` lets it follow blocks past their eviction. `forecast` turns the counts into a worth
for each kind and age. `lanes` keeps the blocks in order, `uses` records look-ups and writes, and `victims` evicts.
"""

import numpy as np
from numpy.typing import NDArray

from kvcluster._core.kernels import reserve
from kvcluster._core.types import Int32Array, Records
from kvcluster._index.eviction.adaptive import forecast, uses, victims
from kvcluster._index.eviction.adaptive.history import MIN_ENTRIES, new_history
from kvcluster._index.eviction.adaptive.lanes import new_links
from kvcluster._index.eviction.adaptive.state import STATE

_MAX_VICTIMS = 4096


class AdaptivePolicy:
    """Time is the number of writes so far, so a trace gives the same result at any speed."""

    def __init__(self, blocks: Records, min_history: int = MIN_ENTRIES) -> None:
        self._blocks = blocks
        self.links = new_links(len(blocks))
        self._state = reserve(1, STATE)
        self._history = new_history(self._state, len(blocks), min_history)
        self._victims = np.empty(_MAX_VICTIMS, np.int32)

    def on_lookup(self, chain: Int32Array) -> None:
        uses.look_up(self._blocks, self.links, self._state, chain)

    def on_write(self, chain: Int32Array) -> None:
        uses.write(self._blocks, self.links, self._state, self._history, chain)
        # Also when there is nothing to learn yet, so that a first write leaves nothing to compile later.
        forecast.advance(self._state)

    def on_load(self, blocks: Int32Array) -> None:
        uses.load(self._blocks, self.links, self._state, blocks)

    def on_release(self, blocks: Int32Array) -> None:
        victims.release(self._blocks, self.links, self._state, blocks)

    def forget(self, blocks: Int32Array) -> None:
        victims.forget(self._blocks, self.links, self._state, blocks)

    def evict(self, queue: int, num_bytes: int, num_blocks: int) -> Int32Array:
        num_victims = victims.evict(
            self._blocks, self.links, self._state, self._history, queue, num_bytes, num_blocks, self._victims
        )
        return self._victims[:num_victims].copy()

    def heat(self, blocks: Int32Array) -> NDArray[np.float64]:
        return victims.heat(self.links, self._state, blocks)

    def worth(self, queue: int) -> float:
        return victims.next_victim(self.links, self._state, queue)[1]
