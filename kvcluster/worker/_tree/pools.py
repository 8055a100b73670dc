"""The memory behind block ids: for each rank, a device and a host pool of KV and of each kind of aux data."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kvcluster.worker._arrays import as_numpy, as_tensor, dtype_name, is_tensor, numpy_dtype
from kvcluster.worker._shape import KVShape, check_count

KV = "kv"
_RESERVED_NAMES = (KV, "key", "value", "key_scale", "value_scale")


@dataclass(frozen=True, eq=False)
class AuxSpec:
    """Per-token data that follows its block through every tier. A block of it is `[layer, token, per_token_size]`.

    A `block_size` of 0 is the tree's. `device_buffer` and `swap_buffer` are its device and host pools, in the forms
    that the tree takes for KV. The tree allocates any that is left out.
    """

    name: str
    num_layers: int
    per_token_size: int = 0
    block_size: int = 0
    dtype: Any = "uint8"
    swap_buffer: Any = None
    enabled: bool = True
    device_buffer: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"an aux spec's name must be text, got {type(self.name).__name__}")
        if not self.name or self.name in _RESERVED_NAMES:
            raise ValueError(f"an aux spec cannot be named {self.name!r}: {', '.join(_RESERVED_NAMES)} are the KV's")
        for name, minimum in (("num_layers", 1), ("per_token_size", int(bool(self.enabled))), ("block_size", 0)):
            check_count(getattr(self, name), f"{name} of aux spec {self.name!r}", minimum)
        object.__setattr__(self, "dtype", dtype_name(self.dtype))


class Pool:
    """An array with a row per block, or one such array per layer, with any strides."""

    def __init__(self, given: Any, block_shape: tuple[int, ...], dtype: str, what: str, is_locked: bool) -> None:
        if not isinstance(given, np.ndarray | list | tuple) and not is_tensor(given):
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
        self._arrays = [_bits(array) for array in arrays]

    def block(self, block_id: int) -> Any:
        """A view of a block's bits, or a list of views by layer."""
        return [layer[block_id] for layer in self._arrays] if self._is_per_layer else self._arrays[0][block_id]

    def read(self, block_ids: Sequence[int], start: int, stop: int) -> Any:
        shape = self._shape_of(stop - start)
        out = self._first.new_empty(shape) if is_tensor(self._first) else np.empty(shape, self._first.dtype)
        bits = _bits(out)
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
        bits = _bits(data)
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


class Part(NamedTuple):
    """One rank's KV, or one kind of its aux data."""

    device: Pool
    host: Pool


def make_parts(
    shape: KVShape, device: Any, host: Any, aux: Sequence[AuxSpec], ranks: Sequence[int]
) -> dict[tuple[int, str], Part]:
    """By rank and name. All device pools have the same number of blocks, and so have all host pools."""
    if not all(isinstance(spec, AuxSpec) for spec in aux):
        raise TypeError("aux must be a sequence of AuxSpec")
    enabled = [spec for spec in aux if spec.enabled]
    if len({spec.name for spec in enabled}) < len(enabled):
        raise ValueError(f"aux specs must have different names, got {[spec.name for spec in enabled]}")
    parts: dict[tuple[int, str], Part] = {}

    def add(name: str, block_shape: tuple[int, ...], dtype: str, on_device: Any, on_host: Any) -> None:
        device_name, host_name = f"the device pool of {name!r}", f"the host pool of {name!r}"
        by_rank = zip(_by_rank(on_device, ranks, device_name), _by_rank(on_host, ranks, host_name), strict=True)
        for rank, (own_device, own_host) in zip(ranks, by_rank, strict=True):
            device_pool = Pool(own_device, block_shape, dtype, device_name, is_locked=False)
            part = parts[rank, name] = Part(
                device_pool, Pool(own_host, block_shape, dtype, host_name, device_pool.is_cuda)
            )
            for pool, first, what in zip(part, parts[ranks[0], KV], (device_name, host_name), strict=True):
                if pool.num_blocks != first.num_blocks:
                    raise ValueError(f"{what} has {pool.num_blocks} blocks on rank {rank}, not {first.num_blocks}")

    add(KV, shape.block_shape, shape.dtype, device, host)
    kv = parts[ranks[0], KV]
    check_count(kv.device.num_blocks, "the number of device blocks")
    for spec in enabled:
        add(
            spec.name,
            (spec.num_layers, spec.block_size or shape.block_size, spec.per_token_size),
            spec.dtype,
            kv.device.num_blocks if spec.device_buffer is None else spec.device_buffer,
            kv.host.num_blocks if spec.swap_buffer is None else spec.swap_buffer,
        )
    return parts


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


def _bits(array: Any) -> Any:
    """A view as integers, which numpy copies at full speed and without the GIL. It is numpy's if it can be."""
    if is_tensor(array) and array.device.type != "cpu":
        return array.detach().view(getattr(sys.modules["torch"], f"int{8 * array.itemsize}"))
    return as_numpy(array, "a pool").view(f"int{8 * array.itemsize}")


def _allocate(shape: tuple[int, ...], dtype: str, is_locked: bool) -> Any:
    if not is_locked or not shape[0]:
        return np.zeros(shape, numpy_dtype(dtype))
    torch = sys.modules["torch"]
    return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu", pin_memory=True)


def _by_rank(given: Any, ranks: Sequence[int], what: str) -> list[Any]:
    if isinstance(given, Mapping):
        if set(given) != set(ranks):
            raise ValueError(f"{what} is given for the ranks {list(given)}, but this tree has {list(ranks)}")
        return [given[rank] for rank in ranks]
    if len(ranks) > 1 and not isinstance(given, int | np.integer):
        raise TypeError(f"with several ranks, {what} is a number of blocks or a mapping from rank to pool")
    return [given] * len(ranks)


def _check_kind(array: Any, dtype: str, what: str) -> None:
    if not isinstance(array, np.ndarray) and not is_tensor(array):
        raise TypeError(f"{what} must be a numpy array or a torch tensor, got {type(array).__name__}")
    if str(array.dtype).removeprefix("torch.") != dtype:
        raise ValueError(f"{what} must be {dtype}, got {array.dtype}")


def _check_array(array: Any, row_shape: tuple[int, ...], dtype: str, what: str) -> None:
    _check_kind(array, dtype, what)
    if tuple(array.shape[1:]) != row_shape:
        raise ValueError(f"{what} must have the shape {('blocks', *row_shape)}, got {tuple(array.shape)}")
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ValueError(f"{what} is read-only")
    strides = array.strides if isinstance(array, np.ndarray) else array.stride()
    if len(array) and any(not stride and length > 1 for stride, length in zip(strides, array.shape, strict=True)):
        raise ValueError(f"{what} is broadcast, so its elements share memory")
