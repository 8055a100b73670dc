"""An unsharded request, cut by the plainest code, and the many ways in which an engine may hold a shard."""

import math
from dataclasses import dataclass

import numpy as np

from kvcluster.worker import KVShape, ParallelLayout, RnnShape, ShardView
from kvcluster.worker._arrays import as_numpy, as_tensor, numpy_dtype

AXES = ["block", "layer", "kv", "head", "token", "dim"]
DENSE = KVShape(num_layers=5, num_kv_heads=4, head_dim=16, block_size=4)
RNN = RnnShape(num_layers=7, num_heads=8, head_dim=4, d_state=8, d_conv=4, num_groups=4)
HYBRID = KVShape(num_layers=3, num_kv_heads=2, head_dim=16, block_size=4, rnn=RNN)


def random_bits(rng, shape, dtype):
    """Any bit pattern, NaNs included."""
    dtype = numpy_dtype(dtype)
    return rng.integers(0, 256, math.prod(shape) * dtype.itemsize, np.uint8).view(dtype).reshape(shape)


@dataclass
class State:
    kv: np.ndarray
    ssm: np.ndarray | tuple = ()
    conv: np.ndarray | tuple = ()

    def view(self):
        return ShardView(self.kv, ssm=self.ssm, conv=self.conv)

    def arrays(self):
        return [array for array in (self.kv, self.ssm, self.conv) if isinstance(array, np.ndarray)]

    def blank(self):
        return State(*(np.zeros_like(array) for array in self.arrays()))

    def __eq__(self, other):
        ours, theirs = ([(array.shape, array.tobytes()) for array in state.arrays()] for state in (self, other))
        return ours == theirs


def whole_request(shape, num_blocks, seed=0):
    rng, rnn = np.random.default_rng(seed), shape.rnn
    kv = random_bits(rng, (num_blocks, *shape.block_shape), shape.dtype)
    if rnn is None:
        return State(kv)
    ssm = random_bits(rng, (rnn.num_layers, rnn.num_heads, rnn.head_dim, rnn.d_state), rnn.ssm_dtype)
    conv_dim = rnn.num_heads * rnn.head_dim + 2 * rnn.num_groups * rnn.d_state
    return State(kv, ssm, random_bits(rng, (rnn.num_layers, conv_dim, rnn.d_conv - 1), rnn.conv_dtype))


def cut(whole, layout, rank):
    pp_rank, tp_rank, cp_rank = np.unravel_index(rank, (layout.pp, layout.tp, layout.cp))
    width, num_heads, rnn = layout.tp // layout.dp_size, layout.shape.num_kv_heads, layout.shape.rnn
    index = tp_rank % width

    def stage(counts):
        return slice(sum(counts[:pp_rank]), sum(counts[: pp_rank + 1]))

    kv = whole.kv[cp_rank :: layout.cp, stage(layout.layers_per_pp)]
    kv = np.split(np.repeat(kv, max(1, width // num_heads), axis=3), width, axis=3)[index]
    if rnn is None:
        return State(kv)
    inner, group = rnn.num_heads * rnn.head_dim, rnn.num_groups * rnn.d_state
    ends = [inner, inner + group] if rnn.sections == "xbc" else [group, 2 * group]
    sections = np.split(whole.conv[stage(layout.rnn_layers_per_pp)], ends, axis=1)
    conv = np.concatenate([np.split(section, width, axis=1)[index] for section in sections], axis=1)
    return State(kv, np.split(whole.ssm[stage(layout.rnn_layers_per_pp)], width, axis=1)[index], conv)


class Engine:
    """Holds a shard in a paged pool with spare blocks, in a random order of axes and split in a random way."""

    def __init__(self, rng, state, tensors=False):
        wrap = as_tensor if tensors else np.asarray
        num_blocks = len(state.kv)
        self._block_ids = rng.permutation(num_blocks + 2)[:num_blocks]
        order = list(rng.permutation(6)) if rng.random() < 0.5 else [1, 2, 0, 4, 3, 5]
        logical = random_bits(rng, (num_blocks + 2, *state.kv.shape[1:]), state.kv.dtype)
        logical[self._block_ids] = state.kv
        pool = logical.transpose(order).copy()
        self._logical, self._before = pool.transpose(np.argsort(order)), logical
        axes = [AXES[axis] for axis in order]
        split_axes = [[], ["layer"], ["layer", "kv"]][rng.integers(3)]

        def split(array, axes, names):
            if not names:
                return wrap(array)
            parts = np.moveaxis(array, axes.index(names[0]), 0)
            return [split(part, [axis for axis in axes if axis != names[0]], names[1:]) for part in parts]

        self._rnn = [wrap(array.copy()) for array in state.arrays()[1:]]
        if self._rnn and rng.random() < 0.5:
            self._rnn[1] = wrap(state.conv.swapaxes(1, 2).copy().swapaxes(1, 2))
        rnn = {
            name: list(array) if split_axes else array for name, array in zip(("ssm", "conv"), self._rnn, strict=False)
        }
        kept_axes = " ".join(axis for axis in axes if axis not in split_axes)
        self.view = ShardView(split(pool, axes, split_axes), self._block_ids, axes=kept_axes, **rnn)

    def state(self):
        spare = np.setdiff1d(np.arange(len(self._logical)), self._block_ids)
        assert self._logical[spare].tobytes() == self._before[spare].tobytes(), "another request's block was changed"
        return State(self._logical[self._block_ids], *(as_numpy(array, "state") for array in self._rnn))


def random_layouts(rng):
    """A sender and a receiver that are compatible."""

    def pick(*options):
        return options[rng.integers(len(options))]

    def stages(num_layers, pp):
        return np.diff([0, *sorted(rng.integers(0, num_layers + 1, pp - 1)), num_layers])

    widths, is_mla, rnn = pick((1, 2, 4, 8), (1, 3, 6)), rng.random() < 0.2, None
    if rng.random() < 0.4:
        rnn = RnnShape(
            num_layers=pick(1, 4, 7),
            num_heads=widths[-1] * pick(1, 2, 3),
            num_groups=widths[-1] * pick(1, 2),
            head_dim=pick(1, 4),
            d_state=pick(1, 8),
            d_conv=pick(1, 2, 4),
            sections=pick("xbc", "qkv"),
            conv_dtype=pick("bfloat16", "float32"),
            ssm_dtype=pick("float16", "float32"),
        )
    shape = KVShape(
        num_layers=pick(1, 3, 6),
        num_kv_heads=1 if is_mla else pick(*widths, 2 * widths[-1]),
        head_dim=pick(3, 32, 256),
        block_size=pick(1, 4),
        dtype=pick("bfloat16", "float32", "float8_e4m3fn"),
        attention="mla" if is_mla else "default",
        rnn=rnn,
    )

    def layout(cp):
        pp, dp_size = pick(1, 2, 3), pick(1, 1, 2, 3)
        return ParallelLayout(
            shape,
            tp=pick(*widths) * dp_size,
            pp=pp,
            cp=cp,
            dp_size=dp_size,
            dp_rank=rng.integers(dp_size),
            layers_per_pp=stages(shape.num_layers, pp),
            rnn_layers_per_pp=stages(rnn.num_layers, pp) if rnn else (),
        )

    return layout(1), layout(1 if rnn else pick(1, 1, 2, 4))
