"""Blocks on their way from vLLM's pages to the cluster. A chunk holds its pages until every rank has reported it."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kvcluster.integrations._vllm.content.adapters import Claim
from kvcluster.integrations._vllm.geometry import Geometry
from kvcluster.integrations._vllm.jobs import Job, Outcome, Verdict
from kvcluster.integrations._vllm.saves.writes import Write

# Saves may keep this share of vLLM's cache from requests that need pages.
_MAX_HELD_SHARE = 0.5
# A request that ends may leave more than that behind. The surplus gets this long before it must make way.
_SURPLUS_LIFE_S = 1.0
# A long save gives its pages back in steps of this size.
_CHUNK_TOKENS = 1024
_log = logging.getLogger("kvcluster")


@dataclass(slots=True, eq=False)
class _Chunk:
    job: Job
    # None if each rank is to make its own put.
    write: Write | None
    held: list[Any]
    # When it must make way, if it is surplus.
    yields_at_s: float | None
    # If it needs the ranks' verdicts, the last pass that may have written its pages.
    last_pass: int | None = None
    outcomes: list[Outcome] = field(default_factory=list)


class Chunks:
    """A chunk waits here, where it can be given up at once, until the ranks can write it. They get half of the cache at
    most, since they cannot be stopped.
    """

    def __init__(
        self,
        geometry: Geometry,
        num_ranks: int,
        numbers: Iterator[int],
        counts: Counter[str],
        now_s: Callable[[], float],
    ) -> None:
        self._geometry, self._num_ranks, self._numbers = geometry, num_ranks, numbers
        self._counts, self._now_s = counts, now_s
        self._max_pages = max(int(_MAX_HELD_SHARE * geometry.num_pages), sum(geometry.pages_per_block))
        self._waiting: list[_Chunk] = []
        self._sent: dict[int, _Chunk] = {}
        self._num_checked_passes: dict[str, int] = {}
        self.num_held_blocks = self._num_held_pages = self._num_sent_pages = 0
        # A rank has not finished a pass, and refuses every save from then on.
        self.are_refused = False
        self._declined_ids: set[str] = set()

    @property
    def will_free_pages(self) -> bool:
        return any(self._geometry.frees_any(chunk.held) for chunk in (*self._sent.values(), *self._waiting))

    def add(self, whole: Job, write: Write | None, may_exceed_share: bool) -> int:
        """Cut a save into chunks, which get numbers of their own. Returns the position up to which it has taken it."""
        width = sum(table.shape[1] for table in whole.pages)
        # Without full attention, the blocks before a window have no pages.
        first = whole.start if width else len(whole.keys)
        while first < len(whole.keys):
            room = max(0, self._max_pages - self._num_held_pages) // width
            if not room and not may_exceed_share:
                break
            num_blocks = min(max(1, _CHUNK_TOKENS // self._geometry.block_size), room or self._max_pages // width)
            stop = min(len(whole.keys), first + num_blocks)
            tables = [table[first - whole.start : stop - whole.start] for table in whole.pages]
            job = whole._replace(number=next(self._numbers), keys=whole.keys[:stop], start=first, pages=tables)
            held = self._geometry.hold(np.hstack(tables).ravel().tolist())
            self._waiting.append(_Chunk(job, write, held, None if room else self._now_s() + _SURPLUS_LIFE_S))
            self.num_held_blocks += job.num_blocks
            self._num_held_pages += len(held)
            first = stop
            if write is not None:
                write.num_open_chunks += 1
        if write is not None:
            write.filled = first
            write.is_sealed |= write.filled == write.stop
        return first

    def take_ready(self, last_claiming_pass: int, stands: Callable[[Claim], bool]) -> list[tuple[Job, Write | None]]:
        """Those that go to the ranks now."""
        checked = self._num_checked_passes.values()
        num_checked = min(checked) if len(checked) == self._num_ranks else 0
        ready, waiting, self._waiting, has_room = [], self._waiting, [], True
        for chunk in waiting:
            job, write = chunk.job, chunk.write
            if chunk.last_pass is None:
                is_unconfirmed = job.claim is not None or (write is None and self._num_ranks > 1)
                chunk.last_pass = last_claiming_pass if is_unconfirmed else 0
            # A rank that has failed, or has another adapter, spoils the KV of all. So every verdict must be in.
            is_checked = chunk.last_pass <= num_checked
            has_failed = self.are_refused or (write is not None and write.has_failed)
            if has_failed or (is_checked and job.claim and not stands(job.claim)):
                self._give_up(chunk)
            elif _is_unwanted(chunk):
                self._release(chunk)
            elif not is_checked or (write is not None and write.wanted is None):
                self._waiting.append(chunk)
            elif has_room := has_room and self._num_sent_pages + len(chunk.held) <= self._max_pages:
                self._sent[job.number] = chunk
                self._num_sent_pages += len(chunk.held)
                ready.append((job, write))
            else:
                self._waiting.append(chunk)
        return ready

    def make_way(self) -> None:
        """A request needs pages. The last chunks go first, since a prefix is of no use beyond a gap."""
        now_s = self._now_s()
        for chunk in self._waiting[::-1]:
            if self._num_held_pages > self._max_pages and chunk.yields_at_s is not None and now_s > chunk.yields_at_s:
                self._waiting.remove(chunk)
                self._release(chunk, num_failed=chunk.job.num_blocks)

    def give_up_waiting(self) -> None:
        while self._waiting:
            self._give_up(self._waiting.pop())

    def take_declined_ids(self) -> set[str]:
        """The requests for which the cache has declined a rank's own put."""
        request_ids, self._declined_ids = self._declined_ids, set()
        return request_ids

    def record_verdict(self, verdict: Verdict) -> None:
        self._num_checked_passes[verdict.rank_token] = verdict.num_passes
        if verdict.has_failed and not self.are_refused:
            self.are_refused = True
            _log.error("a rank did not finish a forward pass: this engine saves no more blocks")

    def record(self, outcome: Outcome) -> None:
        chunk = self._sent[outcome.job_number]
        chunk.outcomes.append(outcome)
        self.are_refused |= outcome.is_refused
        if outcome.is_declined:
            self._declined_ids.add(chunk.job.request_id)
        if len(chunk.outcomes) < self._num_ranks:
            return
        del self._sent[outcome.job_number]
        self._num_sent_pages -= len(chunk.held)
        # A block is of use only with every rank's part.
        num_failed = max(outcome.num_failed for outcome in chunk.outcomes)
        if chunk.write is None:
            num_moved = min(max(outcome.num_moved for outcome in chunk.outcomes), chunk.job.num_blocks - num_failed)
            self._counts["saved_tokens"] += num_moved * self._geometry.block_size
        else:
            # One rank may write a block for all, and its KV is wrong if any other's pass has failed.
            if not any(outcome.is_refused for outcome in chunk.outcomes):
                chunk.write.receipts += [receipt for outcome in chunk.outcomes for receipt in outcome.receipts]
            if num_failed:
                chunk.write.fail()
        self._release(chunk, num_failed)

    def _give_up(self, chunk: _Chunk) -> None:
        if chunk.write is not None:
            chunk.write.fail()
        self._release(chunk, num_failed=chunk.job.num_blocks)

    def _release(self, chunk: _Chunk, num_failed: int = 0) -> None:
        self._geometry.release(chunk.held)
        self.num_held_blocks -= chunk.job.num_blocks
        self._num_held_pages -= len(chunk.held)
        if chunk.write is None:
            self._counts["unsaved_tokens"] += num_failed * self._geometry.block_size
        else:
            # A write counts its blocks when it ends.
            chunk.write.num_open_chunks -= 1


def _is_unwanted(chunk: _Chunk) -> bool:
    job, write = chunk.job, chunk.write
    if write is None or write.wanted is None:
        return False
    return not write.wanted[job.start - write.start : len(job.keys) - write.start].any()
