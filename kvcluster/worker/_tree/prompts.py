"""A request's tokens and the keys of their full blocks, as both grow."""

import struct
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from kvcluster._contract.keys import as_int64, chain_root, check_num_keys, extend_chain
from kvcluster._contract.types import Int64Array, Integers

Salt = str | bytes | None
ExtraKeys = Mapping[int, bytes] | None


class Prompt:
    """The keys are those of `Cache.block_keys`. An extra key for a block that is not full yet waits for it."""

    def __init__(self, tokens: Int64Array, block_size: int, salt: Salt, extra_keys: ExtraKeys) -> None:
        check_num_keys(len(tokens) // block_size)
        self._block_size = block_size
        self._state, keys = extend_chain(chain_root(block_size, salt), tokens, block_size, extra_keys)
        self._extra_keys = dict(extra_keys or {})
        self.keys: list[int] = keys.tolist()
        self.num_tokens = len(tokens)
        # It doubles when it is full, so that a token a step costs no copy of the prompt.
        self._tokens = tokens.copy()

    @property
    def tokens(self) -> Int64Array:
        return self._tokens[: self.num_tokens]

    def extend(self, tokens: Int64Array) -> None:
        num_tokens, num_full = self.num_tokens + len(tokens), len(self.keys)
        if num_tokens > len(self._tokens):
            self._tokens = np.concatenate([self.tokens, np.empty(num_tokens, np.int64)])
        self._tokens[self.num_tokens : num_tokens] = tokens
        self.num_tokens = num_tokens
        if num_tokens // self._block_size > num_full:
            extra_keys = {
                position - num_full: key for position, key in self._extra_keys.items() if position >= num_full
            }
            tail = self.tokens[num_full * self._block_size :]
            self._state, keys = extend_chain(self._state, tail, self._block_size, extra_keys)
            self.keys += keys.tolist()


def as_tokens(tokens: Integers) -> Int64Array:
    if tokens is None:
        raise TypeError("tokens must be a flat sequence of integers, got None")
    if type(tokens) is list and tokens and type(tokens[0]) is int:
        # A tokenizer's list. numpy takes almost four times as long over it, which is half of a long prompt's match.
        with suppress(struct.error):
            return np.frombuffer(struct.pack(f"{len(tokens)}q", *tokens), np.int64)
    return as_int64(tokens, "tokens")
