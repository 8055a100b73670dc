"""The pinned memory that a route's batches pass through, one behind the other and then from the start again."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class Region:
    start: int
    stop: int
    memory: Any
    # Behind the last copies between it and the device.
    fences: list[Any] = field(default_factory=list)

    def wait(self) -> None:
        for fence in self.fences:
            fence.synchronize()


class Ring:
    def __init__(self, num_bytes: int, is_pinned: bool) -> None:
        self._is_pinned = is_pinned
        self._memory = self._allocate(num_bytes)
        # Oldest first.
        self._in_use: deque[Region] = deque()

    def take(self, num_bytes: int) -> Region:
        """The next region, once the device has done with it. The ring grows only for one that is larger than itself."""
        if num_bytes > len(self._memory):
            self.wait()
            self._memory = self._allocate(num_bytes)
        start = self._next_start(num_bytes)
        stop = start + num_bytes
        while any(region.start < stop and start < region.stop for region in self._in_use):
            self._in_use.popleft().wait()
        self._in_use.append(region := Region(start, stop, self._memory[start:stop]))
        return region

    def spares(self, region: Region, num_bytes: int) -> bool:
        """Whether taking this much next leaves the region as it is."""
        start = self._next_start(num_bytes)
        return start >= region.stop or start + num_bytes <= region.start

    def wait(self) -> None:
        while self._in_use:
            self._in_use.popleft().wait()

    def _next_start(self, num_bytes: int) -> int:
        start = self._in_use[-1].stop if self._in_use else 0
        return start if start + num_bytes <= len(self._memory) else 0

    def _allocate(self, num_bytes: int) -> Any:
        return torch.empty(num_bytes, dtype=torch.uint8, device="cpu", pin_memory=self._is_pinned)
