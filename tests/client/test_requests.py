"""The calls per request: a scheduler asks the leader, and ranks that never do move the bytes."""

import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pytest

from kvcluster import AsyncCache
from kvcluster._client.admin import drains
from kvcluster._client.admin.admin import Admin
from kvcluster._client.cache import meter
from kvcluster._client.connection.session import Session
from kvcluster._core.keys import parent_keys
from tests.events.support import PublishedCluster
from tests.harness import MODEL, LocalCluster, blocks_for, wait_until

SPECS = {"tp0": 4096, "tp1": 512, "tp2": 70_000}


def content(keys, spec):
    return blocks_for(np.asarray(keys) + 1000 * int(spec[-1]), SPECS[spec])


def sent(value):
    return pickle.loads(pickle.dumps(value))


def engine(cluster, name="instance", **options):
    """A scheduler, and a rank for each spec, each with connections of its own."""
    scheduler, *ranks = (cluster.cache(name, specs=SPECS, stub=cluster.connect(), **options) for _ in range(4))
    return scheduler, dict(zip(SPECS, ranks, strict=True))


def write_all(ranks, plan, keys):
    return [sent(rank.write(sent(plan), {spec: content(keys, spec)})) for spec, rank in ranks.items()]


def num_right(rank, found, spec, start=None, num_blocks=None):
    first, out = found.offset if start is None else start, np.zeros((num_blocks or 99, SPECS[spec]), np.uint8)
    num_read = rank.read(sent(found), {spec: out}, start, parents=parent_keys(found.keys))
    assert np.array_equal(out[:num_read], content(found.keys[first : first + num_read], spec))
    assert num_read < found.num_blocks - (first - found.offset) or not out[num_read:].any()
    return num_read


def test_ranks_write_and_read_any_range_of_their_own_specs():
    with LocalCluster(2, memory_bytes=1 << 20) as cluster:
        (scheduler, ranks), keys = engine(cluster), np.arange(1, 21)
        plan = scheduler.begin_put(keys[:4])
        assert scheduler.finish_put(plan, write_all(ranks, plan, keys[:4])) == (4, 0, 0)
        plan = sent(scheduler.begin_put(keys, 2))
        assert (plan.num_wanted, plan.wanted.tolist()) == (16, [False] * 2 + [True] * 16)
        receipts = [
            sent(rank.write(plan, {spec: content(keys[start : start + 7], spec)}, start))
            for spec, rank in ranks.items()
            for start in (16, 2, 9)
        ]
        assert [receipt.num_written for receipt in receipts[:3]] == [4, 5, 7]
        assert scheduler.match(keys) == 4
        assert scheduler.finish_put(plan, receipts) == (16, 2, 0)
        found = scheduler.find([*keys, 99], 3)
        assert (found.offset, found.num_blocks) == (3, 17)
        for spec, rank in ranks.items():
            assert [num_right(rank, found, spec, *run) for run in ((), (5, 4), (18, 4), (20, 1))] == [17, 4, 2, 0]
            assert rank.counters.num_faults == 0


@pytest.fixture
def calls(monkeypatch):
    """The names of the requests that any client makes to the leader."""
    names, call = [], Session.call
    monkeypatch.setattr(meter.Meter, "report_for_rank", lambda _: None)
    monkeypatch.setattr(Session, "call", lambda *given: (names.append(type(given[1]).__name__), call(*given))[1])
    return names


def store(scheduler, ranks, keys):
    plan = scheduler.begin_put(keys)
    return scheduler.finish_put(plan, write_all(ranks, plan, keys))


def test_a_request_takes_four_calls_even_with_a_pool_that_the_ranks_have_not_heard_of(calls):
    with LocalCluster() as cluster:
        (_, ranks), keys = engine(cluster), np.arange(1, 9)
        cluster.start_pool(1)
        cluster.wait_for_pools()
        scheduler = cluster.cache(specs=SPECS, node_id="node-1")
        store(scheduler, ranks, keys[:4])
        calls.clear()
        found = scheduler.find(keys, is_repeat=True)
        assert [num_right(rank, found, spec) for spec, rank in ranks.items()] == [4] * 3
        scheduler.count_request(keys, 0, 4, 32)
        assert store(scheduler, ranks, keys) == (4, 4, 0)
        assert calls == ["Query", "Query", "StartPut", "FinishPut"]
        assert [pool.node_id for pool in sent(found).placed_parts.pools.values()] == ["node-1"]


def test_what_travels_is_small_and_unchanged(cluster, name):
    cache, keys = cluster.cache(name, specs={f"tp{rank}": 8 + rank for rank in range(8)}), np.arange(1000)
    plan = cache.begin_put(keys)
    receipts = [cache.write(plan, {f"tp{rank}": blocks_for(keys, 8 + rank)}) for rank in range(8)]
    cache.finish_put(plan, receipts)
    for value in (plan, cache.find(keys)):
        assert len(pickle.dumps(value)) < 82 * len(keys)
        assert sent(value).placed_parts.rows.tolist() == value.placed_parts.rows.tolist()
    assert len(pickle.dumps(receipts[0])) < 2 * len(keys)
    assert sent(cache.find([-1])).num_blocks == sent(cache.begin_put(keys)).num_wanted == 0


def test_only_blocks_that_every_rank_has_written_are_served(cluster, name):
    (scheduler, ranks), keys = engine(cluster, name), np.arange(1, 7)
    plan = scheduler.begin_put(keys)
    receipts = [rank.write(plan, {spec: content(keys[: 6 - int(spec[-1])], spec)}) for spec, rank in ranks.items()]
    assert scheduler.finish_put(plan, receipts + receipts) == (4, 0, 2)
    assert scheduler.finish_put(scheduler.begin_put(keys), []) == (0, 4, 2)
    assert (store(scheduler, ranks, keys), scheduler.counters.num_faults) == ((2, 4, 0), 0)


def test_plans_outlive_a_failed_call_and_their_thread(cluster, name):
    (scheduler, ranks), chains = engine(cluster, name), [np.arange(3) + 10 * number for number in range(3)]
    plans = [scheduler.begin_put(chains[0])]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scheduler._session._thread.connection, "receive", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            scheduler.put([99], {"tp0": content([99], "tp0")})
    plans.append(scheduler.begin_put(chains[1]))
    with ThreadPoolExecutor(1) as thread:
        plans.append(thread.submit(scheduler.begin_put, chains[2]).result())
    for plan, keys in zip(plans, chains, strict=True):
        assert scheduler.finish_put(plan, write_all(ranks, plan, keys)) == (3, 0, 0)
    wait_until(lambda: cluster.status().num_open_writes == 0)


@pytest.mark.parametrize("end", ["expiry", "close"])
def test_a_plan_that_is_never_finished_gives_its_keys_back(cluster, name, end):
    (scheduler, ranks), keys = engine(cluster, name), np.arange(3)
    plan = scheduler.begin_put(keys, timeout_s=0.05 if end == "expiry" else 1800)
    if end == "close":
        scheduler.close()
    wait_until(lambda: cluster.status().num_open_writes == 0)
    assert store(scheduler, ranks, keys) == (3, 0, 0)
    receipts = write_all(ranks, plan, keys + 50)
    assert ([receipt.num_failed for receipt in receipts], scheduler.finish_put(plan, receipts)) == ([3] * 3, (0, 0, 3))
    assert num_right(ranks["tp2"], scheduler.find(keys), "tp2") == 3


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("change", ["move", "rewrite", "restart", "failover"])
def test_old_rows_are_looked_up_again_without_a_fault(change, shared_memory):
    with LocalCluster(2, num_managers=2) as cluster:
        (scheduler, ranks), keys = engine(cluster, node_id="node-0", shared_memory=shared_memory), np.arange(1, 9)
        store(scheduler, ranks, keys)
        found = scheduler.find(keys)
        if change == "move":
            drains.drain(Admin(cluster.connect().shared_session), "node-0", 20)
        elif change == "restart":
            cluster.crash_pool(0)
            cluster.start_pool(0)
            wait_until(lambda: cluster.pools[0].address in [pool.address for pool in cluster.status().pools])
        else:
            if change == "failover":
                cluster.crash_leader()
                cluster.wait_for_pools()
            cluster.stub.remove_cache("", "instance", keys[5:])
            store(scheduler, ranks, keys)
        cluster.wait_for_pools()
        for spec, rank in ranks.items():
            assert (num_right(rank, found, spec), rank.counters.num_faults) == (8, 0)


def test_old_rows_give_no_removed_block_and_none_of_a_later_registration(cluster, name):
    (scheduler, ranks), keys = engine(cluster, name), np.arange(1, 9)
    store(scheduler, ranks, keys)
    found = scheduler.find(keys)
    cluster.stub.remove_cache("", name, keys[5:6])
    assert (num_right(ranks["tp0"], found, "tp0"), ranks["tp0"].counters.num_failed_reads) == (5, 1)
    cluster.admin.remove_instance(name)
    store(scheduler, ranks, keys)
    wait_until(lambda: num_right(ranks["tp0"], found, "tp0") == 0)


def test_a_request_is_counted_once_and_its_ranks_report_by_themselves(monkeypatch):
    monkeypatch.setattr(meter, "_RANK_REPORT_INTERVAL_S", 0.0)
    with PublishedCluster() as cluster, ThreadPoolExecutor(1) as thread:
        (scheduler, ranks), keys = engine(cluster), np.arange(1, 5)
        store(scheduler, ranks, keys[:3])
        found = scheduler.find(keys, num_tokens=18)
        for spec, rank in ranks.items():
            assert thread.submit(num_right, rank, found, spec).result() == 3
        cluster.wait_for_metric(9, "client_blocks_total", outcome="loaded")
        cluster.wait_for_metric(12, "hit_tokens_total", tier="cluster")
        cluster.wait_for_metric(1, "queries_total")


def test_a_rank_checks_parents(cluster, name):
    scheduler, ranks = engine(cluster, name)
    for keys in ([1, 2, 77, 4], [5, 6, 77, 8]):
        store(scheduler, ranks, keys)
    assert num_right(ranks["tp1"], scheduler.find([5, 6, 77, 8], 1), "tp1") == 1


def test_mistakes_are_named(cluster, name):
    cache, other, out = cluster.cache(name), cluster.cache(name + "-other"), np.zeros((2, 4096), np.uint8)
    cache.put([1, 2], out)
    found, plan = cache.find([1, 2], 1), cache.begin_put([1, 2, 3], 2)
    for error, text, call in [
        (ValueError, "start must be from 1 to 2, got 0", lambda: cache.read(found, out, 0)),
        (ValueError, "each of the first 2 keys, got 1", lambda: cache.read(found, out, parents=[1])),
        (ValueError, "is for the instance", lambda: other.read(found, out)),
        (TypeError, "expected a PutPlan, got Found", lambda: cache.write(found, out)),
        (TypeError, "needs an array with a row per block", lambda: cache.write(plan, 7)),
        (ValueError, "buffers for 2 blocks, but there are 1 keys", lambda: cache.write(plan, out)),
        (ValueError, "another plan", lambda: cache.finish_put(plan, [cache.write(cache.begin_put([9]), out[:1])])),
        (TypeError, "what `write` returns", lambda: cache.finish_put(plan, [None])),
        (ValueError, "timeout_s must be above 0", lambda: cache.begin_put([4], timeout_s=0)),
        (ValueError, "num_loaded must be from 0", lambda: cache.count_request([1], 0, -1, 4)),
    ]:
        with pytest.raises(error, match=text):
            call()
    cache.close()


def test_an_outage_finds_nothing_and_writes_nothing_but_rows_still_serve():
    with LocalCluster() as cluster:
        (scheduler, ranks), keys = engine(cluster), np.arange(1, 4)
        store(scheduler, ranks, keys)
        found, plan = scheduler.find(keys), scheduler.begin_put(keys + 10)
        cluster.crash_leader()
        scheduler.call_timeout_s = 0.2
        assert num_right(ranks["tp0"], found, "tp0") == 3
        assert scheduler.finish_put(plan, write_all(ranks, plan, keys + 10)) == (0, 0, 3)
        assert num_right(ranks["tp0"], scheduler.find(keys), "tp0") == 0
        assert store(scheduler, ranks, keys + 20) == (0, 0, 3)


def test_the_async_cache_has_the_same_calls(cluster, name):
    async def request():
        async with AsyncCache(cluster.stub, name, 4, {"kv": 64}, MODEL) as cache:
            plan, out = await cache.begin_put([1, 2]), np.zeros((2, 64), np.uint8)
            assert await cache.finish_put(plan, [await cache.write(plan, blocks_for([1, 2], 64))]) == (2, 0, 0)
            assert await cache.read(await cache.find([1, 2], is_repeat=True), out) == 2
            await cache.count_request([1, 2], 0, 2, 8)
            assert np.array_equal(out, blocks_for([1, 2], 64))

    asyncio.run(request())
