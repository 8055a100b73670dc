"""The two ways between pages and a `Cache`. Each thread has a route of its own."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
import torch

from kvcluster._contract.types import Int64Array
from kvcluster.integrations._vllm.jobs import NO_PAGE
from kvcluster.integrations._vllm.pages import Pages

# Fills leading buffers, and says how many.
Get = Callable[[Any], int]


class Route(Protocol):
    """A table has a row of page numbers per block. A fence marks the device's work that must come first."""

    def read(self, pages: Pages, table: Int64Array, fence: Any) -> Any:
        """The blocks as buffers for `Cache.put`, valid until the next call."""

    def fill(self, pages: Pages, table: Int64Array, fence: Any, get: Get) -> int:
        """Load leading blocks, and return how many. No page is left with bytes that failed their checksum."""


class InPlace:
    """For pages in host memory, which the `Cache` reads and writes where they are."""

    def read(self, pages: Pages, table: Int64Array, fence: Any) -> Any:
        return _buffers(pages, table)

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


def _buffers(pages: Pages, table: Int64Array) -> list[list[Any]]:
    stacks = [stack.numpy() for stack in pages.stacks]
    return [
        [np.empty(s.shape[1:], s.dtype) if page == NO_PAGE else s[page] for page in row for s in stacks]
        for row in table.tolist()
    ]


class Staged:
    """For pages on a device. They pass through a host buffer, on a stream beside the model's."""

    def __init__(self, device: Any, num_bytes: int) -> None:
        self._device, self._module = device, _stream_module(device)
        self._stream = self._module.Stream() if self._module is torch.cpu else self._module.Stream(device)
        self._host = torch.empty(num_bytes, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")

    def read(self, pages: Pages, table: Int64Array, fence: Any) -> Any:
        with torch.inference_mode(), self._on_stream():
            fence.wait()
            numbers = torch.tensor(table.ravel(), device=self._device)
            rows = torch.cat([stack[numbers].flatten(1) for stack in pages.stacks], dim=1)
            self._rows(pages, table.size).copy_(rows, non_blocking=self._is_asynchronous)
            make_fence(self._device).synchronize()
        return self._blocks(pages, table)

    def fill(self, pages: Pages, table: Int64Array, fence: Any, get: Get) -> int:
        num_filled = get(self._blocks(pages, table))
        filled = table[:num_filled].ravel()
        # Pages leave a window from the front.
        first = int(np.count_nonzero(filled == NO_PAGE))
        if first == len(filled):
            return num_filled
        with torch.inference_mode(), self._on_stream():
            fence.wait()
            numbers = torch.tensor(filled[first:], device=self._device)
            rows = self._rows(pages, len(filled))[first:].to(self._device, non_blocking=self._is_asynchronous)
            widths = [stack[0].numel() for stack in pages.stacks]
            for stack, columns in zip(pages.stacks, rows.split(widths, dim=1), strict=True):
                stack[numbers] = columns.unflatten(1, stack.shape[1:])
            # The buffer is reused next, and the model may run as soon as the load is reported.
            make_fence(self._device).synchronize()
        return num_filled

    @property
    def _is_asynchronous(self) -> bool:
        return self._module is not torch.cpu

    def _on_stream(self) -> AbstractContextManager[Any]:
        # A new thread is on GPU 0. Going back there would cost every rank a CUDA context in that GPU's memory.
        self._module.set_device(self._device)
        context: AbstractContextManager[Any] = self._module.stream(self._stream)
        return context

    def _rows(self, pages: Pages, num_pages: int) -> Any:
        return self._host[: num_pages * pages.page_bytes].view(pages.stacks[0].dtype).view(num_pages, -1)

    def _blocks(self, pages: Pages, table: Int64Array) -> Any:
        return self._host.numpy()[: table.size * pages.page_bytes].reshape(len(table), -1)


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
