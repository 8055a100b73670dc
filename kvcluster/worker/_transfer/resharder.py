"""Cutting a rank's cache into a piece for each counterpart, and joining the pieces. It does no I/O."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcluster.worker._arrays import as_numpy, bits_dtype, is_tensor
from kvcluster.worker._checks import check_count
from kvcluster.worker._shape import KVShape
from kvcluster.worker._transfer.copying import gather, scatter
from kvcluster.worker._transfer.layout import ParallelLayout, Shard, check_compatible, state_bytes, state_shapes
from kvcluster.worker._transfer.routing import overlap
from kvcluster.worker._transfer.strided import BlockRows, compile_copy
from kvcluster.worker._transfer.view import ShardMemory, ShardView

Bytes = NDArray[np.uint8]
_NOTHING = range(0)


class _Piece(NamedTuple):
    """What goes from one rank to another: KV, then SSM state, then conv state. `blocks` counts the caller's."""

    shape: KVShape
    blocks: range
    layers: range
    heads: range
    rnn_layers: range
    rnn_slices: range

    @property
    def num_bytes(self) -> int:
        rnn = self.shape.rnn
        state = state_bytes(rnn, len(self.rnn_layers), len(self.rnn_slices)) if rnn else ()
        return self._kv_bytes + sum(state)

    @property
    def _kv_shape(self) -> tuple[int, ...]:
        shape = self.shape
        return len(self.blocks), len(self.layers), shape.kv_factor, len(self.heads), shape.block_size, shape.head_dim

    @property
    def _kv_bytes(self) -> int:
        return math.prod(self._kv_shape) * bits_dtype(self.shape.dtype).itemsize

    def pair(self, memory: ShardMemory, data: Bytes) -> Iterator[BlockRows]:
        if self.layers:
            kv = data[: self._kv_bytes].view(bits_dtype(self.shape.dtype)).reshape(self._kv_shape)
            blocks = slice(self.blocks.start, self.blocks.stop, self.blocks.step)
            yield from memory.pair_kv(blocks, self.layers, self.heads, kv)
        if self.rnn_layers and (rnn := self.shape.rnn) is not None:
            counts = len(self.rnn_layers), len(self.rnn_slices)
            (ssm_shape, conv_shape), (ssm_bytes, _) = state_shapes(rnn, *counts), state_bytes(rnn, *counts)
            state = data[self._kv_bytes :]
            ssm = state[:ssm_bytes].view(bits_dtype(rnn.ssm_dtype)).reshape(ssm_shape)
            conv = state[ssm_bytes:].view(bits_dtype(rnn.conv_dtype)).reshape(conv_shape)
            yield from memory.pair_state(self.rnn_layers, self.rnn_slices, ssm, conv)


class Resharder:
    """Turns one layout's shards into another's, for callers who carry the pieces themselves.

    The constructor raises `ValueError`, naming the field, if the layouts are incompatible.
    """

    def __init__(self, sender: ParallelLayout, receiver: ParallelLayout) -> None:
        self.warnings = check_compatible(sender, receiver)
        self.sender, self.receiver = sender, receiver
        self._has_state = sender.shape.rnn is not None and receiver.shape.rnn is not None
        compile_copy()

    def outgoing_bytes(self, rank: int, num_blocks: int) -> dict[int, int]:
        """The size of the piece from a sender's rank to each receiver's, for a request of `num_blocks`."""
        check_count(num_blocks, "num_blocks", minimum=0)
        return {peer: piece.num_bytes for peer, piece in self._outgoing(rank, num_blocks).items()}

    def incoming_bytes(self, rank: int, num_blocks: int) -> dict[int, int]:
        """The size of the piece to a receiver's rank from each sender's, for a request of `num_blocks`."""
        check_count(num_blocks, "num_blocks", minimum=0)
        pieces = self._incoming(rank, self.receiver.shard(rank).num_blocks(num_blocks))
        return {peer: piece.num_bytes for peer, piece in pieces.items()}

    def format(self, rank: int, view: ShardView, out: Any = None) -> dict[int, Bytes]:
        """A sender's pieces, by receiving rank. Ranks that need the same bytes share one array.

        The pieces lie in `out` if that is given. The sum of `outgoing_bytes` is always enough.
        """
        memory = ShardMemory(view, self.sender.shard(rank), None, to_fill=False, has_state=self._has_state)
        pieces = self._outgoing(rank, view.num_blocks)
        distinct = list(dict.fromkeys(pieces.values()))
        total_bytes = sum(piece.num_bytes for piece in distinct)
        free = np.empty(total_bytes, np.uint8) if out is None else _as_bytes(out, "out", may_copy=False)
        if len(free) < total_bytes or not free.flags.writeable:
            raise ValueError(f"out must have {total_bytes} writable bytes, got {len(free) * free.flags.writeable}")
        data = {}
        for piece in distinct:
            data[piece], free = free[: piece.num_bytes], free[piece.num_bytes :]
        gather(rows for piece in distinct for rows in piece.pair(memory, data[piece]))
        return {peer: data[piece] for peer, piece in pieces.items()}

    def unformat(self, rank: int, pieces: Mapping[int, Any], view: ShardView) -> None:
        """Fill a receiver's view from its pieces, by sending rank. If one is missing or wrong, nothing is written."""
        memory = ShardMemory(view, self.receiver.shard(rank), None, to_fill=True, has_state=self._has_state)
        expected = self._incoming(rank, view.num_blocks)
        if not isinstance(pieces, Mapping):
            raise TypeError(f"pieces must map the sender's ranks to bytes, got {type(pieces).__name__}")
        if pieces.keys() != expected.keys():
            raise ValueError(f"rank {rank} needs pieces from the ranks {list(expected)}, got them from {list(pieces)}")
        data = {peer: _as_bytes(pieces[peer], f"the piece from rank {peer}", may_copy=True) for peer in expected}
        for peer, piece in expected.items():
            if len(data[peer]) != piece.num_bytes:
                raise ValueError(
                    f"the piece from rank {peer} has {len(data[peer])} bytes, "
                    f"but a view of {view.num_blocks} blocks needs {piece.num_bytes}"
                )
        scatter(rows for peer, piece in expected.items() for rows in piece.pair(memory, data[peer]))

    def _outgoing(self, rank: int, num_blocks: int) -> dict[int, _Piece]:
        own, (kv, rnn) = _holder(self.sender, rank), self.sender.counterparts(rank, self.receiver)
        pieces = {}
        for peer in dict.fromkeys(kv.send_to + rnn.send_to):
            other = self.receiver.shard(peer)
            blocks = range(other.cp_rank, num_blocks, other.cp)
            pieces[peer] = _shared(own, other, blocks, peer in kv.send_to, peer in rnn.send_to)
        return pieces

    def _incoming(self, rank: int, num_own_blocks: int) -> dict[int, _Piece]:
        own, (kv, rnn) = _holder(self.receiver, rank), self.receiver.counterparts(rank, self.sender)
        blocks = range(num_own_blocks)
        return {
            peer: _shared(own, self.sender.shard(peer), blocks, peer in kv.recv_from, peer in rnn.recv_from)
            for peer in dict.fromkeys(kv.recv_from + rnn.recv_from)
        }


def _holder(layout: ParallelLayout, rank: int) -> Shard:
    shard = layout.shard(rank)
    if rank not in layout.ranks:
        raise ValueError(f"rank {rank} is not in the DP group dp_rank={layout.dp_rank}, which holds the request")
    return shard


def _shared(own: Shard, other: Shard, blocks: range, has_kv: bool, has_state: bool) -> _Piece:
    kv = (overlap(own.layers, other.layers), overlap(own.heads, other.heads)) if has_kv else (_NOTHING, _NOTHING)
    if not has_state:
        return _Piece(own.shape, blocks, *kv, _NOTHING, _NOTHING)
    state = overlap(own.rnn_layers, other.rnn_layers), overlap(own.rnn_slices, other.rnn_slices)
    return _Piece(own.shape, blocks, *kv, *state)


def _as_bytes(buffer: Any, name: str, may_copy: bool) -> Bytes:
    if is_tensor(buffer):
        array = as_numpy(buffer.cpu() if may_copy else buffer, name)
    else:
        try:
            array = buffer if isinstance(buffer, np.ndarray) else np.asarray(memoryview(buffer))
        except TypeError:
            raise TypeError(f"{name} must be an array, a tensor or bytes-like, got {type(buffer).__name__}") from None
    if not (may_copy or array.flags.c_contiguous):
        raise ValueError(f"{name} must be contiguous")
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
