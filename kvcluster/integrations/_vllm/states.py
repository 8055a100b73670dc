"""The states of recurrent layers, which vLLM hands over at the ends of some blocks.

A request's table says nothing of them: a page in it may be the running state, or a draft's. So a page counts as a state
only while vLLM has it cached under the hash of the tokens that led to it.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from kvcluster.integrations._vllm.geometry import Geometry
from kvcluster.integrations._vllm.jobs import NO_PAGE

# vLLM's number of the group, the page, and the tokens that the state follows.
Handover = tuple[int, int, int]


class State(NamedTuple):
    group: int
    page: int
    num_tokens: int


class States:
    """Wraps a `KVCacheManager`. Unasked, vLLM keeps a state only at a prompt's end and where it sees prompts part."""

    def __init__(self, manager: Any, geometry: Geometry, trusts_answers: bool = True) -> None:
        """Unless it `trusts_answers`, it takes no state beyond a prompt."""
        self._trusts_answers = trusts_answers
        self._pool, self._geometry, self._block_size = manager.block_pool, geometry, geometry.block_size
        self._groups = {group.vllm_id: index for index, group in enumerate(geometry.groups) if group.is_recurrent}
        self._managers = [manager.coordinator.single_type_managers[number] for number in self._groups]
        self._keeps_only_ends = bool(self._groups) and manager.coordinator.retention_interval == 0
        # With such kernels, vLLM 0.32 may run on from inside a block, and cache the state there as the block's last.
        self.may_be_mislabelled = any(
            each.has_prefill_checkpoint_blocks
            and not hasattr(each, "prepare_prefill_checkpoint")
            and self._pool.hash_block_size < each.block_size
            for each in self._managers
        )

    def ask_at_fork(self, request: Any, num_blocks: int) -> None:
        """Call it after vLLM's own look-up. vLLM then ends a chunk there, and caches windows and states as well."""
        if not self.may_be_mislabelled:
            request.shared_prefix_boundary = max(request.shared_prefix_boundary, num_blocks * self._block_size)

    def ask_in_answer(self, request: Any) -> None:
        """Any block of the answer may be its last, so each one's state is asked for as if prompts parted there."""
        if self._managers and self._trusts_answers:
            first = self._managers[0]
            num_cached_tokens = first.num_cached_block.get(request.request_id, 0) * first.block_size
            num_tokens = max(num_cached_tokens, request.num_prompt_tokens)
            request.shared_prefix_boundary = (num_tokens // self._block_size + 1) * self._block_size

    def take(self, request: Any, handovers: Iterable[Handover]) -> list[State]:
        """Those that are still there. The caller must hold the ones that it wants within this step."""
        states = [State(self._groups[number], *rest) for number, *rest in handovers if number in self._groups]
        states = [state for state in states if self._is_cached(request, state)]
        if self._keeps_only_ends:
            # vLLM would not have cached these, and they would push prefixes out of its cache.
            self._pool.evict_blocks({state.page for state in states if state.num_tokens > request.num_prompt_tokens})
        return [state for state in states if self._trusts_answers or state.num_tokens <= request.num_prompt_tokens]

    def of_hit(self, request: Any, num_blocks: int) -> list[State]:
        """The states that the request begins with."""
        if not self._groups or not num_blocks:
            return []
        tables, num_tokens = (
            self._geometry.pages_of(request.request_id, num_blocks - 1, num_blocks),
            num_blocks * self._block_size,
        )
        states = [State(group, int(tables[group][0, -1]), num_tokens) for group in self._groups.values()]
        return [state for state in states if state.page != NO_PAGE and self._is_cached(request, state)]

    def _is_cached(self, request: Any, state: State) -> bool:
        page, index = self._pool.blocks[state.page], state.num_tokens // self._pool.hash_block_size - 1
        if page.block_hash is None or page.block_hash_num_tokens != state.num_tokens:
            return False
        # vLLM appends the group's number to the hash.
        return index < len(request.block_hashes) and bool(page.block_hash.startswith(request.block_hashes[index]))
