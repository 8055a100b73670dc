"""Restarts of a pool and of the whole cluster. A new `LocalCluster` on the same folder is a new Ray."""

import shutil

import numpy as np
import pytest

from kvcluster import ClientErrorCode, GroupConfig, KVClusterError, QueryType, Stub
from kvcluster._client.admin.drains import drain
from kvcluster._core.announcements import announce_live_nodes
from tests.harness import DictStore, LocalCluster, wait_until
from tests.pool.disk_support import BLOCK_BYTES, MEMORY_BLOCKS, chain, num_readable, put, settings

KEYS = chain(0, 3 * MEMORY_BLOCKS)
OK = ClientErrorCode.ER_OK


def kill(cluster):
    for index in list(cluster.pools):
        cluster.crash_pool(index)
    cluster.close()


def wait_until_saved(cluster):
    wait_until(lambda: all(pool.disk_used_bytes == pool.used_bytes for pool in cluster.status().pools))
    wait_until(lambda: all(pool._pool.tier.saver.is_idle for pool in cluster.pools.values()))


def listed(cluster, keys):
    _, locations = cluster.stub.get_cache_location("", "instance", QueryType.QT_BATCH_GET, keys)
    return [key for key, location in zip(keys, locations, strict=True) if any(spec.uri for spec in location)]


def fill_two_pools(cluster):
    """Returns a chain on each node's pool."""
    chains = [chain(number, 64) for number in range(2)]
    for number, keys in enumerate(chains):
        put(cluster.cache(node_id=f"node-{number}"), keys)
    return chains


def test_an_orderly_restart_keeps_groups_instances_and_every_block(tmp_path):
    with LocalCluster(2, **settings(tmp_path)) as cluster:
        cluster.admin.set_group("team", GroupConfig(quota_bytes=8 << 20))
        put(cluster.cache(group="team"), KEYS)
        before = cluster.status()
    for _ in range(2):
        with LocalCluster(2, **settings(tmp_path)) as cluster:
            status = cluster.status()
            assert {pool.pool_id for pool in status.pools} == {pool.pool_id for pool in before.pools}
            assert (status.groups, status.instances) == (before.groups, before.instances)
            assert status.leader.epoch > before.leader.epoch
            assert num_readable(cluster.cache(group="team"), KEYS) == len(KEYS)


def test_a_killed_cluster_keeps_what_was_on_disk_and_nothing_that_was_removed(tmp_path):
    cluster = LocalCluster(**settings(tmp_path))
    try:
        put(cluster.cache(), KEYS)
        put(cluster.cache("removed"), KEYS)
        wait_until_saved(cluster)
        cluster.admin.remove_instance("removed")
        assert cluster.stub.remove_cache("", "instance", KEYS[500:]) == OK
    finally:
        kill(cluster)
    with LocalCluster(**settings(tmp_path)) as cluster:
        assert [(each.instance_id, each.num_blocks) for each in cluster.status().instances] == [("instance", 500)]
        assert num_readable(cluster.cache(), KEYS) == 500


def test_a_restarted_pool_keeps_memory_and_disk(tmp_path):
    with LocalCluster(**settings(tmp_path, disk_bytes=5 << 19)) as cluster:
        cache = cluster.cache()
        put(cache, KEYS)
        for _ in range(2):
            cluster.crash_pool(0)
            wait_until(lambda: cluster.status().pools[0].state != "serving")
            cluster.start_pool(0)
            cluster.wait_for_pools()
            assert num_readable(cache, KEYS) == len(KEYS)


def test_what_is_saved_from_too_much_memory_are_whole_prefixes(tmp_path):
    sizes = {"memory_bytes": 4 << 20, "disk_bytes": 1 << 20}
    chains = [chain(number, 128) for number in range(4)]
    with LocalCluster(**settings(tmp_path, **sizes)) as cluster:
        saver = cluster.pools[0]._pool.tier.saver
        saver._choose_parts = lambda: cluster.pools[0]._directory.arena.entries[:0]
        cache = cluster.cache()
        for keys in chains:
            put(cache, keys)
            # The first blocks are now the newest, so the order of writing is no guide.
            assert cluster.stub.remove_cache("", "instance", keys[:8]) == OK
            put(cache, keys[:8])
    with LocalCluster(**settings(tmp_path, **sizes)) as cluster:
        assert [num_readable(cluster.cache(), keys) for keys in chains] == [(1 << 20) // BLOCK_BYTES // 4] * 4


@pytest.mark.parametrize(
    ("changes", "num_kept"),
    [
        ({"memory_bytes": 1 << 16}, len(KEYS)),
        ({"memory_bytes": 8 << 20, "disk_bytes": 20 << 30}, len(KEYS)),
        ({"disk_bytes": 4 << 20}, len(KEYS)),
        ({"disk_bytes": 1 << 20}, (1 << 20) // 4160),
    ],
)
def test_sizes_may_change_at_a_restart(tmp_path, changes, num_kept):
    block_bytes = 4100
    with LocalCluster(**settings(tmp_path)) as cluster:
        put(cluster.cache(block_bytes=block_bytes), KEYS, block_bytes)
    with LocalCluster(**settings(tmp_path, **changes)) as cluster:
        cache = cluster.cache(block_bytes=block_bytes)
        assert cluster.status().instances[0].num_blocks == num_kept
        assert num_readable(cache, KEYS, block_bytes) == cache.match(KEYS) > 0
        put(cache, chain(1, 200), block_bytes)
        assert num_readable(cache, chain(1, 200), block_bytes) == 200
    assert next(tmp_path.glob("*/data")).stat().st_size <= cluster.config.disk_bytes


def test_a_removal_that_one_pool_missed_holds_after_a_restart(tmp_path):
    with LocalCluster(2, **settings(tmp_path)) as cluster:
        kept, shortened = fill_two_pools(cluster)
        wait_until_saved(cluster)
        cluster.crash_pool(1)
        assert cluster.stub.remove_cache("", "instance", shortened[10:]) == OK
    # Twice, since the record of the removal is cleared in between.
    for _ in range(2):
        with LocalCluster(2, **settings(tmp_path)) as cluster:
            cache = cluster.cache()
            assert (num_readable(cache, kept), num_readable(cache, shortened)) == (64, 10)


@pytest.mark.parametrize("is_witness_late", [False, True])
def test_a_removal_that_only_a_newer_pool_knows_of_holds_after_a_restart(tmp_path, is_witness_late):
    folder, backup = tmp_path / "disk", tmp_path / "backup"
    with LocalCluster(1, **settings(folder)) as cluster:
        put(cluster.cache(), KEYS)
        wait_until_saved(cluster)
        # The pool keeps its folder, but hears nothing more.
        cluster.pools[0]._reactor.stop(wait_for_jobs=True)
        cluster.start_pool(1)
        wait_until(lambda: sorted(pool.state for pool in cluster.status().pools) == ["absent", "serving"])
        assert cluster.stub.remove_cache("", "instance", KEYS[10:]) == OK
        witness = cluster.pools[1]._folder.path
    if not is_witness_late:
        with LocalCluster(2, **settings(folder)) as cluster:
            assert num_readable(cluster.cache(), KEYS) == 10
        return
    shutil.move(witness, backup)
    with LocalCluster(1, **settings(folder)) as cluster:
        shutil.move(backup, witness)
        cluster.start_pool(1)
        cluster.wait_for_pools()
        assert listed(cluster, KEYS) == KEYS[:10].tolist()


def test_clients_wait_for_a_pool_that_is_slow_to_return(tmp_path):
    with LocalCluster(2, **settings(tmp_path)) as cluster:
        chains = fill_two_pools(cluster)
    with LocalCluster(0, **settings(tmp_path, cold_start_wait_s=200)) as cluster:
        impatient = Stub(cluster.addresses, cluster.run.secret, timeout_s=0.3)
        for index in range(2):
            # Registering now would give the instance a new identity, and orphan its blocks.
            assert cluster.cache(stub=impatient).match(chains[0]) == 0
            assert not cluster.status().instances
            cluster.start_pool(index)
        cluster.wait_for_pools()
        assert [num_readable(cluster.cache(), keys) for keys in chains] == [64, 64]


@pytest.mark.parametrize("policy", ["lru", "adaptive"])
def test_a_full_cache_holds_its_blocks_back_for_a_late_pool_and_takes_new_writes(tmp_path, policy):
    sizes = settings(tmp_path, disk_bytes=4 << 20, memory_bytes=1 << 18, policy=policy, cold_start_wait_s=0.2)
    old, new = [chain(number, 32) for number in range(120)], [chain(number, 32) for number in range(200, 206)]
    with LocalCluster(3, **sizes) as cluster:
        cache = cluster.cache()
        for keys in old:
            put(cache, keys)
        pinned, removed = old[-1], old[-2]
        assert cache.pin(pinned, 600)
        full = cluster.status()
        assert full.groups[0].num_evicted_blocks and full.used_bytes == full.capacity_bytes
    with LocalCluster(2, num_managers=2, **sizes) as cluster:
        cache, status = cluster.cache(), cluster.status()
        (late,) = [pool.pool_id for pool in status.pools if pool.state == "absent"]
        assert status.held_back.awaited_pools == [late] and status.held_back.used_bytes == status.capacity_bytes
        assert any("held back" in warning and late in warning for warning in status.warnings)
        assert cluster.stub.remove_cache("", "instance", removed) == OK
        for keys in new[:3]:
            put(cache, keys)
        cluster.crash_leader()
        cluster.wait_for_pools()
        for keys in new[3:]:
            put(cache, keys)
        assert [num_readable(cache, keys) for keys in new] == [32] * 6
        assert not listed(cluster, np.concatenate(old))
        assert cluster.status().held_back.used_bytes == cluster.status().used_bytes - 6 * 32 * BLOCK_BYTES

        cluster.start_pool(2)
        wait_until(lambda: cluster.status().held_back is None)
        cluster.wait_for_pools()
        assert [num_readable(cache, keys) for keys in [*new, pinned]] == [32] * 7 and not listed(cluster, removed)
        survivors = listed(cluster, np.concatenate(old))
        assert len(survivors) >= full.instances[0].num_blocks - 7 * 32
        assert num_readable(cache, survivors) == len(survivors)


def test_a_block_that_is_written_while_it_is_held_back_is_served_and_kept_once(tmp_path):
    with LocalCluster(2, **settings(tmp_path)) as cluster:
        keys = np.concatenate(fill_two_pools(cluster))
    with LocalCluster(1, **settings(tmp_path, cold_start_wait_s=0)) as cluster:
        put(cluster.cache(), keys)
        assert num_readable(cluster.cache(), keys) == len(keys)
        assert (cluster.status().held_back.num_blocks, cluster.status().used_bytes) == (0, len(keys) * BLOCK_BYTES)


def test_a_live_node_is_awaited_also_if_no_disk_knows_of_its_pool(tmp_path):
    with LocalCluster(**settings(tmp_path)) as cluster:
        put(cluster.cache(), KEYS)
    announce_live_nodes(store := DictStore(), ["node-0", "node-1"])
    with LocalCluster(store=store, **settings(tmp_path, cold_start_wait_s=0)) as cluster:
        assert cluster.status().held_back.awaited_nodes == ["node-1"] and not listed(cluster, KEYS)
        cluster.start_pool(1)
        wait_until(lambda: cluster.status().held_back is None)
        cluster.wait_for_pools()
        assert num_readable(cluster.cache(), KEYS) == len(KEYS)


def test_a_pool_that_is_later_than_the_registry_in_shared_files_keeps_its_blocks(tmp_path):
    both = settings(tmp_path / "disk", gateway=True, shared_files_path=str(tmp_path / "files"), cold_start_wait_s=0)
    with LocalCluster(**both) as cluster:
        put(cluster.cache(), KEYS)
    with LocalCluster(0, **both) as cluster:
        wait_until(lambda: cluster.status().instances)
        cluster.start_pool(0)
        cluster.wait_for_pools()
        assert num_readable(cluster.cache(), KEYS) == len(KEYS)


def test_a_drain_leaves_held_back_blocks_where_they_are(tmp_path):
    with LocalCluster(3, **settings(tmp_path)) as cluster:
        for number in range(3):
            put(cluster.cache(node_id=f"node-{number}"), chain(number, 8))
    with LocalCluster(2, **settings(tmp_path, cold_start_wait_s=0.2)) as cluster:
        report = drain(cluster.admin, "node-0", 600)
        assert (report.num_moved, report.num_left) == (0, 8) and "held back" in report.problems[0]


def test_a_late_pool_that_has_lost_its_state_vouches_for_no_block(tmp_path):
    with LocalCluster(2, **settings(tmp_path)) as cluster:
        chains = fill_two_pools(cluster)
        damaged = cluster.pools[1]._folder.path
    (damaged / "state").write_bytes(b"damaged")
    with LocalCluster(2, **settings(tmp_path)) as cluster:
        assert cluster.status().held_back is None
        assert [num_readable(cluster.cache(), keys) for keys in chains] == [0, 0]


def test_a_disk_from_an_older_run_brings_no_removed_instance_back(tmp_path):
    folder, backup = tmp_path / "disk", tmp_path / "backup"
    with LocalCluster(2, **settings(folder)) as cluster:
        chains = fill_two_pools(cluster)
        put(cluster.cache("removed"), chains[0])
        away = cluster.pools[1]._folder.path
    shutil.move(away, backup)
    with LocalCluster(1, **settings(folder, cold_start_wait_s=0)) as cluster:
        cluster.admin.remove_instance("removed")
        put(cluster.cache(), chain(2, 64))
    shutil.move(backup, away)
    with LocalCluster(2, **settings(folder)) as cluster:
        assert [each.instance_id for each in cluster.status().instances] == ["instance"]
        assert [num_readable(cluster.cache(), keys) for keys in [*chains, chain(2, 64)]] == [64, 64, 64]


@pytest.mark.parametrize("is_there_at_the_start", [False, True])
def test_a_disk_that_a_purge_missed_costs_the_others_nothing(tmp_path, is_there_at_the_start):
    folder, backup = tmp_path / "disk", tmp_path / "backup"
    with LocalCluster(2, **settings(folder)) as cluster:
        put(cluster.cache("purged", node_id="node-1"), chain(5, 8))
        missed = cluster.pools[1]._folder.path
    shutil.move(missed, backup)
    shutil.rmtree(folder)
    with LocalCluster(2, **settings(folder)) as cluster:
        chains = fill_two_pools(cluster)
    if is_there_at_the_start:
        shutil.move(backup, missed)
    with LocalCluster(2 + is_there_at_the_start, **settings(folder, cold_start_wait_s=1)) as cluster:
        if not is_there_at_the_start:
            shutil.move(backup, missed)
            cluster.start_pool(2)
        cluster.wait_for_pools()
        wait_until(lambda: cluster.status().held_back is None)
        assert [num_readable(cluster.cache(), keys) for keys in chains] == [64, 64]
        assert num_readable(cluster.cache("purged"), chain(5, 8)) == 0


def test_purge_deletes_the_data_of_live_and_dead_pools_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    cluster = LocalCluster(2, **settings(tmp_path))
    try:
        fill_two_pools(cluster)
        cluster.crash_pool(1)
    finally:
        cluster.close(purge=True)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    with LocalCluster(**settings(tmp_path)) as cluster:
        assert not cluster.status().instances


def test_a_second_cluster_cannot_open_the_folder(tmp_path):
    with LocalCluster(**settings(tmp_path)) as cluster:
        put(cluster.cache(), KEYS)
        with pytest.raises(KVClusterError, match="in use by another running cluster"):
            LocalCluster(**settings(tmp_path))
        assert num_readable(cluster.cache(), KEYS) == len(KEYS)
    with pytest.raises(KVClusterError, match="holds the disk tier of cluster 'disk-"):
        LocalCluster(**settings(tmp_path, name="other"))


def test_a_pool_that_cannot_start_leaves_no_folder(tmp_path):
    with pytest.raises(KVClusterError, match="lower memory_bytes"):
        LocalCluster(**settings(tmp_path, memory_bytes=1 << 42))
    assert not list(tmp_path.iterdir())
