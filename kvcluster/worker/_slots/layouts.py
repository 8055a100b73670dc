"""Where each element of K, of V or of V's scales lies in memory."""

import math
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcluster.worker._arrays import as_numpy
from kvcluster.worker._checks import check_count
from kvcluster.worker._slots.kernels import Offsets, copy_tokens

TILE_ROWS = 16


class Extents(NamedTuple):
    layers: int
    slots: int
    heads: int
    positions: int
    channels: int


class Plane(ABC):
    """One array for all slots. An element's offset is `origins[slot, layer, head] + tokens[t] + channels[c]`."""

    array: NDArray[Any]
    origins: Offsets
    tokens: Offsets
    channels: Offsets

    @abstractmethod
    def read(self, slot: int, start: int, stop: int) -> NDArray[Any]:
        """A copy, as `[layer, head, token, channel]`."""

    @abstractmethod
    def write(self, slot: int, start: int, values: NDArray[Any]) -> None: ...

    @abstractmethod
    def erase(self, slot: int) -> None: ...

    @abstractmethod
    def move(self, slots: list[int], dst: int, src: int, count: int, layers: Offsets | slice = slice(None)) -> None:
        """Copy tokens towards the start of each of `slots`."""

    def move_all(self, live_slots: list[int], dst: int, src: int, count: int) -> None:
        """The same, with leave to move the free slots too."""
        self.move(live_slots, dst, src, count)

    def _copy(self, origins: Offsets, dsts: Offsets, srcs: Offsets, spans: Offsets) -> None:
        in_bytes = (offsets * self.array.itemsize for offsets in (origins.ravel(), dsts, srcs, spans))
        copy_tokens(self.array.reshape(-1).view(np.uint8), *in_bytes)

    def _copy_whole(self, origins: Offsets, dst: int, src: int, num_elements: int) -> None:
        self._copy(origins, self.tokens[dst : dst + 1], self.tokens[src : src + 1], np.array([[0, num_elements]]))


class PlainPlane(Plane):
    """`[layer, slot, head, position, channel]`"""

    def __init__(self, extents: Extents, dtype: np.dtype[Any], given: Any = None, name: str = "") -> None:
        if given is not None and as_numpy(given, name).shape != extents:
            raise ValueError(
                f"{name} must be [layer, slot, head, position, head_dim] = {list(extents)}, got {list(given.shape)}"
            )
        self.array = _storage(tuple(extents), dtype, given, name)
        heads = np.arange(math.prod(extents[:3])).reshape(extents[:3]).swapaxes(0, 1)
        self.origins = heads * extents.positions * extents.channels
        self.tokens = np.arange(extents.positions) * extents.channels
        self.channels = np.arange(extents.channels)

    def read(self, slot: int, start: int, stop: int) -> NDArray[Any]:
        return self.array[:, slot, :, start:stop].copy()

    def write(self, slot: int, start: int, values: NDArray[Any]) -> None:
        self.array[:, slot, :, start : start + values.shape[2]] = values

    def erase(self, slot: int) -> None:
        self.array.view(np.uint8)[:, slot] = 0

    def move(self, slots: list[int], dst: int, src: int, count: int, layers: Offsets | slice = slice(None)) -> None:
        self._copy_whole(self.origins[slots][:, layers], dst, src, count * len(self.channels))


class TiledPlane(Plane):
    """Tiles of 16 rows by `width` channels. The rows are positions, or with `tiles_slots` they are slots."""

    def __init__(
        self, extents: Extents, dtype: np.dtype[Any], given: Any, name: str, width: int, tiles_slots: bool
    ) -> None:
        _check_tiling(extents, width)
        layers, slots, heads, positions, channels = extents
        self._tiles_slots = tiles_slots
        outer = (positions, slots // TILE_ROWS) if tiles_slots else (slots, positions // TILE_ROWS)
        self.array = _storage((layers, heads, *outer, channels // width, TILE_ROWS, width), dtype, given, name)
        # Each slot as [layer, head, position // 16, position % 16, channel // width, channel % width].
        self._views: list[NDArray[Any]]
        numbers = np.arange(slots)
        if tiles_slots:
            split = self.array.reshape(layers, heads, positions // TILE_ROWS, TILE_ROWS, *self.array.shape[3:])
            self._views = [split[:, :, :, :, slot // TILE_ROWS, :, slot % TILE_ROWS] for slot in range(slots)]
            slot_offsets = _tiled(numbers, TILE_ROWS, TILE_ROWS * channels, width)
            self.tokens = np.arange(positions) * slots * channels
        else:
            self._views = [self.array[:, :, slot].swapaxes(3, 4) for slot in range(slots)]
            slot_offsets = numbers * positions * channels
            self.tokens = _tiled(np.arange(positions), TILE_ROWS, TILE_ROWS * channels, width)
        head_offsets = np.arange(layers * heads).reshape(layers, heads) * slots * positions * channels
        self.origins = slot_offsets[:, None, None] + head_offsets
        self.channels = _tiled(np.arange(channels), width, TILE_ROWS * width, 1)
        self._spans = consecutive_spans(self.channels)

    def read(self, slot: int, start: int, stop: int) -> NDArray[Any]:
        tiles, rows = np.divmod(np.arange(start, stop), TILE_ROWS)
        tokens: NDArray[Any] = np.ascontiguousarray(self._views[slot][:, :, tiles, rows])
        return tokens.reshape(*tokens.shape[:3], len(self.channels))

    def write(self, slot: int, start: int, values: NDArray[Any]) -> None:
        tiles, rows = np.divmod(np.arange(start, start + values.shape[2]), TILE_ROWS)
        view = self._views[slot]
        view[:, :, tiles, rows] = values.reshape(*values.shape[:3], *view.shape[4:])

    def erase(self, slot: int) -> None:
        self._views[slot][...] = 0

    def move(self, slots: list[int], dst: int, src: int, count: int, layers: Offsets | slice = slice(None)) -> None:
        dsts, srcs = self.tokens[dst : dst + count], self.tokens[src : src + count]
        self._copy(self.origins[slots][:, layers], dsts, srcs, self._spans)

    def move_all(self, live_slots: list[int], dst: int, src: int, count: int) -> None:
        if self._tiles_slots:
            # A position is one stretch of memory for all slots, so the move is one copy per head.
            self._copy_whole(self.origins[0], dst, src, count * len(self._views) * len(self.channels))
        else:
            self.move(live_slots, dst, src, count)


def consecutive_spans(offsets: Offsets) -> Offsets:
    """Rising offsets as rows of a start and a length."""
    firsts = np.flatnonzero(np.diff(offsets, prepend=-2) != 1)
    return np.stack([offsets[firsts], np.diff(firsts, append=len(offsets))], axis=1)


def _tiled(indices: Offsets, per_tile: int, tile_stride: int, stride: int) -> Offsets:
    return indices // per_tile * tile_stride + indices % per_tile * stride


def _check_tiling(extents: Extents, width: int) -> None:
    check_count(width, "tile_width")
    if extents.channels % (2 * width):
        raise ValueError(f"head_dim {extents.channels} must be an even multiple of tile_width {width}")
    if extents.positions % TILE_ROWS:
        raise ValueError(f"with tiles, max_seq_len must be a multiple of {TILE_ROWS}, got {extents.positions}")
    if extents.slots != 1 and extents.slots % TILE_ROWS:
        raise ValueError(f"with tiles, num_slots must be 1 or a multiple of {TILE_ROWS}, got {extents.slots}")


def _storage(shape: tuple[int, ...], dtype: np.dtype[Any], given: Any, name: str) -> NDArray[Any]:
    if given is None:
        return np.zeros(shape, dtype)
    array = as_numpy(given, name)
    if array.dtype != dtype:
        raise ValueError(f"{name} must be {dtype}, got {array.dtype}")
    if array.size != math.prod(shape):
        raise ValueError(f"{name} must have {math.prod(shape)} elements, got {array.size}")
    if not (array.flags.c_contiguous and array.flags.writeable):
        raise ValueError(f"{name} must be contiguous and writable")
    return array.reshape(shape)
