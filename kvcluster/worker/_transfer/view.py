"""Where one rank keeps one request's cache, and where parts of it lie."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcluster._core.keys import as_int64
from kvcluster._core.types import Integers
from kvcluster.worker._arrays import as_bits, check_fillable, dtype_name, is_array
from kvcluster.worker._transfer.layout import Shard, channels_per_slice, num_rnn_slices
from kvcluster.worker._transfer.routing import within
from kvcluster.worker._transfer.strided import BlockRows

_AXES = ("block", "layer", "kv", "head", "token", "dim")
_REQUIRED_AXES = {"block", "token", "dim"}
_ONLY_BLOCK = np.zeros(1, np.int64)


class _Pool(NamedTuple):
    """An array with the axes of `_AXES`, and which of the rank's layers, and of K and V, it holds."""

    bits: Any
    layers: range
    kv: slice


class ShardView:
    """One rank's memory for one request. It refers to the arrays, and copies nothing.

    `kv` is one pool, a list with a pool per layer, or a list with a pair of K and V pools per layer. `axes` names a
    pool's axes in order; `layer`, `kv` and `head` may be left out where there is only one. `block_ids` lists the
    request's blocks in the pool, and is by default all of them. `ssm` and `conv` are the request's RNN state, as
    arrays with layers first or as lists.
    """

    def __init__(
        self, kv: Any = (), block_ids: Integers | None = None, *, axes: str | None = None, ssm: Any = (), conv: Any = ()
    ) -> None:
        self._pools: list[_Pool] = []
        self._kv_dtypes: set[str] = set()
        if not isinstance(kv, list | tuple):
            self._add_pool(kv, _parse_axes(axes, ()), 0, 0)
        else:
            for layer, pools in enumerate(kv):
                if not isinstance(pools, list | tuple):
                    self._add_pool(pools, _parse_axes(axes, ("layer",)), layer, 0)
                    continue
                for index, pool in enumerate(pools):
                    self._add_pool(pool, _parse_axes(axes, ("layer", "kv")), layer, index)
        capacity = min((len(pool.bits) for pool in self._pools), default=0)
        self._block_ids = np.arange(capacity) if block_ids is None else as_int64(block_ids, "block_ids").copy()
        outside = self._block_ids[(self._block_ids < 0) | (self._block_ids >= capacity)]
        if self._pools and len(outside):
            raise ValueError(f"block_ids has {outside[0]}, but the pool has {capacity} blocks")
        self._ssm, self._conv = _layers_of(ssm, "ssm"), _layers_of(conv, "conv")

    @property
    def num_blocks(self) -> int:
        return len(self._block_ids)

    def _add_pool(self, pool: Any, axes: list[str], first_layer: int, first_kv: int) -> None:
        bits = as_bits(pool, "a KV pool")
        if bits.ndim != len(axes):
            raise ValueError(f"a KV pool of shape {tuple(bits.shape)} does not have the axes {' '.join(axes)!r}")
        self._kv_dtypes.add(dtype_name(pool.dtype))
        missing = [axis for axis in _AXES if axis not in axes]
        order = [(missing + axes).index(axis) for axis in _AXES]
        bits = bits[(None,) * len(missing)]
        bits = bits.transpose(order) if isinstance(bits, np.ndarray) else bits.permute(order)
        layers = range(first_layer, first_layer + bits.shape[1])
        self._pools.append(_Pool(bits, layers, slice(first_kv, first_kv + bits.shape[2])))


class ShardMemory:
    """A view that has been checked against a rank's shard. Layers, heads and slices are counted in the whole model."""

    def __init__(self, view: ShardView, shard: Shard, num_blocks: int | None, *, to_fill: bool, has_state: bool):
        """`num_blocks` is how many the call needs on this rank, if it does not take all."""
        if not isinstance(view, ShardView):
            raise TypeError(f"a rank's memory must be given as a ShardView, got {type(view).__name__}")
        self._view, self._shard = view, shard
        self._check_kv(num_blocks or 0)
        self._block_ids = view._block_ids[:num_blocks]
        self._ssm: list[Any] = []
        self._conv: list[Any] = []
        if has_state and (rnn := shard.shape.rnn) is not None:
            self._ssm = _checked_state(view._ssm, "ssm", shard.ssm_shape, rnn.ssm_dtype)
            self._conv = _checked_state(view._conv, "conv", shard.conv_shape, rnn.conv_dtype)
        if to_fill:
            if shard.layers and len(np.unique(self._block_ids)) < len(self._block_ids):
                raise ValueError("block_ids names a block twice, so it cannot be filled")
            check_fillable([*(pool.bits for pool in view._pools), *self._ssm, *self._conv], "an array to fill")

    def _check_kv(self, num_blocks: int) -> None:
        view, shard = self._view, self._shard
        num_layers, kv_factor, *inner = shard.block_shape
        if wrong := view._kv_dtypes - {shard.shape.dtype}:
            raise ValueError(f"a KV pool has the dtype {min(wrong)}, but the shape has {shard.shape.dtype}")
        counts = [0] * max((pool.layers.stop for pool in view._pools), default=0)
        for pool in view._pools:
            if list(pool.bits.shape[3:]) != inner:
                raise ValueError(
                    f"a KV pool has (head, token, dim) = {tuple(pool.bits.shape[3:])}, but this rank holds "
                    f"{tuple(inner)}; is `axes` right?"
                )
            for layer in pool.layers:
                counts[layer] += pool.bits.shape[2]
        if len(counts) != num_layers:
            raise ValueError(f"the KV pools have {len(counts)} layers, but this rank holds {num_layers}")
        if odd := set(counts) - {kv_factor}:
            raise ValueError(f"a layer's kv axis has length {min(odd)}, but kv_factor is {kv_factor}")
        if num_layers and view.num_blocks < num_blocks:
            raise ValueError(f"the view has {view.num_blocks} blocks, but this rank holds {num_blocks} of the request")

    def pair_kv(self, blocks: slice, layers: range, heads: range, data: NDArray[Any]) -> Iterator[BlockRows]:
        """`data` is `[block, layer, kv, head, token, dim]`, as integers. `blocks` counts this rank's."""
        own_layers, own_heads = within(layers, self._shard.layers), within(heads, self._shard.heads)
        block_ids = self._block_ids[blocks]
        for bits, held, kv in self._view._pools:
            start, stop = max(held.start, own_layers.start), min(held.stop, own_layers.stop)
            if start < stop:
                rows = data[:, start - own_layers.start : stop - own_layers.start, kv]
                yield bits[:, start - held.start : stop - held.start, :, own_heads], block_ids, rows

    def pair_state(self, layers: range, slices: range, ssm: NDArray[Any], conv: NDArray[Any]) -> Iterator[BlockRows]:
        """The arrays are what a rank with just these layers and slices would hold, as integers."""
        shard, rnn = self._shard, self._shard.shape.rnn
        assert rnn is not None
        first, num_heads = slices.start - shard.rnn_slices.start, rnn.num_heads // num_rnn_slices(rnn)
        for index, layer in enumerate(range(len(shard.rnn_layers))[within(layers, shard.rnn_layers)]):
            heads = slice(first * num_heads, (first + len(slices)) * num_heads)
            yield self._ssm[layer][None, heads], _ONLY_BLOCK, ssm[None, index]
            # Each section is sharded by itself. One cut across all channels has the right size and the wrong ones.
            before = 0
            for width in channels_per_slice(rnn):
                own_start, count = before * len(shard.rnn_slices) + first * width, len(slices) * width
                rows = conv[None, index, before * len(slices) : before * len(slices) + count]
                yield self._conv[layer][None, own_start : own_start + count], _ONLY_BLOCK, rows
                before += width


def _parse_axes(axes: str | None, implied: Sequence[str]) -> list[str]:
    allowed = [axis for axis in _AXES if axis not in implied]
    if axes is None:
        return allowed
    if not isinstance(axes, str):
        raise TypeError(f"axes must be text such as {' '.join(_AXES)!r}, got {type(axes).__name__}")
    names = axes.replace(",", " ").split()
    if len(set(names)) < len(names) or not _REQUIRED_AXES <= set(names) <= set(allowed):
        raise ValueError(
            f"axes must name block, token and dim, and nothing twice or outside {' '.join(allowed)!r}, got {axes!r:.80}"
        )
    return names


def _layers_of(state: Any, name: str) -> list[Any]:
    if isinstance(state, list | tuple):
        return list(state)
    if not is_array(state) or not state.ndim:
        raise TypeError(f"{name} must be an array with layers first or a list, got {type(state).__name__}")
    return [state[layer] for layer in range(len(state))]


def _checked_state(layers: list[Any], name: str, shape: tuple[int, ...], dtype: str) -> list[Any]:
    if len(layers) != shape[0]:
        raise ValueError(f"{name} has {len(layers)} layers, but this rank holds {shape[0]}")
    all_bits = [as_bits(layer, f"a layer of {name}") for layer in layers]
    for layer in layers:
        if tuple(layer.shape) != shape[1:] or dtype_name(layer.dtype) != dtype:
            raise ValueError(
                f"a layer of {name} is {dtype_name(layer.dtype)} {tuple(layer.shape)}, "
                f"but this rank holds {dtype} {shape[1:]}"
            )
    return all_bits
