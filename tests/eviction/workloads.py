"""Generated workloads of several shapes. Each returns a list of key chains, and its keys start at `first_key`."""

import heapq
import itertools

import numpy as np

from kvcluster._optimizer.traces import Request
from kvcluster._optimizer.workload import pack

BLOCK_SIZE = 16


def requests_of(chains):
    return [Request(np.array(chain, np.int64), BLOCK_SIZE * len(chain), BLOCK_SIZE) for chain in chains]


def packed(chains):
    return pack(requests_of(chains))


def _key_source(first_key):
    keys = itertools.count(first_key)
    return lambda count: list(itertools.islice(keys, int(count)))


def chats(num_requests, first_key=0, think_time=150, seed=0):
    """Conversations under a few system prompts. Half end at once, and the longer one lasts the likelier it goes on."""
    random, new_keys = np.random.default_rng(seed), _key_source(first_key)
    prompts = [new_keys(4) for _ in range(4)]
    chains, due = [], []
    for now in range(num_requests):
        if due and due[0][0] <= now:
            _, turn, chain = heapq.heappop(due)
            chain = chain + new_keys(random.integers(0, 4))
        else:
            turn, chain = 0, prompts[random.integers(4)] + new_keys(1 + random.lognormal(2.3, 0.7))
        chains.append(chain)
        if random.random() < min(0.85, 0.45 + 0.2 * turn):
            heapq.heappush(due, (now + think_time * random.lognormal(0, 0.7), turn + 1, chain))
    return chains


def documents(num_requests, first_key=0, seed=0):
    """Questions about documents, whose popularity follows Zipf's law."""
    random, new_keys = np.random.default_rng(seed), _key_source(first_key)
    library = [new_keys(random.integers(4, 30)) for _ in range(1000)]
    popularity = 1 / np.arange(1, 1001) ** 0.9
    chosen = random.choice(1000, num_requests, p=popularity / popularity.sum())
    return [library[number] + new_keys(random.integers(0, 3)) for number in chosen]


def loop(num_requests, first_key=0, seed=0):
    """The same 300 prompts again and again, as in a benchmark. LRU hits all of them or none."""
    random, new_keys = np.random.default_rng(seed), _key_source(first_key)
    prompts = [new_keys(random.integers(10, 20)) for _ in range(300)]
    return [prompts[number % 300] for number in range(num_requests)]


def chats_with_scans(num_requests, first_key=0, seed=0):
    """Bursts of long prompts that never come again."""
    new_keys, chains = _key_source(first_key + (1 << 30)), chats(num_requests, first_key, seed=seed)
    return [new_keys(60) if number % 500 >= 420 else chain for number, chain in enumerate(chains)]


def recency(num_requests, first_key=0, seed=0):
    """The more recently a prompt was used, the likelier it is next, and nothing else matters. LRU is optimal."""
    random, new_keys = np.random.default_rng(seed), _key_source(first_key)
    stack, chains = [], []
    for depth in (random.pareto(0.6, num_requests) * 20).clip(0, 1e9).astype(int):
        chain = stack.pop(-1 - depth) if depth < len(stack) else new_keys(random.integers(4, 30))
        stack.append(chain)
        chains.append(chain)
    return chains


def uniform(num_requests, first_key=0, seed=0):
    """Prompts drawn at random, so that no policy can do better than another."""
    random, new_keys = np.random.default_rng(seed), _key_source(first_key)
    prompts = [new_keys(random.integers(4, 30)) for _ in range(500)]
    return [prompts[number] for number in random.integers(0, 500, num_requests)]


SHAPES = {shape.__name__: shape for shape in (chats, documents, loop, chats_with_scans, recency, uniform)}
