"""When the full blocks of running requests are saved.

A put costs the leader about as much for one block as for many. So the prompt goes at once, since others may be
waiting for it, and decoded blocks wait in their request's pages: until there is a batch of them, or vLLM is about to
take one of those pages away.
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
from kvcluster.integrations._vllm.ledger import MAX_HELD_SHARE, Ledger

BATCH_TOKENS = 1024
# Of vLLM's cache, for all requests together. Their saves then have room even if all of them end in one step.
_MAX_WAITING_SHARE = MAX_HELD_SHARE / 2


@dataclass(slots=True)
class _Backlog:
    """The blocks from `start` to `stop` are full, and have not been sent."""

    chain: KeyChain
    claim: Claim | None
    num_prompt_blocks: int
    start: int
    stop: int
    # The first of them filled while the cluster was up, so they get their try even if it seems to be down by now.
    predates_outage: bool = False
    # A block left its window before it was saved, so none behind it could ever be hit.
    has_hole: bool = False


class _Held(NamedTuple):
    tables: list[Int64Array]
    pages: list[Any]


class Backlogs:
    """A backlog lasts from a request's first full block until the request ends or is preempted."""

    def __init__(self, geometry: Geometry, ledger: Ledger, is_up: Callable[[], bool], batch_tokens: int) -> None:
        self._geometry, self._ledger, self._is_up = geometry, ledger, is_up
        self._block_size = geometry.block_size
        self._batch_blocks = batch_tokens // self._block_size
        self._max_waiting_blocks = int(_MAX_WAITING_SHARE * geometry.num_pages) // sum(geometry.pages_per_block)
        self._by_request: dict[str, _Backlog] = {}
        # Only from `hold` to `release`, which lie within one step.
        self._held: dict[str, _Held] = {}

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._by_request

    def open(self, request: Any, chain: KeyChain, claim: Claim | None, start: int) -> None:
        """The blocks before `start` need no saving."""
        num_prompt_blocks = request.num_prompt_tokens // self._block_size
        self._by_request[request.request_id] = _Backlog(chain, claim, num_prompt_blocks, start, start)

    def extend(self, request_id: str, stop: int) -> None:
        backlog = self._by_request[request_id]
        if stop > backlog.stop:
            if backlog.start == backlog.stop:
                backlog.predates_outage = self._is_up()
            backlog.stop = stop

    def send_if_due(self, request_id: str, num_run_tokens: int) -> None:
        backlog = self._by_request.get(request_id)
        if backlog is None or backlog.start == backlog.stop:
            return
        batch_blocks = min(self._batch_blocks, self._max_waiting_blocks // len(self._by_request))
        if (
            backlog.start < backlog.num_prompt_blocks
            or backlog.stop - backlog.start >= batch_blocks
            # A block early, which leaves some steps for another try if other saves hold too many pages now.
            or self._geometry.leaves_window(backlog.start, num_run_tokens + self._block_size)
        ):
            self._send(request_id, backlog)

    def finish(self, request_id: str) -> None:
        if (backlog := self._by_request.pop(request_id, None)) is not None:
            self._send(request_id, backlog)
            self._ledger.counts["unsaved_tokens"] += (backlog.stop - backlog.start) * self._block_size

    def discard(self, request_id: str) -> None:
        self._by_request.pop(request_id, None)

    def clear(self) -> None:
        self._by_request.clear()

    def hold(self) -> None:
        """vLLM is about to preempt. It names its victim only after it has given that one's pages to others."""
        for request_id, backlog in self._by_request.items():
            if request_id not in self._held and backlog.start < backlog.stop and self._may_send(backlog):
                tables = self._geometry.pages_of(request_id, backlog.start, backlog.stop)
                if NO_PAGE not in np.hstack(tables):
                    self._held[request_id] = _Held(tables, self._geometry.hold(tables))

    @property
    def will_free_pages(self) -> bool:
        return any(self._geometry.frees_any(held.pages) for held in self._held.values())

    def release(self, preempted_ids: Collection[str]) -> None:
        """What a preempted request cannot send now, it saves when it runs again."""
        for request_id in preempted_ids:
            backlog = self._by_request.pop(request_id, None)
            if backlog is not None and request_id in self._held:
                self._send(request_id, backlog, self._held[request_id].tables)
        while self._held:
            self._geometry.release(self._held.popitem()[1].pages)

    def _may_send(self, backlog: _Backlog) -> bool:
        return not backlog.has_hole and (backlog.predates_outage or self._is_up())

    def _send(self, request_id: str, backlog: _Backlog, tables: list[Int64Array] | None = None) -> None:
        if not self._may_send(backlog):
            return
        start = backlog.start
        keys = backlog.chain.up_to(min(backlog.stop, start + self._ledger.num_savable_blocks) * self._block_size)
        if len(keys) <= start:
            return
        tables = [
            table[: len(keys) - start] for table in tables or self._geometry.pages_of(request_id, start, len(keys))
        ]
        if NO_PAGE in np.hstack(tables):
            backlog.has_hole = True
            return
        self._ledger.add_save(request_id, keys, start, tables, backlog.claim)
        backlog.start, backlog.predates_outage = len(keys), False
