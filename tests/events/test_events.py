"""What a running cluster publishes."""

import json
import secrets
import subprocess
import sys

import numpy as np
import pytest

from kvcluster import ClientErrorCode, KVClusterError, QueryType
from kvcluster._publisher.subscribers import MAX_SUBSCRIBERS
from tests.events.support import BLOCK_BYTES, PublishedCluster, get, put, take_until
from tests.harness import MODEL, wait_until

OK = ClientErrorCode.ER_OK
PREFIX = QueryType.QT_PREFIX_MATCH
CAPACITY_BLOCKS = 32


@pytest.fixture(scope="module")
def cluster():
    with PublishedCluster(memory_bytes=CAPACITY_BLOCKS * BLOCK_BYTES) as cluster:
        yield cluster


@pytest.fixture
def name():
    return f'<b>"{secrets.token_hex(4)}\\\n\x9b模型'


@pytest.fixture
def events_of(cluster, name):
    """Ends the test's instance, and returns all of its events before that."""

    def finish():
        cluster.admin.remove_instance(name)
        events = take_until(subscription, lambda event: (event.type, event.source) == ("RemoveInstance", name))
        assert [event.id for event in events] == list(range(events[0].id, events[-1].id + 1))
        return [event for event in events[:-1] if event.source == name]

    with cluster.stub.subscribe() as subscription:
        yield finish


def fields(event, *names):
    line = json.loads(event.to_json())
    return tuple(line[name] for name in ("type", *names))


def test_the_stubs_calls_give_events_and_its_failures_none(cluster, name, events_of):
    stub = cluster.stub
    assert stub.register_instance("", "default", name, 2, {"a": 64, "b": 64}, MODEL)[0] == OK
    _, first = stub.start_write_cache("w1", name, [1, 2, 3], write_timeout_seconds=20)
    assert stub.finish_write_cache("f1", name, first.write_session_id, [True, False, True]) == OK
    _, second = stub.start_write_cache("w2", name, [1, 2, 3])
    assert stub.finish_write_cache("f2", name, second.write_session_id, 1) == OK
    assert stub.get_cache_location("q1", name, PREFIX, [1, 2, 9], None, 1, 0, ["b"])[0] == OK
    assert stub.get_cache_location_len("q2", name, QueryType.QT_REVERSE_ROLL_SW_MATCH, [1, 2, 9], None, 2) == (OK, 2)
    assert stub.get_cache_location_len("bad", name, QueryType.QT_REVERSE_ROLL_SW_MATCH, [1], None, 2)[0] != OK
    assert stub.start_write_cache("bad", name, [7], None, ["no such group"])[0] != OK
    assert stub.remove_cache("", name, [2, 3]) == OK
    assert stub.trim_cache(instance_id=name, begin_timestamp=1, end_timestamp=2)

    w1, f1, w2, f2, q1, q2, removal, trim = events_of()
    start = "trace_id", "keys", "block_mask", "write_timeout_seconds"
    assert fields(w1, *start) == ("StartWriteCache", "w1", [1, 2, 3], 0, 20)
    assert fields(w2, *start) == ("StartWriteCache", "w2", [1, 2, 3], [True, False, True], 30)
    finish = "write_session_id", "success_block", "dropped_keys", "outcome"
    assert fields(f1, *finish) == ("FinishWriteCache", first.write_session_id, [True, False, True], [2], "finished")
    assert fields(f2, *finish) == ("FinishWriteCache", second.write_session_id, 1, [], "finished")
    query = "query_type", "keys", "block_mask", "sw_size", "location_spec_names", "num_hits", "block_size"
    assert fields(q1, *query) == ("GetCacheLocation", "prefix_match", [1, 2, 9], 1, 0, ["b"], 1, 2)
    assert fields(q2, *query) == ("GetCacheLocation", "reverse_roll_sw_match", [1, 2, 9], 0, 2, [], 2, 2)
    assert fields(removal, "block_keys") == ("RemoveCache", [2, 3])
    assert fields(trim, "begin_us", "end_us") == ("TrimCache", 1_000_000, 2_000_000)
    assert not q1.keys.flags.writeable


def test_trace_queries_have_lengths_and_never_tokens(cluster, name, events_of):
    cache, token = cluster.cache(name), 123456789123
    for keys, tokens in (([5, 6], None), (None, [token] * 9), (None, [token] * 3)):
        assert cluster.stub.get_cache_location("trace", name, PREFIX, keys, tokens, 1)[0] == OK
    put(cache, [1])

    events = events_of()
    queries = [query for event in events if (query := event.trace_query())]
    assert [(query.block_keys.tolist(), query.input_token_len) for query in queries] == [
        ([5, 6], 0),
        (cache.block_keys([token] * 9).tolist(), 9),
        ([], 3),
    ]
    assert (queries[0].trace_id, queries[0].instance_id) == ("trace", name)
    assert queries[0].timestamp_ns == events[0].trigger_time_us * 1000
    assert not any(str(token) in event.to_json() for event in events)


def test_a_request_is_one_query_however_it_is_read(cluster, name, events_of):
    cache, keys = cluster.cache(name), np.arange(1, 7)
    put(cache, keys[:4])
    steps = [
        (lambda: cache.match(keys, num_tokens=26), False),
        (lambda: cache.match(keys, is_repeat=True), True),
        (lambda: cache.match([77]), False),
        (lambda: get(cache, keys[:2]), True),
        (lambda: get(cache, keys[:4], offset=2), True),
        (lambda: get(cache, keys), False),
        (lambda: get(cache, keys, is_repeat=True), True),
        (lambda: cache.locate(keys), True),
        (lambda: get(cache, [77]), True),
        (lambda: cache.match([88]), False),
        # It finds more than that match did, so it is a later request.
        (lambda: put(cache, [88]) and get(cache, [88]), False),
        (lambda: cache.match([], num_tokens=3), False),
    ]
    for step, _ in steps:
        step()
    assert [event.is_repeat for event in events_of() if event.type == "GetCacheLocation"] == [is_ for _, is_ in steps]
    cluster.wait_for_metric(6, "queries_total", instance_id=name)
    assert cluster.metric("query_tokens_total", instance_id=name) == 26 + 4 + 24 + 4 + 4 + 3
    assert cluster.metric("hit_tokens_total", instance_id=name) == 16 + 16 + 4


def test_ranks_that_each_get_their_spec_count_once(cluster, name, events_of):
    cache = cluster.cache(name, specs={"tp0": 64, "tp1": 64})
    for spec in ("tp0", "tp1"):
        cache.get([1], {spec: np.zeros((1, 64), np.uint8)})
    assert [(event.location_spec_names, event.is_repeat) for event in events_of()] == [
        (["tp0"], False),
        (["tp1"], True),
    ]


@pytest.mark.parametrize("num_tokens", [-1, 1 << 41, 1.5, "3", None])
def test_a_bad_length_is_the_callers_mistake(cluster, num_tokens):
    with pytest.raises((ValueError, TypeError), match="num_tokens"):
        cluster.cache("lengths").match([1], num_tokens=num_tokens)


def test_reclaim_events_name_exactly_the_evicted_blocks(cluster, name, events_of):
    cache, keys = cluster.cache(name), range(1, 2 * CAPACITY_BLOCKS)
    for key in keys:
        put(cache, [key])
    gone = [key for key in keys if not cache.match([key])]
    reclaims = [event for event in events_of() if event.type == "CacheReclaimSubmit"]
    assert len(gone) == CAPACITY_BLOCKS - 1
    assert sorted(key for event in reclaims for key in event.block_keys.tolist()) == gone
    cluster.wait_for_metric(len(gone), "evicted_blocks_total", instance_id=name)


def test_an_expired_write_finishes_with_nothing(cluster, name, events_of):
    cluster.cache(name)
    assert cluster.stub.start_write_cache("", name, [1, 2], write_timeout_seconds=0)[0] == OK
    cluster.wait_for_metric(1, "writes_total", instance_id=name, outcome="expired")
    finish = events_of()[-1]
    assert fields(finish, "success_block", "dropped_keys", "outcome") == ("FinishWriteCache", 0, [1, 2], "expired")


def test_subscribers_are_limited_and_make_room_when_they_close(cluster):
    wait_until(lambda: cluster.status().publisher.num_subscribers == 0)
    subscriptions = [cluster.stub.subscribe() for _ in range(MAX_SUBSCRIBERS)]
    with pytest.raises(KVClusterError, match="limit of 16 subscribers"):
        cluster.connect(timeout_s=2).subscribe()
    for subscription in subscriptions:
        subscription.close()
    assert list(subscriptions[0]) == []
    cluster.stub.subscribe().close()


def test_the_command_prints_events_without_ray(cluster, name):
    def start(*arguments):
        program = "import sys; sys.modules['ray'] = None; from kvcluster._cli import main; main()"
        variables = {"KVCLUSTER_ADDRESS": cluster.addresses[0], "KVCLUSTER_SECRET": cluster.run.secret}
        command = [sys.executable, "-c", program, "events", *arguments]
        return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    cache = cluster.cache(name)
    for key in (1, 2, 3):
        cache.match([key])
    assert cluster.publisher.drain(60)
    with start("--recent", "2") as once, start("--follow", "--recent", "1") as follower:
        output = once.communicate()[0]
        assert output.isascii() and once.returncode == 0
        assert [(line["source"], line["keys"]) for line in map(json.loads, output.splitlines())] == [
            (name, [2]),
            (name, [3]),
        ]
        assert json.loads(follower.stdout.readline())["keys"] == [3]
        cache.match([4])
        assert json.loads(follower.stdout.readline())["keys"] == [4]
        follower.stdout.close()
        cache.match([5])
        assert (follower.stderr.read(), follower.wait()) == (b"", 0)
