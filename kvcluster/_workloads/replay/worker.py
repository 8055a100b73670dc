"""What an inference engine would do with each request, with every byte checked."""

import dataclasses
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kvcluster import Stub
from kvcluster._core import limits
from kvcluster._core.types import Int64Array
from kvcluster._optimizer.traces import Request
from kvcluster._workloads.content import Content
from kvcluster._workloads.replay.tally import Tally, Timings
from kvcluster._workloads.testbed import open_cache

_MAX_BUFFER_BYTES = 64 << 20


class Worker:
    """Runs as a Ray actor, and takes requests in batches because an actor call costs more than a request."""

    def __init__(
        self, stub: Stub, instance_id: str, block_bytes: int, node_id: str | None, block_size: int = 16
    ) -> None:
        self._cache = open_cache(stub, instance_id, block_bytes, block_size, node_id=node_id)
        self._content = Content(block_bytes)
        self._blocks_per_call = min(max(1, _MAX_BUFFER_BYTES // block_bytes), limits.MAX_KEYS_PER_CALL)
        self._tally = Tally()

    def serve(self, requests: Sequence[Request]) -> Tally:
        self._tally = Tally()
        before = dataclasses.asdict(self._cache.counters)
        for request in requests:
            # Some traces record a request's look-up and its write as two steps.
            num_hits = self._query(request) if request.is_query else 0
            self._store(request.keys[: request.num_written], num_hits)
        self._tally.counts["steps"] = len(requests)
        for name, value in dataclasses.asdict(self._cache.counters).items():
            self._tally.counts[name] = value - before[name]
        return self._tally

    def close(self) -> None:
        self._cache.close()

    def _query(self, request: Request) -> int:
        num_hits = self._load(request.keys, request.num_tokens)
        self._tally.counts.update(
            requests=1, input_tokens=request.num_tokens, hit_tokens=num_hits * request.block_size, read_blocks=num_hits
        )
        return num_hits

    def _load(self, keys: Int64Array, num_tokens: int) -> int:
        """Return how many leading blocks could really be read."""
        with _timed(self._tally.timings["match"]):
            num_matched = self._cache.match(keys, num_tokens=num_tokens)
        for start in range(0, num_matched, self._blocks_per_call):
            end = min(start + self._blocks_per_call, num_matched)
            out = self._content.blank(end - start)
            with _timed(self._tally.timings["get"]):
                num_read = self._cache.get(keys[:end], out, offset=start)
            self._tally.counts["wrong_blocks"] += self._content.count_wrong(keys[start:end][:num_read], out[:num_read])
            if num_read < len(out):
                return start + num_read
        return num_matched

    def _store(self, keys: Int64Array, offset: int) -> None:
        for start in range(offset, len(keys), self._blocks_per_call):
            end = start + self._blocks_per_call
            blocks = self._content.of(keys[start:end])
            with _timed(self._tally.timings["put"]):
                result = self._cache.put(keys[:end], blocks, offset=start)
            self._tally.counts.update(stored_blocks=result.num_stored, unstored_blocks=result.num_failed)


@contextmanager
def _timed(timings: Timings) -> Iterator[None]:
    start_s = time.perf_counter()
    yield
    timings.record(time.perf_counter() - start_s)
