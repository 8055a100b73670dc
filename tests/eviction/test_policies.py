"""What every policy promises, checked against plain Python under random calls."""

import math
import random

import numpy as np
import pytest

from kvcluster._core.kernels import kernel
from kvcluster._index import tree as trees
from kvcluster._index.eviction.policy import Policy
from kvcluster._index.eviction.victims import worth_in
from tests.eviction import workloads

POLICIES = ["lru", "adaptive"]


@kernel
def _add_chain(tree, queue, keys, num_bytes):
    chain = np.zeros(len(keys), np.int32)
    for position in range(len(keys)):
        block = trees.find_or_add(tree, queue + 1, queue, keys[position])
        chain[position] = block
        tree.blocks[block].num_bytes = num_bytes
        if position:
            trees.attach(tree, block, chain[position - 1] + 0)
    return chain


@kernel
def _add_holds(tree, blocks, change):
    for block in blocks:
        trees.add_holds(tree, np.int64(block), change)


@kernel
def _worth(policy, queue):
    return worth_in(policy, queue, 0, 0)


def ids(blocks):
    return np.array(list(blocks), np.int32)


class Harness:
    """Drives a policy as the manager does, and checks each victim. Queue q's blocks take q + 1 bytes."""

    def __init__(self, policy, capacity=None):
        self.tree = trees.new_tree(1 << 16)
        self.policy = Policy(policy, self.tree) if isinstance(policy, str) else policy(self.tree)
        self.capacity = capacity
        # Live blocks, least recently used first.
        self.live = {}
        self.parents = {}
        self.holds = self.tree.blocks["num_holds"]

    def find(self, keys, queue=0):
        found = trees.find_all(self.tree, queue + 1, np.array(keys, np.int64)).tolist()
        return [block if block in self.live else 0 for block in found]

    def num_hits(self, keys, queue=0):
        return [*self.find(keys, queue), 0].index(0)

    def look_up(self, keys, queue=0, is_prefix_match=True):
        chain = self.find(keys[: self.num_hits(keys, queue)] if is_prefix_match else keys, queue)
        self.policy.on_lookup(ids(chain))
        self._touch(chain, queue)
        return len(chain)

    def write(self, keys, queue=0, finish=True):
        chain = _add_chain(self.tree, queue, np.array(keys, np.int64), queue + 1).tolist()
        added = [block for block in dict.fromkeys(chain) if block not in self.live]
        _add_holds(self.tree, ids(added), 1)
        self.parents |= {block: int(self.tree.blocks["parent"][block]) for block in chain}
        self.policy.on_write(ids(chain))
        self._touch(chain, queue)
        while self.capacity and len(self.live) > self.capacity and self.evict(queue, 0, len(self.live) - self.capacity):
            pass
        if finish:
            self.release(added)
        return added

    def load(self, keys, queue=0):
        chain = _add_chain(self.tree, queue, np.array(keys, np.int64), queue + 1).tolist()
        self.parents |= {block: int(self.tree.blocks["parent"][block]) for block in chain}
        added = [block for block in dict.fromkeys(chain) if block not in self.live]
        self.policy.on_load(ids(added))
        self._touch(added[::-1], queue)

    def release(self, blocks):
        _add_holds(self.tree, ids(blocks), -1)
        self.policy.on_release(ids(blocks))

    def remove(self, blocks):
        self.policy.forget(ids(blocks), False)
        self._depart(blocks)

    def worth(self, queue):
        return _worth(self.policy.arrays, queue)

    def evictable(self, queue):
        with_children = set(self.parents.values())
        return [b for b, q in self.live.items() if q == queue and b not in with_children and not self.holds[b]]

    def evict(self, queue, num_bytes, num_blocks):
        victims = self.policy.evict(queue, 0, num_bytes, num_blocks, math.inf, False).tolist()
        assert len(victims) <= max(num_blocks, math.ceil(num_bytes / (queue + 1)))
        assert victims or not self.evictable(queue)
        assert all(self.live[victim] == queue and not self.holds[victim] for victim in victims)
        self._depart(victims)
        assert set(victims).isdisjoint(self.parents.values())
        return victims

    def _touch(self, chain, queue):
        for block in filter(None, reversed(chain)):
            self.live.pop(block, None)
            self.live[block] = queue

    def _depart(self, blocks):
        trees.delete(self.tree, ids(blocks))
        for block in blocks:
            del self.live[block], self.parents[block]

    def run(self, chains):
        for chain in chains:
            if self.look_up(chain) < len(chain):
                self.write(chain)
        return self


def has_learned(harness):
    return bool(harness.policy.state["has_learned"][0])


def trained(policy, capacity=400):
    """A full cache whose traffic has taught that new prompts are worthless."""
    harness = Harness(policy, capacity).run(workloads.documents(1200))
    assert policy == "lru" or has_learned(harness)
    return harness


def random_chain(generator, disorder=0.05):
    """A path in a small tree, and sometimes keys that repeat or stand in another order."""
    if generator.random() < disorder:
        return generator.choices(range(1, 40), k=generator.randint(1, 6))
    path = [generator.randint(1, 30)]
    for _ in range(generator.randint(0, 7)):
        path.append(path[-1] * 31 + generator.choice([0, 0, 0, 1, 2]))
    return path


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("policy", [*POLICIES, lambda tree: Policy("adaptive", tree, min_history=64)])
def test_random_calls_never_lose_a_block_or_evict_one_that_must_stay(policy, seed):
    generator, harness, open_writes = random.Random(seed), Harness(policy, 150), []
    for _ in range(2500):
        action, queue, chain = generator.random(), generator.randrange(3), random_chain(generator)
        if action < 0.3:
            harness.look_up(chain, queue, is_prefix_match=generator.random() < 0.8)
        elif action < 0.7:
            harness.write(chain, queue)
        elif action < 0.78:
            open_writes.append(harness.write(chain, queue, finish=False))
        elif action < 0.88 and open_writes:
            harness.release(open_writes.pop(generator.randrange(len(open_writes))))
        elif action < 0.92:
            harness.remove(
                [block for block in set(harness.find(chain[1:3], queue)) if block and not harness.holds[block]]
            )
        elif action < 0.95:
            harness.load(chain, queue)
        else:
            harness.evict(queue, generator.randint(1, 20), generator.randint(0, 5))
    assert policy == "lru" or has_learned(harness)
    for blocks in open_writes:
        harness.release(blocks)
    for queue in range(3):
        while harness.evict(queue, 0, 50):
            pass
        assert harness.worth(queue) == math.inf
    assert not harness.live
    assert harness.tree.totals["num_blocks"][0] == 0
    if policy != "lru":
        waiting, history = harness.policy.state["waiting"][0], harness.policy.arrays.history
        assert waiting.min() >= 0
        assert waiting.sum() == history["weight"][history["num_uses"] > 0].sum()


@pytest.mark.parametrize("policy", POLICIES)
def test_victims_are_the_least_recently_used_until_there_is_something_to_learn(policy):
    for seed in range(10):
        generator, harness = random.Random(seed), Harness(policy)
        for _ in range(60):
            chain = random_chain(generator, disorder=0)
            generator.choice([harness.look_up, harness.write])(chain)
        while harness.live:
            expected = harness.evictable(0)[0]
            assert harness.evict(0, 1, 0) == [expected]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_stream_without_reuse_is_evicted_in_order(policy):
    harness = Harness(policy, 100)
    chains = [list(range(20 * number, 20 * number + 1 + number % 9)) for number in range(500)]
    for chain in chains:
        harness.write(chain)
        assert harness.look_up(chain) == len(chain)
    hits = [harness.num_hits(chain) == len(chain) for chain in chains]
    assert hits == sorted(hits)


@pytest.mark.parametrize("policy", POLICIES)
def test_an_old_prefix_that_is_looked_up_outlasts_half_a_cache_of_writes(policy):
    harness, prefix = trained(policy), list(range(-8, 0))
    harness.write(prefix)
    assert harness.look_up(prefix) == 8
    harness.look_up(workloads.documents(1)[0])
    for number in range(25):
        harness.write([(1 << 40) + 8 * number + position for position in range(8)])
    assert harness.num_hits(prefix) == 8


@pytest.mark.parametrize("policy", POLICIES)
def test_every_hit_of_a_burst_of_look_ups_survives_the_next_write(policy):
    harness = trained(policy)
    promised = {}
    for chain in workloads.documents(1200):
        if sum(promised.values()) < 250:
            promised[tuple(chain[: harness.num_hits(chain)])] = harness.look_up(chain)
    harness.write(list(range(-20, 0)))
    assert all(harness.num_hits(list(chain)) == num_hits for chain, num_hits in promised.items())


@pytest.mark.parametrize("policy", POLICIES)
def test_a_worthless_write_is_readable_even_after_another_small_one(policy):
    harness = trained(policy)
    for number in range(1, 200):
        chain = [-10 * number - position for position in range(5)]
        harness.write(chain)
        harness.write([(1 << 40) + number])
        assert harness.num_hits(chain) == 5


@pytest.mark.parametrize("policy", POLICIES)
def test_an_idle_queue_is_worth_less_than_a_busy_one(policy):
    harness = Harness(policy)
    harness.write([1, 2], queue=1)
    harness.write([1, 2], queue=0)
    assert harness.worth(1) < harness.worth(0) < harness.worth(2) == math.inf


@pytest.mark.parametrize("policy", POLICIES)
def test_loaded_blocks_go_oldest_first(policy):
    harness = Harness(policy)
    blocks = [int(_add_chain(harness.tree, 0, np.array([key]), 1)[0]) for key in range(5)]
    harness.policy.on_load(ids(blocks))
    assert harness.policy.evict(0, 0, 0, 5, math.inf, False).tolist() == blocks


def test_the_calls_of_one_request_count_as_one_use():
    harness, first, second = Harness("adaptive"), [1, 2, 3, 4], [1, 2, 3, 4, 5, 6]
    other_keys = iter(range(100, 1000))

    def request(chain):
        for _ in range(3):
            harness.look_up(chain)
        for stop in (len(chain) - 1, len(chain), len(chain)):
            harness.write([next(other_keys)])
            harness.write(chain[:stop])
        return harness.policy.links["num_uses"][harness.find(chain)].tolist()

    assert request(first) == [1] * 4
    assert request(second) == [2] * 6
    for _ in range(100):
        harness.write([next(other_keys)])
    assert request(second) == [3] * 6


def test_stamps_may_wrap():
    def late_policy(tree):
        policy = Policy("adaptive", tree)
        policy.state["now"] = (1 << 32) - 600
        return policy

    harness = trained(late_policy)
    waiting = harness.policy.state["waiting"][0]
    assert waiting.min() >= 0
    assert waiting[48:].sum() == 0
