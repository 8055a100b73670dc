"""When the full blocks of running requests are saved.

A write costs two calls to the leader, however many blocks it has. So a request makes two: one for the whole prompt,
which each step of the prefill adds to, and one for the decoded blocks. Those wait in their request's pages until vLLM
is about to take one of the pages away.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from kvcluster._core.types import Int64Array
from kvcluster.integrations._vllm.content.adapters import Claim
from kvcluster.integrations._vllm.geometry import Geometry
from kvcluster.integrations._vllm.jobs import NO_PAGE
from kvcluster.integrations._vllm.keys import KeyChain
from kvcluster.integrations._vllm.ledger import Ledger
from kvcluster.integrations._vllm.lookups import Usage
from kvcluster.integrations._vllm.saves.writes import Write


@dataclass(slots=True)
class _Backlog:
    """The blocks from `start` to `stop` are full, and have not been sent."""

    chain: KeyChain
    claim: Claim | None
    start: int
    stop: int
    # The end of the prompt's blocks that can be saved.
    prompt_stop: int = 0
    # The last one that it has opened.
    write: Write | None = None
    # The first of them filled while the cluster was up, so they get their try even if it seems to be down by now.
    predates_outage: bool = False
    # A block left its window before it was saved, so none behind it could ever be hit.
    has_hole: bool = False

    @property
    def open_write(self) -> Write | None:
        return None if self.write is None or self.write.is_sealed else self.write

    def seal(self) -> None:
        if self.write is not None:
            self.write.is_sealed = True


class _Held(NamedTuple):
    tables: list[Int64Array]
    pages: list[Any]


class Backlogs:
    """A backlog lasts from a request's first step until the request ends or is preempted.

    An engine that does not step while idle would never hear the ranks' last receipts. There, each block goes as it
    fills, and each rank puts its own part.
    """

    def __init__(self, geometry: Geometry, ledger: Ledger, is_up: Callable[[], bool], steps_while_idle: bool) -> None:
        self._geometry, self._ledger, self._chunks, self._is_up = geometry, ledger, ledger.chunks, is_up
        self._block_size, self._steps_while_idle = geometry.block_size, steps_while_idle
        self._by_request: dict[str, _Backlog] = {}
        # Only from `hold` to `release`, which lie within one step.
        self._held: dict[str, _Held] = {}

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._by_request

    def open(self, request_id: str, chain: KeyChain, claim: Claim | None, start: int) -> None:
        """The blocks before `start` need no saving."""
        self._by_request[request_id] = _Backlog(chain, claim, start, start)

    def extend(self, request_id: str, stop: int, prompt_stop: int) -> None:
        backlog = self._by_request[request_id]
        backlog.prompt_stop = prompt_stop
        if stop > backlog.stop:
            if backlog.start == backlog.stop:
                backlog.predates_outage = self._is_up()
            backlog.stop = stop

    def open_prompts_write(self, request_id: str, usage: Usage | None) -> bool:
        """True if `usage` is counted by that call, which it can be if the write has all of the request's keys."""
        backlog = self._by_request.get(request_id)
        if backlog is None or backlog.start >= backlog.prompt_stop or backlog.open_write or not self._steps_while_idle:
            return False
        if not self._may_send(backlog) or self._tables(request_id, backlog, backlog.stop) is None:
            return False
        stop = min(backlog.prompt_stop, backlog.start + self._ledger.max_blocks_per_call)
        is_counted = usage is not None and len(usage.keys) == stop
        self._open_write(backlog, stop, usage if is_counted else None)
        return is_counted

    def send_if_due(self, request_id: str, num_run_tokens: int) -> None:
        if (backlog := self._by_request.get(request_id)) is None:
            return
        if backlog.start < backlog.stop:
            # A block early, which leaves some steps for another try if other saves hold too many pages now.
            is_leaving = self._geometry.leaves_window(backlog.start, num_run_tokens + self._block_size)
            stop = backlog.stop if is_leaving or not self._steps_while_idle else min(backlog.stop, backlog.prompt_stop)
            self._send(request_id, backlog, min(stop, backlog.start + self._chunks.num_savable_blocks))
        if backlog.start >= backlog.prompt_stop or backlog.has_hole:
            backlog.seal()

    def finish(self, request_id: str) -> None:
        if (backlog := self._by_request.get(request_id)) is not None:
            self._send(request_id, backlog, backlog.stop)
            self._ledger.counts["unsaved_tokens"] += (backlog.stop - backlog.start) * self._block_size
            self.discard(request_id)

    def discard(self, request_id: str) -> None:
        if (backlog := self._by_request.pop(request_id, None)) is not None:
            backlog.seal()

    def clear(self) -> None:
        for request_id in list(self._by_request):
            self.discard(request_id)

    def hold(self) -> None:
        """vLLM is about to preempt. It names its victim only after it has given that one's pages to others."""
        for request_id, backlog in self._by_request.items():
            is_waiting = request_id not in self._held and backlog.start < backlog.stop and self._may_send(backlog)
            if is_waiting and (tables := self._tables(request_id, backlog, backlog.stop)) is not None:
                self._held[request_id] = _Held(tables, self._geometry.hold(tables))

    @property
    def will_free_pages(self) -> bool:
        return any(self._geometry.frees_any(held.pages) for held in self._held.values())

    def release(self, preempted_ids: Collection[str]) -> None:
        """What a preempted request cannot send now, it saves when it runs again."""
        for request_id in preempted_ids:
            if (backlog := self._by_request.get(request_id)) is not None and request_id in self._held:
                tables = self._held[request_id].tables
                self._send(request_id, backlog, backlog.start + len(tables[0]), tables)
            self.discard(request_id)
        while self._held:
            self._geometry.release(self._held.popitem()[1].pages)

    def _may_send(self, backlog: _Backlog) -> bool:
        write = backlog.write
        if backlog.has_hole or self._chunks.are_refused or (write is not None and write.has_failed):
            return False
        if write is not None and write.is_sealed and write.plan is not None and write.num_unplaced:
            return False
        return backlog.open_write is not None or backlog.predates_outage or self._is_up()

    def _tables(self, request_id: str, backlog: _Backlog, stop: int) -> list[Int64Array] | None:
        tables = self._geometry.pages_of(request_id, backlog.start, stop)
        backlog.has_hole |= NO_PAGE in np.hstack(tables)
        return None if backlog.has_hole else tables

    def _open_write(self, backlog: _Backlog, stop: int, usage: Usage | None = None) -> Write:
        keys = backlog.chain.up_to(min(stop, backlog.start + self._ledger.max_blocks_per_call) * self._block_size)
        backlog.write = self._ledger.writes.open(keys, backlog.start, self._chunks.num_held_blocks, usage)
        return backlog.write

    def _send(self, request_id: str, backlog: _Backlog, stop: int, tables: list[Int64Array] | None = None) -> None:
        first = backlog.start
        if stop <= first or not self._may_send(backlog):
            return
        if (tables := tables or self._tables(request_id, backlog, stop)) is None:
            return
        while (start := backlog.start) < stop:
            write = (backlog.open_write or self._open_write(backlog, stop)) if self._steps_while_idle else None
            keys = backlog.chain.up_to((stop if write is None else min(stop, write.stop)) * self._block_size)
            pages = [table[start - first : len(keys) - first] for table in tables]
            self._chunks.add(request_id, keys, start, pages, backlog.claim, write)
            backlog.start, backlog.predates_outage = len(keys), False
