"""A generated workload: many multi-turn chats at once, which share a few system prompts."""

from dataclasses import dataclass

import numpy as np

from kvcluster._core.types import Int64Array
from kvcluster._optimizer.traces import Request

_BLOCK_TOKENS = 64
_NUM_OPEN_CHATS = 128
_NUM_SYSTEM_PROMPTS = 8
_SYSTEM_PROMPT_BLOCKS = (4, 24)
_MEAN_TURNS = 6
_MEDIAN_TURN_TOKENS = 400
_MAX_CONTEXT_TOKENS = 32768


@dataclass
class _Chat:
    keys: Int64Array
    num_tokens: int


def generate_chats(num_requests: int, seed: int) -> list[Request]:
    """Each request is one chat's whole history so far and a new turn. The same seed gives the same requests."""
    random = np.random.default_rng(seed)

    def new_keys(num_keys: int) -> Int64Array:
        return random.integers(-(1 << 63), 1 << 63, num_keys, np.int64)

    prompts = [new_keys(int(random.integers(*_SYSTEM_PROMPT_BLOCKS))) for _ in range(_NUM_SYSTEM_PROMPTS)]

    def new_chat() -> _Chat:
        prompt = prompts[(random.zipf(2.0) - 1) % len(prompts)]
        return _Chat(prompt, len(prompt) * _BLOCK_TOKENS)

    chats = [new_chat() for _ in range(_NUM_OPEN_CHATS)]
    requests = []
    for _ in range(num_requests):
        position = int(random.integers(len(chats)))
        chat = chats[position]
        turn_tokens = 1 + int(_MEDIAN_TURN_TOKENS * random.lognormal(0.0, 0.8))
        chat.num_tokens = min(chat.num_tokens + turn_tokens, _MAX_CONTEXT_TOKENS)
        chat.keys = np.concatenate([chat.keys, new_keys(chat.num_tokens // _BLOCK_TOKENS - len(chat.keys))])
        requests.append(Request(chat.keys, chat.num_tokens, _BLOCK_TOKENS))
        if chat.num_tokens == _MAX_CONTEXT_TOKENS or random.random() < 1 / _MEAN_TURNS:
            chats[position] = new_chat()
    return requests
