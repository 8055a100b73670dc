"""One sequence's share of the tree: its cached prefix comes out, and what the model has added goes in."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from kvcluster._core.errors import KVClusterError
from kvcluster.integrations._transformers.layers import Layers
from kvcluster.worker._tree import PrefixTree, TreeRequest
from kvcluster.worker._tree.prompts import Salt

# Bounds the temporary copy on the way into the tree.
_TOKENS_PER_WRITE = 1024


class SharedPrefix:
    """The model has its own copy of the KV, so a tree that is full or torn only means that less is shared."""

    def __init__(self, tree: PrefixTree, layers: Layers, tokens: Sequence[int], salt: Salt, max_blocks: int) -> None:
        self._layers, self._block_size = layers, tree.shape.block_size
        self._max_tokens = max_blocks * self._block_size
        self._request: TreeRequest | None = None
        # The last token is always computed, since its logits are needed.
        with suppress(KVClusterError):
            self._request = tree.acquire(
                tokens[: self._max_tokens], salt, num_decode_tokens=0, max_hit_tokens=len(tokens) - 1
            )
        self.num_hit_tokens = 0 if self._request is None else self._request.num_hit_tokens

    def read(self, num_tokens: int) -> Any:
        if self._request is not None:
            return self._request.read(0, num_tokens)
        model, shape = self._layers.model, self._layers.kv.shape
        return torch.empty((*shape.block_shape[:3], 0, shape.head_dim), dtype=model.dtype, device=model.device)

    def lacks_blocks_of(self, tokens: Sequence[int]) -> bool:
        """Whether there may be anything to publish."""
        stop = min(len(tokens), self._max_tokens) // self._block_size * self._block_size
        return self._request is not None and stop > self.num_hit_tokens

    def publish(
        self, cache: Any, tokens: Sequence[int], row: int = 0, padding: int = 0, may_decline: bool = True
    ) -> None:
        """A row of the cache holds exactly what the model computed for `tokens`. This ends the share."""
        if (request := self._request) is None:
            return
        # A model may set a cache aside and fill another, as Phi-3 does at its original length.
        num_computed = max(0, cache.get_seq_length() - padding)
        stop = min(len(tokens), num_computed, self._max_tokens) // self._block_size * self._block_size
        with suppress(KVClusterError):
            request.extend(tokens[len(request.tokens) : stop])
        stop = min(stop, len(request.tokens))
        for start in range(self.num_hit_tokens, stop, _TOKENS_PER_WRITE):
            end = min(start + _TOKENS_PER_WRITE, stop)
            request.write(self._layers.cut(cache, row, padding + start, padding + end), start)
        with suppress(KVClusterError):
            request.commit(stop)
        self.close(may_decline)

    def close(self, may_decline: bool = True) -> None:
        request, self._request = self._request, None
        if request is not None:
            request.release(may_decline=may_decline)
