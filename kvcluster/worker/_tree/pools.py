"""The memory behind block ids, and copies into it and out of it."""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kvcluster.worker._arrays import as_bits, as_tensor, check_fillable, is_array, is_tensor, numpy_dtype
from kvcluster.worker._checks import check_count


class Pool:
    """An array with a row per block, or one such array per layer, with any strides."""

    def __init__(self, given: Any, block_shape: tuple[int, ...], dtype: str, what: str, is_locked: bool) -> None:
        if not isinstance(given, list | tuple) and not is_array(given):
            check_count(given, f"{what}, unless it is an array or a list of arrays,", minimum=0)
            given = _allocate((given, *block_shape), dtype, is_locked)
        self.given, self.block_shape, self.dtype = given, block_shape, dtype
        self.block_bytes = math.prod(block_shape) * numpy_dtype(dtype).itemsize
        self._is_per_layer = isinstance(given, list | tuple)
        arrays = list(given) if self._is_per_layer else [given]
        if self._is_per_layer and len(arrays) != block_shape[0]:
            raise ValueError(f"{what} has arrays for {len(arrays)} layers, but there are {block_shape[0]}")
        for array in arrays:
            _check_array(array, block_shape[self._is_per_layer :], dtype, what)
        if len({len(array) for array in arrays}) > 1:
            raise ValueError(f"the layers of {what} differ in their numbers of blocks")
        self.num_blocks = len(arrays[0])
        self._first = arrays[0]
        self.is_cuda = is_tensor(self._first) and self._first.is_cuda
        self.arrays = [as_bits(array, what) for array in arrays]
        check_fillable(self.arrays, what)

    def block(self, block_id: int) -> Any:
        """A view of a block's bits, or a list of views by layer."""
        return [layer[block_id] for layer in self.arrays] if self._is_per_layer else self.arrays[0][block_id]

    def read(self, block_ids: Sequence[int], start: int, stop: int) -> Any:
        shape = self._shape_of(stop - start)
        out = self._first.new_empty(shape) if is_tensor(self._first) else np.empty(shape, self._first.dtype)
        bits = as_bits(out, "the result")
        for block, tokens in self._pieces(block_ids, start, stop):
            copy_block(bits[..., tokens, :], block)
        return out

    def count_tokens(self, data: Any) -> int:
        """The length of data that is to be written. Raises if it does not fit."""
        _check_kind(data, self.dtype, "the data")
        if data.ndim != len(self.block_shape) or tuple(data.shape) != self._shape_of(data.shape[-2]):
            raise ValueError(f"the data must have the shape {self._shape_of('tokens')}, got {tuple(data.shape)}")
        return int(data.shape[-2])

    def write(self, block_ids: Sequence[int], start: int, data: Any) -> None:
        bits = as_bits(data, "the data")
        for block, tokens in self._pieces(block_ids, start, start + data.shape[-2]):
            copy_block(block, bits[..., tokens, :])

    def _shape_of(self, num_tokens: Any) -> tuple[Any, ...]:
        return (*self.block_shape[:-2], num_tokens, self.block_shape[-1])

    def _pieces(self, block_ids: Sequence[int], start: int, stop: int) -> Iterator[tuple[Any, slice]]:
        """Each block's share of a range of tokens, and where that lies within the range."""
        size = self.block_shape[-2]
        for first in range(start - start % size, stop, size):
            low, high = max(first, start), min(first + size, stop)
            block, share = self.block(block_ids[first // size]), np.s_[..., low - first : high - first, :]
            piece = [layer[share] for layer in block] if self._is_per_layer else block[share]
            yield piece, slice(low - start, high - start)


def copy_block(target: Any, source: Any) -> None:
    """Both are bits, as `Pool.block` gives them."""
    if isinstance(target, list) or isinstance(source, list):
        for target_layer, source_layer in zip(target, source, strict=True):
            copy_block(target_layer, source_layer)
    elif isinstance(target, np.ndarray) and isinstance(source, np.ndarray):
        np.copyto(target, source)
    else:
        if isinstance(source, np.ndarray):
            source = as_tensor(np.require(source, requirements=["C", "W"]))
        # Engines make their tensors in inference mode, and torch changes those only in that mode.
        with sys.modules["torch"].inference_mode():
            (as_tensor(target) if isinstance(target, np.ndarray) else target).copy_(source)


def _allocate(shape: tuple[int, ...], dtype: str, is_locked: bool) -> Any:
    if not is_locked or not shape[0]:
        return np.zeros(shape, numpy_dtype(dtype))
    torch = sys.modules["torch"]
    return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu", pin_memory=True)


def _check_kind(array: Any, dtype: str, what: str) -> None:
    if not is_array(array):
        raise TypeError(f"{what} must be a numpy array or a torch tensor, got {type(array).__name__}")
    if str(array.dtype).removeprefix("torch.") != dtype:
        raise ValueError(f"{what} must be {dtype}, got {array.dtype}")


def _check_array(array: Any, row_shape: tuple[int, ...], dtype: str, what: str) -> None:
    _check_kind(array, dtype, what)
    if tuple(array.shape[1:]) != row_shape:
        raise ValueError(f"{what} must have the shape {('blocks', *row_shape)}, got {tuple(array.shape)}")
