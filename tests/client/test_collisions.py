"""Two chains that share a 64-bit key, which here they do by choice."""

import numpy as np
import pytest

from kvcluster._client.admin import drains
from kvcluster._client.admin.admin import Admin
from kvcluster._core.keys import parent_keys
from tests.harness import LocalCluster, blocks_for
from tests.pool.disk_support import settings

FIRST, SECOND = np.array([1, 2, 77, 4]), np.array([5, 6, 77, 8])


def content(keys):
    return blocks_for(np.cumsum(keys), 4096)


def num_right(cache, keys, offset=0):
    out = np.zeros((len(keys) - offset, 4096), np.uint8)
    num_hits = cache.get(keys, out, offset, parents=parent_keys(keys))
    assert np.array_equal(out[:num_hits], content(keys)[offset : offset + num_hits])
    return num_hits


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("is_on_disk", [False, True])
def test_another_chains_block_is_a_miss_and_can_be_replaced(shared_memory, is_on_disk, tmp_path):
    options = settings(tmp_path) if is_on_disk else {}
    cluster = LocalCluster(2, **options)
    try:
        for node_id, keys in (("node-0", FIRST), ("node-1", SECOND)):
            cluster.cache(node_id=node_id).put(keys, content(keys))
        if is_on_disk:
            cluster.close()
            cluster = LocalCluster(2, **options)
        cache = cluster.cache(shared_memory=shared_memory)
        assert (num_right(cache, FIRST), num_right(cache, SECOND)) == (4, 2)
        assert cache.put(SECOND, content(SECOND)) == (1, 3, 0)
        assert (num_right(cache, SECOND), num_right(cache, FIRST, offset=2)) == (4, 0)
        assert cache.counters.num_checksum_failures == 0
    finally:
        cluster.close()


@pytest.mark.parametrize("has_disk", [False, True])
def test_a_drained_block_does_not_take_the_parent_of_a_later_put(has_disk, tmp_path):
    with LocalCluster(2, **(settings(tmp_path) if has_disk else {})) as cluster:
        cache = cluster.cache(node_id="node-1")
        for keys in (SECOND[2:], FIRST):
            cache.put(keys, content(keys))
        assert drains.drain(Admin(cluster.connect().shared_session), "node-1", 20).num_moved == 5
        assert (num_right(cache, SECOND[2:]), num_right(cache, FIRST)) == (2, 2)


def test_the_parts_of_a_drained_block_keep_their_own_parents():
    with LocalCluster(2) as cluster:
        cache = cluster.cache(specs={"tp0": 4096, "tp1": 4096}, node_id="node-1")
        cache.put(FIRST, {"tp0": content(FIRST)})
        cache.put(SECOND, {"tp1": content(SECOND)})
        assert drains.drain(Admin(cluster.connect().shared_session), "node-1", 20).num_moved == 8
        out = np.zeros((1, 4096), np.uint8)
        assert cache.get(SECOND[:3], {"tp1": out}, 2, parents=parent_keys(SECOND[:3])) == 1
        assert cache.get(FIRST[:3], {"tp1": out}, 2, parents=parent_keys(FIRST[:3])) == 0


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize(("stored", "wanted", "num_hits"), [([77], [1, 77], 1), ([1, 77], [77], 0)])
def test_a_first_block_and_a_later_one_are_told_apart(cluster, name, shared_memory, stored, wanted, num_hits):
    cache = cluster.cache(name, shared_memory=shared_memory)
    for keys in map(np.array, (stored, wanted)):
        cache.put(keys, content(keys))
    assert num_right(cache, np.array(wanted)) == num_hits


def test_without_parents_a_key_is_enough_and_parents_must_fit_the_keys(cluster, name):
    cache, out = cluster.cache(name), np.zeros((1, 4096), np.uint8)
    cache.put(FIRST, content(FIRST))
    assert cache.get([77], out) == cache.get([77], out, parents=[2]) == 1
    with pytest.raises(ValueError, match="an entry for each of the 1 keys, got 2"):
        cache.get([77], out, parents=[1, 2])
