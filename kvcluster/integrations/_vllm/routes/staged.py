"""The route for pages on a device. They pass through pinned memory, where the `Cache` checks or hashes their bytes."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from kvcluster._core.types import Int64Array
from kvcluster.integrations._vllm.jobs import NO_PAGE
from kvcluster.integrations._vllm.pages import Pages
from kvcluster.integrations._vllm.routes.ring import Region, Ring
from kvcluster.integrations._vllm.routes.route import Get, Parts
from kvcluster.integrations._vllm.routes.streams import PIECE_BYTES, Streams
from kvcluster.integrations._vllm.routes.units import Units

# A job is cut into at least this many batches, and the ring has room for the pages of as many.
_NUM_BATCHES = 4
# The copy from a pool is fastest into whole cache lines.
_ALIGNMENT_BYTES = 64
_ROW_NUMBER_BYTES = 8


class _Part(NamedTuple):
    """One spec of a batch. Its bytes and its rows' numbers are in the ring, with a line for each page of the table."""

    units: Units
    table: Int64Array
    on_host: Any
    rows: Any


class _Batch(NamedTuple):
    region: Region
    parts: list[_Part]

    @property
    def buffers(self) -> list[Any]:
        return [part.on_host.numpy().reshape(len(part.table), -1) for part in self.parts]


class Staged:
    """The thread copies one batch between the cluster and the ring, while the streams move its neighbours."""

    def __init__(self, device: Any, ring_bytes: int, min_batch_bytes: int = 0) -> None:
        self._ring, self._streams = Ring(ring_bytes, is_pinned=device.type == "cuda"), Streams(device)
        self._min_batch_bytes, self._max_batch_bytes = max(min_batch_bytes, PIECE_BYTES), ring_bytes // _NUM_BATCHES
        self._units: dict[Pages, Units] = {}

    def batch_bytes(self, job_bytes: int) -> int:
        return min(max(job_bytes // _NUM_BATCHES, self._min_batch_bytes), self._max_batch_bytes)

    def read(self, batches: Iterable[Parts], fence: Any) -> Iterator[list[Any]]:
        earlier: _Batch | None = None
        for parts in batches:
            sizes = self._sizes(parts)
            if earlier is not None and not self._ring.spares(earlier.region, sum(sizes)):
                yield self._arrived(earlier)
                earlier = None
            batch = self._stage(parts, sizes)
            self._launch(batch, len(parts[0][1]), fence, to_device=False)
            if earlier is not None:
                yield self._arrived(earlier)
            earlier = batch
        if earlier is not None:
            yield self._arrived(earlier)

    def fill(self, parts: Parts, fence: Any, get: Get) -> int:
        batch = self._stage(parts, self._sizes(parts))
        num_filled = get(batch.buffers)
        self._launch(batch, num_filled, fence, to_device=True)
        return num_filled

    def wait(self) -> None:
        self._ring.wait()

    def _units_of(self, pages: Pages) -> Units:
        if pages not in self._units:
            self._units[pages] = Units(pages.stacks)
        return self._units[pages]

    def _sizes(self, parts: Parts) -> list[int]:
        """The room for each part's bytes and for its rows' numbers, in turn. This is a batch's first step."""
        self._streams.select_device()
        return [
            -(-table.size * bytes_per_page // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
            for pages, table in parts
            for bytes_per_page in (pages.page_bytes, _ROW_NUMBER_BYTES * self._units_of(pages).rows_per_page)
        ]

    def _stage(self, parts: Parts, sizes: list[int]) -> _Batch:
        region = self._ring.take(sum(sizes))
        shares, staged = region.memory.split(sizes), []
        for (pages, table), on_host, rows in zip(parts, shares[::2], shares[1::2], strict=True):
            units = self._units_of(pages)
            on_host = on_host[: table.size * pages.page_bytes].view(table.size, -1)
            rows = rows.view(torch.int64)[: table.size * units.rows_per_page].view(table.size, -1)
            staged.append(_Part(units, table, on_host, rows))
        return _Batch(region, staged)

    def _launch(self, batch: _Batch, num_blocks: int, fence: Any, to_device: bool) -> None:
        try:
            for units, table, on_host, rows in batch.parts:
                numbers = table[:num_blocks].ravel()
                edges = np.flatnonzero(np.diff(numbers != NO_PAGE, prepend=False, append=False))
                for start, stop in edges.reshape(-1, 2).tolist():
                    run_rows, lines = rows[start:stop], on_host[start:stop].view(-1, units.unit_bytes)
                    units.list_rows(numbers[start:stop], run_rows.numpy())
                    self._streams.copy(units.memory, run_rows.view(-1), lines, fence, to_device)
        finally:
            # What was launched before an error still runs.
            batch.region.fences = self._streams.make_fences()

    @staticmethod
    def _arrived(batch: _Batch) -> list[Any]:
        batch.region.wait()
        return batch.buffers
