"""Block masks: an offset or a vector of bools, either of which selects block positions."""

import numpy as np

from kvcluster._core.limits import MAX_KEYS_PER_CALL
from kvcluster._core.types import BlockMask, BoolArray

# An offset, or one byte per position.
PackedMask = int | bytes
_HUGE_OFFSET = 1 << 62


def pack_mask(mask: BlockMask) -> PackedMask:
    if mask is None:
        return b""
    if isinstance(mask, int | np.integer) and not isinstance(mask, bool):
        # tair-kvcache reads a negative offset as unsigned.
        return int(mask) if 0 <= mask < _HUGE_OFFSET else _HUGE_OFFSET
    vector = np.asarray(mask)
    if vector.size > MAX_KEYS_PER_CALL:
        raise ValueError(f"a block mask is limited to {MAX_KEYS_PER_CALL} entries, got {vector.size}")
    if vector.ndim != 1 or vector.dtype.kind not in "biuf" or not ((vector == 0) | (vector == 1)).all():
        raise ValueError(f"a block mask is an int offset or a sequence of bools, got {mask!r:.80}")
    return vector.astype(np.bool_).tobytes()


def selected(mask: PackedMask, num_blocks: int) -> BoolArray:
    """Which of `num_blocks` positions the mask selects. A vector selects nothing past its end."""
    result = np.zeros(num_blocks, np.bool_)
    if isinstance(mask, int):
        result[: mask if mask >= 0 else num_blocks] = True
    else:
        result[: len(mask)] = np.frombuffer(mask, np.uint8)[:num_blocks]
    return result


def simplest_mask(vector: BoolArray) -> int | list[bool]:
    """An offset if the selected positions are a prefix, and otherwise the vector."""
    num_selected = int(np.count_nonzero(vector))
    return num_selected if vector[:num_selected].all() else [bool(entry) for entry in vector]
