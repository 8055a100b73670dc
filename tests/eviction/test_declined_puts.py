"""What a user sees of declined saves, on a whole cluster."""

import itertools
import pickle

import numpy as np
import pytest

from kvcluster import PutResult
from kvcluster._client.cache import writer
from kvcluster.worker import KVShape, PrefixTree, TreeStorage
from tests.events.support import PublishedCluster, take_until
from tests.eviction.test_declines import CAPACITY, TRAINING

BLOCK_BYTES = 4096
BLOCKS = np.zeros((80, BLOCK_BYTES), np.uint8)
_first_keys = itertools.count(1 << 40, 100)


@pytest.fixture(scope="module")
def cluster():
    with PublishedCluster(memory_bytes=CAPACITY * BLOCK_BYTES, policy="adaptive") as cluster:
        with cluster.cache("training") as cache:
            for chain in TRAINING:
                if (num_hits := cache.match(chain)) < len(chain):
                    assert not cache.put(chain, BLOCKS[: len(chain) - num_hits], num_hits, may_decline=True).num_failed
        yield cluster


@pytest.fixture
def keys():
    return next(_first_keys) + np.arange(80)


def test_declined_blocks_are_reported_as_such_everywhere(cluster, keys):
    with cluster.cache("reported") as cache, cluster.stub.subscribe() as events:
        result = cache.put(keys[:40], BLOCKS[:40], may_decline=True)
        assert (result, result.num_declined) == ((0, 0, 0), 40)
        plan = cache.begin_put(keys[:50], 40, may_decline=True)
        assert (plan.num_wanted, plan.num_skipped, plan.num_declined, plan.wanted.any()) == (0, 0, 10, False)
        result = cache.finish_put(plan, [])
        assert (result, result.num_declined, cache.counters.num_faults) == ((0, 0, 0), 10, 0)
        event = take_until(events, lambda event: (event.source, event.type) == ("reported", "StartWriteCache"))[-1]
        assert (event.declined_keys.tolist(), event.dropped_keys.tolist()) == (keys[:40].tolist(), [])
        assert cache.match(keys[:50]) == 0
    cluster.wait_for_metric(50, "client_blocks_total", instance_id="reported", outcome="declined")
    cluster.wait_for_metric(50 * 4, "miss_tokens_total", instance_id="reported", cause="declined")
    assert cluster.admin.explain("reported", keys).cause == "declined"


def test_a_put_in_rounds_is_declined_whole_and_a_plain_one_is_taken(cluster, keys, monkeypatch):
    monkeypatch.setattr(writer, "bytes_within", lambda timeout_s: 40 * BLOCK_BYTES)
    with cluster.cache("rounds") as cache:
        assert cache.put(keys, BLOCKS, may_decline=True).num_declined == 80
        assert cache.put(keys[:40], BLOCKS[:40]) == (40, 0, 0)


@pytest.mark.parametrize("may_decline", [True, False])
def test_a_prefix_tree_passes_the_keyword_on(cluster, may_decline):
    shape, instance_id = KVShape(num_layers=1, num_kv_heads=1, head_dim=256, block_size=4), f"tree-{may_decline}"
    with PrefixTree(shape, 50, 0, TreeStorage(cluster.stub, instance_id), timeout_s=60) as tree:
        request = tree.acquire(list(range(160)), num_decode_tokens=0)
        request.commit(160)
        request.release(may_decline=may_decline)
        assert tree.flush()
    outcome = "declined" if may_decline else "stored"
    cluster.wait_for_metric(40, "client_blocks_total", instance_id=instance_id, outcome=outcome)


def test_a_result_is_still_a_tuple_of_three():
    num_stored, num_skipped, num_failed = result = pickle.loads(pickle.dumps(PutResult(1, 2, 3, 4)))
    assert (num_stored, num_skipped, num_failed, result.num_declined, PutResult(1, 2, 3).num_declined) == (
        1,
        2,
        3,
        4,
        0,
    )
    assert repr(result) == "PutResult(num_stored=1, num_skipped=2, num_failed=3, num_declined=4)"
