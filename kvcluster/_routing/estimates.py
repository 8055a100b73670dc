"""Where a replica would get a prompt's tokens, and when it would give the first token."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


@dataclasses.dataclass(frozen=True)
class Rates:
    """One replica's speeds. The defaults are for an 8B model at 400 TFLOP/s, with loads at 16 and 2.4 GB/s."""

    prefill_tokens_per_s: float = 25_000.0
    local_tokens_per_s: float = 120_000.0
    remote_tokens_per_s: float = 18_000.0

    def __post_init__(self) -> None:
        for name, rate in vars(self).items():
            if not 0 < rate < math.inf:
                raise ValueError(f"{name} must be a finite number above 0, got {rate}")


class Estimate(NamedTuple):
    own_tokens: int
    local_tokens: int
    remote_tokens: int
    computed_tokens: int
    queue_s: float
    first_token_s: float


class Hit(NamedTuple):
    """The prefix that the cluster has, and by node the ranges of its tokens that lie there."""

    num_tokens: int
    ranges: Mapping[Hashable, list[tuple[int, int]]]


MISS = Hit(0, {})


def hit_of(pools: NDArray[np.integer[Any]], block_size: int, nodes: Mapping[int, Hashable]) -> Hit:
    """`pools` has the pool of each block that hits, and `nodes` the node of each pool."""
    if not len(pools):
        return MISS
    ranges: dict[Hashable, list[tuple[int, int]]] = {}
    for start, stop in itertools.pairwise([0, *(np.flatnonzero(pools[1:] != pools[:-1]) + 1).tolist(), len(pools)]):
        ranges.setdefault(nodes[int(pools[start])], []).append((start * block_size, stop * block_size))
    return Hit(len(pools) * block_size, ranges)


def estimate(rates: Rates, num_tokens: int, hit: Hit, node: Hashable, own_tokens: int, queue_s: float) -> Estimate:
    local = sum(max(0, stop - max(own_tokens, start)) for start, stop in hit.ranges.get(node, ()))
    remote = max(0, hit.num_tokens - own_tokens) - local
    computed = max(0, num_tokens - max(own_tokens, hit.num_tokens))
    load_s = local / rates.local_tokens_per_s + remote / rates.remote_tokens_per_s
    first_token_s = queue_s + load_s + computed / rates.prefill_tokens_per_s
    return Estimate(own_tokens, local, remote, computed, queue_s, first_token_s)
