"""How the scheduler learns of the ranks. They may know their weights only long after the engine has started."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from kvcluster.integrations._vllm.identity import Rank

# A pipeline rank and a tensor rank.
Place = tuple[int, int]


class Greeting(NamedTuple):
    rank: Rank
    knows_weights: bool
    # Only from a worker that has no part in vLLM's handshake, which says where each one is.
    place: Place | None = None


class Roster:
    def __init__(self, num_ranks: int) -> None:
        self._num_ranks = num_ranks
        self._places: dict[str, Place] = {}
        self._ranks: dict[Place, Rank] = {}
        self._node_ids: dict[str, str] = {}

    def add(self, greetings: Iterable[Greeting]) -> dict[Place, Rank] | None:
        """All ranks, once each of them knows its weights."""
        for rank, knows_weights, place in greetings:
            if place is not None:
                self._places[rank.token] = place
            if knows_weights:
                self._ranks[self._places[rank.token]] = rank
        return self._ranks if len(self._ranks) == self._num_ranks else None

    def main_node(self, node_ids: Mapping[str, str]) -> str:
        """Note the nodes of some ranks, by token. Returns the one that has most ranks, of those that have a pool."""
        self._node_ids |= node_ids
        counts = Counter(filter(None, self._node_ids.values()))
        return max(sorted(counts), key=counts.__getitem__, default="")
