"""Writes that the policy may decline, on the manager's index."""

import numpy as np
import pytest

from tests.eviction.workloads import chats, documents
from tests.placement.fleet import Fleet, sticky

CAPACITY = 600
# Popular documents fill the cache, and a long prompt that nobody has seen is worth less than any of them.
TRAINING = [
    chain if number % 3 else list(range(10**6 + 100 * number, 10**6 + 100 * number + 40))
    for number, chain in enumerate(documents(900))
]
NEW = list(range(-40, 0))


def trained(policy="adaptive", pool_blocks=(CAPACITY,), group="", **options):
    fleet = Fleet(pool_blocks, policy, **options)
    for number, chain in enumerate(TRAINING):
        fleet.serve(chain, number % len(pool_blocks), group)
    return fleet


def save(fleet, keys, offset=0, **options):
    """How many blocks were written, and how many declined."""
    allocation = fleet.put(keys, 0, offset, may_decline=True, **options)
    assert allocation.num_unplaced == 0
    return len(set(allocation.rows["position"])), allocation.last.num_declined


def cached(fleet, keys, group=""):
    return len(fleet.pools_of(keys, group=group))


@pytest.mark.parametrize(
    "options", [{}, {"pool_blocks": [CAPACITY // 4] * 4}, {"pool_blocks": [10**5], "quotas": {"": CAPACITY}}]
)
def test_a_declined_write_evicts_nothing_and_a_plain_one_is_taken(options):
    fleet = trained(**options)
    num_evicted, num_parts = fleet.counts["evicted"], fleet.index.num_parts
    long_prompt = [*NEW, *range(-200, -160)]
    allocation = fleet.begin(long_prompt, 0, may_decline=True)
    assert (len(allocation.rows), allocation.last.num_declined) == (0, 80)
    assert (fleet.counts["evicted"], fleet.index.num_parts) == (num_evicted, num_parts)
    fleet.put(long_prompt, 0)
    assert cached(fleet, long_prompt) == 80
    fleet.check()


def test_lru_and_a_cache_with_room_decline_nothing():
    assert trained("lru").counts["declined"] == trained(pool_blocks=[10**5]).counts["declined"] == 0
    fleet = trained()
    fleet.index.set_limit(0, (CAPACITY + len(NEW)) * fleet.block_bytes)
    assert save(fleet, NEW) == (40, 0)


def test_a_group_within_its_quota_takes_its_space_from_one_without():
    fleet = trained(quotas={"": None, "claimant": 100})
    assert save(fleet, NEW) == (0, 40)
    assert save(fleet, NEW, group="claimant") == (40, 0)


def test_a_pinned_prefix_is_taken_and_only_what_follows_it_is_judged():
    fleet = trained()
    fleet.index.pin(fleet.index.catalog.named(""), np.array(NEW[:4]), 1)
    assert save(fleet, NEW) == (4, 36)
    assert cached(fleet, NEW) == 4
    fleet.check()


def test_a_prefix_that_keeps_coming_back_is_taken():
    fleet, num_hits = trained(), []
    for number, chain in enumerate(TRAINING[:60]):
        if number % 10 == 0:
            num_hits.append(fleet.serve(NEW, 0))
        fleet.serve(chain, 0)
    assert num_hits[:2] == [0, 0] and num_hits[-2:] == [40, 40]


def test_a_new_workload_is_not_locked_out():
    fleet, chains = trained(), documents(900, first_key=1 << 40, seed=1)
    plain = Fleet([CAPACITY])
    assert sum(fleet.serve(chain, 0) for chain in chains) > sum(plain.serve(chain, 0) for chain in chains)


def test_the_promises_of_an_idle_group_do_not_lock_another_out():
    fleet = trained(quotas={"": None, "other": None})
    for chain in TRAINING:
        fleet.find(chain)
    chains = documents(900, first_key=1 << 40, seed=1)
    plain = Fleet([CAPACITY])
    assert sum(fleet.serve(chain, 0, "other") for chain in chains) > 0.8 * sum(
        plain.serve(chain, 0) for chain in chains
    )


def test_a_chunk_is_not_stored_behind_a_declined_one_even_once_there_is_room():
    fleet, keys = trained(), [*NEW, *range(-200, -190)]
    assert save(fleet, keys[:40]) == (0, 40)
    fleet.index.set_limit(0, 2 * CAPACITY * fleet.block_bytes)
    assert (save(fleet, keys[:45], 40), save(fleet, keys, 45)) == ((0, 5), (0, 5))
    assert save(fleet, keys) == (50, 0)
    fleet.check()


def test_the_chunks_behind_a_stored_one_are_taken():
    fleet = trained()
    fleet.put(NEW[:1], 0)
    assert save(fleet, NEW, 1) == (39, 0)


def test_ranks_follow_the_first_in_any_order_of_their_chunks():
    """Some requests are saved twice at once, as by two replicas."""
    fleet, random = trained(num_specs=3), np.random.default_rng(0)
    tree, instance = fleet.index.table.tree, fleet.index.catalog.named("")
    num_declined = fleet.counts["declined"]
    for chain in TRAINING[:300] + [[-key for key in chain] for chain in TRAINING[:300]]:
        start = len(fleet.find(chain)) // 3
        if start == len(chain):
            continue
        cuts = [start, *range(start + 35, len(chain), 35), len(chain)]
        num_saves = 1 + (random.random() < 0.2)
        done, declined = [0] * (3 * num_saves), [0] * (3 * num_saves)
        for writer in random.permutation(np.repeat(np.arange(len(done)), len(cuts) - 1)):
            first, stop = cuts[done[writer]], cuts[done[writer] + 1]
            declined[writer] += save(fleet, chain[:stop], first, specs=[writer % 3])[1]
            done[writer] += 1
        num_specs = tree.blocks["num_serving_specs"][fleet.index.find(instance, np.array(chain))].tolist()
        assert num_saves > 1 or len(set(declined)) == 1
        assert (np.diff(np.sign(num_specs)) <= 0).all()
    assert fleet.counts["declined"] > num_declined + 1000
    fleet.check()


def test_a_write_of_several_slices_is_declined_whole():
    fleet = trained(num_specs=256, pool_blocks=[200])
    assert save(fleet, NEW) == (0, 40)
    assert save(fleet, [*NEW, -100], 40) == (0, 1)
    fleet.check()


def test_eight_pools_write_less_and_lose_no_hits():
    counts = []
    for may_decline in (False, True):
        fleet = Fleet([100] * 8, "adaptive")
        sticky(chats(3000), fleet, 8, may_decline)
        counts.append(fleet.counts)
    assert counts[1]["hits"] > 0.98 * counts[0]["hits"]
    assert counts[1]["written"] < 0.8 * counts[0]["written"]
