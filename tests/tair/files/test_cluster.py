"""Shared files beside real pools, with real sockets and threads."""

import os
import threading

import pytest

from kvcluster._protocol import messages as m
from kvcluster._tair import messages as f
from tests.events.support import Collecting, PublishedCluster, get, put
from tests.harness import LocalCluster, wait_until
from tests.tair.files.rig import Instance, data_files, paths_of

_REPLIES = {m.Query: f.Placed, m.StartWrite: f.Placed}


def ask(cluster, request, reply_type):
    return cluster.stub.shared_session.call(request, reply_type, cluster.stub.shared_session.deadline_s())


def in_files(cluster, cache):
    """The same instance, as a client of the gateway has it."""
    put(cache, [0])
    registration = ask(cluster, m.Describe(instance_id="instance"), m.Registration)
    return Instance(lambda call: ask(cluster, call, _REPLIES.get(type(call.request), m.Done)), registration)


@pytest.fixture
def settings(root):
    return {"gateway": True, "shared_files_path": str(root)}


def test_pools_and_files_keep_apart_through_a_failover(settings, root, monkeypatch):
    threads, real_open = set(), os.open

    def noting_thread(path, *arguments, **options):
        if str(path).startswith(str(root)):
            threads.add(threading.current_thread().name)
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", noting_thread)
    with LocalCluster(num_managers=2, **settings) as cluster:
        cache = cluster.cache()
        files = in_files(cluster, cache)
        put(cache, [1, 2])
        kept = files.put([2, 3])
        files.put([1])
        files.remove([1])
        files.fill(files.start([4]))
        cluster.crash_leader()
        assert files.read(range(5)) == [2, 3]
        assert get(cache, [1, 2, 3]) == 2
        wait_until(lambda: data_files(root) == paths_of(kept))
    assert "kvcluster-apart" in threads
    assert "kvcluster-reactor" not in threads


@pytest.mark.parametrize("has_disk", [False, True])
def test_restart_brings_back_the_files_and_the_disk_tier(settings, tmp_path, has_disk):
    settings |= {"name": f"files-{os.getpid()}"}
    settings |= {"disk_path": str(tmp_path / "disk"), "disk_bytes": 16 << 20} if has_disk else {}
    with LocalCluster(**settings) as cluster:
        cache = cluster.cache()
        in_files(cluster, cache).put([1, 2])
        put(cache, [5, 6])
    with LocalCluster(**settings) as cluster:
        cache = cluster.cache()
        assert in_files(cluster, cache).read([1, 2, 5]) == [1, 2]
        assert get(cache, [5, 6]) == 2 * has_disk


def test_a_disk_tier_remembers_which_instances_are_kept_while_the_gateway_is_off(settings, tmp_path):
    disk = {"name": f"files-{os.getpid()}", "disk_path": str(tmp_path / "disk"), "disk_bytes": 16 << 20}
    with LocalCluster(**settings, **disk) as cluster:
        put(cluster.cache(), [1])
        uid = ask(cluster, m.Describe(instance_id="instance"), m.Registration).uid
        ask(cluster, f.KeepInstance(uid=uid), f.InstanceSettings)
    with LocalCluster(**disk, forget_instance_after_s=1) as cluster:
        cluster.stub.remove_cache("", "instance", [1], [], [])
        cluster.cache("other")
        wait_until(lambda: len(cluster.status().instances) < 2)
        assert [each.instance_id for each in cluster.status().instances] == ["instance"]


def test_status_warns_of_an_unavailable_storage(settings, root):
    root.touch()
    with LocalCluster(**settings) as cluster:
        assert put(cluster.cache(), [1]).num_stored == 1
        assert any(f"nfs_01 at {root}/ is unavailable" in warning for warning in cluster.status().warnings)


def test_calls_make_events_and_metrics(settings):
    sinks = {"tests.events.support:Collecting": {"label": "files"}}
    with PublishedCluster(event_sinks=sinks, **settings) as cluster:
        files, events = in_files(cluster, cluster.cache()), Collecting.by_label["files"].events
        files.put([1, 2, 3])
        files.find([1, 2, 9])
        files.remove([3])
        cluster.wait_for_metric(2 * 4096, "group_file_bytes", group="default")
        assert cluster.metric("storage_available", storage="nfs_01") == 1
        policy = f.GroupPolicy(version=2, watermark=0)
        ask(cluster, f.UpdateFileGroup(name="default", policy=policy, current_version=1, call_id=1), m.Done)
        cluster.wait_for_metric(2, "evicted_blocks_total")
        wait_until(lambda: events and events[-1].type == "CacheReclaimSubmit")
        kinds = [event.type for event in events[-5:]]
        assert kinds == ["StartWriteCache", "FinishWriteCache", "GetCacheLocation", "RemoveCache", "CacheReclaimSubmit"]
        assert list(events[-3].keys) == [1, 2, 9]
