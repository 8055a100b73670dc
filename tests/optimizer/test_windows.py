"""Models with windows and state: the simulator against plain Python, and against the manager's index."""

import random
from functools import partial

import numpy as np
import pytest

from kvcluster._index.eviction.policy import Policy
from kvcluster._optimizer.model.footprint import Footprint
from kvcluster._optimizer.simulate import SimulatedCache, simulate, simulated_hit_rate
from kvcluster._optimizer.simulated_curve import SimulatedCurve
from tests.eviction.policies import lru
from tests.eviction.workloads import BLOCK_SIZE, chats, packed
from tests.optimizer.test_simulation import random_chains
from tests.placement.fleet import NOTHING_SKIPPED, PART_BYTES, Fleet

# Each spec's window in blocks, or None for every block.
MODELS = {"state": (None, 1), "window": (None, 3), "both": (None, 1, 4), "no full attention": (2,)}


def footprint_of(windows):
    """Every part takes PART_BYTES."""
    per_token = PART_BYTES // BLOCK_SIZE
    sliding = tuple((window * BLOCK_SIZE + 1, per_token) for window in windows if window and window > 1)
    return Footprint(per_token * (None in windows), sliding, PART_BYTES * (1 in windows))


def needed(chain, windows):
    return {(key, spec) for spec, window in enumerate(windows) for key in chain[-(window or len(chain)) :]}


def plain_hits_and_parts(chains, windows):
    """With unlimited capacity."""
    stored, num_hits = set(), 0
    for chain in chains:
        hit = max(end for end in range(len(chain) + 1) if needed(chain[:end], windows) <= stored)
        shared = sum((key, 0) in stored for key in chain) if None in windows else 0
        stored |= needed(chain, windows) | needed(chain[:shared], windows)
        num_hits += hit
    return num_hits, len(stored)


def hit_rate_of_index(chains, windows, policy, num_parts):
    named = {str(spec): window for spec, window in enumerate(windows) if window}
    fleet, num_hits = Fleet([num_parts / len(windows)], policy, len(windows), windows=named), 0
    number = fleet.index.catalog.named("").number
    for keys in chains:
        shared, hit, _ = fleet.index.match_restorable(number, np.array(keys, np.int64), NOTHING_SKIPPED, 0)
        fleet.index.note_uses(shared[:hit])
        num_hits += hit
        if hit < len(keys):
            ends = sorted({len(shared) if None in windows else 0, len(keys)} - {0, hit})
            fleet.put(keys, 0, hit, ends=ends, may_decline=True)
    return num_hits / sum(map(len, chains))


@pytest.mark.parametrize("model", MODELS)
def test_hits_and_bytes_are_those_of_a_plain_set_of_parts(model):
    chains = random_chains(random.Random(0), 400, width=2, depth=8)
    workload = packed(chains)
    cache = SimulatedCache(lru, 1 << 40, workload.num_ids, footprint_of(MODELS[model]))
    num_hits, num_parts = plain_hits_and_parts(chains, MODELS[model])
    assert simulate(workload, cache) == num_hits / sum(map(len, chains))
    assert cache.used == num_parts * PART_BYTES


def test_evicting_an_end_frees_the_blocks_back_to_the_previous_one():
    cache = SimulatedCache(lru, 9 * PART_BYTES, 100, footprint_of(MODELS["state"]))
    for chain in ([1, 2], [1, 2, 3, 4, 5, 6], [7]):
        cache.write(np.array(chain, np.int32), BLOCK_SIZE)
    assert cache.used == (3 + 2) * PART_BYTES
    assert cache.look_up(np.arange(1, 7, dtype=np.int32), np.zeros(6, np.bool_), True, BLOCK_SIZE) == 2


@pytest.mark.parametrize("model", [*MODELS, "full attention"])
@pytest.mark.parametrize(("policy", "tolerance"), [("lru", 0.002), ("adaptive", 0.02)])
def test_a_full_cache_hits_as_the_managers_index_does(model, policy, tolerance):
    chains, windows = chats(2000), MODELS.get(model, (None,))
    num_parts = 900 if None in windows else 400
    simulated = simulated_hit_rate(packed(chains), partial(Policy, policy), num_parts, footprint_of(windows))
    assert 0.1 < simulated < SimulatedCurve(packed(chains), footprint_of(windows)).ceiling - 0.1
    assert simulated == pytest.approx(hit_rate_of_index(chains, windows, policy, num_parts), abs=tolerance)


def test_a_target_is_about_the_least_capacity_that_reaches_it():
    curve = SimulatedCurve(packed(chats(500)), footprint_of(MODELS["both"]))
    for percent in (50, 90, 100):
        capacity = curve.capacity_for(percent)
        assert curve.hit_rate(capacity) >= curve.ceiling * percent / 100 > curve.hit_rate(capacity * 9 // 10)
