"""Real signals to the processes of one cluster on a real Ray of three nodes."""

import contextlib
import itertools
import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import kvcluster
from kvcluster import ClientErrorCode
from kvcluster._manager.consensus.lease import LEASE_S
from kvcluster._ray.private_ray.local import LocalRay
from tests.faults.client import BLOCK_BYTES, NUM_BLOCKS, get, keys_of, open_cache, put
from tests.faults.hosts import ROOT
from tests.harness import blocks_for
from tests.ray.support import serving, shm_folder, wait_for

pytestmark = pytest.mark.ray

OK = ClientErrorCode.ER_OK
NUM_NODES = 3
MEMORY_BYTES = 2 << 20
_prefixes = itertools.count(1)


@pytest.fixture(scope="module")
def local():
    with LocalRay(NUM_NODES) as local:
        yield local


@pytest.fixture(scope="module")
def running(local):
    with shm_folder() as shm, kvcluster.start(memory_bytes=MEMORY_BYTES, shm_path=str(shm)) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    """Whole and empty before each test. After it, all capacity must come back."""
    wait_for(lambda: is_whole(running))
    yield running
    wait_for(lambda: is_whole(running))
    stub = kvcluster.connect(timeout_s=30)
    assert stub.trim_cache(instance_id="faults"), stub.last_error
    wait_for(lambda: not any(pool.held_bytes for pool in running.status().pools))
    assert (running.status().used_bytes, running.status().num_open_writes) == (0, 0)
    cache, keys = open_cache(stub), -1 - np.arange(NUM_NODES * MEMORY_BYTES // BLOCK_BYTES)
    assert cache.put(keys, blocks_for(keys, BLOCK_BYTES)).num_stored == len(keys)
    assert stub.trim_cache(instance_id="faults")


@pytest.fixture
def stub(cluster):
    """It knows only the managers' addresses, like a client without Ray."""
    variables = cluster.client_env()
    return kvcluster.connect(address=variables["KVCLUSTER_ADDRESS"], secret=variables["KVCLUSTER_SECRET"], timeout_s=60)


@pytest.fixture
def cache(stub):
    return open_cache(stub)


def is_whole(cluster):
    roles = sorted(manager.role for manager in cluster.status().managers)
    return roles == ["leader", "standby"] and len(serving(cluster)) == NUM_NODES


def written(cache):
    prefix = next(_prefixes)
    assert put(cache, prefix).num_stored == NUM_BLOCKS
    return prefix


def written_on(stub, node_id):
    cache = open_cache(stub, node_id=node_id)
    prefix = written(cache)
    assert cache.locate(keys_of(prefix)) == {node_id: NUM_BLOCKS}
    return prefix


@contextlib.contextmanager
def stopped(*pids):
    processes = [psutil.Process(pid) for pid in pids]
    for process in processes:
        process.suspend()
    try:
        wait_for(lambda: all(process.status() == psutil.STATUS_STOPPED for process in processes))
        yield
    finally:
        for process in processes:
            process.resume()


@contextlib.contextmanager
def killed(*pids):
    for pid in pids:
        psutil.Process(pid).kill()
    yield


def test_actors_do_not_run_at_rays_low_priority(running):
    status = running.status()
    assert {psutil.Process(each.pid).nice() for each in (*status.managers, *status.pools)} == {psutil.Process().nice()}


@pytest.mark.parametrize("fault", [killed, stopped])
def test_the_leaders_loss_keeps_registry_pins_and_finished_writes_and_fails_open_ones(cluster, stub, cache, fault):
    finished, still_open = written(cache), next(_prefixes)
    assert cache.pin(keys_of(finished), 600)
    code, write = stub.start_write_cache("", "faults", keys_of(still_open), None, None, 600)
    assert code == OK
    before = cluster.status().leader

    with fault(before.pid):
        assert stub.finish_write_cache("", "faults", write.write_session_id, NUM_BLOCKS) != OK
        assert put(cache, still_open).num_stored == NUM_BLOCKS
        wait_for(lambda: get(cache, finished) == NUM_BLOCKS)
        status = wait_for(cluster.status)
        assert status.leader.epoch > before.epoch
        assert status.leader.name != before.name
        assert status.groups[0].pinned_bytes == NUM_BLOCKS * BLOCK_BYTES
        assert cache.unpin(keys_of(finished))

    wait_for(lambda: is_whole(cluster))
    assert cluster.status().leader == status.leader
    assert (get(cache, finished), get(cache, still_open)) == (NUM_BLOCKS, NUM_BLOCKS)


def test_a_client_without_ray_outlasts_the_death_of_both_managers(cluster, stub, cache):
    kept, removed = written(cache), written(cache)
    assert stub.remove_cache("", "faults", keys_of(removed)) == OK
    with killed(*(manager.pid for manager in cluster.status().managers)):
        wait_for(lambda: get(cache, kept) == NUM_BLOCKS)
    assert get(cache, removed) == 0


def test_managers_that_were_both_stalled_blame_nobody(cluster, stub, cache):
    prefix, before = written(cache), cluster.status()
    code, write = stub.start_write_cache("", "faults", keys_of(next(_prefixes)), None, None, 600)
    impatient = open_cache(stub, timeout_s=0.5)
    with stopped(*(manager.pid for manager in before.managers)):
        assert get(impatient, prefix) == 0
        assert impatient.counters.num_faults == 1
        time.sleep(2 * LEASE_S)
    # An election, or a pool taken for absent, would have failed this write.
    assert (code, stub.finish_write_cache("", "faults", write.write_session_id, NUM_BLOCKS)) == (OK, OK)
    assert cluster.status().leader == before.leader
    wait_for(lambda: get(impatient, prefix) == NUM_BLOCKS)


@pytest.mark.parametrize("fault", [killed, stopped])
def test_a_pool_returns_with_its_blocks_but_not_those_removed_meanwhile(cluster, local, stub, cache, fault):
    node_id, other_node_id = local.node_ids[1:]
    kept, removed, elsewhere = written_on(stub, node_id), written_on(stub, node_id), written_on(stub, other_node_id)
    before = serving(cluster)[node_id]
    with fault(before.pid):
        assert stub.remove_cache("", "faults", keys_of(removed)) == OK
        assert get(cache, elsewhere) == NUM_BLOCKS
        if fault is stopped:
            wait_for(lambda: node_id not in serving(cluster))
            assert get(cache, kept) == 0
    wait_for(lambda: get(cache, kept) == NUM_BLOCKS)
    assert get(cache, removed) == 0
    assert serving(cluster)[node_id].pool_id == before.pool_id


@pytest.mark.parametrize("ending", ["kill", "resume"])
def test_a_client_stopped_in_mid_write_harms_nobody_and_leaks_nothing(cluster, stub, cache, ending):
    prefix = next(_prefixes)
    program = f"from tests.faults.client import *; print(stop_in_the_middle_of_a_put(cache, {prefix}).num_stored)"
    environment = os.environ | cluster.client_env()
    with subprocess.Popen([sys.executable, "-c", program], env=environment, cwd=ROOT, stdout=subprocess.PIPE) as child:
        writer = psutil.Process(child.pid)
        try:
            wait_for(lambda: writer.status() == psutil.STATUS_STOPPED)
            wait_for(lambda: sum(pool.held_bytes for pool in cluster.status().pools) == NUM_BLOCKS * BLOCK_BYTES)
            # The write has expired, so its keys are free. Fill all the space that there is around its extents.
            others = [written(cache) for _ in range(NUM_NODES * MEMORY_BYTES // BLOCK_BYTES // NUM_BLOCKS - 2)]
            assert put(cache, prefix).num_stored == NUM_BLOCKS
            getattr(writer, ending)()
            assert child.communicate()[0] == (b"0\n" if ending == "resume" else b"")
        finally:
            child.kill()
    assert [get(cache, each) for each in (prefix, *others)] == [NUM_BLOCKS] * (1 + len(others))


def test_the_leader_serves_on_while_the_gcs_is_unreachable(cluster, stub, cache):
    prefix, before = written(cache), cluster.status().leader
    (gcs,) = [child for child in psutil.Process().children(recursive=True) if child.name() == "gcs_server"]
    with stopped(gcs.pid):
        time.sleep(2 * LEASE_S)
        assert get(cache, prefix) == get(cache, written(cache)) == NUM_BLOCKS
        assert stub.remove_cache("", "faults", keys_of(prefix)) == OK
    assert wait_for(cluster.status).leader == before


def test_the_loss_of_the_leaders_node_costs_only_that_nodes_blocks(cluster, local, stub, cache):
    while (lost_node_id := wait_for(cluster.status).leader.node_id) == local.node_ids[0]:
        with stopped(cluster.status().leader.pid):  # The test itself needs the head.
            written(cache)
        wait_for(lambda: is_whole(cluster))
    lost, kept = written_on(stub, lost_node_id), written_on(stub, local.node_ids[0])

    local.kill_node(lost_node_id)
    wait_for(lambda: get(cache, kept) == NUM_BLOCKS)
    assert get(cache, lost) == 0

    # On one machine a new node finds the old one's arena, as a host would that has come back.
    local.add_node()
    wait_for(lambda: get(cache, lost) == NUM_BLOCKS)
