"""Copying chosen blocks between a pool, in host memory or on a device, and a host array.

Everything here moves bits and never values, so NaNs keep their payloads and any dtype will do.
"""

import functools
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcluster._contract.types import Int64Array
from kvcluster._native import nogil_kernel
from kvcluster._storage.xxh3 import copy_bytes
from kvcluster.worker._arrays import as_numpy, as_tensor, is_tensor

# How many axes, behind the block's, the kernel loops over.
_NUM_LOOPS = 5
# numpy copies shorter runs faster, since it does not call memcpy for each.
_MIN_RUN_BYTES = 32


def as_bits(array: Any, name: str) -> Any:
    """A view as integers: numpy's for host memory, and torch's for a device's."""
    if is_tensor(array) and not _is_on_host(array):
        return array.detach().view(getattr(sys.modules["torch"], f"int{8 * array.element_size()}"))
    host = as_numpy(array, name)
    return host.view(f"int{8 * host.itemsize}")


def _is_on_host(tensor: Any) -> bool:
    return bool(tensor.device.type == "cpu")


def gather(pool: Any, block_ids: Int64Array, out: NDArray[Any]) -> None:
    """`out[:] = pool[block_ids]`, for arrays from `as_bits` and ids that have been checked."""
    if isinstance(pool, np.ndarray):
        _copy_on_host(out, np.arange(len(out)), pool, block_ids)
    elif out.size:
        as_tensor(out).copy_(pool[_ids_on(pool, block_ids)])


def scatter(blocks: NDArray[Any], pool: Any, block_ids: Int64Array) -> None:
    """`pool[block_ids] = blocks`, on the same terms."""
    if isinstance(pool, np.ndarray):
        _copy_on_host(pool, block_ids, blocks, np.arange(len(blocks)))
    elif blocks.size:
        # torch takes only writable, aligned memory, and changes an engine's tensors only in inference mode.
        source = as_tensor(np.require(blocks, requirements="AW"))
        with sys.modules["torch"].inference_mode():
            pool[_ids_on(pool, block_ids)] = source.to(pool.device)


def _ids_on(pool: Any, block_ids: Int64Array) -> Any:
    return as_tensor(block_ids.copy()).to(pool.device)


def _copy_on_host(target: NDArray[Any], target_ids: Int64Array, source: NDArray[Any], source_ids: Int64Array) -> None:
    assert target.shape[1:] == source.shape[1:] and target.dtype == source.dtype and len(target_ids) == len(source_ids)
    if not len(target_ids) or not target.size:
        return
    loops, run_bytes = _plan(target.shape[1:], target.strides[1:], source.strides[1:], target.itemsize)
    if run_bytes < _MIN_RUN_BYTES:
        for target_id, source_id in zip(target_ids.tolist(), source_ids.tolist(), strict=True):
            target[target_id] = source[source_id]
        return
    targets = target.ctypes.data + target_ids * target.strides[0]
    _copy_runs(targets, source.ctypes.data + source_ids * source.strides[0], loops, run_bytes)


@functools.lru_cache(maxsize=256)
def _plan(
    shape: tuple[int, ...], target_strides: tuple[int, ...], source_strides: tuple[int, ...], item_bytes: int
) -> tuple[Int64Array, int]:
    """Loops, as rows of a count and both strides, around the longest run that is contiguous on both sides."""
    axes = [axis for axis in zip(shape, target_strides, source_strides, strict=True) if axis[0] > 1]
    axes.sort(key=lambda axis: -abs(axis[1]))
    run_bytes = item_bytes
    while axes and axes[-1][1] == axes[-1][2] == run_bytes:
        run_bytes *= axes.pop()[0]
    return np.array([(1, 0, 0)] * (_NUM_LOOPS - len(axes)) + axes, np.int64), run_bytes


@nogil_kernel
def _copy_runs(targets: Int64Array, sources: Int64Array, loops: Int64Array, run_bytes: int) -> None:
    # numpy has no gather into a strided array, and a Python loop over blocks costs as much as copying small ones.
    num_inner, target_step, source_step = loops[-1, 0], loops[-1, 1], loops[-1, 2]
    counters = np.zeros(_NUM_LOOPS, np.int64)
    for block in range(len(targets)):
        target, source, axis = targets[block], sources[block], 0
        while axis >= 0:
            for index in range(num_inner):
                copy_bytes(target + index * target_step, source + index * source_step, run_bytes)
            axis = _NUM_LOOPS - 2
            while axis >= 0:
                counters[axis] += 1
                target, source = target + loops[axis, 1], source + loops[axis, 2]
                if counters[axis] < loops[axis, 0]:
                    break
                target, source = target - counters[axis] * loops[axis, 1], source - counters[axis] * loops[axis, 2]
                counters[axis] = 0
                axis -= 1


def compile_copy() -> None:
    """Compile, or load from numba's cache. On first use it would eat a call's deadline."""
    _copy_runs(np.empty(0, np.int64), np.empty(0, np.int64), np.ones((_NUM_LOOPS, 3), np.int64), 0)
