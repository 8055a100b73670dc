"""The disk tier of a running cluster, on real files."""

import errno
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvcluster import ClientErrorCode
from kvcluster._pool.disk import saver
from kvcluster._pool.disk.files import LocalFile
from tests.harness import LocalCluster, blocks_for, wait_until
from tests.pool.disk_support import BLOCK_BYTES, MEMORY_BLOCKS, chain, num_readable, put, settings

ONE_CHAIN = 32


@pytest.fixture
def cluster(tmp_path):
    with LocalCluster(**settings(tmp_path)) as cluster:
        yield cluster


def pool_of(cluster):
    (pool,) = cluster.status().pools
    return pool


def fill(cache, num_chains, first=0):
    chains = [chain(number, ONE_CHAIN) for number in range(first, first + num_chains)]
    for keys in chains:
        put(cache, keys)
    return chains


def data_file(cluster):
    return cluster.pools[0]._folder.path / "data"


def warnings_of(cluster):
    return " ".join(cluster.status().warnings)


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("block_bytes", [100, 4096, 700_001])
def test_one_put_and_one_get_may_be_many_times_larger_than_memory(cluster, shared_memory, block_bytes):
    cache = cluster.cache(block_bytes=block_bytes, shared_memory=shared_memory)
    keys = chain(0, (8 << 20) // block_bytes // (1 if block_bytes > 100 else 2))
    put(cache, keys, block_bytes)
    assert num_readable(cache, keys, block_bytes) == len(keys)
    wait_until(lambda: pool_of(cluster).disk_used_bytes > 2 * cluster.config.memory_bytes)
    assert cache.counters.num_faults == 0


def test_concurrent_bursts_of_mixed_sizes_lose_nothing(cluster):
    def work(number):
        block_bytes = (300, 4096, 50_000, 200_000)[number]
        cache = cluster.cache(f"i{number}", block_bytes, stub=cluster.connect(), shared_memory=number % 2 == 0)
        chains = [chain(index, max(1, 100_000 // block_bytes)) for index in range(15)]
        for index, keys in enumerate(chains):
            put(cache, keys, block_bytes)
            assert num_readable(cache, chains[index // 2], block_bytes) == len(keys)
        return all(num_readable(cache, keys, block_bytes) == len(keys) for keys in chains)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(4)))


def test_a_full_pool_holds_more_than_its_disk_and_keeps_turning_over(tmp_path):
    with LocalCluster(**settings(tmp_path, disk_bytes=2 << 20)) as cluster:
        cache = cluster.cache()
        num_chains = pool_of(cluster).capacity_bytes // (ONE_CHAIN * BLOCK_BYTES)
        assert num_chains * ONE_CHAIN * BLOCK_BYTES > 2.5 * (1 << 20)
        kept = fill(cache, 3 * num_chains)[-num_chains:]
        assert [num_readable(cache, keys) for keys in kept * 2] == [ONE_CHAIN] * 2 * num_chains
        assert data_file(cluster).stat().st_size <= 2 << 20


@pytest.mark.parametrize("disk_bytes", [4096, 5000, 300_000])
def test_a_disk_may_be_smaller_than_memory(tmp_path, disk_bytes):
    with LocalCluster(**settings(tmp_path, disk_bytes=disk_bytes)) as cluster:
        cache = cluster.cache()
        assert [num_readable(cache, keys) for keys in fill(cache, 24)[-8:]] == [ONE_CHAIN] * 8


def test_hot_blocks_come_back_to_memory_and_stay_there(cluster, monkeypatch):
    cache = cluster.cache()
    hot = fill(cache, 24)[0]
    wait_until(lambda: pool_of(cluster).disk_used_bytes == 24 * ONE_CHAIN * BLOCK_BYTES)
    assert num_readable(cache, hot) == ONE_CHAIN
    reads, read = [], LocalFile.read
    monkeypatch.setattr(LocalFile, "read", lambda *arguments: (reads.append(1), read(*arguments)))
    for number in range(24, 60):
        fill(cache, 1, number)
        wait_until(lambda: not cluster.pools[0]._directory.residents.bytes_in(saver.UNSAVED) > 1 << 18)
        assert num_readable(cache, hot) == ONE_CHAIN
    assert not reads


def test_a_two_phase_write_may_be_larger_than_memory(tmp_path):
    keys = chain(0, 2 * MEMORY_BLOCKS)
    with LocalCluster(**settings(tmp_path)) as cluster:
        cache, stub = cluster.cache(), cluster.stub
        _, write = stub.start_write_cache("", "instance", keys)
        for location, block in zip(write.locations, blocks_for(keys, BLOCK_BYTES), strict=True):
            stub.write_uri(location[0].uri, block)
        assert stub.finish_write_cache("", "instance", write.write_session_id, len(keys)) == ClientErrorCode.ER_OK
        assert num_readable(cache, keys) == len(keys)
    with LocalCluster(**settings(tmp_path)) as cluster:
        assert num_readable(cluster.cache(), keys) == len(keys)


def test_a_block_larger_than_memory_fails_cleanly(cluster):
    cache = cluster.cache(block_bytes=2 << 20)
    assert cache.put([1], blocks_for([1], 2 << 20)).num_failed == 1
    assert pool_of(cluster).used_bytes == 0


def test_a_slow_disk_makes_writers_wait_and_loses_nothing(cluster, monkeypatch):
    sync = LocalFile.sync
    monkeypatch.setattr(LocalFile, "sync", lambda file: (time.sleep(0.03), sync(file)))
    cache = cluster.cache()
    assert [num_readable(cache, keys) for keys in fill(cache, 32)] == [ONE_CHAIN] * 32


def test_a_hung_disk_delays_no_look_up_heartbeat_or_read_from_memory(cluster, monkeypatch):
    cache, other = cluster.cache(), cluster.cache(stub=cluster.connect())
    chains = fill(cache, 24)
    assert num_readable(cache, chains[-1]) == ONE_CHAIN
    is_mended, is_reading = threading.Event(), threading.Event()
    read, write = LocalFile.read, LocalFile.write
    monkeypatch.setattr(saver, "STUCK_S", 0.2)
    monkeypatch.setattr(LocalFile, "read", lambda *given: (is_reading.set(), is_mended.wait(60), read(*given)))
    monkeypatch.setattr(LocalFile, "write", lambda *given: (is_mended.wait(60), write(*given)))
    with ThreadPoolExecutor(1) as thread:
        try:
            cold_read = thread.submit(num_readable, other, chains[0])
            assert is_reading.wait(30)
            assert cache.match(chains[1]) == num_readable(cache, chains[-1]) == ONE_CHAIN
            newest = fill(cache, 16, 24)[-1]
            assert num_readable(cache, newest) == ONE_CHAIN
            wait_until(lambda: "takes no writes" in warnings_of(cluster))
            assert pool_of(cluster).state == "serving"
        finally:
            is_mended.set()
        assert cold_read.result() == ONE_CHAIN
    wait_until(lambda: not warnings_of(cluster))


def test_a_failing_disk_keeps_its_blocks_and_memory_keeps_taking_new_ones(cluster, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    cache, disk_bytes = cluster.cache(), cluster.config.disk_bytes
    old = fill(cache, 24)
    wait_until(lambda: pool_of(cluster).disk_used_bytes == 24 * ONE_CHAIN * BLOCK_BYTES)
    wait_until(lambda: cluster.pools[0]._pool.tier.saver.is_idle)
    with monkeypatch.context() as patch:
        patch.setattr(LocalFile, "write", fail)
        new = fill(cache, 24, 24)
        assert num_readable(cache, new[-1]) == num_readable(cache, old[-10]) == ONE_CHAIN
        wait_until(lambda: "Input/output error" in warnings_of(cluster))
        assert pool_of(cluster).disk_bytes < disk_bytes / 2
        # What had to go is no longer listed.
        assert all(cache.match(keys) == num_readable(cache, keys) for keys in new)
        assert cache.counters.num_failed_reads == 0
    wait_until(lambda: pool_of(cluster).disk_bytes == disk_bytes and not warnings_of(cluster))
    assert [num_readable(cache, keys) for keys in fill(cache, 24, 48)] == [ONE_CHAIN] * 24


@pytest.mark.parametrize("damage", ["overwritten", "truncated", "unreadable"])
def test_damage_under_a_running_pool_costs_only_the_blocks_that_it_touches(tmp_path, monkeypatch, damage):
    keys = chain(0, 4 * MEMORY_BLOCKS)
    with LocalCluster(**settings(tmp_path)) as cluster:
        put(cluster.cache(), keys)
    with LocalCluster(**settings(tmp_path)) as cluster:
        cache, read = cluster.cache(), LocalFile.read
        last_start = (len(keys) - 1) * BLOCK_BYTES

        def read_bad_sector(file, stretches):
            if any(offset <= last_start + 512 < offset + length for _, length, offset in stretches):
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            read(file, stretches)

        with data_file(cluster).open("r+b") as file:
            if damage == "overwritten":
                os.pwrite(file.fileno(), b"damage", last_start + 99)
            elif damage == "truncated":
                file.truncate(last_start + 99)
            else:
                monkeypatch.setattr(LocalFile, "read", read_bad_sector)
        assert num_readable(cache, keys) < len(keys)
        wait_until(lambda: "could not be read" in warnings_of(cluster))
        assert cache.put(keys, blocks_for(keys, BLOCK_BYTES)).num_stored == 1
        monkeypatch.undo()
        assert num_readable(cache, keys) == len(keys)


def use_a_small_file_system(folder):
    """Runs where `folder` has 4 MiB, of which another program's file takes half at first."""
    (folder / "other").write_bytes(bytes(2 << 20))
    with LocalCluster(**settings(folder)) as cluster:
        cache = cluster.cache()
        fill(cache, 64)
        wait_until(lambda: "disk is full" in warnings_of(cluster))
        assert pool_of(cluster).disk_bytes < 2 << 20
        assert [num_readable(cache, keys) for keys in fill(cache, 16, 64)] == [ONE_CHAIN] * 16
        (folder / "other").unlink()
        wait_until(lambda: pool_of(cluster).disk_bytes > 3.5 * (1 << 20))
        kept = fill(cache, 24, 80)
        with pytest.raises(OSError, match="No space"):
            (folder / "other").write_bytes(bytes(4 << 20))
        assert cluster.stub.remove_cache("", "instance", kept[0]) == ClientErrorCode.ER_OK
    with LocalCluster(**settings(folder)) as cluster:
        assert [num_readable(cluster.cache(), keys) for keys in kept[:12]] == [0] + [ONE_CHAIN] * 11


def test_a_full_file_system_shrinks_the_pool_until_it_has_room_again(tmp_path):
    in_namespace = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = 'mount -t tmpfs -o size=4m tmpfs "$0"'
    if subprocess.run([*in_namespace, mount, tmp_path], capture_output=True).returncode:
        pytest.skip("this user may not mount a file system in a namespace")
    program = "import sys, tests.pool.test_disk_tier as test; test.use_a_small_file_system(test.Path(sys.argv[1]))"
    command = [*in_namespace, mount + ' && exec "$@"', tmp_path, sys.executable, "-c", program, tmp_path]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
