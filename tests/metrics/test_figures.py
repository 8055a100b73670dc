"""The figures of a running cluster, against what its clients did."""

import json
import subprocess
import sys

import numpy as np
import pytest

from kvcluster import QueryType
from kvcluster._cli.printing import print_status
from kvcluster._core.settings.config import GroupConfig
from kvcluster._core.settings.sizes import format_size
from kvcluster._core.status import CurvePoint
from kvcluster._workloads.fleet.chat import generate_chats
from tests.events.support import BLOCK_BYTES, PublishedCluster, get, put, total
from tests.harness import blocks_for, wait_until

CAPACITY_BLOCKS = 64
HALF_AT_BEST = CurvePoint(capacity_bytes=None, hit_rate=0.5)


@pytest.fixture
def cluster():
    with PublishedCluster(memory_bytes=CAPACITY_BLOCKS * BLOCK_BYTES) as cluster:
        yield cluster


def test_every_missed_token_has_its_cause(cluster):
    cache, stub = cluster.cache(), cluster.stub
    put(cache, [1, 2, 3])
    put(cache, np.arange(1000, 1000 + CAPACITY_BLOCKS))
    put(cache, [10, 11, 12, 13])
    stub.remove_cache("", "instance", [11])
    failed = stub.start_write_cache("", "instance", [20])[1]
    stub.finish_write_cache("", "instance", failed.write_session_id, 0)
    stub.start_write_cache("", "instance", [30])

    cache.match([1, 2, 3, 4], num_tokens=18)
    cache.match([10, 11, 12, 13])
    cache.match([20])
    cache.match([30])
    get(cache, [10, 11, 12, 99], offset=2)
    stub.get_cache_location_len("", "instance", QueryType.QT_BATCH_GET, [1, 10, 98, 12])
    expected = {"evicted": 16, "never_stored": 12, "partial_block": 2, "removed": 12, "save_dropped": 4, "other": 4}
    for cause, num_tokens in expected.items():
        cluster.wait_for_metric(num_tokens, "miss_tokens_total", cause=cause)
    text = cluster.scrape()
    assert (total(text, "hit_tokens_total", tier="engine"), total(text, "hit_tokens_total", tier="cluster")) == (8, 16)
    assert total(text, "query_tokens_total") == total(text, "hit_tokens_total") + total(text, "miss_tokens_total")


@pytest.mark.parametrize("windows", [{"state": 1}, {"state": 1, "kv": 2}])
def test_misses_and_events_know_where_windows_are(cluster, windows):
    cache = cluster.cache(specs={"kv": 64, "state": 64}, windows=windows)
    blocks = dict.fromkeys(["kv", "state"], np.zeros((6, 64), np.uint8))
    with cluster.stub.subscribe() as events:
        cache.put([1, 2, 3, 4, 5, 6], blocks, ends=[2, 6])
        while (event := events.poll(timeout_s=30)).type != "StartWriteCache":
            pass
    assert event.ends == [2, 6]
    assert cache.match_or_none(np.array([1, 2, 3, 4, 99])) == (2, 2 if "kv" in windows else 4)
    assert cache.match([1, 2, 3, 4, 99]) == 2
    cluster.wait_for_metric(8, "miss_tokens_total", cause="no_window")
    assert cluster.admin.explain("instance", keys=[1, 2, 3, 4, 99]).cause == "no_window"
    cluster.stub.remove_cache("", "instance", [6])
    assert cache.match([1, 2, 3, 4, 5, 6]) == 2
    cluster.wait_for_metric(16, "miss_tokens_total", cause="removed")


def test_a_put_that_finds_no_room_is_a_dropped_save(cluster):
    with cluster.cache() as cache:
        keys = np.arange(CAPACITY_BLOCKS + 5)
        assert put(cache, keys).num_failed == 5
        assert cache.match(keys) == CAPACITY_BLOCKS
    cluster.wait_for_metric(20, "miss_tokens_total", cause="save_dropped")
    cluster.wait_for_metric(5, "client_blocks_total", outcome="save_dropped")


def test_clients_pools_and_the_leader_reach_one_scrape(cluster):
    cluster.admin.set_group("chat", GroupConfig(quota_bytes=16 * BLOCK_BYTES))
    with cluster.cache(group="chat", shared_memory=False) as cache:
        put(cache, [1, 2, 3])
        put(cache, [1, 2, 3, 4])
        assert get(cache, [1, 2, 3, 4][: cache.match([1, 2, 3, 4, 5])]) == 4
    for expected, name, labels in [
        (8 * BLOCK_BYTES, "client_bytes_total", {"instance_id": "instance", "transport": "tcp"}),
        (4, "client_blocks_total", {"outcome": "loaded"}),
        (4, "client_blocks_total", {"outcome": "stored"}),
        (3, "client_blocks_total", {"outcome": "skipped"}),
        (2, "client_seconds_count", {"call": "put"}),
        (2, "request_seconds_count", {"call": "query"}),
        (2, "writes_total", {"outcome": "finished"}),
        (4 * BLOCK_BYTES, "pool_moved_bytes_total", {"node_id": "node-0", "flow": "written"}),
        (1, "pool_requests_total", {"call": "read"}),
        (4 * BLOCK_BYTES, "pool_bytes", {"kind": "used"}),
        (4 * BLOCK_BYTES, "group_used_bytes", {"group": "chat"}),
        (16 * BLOCK_BYTES, "group_limit_bytes", {"group": "chat"}),
        (4, "instance_blocks", {"cluster_name": cluster.config.name}),
        (0, "client_fallbacks_total", {}),
    ]:
        cluster.wait_for_metric(expected, name, **labels)


def test_damaged_bytes_are_a_checksum_failure_and_a_failed_load(cluster):
    cache = cluster.cache()
    put(cache, [1, 2, 3])
    with open(cluster.pools[0]._directory.arena.path, "r+b") as arena:
        arena.seek(arena.read().index(blocks_for([2], BLOCK_BYTES).tobytes()))
        arena.write(b"damaged!")
    assert get(cache, [1, 2, 3]) == 1
    cluster.wait_for_metric(1, "checksum_failures_total")
    cluster.wait_for_metric(1, "client_fallbacks_total")
    cluster.wait_for_metric(8, "miss_tokens_total", cause="failed_load")
    cluster.wait_for_metric(12, "hit_tokens_total")


def test_what_clients_met_in_an_outage_is_counted_after_it(cluster):
    with cluster.cache(timeout_s=1.0) as cache:
        cluster.crash_leader()
        assert cache.match([1, 2], num_tokens=10) == 0
        assert put(cache, [1, 2]).num_failed == 2
        cluster.start_manager(0)
        cluster.wait_for_pools()
        wait_until(lambda: cache.unpin([1]))
    cluster.wait_for_metric(1, "client_timeouts_total")
    cluster.wait_for_metric(10, "miss_tokens_total", cause="timeout")
    cluster.wait_for_metric(10, "query_tokens_total")
    cluster.wait_for_metric(2, "client_blocks_total", outcome="save_dropped")


def test_hits_from_disk_are_told_apart(tmp_path):
    with PublishedCluster(memory_bytes=16 * BLOCK_BYTES, disk_path=str(tmp_path), disk_bytes=1 << 20) as cluster:
        cache = cluster.cache()
        for key in range(64):
            assert put(cache, [key]).num_stored == 1
        assert (get(cache, [63]), get(cache, [0])) == (1, 1)
        cluster.wait_for_metric(8, "hit_tokens_total", tier="cluster")
        cluster.wait_for_metric(4, "disk_hit_tokens_total", instance_id="instance")
        cluster.wait_for_metric(BLOCK_BYTES, "pool_moved_bytes_total", flow="disk_read")


def optimize(folder, capacity_blocks):
    arguments = ["optimize", folder, "--policy", "lru", "--capacity-blocks", str(capacity_blocks), "--json"]
    return json.loads(subprocess.check_output([sys.executable, "-m", "kvcluster", *arguments]))["hit_rate"]


def test_the_metrics_the_live_curve_and_the_log_agree_with_the_engine(tmp_path):
    capacity_blocks, requests = 1024, generate_chats(600, seed=1)
    with PublishedCluster(memory_bytes=capacity_blocks * BLOCK_BYTES, events_path=str(tmp_path)) as cluster:
        cache, block_size = cluster.cache(block_size=requests[0].block_size), requests[0].block_size
        hit_tokens = 0
        for request in requests:
            num_hits = get(cache, request.keys[: cache.match(request.keys, num_tokens=request.num_tokens)])
            cache.put(request.keys, blocks_for(request.keys[num_hits:], BLOCK_BYTES), offset=num_hits)
            hit_tokens += num_hits * block_size
        input_tokens = sum(request.num_tokens for request in requests)
        cluster.wait_for_metric(input_tokens, "query_tokens_total")
        assert cluster.metric("hit_tokens_total") == hit_tokens
        cluster.wait_for_metric(input_tokens - hit_tokens, "miss_tokens_total")
        assert cluster.publisher.drain(60)
        wait_until(lambda: not cluster.sink_status("optimizer").num_queued)
        assert cluster.publisher.drain(60)
        curve = {point.capacity_bytes: point.hit_rate for point in cluster.status().live_curve}
        assert cluster.metric("live_hit_ratio", scale="4") == curve[4 * capacity_blocks * BLOCK_BYTES]

    hit_rate, larger_hit_rate = hit_tokens / input_tokens, optimize(tmp_path, 4 * capacity_blocks)
    assert 0.05 < hit_rate < larger_hit_rate - 0.05
    assert optimize(tmp_path, capacity_blocks) == pytest.approx(hit_rate, abs=0.005)
    assert curve[capacity_blocks * BLOCK_BYTES] == pytest.approx(hit_rate, abs=0.02)
    assert curve[4 * capacity_blocks * BLOCK_BYTES] == pytest.approx(larger_hit_rate, abs=0.02)
    assert curve[None] == max(curve.values())


def test_status_prints_the_curve_and_the_metrics_address(cluster, capsys):
    cache = cluster.cache()
    for _ in range(2):
        cache.match(np.arange(2 * CAPACITY_BLOCKS))
    print_status(wait_until(lambda: (status := cluster.status()).live_curve[-1:] == [HALF_AT_BEST] and status))
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {f"{format_size(CAPACITY_BLOCKS * BLOCK_BYTES)} (now) 25.0%", "unlimited 50.0%"} <= set(lines)
    assert lines[-1].endswith(f"0 dropped, metrics http://127.0.0.1:{cluster.config.metrics_port}/metrics")
