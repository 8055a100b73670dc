"""A pool that returns with another size."""

import contextlib
import gc
import os
from pathlib import Path

import numpy as np
import pytest

from kvcluster import KVClusterError
from tests.harness import LocalCluster, blocks_for, wait_until

BLOCK_BYTES = 4000
CHAINS = np.arange(1, 201).reshape(4, 50)


def fill(cluster):
    cache = cluster.cache(block_bytes=BLOCK_BYTES, timeout_s=20)
    for keys in CHAINS:
        assert cache.put(keys, blocks_for(keys, BLOCK_BYTES)).num_stored == len(keys)
    return cache


def get(cache, keys):
    out = np.zeros((len(keys), BLOCK_BYTES), np.uint8)
    num_hits = cache.get(keys, out)
    assert np.array_equal(out[:num_hits], blocks_for(keys, BLOCK_BYTES)[:num_hits])
    return num_hits


def restart(cluster, memory_bytes):
    cluster.pools.pop(0).abandon(memory_bytes)
    cluster.start_pool(0, memory_bytes)
    wait_until(lambda: [(p.state, p.memory_bytes) for p in cluster.status().pools] == [("serving", memory_bytes)])


def test_a_larger_arena_has_every_block_and_takes_more():
    with LocalCluster(memory_bytes=1 << 20) as cluster:
        cache = fill(cluster)
        restart(cluster, 4 << 20)
        more = np.arange(1000, 1800)
        assert cache.put(more, blocks_for(more, BLOCK_BYTES)).num_stored == len(more)
        assert [get(cache, keys) for keys in (*CHAINS, more)] == [50, 50, 50, 50, 800]
        assert len(list(Path(cluster.config.shm_path).glob(f"kvcluster-{cluster.config.name}-*"))) == 1


def test_a_smaller_arena_keeps_what_was_read_then_the_newest_and_only_whole_prefixes():
    with LocalCluster(memory_bytes=1 << 20) as cluster:
        cache = fill(cluster)
        assert get(cache, CHAINS[0][:30]) == 30
        restart(cluster, 100 * 4032)
        assert [get(cache, keys) for keys in CHAINS] == [30, 0, 20, 50]
        assert cluster.status().pools[0].num_blocks == 100


@pytest.mark.parametrize("memory_bytes", [128 << 10, 2 << 20])
def test_with_a_disk_tier_every_block_stays(tmp_path, memory_bytes):
    with LocalCluster(memory_bytes=512 << 10, disk_path=str(tmp_path), disk_bytes=8 << 20) as cluster:
        cache = fill(cluster)
        restart(cluster, memory_bytes)
        assert [get(cache, keys) for keys in CHAINS] == [50] * 4


def test_a_size_that_does_not_fit_leaves_the_arena_as_it_was():
    with LocalCluster(memory_bytes=1 << 20) as cluster:
        cache, usage = fill(cluster), os.statvfs(cluster.config.shm_path)
        cluster.crash_pool(0)
        with pytest.raises(KVClusterError, match="beside its present arena"):
            cluster.start_pool(0, 2 * usage.f_blocks * usage.f_frsize)
        cluster.start_pool(0)
        wait_until(lambda: [get(cache, keys) for keys in CHAINS] == [50] * 4)


@pytest.mark.parametrize("next_memory_bytes", [1 << 20, 2 << 20])
@pytest.mark.parametrize("is_step_taken", [False, True])
@pytest.mark.parametrize("step", ["link", "replace"])
def test_a_crash_while_the_new_arena_gets_its_name_loses_nothing(monkeypatch, step, is_step_taken, next_memory_bytes):
    real_step = getattr(os, step)

    def crash(source, target, **options):
        if is_step_taken:
            real_step(source, target, **options)
        raise SystemExit

    with LocalCluster(memory_bytes=1 << 20) as cluster:
        cache = fill(cluster)
        cluster.crash_pool(0)
        with monkeypatch.context() as patch, contextlib.suppress(SystemExit):
            patch.setattr(os, step, crash)
            cluster.start_pool(0, 2 << 20)
        gc.collect()  # The end of the process would unlock the arenas.
        cluster.start_pool(0, next_memory_bytes)
        wait_until(lambda: [pool.state for pool in cluster.status().pools] == ["serving"])
        assert [get(cache, keys) for keys in CHAINS] == [50] * 4
        assert len(list(Path(cluster.config.shm_path).glob(f"kvcluster-{cluster.config.name}-*"))) == 1
