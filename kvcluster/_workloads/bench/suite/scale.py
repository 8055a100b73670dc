"""What changes when the index is ten times as large."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from multiprocessing.connection import Connection

import psutil

from kvcluster import Stub
from kvcluster._workloads.bench import machine
from kvcluster._workloads.bench.helper import answer, helper
from kvcluster._workloads.bench.rig import IndexedCluster, Rig
from kvcluster._workloads.bench.rows import Figure, Row, bounded, compared, count_text, median_time
from kvcluster._workloads.bench.stores import (
    CHAIN_BLOCKS,
    INDEX_BLOCK_BYTES,
    chain,
    kvcluster_store,
    on_random_chains,
    warm_blocks,
)
from kvcluster._workloads.bench.timing import interleave, require, timed
from kvcluster._workloads.testbed import open_cache

_MAX_SLOWDOWN = 1.3
_MAX_BYTES_PER_BLOCK = 128
_MAX_WAIT_MS = 10
_CALLS_PER_ROUND = 400
_WATCH_PAUSE_S = 0.001
_EVICTED_FRACTION = 0.1


def measure_scale(rig: Rig) -> Iterator[Row]:
    rig.need_private_cluster()
    base, large = rig.base, rig.large
    size, base_size = count_text(large.num_blocks), count_text(base.num_blocks)
    empty_bytes = _leader_bytes(large)

    rig.announce(f"Indexing {size} blocks")
    yield _longest_lookup(f"Longest look-up while the index grows to {size} blocks", large, large.fill)

    full_bytes = _leader_bytes(large)
    whole = Figure(value=full_bytes / large.num_blocks, unit="B")
    growth = Figure(name="growth since empty", value=(full_bytes - empty_bytes) / large.num_blocks, unit="B")
    yield bounded(f"Leader's whole resident memory per block, {size} blocks", whole, _MAX_BYTES_PER_BLOCK, growth)

    rig.announce("Timing look-ups")
    trials = {
        f"{count_text(each.num_blocks)} blocks": on_random_chains(each.num_blocks, each.location_len)
        for each in (base, large)
    }
    durations_s = interleave(trials, rig.sizes.num_rounds, _CALLS_PER_ROUND // rig.sizes.thinning)
    at_base, at_scale = (median_time(name, each) for name, each in durations_s.items())
    yield compared(f"`get_cache_location_len`, 64 keys, {size} blocks", at_scale, at_base)
    slowdown = Figure(value=at_scale.value / at_base.value, unit="x")
    yield bounded(f"Median look-up time at {size} blocks over that at {base_size}", slowdown, _MAX_SLOWDOWN)

    rig.announce("Evicting")
    with kvcluster_store(large.cluster, INDEX_BLOCK_BYTES) as newcomer:
        blocks = warm_blocks(INDEX_BLOCK_BYTES)
        status = large.cluster.status()
        num_free = (status.capacity_bytes - status.used_bytes) // INDEX_BLOCK_BYTES
        num_chains = int(num_free + _EVICTED_FRACTION * large.num_blocks) // CHAIN_BLOCKS

        def overfill() -> None:
            for number in range(num_chains):
                newcomer.put(chain(number), blocks)

        yield _longest_lookup(f"Longest look-up while writes evict a tenth of {size} blocks", large, overfill)
        require(large.count_missing(), "eviction")


def _leader_bytes(indexed: IndexedCluster) -> int:
    return int(psutil.Process(indexed.wait_until_whole().leader.pid).memory_info().rss)


def _longest_lookup(work: str, indexed: IndexedCluster, write: Callable[[], None]) -> Row:
    """Another process looks up all the while. Its bare round trips show how long the scheduler alone makes it wait."""
    with kvcluster_store(indexed.cluster, INDEX_BLOCK_BYTES) as watched, machine.echo_server(polling=False) as port:
        watched.put(chain(0), warm_blocks(INDEX_BLOCK_BYTES))
        with helper(_watch, indexed.stub, watched.instance_id, port) as pipe:
            answer(pipe)
            write()
            pipe.send("stop")
            num_calls, longest_s, longest_bare_s = answer(pipe)
    longest = Figure(value=longest_s * 1e3, unit="ms", num_samples=num_calls)
    bare = Figure(name="longest bare round trip", value=longest_bare_s * 1e3, unit="ms", num_samples=num_calls)
    return bounded(work, longest, _MAX_WAIT_MS, bare)


def _watch(pipe: Connection, stub: Stub, instance_id: str, echo_port: int) -> None:
    keys = chain(0)
    with (
        closing(open_cache(stub, instance_id, INDEX_BLOCK_BYTES, shared_memory=False)) as cache,
        machine.round_trip_to(echo_port, polling=False) as bare,
    ):
        cache.match(keys)
        gc.disable()
        pipe.send("ready")
        num_calls, longest_s, longest_bare_s = 0, 0.0, 0.0
        while not (num_calls and pipe.poll()):
            duration_s, num_hits = timed(cache.match, keys)
            require(num_hits == len(keys), "a look-up during writes")
            time.sleep(_WATCH_PAUSE_S)
            num_calls += 1
            longest_s, longest_bare_s = max(longest_s, duration_s), max(longest_bare_s, bare())
            time.sleep(_WATCH_PAUSE_S)
        pipe.send((num_calls, longest_s, longest_bare_s))
