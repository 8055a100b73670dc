"""The two ways between pages and a `Cache`. Each thread has a route of its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from kvcluster._core.types import Int64Array
from kvcluster.integrations._vllm.jobs import NO_PAGE
from kvcluster.integrations._vllm.pages import Pages

# Fills leading buffers, and says how many.
Get = Callable[[Any], int]
# Pages pass through a buffer of this size on the device. vLLM has given nearly all of its memory to the KV cache.
_PIECE_BYTES = 8 << 20


class Route(Protocol):
    """A table has a row of page numbers per block. A fence marks the device's work that must come first."""

    def read(self, parts: list[tuple[Pages, Int64Array]], fence: Any) -> list[Any]:
        """Each group's part of the blocks, as buffers for `Cache.put`. They are valid until the next call."""

    def fill(self, pages: Pages, table: Int64Array, fence: Any, get: Get) -> int:
        """Begin to load leading blocks, and return how many. No page gets bytes that failed their checksum."""

    def wait(self) -> None:
        """Return once no page is being read or written. A job ends with this, also after an error."""


class InPlace:
    """For pages in host memory, which the `Cache` reads and writes where they are."""

    def read(self, parts: list[tuple[Pages, Int64Array]], fence: Any) -> list[Any]:
        return [_buffers(pages, table) for pages, table in parts]

    def fill(self, pages: Pages, table: Int64Array, fence: Any, get: Get) -> int:
        buffers, num_filled = _buffers(pages, table), 0
        try:
            num_filled = get(buffers)
        finally:
            # Kernels may read a page's unused slots, and a NaN there would spread.
            for block in buffers[num_filled:]:
                for buffer in block:
                    buffer.fill(0)
        return num_filled

    def wait(self) -> None:
        pass


def _buffers(pages: Pages, table: Int64Array) -> list[list[Any]]:
    stacks = [stack.numpy() for stack in pages.stacks]
    return [
        [np.empty(s.shape[1:], s.dtype) if page == NO_PAGE else s[page] for page in row for s in stacks]
        for row in table.tolist()
    ]


@dataclass
class _HostBuffer:
    memory: Any
    # Behind the last copy between it and the device.
    fence: Any = None

    def wait(self) -> None:
        if self.fence is not None:
            self.fence.synchronize()


class Staged:
    """For pages on a device. They pass through host buffers, on a stream beside the model's.

    With two buffers, one is filled from the cluster while the other goes to the device.
    """

    def __init__(self, device: Any, batch_bytes: int, num_buffers: int) -> None:
        self._device, self._module = device, _stream_module(device)
        self._stream = self._module.Stream() if self._module is torch.cpu else self._module.Stream(device, priority=-1)
        self._is_asynchronous = self._module is not torch.cpu
        self._buffers = [_HostBuffer(self._allocate(batch_bytes)) for _ in range(num_buffers)]
        self._piece = torch.empty(_PIECE_BYTES, dtype=torch.uint8, device=device)

    def read(self, parts: list[tuple[Pages, Int64Array]], fence: Any) -> list[Any]:
        staged = self._stage(parts)
        with self._on_stream_after(fence):
            for (pages, table), pages_on_host in zip(parts, staged, strict=True):
                memory = pages.units.memory
                for rows, on_host, on_device in self._pieces(pages, table.ravel(), pages_on_host):
                    torch.index_select(memory, 0, rows, out=on_device.view(memory.dtype))
                    on_host.copy_(on_device, non_blocking=self._is_asynchronous)
        self.wait()
        return [rows.numpy().reshape(len(table), -1) for (_, table), rows in zip(parts, staged, strict=True)]

    def fill(self, pages: Pages, table: Int64Array, fence: Any, get: Get) -> int:
        (pages_on_host,) = self._stage([(pages, table)])
        num_filled = get(pages_on_host.numpy().reshape(len(table), -1))
        filled = table[:num_filled].ravel()
        # Pages leave a window from the front.
        first = int(np.count_nonzero(filled == NO_PAGE))
        if first < len(filled):
            with self._on_stream_after(fence):
                memory = pages.units.memory
                for rows, on_host, on_device in self._pieces(pages, filled[first:], pages_on_host[first : len(filled)]):
                    on_device.copy_(on_host, non_blocking=self._is_asynchronous)
                    memory.index_copy_(0, rows, on_device.view(memory.dtype))
        return num_filled

    def wait(self) -> None:
        for buffer in self._buffers:
            buffer.wait()

    def _allocate(self, num_bytes: int) -> Any:
        return torch.empty(num_bytes, dtype=torch.uint8, device="cpu", pin_memory=self._device.type == "cuda")

    def _stage(self, parts: list[tuple[Pages, Int64Array]]) -> list[Any]:
        """For each part, a row of the next host buffer per page. The buffer grows only for a block that is larger."""
        # A new thread is on GPU 0. Going back there would cost every rank a CUDA context in that GPU's memory.
        self._module.set_device(self._device)
        self._buffers.append(buffer := self._buffers.pop(0))
        buffer.wait()
        sizes = [table.size * pages.page_bytes for pages, table in parts]
        if sum(sizes) > len(buffer.memory):
            buffer.memory = self._allocate(sum(sizes))
        shares = buffer.memory[: sum(sizes)].split(sizes)
        return [share.view(table.size, -1) for share, (_, table) in zip(shares, parts, strict=True)]

    def _pieces(self, pages: Pages, numbers: Int64Array, pages_on_host: Any) -> Iterator[tuple[Any, Any, Any]]:
        """For each piece: its rows of the pages' memory, and its bytes on the host and on the device."""
        unit_bytes = pages.units.unit_bytes
        num_rows = len(self._piece) // unit_bytes
        on_device = self._piece[: num_rows * unit_bytes].view(num_rows, unit_bytes)
        on_host = pages_on_host.view(-1, unit_bytes).split(num_rows)
        for rows, piece in zip(pages.units.rows_of(numbers).split(num_rows), on_host, strict=True):
            yield rows, piece, on_device if len(piece) == num_rows else on_device[: len(piece)]

    @contextmanager
    def _on_stream_after(self, fence: Any) -> Iterator[None]:
        # If the stream waited instead, the upload of the page numbers would spin until the forward pass has ended.
        fence.synchronize()
        with torch.inference_mode(), self._module.stream(self._stream):
            try:
                yield
            finally:
                self._buffers[-1].fence = make_fence(self._device)


def make_fence(device: Any) -> Any:
    """An event behind all that the calling thread's stream has been given so far."""
    module = _stream_module(device)
    # A blocking event lets a waiting thread sleep, where it would spin.
    event = module.Event(blocking=True) if device.type == "cuda" else module.Event()
    event.record(module.current_stream(device))
    return event


def _stream_module(device: Any) -> Any:
    """A device without streams does its work in order, and gets the CPU's, which do nothing."""
    module = getattr(torch, device.type, None)
    has_streams = all(hasattr(module, name) for name in ("Stream", "Event", "stream", "set_device"))
    return module if has_streams else torch.cpu
