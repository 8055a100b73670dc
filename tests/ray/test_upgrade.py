"""One cluster on a Ray of two nodes, which each test takes a step further."""

import contextlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import ray

import kvcluster
from kvcluster import KVClusterError
from kvcluster._pool.memory.orphans import remove_orphans
from kvcluster._ray.lifecycle.cluster import bring_up, take_down
from kvcluster._ray.private_ray.local import LocalRay
from kvcluster._ray.upgrade import upgrade
from kvcluster._ray.upgrade.changes import RequestedSettings
from kvcluster._workloads.fleet.chat import generate_chats
from kvcluster._workloads.fleet.engine import Shape
from kvcluster._workloads.replay.worker import Worker
from tests.harness import MODEL, blocks_for
from tests.ray.support import serving, shm_folder, wait_for

pytestmark = [pytest.mark.ray, pytest.mark.timeout(900)]
BLOCK_BYTES = 4096
GATEWAY_PORTS = ("rpc_port", "http_port", "admin_rpc_port", "admin_http_port")
# What `ray job submit --py-modules ... -- kvcluster ...` comes down to, without the seconds that a dashboard takes.
JOB = """
import os, ray
from kvcluster._cli import main
environment = {"py_modules": [os.path.abspath("kvcluster")], "env_vars": {"RELEASE": "second"}}
ray.init(runtime_env=environment, logging_level="ERROR", log_to_driver=False)
main()
"""


@pytest.fixture(scope="module")
def local():
    with LocalRay() as local:
        local.add_node({"tier": "gpu"})
        yield local


@pytest.fixture(scope="module")
def cluster(local):
    settings = {"memory_bytes": "16MiB", "num_managers": 1, "policy": "lru", "metrics_port": 0, "groups": {"chat": {}}}
    with shm_folder() as shm, kvcluster.start(shm_path=str(shm), **settings) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def count_canaries(local, cluster):
    """Blocks on each node that nothing writes again, so that a loss cannot be made good unnoticed."""
    options = {"block_size": 4, "specs": {"kv": BLOCK_BYTES}, "model": MODEL, "group": "chat", "timeout_s": 60}
    chains = np.arange(1, 401).reshape(2, 200)
    for node_id, keys in zip(local.node_ids, chains, strict=True):
        cache = kvcluster.Cache(kvcluster.connect(), "canary", node_id=node_id, **options)
        assert cache.put(keys, blocks_for(keys, BLOCK_BYTES)).num_stored == 200
    assert [pool.num_blocks for pool in cluster.status().pools] == [200, 200]

    def count():
        out = np.zeros((2, 200, BLOCK_BYTES), np.uint8)
        num_hits = sum(cache.get(keys, rows) for keys, rows in zip(chains, out, strict=True))
        assert num_hits < 400 or np.array_equal(out.reshape(400, -1), blocks_for(chains.ravel(), BLOCK_BYTES))
        return num_hits

    return count


def pids(cluster):
    status = wait_for(lambda: (status := cluster.status()).publisher and status)
    return {
        each.pid for each in (*status.managers, *serving(cluster).values(), status.publisher, status.gateway) if each
    }


@contextlib.contextmanager
def replaying(node_ids, shm):
    """The replay's workers, in laps of a workload that fits, and `clean` in a loop. Yields what they counted."""
    requests, stop, counts = generate_chats(40, seed=0), threading.Event(), Counter()

    def work(node_id):
        worker, own = Worker(kvcluster.connect(), Shape("replay", requests[0].block_size, 1, 256)), Counter()
        for request in itertools.cycle(requests):
            own.update(worker.serve([node_id], [(0, request)]).counts)
            if stop.wait(0.05):
                break
        return own

    def clean():
        reasons = Counter()
        while not stop.wait(0.05):
            for verdict in remove_orphans(shm):
                reasons.update(
                    removed=int(not verdict.kept_because), restarting=int("restarting" in verdict.kept_because)
                )
        return reasons

    with ThreadPoolExecutor() as threads:
        workers = [threads.submit(clean), *(threads.submit(work, node_id) for node_id in node_ids)]
        try:
            yield counts
        finally:
            stop.set()
        for worker in workers:
            counts.update(worker.result())


def test_a_change_that_cannot_be_applied_is_refused_before_anything_is_touched(cluster, count_canaries, tmp_path):
    before, config = pids(cluster), cluster.config
    (tmp_path / "secret").write_text("another-secret-of-some-length")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for settings, reason in [
            ({"shm_path": str(tmp_path)}, "shm_path cannot change"),
            ({"secret_file": str(tmp_path / "secret")}, "the secret cannot change"),
            ({"groups": {"chat": {"key_hash": "tair"}}}, "'chat' has instances, so its key_hash"),
            ({"groups": {}}, "'chat' has instances, so it cannot be removed"),
            ({"node_selector": {"tier": "none"}}, "no node has the labels"),
            ({"memory_bytes": "1PiB"}, "on node .* needs .* beside its present arena"),
            ({"publisher_port": taken.getsockname()[1]}, r"\(publisher_port\): Address already in use"),
            ({"event_sinks": {"no.such:Sink": {}}}, "cannot import the event sink"),
        ]:
            with pytest.raises(KVClusterError, match=f"nothing was changed: .*{reason}"):
                cluster.apply(**settings)
    assert (pids(cluster), kvcluster.attach().config, count_canaries()) == (before, config, 400)


def test_a_cluster_of_another_wire_protocol_is_left_alone(cluster, count_canaries, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("kvcluster._ray.lifecycle.cluster.PROTOCOL_VERSION", -1)
        commands = (
            kvcluster.attach,
            kvcluster.start,
            lambda: bring_up(RequestedSettings.read(None), "none", apply=True),
            lambda: take_down(cluster.config, purge=False),
        )
        for command in commands:
            with pytest.raises(KVClusterError, match="run `down` with kvcluster"):
                command()
    assert count_canaries() == 400


def test_a_quota_changes_without_replacing_an_actor(cluster):
    before = pids(cluster)
    [line] = cluster.apply(groups={"chat": {"quota_bytes": "8MiB"}})
    assert line.startswith("groups.chat: {quota_bytes = none") and "-> {quota_bytes = 8 MiB" in line
    assert {group.name: group.quota_bytes for group in cluster.status().groups}["chat"] == 8 << 20
    assert (pids(cluster), cluster.apply()) == (before, [])


def test_an_interrupted_or_failed_upgrade_is_finished_by_the_next(
    local, cluster, count_canaries, tmp_path, monkeypatch
):
    monkeypatch.setattr(upgrade, "_LOCK_TIMEOUT_S", 0.5)
    settings = {"forget_pool_after_s": 600, "memory_bytes": "8MiB", "node_selector": {"tier": "gpu"}}
    settings |= {"gateway": True, "shared_files_path": str(tmp_path), **dict.fromkeys(GATEWAY_PORTS, 0)}
    before, addresses = pids(cluster), cluster.client_env()["KVCLUSTER_ADDRESS"].split(",")

    def interrupt(activity, _fraction):
        if activity.startswith("Replacing pool"):
            with pytest.raises(KVClusterError, match="another `up --apply`"):
                cluster.apply()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        bring_up(RequestedSettings.read(None, **settings), "none", interrupt, apply=True)
    with pytest.raises(KVClusterError, match=r"the last upgrade is unfinished for pool-.*publisher"):
        bring_up(RequestedSettings.read(None, **settings), "none", on_differences=print)
    assert count_canaries() == 400
    leader = cluster.status().leader
    assert leader.pid not in before

    with socket.socket() as thief:
        thief.bind(("127.0.0.1", 0))
        thief_port = settings["pool_port"] = thief.getsockname()[1]
    with socket.socket() as thief:

        def take_the_port(activity, _fraction):
            if activity.startswith("Replacing pool"):
                thief.bind(("127.0.0.1", thief_port))

        with pytest.raises(KVClusterError, match=r"stopped part way: the pool on node .*\(pool_port\)"):
            bring_up(RequestedSettings.read(None, **settings), "none", take_the_port, apply=True)
        assert cluster.apply(**settings | {"pool_port": 0}) == [f"pool_port: {thief_port} -> 0"]
    status = cluster.status()
    # The spare that led meanwhile is gone, and the only manager is where clients knew it.
    assert [(each.pid, each.address) for each in status.managers] == [(leader.pid, addresses[0])]
    assert {node: pool.memory_bytes for node, pool in serving(cluster).items()} == {local.node_ids[1]: 8 << 20}
    assert len(os.listdir(cluster.config.shm_path)) == 1
    assert not pids(cluster) & before
    assert status.gateway.node_id == local.node_ids[0]
    assert len(set(status.gateway.endpoints.values())) == 4
    assert count_canaries() == 400


def test_new_code_is_applied_under_a_replay_and_no_block_is_lost(local, cluster, count_canaries, tmp_path):
    shutil.copytree(Path(kvcluster.__file__).parent, tmp_path / "kvcluster", ignore=shutil.ignore_patterns("*.pyc"))
    (tmp_path / "kvcluster" / "added.py").write_text("")
    variables = {
        "RAY_ADDRESS": local.address,
        "RAY_AUTH_TOKEN_PATH": local.token_path,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Uploading __pycache__ too saves compiling the kernels again.
        "RAY_OVERRIDE_RUNTIME_ENV_DEFAULT_EXCLUDES": "",
    }

    def up(*flags):
        settings = "--memory-bytes", "32MiB", "--num-managers", "2", "--node-selector", ""
        command = [sys.executable, "-c", JOB, "up", *settings, *flags]
        return subprocess.run(command, env=os.environ | variables, cwd=tmp_path, capture_output=True, text=True)

    before, preview = pids(cluster), up()
    assert (preview.returncode, pids(cluster)) == (1, before), preview.stderr
    assert [line.partition(":")[0] for line in preview.stdout.splitlines()] == [
        *("code", "runtime_env.env_vars", "runtime_env.py_modules", "memory_bytes", "node_selector", "num_managers")
    ]
    assert "memory_bytes: 8 MiB -> 32 MiB" in preview.stdout and "second" not in preview.stdout

    with replaying(local.node_ids, Path(cluster.config.shm_path)) as counts:
        applied = up("--apply", "--json")
    assert applied.returncode == 0, applied.stderr
    assert [pool["memory_bytes"] for pool in json.loads(applied.stdout)["pools"]] == [32 << 20] * 2
    assert counts["wrong_blocks"] == 0 and counts["read_blocks"] > 0 and counts["stored_blocks"] > 0
    assert counts["restarting"] > 0 and counts["removed"] == 0
    assert count_canaries() == 400
    assert not any(group.num_evicted_blocks for group in cluster.status().groups)

    # What the new leader creates has the new job's runtime_env too, although that job has ended.
    victim = cluster.status().publisher.pid
    ray.kill(cluster.publisher)
    after = wait_for(lambda: victim not in (now := pids(cluster)) and now)
    assert len(after) == 6 and not after & before
    actors = [*cluster.managers, *cluster.pools, cluster.publisher]
    calls = [actor.__ray_call__.remote(lambda _: os.environ.get("RELEASE")) for actor in actors]
    assert ray.get(calls) == ["second"] * 5
