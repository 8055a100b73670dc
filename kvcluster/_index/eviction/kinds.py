"""What is known of a block when it is used, as a small number: its kind.

A block seen for the first time is told apart by the size of its request's new part. One that has come back is told
apart by how often it has, by the usual gap between its uses, and more roughly by that size. What a conversation has
just added has that gap too, but is a class of its own, since the next turn often rewrites it. All scales are
logarithmic and wide, so that they fit any block size and request rate.
"""

import math

import numpy as np

from kvcluster._core.kernels import subroutine

# In place of a size: no write has followed the look-up.
LOOKED_UP = -1
MAX_USES = 255

_NUM_FIRST_KINDS = 32
_NUM_USE_STEPS = 4
_NUM_SIZE_STEPS = 8
_NUM_GAP_STEPS = 16
_BINS_PER_GAP_STEP = 4
NUM_KINDS = _NUM_FIRST_KINDS + _NUM_USE_STEPS * _NUM_SIZE_STEPS * _NUM_GAP_STEPS


@subroutine
def size_step(num_new_blocks: int) -> int:
    """0 for LOOKED_UP, 1 for none, and from 2 two steps for each doubling."""
    if num_new_blocks <= 0:
        return num_new_blocks + 1
    return min(_NUM_FIRST_KINDS - 1, 2 + int(2 * math.log2(num_new_blocks + 0.01)))


# The rough step of each fine one: 1 block, 2-3, 4-15, 16-63, 64-255 and more.
_ROUGH_SIZE = np.searchsorted([1, 2, 4, 6, 10, 14, 18], np.arange(_NUM_FIRST_KINDS), side="right")
_USE_STEP = np.searchsorted([3, 6], np.arange(MAX_USES + 1), side="right")
_JUST_ADDED_STEP = _NUM_USE_STEPS - 1


@subroutine
def kind_of(num_uses: int, gap_bin: int, size: int, is_fresh: bool) -> int:
    if num_uses <= 1:
        return size
    gap = min(_NUM_GAP_STEPS - 1, gap_bin // _BINS_PER_GAP_STEP)
    use_step = _JUST_ADDED_STEP if is_fresh else _USE_STEP[num_uses]
    kind: int = _NUM_FIRST_KINDS + (use_step * _NUM_SIZE_STEPS + _ROUGH_SIZE[size]) * _NUM_GAP_STEPS + gap
    return kind


def _traits() -> list[np.ndarray]:
    """By kind: uses, rough size, fine size and gap. A trait that a kind lacks is negative."""
    uses, size, gap = np.indices((_NUM_USE_STEPS, _NUM_SIZE_STEPS, _NUM_GAP_STEPS)).reshape(3, -1)
    lacking = np.full(_NUM_FIRST_KINDS, -1)
    return [
        np.concatenate(parts)
        for parts in ((lacking, uses), (_ROUGH_SIZE, size), (np.arange(_NUM_FIRST_KINDS), -1 - size), (lacking, gap))
    ]


USES, ROUGH_SIZE, FINE_SIZE, GAP = _traits()
