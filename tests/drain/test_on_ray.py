"""Drains on a real Ray of three nodes. The tests share it, and each takes one node away."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import ray
from ray.core.generated import autoscaler_pb2
from ray.experimental.internal_kv import internal_kv_get_gcs_client

import kvcluster
from kvcluster import Cache
from kvcluster._ray.private_ray.local import LocalRay
from kvcluster._workloads.content import Content
from kvcluster._workloads.fleet.chat import generate_chats
from kvcluster._workloads.fleet.engine import Shape
from kvcluster._workloads.replay.load import Load
from kvcluster._workloads.testbed import MODEL, connect, open_cache, unique_name, wait_until_whole
from tests.ray.support import wait_for

pytestmark = pytest.mark.ray

BLOCK_BYTES = 512


@pytest.fixture(scope="module")
def local_ray():
    with LocalRay(num_nodes=3) as started:
        yield started


@pytest.fixture(scope="module")
def cluster(local_ray):
    with kvcluster.start(name=unique_name("drain"), memory_bytes=64 << 20) as started:
        wait_until_whole(started, 3)
        yield started


def ask_ray_to_drain(node_id, reason, deadline_ms=0):
    """As the autoscaler does. Returns whether Ray accepts."""
    reason = autoscaler_pb2.DrainNodeReason.Value(f"DRAIN_NODE_REASON_{reason}")
    return internal_kv_get_gcs_client().drain_node(node_id, reason, "a test", deadline_ms)[0]


def pool_on(cluster, node_id):
    return next((pool for pool in cluster.status().pools if pool.node_id == node_id), None)


def count_readable(cache, chains):
    content, readable = Content(BLOCK_BYTES), set()
    for keys in chains:
        # A put that met the change of leader may have left a hole.
        while len(keys):
            out = content.blank(len(keys))
            num_hits = cache.get(keys, out)
            assert content.count_wrong(keys[:num_hits], out[:num_hits]) == 0
            readable.update(keys[:num_hits].tolist())
            keys = keys[num_hits + 1 :]
    return len(readable)


def test_draining_the_leaders_node_under_a_replay_loses_nothing(local_ray, cluster):
    requests, node_ids, stop = generate_chats(1200, seed=1), local_ray.node_ids, threading.Event()
    leaving = cluster.status().leader.node_id
    assert leaving != node_ids[0]

    dealt = []

    def workload():
        # New blocks keep coming, slowly enough to last through the drain.
        for count in itertools.count(300, 20):
            dealt[:] = requests[:count]
            yield from dealt[-320:]
            time.sleep(0.1)

    def num_own_blocks():
        pool = pool_on(cluster, leaving)
        return (pool.used_bytes - pool.copy_bytes) // BLOCK_BYTES

    shape = Shape("replay", requests[0].block_size, 1, BLOCK_BYTES)
    load = Load(connect(cluster), shape, len(node_ids), node_ids, None, node_ids[0])
    with closing(load), ThreadPoolExecutor(1) as executor:
        load.wait_until_ready()
        serving = executor.submit(load.run, workload(), stop, lambda: None)
        try:
            wait_for(lambda: serving.done() or num_own_blocks() > 500)
            report = cluster.drain(leaving[:10])
            num_requests = load.tally.counts["requests"]
            wait_for(lambda: serving.done() or load.tally.counts["requests"] > num_requests + 300)
        finally:
            stop.set()
        serving.result()

    counts, status = load.tally.counts, cluster.status()
    # Some blocks may have followed their readers to other nodes meanwhile.
    assert report.num_moved > 250 and (report.num_left, report.num_evicted, report.problems) == (0, 0, [])
    assert status.leader.node_id != leaving
    assert counts["wrong_blocks"] == counts["num_checksum_failures"] == 0 < counts["read_blocks"]
    wait_for(lambda: all(manager.node_id != leaving for manager in cluster.status().managers))
    local_ray.kill_node(leaving)
    wait_for(lambda: pool_on(cluster, leaving) is None)
    with Cache(connect(cluster), shape.instance_id, shape.block_size, shape.specs, MODEL) as cache:
        assert count_readable(cache, [request.keys for request in dealt]) >= counts["stored_blocks"]


def test_a_node_that_ray_drains_moves_its_blocks_and_then_lets_ray_end_it(local_ray, cluster):
    leaving, keys = local_ray.node_ids[-1], np.arange(1000)
    with open_cache(connect(cluster), "chain", BLOCK_BYTES, node_id=leaving) as cache:
        assert cache.put(keys, Content(BLOCK_BYTES).of(keys)).num_stored == 1000
        assert cache.locate(keys) == {leaving: 1000}
        # This is why an autoscaling cluster needs a node selector.
        assert not ask_ray_to_drain(leaving, "IDLE_TERMINATION")

        assert ask_ray_to_drain(leaving, "PREEMPTION", int(1000 * (time.time() + 200)))

        wait_for(lambda: not any(node["Alive"] for node in ray.nodes() if node["NodeID"] == leaving))
        wait_for(lambda: pool_on(cluster, leaving) is None)
        assert count_readable(cache, [keys]) == 1000
