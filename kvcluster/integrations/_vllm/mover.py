"""A worker's half of the connector: it runs jobs beside the forward pass, and tells how they went."""

from __future__ import annotations

import functools
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kvcluster._core.keys import parent_keys
from kvcluster._core.types import Int64Array
from kvcluster.integrations._vllm.identity import Identity, Rank
from kvcluster.integrations._vllm.jobs import NO_PAGE, Job, Outcome, Step
from kvcluster.integrations._vllm.pages import Pages
from kvcluster.integrations._vllm.routes import InPlace, Route, Staged, make_fence
from kvcluster.integrations._vllm.settings import Settings

if TYPE_CHECKING:
    from kvcluster._client.cache.cache import Cache

# Two, so that one long load does not keep every short one waiting.
_NUM_LOADERS = 2
_BUFFERS_PER_LOADER = 2
# One thread verifies a fraction of what a GPU's link can take. The ranks of a node load at once, and share its cores.
_READ_THREADS = min(8, max(1, len(os.sched_getaffinity(0)) // 2))
# An idle engine polls without rest, and would take the GIL from the threads that it is waiting for.
_IDLE_WAIT_S = 0.002
_log = logging.getLogger("kvcluster")


class _Task(NamedTuple):
    job: Job
    fence: Any
    # A job that has not begun by then fails, so a slow cluster builds up no backlog.
    begin_by_s: float


@dataclass
class Loaded:
    """Loads that have ended. Of a failed one, vLLM keeps the good part if it is told the bad pages."""

    request_ids: set[str] = field(default_factory=set)
    failed_request_ids: set[str] = field(default_factory=set)
    failed_pages: set[int] = field(default_factory=set)


class Mover:
    """The queues are bounded by vLLM's cache, since each job has pages of it."""

    def __init__(
        self, settings: Settings, groups: list[Pages], traits: dict[str, Any], is_staged: bool | None = None
    ) -> None:
        self._settings, self._groups, self._stub = settings, groups, settings.connect()
        self.rank = Rank([group.page_bytes for group in groups], traits | {"layout": [g.layout for g in groups]})
        self._device = next(group.stacks[0].device for group in groups if group.stacks)
        self._loads: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._saves: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._unstarted_saves: list[Job] = []
        # It stops at the first pass that fails, since later ones build on that one's pages.
        self._num_good_passes = 0
        self._has_given_up = False
        self._specs: dict[int, str] = {}
        self._batch_bytes = settings.staging_bytes // (_NUM_LOADERS * _BUFFERS_PER_LOADER + 1)
        is_staged = self._device.type != "cpu" if is_staged is None else is_staged
        # Made now, so that a lack of pinned memory stops the start and not the first request.
        self._lanes = [
            (tasks, Staged(self._device, self._batch_bytes, num_buffers) if is_staged else InPlace())
            for tasks, num_buffers in ((self._saves, 1), *[(self._loads, _BUFFERS_PER_LOADER)] * _NUM_LOADERS)
        ]
        self._cache: Cache | None = None
        self._opening = threading.Lock()
        self._changed = threading.Condition()
        self._num_open = 0
        self._ended: list[tuple[Job, Outcome, bool]] = []
        self._outcomes: list[Outcome] = []
        self._is_closed = False
        from kvcluster._client.transfer.transfers import compile_kernels

        compile_kernels()

    def begin_step(self, step: Step) -> None:
        if step.identity is not None:
            self._start_threads(step.identity)
        self._submit(step.loads, self._loads)
        # Any that are left belong to a step that never ended.
        self._give_up(self._unstarted_saves)
        self._unstarted_saves = step.saves

    def end_step(self, step: Step, has_raised: bool = False) -> None:
        """The forward pass has been launched, so the saves can queue up behind it."""
        if not (step.is_idle or has_raised) and step.num_passes == self._num_good_passes + 1:
            self._num_good_passes += 1
        saves, self._unstarted_saves = self._unstarted_saves, []
        if step.num_passes == self._num_good_passes:
            self._submit(saves, self._saves)
        else:
            self._give_up(saves)
        if step.is_idle:
            with self._changed:
                self._changed.wait_for(lambda: self._ended or not self._num_open, _IDLE_WAIT_S)

    def collect(self) -> Loaded:
        """Take note of the jobs that have ended. Their outcomes wait for `take_outcomes`."""
        with self._changed:
            ended, self._ended = self._ended, []
        loaded = Loaded()
        for job, outcome, is_load in ended:
            self._outcomes.append(outcome)
            if not is_load:
                continue
            loaded.request_ids.add(job.request_id)
            if outcome.num_failed and job.may_end_early:
                loaded.failed_pages.update(job.pages[0][outcome.num_moved :].ravel().tolist())
            elif outcome.num_failed or not job.num_blocks:
                loaded.failed_request_ids.add(job.request_id)
        return loaded

    def take_outcomes(self) -> list[Outcome]:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def close(self) -> None:
        """Give the saves that are under way one timeout to finish."""
        deadline_s = time.monotonic() + self._settings.transfer_timeout_s
        for tasks, _ in self._lanes:
            tasks.put(None)
        for thread in self._threads:
            thread.join(max(0, deadline_s - time.monotonic()))
        self._is_closed = True
        if self._cache is not None:
            self._cache.close()

    def _start_threads(self, identity: Identity) -> None:
        self._specs = identity.specs_by_token[self.rank.token]
        for tasks, route in self._lanes:
            thread = threading.Thread(
                target=self._serve, args=(tasks, route, identity), name="kvcluster-mover", daemon=True
            )
            thread.start()
            self._threads.append(thread)

    def _submit(self, jobs: list[Job], tasks: queue.SimpleQueue[_Task | None]) -> None:
        if not jobs:
            return
        fence, begin_by_s = make_fence(self._device), time.monotonic() + self._settings.transfer_timeout_s
        with self._changed:
            self._num_open += len(jobs)
        for job in jobs:
            tasks.put(_Task(job, fence, begin_by_s))

    def _give_up(self, saves: list[Job]) -> None:
        if not saves:
            return
        if not self._has_given_up:
            self._has_given_up = True
            _log.error("a forward pass did not finish, so pages may hold wrong KV: this engine saves no more blocks")
        with self._changed:
            self._ended += [(job, Outcome(job.number, 0, job.num_blocks), False) for job in saves]

    def _serve(self, tasks: queue.SimpleQueue[_Task | None], route: Route, identity: Identity) -> None:
        is_load = tasks is self._loads
        move: Callable[[Cache, Route, _Task], Outcome] = self._load if is_load else self._save
        while (task := tasks.get()) is not None:
            outcome, is_late = Outcome(task.job.number, 0, task.job.num_blocks), time.monotonic() > task.begin_by_s
            try:
                if task.job.num_blocks and not is_late:
                    try:
                        moved = move(self._open(identity), route, task)
                    finally:
                        route.wait()
                    outcome = moved
            except Exception:
                # vLLM would wait for ever for a job that is never reported.
                _log.exception("a transfer of request %s failed", task.job.request_id)
            with self._changed:
                self._ended.append((task.job, outcome, is_load))
                self._num_open -= 1
                self._changed.notify()

    def _open(self, identity: Identity) -> Cache:
        with self._opening:
            if self._cache is None:
                self._cache = identity.open(self._stub)
            return self._cache

    def _load(self, cache: Cache, route: Route, task: _Task) -> Outcome:
        job = task.job
        for group, spec in self._specs.items():
            step = self._blocks_per_batch(job, [group])
            # Blocks that have wholly left the window are passed over.
            for row in range(int(np.count_nonzero(job.pages[group][:, -1] == NO_PAGE)), job.num_blocks, step):
                start, table = job.start + row, job.pages[group][row : row + step]
                get = functools.partial(_get, cache, job.keys[: start + len(table)], spec, start)
                num_filled = 0 if self._is_closed else route.fill(self._groups[group], table, task.fence, get)
                if num_filled < len(table):
                    num_good = row + num_filled if job.may_end_early else 0
                    return Outcome(job.number, num_good, job.num_blocks - num_good)
        return Outcome(job.number, job.num_blocks, 0)

    def _save(self, cache: Cache, route: Route, task: _Task) -> Outcome:
        """Each put has all of the rank's cache groups."""
        job, num_stored, num_settled = task.job, 0, 0
        step = self._blocks_per_batch(job, self._specs)
        for row in range(0, job.num_blocks, step):
            if self._is_closed or num_settled < row:
                break
            parts = [(self._groups[group], job.pages[group][row : row + step]) for group in self._specs]
            blocks = dict(zip(self._specs.values(), route.read(parts, task.fence), strict=True))
            result = cache.put(job.keys[: job.start + row + step], blocks, job.start + row)
            num_stored += result.num_stored
            num_settled += result.num_stored + result.num_skipped
        return Outcome(job.number, num_stored, job.num_blocks - num_settled)

    def _blocks_per_batch(self, job: Job, groups: Iterable[int]) -> int:
        block_bytes = sum(self._groups[group].page_bytes * job.pages[group].shape[1] for group in groups)
        return max(1, self._batch_bytes // block_bytes)


def _get(cache: Cache, keys: Int64Array, spec: str, offset: int, buffers: Any) -> int:
    # The scheduler's look-up has counted the request.
    return cache.get(
        keys, {spec: buffers}, offset, parents=parent_keys(keys), max_threads=_READ_THREADS, is_repeat=True
    )
