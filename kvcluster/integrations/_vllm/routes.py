"""The two ways between pages and a `Cache`. Each thread has a route of its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np
import torch

from kvcluster._contract.types import Int64Array
from kvcluster.integrations._vllm.jobs import NO_PAGE
from kvcluster.integrations._vllm.pages import Pages

# Fills leading buffers, and says how many.
Get = Callable[[Any], int]
# Pages are gathered on the device in pieces of this size. vLLM has given nearly all of its memory to the KV cache.
_PIECE_BYTES = 8 << 20


class Route(Protocol):
    """A table has a row of page numbers per block. A fence marks the device's work that must come first."""

    def read(self, parts: list[tuple[Pages, Int64Array]], fence: Any) -> list[Any]:
        """Each group's part of the blocks, as buffers for `Cache.put`. They are valid until the next call."""

    def fill(self, pages: Pages, table: Int64Array, fence: Any, get: Get) -> int:
        """Load leading blocks, and return how many. No page is left with bytes that failed their checksum."""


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
        self._is_asynchronous = self._module is not torch.cpu
        self._host = self._allocate(num_bytes)

    def read(self, parts: list[tuple[Pages, Int64Array]], fence: Any) -> list[Any]:
        staged = self._stage(parts)
        with self._on_stream_after(fence):
            for (pages, table), rows in zip(parts, staged, strict=True):
                for numbers, piece in self._pieces(table.ravel(), rows):
                    piece.copy_(_gather(pages, numbers), non_blocking=self._is_asynchronous)
        return [rows.numpy().reshape(len(table), -1) for (_, table), rows in zip(parts, staged, strict=True)]

    def fill(self, pages: Pages, table: Int64Array, fence: Any, get: Get) -> int:
        (rows,) = self._stage([(pages, table)])
        num_filled = get(rows.numpy().reshape(len(table), -1))
        filled = table[:num_filled].ravel()
        # Pages leave a window from the front.
        first = int(np.count_nonzero(filled == NO_PAGE))
        if first < len(filled):
            with self._on_stream_after(fence):
                for numbers, piece in self._pieces(filled[first:], rows[first : len(filled)]):
                    _scatter(pages, numbers, piece.to(self._device, non_blocking=self._is_asynchronous))
        return num_filled

    def _allocate(self, num_bytes: int) -> Any:
        return torch.empty(num_bytes, dtype=torch.uint8, device="cpu", pin_memory=self._device.type == "cuda")

    def _stage(self, parts: list[tuple[Pages, Int64Array]]) -> list[Any]:
        """For each part, a row of the host buffer per page. The buffer grows only for a block that is larger."""
        sizes = [table.size * pages.page_bytes for pages, table in parts]
        if sum(sizes) > len(self._host):
            self._module.set_device(self._device)
            self._host = self._allocate(sum(sizes))
        shares = self._host[: sum(sizes)].split(sizes)
        return [share.view(table.size, -1) for share, (_, table) in zip(shares, parts, strict=True)]

    def _pieces(self, numbers: Int64Array, rows: Any) -> Iterator[tuple[Any, Any]]:
        num_pages = max(1, _PIECE_BYTES // rows.shape[1])
        return zip(torch.tensor(numbers, device=self._device).split(num_pages), rows.split(num_pages), strict=True)

    @contextmanager
    def _on_stream_after(self, fence: Any) -> Iterator[None]:
        # A new thread is on GPU 0. Going back there would cost every rank a CUDA context in that GPU's memory.
        self._module.set_device(self._device)
        # If the stream waited instead, the upload of the page numbers would spin until the forward pass has ended.
        fence.synchronize()
        with torch.inference_mode(), self._module.stream(self._stream):
            try:
                yield
            finally:
                # Also after an error: once the job is reported, its pages and the buffer are used again.
                make_fence(self._device).synchronize()


def _gather(pages: Pages, numbers: Any) -> Any:
    return torch.cat([stack[numbers].flatten(1) for stack in pages.stacks], dim=1).view(torch.uint8)


def _scatter(pages: Pages, numbers: Any, rows: Any) -> None:
    columns = rows.view(pages.stacks[0].dtype).split([stack[0].numel() for stack in pages.stacks], dim=1)
    for stack, words in zip(pages.stacks, columns, strict=True):
        stack[numbers] = words.unflatten(1, stack.shape[1:])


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
