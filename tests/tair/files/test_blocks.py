"""Writing, finding, inspecting and removing blocks in shared files."""

import dataclasses
import itertools
import re

import pytest

from kvcluster import KVClusterError
from kvcluster._protocol import messages as m
from kvcluster._tair import messages as f
from tests.tair.files.rig import PREFIX, SPEC_BYTES, WINDOW, Cluster, data_files, offset_of, path_of, paths_of

HYBRID = {"specs": ("full", "mamba"), "spec_groups": [("attention", ["full"]), ("state", ["mamba"])]}


def test_uri_has_the_upstream_layout_and_a_tag(cluster, root):
    uris = cluster.instance("inst").put([0x7B, -1])
    name = rf"file://nfs_01{re.escape(str(root))}/inst/tp0/7b_[0-9a-f]{{16}}"
    assert re.fullmatch(rf"{name}\?blkid=0&size=16", uris[0x7B][0])
    assert re.fullmatch(rf"{name}\?blkid=1&size=16", uris[-1][0])
    assert path_of(cluster.instance("other").put([-1])[-1][0]).name.startswith("ffffffffffffffff_")


def test_eight_new_blocks_of_one_spec_share_a_file(cluster):
    instance = cluster.instance(specs=("tp0", "tp1"))
    instance.put([3])
    uris = instance.put(range(11))
    assert [offset_of(each[1]) // SPEC_BYTES for each in uris.values()] == [*range(8), 0, 1]
    assert len(paths_of(uris)) == 4
    assert instance.read(range(11)) == list(range(11))
    assert instance.find(list(uris)) == uris


def test_query_types_and_masks(cluster):
    instance = cluster.instance()
    instance.put([1, 2, 4])
    keys = range(5)
    assert instance.read(keys) == [1, 2, 4]
    assert instance.read(keys, query_type=PREFIX) == []
    assert instance.read(keys, query_type=PREFIX, mask=1) == [1, 2]
    assert instance.read(keys, query_type=PREFIX, mask=bytes([1, 0, 0, 1, 0])) == [1, 2, 4]
    assert instance.read(keys, query_type=WINDOW, window=2) == [1, 2]
    assert instance.call(m.Query(**instance.about(keys), query_type=1, needs_every_spec=False)).count == 3


def test_storages_are_sent_only_when_the_callers_list_is_old(cluster, tmp_path):
    instance = cluster.instance()
    query = instance.query([1])
    query.pools_version = instance.call(query).storages_version
    assert instance.call(query).storages is None
    cluster.add_storage("more", tmp_path / "more")
    assert [storage.name for storage in instance.call(query).storages] == ["nfs_01", "more"]


def test_open_write_is_hidden_skipped_and_repeatable(cluster):
    instance = cluster.instance()
    write = instance.fill(instance.start([1, 2, 3]))
    assert instance.find([1, 2, 3]) == instance.start([1, 2]).uris == {}
    assert instance.start([1, 2, 3], write_id=write.write_id) == write
    with pytest.raises(KVClusterError, match="id is in use"):
        cluster.instance("other").start([1], write_id=write.write_id)
    instance.finish(write, bytes([1, 0, 1]))
    assert instance.read([1, 2, 3]) == [1, 3]


def test_spec_groups_make_locations_that_queries_merge_and_inspection_shows(cluster):
    instance = cluster.instance(**HYBRID)
    first = instance.put([1, 2], spec_groups=["attention"] * 2)
    second = instance.start([2], spec_groups=["state"])
    inspected = instance.call(m.Inspect(**instance.about([1, 2, 3]), mask=1))
    uris = [text for _, _, text in instance.uris(inspected.places, inspected.storages)]
    shown = {
        position: [(each.is_serving, [uris[index] for _, index in each.parts]) for each in locations]
        for position, locations in inspected.blocks
    }
    assert shown == {1: [(True, [first[2][0]]), (False, [second.uris[2][1]])], 2: []}
    instance.finish(instance.fill(second))
    assert instance.find([2]) == {2: first[2] | second.uris[2]}


def test_block_with_a_thousand_locations(cluster):
    specs = [f"{number:02}" for number in range(46)]
    pairs = {first + second: [first, second] for first, second in itertools.combinations(specs, 2)}
    instance = cluster.instance(specs=specs, spec_groups=pairs.items())
    for _ in range(2):
        instance.start([1] * len(pairs), spec_groups=pairs)
        assert cluster.group().used_bytes == 2 * len(pairs) * SPEC_BYTES


def test_min_replicas_raises_the_number_of_locations_that_skip_a_block(cluster):
    instance = cluster.instance()
    instance.put([1])
    again = instance.put([1, 2, 2], min_replicas=2)
    assert [offset_of(uris[0]) for uris in again.values()] == [0, SPEC_BYTES]
    assert list(instance.put([1, 2], min_replicas=2)) == [2]
    cluster.fail_over()
    assert cluster.group().used_bytes == 4 * SPEC_BYTES
    with pytest.raises(KVClusterError, match="min_replica_count is limited"):
        instance.start([1], min_replicas=17)
    wide = cluster.instance("wide", specs=[f"tp{rank:02}" for rank in range(64)])
    with pytest.raises(KVClusterError, match="8192 keys times specs"):
        wide.start(range(129), min_replicas=2)


def test_file_stays_until_its_last_block_has_gone_and_the_delay_has_passed(cluster, root):
    instance = cluster.instance()
    shared = paths_of(instance.put([1, 2]))
    instance.remove([1])
    rewritten = paths_of(instance.put([1]))
    cluster.advance(2)
    assert instance.read([1, 2]) == [1, 2]
    instance.remove([2])
    cluster.advance(0.9)
    assert data_files(root) == shared | rewritten
    assert cluster.group().used_bytes == 2 * SPEC_BYTES
    cluster.advance(0.2)
    assert data_files(root) == rewritten
    assert cluster.group().used_bytes == SPEC_BYTES


def test_block_written_again_during_its_deletion_is_kept(cluster):
    instance = cluster.instance()
    instance.put([1])
    instance.remove([1])
    instance.put([1])
    cluster.advance(2)
    assert instance.read([1]) == [1]


def test_removal_cancels_an_open_write(cluster, root):
    instance = cluster.instance()
    write = instance.fill(instance.start([1]))
    instance.remove([1])
    instance.finish(write)
    cluster.fail_over()
    cluster.advance(3.1)
    assert (instance.find([1]), data_files(root)) == ({}, set())


def test_file_of_an_expired_write_is_deleted_even_if_it_is_created_late(cluster, root):
    instance = cluster.instance()
    instance.fill(instance.start([1], timeout_s=1))
    late = instance.start([2], timeout_s=1)
    cluster.advance(2.2)
    assert (data_files(root), cluster.group().used_bytes) == (set(), 0)
    kept = instance.put([2])
    instance.fill(late)
    cluster.advance(2.1)
    assert data_files(root) == paths_of(kept)


def test_removed_instance_loses_its_files_and_a_namesake_starts_empty(cluster, root):
    cluster.instance().put([1, 2])
    cluster.remove_instance("model")
    namesake = cluster.instance()
    kept = namesake.put([1])
    cluster.advance(1.2)
    assert (namesake.read([1, 2]), data_files(root)) == ([1], paths_of(kept))


def test_instance_with_files_does_not_expire(root, file_system):
    cluster = Cluster(root, forget_instance_after_s=1)
    cluster.instance("full").put([1])
    cluster.instance("empty")
    cluster.advance(6)
    assert list(cluster.leader.manager.state.instances) == ["full"]


@pytest.mark.parametrize("is_home_late", [False, True])
def test_instance_of_a_gateway_client_never_expires(root, file_system, is_home_late):
    file_system.failing = {root} if is_home_late else set()
    cluster = Cluster(root, forget_instance_after_s=1)
    cluster.ask(f.KeepInstance(uid=cluster.instance("kept").uid))
    file_system.failing.clear()
    cluster.advance(1.2)
    cluster.restart()
    cluster.instance("other")
    cluster.advance(6)
    assert list(cluster.leader.manager.state.instances) == ["kept"]


def test_an_instance_outlasts_a_time_with_the_gateway_turned_off(tmp_path):
    cluster = Cluster(tmp_path, forget_instance_after_s=8)
    instance, with_gateway = cluster.instance(), cluster.run
    cluster.ask(f.KeepInstance(uid=instance.uid))
    instance.put([1, 2])
    without = dataclasses.replace(with_gateway, config=cluster.config.model_copy(update={"gateway": False}))
    for cluster.run in (without, with_gateway):
        cluster.fail_over()
        cluster.advance(30)
    assert len(instance.find([1, 2])) == 2


def test_misses_count_towards_the_size_of_a_reply(cluster):
    instance = cluster.instance(specs=[f"tp{rank:03}" for rank in range(256)])
    assert instance.find(range(4097), query_type=PREFIX) == {}
    with pytest.raises(KVClusterError, match="keys times specs"):
        instance.find(range(4097))


def test_dummy_storage_checks_that_files_exist(cluster, tmp_path):
    cluster.add_storage("test", tmp_path / "dummy", "dummy")
    cluster.create_group("checked", candidates=["test"])
    instance = cluster.instance(group="checked")
    uris = instance.put([1, 2, 3, 4, 5])
    replica = instance.put([1], min_replicas=2)
    assert uris[1][0].startswith("dummy://test/")
    for each in (replica[1], uris[2], uris[4]):
        path_of(each[0]).unlink()
    assert instance.find([1, 2, 3, 4], query_type=PREFIX) == {1: uris[1]}
    cluster.advance(1.1)
    assert cluster.group("checked").used_bytes == 3 * SPEC_BYTES
    path_of(uris[5][0]).unlink()
    assert list(instance.put([1, 2, 3, 4, 5])) == [2, 4, 5]


def test_nfs_storage_takes_the_writers_word(cluster):
    instance = cluster.instance()
    write = instance.finish(instance.start([1]))
    assert instance.find([1]) == write.uris
