"""Which replica gets a request."""

import dataclasses
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from kvcluster._routing.estimates import Estimate, Hit, Rates, estimate
from kvcluster._routing.replica import OwnCache, Queue

Name = TypeVar("Name", bound=Hashable)
MAX_REPLICAS = 4096
# A wait delays one request, but a prefill also delays all that queue behind it. So its time counts this many times.
_PREFILL_WEIGHT = 8.0
# Queues show no decoding, so each replica's recent work counts too. It fades in about this many requests for each.
_LOAD_MEMORY = 64
_LOAD_WEIGHT = 0.02
# No prefix is worth more than this share of work above the mean, or a shared prompt would draw every request.
_MAX_EXCESS = 0.2
_MEAN_OF_REQUESTS = 256


class Prompt(NamedTuple):
    num_tokens: int
    # A key for each full chunk, which stands for all before it too.
    chunks: Sequence[int]
    hit: Hit


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Route(Generic[Name]):
    """A request that is on its way to `replica`."""

    replica: Name
    estimate: Estimate


@dataclasses.dataclass(slots=True)
class _Replica:
    own_cache: OwnCache
    queue: Queue
    # Its recent work, less its share of the fleet's. So a replica that joins starts even, and is not flooded.
    excess_s: float = 0.0


class Scorer(Generic[Name]):
    """Its calls take `replicas`, which maps the candidates to their nodes."""

    def __init__(self, rates: Rates, own_cache_tokens: int, chunk_tokens: int) -> None:
        self._rates, self._chunk_tokens, self._own_chunks = rates, chunk_tokens, own_cache_tokens // chunk_tokens
        self._replicas: OrderedDict[Name, _Replica] = OrderedDict()
        self._num_routed, self._mean_prefill_s = 0, 0.0

    def score(self, prompt: Prompt, replicas: Mapping[Name, Hashable], now_s: float) -> dict[Name, Estimate]:
        estimates = {}
        for name, node in replicas.items():
            if name not in self._replicas:
                self._replicas[name] = _Replica(OwnCache(self._own_chunks), Queue())
            self._replicas.move_to_end(name)
            replica = self._replicas[name]
            own_tokens = replica.own_cache.match(prompt.chunks) * self._chunk_tokens
            queue_s = replica.queue.left_s(now_s)
            estimates[name] = estimate(self._rates, prompt.num_tokens, prompt.hit, node, own_tokens, queue_s)
        while len(self._replicas) > MAX_REPLICAS:
            self._replicas.popitem(last=False)
        return estimates

    def route(self, prompt: Prompt, replicas: Mapping[Name, Hashable], now_s: float) -> Route[Name]:
        estimates = self.score(prompt, replicas, now_s)
        name = min(estimates, key=lambda name: self._rank(self._replicas[name], estimates[name]))
        route, chosen, prefill_s = Route(name, estimates[name]), self._replicas[name], self._prefill_s(estimates[name])
        chosen.own_cache.use(prompt.chunks)
        chosen.queue.add(route, prefill_s, now_s)
        self._add_work(chosen, [self._replicas[each] for each in replicas], prefill_s)
        return route

    def finish(self, route: Route[Name], now_s: float) -> None:
        if replica := self._replicas.get(route.replica):
            replica.queue.remove(route, now_s)

    def forget(self, name: Name) -> None:
        self._replicas.pop(name, None)

    def _rank(self, replica: _Replica, estimate: Estimate) -> tuple[bool, float]:
        is_overloaded = replica.excess_s > _MAX_EXCESS * _LOAD_MEMORY * 2 * self._mean_prefill_s
        cost_s = estimate.first_token_s + (_PREFILL_WEIGHT - 1) * self._prefill_s(estimate)
        return is_overloaded, cost_s + _LOAD_WEIGHT * replica.excess_s

    def _add_work(self, chosen: _Replica, candidates: list[_Replica], prefill_s: float) -> None:
        self._num_routed += 1
        self._mean_prefill_s += (prefill_s - self._mean_prefill_s) / min(self._num_routed, _MEAN_OF_REQUESTS)
        # The answer's length is not known yet, so its decoding counts as a typical prefill.
        work_s = prefill_s + self._mean_prefill_s
        for replica in candidates:
            replica.excess_s -= (work_s + replica.excess_s / _LOAD_MEMORY) / len(candidates)
        chosen.excess_s += work_s

    def _prefill_s(self, estimate: Estimate) -> float:
        return estimate.computed_tokens / self._rates.prefill_tokens_per_s
