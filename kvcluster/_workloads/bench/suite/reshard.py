"""Cutting a request's cache into pieces for another parallel layout, and joining them, against a memory copy."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kvcluster._workloads.bench.rig import Rig
from kvcluster._workloads.bench.rows import Row, compared, median_rate
from kvcluster._workloads.bench.timing import interleave, require, timed
from kvcluster.worker import KVShape, ParallelLayout, Resharder, ShardView
from kvcluster.worker._arrays import numpy_dtype

_TARGET = 0.5
_CALLS_PER_ROUND = 2
# Llama 3 8B.
_SHAPE = KVShape(num_layers=32, num_kv_heads=8, head_dim=128, block_size=16)
_WHOLE, _SPLIT = ParallelLayout(_SHAPE), ParallelLayout(_SHAPE, tp=4, pp=2, layers_per_pp=(15, 17))


class _Pools(NamedTuple):
    """`axes` are those of the whole allocation, which the engine may hand over a layer at a time."""

    name: str
    axes: str
    is_per_layer: bool


_POOLS = (
    _Pools("one paged pool", "block layer kv head token dim", is_per_layer=False),
    _Pools("a token-major pool per layer", "layer kv block token head dim", is_per_layer=True),
)


def measure_reshard(rig: Rig) -> Iterator[Row]:
    for pools in _POOLS:
        rig.announce(f"Timing resharding of {pools.name}")
        yield from _measure(pools, rig.sizes.working_set_bytes // _SHAPE.block_bytes, rig.sizes.num_rounds)


def _measure(pools: _Pools, num_blocks: int, num_rounds: int) -> Iterator[Row]:
    """One rank of TP 1 cuts its shuffled blocks into eight pieces, and another joins them."""
    rng, num_bytes = np.random.default_rng(0), num_blocks * _SHAPE.block_bytes
    lengths = dict(zip(("layer", "kv", "head", "token", "dim"), _SHAPE.block_shape, strict=True), block=num_blocks)
    source = rng.bit_generator.random_raw(num_bytes // 8).view(np.uint8)
    wire, target, block_ids = np.ones_like(source), np.ones_like(source), rng.permutation(num_blocks)

    def view_of(memory: np.ndarray) -> ShardView:
        pool = memory.view(numpy_dtype(_SHAPE.dtype)).reshape([lengths[axis] for axis in pools.axes.split()])
        if pools.is_per_layer:
            return ShardView(list(pool), block_ids, axes=pools.axes.removeprefix("layer"))
        return ShardView(pool, block_ids, axes=pools.axes)

    split, join, sent, received = Resharder(_WHOLE, _SPLIT), Resharder(_SPLIT, _WHOLE), view_of(source), view_of(target)
    pieces = split.format(0, sent, wire)
    join.unformat(0, pieces, received)
    require(np.array_equal(source, target), "resharding")
    blocks = list(zip(target.reshape(num_blocks, -1), source.reshape(num_blocks, -1), strict=True))

    def copy_by_block() -> None:
        for into, block in blocks:
            into[:] = block

    trials = {
        "format": lambda: timed(split.format, 0, sent, wire)[0],
        "unformat": lambda: timed(join.unformat, 0, pieces, received)[0],
        "whole": lambda: timed(np.copyto, target, source)[0],
        "by block": lambda: timed(copy_by_block)[0],
    }
    durations_s = interleave(trials, num_rounds, _CALLS_PER_ROUND)
    # The C library picks its method by size, so the faster of the two copies is the reference.
    copies = (median_rate("memory copy", durations_s[name], num_bytes) for name in ("whole", "by block"))
    copy = max(copies, key=lambda figure: figure.value)
    for call, direction in (("format", "TP 1 to TP 4, PP 2"), ("unformat", "TP 4, PP 2 to TP 1")):
        measured = median_rate("kvcluster", durations_s[call], num_bytes)
        yield compared(f"Reshard: `{call}`, {direction}, {pools.name}", measured, copy, _TARGET)
