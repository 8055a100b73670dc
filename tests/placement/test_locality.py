"""Where blocks go in a full cache of several pools, and what that does to hits."""

import numpy as np
import pytest

from tests.eviction import workloads
from tests.placement.fleet import Fleet, sticky

POLICIES = ["lru", "adaptive"]
ROOT = [-3, -2, -1]


def chain(number, length):
    return [1000 * number + depth for depth in range(1, length + 1)]


def filled(num_pools=3, pool_blocks=200, **options):
    """Every node has written its pool over more than once."""
    fleet = Fleet([pool_blocks] * num_pools, **options)
    for number in range(num_pools * pool_blocks // 4):
        fleet.serve(chain(10_000 + number, 8), number % num_pools)
    assert fleet.counts["evicted"]
    return fleet


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("num_engines", [8, 4])
def test_conversations_read_from_their_own_node_and_hit_as_often_as_in_one_pool(policy, num_engines):
    chains = workloads.chats(3000)
    fleet, single = Fleet([500] * 8, policy), Fleet([4000], policy)
    sticky(chains, fleet, num_engines)
    sticky(chains, single, 1)
    assert single.counts["evicted"] > 4000
    assert fleet.counts["hits"] > 0.97 * single.counts["hits"]
    # With four engines, half of the cache is on no engine's node.
    assert fleet.counts["local"] > (0.9 if num_engines == 8 else 0.5) * fleet.counts["hits"]
    assert (fleet.index.table.pools["num_parts"][:8] > 450).all()
    fleet.check()


@pytest.mark.parametrize("policy", POLICIES)
def test_a_write_stays_on_its_node_with_every_ranks_parts(policy):
    fleet = filled(policy=policy, num_specs=4)
    for number in range(30):
        keys, node = chain(number, 12), number % 3
        for rank in range(4):
            # The later ranks run on other nodes.
            fleet.put(keys, (node + rank) % 3, specs=[rank])
        assert fleet.find(keys, is_use=False)["pool"].tolist() == [node] * 48
    fleet.check()


def test_a_write_goes_elsewhere_in_one_piece_rather_than_evict_what_is_far_warmer():
    fleet = Fleet([40, 40, 40])
    for number in range(20):
        fleet.put(chain(number, 4), 1 + number % 2)
    fleet.put(hot := chain(50, 40), 0)
    fleet.put(new := chain(51, 4), 0)
    assert fleet.pools_of(hot) == [0] * 40 and fleet.pools_of(new) == [1] * 4


def test_a_conversation_follows_its_reader_and_colder_blocks_make_way():
    fleet = Fleet([40, 40, 400])
    for number in range(1, 11):
        fleet.put(chain(number, 4), 0)
    for _ in range(200):
        fleet.put(chain(99, 1), 2)
    fleet.put(keys := chain(0, 10), 1)
    for _ in range(2):
        assert fleet.pools_of(keys) == [1] * 10
        fleet.serve(keys, 0)
        fleet.step(12)
    assert fleet.pools_of(keys) == [0] * 10
    assert fleet.balancer.num_moved_away == 10 and not fleet.counts["evicted"]
    assert fleet.pools_of(chain(1, 4)) == [2] * 4 and fleet.pools_of(chain(10, 4)) == [0] * 4
    fleet.check()


@pytest.mark.parametrize("num_reader_blocks", [4, 12])
def test_a_move_evicts_neither_within_another_groups_quota_nor_the_blocks_that_it_is_for(num_reader_blocks):
    fleet = Fleet([8, 8 + num_reader_blocks], quotas={"owner": 16, "reader": 100})
    for number in range(4):
        fleet.put(chain(number, 4), number // 2, group="owner")
    for number in range(10, 200):
        fleet.put(keys := chain(number, 4), 1, group="reader")
    for _ in range(3):
        assert fleet.serve(keys, 0, "reader") == 4
        fleet.step(12)
    assert all(len(fleet.pools_of(chain(number, 4), group="owner")) == 4 for number in range(4))
    assert fleet.pools_of(keys, group="reader") == [int(num_reader_blocks == 4)] * 4
    fleet.check()


def with_a_shared_root(**options):
    fleet = filled(**options)
    for number in range(60):
        fleet.serve(ROOT + chain(number, 5), number % 3)
    assert [fleet.pools_of(ROOT, node) for node in range(3)] == [[node] * 3 for node in range(3)]
    return fleet


@pytest.mark.parametrize("lost", range(3))
def test_a_shared_root_is_on_every_node_and_outlives_any_of_them(lost):
    fleet = with_a_shared_root(num_specs=2)
    fleet.lose(lost)
    hits = [len(fleet.pools_of(ROOT + chain(number, 5))) for number in range(48, 60)]
    assert hits == [3 if number % 3 == lost else 8 for number in range(48, 60)]
    fleet.check()


def test_a_removal_takes_every_copy():
    fleet = with_a_shared_root()
    fleet.index.drop_keys(fleet.index.catalog.named(""), np.array(ROOT))
    assert fleet.index.table.totals["num_spare_parts"][0] == 0
    assert [fleet.pools_of(ROOT, node) for node in range(3)] == [[]] * 3
    fleet.check()


def test_copies_that_are_no_longer_read_go_before_any_block():
    fleet = with_a_shared_root()
    for number in range(100, 160):
        fleet.serve(chain(number, 5), number % 3)
    assert len(fleet.pools_of(ROOT)) == 3 and fleet.index.table.totals["num_spare_parts"][0] == 0


def test_copies_count_towards_no_quota_and_never_keep_a_write_out():
    fleet = Fleet([10] * 3, quotas={"": 30})
    fleet.put(ROOT, 0)
    for number in range(30):
        fleet.serve(ROOT, number % 3)
    assert fleet.index.table.totals["num_spare_parts"][0] == 6
    assert not fleet.put(keys := ROOT + chain(0, 27), 0).num_unplaced
    assert len(fleet.pools_of(keys)) == 30


def test_a_write_keeps_out_of_the_pools_that_its_client_cannot_reach():
    fleet = filled()
    for number in range(100):
        assert 0 not in fleet.put(chain(number, 8), 0, avoided=[0]).rows["pool"]
    assert fleet.put(chain(100, 8), 0, avoided=[0, 1, 2]).num_unplaced == 8


@pytest.mark.parametrize("seed", range(6))
def test_the_totals_stay_true_under_random_calls(seed):
    rng = np.random.default_rng(seed)
    fleet = Fleet([30, 50, 20, 40], POLICIES[seed % 2], num_specs=2, quotas={"": None, "team": 40}, copy_requests=2)
    index, open_writes, pins = fleet.index, [], []
    for count in range(1500):
        group, node, action = ("", "team")[rng.integers(2)], int(rng.integers(-1, 4)), rng.random()
        keys, instance = (
            ROOT[: rng.integers(4)] + chain(rng.integers(25), rng.integers(1, 12)),
            index.catalog.named(group),
        )
        if action < 0.7:
            fleet.serve(keys, node, group)
        elif action < 0.8 and len(open_writes) < 4:
            open_writes.append((instance, fleet.begin(keys, node, group=group, specs=[rng.integers(2)]).rows))
        elif action < 0.9 and open_writes:
            (index.serve if rng.integers(3) else index.drop_generations)(*open_writes.pop(0))
        elif action < 0.93:
            index.drop_keys(instance, rng.choice(keys, 2))
        elif action < 0.96:
            index.drop_generations(instance, fleet.find(keys, node, group)[:1])
        elif len(pins) < 3:
            pins.append((instance, np.array(keys[-2:])))
            index.pin(*pins[-1], 1)
        else:
            index.pin(*pins.pop(0), -1)
        assert index.group_bytes(index.catalog.groups["team"].queue) <= 40 * fleet.block_bytes
        if count % 50 == 0:
            fleet.check()
    assert fleet.balancer.num_copied_to_readers > 20
    for pin in pins:
        index.pin(*pin, -1)
    for write in open_writes:
        index.serve(*write)
    fleet.step(20)
    while index.make_room(0, 1, 0) or index.make_room(index.catalog.groups["team"].queue, 1, 0):
        pass
    assert index.table.tree.totals["num_blocks"][0] == 0 and not index.table.pools["used_bytes"].any()
