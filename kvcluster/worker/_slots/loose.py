"""Shifting an array that no slot manager owns, such as one layer of a Hugging Face cache."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcluster.worker._arrays import as_numpy, dtype_name, is_tensor
from kvcluster.worker._shape import KVShape
from kvcluster.worker._slots.layouts import Extents, PlainPlane
from kvcluster.worker._slots.moves import Move, ShiftMode, plan_moves
from kvcluster.worker._slots.rope import Rope, paired_channels
from kvcluster.worker._slots.rotation import KeyMover, key_refusal, per_layer, tables


def shift_array(array: Any, rope: Rope | None, move: Move) -> Any:
    """Make one move in `[..., token, channel]`, in place, and return a view of the tokens that remain.

    `rope` is None for values, and for keys without RoPE. A tensor may be on any device.
    """
    is_torch = is_tensor(array)
    *leading, length, head_dim = (array if is_torch else as_numpy(array, "array")).shape
    [(_, dst, src, count)], _ = plan_moves(ShiftMode.ONLY_VALID, [move], {move.seq_id: length})
    shape = KVShape(num_layers=1, num_kv_heads=math.prod(leading), head_dim=head_dim, dtype=dtype_name(array.dtype))
    if rope is not None and (refusal := key_refusal(shape, per_layer(shape, rope))):
        raise ValueError(f"cannot shift: {refusal}")
    if count and dst != src:
        if is_torch and not (array.device.type == "cpu" and array.is_contiguous()):
            _shift_with_torch(array.detach(), rope, dst, src, count)
        else:
            _shift_with_kernel(as_numpy(array, "array"), shape, rope, dst, src, count)
    return array[..., : dst + count, :]


def _shift_with_kernel(array: NDArray[Any], shape: KVShape, rope: Rope | None, dst: int, src: int, count: int) -> None:
    contiguous = np.ascontiguousarray(array)
    extents = Extents(1, 1, shape.num_kv_heads, *array.shape[-2:])
    plane = PlainPlane(extents, array.dtype, contiguous.reshape(extents), "array")
    (plane if rope is None else KeyMover(shape, plane, rope, "nearest")).move([0], dst, src, count)
    if not array.flags.c_contiguous:
        array[..., dst : dst + count, :] = contiguous[..., dst : dst + count, :]


def _shift_with_torch(tensor: Any, rope: Rope | None, dst: int, src: int, count: int) -> None:
    moved = tensor[..., src : src + count, :].clone()
    if rope is not None:
        firsts, seconds = (channels.tolist() for channels in paired_channels(rope, tensor.shape[-1]))
        x, y = moved[..., firsts].float(), moved[..., seconds].float()
        cos, sin = x.new_tensor(tables(rope, dst - src, False))
        moved[..., firsts] = (x * cos - y * sin).to(moved.dtype)
        moved[..., seconds] = (x * sin + y * cos).to(moved.dtype)
    tensor[..., dst : dst + count, :] = moved
