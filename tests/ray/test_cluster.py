"""Clusters on one shared Ray of two nodes."""

import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import ray

import kvcluster
from kvcluster import ClientErrorCode, KVClusterError, QueryType
from kvcluster._client.stub.stub import STUB_METHODS
from kvcluster._ray.actors import reconciler
from kvcluster._ray.actors.actors import open_roster
from kvcluster._ray.actors.names import POOL_PREFIX
from kvcluster._ray.actors.placement import MEMORY_LABEL
from kvcluster._ray.actors.roster import live_nodes
from kvcluster._ray.gcs import Gcs
from kvcluster._ray.lifecycle import teardown
from kvcluster._ray.lifecycle.cluster import take_down
from kvcluster._ray.private_ray.local import LocalRay
from kvcluster._ray.runs import RunRecord, read_run
from tests.ray.support import MEMORY_BYTES, bare_machine, blocks, is_running, open_cache, serving, shm_folder, wait_for

pytestmark = pytest.mark.ray

OK = ClientErrorCode.ER_OK
ON_ONE_NODE = {"memory_bytes": MEMORY_BYTES, "node_selector": {"tier": "gpu"}, "num_managers": 1}


@pytest.fixture(scope="module")
def local():
    with LocalRay() as local:
        local.add_node({"tier": "gpu", MEMORY_LABEL: "8MiB"})
        yield local


@pytest.fixture(scope="module")
def cluster(local):
    with shm_folder() as shm, kvcluster.start(memory_bytes=MEMORY_BYTES, shm_path=str(shm)) as cluster:
        yield cluster


@pytest.fixture
def shm():
    with shm_folder() as folder:
        yield folder


def traces(name, shm):
    """Whatever Ray and the machine still hold of the cluster of that name."""
    actors = [actor for actor in ray.util.list_named_actors(all_namespaces=True) if name in actor["namespace"]]
    return [*actors, *Gcs.of_this_process().keys(name), *shm.iterdir()]


def test_start_returns_with_a_pool_on_each_node_and_managers_spread(local, cluster):
    head, worker = local.node_ids
    assert {node: pool.memory_bytes for node, pool in serving(cluster).items()} == {head: MEMORY_BYTES, worker: 8 << 20}
    status = cluster.status()
    assert {manager.node_id for manager in status.managers} == {head, worker}
    assert status.warnings == []
    assert ray.get(cluster.leader.ready.remote()) == status.leader.pid
    assert {ray.get(each.ready.remote()) for each in cluster.managers} == {each.pid for each in status.managers}
    assert {ray.get(each.ready.remote()) for each in cluster.pools} == {each.pid for each in status.pools}


def test_starting_again_attaches_and_leaves_the_cluster_running(cluster):
    pids = {pool.pid for pool in cluster.status().pools}
    with kvcluster.start(memory_bytes="4MiB") as again, kvcluster.attach() as attached:
        assert again.config == pickle.loads(pickle.dumps(attached)).config == cluster.config
    with pytest.raises(KVClusterError, match="memory_bytes is 4 MiB, not 8 KiB"):
        kvcluster.start(memory_bytes=8192)
    with pytest.raises(KVClusterError, match="no cluster named 'other'"):
        kvcluster.attach("other")
    assert {pool.pid for pool in cluster.status().pools} == pids


def test_the_store_is_private_to_a_run(local):
    first, second = (Gcs.of_this_process().of_run(run_id) for run_id in ("r1", "r12"))
    assert first.put_if_absent("a/1", b"x") and not first.put_if_absent("a/1", b"y")
    first.put("b", b"z")
    second.put("a/2", b"other")
    assert (first.get("a/1"), first.get("a/2"), first.keys("a/")) == (b"x", None, ["a/1"])
    first.clear()
    assert (first.keys(""), second.keys("")) == ([], ["a/2"])
    second.delete("a/2")
    assert second.keys("") == []


def test_the_leaders_handle_has_every_stub_method(cluster):
    leader, called = kvcluster.attach().leader, set()

    def call(method, *args, **kwargs):
        called.add(method)
        return ray.get(getattr(leader, method).remote(*args, **kwargs))

    keys, prefix, model = [1, 2, 3], QueryType.QT_PREFIX_MATCH, kvcluster.ModelDeployment(model_name="m", dtype="bf16")
    address = cluster.status().leader.address
    call("remove_all_connections")
    assert call("get_cluster_info")[0] == OK, "one job has cut off the others"
    assert call("add_connection", address, 1000) == OK
    assert call("register_instance", "", "default", "handle", 4, {"kv": 4096}, model, {})[0] == OK
    assert call("get_instance_info", "", instance_id="handle")[1].block_size == 4
    code, write = call("start_write_cache", "", "handle", keys, [], [], 30)
    assert (code, len(write.locations)) == (OK, 3)
    assert call("finish_write_cache", "", "handle", write.write_session_id, 3, write.locations) == OK
    assert call("get_cache_location_len", "", "handle", prefix, keys, [], 0) == (OK, 3)
    assert list(call("get_cache_location", "", "handle", prefix, keys, [], 0, 0, [])[1]) == list(write.locations)
    assert len(call("get_cache_meta", "", "handle", keys, [], 0, 0)[1].metas) == 3
    assert [item.block_key for item in call("get_cache_meta_detail", "", "handle", keys, [], 0, 0)[1]] == keys
    assert str(call("get_cluster_info", "", "handle")[1].leader_endpoint.meta_rpc_port) == address.split(":")[1]
    assert call("remove_cache", "", "handle", [3], [], 0) == OK
    assert call("trim_cache") is True
    assert called == set(STUB_METHODS)
    for manager in cluster.managers:
        assert ray.get(manager.get_cache_location_len.remote("", "handle", prefix, keys, [], 0)) == (OK, 2)


def test_a_stub_works_in_tasks_and_actors(cluster):
    @ray.remote(num_cpus=0)
    def write(stub):
        return open_cache(stub, "pickled").put([7, 8], blocks(2)).num_stored

    @ray.remote(num_cpus=0)
    class Reader:
        def __init__(self, stub):
            self.cache = open_cache(stub, "pickled")

        def read(self):
            out = np.zeros_like(blocks(2))
            return self.cache.get([7, 8], out), out

    stub = kvcluster.connect()
    assert ray.get(write.remote(stub)) == 2
    assert open_cache(stub, "pickled").match([7, 8]) == 2
    reader = Reader.remote(stub)
    num_hits, out = ray.get(reader.read.remote())
    assert num_hits == 2
    assert np.array_equal(out, blocks(2))


def test_a_process_without_ray_connects_by_address_or_by_a_pickled_stub(cluster):
    code = """if True:
        import pickle, sys, kvcluster
        for stub in (kvcluster.connect(), pickle.load(sys.stdin.buffer)):
            print(stub.get_instance_info("", "absent")[0].name, "ray" in sys.modules)"""
    stub = pickle.dumps(kvcluster.connect())
    output = subprocess.check_output([sys.executable, "-c", code], input=stub, env=os.environ | cluster.client_env())
    assert output.decode().splitlines() == ["ER_SERVICE_INSTANCE_NOT_EXIST False"] * 2


@pytest.mark.parametrize("way", ["RAY_ADDRESS", "ray start"])
def test_another_process_finds_the_running_ray(local, cluster, way):
    code = """if True:
        import ray, kvcluster
        print(kvcluster.connect(timeout_s=60).get_instance_info("", "absent")[0].name, ray.is_initialized())
        with kvcluster.start() as cluster:
            ray.shutdown()
            print(cluster.status().leader.pid)"""
    variables = {"RAY_AUTH_TOKEN_PATH": local.token_path, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with bare_machine() as machine:
        if way == "RAY_ADDRESS":
            variables["RAY_ADDRESS"] = local.address
        else:
            (machine.temp / "ray").mkdir()
            (machine.temp / "ray" / "ray_current_cluster").write_text(local.address)
        result = machine.python("-c", code, KVCLUSTER_SHM_PATH="", **variables)
    assert result.stdout.split() == ["ER_SERVICE_INSTANCE_NOT_EXIST", "False", str(cluster.status().leader.pid)], result


def test_a_process_without_rays_token_gets_errors_and_lives(local, cluster):
    code = """if True:
        import os, kvcluster
        for path in (None, "absent"):
            os.environ.update({"RAY_AUTH_TOKEN_PATH": path} if path else {})
            stub = kvcluster.connect(timeout_s=1)
            while stub.get_instance_info("", "absent")[0] and "token" not in stub.last_error:
                pass
            print(stub.last_error)
        try:
            kvcluster.attach()
        except kvcluster.KVClusterError as error:
            print(error)"""
    variables = {"RAY_ADDRESS": local.address, "RAY_AUTH_MODE": "token", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with bare_machine() as machine:
        result = machine.python("-c", code, **variables)
    assert result.returncode == 0, result.stderr
    assert [local.address in line and "token" in line for line in result.stdout.splitlines()] == [True] * 3, result


def test_the_secret_is_on_no_command_line_and_in_no_log(local, cluster):
    secret = cluster.client_env()["KVCLUSTER_SECRET"]
    assert len(secret) >= 32
    assert not any(secret in " ".join(each.info["cmdline"] or []) for each in psutil.process_iter(["cmdline"]))
    logs = [path for path in local.folder.glob("ray/session/logs/**/*") if path.is_file()]
    assert logs
    assert not any(secret.encode() in path.read_bytes() for path in logs)


def test_groups_and_instances_are_managed(cluster):
    cluster.set_group("chat", quota_bytes="1MiB")
    assert {group.name: group.quota_bytes for group in cluster.status().groups}["chat"] == 1 << 20
    cluster.remove_group("chat")
    assert open_cache(kvcluster.connect(), "doomed").put([1], blocks(1)).num_stored == 1
    cluster.remove_instance("doomed")
    status = cluster.status()
    assert "chat" not in [group.name for group in status.groups]
    assert "doomed" not in [instance.instance_id for instance in status.instances]
    with pytest.raises(ValueError, match="not a size"):
        cluster.set_group("chat", quota_bytes="lots")


def test_actors_that_are_gone_for_good_are_replaced(cluster):
    def pids():
        status = cluster.status()
        managers = [manager for manager in status.managers if manager.role != "unreachable"]
        return {each.pid for each in (*managers, *serving(cluster).values())}

    victims = [cluster.leader, cluster.pools[0]]
    victim_pids = {ray.get(victim.ready.remote()) for victim in victims}
    for victim in victims:
        ray.kill(victim)
    wait_for(lambda: len(pids() - victim_pids) == 4)


def test_a_node_whose_pool_fails_is_a_warning_until_it_leaves(local, cluster):
    node_id = local.add_node({MEMORY_LABEL: "1PiB"})
    [warning] = wait_for(lambda: cluster.status().warnings)
    assert node_id[:12] in warning
    assert cluster.config.shm_path in warning
    # The pool is tried again, and the free space that the warning names may have changed.
    [again] = kvcluster.start().status().warnings
    assert again.partition(" has ")[0] == warning.partition(" has ")[0]
    local.kill_node(node_id)
    wait_for(lambda: not cluster.status().warnings)


def test_concurrent_starts_make_one_cluster_and_down_leaves_nothing(local, shm):
    with ThreadPoolExecutor(3) as threads:
        clusters = list(threads.map(lambda _: kvcluster.start(name="race", shm_path=str(shm), **ON_ONE_NODE), range(3)))
    [status] = {each.status().leader.pid: each.status() for each in clusters}.values()
    assert [pool.node_id for pool in status.pools] == [local.node_ids[1]]
    assert [manager.node_id for manager in status.managers] == [local.node_ids[1]]
    store = Gcs.of_this_process().of_run(read_run(Gcs.of_this_process(), "race").run_id)
    assert store.keys("")
    assert list(shm.iterdir())

    for each in clusters:
        each.down()
    assert traces("race", shm) == store.keys("") == []
    wait_for(lambda: not any(is_running(each.pid) for each in (*status.managers, *status.pools)))
    with pytest.raises(KVClusterError, match="no cluster named"):
        clusters[0].status()


def test_a_start_that_fails_says_why_and_leaves_nothing(local, shm):
    with pytest.raises(KVClusterError, match=str(shm)) as raised:
        kvcluster.start(name="huge", shm_path=str(shm), memory_bytes="1PiB", num_managers=1)
    assert "\n" not in str(raised.value)
    assert traces("huge", shm) == []


def test_half_started_and_half_stopped_clusters_are_mended(local, shm):
    gcs, record = Gcs.of_this_process(), RunRecord(config={"name": "half", "shm_path": str(shm), **ON_ONE_NODE})
    gcs.put("half", record.encode())
    [old_pool] = serving(kvcluster.start(name="half")).values()

    gcs.put("half", record.model_copy(update={"state": "stopping"}).encode())
    with kvcluster.start(record.config) as cluster:
        [new_pool] = serving(cluster).values()
        assert new_pool.pid != old_pool.pid
        assert gcs.of_run(record.run_id).keys("") == []
        # With nobody left to replace it, only `down` can delete its arena.
        ray.kill(cluster.managers[0])
        ray.kill(cluster.pools[0])
    assert traces("half", shm) == []


def test_down_keeps_the_disk_tier_unless_it_purges(local, shm, tmp_path):
    settings = {"name": "disk", "shm_path": str(shm), "disk_path": str(tmp_path), "disk_bytes": "16MiB", **ON_ONE_NODE}

    def start_and_count_new_blocks():
        cluster = kvcluster.start(**settings)
        return cluster, open_cache(kvcluster.connect("disk"), "kept").put([1, 2], blocks(2)).num_stored

    def files():
        return [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]

    cluster, num_new = start_and_count_new_blocks()
    assert num_new == 2
    cluster.down()
    cluster, num_new = start_and_count_new_blocks()
    assert num_new == 0 and cluster.status().instances[0].num_blocks == 2
    # As an interrupted `down` leaves it.
    ray.get([pool.stop.remote(False) for pool in cluster.pools])
    assert take_down(cluster.config, purge=True) and not files()

    cluster, num_new = start_and_count_new_blocks()
    assert num_new == 2 and files()
    for actor in (*cluster.managers, *cluster.pools):
        ray.kill(actor)
    assert take_down(cluster.config, purge=True) and not files()

    cluster, num_new = start_and_count_new_blocks()
    cluster.down()
    assert num_new == 2 and files()
    moved_away = cluster.config.model_copy(update={"node_selector": {"tier": "none"}})
    assert not take_down(moved_away, purge=True) and not files()


def test_ended_secrets_stay_ended_and_live_shared_files_stay(local, shm, tmp_path):
    (tmp_path / "secret").write_text("0123456789abcdef")
    paths = {"secret_file": "secret", "state_path": "state", "shared_files_path": "files"}
    settings = {"name": "teams", "shm_path": str(shm), "groups": {"rotated": {}, "removed": {}, "kept": {}}}
    settings |= {setting: str(tmp_path / name) for setting, name in paths.items()} | ON_ONE_NODE
    ports = dict.fromkeys(("rpc_port", "http_port", "admin_rpc_port", "admin_http_port"), 0)

    def versions(cluster):
        return [group.secret_version for group in sorted(cluster.list_groups(), key=lambda group: group.name)]

    # The leader is not on the head, which keeps the record.
    with kvcluster.start(gateway=True, **ports, **settings) as cluster:
        cluster.rotate_secret("rotated")
        cluster.remove_group("removed")
        token = cluster.metrics_token()
        with pytest.raises(KVClusterError, match="another cluster named 'teams' is running"):
            teardown.clean_up_after(cluster.config, purge=True)
        cluster.down(purge=True)
    assert not list((tmp_path / "files").iterdir())
    with kvcluster.start(**settings) as cluster:
        assert (versions(cluster), cluster.metrics_token()) == ([0, 0, 1, 1], token)
        shutil.rmtree(tmp_path / "state")
        (tmp_path / "state").touch()
        with pytest.raises(KVClusterError, match=r"cannot be recorded in .*secret_version = 1 "):
            cluster.rotate_secret("kept")
        cluster.apply(groups=settings["groups"] | {"kept": {"secret_version": 1}})
        assert versions(cluster) == [0, 1, 1, 1]


def test_a_pool_that_is_created_during_down_leaves_no_arena(local, shm, monkeypatch):
    record = RunRecord(config={"name": "late", "shm_path": str(shm), **ON_ONE_NODE})
    gcs, node_id, sweep = Gcs.of_this_process(), local.node_ids[1], teardown._sweep_nodes
    gcs.put("late", record.encode())

    def sweep_and_create(*arguments):
        monkeypatch.undo()
        failures = sweep(*arguments)
        open_roster(gcs, record).create(POOL_PREFIX + node_id, node_id)
        wait_for(lambda: any(shm.iterdir()))
        return failures

    monkeypatch.setattr(teardown, "_sweep_nodes", sweep_and_create)
    kvcluster.attach("late").down()
    assert not traces("late", shm)


def test_shared_files_that_cannot_be_purged_do_not_keep_the_name(local, shm, tmp_path):
    config = {"name": "stuck", "shm_path": str(shm), "gateway": True, "shared_files_path": str(tmp_path)}
    folder = tmp_path / ".kvcluster/stuck/nfs_01"
    folder.mkdir(0o700, parents=True)
    # A segment that cannot be read.
    (folder / f"{1:020}-{1:012}.log").mkdir()
    Gcs.of_this_process().put("stuck", RunRecord(config=config).encode())
    with pytest.raises(KVClusterError, match="is down, but its shared files remain"):
        kvcluster.attach("stuck").down(purge=True)
    assert not traces("stuck", shm)


def test_a_standby_moves_off_the_leaders_node_once_things_have_settled(local, shm):
    config = {"name": "move", "shm_path": str(shm), "node_selector": {"tier": "none"}}
    gcs, record = Gcs.of_this_process(), RunRecord(config=config)
    roster = open_roster(gcs, record)
    # In this state the real leader does not reconcile, which leaves that to the test and its clock.
    gcs.put("move", record.model_copy(update={"state": "stopping"}).encode())
    head, worker = local.node_ids
    ray.get([roster.create(f"manager-{index}", head).ready.remote() for index in range(2)])
    mover = reconciler.Reconciler(roster)

    def nodes_after_step(now_s):
        mover.step(live_nodes(), now_s, leader="manager-0")
        return [report.node_id for report in roster.reports("manager-").values()]

    assert nodes_after_step(0) == nodes_after_step(reconciler.SETTLE_S - 1) == [head, head]
    wait_for(lambda: nodes_after_step(reconciler.SETTLE_S) == [head, worker])
    kvcluster.attach("move").down()
    assert traces("move", shm) == []


def test_an_only_manager_returns_elsewhere_when_its_node_dies(local, shm):
    node_id = local.add_node({"tier": "doomed"})
    settings = ON_ONE_NODE | {"node_selector": {"tier": "doomed"}}
    with kvcluster.start(name="lone", shm_path=str(shm), **settings) as cluster:
        assert cluster.status().leader.node_id == node_id
        local.kill_node(node_id)
        wait_for(lambda: cluster.status().leader.node_id != node_id and not cluster.pools)
        assert len(cluster.managers) == 1
