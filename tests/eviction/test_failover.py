"""The hit rate after a failover, against that of a leader that stays. It runs on the simulated world."""

import numpy as np
import pytest

from tests.eviction.workloads import loop
from tests.simulation.client import SPECS
from tests.simulation.world import World

_BLOCK_BYTES = SPECS["one"]["kv"]
_PAUSE_S = 0.01


def restart_standby(world):
    next(process for process in world.running("manager") if process is not world.leader).kill()
    world.start_missing()


def kill_leader(world):
    world.leader.kill()


def replace_both(world):
    """As `up --apply` does."""
    restart_standby(world)
    world.run_for(1.5)
    kill_leader(world)


def kill_both(world):
    for process in world.running("manager"):
        process.kill()
    world.start_missing()


def hit_rate_after(fault, before, after, num_blocks, policy, may_decline):
    with World(num_hosts=1, memory_bytes=num_blocks * _BLOCK_BYTES, policy=policy, inline_bytes=1 << 20) as world:
        client = world.client()
        client.open_cache("one")
        cache = client.caches["one"]

        def serve(chains):
            num_hits = 0
            for chain in chains:
                num_hits += cache.match(chain)
                cache.put(chain, np.zeros((len(chain), _BLOCK_BYTES), np.uint8), may_decline=may_decline)
                client.process.sleep(_PAUSE_S)
            return num_hits / sum(map(len, chains))

        world.wait_for(client.begin(serve, before), timeout_s=600)
        fault(world)
        world.wait_for(world.is_whole)
        return world.wait_for(client.begin(serve, after), timeout_s=600)[0]


@pytest.mark.parametrize("may_decline", [False, True])
def test_a_standby_keeps_the_hit_rate_and_one_that_starts_late_keeps_what_was_learned(may_decline):
    chains = loop(1500)
    undisturbed, warm, late, cold = (
        hit_rate_after(fault, chains[:1000], chains[1000:], 2000, "adaptive", may_decline)
        for fault in (lambda world: None, kill_leader, replace_both, kill_both)
    )
    assert warm > 0.9 * undisturbed
    assert late > cold + 0.1 * undisturbed


def test_a_standby_keeps_the_order_of_use():
    with World(num_hosts=1, memory_bytes=16 * _BLOCK_BYTES) as world:
        client = world.client()
        for key in range(16):
            client.put("one", [key])
        world.run_for(1.0)
        assert client.match("one", [1]) + client.match("one", [0]) == 2
        world.run_for(0.5)
        kill_leader(world)
        assert client.put("one", range(100, 115)).num_stored == 15
        assert [key for key in range(16) if client.match("one", [key])] == [0]
