"""Which sequence owns which slot, how long it is, and how much of it a shift has touched."""

import importlib
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcluster._core.errors import KVClusterError
from kvcluster.worker._arrays import as_numpy, as_tensor, is_tensor
from kvcluster.worker._checks import check_count, check_type
from kvcluster.worker._shape import KVShape
from kvcluster.worker._slots.layouts import Extents
from kvcluster.worker._slots.moves import Move, ShiftMode, discarding_move, plan_moves, unknown_sequence
from kvcluster.worker._slots.rope import Rope
from kvcluster.worker._slots.rotation import KeyMover, Rounding
from kvcluster.worker._slots.storage import Storage
from kvcluster.worker._tree import TreeRequest

# Tokens pass between a slot and the tree in pieces, to bound the temporary copy.
_PIECE_TOKENS = 256


@dataclass(slots=True)
class _Sequence:
    slot: int
    length: int
    # Where a shift first dropped a token. From there on, the slot no longer holds the text that it was given.
    shifted_from: int | None = None


class SlotManager:
    """Gives each sequence one row of a fixed-size KV cache, and drops tokens from its middle without a recompute.

    `rope` is one `Rope`, or a list with a `Rope` or None per layer. Without it, nothing can be shifted.
    `value_dtype="int8"` stores V with a scale per token and head. `tile_width` selects the tiled layouts.
    `keys` and `values` are an engine's own arrays or tensors, to be used in place. With `as_torch`, or when those are
    tensors, results are tensors too.

    A call that is refused has changed no sequence. Use a manager from one thread at a time.
    """

    def __init__(
        self,
        shape: KVShape,
        *,
        num_slots: int,
        max_seq_len: int,
        rope: Rope | Sequence[Rope | None] | None = None,
        value_dtype: Any = None,
        tile_width: int | None = None,
        rounding: Rounding = "nearest",
        keys: Any = None,
        values: Any = None,
        as_torch: bool = False,
    ) -> None:
        check_type(shape, KVShape, "shape")
        check_count(num_slots, "num_slots")
        check_count(max_seq_len, "max_seq_len")
        if as_torch:
            importlib.import_module("torch")
        self.shape, self.num_slots, self.max_seq_len = shape, int(num_slots), int(max_seq_len)
        self._as_torch = as_torch or is_tensor(keys) or is_tensor(values)
        extents = Extents(shape.num_layers, self.num_slots, shape.num_kv_heads, self.max_seq_len, shape.head_dim)
        self._storage = Storage(shape, extents, value_dtype, tile_width, keys, values)
        self._key_mover = KeyMover(shape, self._storage.keys, rope, rounding)
        self._free_slots = deque(range(num_slots))
        self._sequences: dict[Hashable, _Sequence] = {}

    @property
    def keys(self) -> Any:
        """The memory of K itself. Without tiles it is `[layer, slot, head, position, head_dim]`."""
        return self._result(self._storage.keys.array)

    @property
    def values(self) -> Any:
        """The memory of V itself, or None for MLA."""
        return None if self._storage.values is None else self._result(self._storage.values.array)

    @property
    def value_scales(self) -> Any:
        """The float32 scales of int8 V, as `[layer, slot, head, position]`, or None."""
        return None if self._storage.scales is None else self._result(self._storage.scales.array[..., 0])

    def can_allocate(self, num_sequences: int = 1) -> bool:
        check_count(num_sequences, "num_sequences", 0)
        return len(self._free_slots) >= num_sequences

    def allocate(self, seq_id: Hashable, seq_len: int = 0) -> int:
        """Take the slot that has been free longest, and return its number."""
        check_count(seq_len, "seq_len", 0)
        if seq_id in self._sequences:
            raise ValueError(f"sequence {seq_id!r:.80} already has a slot")
        self._check_fits(seq_id, seq_len)
        if not self._free_slots:
            raise KVClusterError(f"all {self.num_slots} slots are taken")
        sequence = self._sequences[seq_id] = _Sequence(self._free_slots.popleft(), int(seq_len))
        return sequence.slot

    def apply(self, seq_id: Hashable, seq_len: int) -> bool:
        """Record the length after the engine wrote tokens itself. False if the id is unknown or it is too long."""
        check_count(seq_len, "seq_len", 0)
        if seq_id not in self._sequences or seq_len > self.max_seq_len:
            return False
        self._sequences[seq_id].length = int(seq_len)
        return True

    def remove_tokens_at_end(self, seq_id: Hashable, num_tokens: int) -> None:
        sequence = self._sequence(seq_id)
        check_count(num_tokens, "num_tokens", 0)
        if num_tokens > sequence.length:
            raise ValueError(f"sequence {seq_id!r:.80} has {sequence.length} tokens: cannot remove {num_tokens}")
        sequence.length -= int(num_tokens)

    def free(self, seq_id: Hashable) -> None:
        """Release a slot, and zero all of it: an engine may have written past the recorded length."""
        slot = self._sequence(seq_id).slot
        self._storage.erase(slot)
        del self._sequences[seq_id]
        self._free_slots.append(slot)

    def clear(self) -> None:
        for seq_id in list(self._sequences):
            self.free(seq_id)

    def exists(self, seq_id: Hashable) -> bool:
        return seq_id in self._sequences

    def slot_of(self, seq_id: Hashable) -> int:
        return self._sequence(seq_id).slot

    def seq_len(self, seq_id: Hashable) -> int:
        return self._sequence(seq_id).length

    def pos_min(self, seq_id: Hashable) -> int:
        return min(0, self.pos_max(seq_id))

    def pos_max(self, seq_id: Hashable) -> int:
        return self._sequences[seq_id].length - 1 if seq_id in self._sequences else -1

    def prefix_len(self, seq_id: Hashable) -> int:
        """How many leading tokens no shift has touched. Only these may be stored under a prefix key."""
        sequence = self._sequence(seq_id)
        return sequence.length if sequence.shifted_from is None else min(sequence.length, sequence.shifted_from)

    def append(self, seq_id: Hashable, keys: Any, values: Any = None) -> None:
        """Add tokens, as `[layer, head, token, head_dim]`, with keys turned for the positions that they take."""
        sequence, encoded = self._sequence(seq_id), self._storage.encode(keys, values)
        length = sequence.length + encoded[0].shape[2]
        self._check_fits(seq_id, length)
        self._storage.write(sequence.slot, sequence.length, encoded)
        sequence.length = length

    def fill(self, seq_id: Hashable, request: TreeRequest) -> int:
        """Copy a request's hits into an empty slot, and return how many tokens they are."""
        sequence = self._sequence(seq_id)
        self._check_shape(request)
        if sequence.length:
            raise ValueError(f"only an empty slot can be filled, but {seq_id!r:.80} has {sequence.length} tokens")
        self._check_fits(seq_id, request.num_hit_tokens)
        for start, stop in _pieces(0, request.num_hit_tokens):
            hits = request.read(start, stop)
            keys, *values = as_numpy(hits.cpu() if is_tensor(hits) else hits, "hits").swapaxes(0, 1)
            self._storage.write(sequence.slot, start, self._storage.encode(keys, values[0] if values else None))
        sequence.length, sequence.shifted_from = request.num_hit_tokens, None
        return sequence.length

    def publish(self, seq_id: Hashable, request: TreeRequest) -> int:
        """Commit the full blocks within `prefix_len` to a request of the same text. Returns how many tokens."""
        slot, size = self.slot_of(seq_id), self.shape.block_size
        self._check_shape(request)
        if self._storage.scales is not None:
            raise ValueError("int8 values have lost precision, so they cannot be published as the model's own")
        num_tokens = min(self.prefix_len(seq_id), len(request.tokens)) // size * size
        for start, stop in _pieces(request.num_shared_tokens, num_tokens):
            sides = [side for side in self._storage.read(slot, start, stop) if side is not None]
            request.write(np.stack(sides, axis=1), start)
        request.commit(num_tokens)
        return num_tokens

    def read(self, seq_id: Hashable, start: int = 0, stop: int | None = None) -> tuple[Any, Any]:
        """Copies of the keys and values, as `[layer, head, token, head_dim]` in the shape's dtype."""
        sequence = self._sequence(seq_id)
        stop = sequence.length if stop is None else stop
        check_count(start, "start", 0)
        check_count(stop, "stop", start)
        if stop > sequence.length:
            raise ValueError(f"sequence {seq_id!r:.80} has {sequence.length} tokens: cannot read up to {stop}")
        keys, values = self._storage.read(sequence.slot, start, stop)
        return self._result(keys), None if values is None else self._result(values)

    def can_shift(self) -> bool:
        return self.shift_refusal is None

    @property
    def shift_refusal(self) -> str | None:
        """Why `can_shift()` is false."""
        return self._key_mover.refusal

    def shift(self, mode: ShiftMode | int, moves: Iterable[tuple[Hashable, int, int, int]]) -> None:
        """Carry out moves of `(seq_id, dst_pos, src_pos, len)`. All are checked before any is made."""
        if self.shift_refusal is not None:
            raise ValueError(f"cannot shift: {self.shift_refusal}")
        lengths = {seq_id: sequence.length for seq_id, sequence in self._sequences.items()}
        planned, covers_all = plan_moves(ShiftMode(mode), moves, lengths)
        for batch in [planned] if covers_all else [[move] for move in planned]:
            _, dst, src, count = batch[0]
            sequences = [self._sequences[move.seq_id] for move in batch]
            for sequence in sequences:
                if dst != src:
                    # Until the move has ended, in case it is interrupted.
                    sequence.length = dst
                    sequence.shifted_from = dst if sequence.shifted_from is None else min(dst, sequence.shifted_from)
            if count and dst != src:
                slots = [sequence.slot for sequence in sequences]
                self._key_mover.move(slots, dst, src, count)
                for plane in self._storage.unturned:
                    (plane.move_all if covers_all else plane.move)(slots, dst, src, count)
            for sequence in sequences:
                sequence.length = dst + count

    def make_room(self, seq_id: Hashable, *, num_keep: int = 4, num_discard: int | None = None) -> Move:
        """Keep the first tokens and drop the next ones: by default, half of the rest. Returns the move."""
        move = discarding_move(seq_id, self.seq_len(seq_id), num_keep, num_discard)
        self.shift(ShiftMode.ONLY_VALID, [move])
        return move

    def _check_shape(self, request: TreeRequest) -> None:
        check_type(request, TreeRequest, "request")
        if request.shape != self.shape:
            raise ValueError(f"the tree holds {request.shape}, but the slots hold {self.shape}")

    def _check_fits(self, seq_id: Hashable, length: int) -> None:
        if length > self.max_seq_len:
            raise ValueError(f"sequence {seq_id!r:.80} would have {length} tokens, but a slot holds {self.max_seq_len}")

    def _sequence(self, seq_id: Hashable) -> _Sequence:
        if seq_id not in self._sequences:
            raise unknown_sequence(seq_id)
        return self._sequences[seq_id]

    def _result(self, array: NDArray[Any]) -> Any:
        return as_tensor(array) if self._as_torch else array


def _pieces(start: int, stop: int) -> list[tuple[int, int]]:
    return [(first, min(first + _PIECE_TOKENS, stop)) for first in range(start, stop, _PIECE_TOKENS)]
