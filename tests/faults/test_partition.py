"""A Ray of three hosts, started with `ray start` as in production, and a partition between them."""

import contextlib
import json
import sys

import pytest

from tests.faults.client import BLOCK_BYTES, NUM_BLOCKS
from tests.faults.hosts import Lan, why_not_possible
from tests.harness import wait_until

pytestmark = pytest.mark.ray

# Ray must not give a node up during the partition, which would make this a test of a node's loss.
PATIENT_RAY = {"health_check_failure_threshold": 100}


@pytest.fixture
def lan(tmp_path):
    if reason := why_not_possible():
        pytest.skip(reason)
    with contextlib.ExitStack() as stack:
        yield Lan(stack, tmp_path, num_hosts=3)


def test_a_leader_cut_off_with_its_pool_is_replaced_and_nothing_removed_meanwhile_returns(lan):
    head, *workers = lan.hosts
    head.start_ray("--head", "--port=6379", "--include-dashboard=false", f"--system-config={json.dumps(PATIENT_RAY)}")
    for worker in workers:
        worker.start_ray(f"--address={head.address}:6379")
    command = [sys.executable, "-m", "kvcluster"]
    head.run(*command, "up", "--memory-bytes", "4MiB")
    variables = json.loads("{" + head.run(*command, "env", "--json").partition("{")[2])

    outside = head.client(variables)
    before = outside("admin.status().model_dump()")
    assert {lan.host_at(manager["address"]) for manager in before["managers"]} == set(workers)
    island = lan.host_at(before["leader"]["address"])
    inside = island.client(variables)
    assert not inside("has_loaded_ray()")

    # Each client writes to its own host's pool, and can only stream from the other.
    kept, removed, elsewhere, during = 1, 2, 3, 4
    assert inside(f"[put(cache, prefix).num_stored for prefix in {kept, removed}]") == [NUM_BLOCKS] * 2
    assert outside(f"put(cache, {elsewhere}).num_stored") == NUM_BLOCKS
    assert outside(f"[get(cache, prefix) for prefix in {kept, elsewhere}]") == [NUM_BLOCKS] * 2
    prefix_bytes = NUM_BLOCKS * BLOCK_BYTES
    assert outside("[cache.counters.mapped_bytes, cache.counters.streamed_bytes]") == [2 * prefix_bytes, prefix_bytes]

    with lan.cut_off(island):
        wait_until(lambda: outside(f"stub.remove_cache('', 'faults', keys_of({removed}))") == 0)
        assert inside(f"get(cache, {removed})") == 0, "the old leader served a key whose removal was acknowledged"
        leader = outside("admin.status().leader.model_dump()")
        assert lan.host_at(leader["address"]) is not island
        assert leader["epoch"] > before["leader"]["epoch"]
        assert outside(f"[get(cache, prefix) for prefix in {kept, elsewhere}]") == [0, NUM_BLOCKS]
        assert outside(f"put(cache, {during}).num_stored") == NUM_BLOCKS
        assert inside("put(cache, 5).num_stored") == 0

    for client in (outside, inside):
        wait_until(lambda client=client: client(f"get(cache, {kept})") == NUM_BLOCKS, timeout_s=90)
        assert client(f"[get(cache, prefix) for prefix in {removed, elsewhere, during}]") == [0, NUM_BLOCKS, NUM_BLOCKS]
    wait_until(lambda: not outside("admin.status().warnings"), timeout_s=90)
    assert outside("admin.status().used_bytes") == 3 * prefix_bytes

    head.run(*command, "down")
    assert not any("kvcluster" in host.run("ls", "/dev/shm") for host in lan.hosts)
