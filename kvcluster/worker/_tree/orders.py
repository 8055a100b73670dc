"""The orders in which blocks are handed out and evicted."""

import heapq

from kvcluster.worker._tree.nodes import Node

_Entry = tuple[int, int, int]
_MIN_STALE_ENTRIES = 64


class FreeBlocks:
    """Hands out the lowest id first."""

    def __init__(self, num_blocks: int) -> None:
        self.capacity = num_blocks
        self.ids = list(range(num_blocks))

    def __len__(self) -> int:
        return len(self.ids)

    def take(self) -> int:
        return heapq.heappop(self.ids)

    def give_back(self, block: int) -> None:
        heapq.heappush(self.ids, block)


class Candidates:
    """Nodes that may be evicted: the longest unused first, then the deepest, then the oldest.

    A node's `last_used` must not change while it is listed. Unlisting leaves its entry in the heap, to be skipped.
    """

    def __init__(self) -> None:
        self._listed: dict[int, tuple[_Entry, Node]] = {}
        self._heap: list[_Entry] = []

    def set_listed(self, node: Node, is_listed: bool) -> None:
        if not is_listed:
            self._listed.pop(node.id, None)
        elif node.id not in self._listed:
            entry = (node.last_used, -node.depth, node.id)
            self._listed[node.id] = entry, node
            heapq.heappush(self._heap, entry)
            if len(self._heap) > 2 * len(self._listed) + _MIN_STALE_ENTRIES:
                self._heap = sorted(entry for entry, _ in self._listed.values())

    def pop(self) -> Node | None:
        while self._heap:
            entry = heapq.heappop(self._heap)
            if (listed := self._listed.get(entry[2])) and listed[0] is entry:
                return self._listed.pop(entry[2])[1]
        return None
