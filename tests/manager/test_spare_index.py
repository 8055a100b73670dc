import numpy as np
import psutil
import pytest

from kvcluster import Config
from kvcluster._manager.index import Index
from kvcluster._manager.spare_index import SpareIndex
from tests.harness import LocalCluster, blocks_for, wait_until


@pytest.mark.parametrize("policy", ["lru", "adaptive"])
def test_it_takes_the_memory_that_the_leader_has_and_no_more(policy):
    spare, process = SpareIndex(Config(policy=policy)), psutil.Process()
    before_bytes = process.memory_info().rss
    for _ in range(200):
        spare.grow_towards(1_000_000)
    assert 70 <= (process.memory_info().rss - before_bytes) / 1_000_000 <= 130
    assert Index(spare.take()).num_parts == 0


def test_a_standby_that_has_prepared_serves_every_block():
    keys = np.arange(70_000)
    with LocalCluster(num_managers=2, memory_bytes=8 << 20, max_blocks=len(keys), policy="adaptive") as cluster:
        cache = cluster.cache(block_bytes=8)
        assert cache.put(keys, blocks_for(keys, 8)).num_stored == len(keys)
        wait_until(lambda: any(each._manager._spare._num_ready >= 1 << 15 for each in cluster.managers.values()))
        cluster.crash_leader()
        out = np.zeros((len(keys), 8), np.uint8)
        assert cache.get(keys, out) == len(keys) and (out == blocks_for(keys, 8)).all()
