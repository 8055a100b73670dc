"""Copies between pinned memory and scattered rows on a device, on streams beside the model's."""

from collections.abc import Iterator
from typing import Any

import torch

# Rows pass through a buffer of this size on the device. vLLM has given nearly all of its memory to the KV cache.
PIECE_BYTES = 8 << 20
# The device holds the numbers of this many rows at a time.
_MAX_ROWS = 1 << 16
# One stream's DMA runs while the other's kernel does, or while that waits for the model to yield a multiprocessor.
_NUM_STREAMS = 2


class Streams:
    """Each stream has buffers of its own, which it uses in order. So no stream ever waits for another.

    All memory on the device is taken at the start. The methods return at once, and `make_fences` tells their end.
    """

    def __init__(self, device: Any) -> None:
        self._device, self._module = device, _stream_module(device)
        self._streams = [_Stream(self._module, device) for _ in range(_NUM_STREAMS)]

    def select_device(self) -> None:
        """A new thread is on GPU 0. Any call from there would cost every rank a CUDA context in that GPU's memory."""
        self._module.set_device(self._device)

    def copy(self, memory: Any, rows: Any, on_host: Any, fence: Any, to_device: bool) -> None:
        """Copy between these `rows` of `memory` and the lines of `on_host`. `rows` and `on_host` are pinned."""
        rows_per_piece = PIECE_BYTES // on_host.shape[1]
        rows_per_stream = -(-len(rows) // (rows_per_piece * _NUM_STREAMS)) * rows_per_piece
        for start in range(0, len(rows), rows_per_stream):
            # They take turns, so that copies of a single piece overlap too.
            self._streams.append(stream := self._streams.pop(0))
            share = slice(start, start + rows_per_stream)
            fence.wait(stream.stream)
            with torch.inference_mode(), self._module.stream(stream.stream):
                (stream.scatter if to_device else stream.gather)(memory, rows[share], on_host[share])

    def make_fences(self) -> list[Any]:
        """Events behind all copies so far."""
        return [_record(self._device, stream.stream) for stream in self._streams]


class _Stream:
    def __init__(self, module: Any, device: Any) -> None:
        self._is_asynchronous = module is not torch.cpu
        self.stream = module.Stream(device, priority=-1) if self._is_asynchronous else module.Stream()
        self._piece = torch.empty(PIECE_BYTES, dtype=torch.uint8, device=device)
        self._rows = torch.empty(_MAX_ROWS, dtype=torch.int64, device=device)

    def scatter(self, memory: Any, rows: Any, on_host: Any) -> None:
        for index, source, piece in self._pieces(rows, on_host):
            piece.copy_(source, non_blocking=self._is_asynchronous)
            memory.index_copy_(0, index, piece.view(memory.dtype))

    def gather(self, memory: Any, rows: Any, on_host: Any) -> None:
        for index, target, piece in self._pieces(rows, on_host):
            torch.index_select(memory, 0, index, out=piece.view(memory.dtype))
            target.copy_(piece, non_blocking=self._is_asynchronous)

    def _pieces(self, rows: Any, on_host: Any) -> Iterator[tuple[Any, Any, Any]]:
        """For each piece: its rows' numbers on the device, and its bytes on the host and on the device."""
        unit_bytes = on_host.shape[1]
        num_rows = len(self._piece) // unit_bytes
        piece = self._piece[: num_rows * unit_bytes].view(num_rows, unit_bytes)
        for numbers, lines in zip(rows.split(_MAX_ROWS), on_host.split(_MAX_ROWS), strict=True):
            uploaded = self._rows[: len(numbers)]
            uploaded.copy_(numbers, non_blocking=self._is_asynchronous)
            for index, share in zip(uploaded.split(num_rows), lines.split(num_rows), strict=True):
                yield index, share, piece if len(share) == num_rows else piece[: len(share)]


def make_fence(device: Any) -> Any:
    """An event behind all that the calling thread's stream has been given so far."""
    return _record(device, _stream_module(device).current_stream(device))


def _record(device: Any, stream: Any) -> Any:
    module = _stream_module(device)
    # A blocking event lets a waiting thread sleep, where it would spin.
    event = module.Event(blocking=True) if device.type == "cuda" else module.Event()
    event.record(stream)
    return event


def _stream_module(device: Any) -> Any:
    """A device without streams does its work in order, and gets the CPU's, which do nothing."""
    module = getattr(torch, device.type, None)
    has_streams = all(hasattr(module, name) for name in ("Stream", "Event", "stream", "set_device"))
    return module if has_streams else torch.cpu
