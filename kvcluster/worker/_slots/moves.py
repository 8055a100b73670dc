"""What a shift is asked to do, and what that means for each sequence."""

from collections.abc import Hashable, Iterable, Mapping
from enum import IntEnum
from itertools import islice
from typing import Any, NamedTuple

from kvcluster.worker._checks import check_count

_AUTO_MIN_MOVES = 5


class ShiftMode(IntEnum):
    """Which slots a shift reaches. `AUTO` picks `ALL` only where that gives the same result as `ONLY_VALID`."""

    ONLY_VALID = 0
    ALL = 1
    AUTO = 2


class Move(NamedTuple):
    """Takes `len` tokens from `src_pos` down to `dst_pos`. The sequence then ends with them."""

    seq_id: Hashable
    dst_pos: int
    src_pos: int
    len: int


def plan_moves(mode: ShiftMode, requested: Iterable[Any], lengths: Mapping[Hashable, int]) -> tuple[list[Move], bool]:
    """A checked move for each sequence that changes, and whether one move covers all slots."""
    moves = [_parse(each) for each in islice(requested, 1 if mode == ShiftMode.ALL else None)]
    seen = set()
    for move in moves:
        if move.seq_id not in lengths:
            raise unknown_sequence(move.seq_id)
        if move.seq_id in seen:
            raise ValueError(f"sequence {move.seq_id!r:.80} has more than one move")
        seen.add(move.seq_id)
    if mode == ShiftMode.ALL:
        moves = [move._replace(seq_id=seq_id) for move in moves for seq_id in lengths]
    for seq_id, _, src_pos, num_tokens in moves:
        if src_pos + num_tokens > lengths[seq_id]:
            raise ValueError(
                f"sequence {seq_id!r:.80} has {lengths[seq_id]} tokens, but the move reads up to {src_pos + num_tokens}"
            )
    are_alike = len(moves) == len(lengths) and len({move[1:] for move in moves}) == 1
    return moves, are_alike and (mode == ShiftMode.ALL or (mode == ShiftMode.AUTO and len(moves) >= _AUTO_MIN_MOVES))


def discarding_move(seq_id: Hashable, length: int, num_keep: int, num_discard: int | None) -> Move:
    """The move that keeps the first tokens and drops the next ones: by default, half of the rest."""
    check_count(num_keep, "num_keep", 0)
    if num_discard is None:
        num_discard = max(1, (length - num_keep) // 2)
    check_count(num_discard, "num_discard", 0)
    if num_keep + num_discard > length:
        raise ValueError(f"sequence {seq_id!r:.80} has {length} tokens: cannot keep {num_keep} and drop {num_discard}")
    return Move(seq_id, num_keep, num_keep + num_discard, length - num_keep - num_discard)


def unknown_sequence(seq_id: Hashable) -> KeyError:
    return KeyError(f"sequence {seq_id!r:.80} has no slot")


def _parse(move: Any) -> Move:
    try:
        seq_id, dst_pos, src_pos, num_tokens = move
    except (TypeError, ValueError):
        raise TypeError(f"a move must be (seq_id, dst_pos, src_pos, len), got {move!r:.80}") from None
    for value, name in ((dst_pos, "dst_pos"), (src_pos, "src_pos"), (num_tokens, "len")):
        check_count(value, name, 0)
    if dst_pos > src_pos:
        raise ValueError(f"tokens only move towards the start, but dst_pos {dst_pos} is after src_pos {src_pos}")
    return Move(seq_id, int(dst_pos), int(src_pos), int(num_tokens))
