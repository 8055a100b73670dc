"""`Router`: sends each request to the replica that has its prefix, unless waiting there would take longer."""

import threading
from collections.abc import Hashable, Mapping
from typing import Any

from xxhash import xxh3_64_intdigest

from kvcluster._client.instances import check_integer, check_text
from kvcluster._client.routing.hits import HitFinder
from kvcluster._client.stub.stub import Stub
from kvcluster._core.keys import as_int64, chain_root
from kvcluster._core.types import Int64Array, Integers
from kvcluster._routing.estimates import MISS, Estimate, Hit, Rates
from kvcluster._routing.scoring import MAX_REPLICAS, Prompt, Route, Scorer

# Replicas' own caches are followed in chunks of this size, whatever their blocks. It is 10 ms of a typical prefill.
_CHUNK_TOKENS = 256
_MAX_OWN_CACHE_TOKENS = 1 << 28
_MAX_TIMEOUT_S = 60.0


class Router:
    """Chooses among the replicas of one instance. docs/routing.md is the guide.

    It can be shared between threads. It raises only `ValueError` and `TypeError`, for the caller's own mistakes.
    Without the cluster it goes by the replicas' own caches and queues, and counts such calls in `num_unanswered`.
    """

    def __init__(
        self,
        stub: Stub,
        instance_id: str,
        own_cache_tokens: int,
        *,
        rates: Rates | None = None,
        timeout_s: float = 0.05,
    ) -> None:
        if not isinstance(stub, Stub):
            raise TypeError(f"a Router needs a Stub, such as kvcluster.connect() returns, got {type(stub).__name__}")
        if not isinstance(rates, Rates | None):
            raise TypeError(f"rates must be a kvcluster.Rates, got {type(rates).__name__}")
        own_cache_tokens = check_integer(own_cache_tokens, "own_cache_tokens")
        if not 0 <= own_cache_tokens <= _MAX_OWN_CACHE_TOKENS:
            raise ValueError(f"own_cache_tokens must be from 0 to {_MAX_OWN_CACHE_TOKENS}, got {own_cache_tokens}")
        if not 0 < timeout_s <= _MAX_TIMEOUT_S:
            raise ValueError(f"timeout_s must be above 0 and at most {_MAX_TIMEOUT_S:g}, got {timeout_s}")
        # The session ends with its `Stub`.
        self._stub, self._now_s = stub, stub.shared_session.now_s
        self._hits = HitFinder(stub.shared_session, check_text(instance_id, "instance_id"), timeout_s)
        self._scorer = Scorer[Any](rates or Rates(), own_cache_tokens, _CHUNK_TOKENS)
        self._lock = threading.Lock()
        self.num_unanswered = 0

    def score(
        self,
        tokens: Integers,
        replicas: Mapping[Any, str],
        *,
        salt: str | bytes | None = None,
        adapter: str | None = None,
    ) -> dict[Any, Estimate]:
        """What the request would take on each of the replicas, which are given with the ids of their Ray nodes."""
        prompt = self._prompt(tokens, replicas, salt, adapter)
        with self._lock:
            return self._scorer.score(prompt, replicas, self._now_s())

    def route(
        self,
        tokens: Integers,
        replicas: Mapping[Any, str],
        *,
        salt: str | bytes | None = None,
        adapter: str | None = None,
    ) -> Route[Any]:
        """Choose a replica. The request counts towards its queue until `finish`."""
        prompt = self._prompt(tokens, replicas, salt, adapter)
        with self._lock:
            return self._scorer.route(prompt, replicas, self._now_s())

    def finish(self, route: Route[Any]) -> None:
        """The request has given its first token, or has failed."""
        if not isinstance(route, Route):
            raise TypeError(f"finish takes what `route` returns, got {type(route).__name__}")
        with self._lock:
            self._scorer.finish(route, self._now_s())

    def forget(self, replica: Hashable) -> None:
        """The replica has ended or restarted, so its cache and its queue are empty."""
        with self._lock:
            self._scorer.forget(replica)

    def _prompt(
        self, tokens: Integers, replicas: Mapping[Any, str], salt: str | bytes | None, adapter: str | None
    ) -> Prompt:
        if not isinstance(replicas, Mapping):
            raise TypeError(f"replicas maps names to the ids of their nodes, got {type(replicas).__name__}")
        if not 0 < len(replicas) <= MAX_REPLICAS:
            raise ValueError(f"there must be from 1 to {MAX_REPLICAS} replicas, got {len(replicas)}")
        all_tokens, root = as_int64(tokens, "tokens"), chain_root(_CHUNK_TOKENS, salt)
        hit: Hit | None = MISS
        if adapter is not None:
            # The cluster's keys cover the content of the adapter's files, which only the engines can read.
            root += b"+" + check_text(adapter, "adapter").encode()
        elif (hit := self._hits.find(all_tokens, salt)) is None:
            with self._lock:
                self.num_unanswered += 1
        return Prompt(len(all_tokens), _chunks(all_tokens, root), hit or MISS)


def _chunks(tokens: Int64Array, root: bytes) -> list[int]:
    """A collision only misleads the router, so a fast hash will do."""
    data, key = tokens.data, xxh3_64_intdigest(root)
    stops = range(_CHUNK_TOKENS, len(tokens) + 1, _CHUNK_TOKENS)
    return [key := xxh3_64_intdigest(data[stop - _CHUNK_TOKENS : stop], key) for stop in stops]
