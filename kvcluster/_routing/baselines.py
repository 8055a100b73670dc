"""Routers that never ask the cache. Replays run behind them, and `optimize` compares ours with them."""

import itertools
import random
from typing import Protocol

from kvcluster._core.types import Int64Array

# A conversation branches now and then, when a turn is edited or retried. A system prompt does for each new user.
_MAX_BRANCHES = 16
# A node's load is mostly the work of the last few hundred requests.
_LOAD_DECAY = 0.995
_REMEMBERED_BLOCKS = 1 << 20


class Baseline(Protocol):
    def route(self, keys: Int64Array) -> int:
        """The number of the node that serves this prompt."""


class RandomRouter:
    def __init__(self, num_nodes: int, seed: int) -> None:
        self._num_nodes, self._random = num_nodes, random.Random(seed)

    def route(self, keys: Int64Array) -> int:
        return self._random.randrange(self._num_nodes)


class RoundRobinRouter:
    def __init__(self, num_nodes: int) -> None:
        self._nodes = itertools.cycle(range(num_nodes))

    def route(self, keys: Int64Array) -> int:
        return next(self._nodes)


class StickyRouter:
    """Keeps each conversation on one node, and gives a new one to the least loaded. It never asks the cache.

    Traces name no conversations. So a prompt continues the one that brought the last of its blocks that has been seen
    before, unless many prompts have gone on from that block in different ways: it then ends a prefix that they share.
    """

    def __init__(self, num_nodes: int, remembered_blocks: int = _REMEMBERED_BLOCKS) -> None:
        self._loads = [0.0] * num_nodes
        self._remembered_blocks = remembered_blocks
        # Each block's node and number of branches. When `_recent` is full it becomes `_older`, which is forgotten.
        self._recent: dict[int, tuple[int, int]] = {}
        self._older: dict[int, tuple[int, int]] = {}

    def route(self, keys: Int64Array) -> int:
        chain = keys.tolist()
        num_seen = len(chain)
        while num_seen and not self._recall(chain[num_seen - 1]):
            num_seen -= 1
        node = min(range(len(self._loads)), key=self._loads.__getitem__)
        if num_seen and (last_seen := self._recall(chain[num_seen - 1])):
            home, num_branches = last_seen
            self._recent[chain[num_seen - 1]] = (home, num_branches + (num_seen < len(chain)))
            if num_branches < _MAX_BRANCHES:
                node = home
        self._recent.update(dict.fromkeys(chain[num_seen:], (node, 1)))
        if num_seen < len(chain):
            self._recent[chain[-1]] = (node, 0)
        if len(self._recent) >= self._remembered_blocks:
            self._older, self._recent = self._recent, {}
        self._loads = [load * _LOAD_DECAY for load in self._loads]
        # The engine computes the new blocks, and the prompt's end.
        self._loads[node] += len(chain) - num_seen + 1
        return node

    def _recall(self, key: int) -> tuple[int, int] | None:
        return self._recent.get(key) or self._older.get(key)
