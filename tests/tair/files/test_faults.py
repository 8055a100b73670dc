"""Failover, restart, deposed leaders, damaged manifests, and file systems that hang or fail."""

import shutil

import msgspec
import pytest

from kvcluster import KVClusterError
from kvcluster._core.records import FREE, STORED
from kvcluster._core.settings.shared_files import Storage
from kvcluster._protocol import messages as m
from kvcluster._tair import messages as f
from kvcluster._tair.storage import manifest as shared_manifest
from kvcluster._tair.storage.manifest import Manifest, OutrankedError
from kvcluster._tair.storage.purge import purge_shared_files
from kvcluster._tair.storage.records import frame
from tests.tair.files.rig import SPEC_BYTES, Cluster, Leader, data_files, let_claims_lapse, paths_of, segments


@pytest.fixture
def second(cluster, tmp_path):
    """The root of the storage `second`, which the group `team` uses alone."""
    cluster.add_storage("second", tmp_path / "second")
    cluster.create_group("team", candidates=["second"])
    return tmp_path / "second"


@pytest.mark.parametrize("fault", [Cluster.fail_over, Cluster.restart])
def test_finished_writes_survive_and_all_else_is_deleted(cluster, second, tmp_path, fault):
    instance = cluster.instance(group="team")
    uris = instance.put([1, 2, 3])
    instance.remove([2])
    del uris[2]
    cluster.instance("gone").put([1])
    cluster.remove_instance("gone")
    unfinished = instance.fill(instance.start([4]))
    policy = cluster.group("team").policy
    fault(cluster)
    assert cluster.instance(group="team").uid == instance.uid
    assert instance.find(range(5)) == uris
    assert cluster.group("team").policy == policy
    assert cluster.ask(m.Describe(instance_id="gone"), may_fail=True).code == 55
    with pytest.raises(KVClusterError, match="unknown, finished or expired"):
        instance.finish(unfinished)
    cluster.advance(3.1)
    assert (data_files(tmp_path), cluster.group("team").used_bytes) == (paths_of(uris), 2 * SPEC_BYTES)


def test_deposed_leader_changes_nothing(cluster, root):
    instance, old = cluster.instance(), cluster.leader
    kept = instance.put([1])
    write = instance.fill(instance.start([2]))
    cluster.fail_over()
    assert instance.read([1]) == [1]
    # It has yet to hear of its successor.
    assert not old.manager.term.not_ready_reason()
    for request in (instance.finishing(write), instance.removing([1])):
        assert not any(isinstance(reply, m.Done) for reply in old.send(f.InFiles(request=request)))
    for _ in range(40):
        cluster.advance(0.05)
        old.manager.term.on_tick() if old.manager.term else None
        old.settle()
    cluster.fail_over()
    cluster.advance(3.1)
    assert (instance.read([1, 2]), data_files(root)) == ([1], paths_of(kept))


def test_removal_outlasts_the_predecessors_lease(cluster):
    instance, old = cluster.instance(), cluster.leader
    instance.put([1])
    cluster.fail_over()
    instance.remove([1])
    assert isinstance(old.send(f.InFiles(request=instance.query([1]))).pop(), m.LeaderInfo)


def test_no_file_is_deleted_while_the_predecessor_may_hand_it_out(cluster, root):
    paths = paths_of(cluster.instance().put([1]))
    cluster.fail_over()
    cluster.update_group("default", watermark=0, delete_delay_ms=0)
    cluster.advance(1.5)
    assert data_files(root) == paths
    cluster.advance(0.7)
    assert data_files(root) == set()


def test_append_after_a_takeover_never_counts(cluster, root):
    cluster.instance().put([1])
    storage = Storage("nfs_01", "nfs", str(root), 1)
    old, new, next_one = (Manifest(storage, cluster.config.name, cluster.run.run_id, epoch) for epoch in (7, 8, 9))
    parts, folders = old.open()
    new.open()
    parts["entry"]["state"] = FREE
    with pytest.raises(OSError, match="taken over"):
        old.append(parts, folders)
    assert next_one.open()[0]["entry"][["key", "state"]].tolist() == [(1, STORED)]


def test_earlier_epoch_cannot_claim_the_manifest(root):
    storage = Storage("nfs_01", "nfs", str(root), 1)
    newer = Manifest(storage, "name", "run", 7)
    parts, folders = newer.open()
    let_claims_lapse(root)
    for run_id, epoch in (("run", 6), ("another", 7)):
        with pytest.raises(OutrankedError):
            Manifest(storage, "name", run_id, epoch).open()
    newer.append(parts, folders)


def test_no_storage_of_a_live_cluster_is_mounted_or_added_by_its_namesake(cluster, root, second, tmp_path, monkeypatch):
    monkeypatch.setattr(shared_manifest, "CLAIM_LEASE_S", 3600)
    instance = cluster.instance()
    instance.put([1])
    assert "another cluster of the same name" in Cluster(root).ask(f.ListStorages()).storages[0].problem
    with pytest.raises(KVClusterError, match="another cluster of the same name"):
        Cluster(tmp_path / "own").add_storage("second", second)
    cluster.advance(2)
    assert (cluster.problems(), instance.read([1])) == ({"nfs_01": "", "second": ""}, [1])


def test_a_cluster_that_was_taken_for_dead_never_takes_the_root_back(cluster, root):
    instance = cluster.instance()
    instance.put([1])
    let_claims_lapse(root)
    later = Cluster(root)
    let_claims_lapse(root)
    for _ in range(3):
        cluster.fail_over()
    assert "started later" in cluster.problems()["nfs_01"]
    later.advance(2)
    assert (later.instance().read([1]), instance.find([1])) == ([1], {})


def test_clusters_of_different_names_share_a_root(cluster, root):
    other = Cluster(root, name="other")
    cluster.instance().put([1])
    other.instance().put([1])
    other.remove_instance("model")
    other.advance(1.1)
    assert cluster.instance().read([1]) == [1]


@pytest.mark.parametrize("fault", ["hung", "failing"])
def test_bad_file_system_costs_only_its_storage(cluster, second, file_system, fault):
    victim, bystander = cluster.instance(group="team"), cluster.instance("bystander")
    kept = victim.put([1, 2, 3])
    write = victim.fill(victim.start([4]))
    getattr(file_system, fault).add(second)
    pending = cluster.leader.send(f.InFiles(request=victim.finishing(write)))
    started_s = cluster.time_s
    bystander.put([1, 2])
    bystander.remove([2])
    assert (bystander.read([1, 2]), cluster.time_s) == ([1], started_s)

    victim.remove([2])
    cluster.advance(3)
    assert "'second' was lost during the write" in pending.pop().text
    assert ("not answered" if fault == "hung" else "Input/output error") in cluster.problems()["second"]
    assert len(cluster.leader.hung_jobs) <= 1
    assert victim.find([1, 3]) == {}
    with pytest.raises(KVClusterError, match="no storage of group 'team'"):
        victim.start([5])

    cluster.restart()
    victim.remove([3])
    getattr(file_system, fault).clear()
    cluster.advance(4.2)
    assert victim.read(range(6)) == [1]
    assert data_files(second) == paths_of({1: kept[1]})
    assert cluster.leader.manager.state.missed_removals == []


def test_removal_reaches_a_storage_that_is_no_longer_a_candidate(cluster, second, file_system):
    instance = cluster.instance(group="team")
    instance.put([1])
    cluster.update_group("team", candidates=["nfs_01"])
    file_system.failing.add(second)
    instance.remove([1])
    file_system.failing.clear()
    cluster.restart()
    assert instance.find([1]) == {}


def test_without_the_preset_storage_only_what_needs_it_is_refused(cluster, root, second, file_system):
    at_home, away = cluster.instance(), cluster.instance("away", "team")
    at_home.put([1, 2])
    file_system.failing.add(root)
    away.put([1, 2])
    away.remove([2])
    with pytest.raises(KVClusterError, match=r"restart of Ray might undo.*'nfs_01' is unavailable"):
        at_home.remove([2])
    file_system.failing.clear()
    cluster.advance(1.2)
    at_home.remove([2])

    file_system.hung.add(root)
    cluster.restart()
    cluster.instance("new")
    with pytest.raises(KVClusterError, match="settings of earlier runs cannot be read"):
        cluster.create_group("early")
    file_system.hung.clear()
    cluster.advance(0.1)
    assert at_home.read([1, 2]) == away.read([1, 2]) == [1]
    assert cluster.ask(m.Describe(instance_id="new")).uid


def test_root_that_hangs_is_not_added(cluster, tmp_path, file_system):
    file_system.hung.add(tmp_path / "new")
    with pytest.raises(KVClusterError, match="has not answered for 5 s"):
        cluster.add_storage("new", tmp_path / "new")


def test_root_that_was_deleted_starts_afresh(cluster, root):
    instance = cluster.instance()
    instance.put([1])
    shutil.rmtree(root)
    cluster.advance(2.2)
    instance.put([2])
    cluster.restart()
    assert instance.read([1, 2]) == [2]


def test_manifest_that_was_unmounted_during_a_removal_is_not_believed(cluster, root, tmp_path):
    instance = cluster.instance()
    instance.put([1])
    root.rename(tmp_path / "mount")
    cluster.fail_over()
    instance.remove([1])
    shutil.rmtree(root)
    (tmp_path / "mount").rename(root)
    cluster.fail_over()
    cluster.advance(3.1)
    assert (instance.find([1]), data_files(root)) == ({}, set())


def test_damaged_registry_leaves_an_empty_cluster_and_no_files(cluster, root):
    cluster.instance().put([1])
    (path,) = root.glob(".kvcluster/*/*/*.state")
    path.write_bytes(path.read_bytes()[:-1])
    cluster.restart()
    cluster.advance(3.1)
    assert (cluster.instance().find([1]), data_files(root)) == ({}, set())


def test_torn_append_loses_nothing_that_was_acknowledged(cluster, root):
    instance = cluster.instance()
    for key, tail in enumerate([b"kv", frame(bytes(100))[:50], bytes(4096)]):
        instance.put([key])
        with segments(root)[-1].open("ab") as file:
            file.write(tail)
        cluster.restart()
    assert instance.read(range(3)) == [0, 1, 2]


@pytest.mark.parametrize("damage", ["header", "middle", "cut", "missing"])
def test_damaged_manifest_discards_its_blocks_rather_than_revive_one(cluster, root, damage):
    instance = cluster.instance()
    instance.put([1, 2])
    before = segments(root)[-1].stat().st_size
    instance.remove([1])
    instance.put([3])
    path = segments(root)[-1]
    if damage in ("cut", "missing"):
        cluster.fail_over()
    data = bytearray(path.read_bytes())
    data[20 if damage == "header" else before + 30] ^= 1
    path.unlink() if damage == "missing" else path.write_bytes(data[:before] if damage == "cut" else data)
    cluster.restart()
    assert instance.find([1, 2, 3]) == {}
    kept = instance.put([4])
    cluster.fail_over()
    cluster.advance(3.1)
    assert instance.read([4]) == [4]
    # A file whose record is lost is not known to be ours.
    assert len(data_files(root) - paths_of(kept)) == {"cut": 1, "missing": 2}.get(damage, 0)


@pytest.mark.parametrize("suffix", ["log", "state", "claim"])
def test_manifest_of_a_later_release_is_left_alone(cluster, root, suffix):
    paths = paths_of(cluster.instance().put([1]))
    (path,) = root.glob(f".kvcluster/*/*/*.{suffix}")
    path.write_bytes(frame(msgspec.msgpack.encode({"version": 2})))
    cluster.restart()
    cluster.advance(4)
    assert "format version 2; this release reads 1" in cluster.problems()["nfs_01"]
    assert path.exists()
    assert data_files(root) == paths


def test_manifest_stays_small(cluster, root):
    instance = cluster.instance()
    kept = instance.put(range(3000))
    doomed = instance.fill(instance.start([-1], timeout_s=0))
    for _ in range(8):
        instance.finish(instance.start(range(10_000, 14_000)))
        instance.remove(range(10_000, 14_000))
        cluster.advance(1.1, step_s=0.1)
        assert sum(path.stat().st_size for path in segments(root)) < 2_500_000
    for _ in range(12):
        cluster.leader = Leader(cluster)
        assert instance.find(range(3000)) == kept
        cluster.advance(0.05)
    assert len(list(root.glob(".kvcluster/*/*/*"))) <= 11
    instance.fill(doomed)
    cluster.advance(3.1)
    assert data_files(root) == paths_of(kept)


def test_blocks_on_a_candidate_that_a_restart_forgot_are_discarded(cluster, root, second, file_system):
    instance = cluster.instance()
    file_system.failing.add(root)
    cluster.update_group("default", candidates=["second"])
    instance.put([1])
    cluster.restart()
    file_system.failing.clear()
    cluster.advance(5)
    assert (instance.find([1]), data_files(second)) == ({}, set())


def test_purge_leaves_only_what_others_put_there(cluster, second, tmp_path):
    cluster.instance("away", "team").put([1, 2])
    instance = cluster.instance()
    (path,) = paths_of(instance.fill(instance.start([1])).uris)
    path.with_name("notes").touch()
    for _ in range(2):
        purge_shared_files(cluster.config, cluster.run.run_id)
    assert [each.name for each in tmp_path.rglob("*") if each.is_file() or each.name == ".kvcluster"] == ["notes"]
    cluster.restart()
    assert list(cluster.problems()) == ["nfs_01"]
