"""What an inference engine with several ranks would do with each request, with every byte checked."""

import dataclasses
import itertools
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from kvcluster import Cache, Stub
from kvcluster._core import limits
from kvcluster._core.types import Int64Array
from kvcluster._optimizer.traces import Request
from kvcluster._workloads.content import Blocks, Content
from kvcluster._workloads.fleet.tally import Tally, Timings
from kvcluster._workloads.testbed import MODEL

_MAX_BUFFER_BYTES = 64 << 20


@dataclasses.dataclass(frozen=True)
class Shape:
    """The instance that a fleet's engines share. Each rank holds one part of every block."""

    instance_id: str
    block_size: int
    num_ranks: int
    part_bytes: int

    @property
    def specs(self) -> dict[str, int]:
        return {f"tp{rank}": self.part_bytes for rank in range(self.num_ranks)}

    @property
    def block_bytes(self) -> int:
        return self.num_ranks * self.part_bytes


class Engine:
    """A scheduler that calls the leader, and ranks that move their own parts. It makes the vLLM connector's calls.

    Only its own node's pool is mapped, so the bytes that it reads through a mapping are its local reads.
    """

    def __init__(self, stub: Stub, shape: Shape, node_id: str | None) -> None:
        def open_cache() -> Cache:
            return Cache(stub, shape.instance_id, shape.block_size, shape.specs, MODEL, node_id=node_id)

        self._scheduler = open_cache()
        self._ranks = {spec: open_cache() for spec in shape.specs}
        self._part_bytes = shape.part_bytes
        self._content = Content(shape.block_bytes)
        self._blocks_per_call = max(
            1, min(_MAX_BUFFER_BYTES // shape.block_bytes, limits.MAX_PARTS_PER_CALL // shape.num_ranks)
        )
        self._counted: Counter[str] = Counter()

    def close(self) -> None:
        for cache in (self._scheduler, *self._ranks.values()):
            cache.close()

    def serve(self, request: Request, tally: Tally, output_keys: Int64Array | None = None) -> None:
        """Load the prompt's hits and save its other blocks. The blocks of the output are a save of their own."""
        # Some traces record a request's look-up and its write as two steps.
        num_hits = self._query(request, tally) if request.is_query else 0
        self._save(request.keys[: request.num_written], num_hits, tally)
        if output_keys is not None:
            self._save(output_keys, len(request.keys), tally)

    def match(self, keys: Int64Array) -> int:
        return self._scheduler.match(keys, is_repeat=True)

    def take_counters(self) -> Counter[str]:
        """What its caches have counted since the last time."""
        totals: Counter[str] = Counter()
        for cache in (self._scheduler, *self._ranks.values()):
            totals.update(dataclasses.asdict(cache.counters))
        self._counted, changes = totals, totals - self._counted
        return changes

    def _query(self, request: Request, tally: Tally) -> int:
        mapped_before, streamed_before = self._moved_bytes()
        num_hits = self._load(request.keys, request.num_tokens, tally)
        mapped_bytes, streamed_bytes = self._moved_bytes()
        tally.counts.update(
            requests=1,
            input_tokens=request.num_tokens,
            hit_tokens=num_hits * request.block_size,
            read_blocks=num_hits,
            local_read_bytes=mapped_bytes - mapped_before,
            remote_read_bytes=streamed_bytes - streamed_before,
        )
        return num_hits

    def _load(self, keys: Int64Array, num_tokens: int, tally: Tally) -> int:
        """Return how many leading blocks every rank could really read."""
        with _timed(tally.timings["match"]):
            num_matched = self._scheduler.match(keys, num_tokens=num_tokens)
        for start, end in self._pieces(0, num_matched):
            out = self._content.blank(end - start)
            with _timed(tally.timings["get"]):
                found = self._scheduler.find(keys[:end], start, is_repeat=True)
                num_read = min(cache.read(found, parts) for cache, parts in self._by_rank(out))
            tally.counts["wrong_blocks"] += self._content.count_wrong(keys[start:end][:num_read], out[:num_read])
            if num_read < len(out):
                return start + num_read
        return num_matched

    def _save(self, keys: Int64Array, offset: int, tally: Tally) -> None:
        for start, end in self._pieces(offset, len(keys)):
            blocks = self._content.of(keys[start:end])
            with _timed(tally.timings["put"]):
                plan = self._scheduler.begin_put(keys[:end], start, may_decline=True)
                receipts = [cache.write(plan, parts) for cache, parts in self._by_rank(blocks) if plan.num_wanted]
                result = self._scheduler.finish_put(plan, receipts)
            tally.counts.update(
                stored_blocks=result.num_stored, declined_blocks=result.num_declined, unstored_blocks=result.num_failed
            )

    def _pieces(self, start: int, end: int) -> Iterator[tuple[int, int]]:
        return itertools.pairwise([*range(start, end, self._blocks_per_call), end])

    def _by_rank(self, blocks: Blocks) -> Iterator[tuple[Cache, dict[str, Blocks]]]:
        for rank, (spec, cache) in enumerate(self._ranks.items()):
            yield cache, {spec: blocks[:, rank * self._part_bytes : (rank + 1) * self._part_bytes]}

    def _moved_bytes(self) -> tuple[int, int]:
        counters = [cache.counters for cache in self._ranks.values()]
        return sum(each.mapped_bytes for each in counters), sum(each.streamed_bytes for each in counters)


@contextmanager
def _timed(timings: Timings) -> Iterator[None]:
    start_s = time.perf_counter()
    yield
    timings.record(time.perf_counter() - start_s)
