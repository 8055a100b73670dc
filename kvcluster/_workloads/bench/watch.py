"""How long another client's look-ups wait while the leader does something large."""

import gc
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

from kvcluster import Cluster, Stub
from kvcluster._workloads import witness
from kvcluster._workloads.bench import machine
from kvcluster._workloads.bench.helper import answer, helper
from kvcluster._workloads.bench.rows import Figure, Row, bounded
from kvcluster._workloads.bench.stores import INDEX_BLOCK_BYTES, chain, kvcluster_store, warm_blocks
from kvcluster._workloads.testbed import open_cache

_PAUSE_S = 0.001


def longest_lookup(work: str, cluster: Cluster, act: Callable[[], None], at_most_ms: float) -> Row:
    """Another process looks up all the while. Its bare round trips show how long the scheduler alone makes it wait."""
    with (
        kvcluster_store(cluster, INDEX_BLOCK_BYTES, group=witness.GROUP) as watched,
        machine.echo_server(polling=False) as port,
    ):
        watched.put(chain(0), warm_blocks(INDEX_BLOCK_BYTES))
        with helper(_watch, watched.stub, watched.instance_id, port, forked=True) as pipe:
            answer(pipe)
            act()
            pipe.send("stop")
            num_calls, longest_s, longest_bare_s = answer(pipe)
    longest = Figure(value=longest_s * 1e3, unit="ms", num_samples=num_calls)
    bare = Figure(name="longest bare round trip", value=longest_bare_s * 1e3, unit="ms", num_samples=num_calls)
    return bounded(work, longest, at_most_ms, bare)


def _watch(pipe: Connection, stub: Stub, instance_id: str, echo_port: int) -> None:
    keys = chain(0)
    with (
        open_cache(stub, instance_id, INDEX_BLOCK_BYTES, group=witness.GROUP, shared_memory=False) as cache,
        machine.round_trip_to(echo_port, polling=False) as bare,
    ):
        cache.match(keys)
        gc.disable()
        pipe.send("ready")
        num_calls, longest_s, longest_bare_s = 0, 0.0, 0.0
        while not (num_calls and pipe.poll()):
            start_s = time.perf_counter()
            # During an election a look-up misses at once. The wait lasts until one hits.
            while cache.match(keys) < len(keys):
                time.sleep(_PAUSE_S)
            longest_s = max(longest_s, time.perf_counter() - start_s)
            time.sleep(_PAUSE_S)
            num_calls, longest_bare_s = num_calls + 1, max(longest_bare_s, bare())
            time.sleep(_PAUSE_S)
        pipe.send((num_calls, longest_s, longest_bare_s))
