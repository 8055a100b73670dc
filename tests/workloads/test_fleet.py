"""The router, and the engines on real sockets."""

import itertools
import random
import runpy
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from kvcluster._client.admin import drains
from kvcluster._client.connection.session import Session
from kvcluster._optimizer.traces import Request
from kvcluster._routing.baselines import RandomRouter, StickyRouter
from kvcluster._workloads import witness
from kvcluster._workloads.content import Content, numbered_keys
from kvcluster._workloads.fleet import engine as engine_module
from kvcluster._workloads.fleet.engine import Engine, Shape
from kvcluster._workloads.fleet.tally import Tally
from kvcluster._workloads.testbed import MODEL
from tests.harness import LocalCluster

SHAPE = Shape("engines", block_size=16, num_ranks=4, part_bytes=100)


def conversations(num_prompt_blocks, seed, num_turns=3000):
    """Yield each turn's conversation and keys. All begin with one system prompt, and some turns edit the last."""
    rng, new_keys, numbers = random.Random(seed), itertools.count(num_prompt_blocks), itertools.count()
    chats = [(next(numbers), list(range(num_prompt_blocks))) for _ in range(64)]
    for _ in range(num_turns):
        place = rng.randrange(len(chats))
        number, keys = chats[place]
        if len(keys) > num_prompt_blocks + 1 and rng.random() < 0.2:
            keys.pop()
        keys += itertools.islice(new_keys, rng.randint(1, 5))
        yield number, np.array(keys)
        if rng.random() < 0.2:
            chats[place] = (next(numbers), list(range(num_prompt_blocks)))


@pytest.mark.parametrize("num_prompt_blocks", [0, 1, 40])
def test_a_conversation_stays_on_its_node_and_a_system_prompt_spreads(num_prompt_blocks):
    router, homes, turns = StickyRouter(8), {}, Counter()
    for number, keys in conversations(num_prompt_blocks, seed=1):
        node = router.route(keys)
        assert homes.setdefault(number, node) == node
        turns[node] += 1
    assert len(turns) == 8 and max(turns.values()) < 1.3 * min(turns.values())


def test_a_new_conversation_goes_to_the_least_loaded_node():
    router = StickyRouter(3)
    sizes = [100, 10, 50, 45, 1, 0]
    assert [router.route(numbered_keys(1000 * n, size)) for n, size in enumerate(sizes)] == [0, 1, 2, 1, 2, 2]


def test_a_router_forgets_only_conversations_that_have_long_been_silent():
    router, silent, active = StickyRouter(2, remembered_blocks=50), numbered_keys(0, 5), numbered_keys(10, 5)
    assert [router.route(silent), router.route(active)] == [0, 1]
    for number in range(1, 100):
        router.route(numbered_keys(100 * number, 10))
        assert router.route(active) == 1
    while router.route(numbered_keys(100 * (number := number + 1), 100)) != 0:
        pass
    assert router.route(silent) == 1


def test_random_routing_is_seeded_and_ignores_the_prompt():
    def nodes(seed):
        router = RandomRouter(4, seed)
        return [router.route(numbered_keys(0, 3)) for _ in range(100)]

    assert nodes(1) == nodes(1) != nodes(2) and set(nodes(1)) == {0, 1, 2, 3}


@pytest.fixture
def cluster():
    with LocalCluster(num_pools=2) as cluster:
        yield cluster


def serve(engine, *requests):
    tally = Tally()
    for request in requests:
        engine.serve(request, tally)
    return tally


def test_reads_are_local_only_from_the_reader_s_own_pool(cluster):
    near, far = (Engine(cluster.stub, SHAPE, node_id) for node_id in ("node-0", "node-1"))
    keys = numbered_keys(0, 8)
    assert serve(near, Request(keys[:6], 96, 16)).counts["stored_blocks"] == 6
    assert serve(far, Request(keys, 128, 16)).local_read_share == 0
    tally = serve(near, Request(keys, 160, 16))
    assert (tally.local_read_share, tally.hit_rate, tally.counts["wrong_blocks"]) == (0.75, 0.8, 0)


@pytest.fixture
def calls(monkeypatch):
    """The calls to the leader."""
    calls, call = [], Session.call
    monkeypatch.setattr(Session, "call", lambda *arguments: calls.append(arguments) or call(*arguments))
    return calls


@pytest.mark.parametrize("num_ranks", [1, 8])
def test_a_request_with_a_hit_and_an_output_makes_six_calls(cluster, calls, num_ranks):
    engine, keys = Engine(cluster.stub, Shape("calls", 16, num_ranks, 64), "node-0"), numbered_keys(0, 9)
    serve(engine, Request(keys[:4], 64, 16))
    calls.clear()
    engine.serve(Request(keys[:8], 128, 16), Tally(), output_keys=keys)
    assert len(calls) == 6
    assert engine.match(keys) == 9


def test_the_engine_for_older_commits_makes_41_calls_and_counts_alike(cluster, calls):
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "fleet_of_commit.py"))
    old, keys, counts = (
        script["PerRankEngine"](cluster.stub, "node-0", "old", 16, 8, 64),
        numbered_keys(0, 9),
        Counter(),
    )
    old.serve(keys[:4], 64, None, counts)
    calls.clear()
    old.serve(keys[:8], 130, keys, counts)
    assert len(calls) == 41

    new = Engine(cluster.stub, Shape("new", 16, 8, 64), "node-0")
    tally = serve(new, Request(keys[:4], 64, 16))
    new.serve(Request(keys[:8], 130, 16), tally, output_keys=keys)
    assert counts == tally.counts - Counter(requests=2)


def test_a_witness_block_that_has_moved_is_excused_only_with_its_new_node():
    with LocalCluster(num_pools=2, groups=witness.GROUPS) as cluster:
        watchers = [witness.Witness(cluster.stub, grace_s=0.01) for _ in range(2)]
        for watcher in watchers:
            watcher.write_to(["node-1"])
            with watcher.watching():
                pass
        assert drains.drain(cluster.admin, "node-1", 30).num_moved
        for watcher in watchers:
            watcher.locate_again()
            assert cluster.stub.trim_cache(instance_id=watcher.instance_id)
        assert watchers[0].audit(["node-0"]) == 0 < watchers[1].audit(["node-1"])


def test_a_wrong_byte_of_any_rank_makes_a_wrong_block(cluster, monkeypatch):
    monkeypatch.setattr(engine_module, "_MAX_BUFFER_BYTES", 4 * SHAPE.block_bytes)
    keys = numbered_keys(0, 12)
    blocks = Content(SHAPE.block_bytes).of(keys[:6])
    blocks[1, 0] ^= 1
    blocks[5, -1] ^= 1
    cache = cluster.cache(SHAPE.instance_id, block_size=16, specs=SHAPE.specs, model=MODEL)
    cache.put(keys[:6], dict(zip(SHAPE.specs, np.hsplit(blocks, SHAPE.num_ranks), strict=True)))
    counts = serve(Engine(cluster.stub, SHAPE, None), Request(keys, 200, 16)).counts
    assert [counts[name] for name in ("wrong_blocks", "read_blocks", "stored_blocks", "hit_tokens")] == [2, 6, 6, 96]


def test_an_engine_follows_separate_look_ups_and_writes(cluster):
    keys = numbered_keys(0, 8)
    query = Request(keys, 128, 16, num_written=0)
    steps = [query, Request(keys, 0, 16, is_query=False, num_written=5), query, Request(np.empty(0, np.int64), 3, 16)]
    counts = serve(Engine(cluster.stub, SHAPE, None), *steps).counts
    assert [counts[name] for name in ("requests", "read_blocks", "stored_blocks", "input_tokens")] == [3, 5, 5, 259]
