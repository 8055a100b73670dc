"""A manager over a long life: what its terms use up and leave behind, and what it must not do while it serves."""

import gc
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np

from kvcluster._core.records import GENERATION_EPOCH_SHIFT
from kvcluster._manager.pools.connections import PoolConnections
from tests.client.support import assert_gets
from tests.harness import LocalCluster, blocks_for, wait_until

# In a process of its own, since other tests would have loaded the kernels.
SERVE_AND_LIST_NEW_KERNELS = """
import sys
import numpy as np
from numba.core.dispatcher import Dispatcher
from tests.harness import LocalCluster, blocks_for, wait_until

def loaded():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("kvcluster.")]
    kernels = {value for module in modules for value in vars(module).values() if isinstance(value, Dispatcher)}
    return {(kernel.py_func.__qualname__, types) for kernel in kernels for types in kernel.signatures}

settings = {"groups": {"other": {"quota_bytes": 1 << 18}}, "disk_path": sys.argv[1], "disk_bytes": 2 << 20}
with LocalCluster(memory_bytes=1 << 20, policy="adaptive", num_managers=2, **settings) as cluster:
    caches = [cluster.cache("near", 8192), cluster.cache("far", 8192, group="other", shared_memory=False)]
    before = loaded()
    for first in range(0, 800, 40):
        for cache in caches:
            keys = np.arange(first, first + 20 + first % 80 // 2)
            cache.put(keys, blocks_for(keys, 8192))
            cache.get(np.arange(max(0, first - 160), first), np.zeros((160, 8192), np.uint8))
    assert cluster.status().groups[0].num_evicted_blocks
    caches[0].pin(keys, 60)
    cluster.admin.hand_over()
    wait_until(lambda: any(manager.is_warm for manager in cluster.status().managers))
    cluster.stub.get_cache_meta_detail("", "near", keys)
    cluster.stub.remove_cache("", "near", keys)
    cluster.stub.trim_cache(instance_id="near")
    cluster.admin.remove_instance("far")
    print(sorted(name for name, _ in loaded() - before))
"""


def test_no_kernel_is_first_loaded_while_serving(tmp_path):
    command = [sys.executable, "-c", SERVE_AND_LIST_NEW_KERNELS, str(tmp_path)]
    assert subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True) == "[]\n"


def test_a_term_ends_before_its_generations_do_and_its_index_is_freed():
    with LocalCluster() as cluster:
        cache, epoch = cluster.cache(), cluster.status().leader.epoch
        cache.put([1], blocks_for([1], 4096))
        index = weakref.ref(cluster.managers[0]._manager.term.index)
        gc.disable()
        try:
            index().next_generation = ((epoch + 1) << GENERATION_EPOCH_SHIFT) - 1000
            wait_until(lambda: index() is None)
        finally:
            gc.enable()
        assert cluster.status().leader.epoch > epoch
        cluster.wait_for_pools()
        assert_gets(cache, [1])


def test_a_standby_that_starts_late_gets_warm_and_then_serves_every_block_without_a_scan(monkeypatch):
    keys = np.arange(70_000)
    with LocalCluster(num_managers=2, memory_bytes=8 << 20, max_blocks=len(keys), policy="adaptive") as cluster:
        cache = cluster.cache(block_bytes=8)
        assert cache.put(keys, blocks_for(keys, 8)).num_stored == len(keys)
        cluster.start_manager(cluster.crash_leader())
        wait_until(lambda: any(manager.is_warm for manager in cluster.status().managers))
        scanned, begin_scan = [], PoolConnections.begin_scan
        monkeypatch.setattr(PoolConnections, "begin_scan", lambda *given: scanned.append(given) or begin_scan(*given))
        cluster.crash_leader()
        out = np.zeros((len(keys), 8), np.uint8)
        assert cache.get(keys, out) == len(keys) and (out == blocks_for(keys, 8)).all()
        assert not scanned
