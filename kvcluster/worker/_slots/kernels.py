"""The loops that move tokens within a flat array.

An element lies at its head's origin, plus its token's offset, plus its channel's offset, which holds for every layout.
Tokens only move towards the start, so going through them in order never overwrites one that is still to be read.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcluster._core.kernels import nogil_kernel
from kvcluster.worker._slots.vectors import move_elements, turner

Offsets = NDArray[np.int64]

_LANES = 16
_turn_many_apart = turner(_LANES, adjacent=False)
_turn_many_adjacent = turner(_LANES // 2, adjacent=True)
_turn_four_apart = turner(4, adjacent=False)
_turn_one = turner(1, adjacent=False)


@nogil_kernel
def copy_tokens(data: NDArray[np.uint8], origins: Offsets, dsts: Offsets, srcs: Offsets, spans: Offsets) -> None:
    """A row of `spans` is the offset and the length of some consecutive bytes of a token."""
    for origin in origins:
        for token in range(len(dsts)):
            for span in range(len(spans)):
                start = origin + spans[span, 0]
                move_elements(data, start + dsts[token], start + srcs[token], spans[span, 1])


@nogil_kernel
def turn_tokens(
    data: NDArray[Any],
    origins: Offsets,
    dsts: Offsets,
    srcs: Offsets,
    spans: Offsets,
    runs: Offsets,
    cosines: NDArray[np.float32],
    sines: NDArray[np.float32],
    truncate: bool,
) -> None:
    """Copy each token's `spans` and turn its `runs` of pairs.

    A run is its first channel's offset, the gap to that channel's partner, its first pair and the pair after its last.
    With a gap of 1 the pairs follow each other, and otherwise their first channels do.
    """
    for origin in origins:
        for token in range(len(dsts)):
            dst, src = origin + dsts[token], origin + srcs[token]
            for span in range(len(spans)):
                move_elements(data, dst + spans[span, 0], src + spans[span, 0], spans[span, 1])
            for run in range(len(runs)):
                at, gap, pair, end = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3]
                if gap == 1:
                    while pair + _LANES // 2 <= end:
                        _turn_many_adjacent(data, dst + at, src + at, gap, cosines, sines, pair, truncate)
                        at, pair = at + _LANES, pair + _LANES // 2
                else:
                    while pair + _LANES <= end:
                        _turn_many_apart(data, dst + at, src + at, gap, cosines, sines, pair, truncate)
                        at, pair = at + _LANES, pair + _LANES
                    while pair + 4 <= end:
                        _turn_four_apart(data, dst + at, src + at, gap, cosines, sines, pair, truncate)
                        at, pair = at + 4, pair + 4
                while pair < end:
                    _turn_one(data, dst + at, src + at, gap, cosines, sines, pair, truncate)
                    at, pair = at + (2 if gap == 1 else 1), pair + 1
