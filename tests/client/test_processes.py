"""Clients in other processes: pickled, forked, killed and stopped."""

import asyncio
import contextlib
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvcluster import AsyncCache
from kvcluster._client.cache import async_cache
from tests.client.support import OK, assert_gets, start_python
from tests.harness import MODEL, LocalCluster, blocks_for, wait_until

BLOCK_BYTES = 1 << 17

PICKLED_AND_FORKED = """
import os, pickle, sys
import kvcluster
assert kvcluster.connect(timeout_s=60).get_instance_info("", sys.argv[1])[0] == 0
assert not {"ray", "numba", "torch"} & set(sys.modules)
from tests.client.support import assert_gets
from tests.harness import blocks_for
cache = pickle.loads(bytes.fromhex(sys.argv[2]))
assert_gets(cache, [1])
child = os.fork()
for first in range(1000 if child else 2000, 9000, 2000):
    keys = range(first, first + 40)
    assert cache.put(keys, blocks_for(keys, 4096)) == (40, 0, 0)
    assert_gets(cache, keys)
if not child:
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
assert cache.counters.mapped_bytes and not {"ray", "torch"} & set(sys.modules)
"""

# It stops with the arena's addresses in hand, just before it copies.
STOPPING_WRITER = f"""
import os, signal
import kvcluster
from kvcluster._client.transfer import pool_write
from tests.harness import MODEL, blocks_for
cache = kvcluster.Cache(kvcluster.connect(timeout_s=60), "instance", 4, {{"kv": {BLOCK_BYTES}}}, MODEL)
cache.match([1])
copy_parts = pool_write.copy_parts

def stop_and_copy(*arguments, **options):
    pool_write.copy_parts = copy_parts
    os.kill(os.getpid(), signal.SIGSTOP)
    return copy_parts(*arguments, **options)

pool_write.copy_parts = stop_and_copy
print(cache.put([1, 2], blocks_for([1, 2], {BLOCK_BYTES})).num_failed)
"""


@contextlib.contextmanager
def stopped_writer():
    """A pool of 8 blocks, of which a stopped process is writing 2."""
    with LocalCluster(memory_bytes=8 * BLOCK_BYTES) as cluster, start_python(STOPPING_WRITER, cluster) as writer:
        try:
            assert os.WIFSTOPPED(os.waitpid(writer.pid, os.WUNTRACED)[1])
            yield cluster, writer, cluster.cache(block_bytes=BLOCK_BYTES)
        finally:
            writer.kill()


def fill(cluster, cache, keys, held_blocks):
    wait_until(lambda: [pool.held_bytes for pool in cluster.status().pools] == [held_blocks * BLOCK_BYTES])
    return cache.put(keys, blocks_for(keys, BLOCK_BYTES))


def test_a_cache_is_pickled_to_a_process_without_ray_and_forked_there(cluster, name):
    cache = cluster.cache(name)
    cache.put([1], blocks_for([1], 4096))
    with start_python(PICKLED_AND_FORKED, cluster, name, pickle.dumps(cache).hex()) as process:
        assert process.wait(120) == 0
    for first in range(1000, 9000, 1000):
        assert_gets(cache, range(first, first + 40))


def test_a_killed_writers_keys_and_space_come_back():
    with stopped_writer() as (cluster, writer, cache):
        assert fill(cluster, cache, [1, 2], held_blocks=0) == (0, 2, 0)
        writer.kill()
        writer.wait()
        wait_until(lambda: cluster.status().num_open_writes == 0)
        keys = range(1, 9)
        wait_until(lambda: cache.put(keys, blocks_for(keys, BLOCK_BYTES)).num_failed == 0)
        assert_gets(cache, keys, BLOCK_BYTES)


@pytest.mark.parametrize("event", ["removal", "pool restart"])
def test_a_stopped_writers_space_waits_for_it_but_its_keys_do_not(event):
    with stopped_writer() as (cluster, writer, cache):
        if event == "removal":
            assert cluster.stub.remove_cache("", "instance", [1, 2]) is OK
        else:
            cluster.crash_pool(0)
            wait_until(lambda: cluster.status().capacity_bytes == 0)
            cluster.start_pool(0)
            cluster.wait_for_pools()
        keys = np.arange(8, 0, -1) - 4
        assert fill(cluster, cache, keys, held_blocks=2) == (6, 0, 2)
        writer.send_signal(signal.SIGCONT)
        assert writer.communicate(timeout=120)[0] == "2\n"
        assert_gets(cache, keys[:6], BLOCK_BYTES)
        assert fill(cluster, cache, keys, held_blocks=0) == (2, 6, 0)
        assert_gets(cache, keys, BLOCK_BYTES)


def test_without_threads_to_be_had_a_cache_carries_on_or_misses(monkeypatch):
    with LocalCluster(num_pools=2, memory_bytes=1 << 20) as cluster:
        cache, keys = cluster.cache(shared_memory=False), np.arange(400)
        waiting = AsyncCache(cluster.stub, "instance", 4, {"kv": 4096}, MODEL)
        submit = ThreadPoolExecutor.submit

        def refuse_clients(executor, *arguments):
            if executor._thread_name_prefix in ("kvcluster-transfer", "kvcluster-async"):
                raise RuntimeError("cannot schedule new futures after interpreter shutdown")
            return submit(executor, *arguments)

        monkeypatch.setattr(ThreadPoolExecutor, "submit", refuse_clients)
        assert cache.put(keys, blocks_for(keys, 4096)).num_stored == len(keys)
        assert len(cache.locate(keys)) == 2
        assert asyncio.run(waiting.put(keys, blocks_for(keys, 4096))) == (0, 0, len(keys))
        assert waiting.counters.num_faults == 1


def test_an_async_call_that_gets_no_thread_in_time_is_a_miss(cluster, name):
    cache, release = AsyncCache(cluster.stub, name, 4, {"kv": 64}, MODEL, timeout_s=0.05), threading.Event()
    for _ in range(async_cache._MAX_THREADS):
        async_cache._threads(os.getpid()).submit(release.wait)
    try:
        assert asyncio.run(cache.match([1])) == 0
        assert cache.counters.num_faults == 1
    finally:
        release.set()
