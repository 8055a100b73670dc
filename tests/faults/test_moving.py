"""Every actor moves to another host, while a client that has only a DNS name and a secret keeps working."""

import contextlib
import json
import sys

import pytest

from tests.faults.client import NUM_BLOCKS
from tests.faults.hosts import Lan, why_not_possible
from tests.harness import wait_until

pytestmark = [pytest.mark.ray, pytest.mark.timeout(900)]
COMMAND = [sys.executable, "-m", "kvcluster"]
NAME, SECRET = "cache.test", "a-secret-that-outlasts-the-cluster"
# Each host has a network of its own, so these are always free.
CONFIG = """
memory_bytes = "4MiB"
num_managers = 1
pool_port = 7100
node_selector = { tier = "cache" }
"""
QUICK_RAY = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0, "enable_worker_prestart": False}
QUICK_RAY |= {"enable_metrics_collection": False}
HEAD = ["--head", "--port=6379", "--include-dashboard=false", f"--system-config={json.dumps(QUICK_RAY)}"]
LABELS = "--labels=tier=cache"


@pytest.fixture
def lan(tmp_path):
    if reason := why_not_possible():
        pytest.skip(reason)
    with contextlib.ExitStack() as stack:
        yield Lan(stack, tmp_path, num_hosts=5)


def test_a_client_with_one_name_follows_every_actor_to_a_new_address(lan, tmp_path):
    head, first, second, new_head, outside = lan.hosts
    (tmp_path / "secret").write_text(SECRET + "\n")
    (tmp_path / "c.toml").write_text(CONFIG)
    up = [*COMMAND, "up", "--config", str(tmp_path / "c.toml"), "--secret-file", str(tmp_path / "secret")]
    head.start_ray(*HEAD)
    first.start_ray(f"--address={head.address}:6379", LABELS)
    assert SECRET not in head.run(*up)

    # Of the name's records, only one has anything at the port.
    outside.name_hosts(NAME, [head, first, second])
    client = outside.client({"KVCLUSTER_ADDRESS": f"{NAME}:7100", "KVCLUSTER_SECRET": SECRET})

    def hosts_once_it_stores(prefix):
        wait_until(lambda: client(f"put(cache, {prefix}).num_failed") == 0, timeout_s=300)
        assert client(f"get(cache, {prefix})") == NUM_BLOCKS
        status = wait_until(lambda: (status := client("admin.status().model_dump()"))["publisher"] and status, 120)
        pools = [pool for pool in status["pools"] if pool["state"] == "serving"]
        return [lan.host_at(actor["address"]) for actor in (*status["managers"], *pools, status["publisher"])]

    assert hosts_once_it_stores(1) == [first, first, head]
    assert "Kept" in first.run(*COMMAND, "clean", "--force")

    second.start_ray(f"--address={head.address}:6379", LABELS)
    first.kill_processes()
    outside.name_hosts(NAME, [head, second])
    manager_host, *others = hosts_once_it_stores(2)
    assert manager_host in (second, head) and others == [second, head]

    error = head.run(*COMMAND, "down", exit_code=1)
    assert f"at {first.address}: it has left Ray" in error and second.address not in error
    assert "kvcluster" not in second.run("ls", "/dev/shm")
    assert "Removed" in first.run(*COMMAND, "clean")
    assert "kvcluster" not in first.run("ls", "/dev/shm")
    assert client("get(cache, 2)") == 0

    for host in (head, second):
        host.kill_processes()
    new_head.start_ray(*HEAD, LABELS)
    new_head.run(*up)
    outside.name_hosts(NAME, [head, new_head])
    assert hosts_once_it_stores(3) == [new_head] * 3
    assert not client("has_loaded_ray()")
