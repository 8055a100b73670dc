"""A request's keys. vLLM's own block hashes are not used: they depend on settings and on the environment."""

import json
from collections import defaultdict
from typing import Any

import numpy as np

from kvcluster._core.keys import chain_root, extend_chain
from kvcluster._core.limits import MAX_KEYS_PER_CALL
from kvcluster._core.types import Int64Array
from kvcluster.integrations._vllm.content.provenance import Origin

_PREFIX_LM_SALT = "prefix-lm:"


def is_cacheable(request: Any) -> bool:
    """False if a block's content depends on more than what its key covers."""
    return (
        request.prompt_embeds is None
        # A streaming session takes tokens back.
        and not request.resumable
        # There, tokens attend to later ones.
        and not (request.cache_salt or "").startswith(_PREFIX_LM_SALT)
    )


class KeyChain:
    """Grows with its request. With no images, adapter or updated weights, it equals `Cache.block_keys`."""

    def __init__(self, request: Any, block_size: int, origin: Origin) -> None:
        self._request, self._block_size = request, block_size
        self._max_blocks = min(origin.num_keyed_tokens // block_size, MAX_KEYS_PER_CALL)
        self._state = chain_root(block_size, request.cache_salt)
        self._keys: Int64Array = np.empty(0, np.int64)
        extras: defaultdict[int, list[object]] = defaultdict(list)
        if origin.weights or origin.claim:
            extras[0].append(["weights", origin.weights, origin.claim and origin.claim.content])
        for item, content in zip(origin.features, origin.media, strict=True):
            place = item.mm_position
            # Later blocks have it through the chain.
            extras[place.offset // block_size].append([item.modality, content, place.offset, place.length])
        self._extras = {position: json.dumps(items).encode() for position, items in extras.items()}

    def up_to(self, num_tokens: int) -> Int64Array:
        """The keys of the full blocks among the first `num_tokens`."""
        start, stop = len(self._keys), min(num_tokens // self._block_size, self._max_blocks)
        if stop > start:
            tokens = np.array(self._request.all_token_ids[start * self._block_size : stop * self._block_size], np.int64)
            extras = {position - start: extra for position, extra in self._extras.items() if position >= start}
            self._state, keys = extend_chain(self._state, tokens, self._block_size, extras)
            self._keys = np.concatenate([self._keys, keys])
        return self._keys[:stop]
