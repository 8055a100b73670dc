"""Storages, groups, quotas and the watermark."""

import math

import pytest

from kvcluster import ClientErrorCode, Config, KVClusterError
from kvcluster._core.settings.shared_files import GroupPolicy
from kvcluster._protocol import messages as m
from kvcluster._tair import messages as f
from tests.manager.rig import Rig, over_the_wire
from tests.tair.files.rig import SPEC_BYTES, Caller, Cluster, Write, data_files, paths_of

NEVER = 3.2


def refusal(call, *arguments, **options):
    with pytest.raises(KVClusterError) as caught:
        call(*arguments, **options)
    return ClientErrorCode(caught.value.code).name.removeprefix("ER_SERVICE_"), str(caught.value)


def storage_of(uris):
    (name,) = {text.split("/")[2] for by_spec in uris.values() for text in by_spec.values()}
    return name


def test_cluster_without_the_gateway_has_no_shared_files(root):
    rig = Rig(Config(shared_files_path=str(root), policy="lru", num_managers=1), [])
    assert rig.ask(f.ListStorages()).code == ClientErrorCode.ER_SERVICE_UNSUPPORTED
    assert not root.exists()


def test_presets(cluster, root):
    (status,) = cluster.ask(f.ListStorages()).storages
    assert (status.storage.name, status.storage.root_path, status.storage.keys_per_file) == ("nfs_01", f"{root}/", 8)
    policy = cluster.group().policy
    assert (policy.capacity_bytes, policy.max_keys, policy.watermark) == (30 * 10**9, 10**6, 0.8)


@pytest.mark.parametrize(
    ("name", "path", "kind", "code", "cause"),
    [
        ("new", "{}/new", "mooncake", "UNSUPPORTED", "'mooncake'"),
        ("nfs_01", "{}/new", "nfs", "DUPLICATE_ENTITY", "'nfs_01'"),
        ("../up", "{}/new", "nfs", "INVALID_ARGUMENT", "name"),
        ("new", "relative", "nfs", "INVALID_ARGUMENT", "absolute"),
        ("new", "{}/what?", "nfs", "INVALID_ARGUMENT", "without '?'"),
        ("new", "{}/me@corp", "nfs", "INVALID_ARGUMENT", "'@'"),
        ("new", "{}/nul\0", "nfs", "INVALID_ARGUMENT", "control"),
        ("new", "{}/file/below", "nfs", "INVALID_ARGUMENT", "Not a directory"),
    ],
)
def test_bad_storage_is_refused(cluster, tmp_path, name, path, kind, code, cause):
    (tmp_path / "file").touch()
    actual_code, text = refusal(cluster.add_storage, name, path.format(tmp_path), kind)
    assert actual_code == code
    assert cause in text
    assert list(cluster.problems()) == ["nfs_01"]


def test_bad_policies_are_refused(cluster):
    assert refusal(cluster.create_group, "default")[0] == "DUPLICATE_ENTITY"
    assert refusal(cluster.create_group, "new", is_kind_required=True)[0] == "UNSUPPORTED"
    for policy in ({"candidates": []}, {"watermark": math.nan}, {"max_keys": -1}, {"as_given": bytes(1 << 15)}):
        assert refusal(cluster.create_group, "new", **policy)[0] == "INVALID_ARGUMENT"
    assert refusal(cluster.group, "new")[0] == "INSTANCE_NOT_EXIST"


def test_update_needs_the_current_version_and_a_higher_one(cluster):
    cluster.create_group("team", version=5, as_given=b"text")
    for current, new in ((4, 6), (5, 5)):
        code, text = refusal(
            cluster.ask,
            f.UpdateFileGroup(name="team", policy=GroupPolicy(version=new), current_version=current, call_id=-current),
        )
        assert (code, "at version 5" in text) == ("INVALID_ARGUMENT", True)
    cluster.update_group("team", max_keys=7)
    assert cluster.group("team").policy == GroupPolicy(version=6, max_keys=7, as_given=b"text")


def test_removed_group_leaves_no_policy_to_its_namesake(cluster):
    cluster.create_group("team", max_keys=1)
    instance = cluster.instance(group="team")
    assert cluster.ask(f.ListGroupInstances(group="team")).definitions == [instance.definition]
    cluster.remove_instance("model")
    cluster.ask(m.RemoveGroup(name="team", call_id=-1))
    cluster.ask(m.SetGroup(name="team", quota_bytes=0, key_hash="sha256"))
    assert cluster.group("team").policy == GroupPolicy()
    # The quota of 0 is for the pools.
    assert list(cluster.instance(group="team").put([1, 2])) == [1, 2]


def test_writes_follow_the_strategy_and_each_kinds_quota(cluster, tmp_path):
    policy = {"candidates": ["later", "nfs_01", "test"], "capacity_bytes_by_kind": {"dummy": SPEC_BYTES}}
    cluster.add_storage("test", tmp_path / "test", "dummy")
    cluster.create_group("team", preferred_kind="dummy", watermark=NEVER, **policy)
    instance = cluster.instance(group="team")
    assert [storage_of(instance.put([key])) for key in (1, 2)] == ["test", "nfs_01"]
    cluster.add_storage("later", tmp_path / "later")
    assert storage_of(instance.put([3])) == "later"
    assert instance.read([1, 2, 3]) == [1, 2, 3]
    cluster.update_group("team", is_kind_required=True)
    code, text = refusal(instance.start, [4])
    assert (code, "'test': the group has reached its quota for dummy" in text) == ("INSTANCE_NOT_EXIST", True)


def test_quota_is_tested_first_and_counts_until_deletion(cluster):
    cluster.update_group("default", capacity_bytes=2 * SPEC_BYTES, watermark=NEVER)
    instance = cluster.instance()
    instance.put([1, 2, 3])
    assert instance.start([1, 2, 3]).uris == {}
    instance.remove([1, 2])
    assert refusal(instance.start, [4]) == ("INTERNAL_ERROR", "group 'default' has reached its quota: 48 of 32 bytes")
    cluster.advance(1.1)
    assert list(instance.put([4])) == [4]


def test_key_limit_is_per_instance_and_counts_open_writes(cluster):
    cluster.update_group("default", max_keys=3, watermark=NEVER)
    instance = cluster.instance()
    instance.start([1, 2])
    assert "max_key_count of 3" in refusal(instance.start, [2, 3, 4])[1]
    assert list(instance.start([2, 3]).uris) == [3]
    assert list(cluster.instance("other").start([1, 2, 3]).uris) == [1, 2, 3]


@pytest.mark.parametrize(
    "limit",
    [{"capacity_bytes": 10 * SPEC_BYTES}, {"capacity_bytes_by_kind": {"nfs": 10 * SPEC_BYTES}}, {"max_keys": 10}],
)
def test_lowered_watermark_evicts_the_least_recently_used(cluster, root, limit):
    cluster.update_group("default", watermark=NEVER, **limit)
    instance = cluster.instance()
    being_written = instance.fill(instance.start([100]))
    uris = {key: instance.put([key])[key] for key in range(7)}
    instance.find([0])
    cluster.update_group("default", watermark=0.5)
    cluster.advance(0.2)
    assert instance.read(range(7)) == [0, 5, 6]
    assert len(data_files(root)) == 8
    cluster.advance(1.1)
    assert data_files(root) == paths_of({key: uris[key] for key in (0, 5, 6)} | being_written.uris)


def test_full_index_evicts(root, file_system):
    cluster = Cluster(root, max_blocks=1024)
    instance = cluster.instance()
    instance.put(range(1024))
    instance.put([-1])
    assert instance.read([-1, 0, 1022, 1023]) == [-1, 0, 1022]
    assert "max_blocks" in refusal(instance.start, range(2000, 4000))[1]
    assert instance.read([-1, 0]) == [-1, 0]


@pytest.mark.parametrize("num_keys", [100, 6000])
@pytest.mark.parametrize(
    ("policy", "cause"), [({}, "max_blocks"), ({"max_keys": 50}, "max_key_count"), ({"capacity_bytes": 0}, "quota")]
)
def test_refused_write_evicts_nothing_from_a_full_index(root, file_system, policy, cause, num_keys):
    cluster = Cluster(root, max_blocks=num_keys + bool(policy))
    cluster.create_group("team", watermark=NEVER, **policy)
    neighbour, instance = cluster.instance(), cluster.instance("other", "team")
    neighbour.start([-1])
    neighbour.finish(neighbour.start(range(num_keys - 1)))
    assert cause in refusal(instance.start, range(num_keys))[1]
    assert len(neighbour.find(range(num_keys - 1))) == num_keys - 1


def test_long_write_lets_a_removal_and_its_own_repeat_in_between_slices(cluster, root):
    instance, keys, callers = cluster.instance(), range(10_000), [Caller() for _ in range(4)]
    start = m.StartWrite(**instance.about(keys), write_id="long", timeout_s=30.0, spec_groups=[])
    other = m.StartWrite(**instance.about([-1]), write_id="other", timeout_s=30.0, spec_groups=[])
    manager = cluster.leader.manager
    index = manager.term.plugin._index
    manager.on_message(callers[0], over_the_wire(f.InFiles(request=start, min_replicas=1)))
    while not index.num_parts:
        manager.work()
    assert index.num_parts < len(keys)
    for caller, request in zip(callers[1:], [start, instance.removing([0]), other], strict=True):
        manager.on_message(caller, over_the_wire(f.InFiles(request=request, min_replicas=1)))
    cluster.advance(0.2)
    first, repeat, _, small = (caller.replies[0] for caller in callers)
    uris = instance.by_key(keys, first)
    assert list(uris) == list(keys) and repeat.places == first.places
    assert not paths_of(uris) & paths_of(instance.by_key([-1], small))
    instance.finish(Write("long", uris))
    assert instance.find(keys) == {key: uris[key] for key in keys[1:]}


def test_replica_goes_to_the_chosen_storage_although_its_block_is_in_another(cluster, root, tmp_path):
    instance = cluster.instance()
    instance.put([1])
    cluster.add_storage("second", tmp_path / "second")
    cluster.update_group("default", candidates=["second", "nfs_01"])
    (path,) = paths_of(instance.put([1], min_replicas=2))
    assert path.is_relative_to(tmp_path / "second") and instance.read([1]) == [1]
