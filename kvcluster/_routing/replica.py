"""What a router can tell of a replica from the requests that it has sent there."""

import bisect
from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple

# A request that nobody has finished by then is taken to be lost, or its replica would look busy for good.
MAX_WAIT_S = 600.0
MAX_WAITING = 4096


class OwnCache:
    """The engine's own prefix cache: LRU, in which a prompt's end goes before its beginning, as in vLLM and SGLang."""

    def __init__(self, capacity_chunks: int) -> None:
        self._capacity_chunks = capacity_chunks
        self._chunks: OrderedDict[int, None] = OrderedDict()

    def match(self, chunks: Sequence[int]) -> int:
        # A chunk is never kept without those before it, so a binary search will do.
        return bisect.bisect_left(chunks, True, key=lambda chunk: chunk not in self._chunks)

    def use(self, chunks: Sequence[int]) -> None:
        kept = self._chunks
        for chunk in reversed(chunks[: self._capacity_chunks]):
            kept[chunk] = None
            kept.move_to_end(chunk)
        for _ in range(len(kept) - self._capacity_chunks):
            kept.popitem(last=False)


class _Waiting(NamedTuple):
    sent_at_s: float
    prefill_s: float


class Queue:
    """The prefills that a replica has yet to finish. Their ends are reported, so errors in the rates do not add up."""

    def __init__(self) -> None:
        self._waiting: OrderedDict[object, _Waiting] = OrderedDict()
        self._total_s = self._head_since_s = 0.0

    def add(self, request: object, prefill_s: float, now_s: float) -> None:
        if len(self._waiting) == MAX_WAITING:
            self.remove(next(iter(self._waiting)), now_s)
        if not self._waiting:
            self._total_s, self._head_since_s = 0.0, now_s
        self._waiting[request] = _Waiting(now_s, prefill_s)
        self._total_s += prefill_s

    def remove(self, request: object, now_s: float) -> None:
        if request in self._waiting:
            if request == next(iter(self._waiting)):
                self._head_since_s = now_s
            self._total_s -= self._waiting.pop(request).prefill_s

    def left_s(self, now_s: float) -> float:
        while self._waiting:
            request, head = next(iter(self._waiting.items()))
            if now_s - head.sent_at_s < MAX_WAIT_S:
                return max(0.0, self._total_s - min(head.prefill_s, now_s - self._head_since_s))
            self.remove(request, now_s)
        return 0.0
