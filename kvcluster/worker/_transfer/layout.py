"""How a deployment spreads a model's cache over its ranks, and which deployments can exchange it."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from kvcluster.worker._arrays import numpy_dtype
from kvcluster.worker._checks import check_count, check_type, store_count
from kvcluster.worker._shape import KVShape, RnnShape
from kvcluster.worker._transfer.routing import Counterparts, Mesh, find_counterparts, stages_of

_KV_FIELDS = ("dtype", "attention", "head_dim", "block_size", "num_layers", "num_kv_heads")
_RNN_FIELDS = (
    *("conv_dtype", "ssm_dtype", "d_state", "d_conv", "head_dim"),
    *("num_groups", "num_layers", "num_heads", "sections"),
)


@dataclass(frozen=True)
class Shard:
    """What one rank holds. Of a request's blocks it has `cp_rank`, `cp_rank + cp` and so on.

    RNN state is counted in slices: the finest equal parts that tensor parallelism can cut it into.
    """

    shape: KVShape
    layers: range
    heads: range
    rnn_layers: range
    rnn_slices: range
    cp: int
    cp_rank: int
    # Among the neighbours that hold the same heads.
    is_first_copy: bool

    def num_blocks(self, num_request_blocks: int) -> int:
        return len(range(self.cp_rank, num_request_blocks, self.cp))

    @property
    def block_shape(self) -> tuple[int, int, int, int, int]:
        """`[layer, kv, head, token, dim]`."""
        return len(self.layers), self.shape.kv_factor, len(self.heads), self.shape.block_size, self.shape.head_dim

    @property
    def ssm_shape(self) -> tuple[int, ...]:
        """`[layer, head, head_dim, d_state]`."""
        return state_shapes(self._rnn, len(self.rnn_layers), len(self.rnn_slices))[0]

    @property
    def conv_shape(self) -> tuple[int, ...]:
        """`[layer, channel, d_conv - 1]`."""
        return state_shapes(self._rnn, len(self.rnn_layers), len(self.rnn_slices))[1]

    @property
    def _rnn(self) -> RnnShape:
        if self.shape.rnn is None:
            raise ValueError("the model has no RNN state")
        return self.shape.rnn


def num_rnn_slices(rnn: RnnShape) -> int:
    return math.gcd(rnn.num_heads, rnn.num_groups)


def channels_per_slice(rnn: RnnShape) -> list[int]:
    """For each section of the conv state."""
    inner, group = (
        count // num_rnn_slices(rnn) for count in (rnn.num_heads * rnn.head_dim, rnn.num_groups * rnn.d_state)
    )
    return [inner, group, group] if rnn.sections == "xbc" else [group, group, inner]


def state_shapes(rnn: RnnShape, num_layers: int, num_slices: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the SSM and the conv state."""
    ssm = num_layers, num_slices * rnn.num_heads // num_rnn_slices(rnn), rnn.head_dim, rnn.d_state
    return ssm, (num_layers, num_slices * sum(channels_per_slice(rnn)), rnn.d_conv - 1)


def state_bytes(rnn: RnnShape, num_layers: int, num_slices: int) -> tuple[int, int]:
    """Of the SSM and the conv state."""
    ssm, conv = state_shapes(rnn, num_layers, num_slices)
    return math.prod(ssm) * numpy_dtype(rnn.ssm_dtype).itemsize, math.prod(conv) * numpy_dtype(rnn.conv_dtype).itemsize


@dataclass(frozen=True)
class ParallelLayout:
    """A deployment's parallelism. A rank is `(pp_rank * tp + tp_rank) * cp + cp_rank`.

    `dp_size` above 1 is attention DP: the TP ranks form that many groups, and a request lives on group `dp_rank`.
    Stages that are not given are even, with any extra layers on the first ones.
    """

    shape: KVShape
    _: KW_ONLY
    tp: int = 1
    pp: int = 1
    cp: int = 1
    dp_size: int = 1
    dp_rank: int = 0
    layers_per_pp: Sequence[int] = ()
    rnn_layers_per_pp: Sequence[int] = ()

    def __post_init__(self) -> None:
        check_type(self.shape, KVShape, "shape")
        for name in ("tp", "pp", "cp", "dp_size", "dp_rank"):
            store_count(self, name, minimum=int(name != "dp_rank"))
        if self.tp % self.dp_size:
            raise ValueError(f"dp_size ({self.dp_size}) must divide tp ({self.tp})")
        if self.dp_rank >= self.dp_size:
            raise ValueError(f"dp_rank must be below dp_size ({self.dp_size}), got {self.dp_rank}")
        if self.cp & (self.cp - 1):
            raise ValueError(f"cp must be a power of two, got {self.cp}")
        width, num_heads, rnn = self.tp // self.dp_size, self.shape.num_kv_heads, self.shape.rnn
        if width % num_heads and num_heads % width:
            raise ValueError(f"one of num_kv_heads ({num_heads}) and tp / dp_size ({width}) must divide the other")
        self._settle_stages("layers_per_pp", self.shape.num_layers)
        if rnn is None:
            if len(self.rnn_layers_per_pp):
                raise ValueError("rnn_layers_per_pp is given, but the shape has no RNN state")
            object.__setattr__(self, "rnn_layers_per_pp", ())
            return
        if num_rnn_slices(rnn) % width:
            raise ValueError(
                f"tp / dp_size ({width}) must divide the RNN's num_heads ({rnn.num_heads}) "
                f"and num_groups ({rnn.num_groups})"
            )
        self._settle_stages("rnn_layers_per_pp", rnn.num_layers)

    def _settle_stages(self, name: str, num_layers: int) -> None:
        even = [num_layers // self.pp + (stage < num_layers % self.pp) for stage in range(self.pp)]
        stages = list(getattr(self, name)) or even
        for count in stages:
            check_count(count, f"an entry of {name}", minimum=0)
        if len(stages) != self.pp or sum(stages) != num_layers:
            raise ValueError(f"{name} must have pp ({self.pp}) entries that add up to {num_layers}, got {stages}")
        object.__setattr__(self, name, tuple(map(int, stages)))

    @property
    def world_size(self) -> int:
        return self.pp * self.tp * self.cp

    @property
    def ranks(self) -> list[int]:
        """The ranks that hold a request: all of them, or those of group `dp_rank`."""
        mesh = self._mesh
        return [rank for rank in range(self.world_size) if mesh.place_of(rank)[1] // mesh.width == self.dp_rank]

    def shard(self, rank: int) -> Shard:
        self._check_rank(rank)
        mesh, num_heads, rnn = self._mesh, self.shape.num_kv_heads, self.shape.rnn
        pp_rank, tp_rank, cp_rank = mesh.place_of(int(rank))
        index = tp_rank % mesh.width
        first_head = index * num_heads // mesh.width
        num_slices = 0 if rnn is None else num_rnn_slices(rnn) // mesh.width
        return Shard(
            self.shape,
            layers=stages_of(self.layers_per_pp)[pp_rank],
            heads=range(first_head, first_head + mesh.kv_heads),
            rnn_layers=range(0) if rnn is None else stages_of(self.rnn_layers_per_pp)[pp_rank],
            rnn_slices=range(index * num_slices, (index + 1) * num_slices),
            cp=self.cp,
            cp_rank=cp_rank,
            is_first_copy=index % max(1, mesh.width // num_heads) == 0,
        )

    def counterparts(self, rank: int, peer: "ParallelLayout") -> Counterparts:
        """The ranks of `peer` that `rank` sends to or receives from. Compatibility is not checked."""
        self._check_rank(rank)
        check_type(peer, ParallelLayout, "peer")
        return find_counterparts(self._mesh, peer._mesh, int(rank))

    @property
    def _mesh(self) -> Mesh:
        kv_heads = max(1, self.shape.num_kv_heads // (self.tp // self.dp_size))
        return Mesh(self.tp, self.cp, self.dp_size, self.dp_rank, kv_heads, self.layers_per_pp, self.rnn_layers_per_pp)

    def _check_rank(self, rank: int) -> None:
        check_count(rank, "rank", minimum=0)
        if rank >= self.world_size:
            raise ValueError(f"rank must be below pp * tp * cp ({self.world_size}), got {rank}")


def check_can_send(sender: ParallelLayout) -> None:
    if sender.cp > 1:
        raise ValueError(f"a layout that sends or stores must have cp 1, got cp {sender.cp}")


def check_compatible(sender: ParallelLayout, receiver: ParallelLayout) -> list[str]:
    """Raise `ValueError`, naming the field, unless a cache can go from one to the other. Returns warnings."""
    check_type(sender, ParallelLayout, "the sender")
    check_type(receiver, ParallelLayout, "the receiver")
    _check_equal(sender.shape, receiver.shape, _KV_FIELDS, "")
    check_can_send(sender)
    narrow, wide = sorted(layout.tp // layout.dp_size for layout in (sender, receiver))
    if wide % narrow:
        raise ValueError(f"one side's tp / dp_size must divide the other's, but they are {narrow} and {wide}")
    sent, wanted = sender.shape.rnn, receiver.shape.rnn
    if sent is None and wanted is None:
        return []
    if sent is None or wanted is None:
        return [f"only the {'receiver' if sent is None else 'sender'} has RNN state, so it is not transferred"]
    _check_equal(sent, wanted, _RNN_FIELDS, "rnn.")
    if receiver.cp > 1:
        raise ValueError(f"RNN state needs cp 1, but the receiver has cp {receiver.cp}")
    return []


def _check_equal(sent: object, wanted: object, names: Sequence[str], prefix: str) -> None:
    for name in names:
        if (ours := getattr(sent, name)) != (theirs := getattr(wanted, name)):
            raise ValueError(f"{prefix}{name} differs: the sender has {ours}, and the receiver {theirs}")
