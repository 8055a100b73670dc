"""The cluster is credited only with the blocks that an engine takes from it."""

import numpy as np
import pytest

from kvcluster import Cache
from kvcluster.worker import PrefixTree, TreeStorage
from tests.events.support import BLOCK_BYTES, PublishedCluster, get, put, total
from tests.harness import MODEL, blocks_for
from tests.worker.tree.engine import SHAPE, serve, tokens_of


@pytest.fixture
def cluster():
    with PublishedCluster() as cluster:
        yield cluster


def connector_cache(cluster):
    return Cache(cluster.stub, "instance", 4, {"kv": BLOCK_BYTES}, MODEL)


def hit_tokens(cluster, num_queries):
    """The engine's, and the cluster's."""
    cluster.wait_for_metric(num_queries, "queries_total")
    text = cluster.scrape()
    return tuple(total(text, "hit_tokens_total", tier=tier) for tier in ("engine", "cluster"))


def test_a_match_behind_the_engines_own_blocks_and_its_get_are_one_request(cluster):
    cache = cluster.cache()
    put(cache, [2, 3, 4])
    assert cache.match([1, 2, 3, 4, 5], 2) == 2
    assert get(cache, [1, 2, 3, 4], offset=2) == 2
    cache.match([9])
    assert hit_tokens(cluster, 2) == (8, 8)


def test_hits_that_an_engine_does_not_load_earn_nothing(cluster):
    cache, keys = connector_cache(cluster), np.arange(1, 6)
    put(cache, keys)
    for num_own, num_loaded in [(0, 0), (1, 3), (4, 0)]:
        cache.count_request(keys, num_own, num_loaded, 20)
    assert hit_tokens(cluster, 3) == (20, 12)
    cluster.wait_for_metric(60 - 32, "miss_tokens_total")


@pytest.mark.parametrize("offset", [4, 5])
def test_opening_a_write_can_count_its_request(cluster, offset):
    cache, keys = connector_cache(cluster), np.arange(1, 6)
    put(cache, keys[:4])
    cache.finish_put(cache.begin_put(keys, offset, usage=(1, 3, 22)), [])
    assert hit_tokens(cluster, 1) == (4, 12)
    cluster.wait_for_metric(22 - 16, "miss_tokens_total")
    with pytest.raises(ValueError, match="num_loaded must be from 0"):
        cache.begin_put(keys, offset, usage=(1, -1, 22))


def test_a_connectors_failed_load_lowers_the_hit_rate_once(cluster):
    cache, keys = connector_cache(cluster), np.arange(1, 4)
    put(cache, keys)
    with open(cluster.pools[0]._directory.arena.path, "r+b") as arena:
        arena.seek(arena.read().index(blocks_for([2], BLOCK_BYTES).tobytes()))
        arena.write(b"damaged!")
    assert cache.match(keys, is_repeat=True) == 3
    assert cache.read(cache.find(keys, is_repeat=True), np.empty((3, BLOCK_BYTES), np.uint8)) == 1
    cache.count_request(keys, 0, 1, 12)
    cluster.wait_for_metric(2, "client_blocks_total", outcome="failed_load")
    assert hit_tokens(cluster, 1) == (0, 4)
    # The dashboards show the hits less the failed loads, which must come to the one block that was loaded.
    assert total(cluster.scrape(), "miss_tokens_total", cause="failed_load") == 0
    cluster.wait_for_metric(8, "miss_tokens_total")


def test_what_a_tree_has_itself_counts_as_the_engines(cluster):
    with PrefixTree(SHAPE, 8, 0, TreeStorage(cluster.stub, "tree"), timeout_s=60) as tree:
        serve(tree, tokens_of("ABC"))
        assert tree.flush() and tree.evict(1) == 1
        assert serve(tree, tokens_of("ABCD")) == (8, 0, 4)
    assert hit_tokens(cluster, 2) == (8, 4)
