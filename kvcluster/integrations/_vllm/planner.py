"""The scheduler's half of the connector: what each request loads, and what it saves.

Every load ends before its request runs, and vLLM shares no page that is still being loaded. So nothing is ever
computed on top of a failed load.
"""

import time
from collections.abc import Callable, Collection, Mapping
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvcluster.integrations._vllm.adapters import Adapter, Adapters
from kvcluster.integrations._vllm.backlogs import BATCH_TOKENS, Backlogs
from kvcluster.integrations._vllm.geometry import Geometry
from kvcluster.integrations._vllm.keys import KeyChain, is_cacheable
from kvcluster.integrations._vllm.ledger import Ledger
from kvcluster.integrations._vllm.lookups import Answer, Lookups
from kvcluster.integrations._vllm.settings import Settings
from kvcluster.integrations._vllm.updates import WeightUpdates

# In one step, the scheduler waits this long for all answers together. Later ones are picked up in a later step.
_WAIT_PER_STEP_S = 0.005
# A request that has waited for pages this long is looked up again.
_ANSWER_LIFE_S = 2.0


@dataclass(frozen=True)
class Role:
    loads: bool = True
    saves: bool = True
    # A draft model's KV depends on the token that follows, so the last block of a hit is computed again.
    drops_last_block: bool = False
    # Decoded blocks wait until there are this many tokens of them.
    batch_tokens: int = BATCH_TOKENS


@dataclass(slots=True)
class _Progress:
    request: Any
    adapter: "futures.Future[Adapter | None] | None"
    asked_at_s: float
    chain: KeyChain | None = None
    answer: Answer | None = None
    is_counted: bool = False
    # The request's number of preemptions at its last load. It gets one try per run, so that failing ones end.
    loaded_in_run: int = -1
    # Leading blocks that this run of the request did not have to compute.
    num_local_blocks: int = 0
    # Tokens that the model has been told to compute, or to build on.
    num_run_tokens: int = 0

    @property
    def num_hits(self) -> int | None:
        return self.answer.result() if self.answer is not None and self.answer.done() else None


class Planner:
    def __init__(
        self,
        settings: Settings,
        role: Role,
        geometry: Geometry,
        ledger: Ledger,
        lookups: Lookups,
        adapters: Adapters,
        now_s: Callable[[], float] = time.monotonic,
    ) -> None:
        self._role, self._geometry, self._ledger, self._lookups = role, geometry, ledger, lookups
        self._adapters, self._now_s, self._timeout_s = adapters, now_s, settings.lookup_timeout_s
        self._block_size = geometry.block_size
        self._updates = WeightUpdates(settings.weights_version_file)
        self._backlogs = Backlogs(geometry, ledger, lambda: lookups.is_up, role.batch_tokens)
        self._requests: dict[str, _Progress] = {}
        self._patience_s = _WAIT_PER_STEP_S

    def num_loadable_tokens(self, request: Any, num_local_tokens: int) -> int | None:
        """How many tokens kvcluster has beyond vLLM's own hit, or None to be asked again."""
        progress = self._requests.get(request.request_id) or self._admit(request)
        if not is_cacheable(request):
            return 0
        if progress.num_run_tokens or self._is_stale(progress):
            progress.answer, progress.asked_at_s = None, self._now_s()
        # A reset of vLLM's cache preempts between steps, and the request is back before any step has named it.
        self._backlogs.discard(request.request_id)
        progress.num_run_tokens, progress.num_local_blocks = 0, num_local_tokens // self._block_size
        # The model needs a token to compute.
        max_blocks = (request.num_tokens - 1) // self._block_size
        may_load = self._role.loads and progress.loaded_in_run != request.num_preemptions
        # Even a request that has nothing to load asks: that refreshes its prefix, and shows what to save.
        self._ask(progress)
        if not may_load or max_blocks <= progress.num_local_blocks:
            return 0
        if not self._wait_for_answer(progress):
            return None
        num_blocks = min((progress.num_hits or 0) - self._role.drops_last_block, max_blocks)
        return max(0, num_blocks - progress.num_local_blocks) * self._block_size

    def plan_load(self, request: Any, num_tokens: int) -> None:
        """vLLM has allocated pages for `num_tokens`, and waits to hear that they are filled."""
        progress = self._requests.get(request.request_id)
        if progress is None or progress.chain is None:
            # It was aborted, or the weights changed, since the look-up. A job with no keys fails.
            self._ledger.add_load(request.request_id, np.empty(0, np.int64), 0, [])
            return
        progress.loaded_in_run = request.num_preemptions
        start = progress.num_local_blocks
        keys = progress.chain.up_to(start * self._block_size + num_tokens)
        self._ledger.add_load(
            request.request_id, keys, start, self._geometry.pages_of(request.request_id, start, len(keys))
        )

    def forestall_preemption(self) -> bool:
        """vLLM is out of pages. True if saves are about to free some; otherwise it will preempt a request."""
        if self._ledger.will_free_pages or self._backlogs.will_free_pages:
            return True
        for progress in self._requests.values():
            # With asynchronous scheduling, a block's last token may have come in since its step was planned.
            self._offer(progress, min(progress.num_run_tokens, progress.request.num_computed_tokens))
        self._backlogs.hold()
        return False

    def plan_step(self, num_scheduled_tokens: Mapping[str, int], preempted_ids: Collection[str] = ()) -> None:
        """Plan the saves that follow this step, which may be of blocks that it fills."""
        self._patience_s = _WAIT_PER_STEP_S
        self._backlogs.release(preempted_ids)
        for request_id, num_tokens in num_scheduled_tokens.items():
            if (progress := self._requests.get(request_id)) is None:
                continue
            num_computed = progress.request.num_computed_tokens
            if not progress.num_run_tokens:
                # What is computed again is offered again, in case that is because its load failed.
                progress.num_local_blocks = num_computed // self._block_size
            progress.num_run_tokens = num_computed + num_tokens
            self._offer(progress, progress.num_run_tokens)
            self._backlogs.send_if_due(request_id, progress.num_run_tokens)

    def finish(self, request: Any) -> None:
        if (progress := self._requests.pop(request.request_id, None)) is None:
            return
        if progress.answer is not None:
            self._count_lookup(progress)
        elif not progress.is_counted and (not is_cacheable(request) or self._lacks_adapter(progress)):
            self._ledger.counts["uncacheable_requests"] += 1
        num_computed = min(progress.num_run_tokens, request.num_computed_tokens - request.num_in_flight_tokens)
        self._offer(progress, num_computed)
        self._backlogs.finish(request.request_id)

    def reset(self) -> bool:
        """The weights may have changed. Requests that are under way save no more."""
        self._requests.clear()
        self._backlogs.clear()
        self._updates.reset(is_clean := self._geometry.is_unused)
        return is_clean

    def close(self) -> None:
        self._lookups.close()
        self._adapters.close()

    def _admit(self, request: Any) -> _Progress:
        adapter = request.lora_request and self._adapters.identify(request.lora_request)
        progress = self._requests[request.request_id] = _Progress(request, adapter, self._now_s())
        return progress

    def _is_stale(self, progress: _Progress) -> bool:
        is_answered = progress.answer is not None and progress.answer.done()
        return is_answered and progress.is_counted and self._now_s() > progress.asked_at_s + _ANSWER_LIFE_S

    def _lacks_adapter(self, progress: _Progress) -> bool:
        if progress.adapter is None:
            return False
        adapter = progress.adapter.result() if progress.adapter.done() else None
        return adapter is None or adapter.is_ambiguous

    def _ask(self, progress: _Progress) -> None:
        request = progress.request
        if progress.answer is not None or self._lacks_adapter(progress) or not is_cacheable(request):
            return
        is_repeat = progress.chain is not None
        if progress.chain is None:
            adapter = progress.adapter and progress.adapter.result()
            fingerprint = adapter.fingerprint if adapter else ""
            progress.chain = KeyChain(request, self._block_size, self._updates.current, fingerprint)
        progress.answer = self._lookups.ask(progress.chain.up_to(request.num_tokens), request.num_tokens, is_repeat)
        progress.asked_at_s = self._now_s()

    def _wait_for_answer(self, progress: _Progress) -> bool:
        """False while it is worth asking again."""
        if progress.adapter is not None and progress.answer is None:
            if not self._wait_for(progress.adapter):
                return self._now_s() > progress.asked_at_s + self._timeout_s
            self._ask(progress)
        if progress.answer is None:
            return True
        if self._lookups.is_up and not self._wait_for(progress.answer):
            if self._now_s() <= progress.asked_at_s + self._timeout_s:
                return False
            self._lookups.suspect()
        self._count_lookup(progress)
        return True

    def _wait_for(self, future: "futures.Future[Any]") -> bool:
        if not future.done() and self._patience_s > 0:
            started_s = time.monotonic()
            futures.wait([future], min(self._patience_s, self._timeout_s))
            self._patience_s -= time.monotonic() - started_s
        return future.done()

    def _count_lookup(self, progress: _Progress) -> None:
        if not progress.is_counted:
            progress.is_counted = True
            self._ledger.counts.update(lookups=1, unanswered_lookups=int(progress.num_hits is None))

    def _offer(self, progress: _Progress, num_computed_tokens: int) -> None:
        """Add the request's full blocks to its backlog."""
        request = progress.request
        # Beyond `num_tokens` lie guesses, and tokens that the scheduler has not heard of yet.
        stop = min(num_computed_tokens, request.num_tokens) // self._block_size
        if not self._role.saves or stop <= 0 or self._lacks_adapter(progress):
            return
        if request.request_id not in self._backlogs:
            self._ask(progress)
            if progress.chain is None or progress.answer is None:
                return
            if self._lookups.is_up:
                self._wait_for(progress.answer)
            num_hits = progress.num_hits
            if num_hits is None:
                # In doubt vLLM's own hit is saved too, unless it has left its window: that would stop every save.
                num_hits = progress.num_local_blocks if self._geometry.has_gap(request.request_id) else 0
            self._backlogs.open(request, progress.chain, min(num_hits, progress.num_local_blocks))
        self._backlogs.extend(request.request_id, stop)
