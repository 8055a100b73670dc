"""Many strided copies in host memory as one pass.

numpy cannot gather into a strided array, and moves a token-major pool's short runs at a quarter of a plain copy's
speed. Three things close most of that gap: visiting the pool in the order of its addresses, whichever piece a run
belongs to; prefetching across the jumps; and not reading the lines that are overwritten.
"""

import functools
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcluster._arena.xxh3 import LINE_BYTES, copy_bytes, finish_stores, move_line, prefetch, stream_lines
from kvcluster._core.kernels import nogil_kernel
from kvcluster._core.types import Int64Array

# numpy copies shorter runs faster, since it does not call memcpy for each.
_MIN_RUN_BYTES = 32
# Large enough that sorting tiles costs little beside copying them.
_TILE_BYTES = 8 << 10
_PREFETCH_AHEAD_BYTES = 4 << 10
# A copy of this size leaves the processor's cache anyway.
_BYPASS_CACHE_BYTES = 16 << 20
# Stores that bypass the cache are slow on part of a line, so shorter stretches must begin on a line.
_MIN_UNALIGNED_STRETCH_BYTES = 512

# A pool from `as_bits`, ids of its blocks that have been checked, and a host array with a row for each id.
BlockRows = tuple[Any, Int64Array, NDArray[Any]]


class _Tiling(NamedTuple):
    """A row is tiles, and a tile is runs that are contiguous on both sides. An axis is a count and both strides."""

    tile_axes: tuple[tuple[int, int, int], ...]
    run_axes: tuple[tuple[int, int, int], ...]
    run_bytes: int
    # What the targets' addresses and the runs' length must be multiples of, to bypass the cache.
    alignment: int


def copy_all(copies: list[BlockRows], *, into_pool: bool) -> None:
    """`rows[:] = pool[block_ids]` for each, or the reverse. The list holds the arrays, since only addresses go on."""
    # With a pool per layer, hundreds of copies differ only in where they begin. They are planned together.
    alike: dict[Hashable, list[BlockRows]] = {}
    for pool, block_ids, rows in copies:
        assert rows.shape == (len(block_ids), *pool.shape[1:]) and rows.dtype == pool.dtype
        if rows.size:
            form = id(block_ids), rows.shape, rows.strides, pool.strides, pool.itemsize
            alike.setdefault(form, []).append((pool, block_ids, rows))
    addresses: dict[_Tiling, list[list[Int64Array]]] = {}
    for group in alike.values():
        pool, block_ids, rows = group[0]
        target, source = (pool, rows) if into_pool else (rows, pool)
        tiling = _tile(rows.shape[1:], target.strides[1:], source.strides[1:], pool.itemsize)
        if tiling.run_bytes < _MIN_RUN_BYTES:
            _copy_with_numpy(group, into_pool)
            continue
        in_pool = np.add.outer([each.ctypes.data for each, _, _ in group], block_ids * pool.strides[0])
        in_rows = np.add.outer([each.ctypes.data for _, _, each in group], np.arange(len(rows)) * rows.strides[0])
        addresses.setdefault(tiling, []).append([in_pool, in_rows] if into_pool else [in_rows, in_pool])
    for tiling, pairs in addresses.items():
        targets, sources = (np.concatenate(side, axis=None) for side in zip(*pairs, strict=True))
        _copy_rows(targets, sources, tiling, in_target_order=into_pool)


def _copy_with_numpy(copies: list[BlockRows], into_pool: bool) -> None:
    for pool, block_ids, rows in copies:
        for block_id, row in zip(block_ids.tolist(), rows, strict=True):
            np.copyto(*((pool[block_id], row) if into_pool else (row, pool[block_id])))


def compile_copy() -> None:
    """Compile, or load from numba's cache. On first use it would eat a call's deadline."""
    _copy_tiles(np.empty(0, np.int64), np.empty(0, np.int64), _offsets(()), LINE_BYTES, False)


@functools.lru_cache(maxsize=256)
def _tile(
    shape: tuple[int, ...], target_strides: tuple[int, ...], source_strides: tuple[int, ...], item_bytes: int
) -> _Tiling:
    axes = [axis for axis in zip(shape, target_strides, source_strides, strict=True) if axis[0] > 1]
    axes.sort(key=lambda axis: -abs(axis[1]))
    run_bytes = item_bytes
    while axes and axes[-1][1] == axes[-1][2] == run_bytes:
        run_bytes *= axes.pop()[0]
    split, tile_bytes, stretch_bytes = len(axes), run_bytes, run_bytes
    while split and tile_bytes < _TILE_BYTES:
        split -= 1
        count, target_stride, _ = axes[split]
        tile_bytes *= count
        stretch_bytes *= count if target_stride == stretch_bytes else 1
    alignment = 1 if stretch_bytes >= _MIN_UNALIGNED_STRETCH_BYTES and run_bytes >= LINE_BYTES else LINE_BYTES
    return _Tiling(tuple(axes[:split]), tuple(axes[split:]), run_bytes, alignment)


def _offsets(axes: Iterable[tuple[int, int, int]]) -> Int64Array:
    """A row with the target's and the source's offset for each index of these axes."""
    offsets = np.zeros((1, 2), np.int64)
    for count, *strides in axes:
        offsets = (offsets[:, None] + np.outer(np.arange(count), strides)).reshape(-1, 2)
    return offsets


def _copy_rows(targets: Int64Array, sources: Int64Array, tiling: _Tiling, in_target_order: bool) -> None:
    tiles, runs, run_bytes = _offsets(tiling.tile_axes), _offsets(tiling.run_axes), tiling.run_bytes
    targets, sources = np.add.outer(targets, tiles[:, 0]).ravel(), np.add.outer(sources, tiles[:, 1]).ravel()
    order = np.argsort(targets if in_target_order else sources)
    address_bits = int(np.bitwise_or.reduce(targets) | np.bitwise_or.reduce(runs[:, 0]))
    is_large = len(targets) * len(runs) * run_bytes >= _BYPASS_CACHE_BYTES
    bypass_cache = is_large and not (address_bits | run_bytes) % tiling.alignment
    _copy_tiles(targets[order], sources[order], runs, run_bytes, bypass_cache)


@nogil_kernel
def _copy_tiles(targets: Int64Array, sources: Int64Array, runs: Int64Array, run_bytes: int, bypass_cache: bool) -> None:
    seam, was_continued = np.empty(2 * LINE_BYTES, np.uint8), False
    # Within long runs the processor prefetches by itself.
    num_ahead = _PREFETCH_AHEAD_BYTES // run_bytes
    next_tile, next_run = num_ahead // len(runs), num_ahead % len(runs)
    for tile in range(len(targets)):
        for run in range(len(runs)):
            if num_ahead and next_tile < len(targets):
                next_target = targets[next_tile] + runs[next_run, 0]
                next_source = sources[next_tile] + runs[next_run, 1]
                for offset in range(0, run_bytes, LINE_BYTES):
                    prefetch(next_source + offset)
                    if not bypass_cache:
                        prefetch(next_target + offset)
                prefetch(next_source + run_bytes - 1)
                next_run += 1
                if next_run == len(runs):
                    next_tile, next_run = next_tile + 1, 0
            target, source = targets[tile] + runs[run, 0], sources[tile] + runs[run, 1]
            if not bypass_cache:
                copy_bytes(target, source, run_bytes)
                continue
            # Streaming stores must fill a line at once. One that two runs share is put together in `seam`.
            start, tail_bytes = -target & (LINE_BYTES - 1), (target + run_bytes) % LINE_BYTES
            if start and was_continued:
                move_line(seam.ctypes.data + LINE_BYTES, source)
                stream_lines(target + start - LINE_BYTES, seam.ctypes.data + start, 1)
            elif start:
                copy_bytes(target, source, start)
            stream_lines(target + start, source + start, (run_bytes - start) // LINE_BYTES)
            was_continued = run + 1 < len(runs) and runs[run + 1, 0] == runs[run, 0] + run_bytes
            if tail_bytes and was_continued:
                move_line(seam.ctypes.data, source + run_bytes - LINE_BYTES)
            elif tail_bytes:
                copy_bytes(target + run_bytes - tail_bytes, source + run_bytes - tail_bytes, tail_bytes)
    finish_stores()
