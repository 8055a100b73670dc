"""The shift in plain numpy, and small builders."""

import ml_dtypes
import numpy as np

from kvcluster.worker import KVShape, Rope, SlotManager

BF16 = np.dtype(ml_dtypes.bfloat16)


def bits(array):
    return np.ascontiguousarray(array).view(f"uint{8 * array.itemsize}")


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert np.array_equal(bits(actual), bits(expected))


def chop(floats):
    return (bits(floats) >> 16 << 16).view(np.float32)


def turned(keys, rope, delta, rounding="nearest"):
    """`keys` of `[..., channel]`, moved by `delta` positions. float64 keys are turned in float64."""
    result = keys.copy()
    if rope is None or delta == 0:
        return result
    exact = np.float64 if keys.dtype == np.float64 else np.float32
    angles = delta * np.array(rope.frequencies)
    cos, sin = np.cos(angles).astype(exact), np.sin(angles).astype(exact)
    if rounding != "nearest":
        cos, sin = chop(cos), chop(sin)
    size = rope.rotary_dim
    rotary = result[..., :size] if rope.channels == "first" else result[..., -size:]
    sides = np.split(rotary, 2, -1) if rope.pairing == "half_split" else (rotary[..., ::2], rotary[..., 1::2])
    x, y = (side.astype(exact) for side in sides)
    for side, new in zip(sides, (x * cos - y * sin, x * sin + y * cos), strict=True):
        side[...] = chop(new) if rounding == "truncated" else new
    return result


def make_slots(head_dim=8, dtype="float32", *, layers=1, heads=1, num_slots=2, max_seq_len=16, **options):
    shape = KVShape(num_layers=layers, num_kv_heads=heads, head_dim=head_dim, dtype=dtype, block_size=4)
    options.setdefault("rope", Rope(rotary_dim=head_dim))
    return SlotManager(shape, num_slots=num_slots, max_seq_len=max_seq_len, **options)


def random_tokens(shape, num_tokens, seed=0):
    extents = (2, shape.num_layers, shape.num_kv_heads, num_tokens, shape.head_dim)
    keys, values = np.random.default_rng(seed).standard_normal(extents, np.float32).astype(shape.dtype)
    return keys, None if shape.attention == "mla" else values


def add_sequence(slots, seq_id, num_tokens, seed=0):
    tokens = random_tokens(slots.shape, num_tokens, seed)
    slots.allocate(seq_id)
    slots.append(seq_id, *tokens)
    return tokens


def shifted_keys(keys, rope, delta, times=1, **options):
    """`keys` of `[key, channel]`, after a slot manager has moved them by `delta`, that many `times`."""
    distance = -delta * times
    slots = make_slots(
        keys.shape[1], keys.dtype, heads=len(keys), num_slots=1, max_seq_len=distance + 1, rope=rope, **options
    )
    slots.allocate(0, distance)
    slots.append(0, keys[None, :, None], keys[None, :, None])
    for src in range(distance, 0, delta):
        slots.shift(0, [(0, src + delta, src, 1)])
    return slots.read(0)[0][0, :, 0]
