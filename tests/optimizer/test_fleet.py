"""The simulated fleet, against the simulation of one cache and on generated chats."""

import numpy as np
import pytest

from kvcluster._optimizer.fleet import ROUTINGS, Fleet, simulate_fleet
from kvcluster._optimizer.simulate import cache_for, simulated_hit_rate
from kvcluster._optimizer.traces import Request
from kvcluster._optimizer.workload import pack
from tests.eviction.policies import lru
from tests.eviction.workloads import BLOCK_SIZE, chats, packed


@pytest.fixture(scope="module")
def workload():
    return packed(chats(1500))


def run(workload, routing, num_replicas, own_blocks, capacity_blocks, concurrency=8):
    fleet = Fleet(num_replicas, own_blocks * BLOCK_SIZE, concurrency)
    return simulate_fleet(workload, fleet, routing, cache_for(workload, lru, capacity_blocks))


@pytest.mark.parametrize("routing", ROUTINGS)
def test_one_replica_alone_is_lru_and_so_is_a_cluster_alone(workload, routing):
    expected = simulated_hit_rate(workload, lru, 300)
    alone, shared = run(workload, routing, 1, 300, 0), run(workload, routing, 4, 0, 300)
    assert 0 < expected == alone.own_hit_rate == shared.cluster_hit_rate
    assert alone.cluster_hit_rate == shared.own_hit_rate == 0
    assert alone.computed_share == shared.computed_share == pytest.approx(1 - expected)


def test_round_robin_gives_each_replica_its_share_of_the_trace():
    chains = list(chats(600))
    shares = [packed(chains[replica::3]) for replica in range(3)]
    hit_tokens = sum(simulated_hit_rate(share, lru, 200) * share.num_tokens for share in shares)
    outcome = run(packed(chains), "round-robin", 3, 200, 0)
    assert (outcome.own_hit_rate, outcome.peak_requests) == (pytest.approx(hit_tokens / packed(chains).num_tokens), 1)


@pytest.mark.parametrize("concurrency", [1, 8, 32])
def test_our_router_keeps_conversations_together_and_the_load_even(workload, concurrency):
    blind, sticky, ours = (run(workload, routing, 4, 400, 0, concurrency) for routing in ROUTINGS)
    assert ours.computed_share < 1.02 * sticky.computed_share < blind.computed_share
    assert ours.mean_first_token_s < blind.mean_first_token_s
    assert max(ours.peak_computed, ours.peak_requests) < 1.25


def test_requests_queue_behind_each_other():
    workload = pack(Request(np.array([key]), 25_000, 25_000) for key in range(4))
    outcome = simulate_fleet(workload, Fleet(1, 0, 2), "sticky", cache_for(workload, lru, 0))
    assert outcome.mean_first_token_s == (1 + 2 + 2 + 2) / 4


def test_a_write_that_is_recorded_apart_reaches_the_replica_that_served_its_prompt():
    def query(*keys):
        return Request(np.array(keys), len(keys) * BLOCK_SIZE, BLOCK_SIZE, num_written=0)

    answer = Request(np.array([1, 2, 3]), 0, BLOCK_SIZE, is_query=False)
    outcome = run(pack([query(9), query(1, 2), answer, query(1, 2, 3), query(1, 2, 3)]), "round-robin", 2, 10, 10)
    assert (outcome.own_hit_rate, outcome.cluster_hit_rate) == (3 / 9, 3 / 9)
