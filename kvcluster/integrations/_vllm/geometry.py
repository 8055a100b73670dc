"""The scheduler's side of vLLM's cache: which pages a request has, and keeping them from reuse."""

import math
from typing import Any

import numpy as np

from kvcluster._core.types import Int64Array
from kvcluster.integrations._vllm.identity import unsupported
from kvcluster.integrations._vllm.jobs import NO_PAGE

# With these, a full page depends only on the tokens up to its end, and never changes again.
_KNOWN_MANAGERS = ("FullAttentionManager", "SlidingWindowManager", "ChunkedLocalAttentionManager")


def check_engine(config: Any, cache_config: Any) -> None:
    """Raise for a `VllmConfig` and `KVCacheConfig` whose blocks cannot be shared."""
    groups, parallel_ranks = cache_config.kv_cache_groups, config.parallel_config.world_size
    if not groups:
        raise unsupported("the model has no KV cache")
    if config.parallel_config.prefill_context_parallel_size > 1:
        raise unsupported("prefill context parallelism is not supported")
    if config.parallel_config.enable_fault_tolerance:
        raise unsupported("with enable_fault_tolerance, it would go on after a step whose transfers are lost")
    if config.parallel_config.distributed_executor_backend == "external_launcher" and parallel_ranks > 1:
        raise unsupported(f"each of its {parallel_ranks} ranks has a scheduler of its own")
    if config.model_config.is_diffusion or config.attention_config.use_non_causal:
        raise unsupported("its attention is not causal")
    for index, group in enumerate(groups):
        for layer, spec in layer_specs(group).items():
            if not any(kind.__name__ == "AttentionSpec" for kind in type(spec).__mro__):
                raise unsupported(f"layer {layer} keeps a {type(spec).__name__}, which is not attention's KV")
            if getattr(spec, "non_causal", False):
                raise unsupported(f"the attention of layer {layer} is not causal")
        if group.host_resident or index not in cache_config.prefix_cacheable_group_ids:
            raise unsupported(f"vLLM does not let cache group {index} be restored from a prefix")


def layer_specs(group: Any) -> dict[str, Any]:
    if hasattr(group, "kv_cache_specs"):
        return dict(group.kv_cache_specs)
    # In vLLM 0.32 a group has one spec, which may be a collection.
    by_layer = getattr(group.kv_cache_spec, "kv_cache_specs", {})
    return {name: by_layer.get(name, group.kv_cache_spec) for name in group.layer_names}


class Geometry:
    """Wraps a `KVCacheManager`."""

    def __init__(self, manager: Any) -> None:
        self._manager, self._pool = manager, manager.block_pool
        groups = manager.coordinator.single_type_managers
        self.block_size: int = math.lcm(*(group.block_size for group in groups))
        self.pages_per_block: list[int] = [self.block_size // group.block_size for group in groups]
        self.num_pages: int = self._pool.num_gpu_blocks
        self._windowed = [group for group in groups if type(group).__name__ != "FullAttentionManager"]
        for group in groups:
            if type(group).__name__ not in _KNOWN_MANAGERS:
                raise unsupported(f"it does not know the caches of a {type(group).__name__}")
            if group.get_num_skipped_tokens(self.block_size - 1) >= group.block_size:
                raise unsupported(f"a sliding window is shorter than the groups' common block of {self.block_size}")

    def pages_of(self, request_id: str, start: int, stop: int) -> list[Int64Array]:
        """For each group, a row of pages for each block from `start` to `stop`."""
        tables = []
        for pages, width in zip(self._manager.get_blocks(request_id).blocks, self.pages_per_block, strict=True):
            numbers = [NO_PAGE if page.is_null else page.block_id for page in pages[start * width : stop * width]]
            numbers += [NO_PAGE] * ((stop - start) * width - len(numbers))
            tables.append(np.array(numbers, np.int64).reshape(-1, width))
        return tables

    def has_gap(self, request_id: str) -> bool:
        """Whether any of the request's pages has left its window."""
        return any(page.is_null for pages in self._manager.get_blocks(request_id).blocks for page in pages)

    def leaves_window(self, position: int, num_tokens: int) -> bool:
        """Whether vLLM frees a page of the block at `position` once `num_tokens` are computed."""
        first_token = position * self.block_size
        return any(g.get_num_skipped_tokens(num_tokens) >= first_token + g.block_size for g in self._windowed)

    def hold(self, tables: list[Int64Array]) -> list[Any]:
        """Keep pages as they are, whatever becomes of their request."""
        held = [self._pool.blocks[number] for number in np.hstack(tables).ravel().tolist()]
        self._pool.touch(held)
        return held

    def frees_any(self, held: list[Any]) -> bool:
        """Whether releasing these would give vLLM a free page."""
        return any(page.ref_cnt == 1 for page in held)

    def release(self, held: list[Any]) -> None:
        # vLLM evicts in this order, and a prefix should lose its end first.
        self._pool.free_blocks(reversed(held))

    @property
    def is_unused(self) -> bool:
        """Whether only the null page is taken. vLLM clears its own cache only then."""
        return bool(self._pool.get_num_free_blocks() == self.num_pages - 1)
