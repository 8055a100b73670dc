"""A fault of the cluster is a counted miss, and never a wrong byte."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from kvcluster._pool.memory.adoption import own_arena
from tests.client.support import assert_gets
from tests.harness import LocalCluster, blocks_for, wait_until


def arena_path(cluster):
    (path,) = Path(cluster.config.shm_path).glob(f"kvcluster-{cluster.config.name}-*.arena")
    return path


def damage(cluster, block):
    with arena_path(cluster).open("r+b") as file:
        file.seek(file.read().index(block.tobytes()) + len(block) - 1)
        file.write(bytes([block[-1] ^ 1]))


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_damaged_block_is_a_miss_and_only_its_location_is_cleared(shared_memory, caplog):
    with LocalCluster() as cluster:
        cache, keys = cluster.cache(specs={"a": 512, "b": 512}, shared_memory=shared_memory), [1, 2, 3]
        blocks = {"a": blocks_for(keys, 512), "b": blocks_for([4, 5, 6], 512)}
        out = {spec: np.zeros_like(rows) for spec, rows in blocks.items()}
        for spec, rows in blocks.items():
            cache.put(keys, {spec: rows})
        damage(cluster, blocks["b"][1])
        assert cache.get(keys, out) == 1
        assert (cache.counters.num_faults, cache.counters.num_failed_reads) == (1, 1)
        assert "checksum" in caplog.text
        assert cache.put(keys, {"a": blocks["a"]}) == (0, 3, 0)
        assert cache.put(keys, blocks) == (1, 2, 0)
        assert cache.get(keys, out) == 3
        assert all(np.array_equal(out[spec], blocks[spec]) for spec in blocks)


@pytest.mark.parametrize("other", ["another pool's arena", "a short file", "a folder", "a link"])
def test_another_file_at_the_arenas_path_is_left_alone(other, tmp_path):
    with LocalCluster(memory_bytes=1 << 20, shm_path=str(tmp_path)) as cluster:
        path, moved = arena_path(cluster), tmp_path / "moved"
        path.rename(moved)
        if other == "a folder":
            path.mkdir()
        elif other == "a link":
            path.symlink_to(moved)
        elif other == "a short file":
            path.write_bytes(b"kvcarena")
        else:
            own_arena(cluster.run, "elsewhere", 1 << 20).path.rename(path)
        cache, keys = cluster.cache(stub=cluster.connect()), range(64)
        assert cache.put(keys, blocks_for(keys, 4096)) == (64, 0, 0)
        assert_gets(cache, keys)
        assert (cache.counters.mapped_bytes, cache.counters.num_faults) == (0, 0)
        (path.rmdir if path.is_dir() else path.unlink)()


def test_an_outage_is_misses_and_the_cache_recovers_by_itself():
    with LocalCluster() as cluster:
        old, blocks = cluster.cache(timeout_s=0.3), blocks_for([1], 4096)
        cluster.cache().put([1], blocks)
        cluster.crash_leader()
        new = cluster.cache("made during the outage", timeout_s=0.3)
        for cache in (old, new):
            out = np.zeros_like(blocks)
            assert (cache.match([1]), cache.get([1], out), cache.locate([1])) == (0, 0, {})
            assert (cache.put([2], blocks), cache.pin([1], 1), cache.unpin([1])) == ((0, 0, 1), False, False)
            assert cache.counters.num_faults == 6
        cluster.start_manager(0)
        wait_until(lambda: old.match([1]))
        wait_until(lambda: new.put([1], blocks).num_stored)
        assert_gets(cluster.cache(), [1])


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_pool_that_restarts_has_its_blocks(shared_memory):
    with LocalCluster() as cluster:
        cache, keys = cluster.cache(shared_memory=shared_memory), range(64)
        cache.put(keys, blocks_for(keys, 4096))
        cluster.crash_pool(0)
        wait_until(lambda: cache.get(keys, np.zeros((64, 4096), np.uint8)) == 0)
        assert cache.put([99], blocks_for([99], 4096)) == (0, 0, 1)
        cluster.start_pool(0)
        cluster.wait_for_pools()
        assert_gets(cache, keys)


def test_a_cache_registers_again_unless_its_id_has_another_model(cluster, name):
    cache, blocks = cluster.cache(name), blocks_for([1], 4096)
    cache.put([1], blocks_for([2], 4096))
    cluster.admin.remove_instance(name)
    assert (cache.match([1]), cache.put([1], blocks), cache.counters.num_faults) == (0, (1, 0, 0), 0)
    assert_gets(cache, [1])
    cluster.admin.remove_instance(name)
    cluster.cache(name, model={"model_name": "other", "dtype": "bf16"}).put([1], blocks)
    assert (cache.get([1], np.zeros_like(blocks)), cache.put([2], blocks)) == (0, (0, 0, 1))
    assert cache.counters.num_faults == 2


def test_closing_lets_go_and_later_calls_reopen(cluster, name):
    with cluster.cache(name, stub=cluster.connect()) as cache:
        cache.put([1], blocks_for([1], 4096))
    assert_gets(cache, [1])


def test_writers_readers_and_eviction_in_small_pools_give_no_wrong_byte():
    with LocalCluster(num_pools=2, memory_bytes=1 << 20) as cluster:
        caches = [
            (cluster.cache(f"{size}", size, node_id=node), size)
            for size in (1000, 70_000)
            for node in ("node-0", "far")
        ]

        def churn(seed):
            rng, num_hits = random.Random(seed), 0
            for _ in range(150):
                cache, size = rng.choice(caches)
                keys = 100 * rng.randrange(8) + np.arange(rng.randint(1, 12))
                blocks, out = blocks_for(keys, size), np.zeros((len(keys), size), np.uint8)
                num_read = cache.get(keys, out)
                assert np.array_equal(out[:num_read], blocks[:num_read])
                num_hits += num_read
                assert sum(cache.put(keys, blocks)) == len(keys)
                if rng.random() < 0.1:
                    cluster.stub.remove_cache("", cache.instance_id, keys[-2:])
            return num_hits

        with ThreadPoolExecutor(6) as threads:
            assert all(threads.map(churn, range(6)))
        status = cluster.status()
        assert (status.num_open_writes, status.groups[0].num_evicted_blocks > 0) == (0, True)
        whole, keys = cluster.cache("whole", 1 << 18), range(7)
        wait_until(lambda: whole.put(keys, blocks_for(keys, 1 << 18)).num_failed == 0)
        assert_gets(whole, keys, 1 << 18)
