import asyncio
import pickle
import threading

import numpy as np
import pytest

from kvcluster import AsyncCache, Cache, GroupConfig
from kvcluster._core import limits
from tests.client.support import BATCH, INVALID, PREFIX, assert_gets, ok
from tests.harness import MODEL, LocalCluster, blocks_for, wait_until


def put(cache, keys, block_bytes=4096):
    return cache.put(keys, blocks_for(keys, block_bytes))


@pytest.fixture
def cache(cluster, name):
    return cluster.cache(name)


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("block_bytes", [1, 63, 4097, 600_001])
def test_blocks_of_any_size_come_back(cluster, name, block_bytes, shared_memory):
    cache = cluster.cache(name, block_bytes, shared_memory=shared_memory)
    assert put(cache, [1, 2], block_bytes) == (2, 0, 0)
    assert put(cache, [1, 2, 3, 3], block_bytes) == (1, 3, 0)
    assert_gets(cache, [1, 2, 3, 1], block_bytes)
    assert (cache.match([1, 2, 9, 3]), cache.counters.num_faults) == (2, 0)


def test_no_keys_are_no_work(cache):
    keys, nothing = cache.block_keys([1, 2, 3]), np.zeros((0, 4096), np.uint8)
    assert (cache.match(keys), cache.locate(keys), cache.get(keys, nothing), cache.pin(keys, 1)) == (0, {}, 0, True)
    assert cache.put(keys, []) == cache.put([1], nothing, offset=1) == (0, 0, 0)


def test_buffers_begin_at_the_offset(cache):
    keys, out = [1, 2, 3, 4, 5], np.zeros((3, 4096), np.uint8)
    assert cache.put(keys[:4], blocks_for([3, 4], 4096), offset=2) == (2, 0, 0)
    assert (cache.match(keys), cache.get(keys, out, offset=2)) == (0, 2)
    assert np.array_equal(out[:2], blocks_for([3, 4], 4096))
    assert put(cache, keys) == (3, 2, 0)
    assert_gets(cache, keys)


@pytest.mark.parametrize("shared_memory", [True, False])
def test_ranks_put_apart_and_a_hit_needs_them_all(cluster, name, shared_memory):
    sizes, keys = {"tp1": 70_000, "tp0": 100, "state": 3}, [1, 2, 3]
    cache = cluster.cache(name, specs=sizes, shared_memory=shared_memory)
    blocks = {spec: blocks_for(np.add(keys, size), size) for spec, size in sizes.items()}
    out = {spec: np.zeros_like(rows) for spec, rows in blocks.items()}
    assert cache.put(keys, {"tp1": blocks["tp1"]}) == (3, 0, 0)
    assert (cache.match(keys), cache.get(keys, {"tp1": out["tp1"]}), cache.locate(keys)) == (0, 0, {})
    assert cache.put(keys[:2], {"tp0": blocks["tp0"][:2], "state": list(blocks["state"][:2])}) == (2, 0, 0)
    assert (cache.match(keys), cache.get(keys, {"tp0": out["tp0"]})) == (2, 2)
    assert np.array_equal(out["tp0"][:2], blocks["tp0"][:2])
    assert cache.put(keys, blocks) == (1, 2, 0)
    assert cache.get(keys, out) == 3
    assert all(np.array_equal(out[spec], blocks[spec]) for spec in sizes)
    with pytest.raises(TypeError, match="mapping from spec name"):
        cache.put(keys, blocks["tp0"])


def test_salts_and_extra_keys_keep_prompts_apart(stub, name, cache):
    tokens = list(range(13))
    put(cache, cache.block_keys(tokens))
    assert ok(stub.get_cache_location_len("", name, PREFIX, [], tokens)) == 3
    assert cache.match(cache.block_keys(tokens, salt="tenant")) == 0
    assert cache.match(cache.block_keys(tokens, extra_keys={2: b"image"})) == 2


def test_a_cache_uses_its_groups_hash(cluster, name):
    assert cluster.cache(name, group="tair").block_keys(range(1, 5)).tolist() == [455111481605203084]


def test_mistakes_in_making_a_cache_raise(cluster, name, cache):
    for options, cause in (
        ({"block_size": 8}, "different block_size"),
        ({"block_size": 0}, "block_size"),
        ({"specs": {"kv": "4KiB"}}, "size of spec"),
        ({"model": "llama"}, "model_deployment"),
        ({"timeout_s": 0}, "timeout_s"),
        ({"stub": "127.0.0.1:1"}, "needs a Stub"),
    ):
        with pytest.raises((ValueError, TypeError), match=cause):
            cluster.cache(name, **options)
    with pytest.raises(ValueError, match="nowhere"):
        cluster.cache(f"{name}-other", group="nowhere")


def test_any_timeout_of_a_stub_or_numpy_will_do(cluster, name):
    assert put(cluster.cache(name, stub=cluster.connect(timeout_s=7200)), [1]) == (1, 0, 0)
    assert put(cluster.cache(np.str_(name), timeout_s=np.float32(20)), [2]) == (1, 0, 0)


def test_mistakes_in_calls_raise(cache):
    for call, cause in (
        (lambda: cache.match([0.5]), "integers"),
        (lambda: cache.match([[1]]), "flat"),
        (lambda: cache.get([1], [], offset=2), "offset"),
        (lambda: cache.put([1], [], offset=-1), "offset"),
        (lambda: cache.pin([1], 0), "ttl_s"),
        (lambda: cache.pin([1], float("nan")), "ttl_s"),
    ):
        with pytest.raises(ValueError, match=cause):
            call()


def test_a_put_beyond_the_quota_stores_the_leading_blocks(cluster, name):
    cluster.admin.set_group(name, GroupConfig(quota_bytes=3 * 4096))
    cache = cluster.cache(name, group=name)
    assert put(cache, [1, 2, 3, 4, 5]) == (3, 0, 2)
    assert_gets(cache, [1, 2, 3])


def test_a_pin_keeps_a_prefix_within_the_quota_until_it_ends(cluster, name):
    cluster.admin.set_group(name, GroupConfig(quota_bytes=3 * 4096))
    cache = cluster.cache(name, group=name)
    assert cache.pin([1, 2], 600)
    assert not cache.pin([3, 4], 600)
    put(cache, [1, 2])
    assert (put(cache, [5]), put(cache, [6, 7]), cache.match([1, 2])) == ((1, 0, 0), (1, 0, 1), 2)
    assert cache.unpin([1, 2])
    assert put(cache, [8, 9, 10]) == (3, 0, 0)
    assert cache.pin([8, 9, 10], 0.05)
    wait_until(lambda: put(cache, [11]).num_stored)


def test_a_million_token_prompt_in_small_blocks(cluster, name):
    cache = cluster.cache(name, 64, block_size=16)
    keys = cache.block_keys(np.arange(1 << 20))
    assert put(cache, keys, 64) == (65536, 0, 0)
    assert cache.match(keys) == 65536
    assert_gets(cache, keys, 64)
    assert_gets(cluster.cache(name, 64, block_size=16, shared_memory=False), keys, 64)
    assert len(ok(cluster.stub.get_cache_location("", name, PREFIX, [], np.arange(1 << 20)))) == 65536


def test_calls_beyond_the_limits_are_refused(cluster, stub, name, cache):
    keys = np.arange(limits.MAX_KEYS_PER_CALL + 1)
    assert cache.match(keys[1:]) == 0
    with pytest.raises(ValueError, match="limited to 262144 keys"):
        cache.match(keys)
    assert stub.get_cache_location_len("", name, BATCH, keys) == (INVALID, 0)
    assert stub.get_cache_location("", name, PREFIX, [1], None, keys > 0) == (INVALID, [])
    cluster.cache(f"{name}-wide", specs=dict.fromkeys("abcde", 1))
    assert stub.start_write_cache("", f"{name}-wide", keys[1:])[0] is INVALID
    assert "keys times specs" in stub.last_error


def test_a_write_prefers_its_node_and_spills_to_the_others():
    block_bytes = 1 << 16
    with LocalCluster(num_pools=3, memory_bytes=8 * block_bytes) as cluster:
        caches = [cluster.cache(block_bytes=block_bytes, node_id=f"node-{node}") for node in range(3)]
        for node, cache in enumerate(caches):
            put(cache, [100 + node], block_bytes)
            assert cache.locate([100 + node]) == {f"node-{node}": 1}
        keys = list(range(21))
        assert put(caches[1], keys, block_bytes) == (21, 0, 0)
        assert caches[0].locate(keys[:7]) == {"node-1": 7}
        assert caches[0].locate([*keys, 99, 100]) == {"node-0": 7, "node-1": 7, "node-2": 7}
        assert_gets(caches[0], keys, block_bytes)
        assert caches[0].counters.mapped_bytes == 7 * block_bytes
        keys = list(range(1000, 1024))
        assert put(caches[2], keys, block_bytes) == (24, 0, 0)
        assert_gets(caches[1], keys, block_bytes)


def test_space_moves_between_instances_with_very_different_blocks(monkeypatch):
    # Each put needs all of the pool, of which a fragmented one would keep some back at its next heartbeat.
    monkeypatch.setattr("kvcluster._pool.memory.directory._SLACK_WHEN_FRAGMENTED", 0)
    with LocalCluster(memory_bytes=1 << 20) as cluster:
        small, large = cluster.cache("small", 64), cluster.cache("large", 1 << 19)
        for first in (0, 1 << 20):
            keys = np.arange(first, first + (1 << 14))
            assert put(small, keys, 64).num_stored == len(keys)
            assert cluster.stub.remove_cache("", "small", keys[1::2]) == 0
            assert put(large, [first], 1 << 19) == (1, 0, 0)
            assert_gets(large, [first], 1 << 19)
            assert_gets(small, keys[::2], 64)
            assert put(large, [first, first + 1], 1 << 19) == (1, 1, 0)
            assert_gets(large, [first, first + 1], 1 << 19)


def test_async_cache_mirrors_cache(stub, name):
    assert {each for each in dir(Cache) if each[0] != "_"} <= set(dir(AsyncCache))

    async def use():
        async with pickle.loads(pickle.dumps(AsyncCache(stub, name, 4, {"kv": 4096}, MODEL))) as cache:
            prompts = [cache.block_keys(range(first, first + 8)) for first in range(20)]
            assert set(await asyncio.gather(*(put(cache, keys) for keys in prompts))) == {(2, 0, 0)}
            keys, out = prompts[0], np.zeros((1, 4096), np.uint8)
            assert (await cache.match(keys), await cache.locate(keys)) == (2, {"node-0": 2})
            assert (await cache.pin(keys, 60), await cache.unpin(keys)) == (True, True)
            assert await cache.get(keys, out, offset=1) == 1
            assert np.array_equal(out, blocks_for(keys[1:], 4096))
            with pytest.raises(ValueError, match="buffers for 1 blocks"):
                await cache.get(keys, out)

    asyncio.run(use())


def test_a_cancelled_call_ends_only_once_it_has_let_go_of_the_buffers(cluster, stub, name):
    put(cluster.cache(name), [1])
    gate, entered = threading.Event(), threading.Semaphore(0)

    class Gated(list):
        def __getitem__(self, index):
            entered.release()
            gate.wait(30)
            return super().__getitem__(index)

    async def cancel():
        cache = AsyncCache(stub, name, 4, {"kv": 4096}, MODEL)
        outs = [bytearray(4096) for _ in range(17)]
        *running, queued = calls = [asyncio.create_task(cache.get([1], Gated([out]))) for out in outs]
        await asyncio.to_thread(lambda: [entered.acquire(timeout=30) for _ in running])
        for _ in range(3):
            for call in calls:
                call.cancel()
            await asyncio.sleep(0.01)
        await asyncio.wait([queued])
        assert not any(call.done() for call in running)
        gate.set()
        await asyncio.wait(calls)
        assert all(call.cancelled() for call in calls)
        assert outs == [blocks_for([1], 4096).tobytes()] * 16 + [bytes(4096)]

    asyncio.run(cancel())


@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_read_that_threads_share_gives_what_one_thread_would(shared_memory, monkeypatch):
    monkeypatch.setattr("kvcluster._client.transfer.shares.MIN_BYTES_PER_THREAD", 4096)
    with LocalCluster(2, memory_bytes=1 << 20) as cluster:
        cache, keys = cluster.cache(shared_memory=shared_memory), np.arange(400)
        blocks, out = blocks_for(keys, 4096), np.zeros((400, 4096), np.uint8)
        cache.put(keys, blocks)
        assert cache.get(keys, out, max_threads=7) == 400 and np.array_equal(out, blocks)
        assert cache.get(keys, out, parents=[0, *keys[:300], *keys[:99]], max_threads=7) == 301
        with pytest.raises(ValueError, match="max_threads must be at least 1"):
            cache.get(keys, out, max_threads=0)
