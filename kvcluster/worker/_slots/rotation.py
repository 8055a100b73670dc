"""Moving keys, which also have to be turned by the distance that they move."""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from kvcluster.worker._checks import check_choice
from kvcluster.worker._shape import KVShape
from kvcluster.worker._slots.kernels import Offsets, turn_tokens
from kvcluster.worker._slots.layouts import Plane, consecutive_spans
from kvcluster.worker._slots.rope import Rope, paired_channels
from kvcluster.worker._slots.vectors import KERNEL_VIEWS

Rounding = Literal["nearest", "truncated_tables", "truncated"]
MAX_TABLES = 256


class _Group(NamedTuple):
    """The layers that share one RoPE, with their channels in the form that `turn_tokens` takes."""

    rope: Rope
    layers: Offsets
    spans: Offsets
    runs: Offsets


class KeyMover:
    def __init__(self, shape: KVShape, keys: Plane, rope: Rope | Sequence[Rope | None] | None, rounding: Rounding):
        check_choice(rounding, get_args(Rounding), "rounding")
        if rounding != "nearest" and shape.dtype != "bfloat16":
            raise ValueError(f"rounding={rounding!r} is for bfloat16 keys, not {shape.dtype}")
        ropes = None if rope is None else per_layer(shape, rope)
        self.refusal = key_refusal(shape, ropes)
        self._keys, self._rounding = keys, rounding
        layers: dict[Rope | None, list[int]] = {}
        for layer, each in enumerate(ropes or ()):
            layers.setdefault(each, []).append(layer)
        self._unturned_layers = np.array(layers.get(None, []), np.int64)
        self._groups = [_group(each, numbers, keys.channels) for each, numbers in layers.items() if each is not None]

    def move(self, slots: list[int], dst: int, src: int, count: int) -> None:
        keys = self._keys
        data = keys.array.reshape(-1).view(KERNEL_VIEWS[keys.array.dtype.name])
        dsts, srcs = keys.tokens[dst : dst + count], keys.tokens[src : src + count]
        for rope, layers, spans, runs in self._groups:
            cosines, sines = tables(rope, dst - src, self._rounding != "nearest")
            origins = keys.origins[slots][:, layers].ravel()
            turn_tokens(data, origins, dsts, srcs, spans, runs, cosines, sines, self._rounding == "truncated")
        if len(self._unturned_layers):
            keys.move(slots, dst, src, count, self._unturned_layers)


@functools.lru_cache(MAX_TABLES)
def tables(rope: Rope, delta: int, truncated: bool) -> NDArray[np.float32]:
    """The cosines and the sines that move a key by `delta`. Angles need float64: float32 is off by 0.004 at 100,000."""
    angles = delta * np.array(rope.frequencies)
    table = np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32)
    if truncated:
        table.view(np.uint32)[...] &= np.uint32(0xFFFF0000)
    return table


def per_layer(shape: KVShape, rope: Rope | Sequence[Rope | None]) -> list[Rope | None]:
    ropes = [rope] * shape.num_layers if isinstance(rope, Rope) else rope
    if not isinstance(ropes, Sequence) or not all(isinstance(each, Rope | None) for each in ropes):
        raise TypeError(f"rope must be a Rope, or a list with a Rope or None per layer, got {rope!r:.80}")
    if len(ropes) != shape.num_layers:
        raise ValueError(f"rope has {len(ropes)} entries for {shape.num_layers} layers")
    for each in ropes:
        if each is not None and each.rotary_dim > shape.head_dim:
            raise ValueError(f"rotary_dim {each.rotary_dim} exceeds head_dim {shape.head_dim}")
    return list(ropes)


def key_refusal(shape: KVShape, ropes: list[Rope | None] | None) -> str | None:
    if shape.rnn is not None:
        return "recurrent state cannot forget part of a sequence"
    if ropes is None:
        return "no rope was given, and keys with learned absolute positions cannot be moved"
    if shape.dtype not in KERNEL_VIEWS:
        return f"{shape.dtype} keys cannot be turned: only {', '.join(KERNEL_VIEWS)} can"
    return next((each.shift_refusal for each in ropes if each is not None and each.shift_refusal), None)


def _group(rope: Rope, layers: list[int], channel_offsets: Offsets) -> _Group:
    firsts, seconds = (channel_offsets[channels] for channels in paired_channels(rope, len(channel_offsets)))
    runs: list[list[int]] = []
    for pair, (offset, gap) in enumerate(zip(firsts.tolist(), (seconds - firsts).tolist(), strict=True)):
        step = 2 if gap == 1 else 1
        if runs and gap == runs[-1][1] and offset == runs[-1][0] + step * (pair - runs[-1][2]):
            runs[-1][3] += 1
        else:
            runs.append([offset, gap, pair, pair + 1])
    copied = np.setdiff1d(channel_offsets, np.concatenate([firsts, seconds]))
    return _Group(rope, np.array(layers), consecutive_spans(copied), np.array(runs))
