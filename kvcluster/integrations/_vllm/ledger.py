"""The scheduler's record of the jobs that are with the workers, and its counters."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from kvcluster._core.types import Int64Array
from kvcluster.integrations._vllm.content.adapters import Claim
from kvcluster.integrations._vllm.geometry import Geometry
from kvcluster.integrations._vllm.jobs import Job, Outcome, Verdict

COUNTERS = {
    "lookups": "Requests that were looked up in kvcluster.",
    "unanswered_lookups": "Look-ups that missed because kvcluster was down or late, or the weights still unread.",
    "uncacheable_requests": "Requests that kvcluster has no keys for.",
    "loaded_tokens": "Tokens whose KV was loaded from kvcluster.",
    "failed_load_tokens": "Tokens that were found in kvcluster, but could not be loaded.",
    "saved_tokens": "Tokens whose KV was stored in kvcluster.",
    "unsaved_tokens": "Tokens whose KV could not be stored in kvcluster.",
}
# Saves may hold this share of vLLM's cache. Further blocks wait, for as long as their request runs.
MAX_HELD_SHARE = 0.5


@dataclass(slots=True)
class _Open:
    num_blocks: int
    # None for a load, whose pages vLLM holds.
    held: list[Any] | None
    outcomes: list[Outcome] = field(default_factory=list)


class Ledger:
    def __init__(self, geometry: Geometry, num_ranks: int) -> None:
        self._geometry, self._num_ranks = geometry, num_ranks
        self._numbers = itertools.count()
        self._open: dict[int, _Open] = {}
        self._loads: list[Job] = []
        self._saves: list[Job] = []
        # Saves with an adapter, each with the last pass that may have written its pages. One rank with other weights
        # spoils the KV of all, so these wait for every rank's verdict.
        self._unconfirmed: list[tuple[Job, int]] = []
        self._num_checked_passes: dict[str, int] = {}
        self._num_held = 0
        self.counts: Counter[str] = Counter()

    @property
    def is_saving(self) -> bool:
        return self._num_held > 0

    @property
    def will_free_pages(self) -> bool:
        return any(self._geometry.frees_any(job.held or []) for job in self._open.values())

    @property
    def num_savable_blocks(self) -> int:
        geometry = self._geometry
        return max(0, int(MAX_HELD_SHARE * geometry.num_pages) - self._num_held) // sum(geometry.pages_per_block)

    def add_load(
        self, request_id: str, keys: Int64Array, start: int, pages: list[Int64Array], claim: Claim | None = None
    ) -> None:
        follows_gap = start > 0 and self._geometry.has_gap(request_id)
        self._loads.append(job := Job(next(self._numbers), request_id, keys, start, pages, follows_gap, claim))
        self._open[job.number] = _Open(job.num_blocks, None)

    def add_save(
        self, request_id: str, keys: Int64Array, start: int, pages: list[Int64Array], claim: Claim | None
    ) -> None:
        self._saves.append(job := Job(next(self._numbers), request_id, keys, start, pages, claim=claim))
        held = self._geometry.hold(pages)
        self._open[job.number] = _Open(job.num_blocks, held)
        self._num_held += len(held)

    def take_jobs(self, last_claiming_pass: int, stands: Callable[[Claim], bool]) -> tuple[list[Job], list[Job]]:
        """The loads and the saves that can go to the workers now."""
        loads, saves = self._loads, [job for job in self._saves if job.claim is None]
        waiting = self._unconfirmed + [(job, last_claiming_pass) for job in self._saves if job.claim is not None]
        self._loads, self._saves, self._unconfirmed = [], [], []
        checked = self._num_checked_passes.values()
        num_checked = min(checked) if len(checked) == self._num_ranks else 0
        for job, last_pass in waiting:
            if last_pass > num_checked:
                self._unconfirmed.append((job, last_pass))
            elif job.claim is not None and stands(job.claim):
                saves.append(job)
            else:
                self.record([Outcome(job.number, 0, job.num_blocks)] * self._num_ranks)
        return loads, saves

    def record_verdict(self, verdict: Verdict) -> None:
        self._num_checked_passes[verdict.rank_token] = verdict.num_passes

    def record(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            job = self._open[outcome.job_number]
            job.outcomes.append(outcome)
            if len(job.outcomes) == self._num_ranks:
                self._close(self._open.pop(outcome.job_number))

    def _close(self, job: _Open) -> None:
        # A block is of use only with every rank's part.
        num_failed = max(outcome.num_failed for outcome in job.outcomes)
        num_moved = min(max(outcome.num_moved for outcome in job.outcomes), job.num_blocks - num_failed)
        moved, failed = ("loaded", "failed_load") if job.held is None else ("saved", "unsaved")
        self.counts[f"{moved}_tokens"] += num_moved * self._geometry.block_size
        self.counts[f"{failed}_tokens"] += num_failed * self._geometry.block_size
        if job.held is not None:
            self._geometry.release(job.held)
            self._num_held -= len(job.held)
