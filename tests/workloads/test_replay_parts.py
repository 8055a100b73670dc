import itertools
from collections import Counter

import numpy as np
import pytest
import ray

from kvcluster import KVClusterError
from kvcluster._optimizer.traces import Request
from kvcluster._workloads.content import Content, numbered_keys
from kvcluster._workloads.fleet.chat import generate_chats
from kvcluster._workloads.fleet.requests import laps
from kvcluster._workloads.fleet.tally import Timings
from kvcluster._workloads.replay.chaos import plan
from kvcluster._workloads.replay.load import _results, batches
from kvcluster._workloads.replay.options import Fault, ReplayOptions, Routing
from kvcluster._workloads.testbed import arena_bytes, extent_bytes


@pytest.mark.parametrize("block_bytes", [1, 7, 64, 4099])
def test_any_flipped_bit_makes_a_block_wrong(block_bytes):
    content, keys = Content(block_bytes), np.array([0, -1, 1 << 62])
    blocks = content.of(keys)
    assert blocks.shape == (3, block_bytes)
    assert content.count_wrong(keys, blocks) == 0
    blocks[0, 0] ^= 1
    blocks[2, -1] ^= 128
    assert content.count_wrong(keys, blocks) == 2


def test_no_word_of_a_block_appears_anywhere_else():
    words = Content(512).of(np.arange(1000)).view(np.int64)
    assert len(np.unique(words)) == words.size


def test_generated_chats_are_seeded_and_their_keys_stand_for_prefixes():
    requests = generate_chats(500, seed=1)
    as_lists = [request.keys.tolist() for request in requests]
    assert as_lists == [request.keys.tolist() for request in generate_chats(500, seed=1)]
    assert as_lists != [request.keys.tolist() for request in generate_chats(500, seed=2)]
    parents = {}
    for request, keys in zip(requests, as_lists, strict=True):
        assert len(keys) == request.num_tokens // request.block_size
        assert all(parents.setdefault(key, parent) == parent for parent, key in itertools.pairwise([None, *keys]))
    assert len(parents) < sum(map(len, as_lists)) / 2


def test_instances_and_laps_share_no_keys():
    keys = numbered_keys(0, 4)
    trace = [Request(keys, 64, 16, instance_id=name) for name in "aab"]
    seen = [frozenset(request.keys.tolist()) for request in itertools.islice(laps(trace, forever=True), 6)]
    assert seen[0] == seen[1] and seen[3] == seen[4]
    assert len(frozenset().union(*seen)) == 16
    assert len(list(laps(trace, forever=False))) == 3


def test_batches_keep_the_order_and_shrink_for_large_blocks():
    trace = [Request(numbered_keys(0, 64), number, 16) for number in range(150)]
    for block_bytes, longest in ((64, 64), (1 << 20, 4)):
        dealt = list(batches(trace, block_bytes))
        assert [request.num_tokens for batch in dealt for request in batch] == list(range(150))
        assert max(map(len, dealt)) == longest


def test_added_timings_give_the_quantiles_of_all_samples():
    samples_s = np.random.default_rng(0).lognormal(-9, 1, 4000)
    total, other = Timings(), Timings()
    for number, sample_s in enumerate(samples_s):
        (total if number % 3 else other).record(sample_s)
    total.add(other)
    for fraction in (0.5, 0.99):
        assert total.quantile_s(fraction) == pytest.approx(np.quantile(samples_s, fraction), rel=0.02)
    assert total.longest_s == samples_s.max()
    assert Timings().quantile_s(0.5) == 0


def test_a_seed_fixes_the_faults_and_each_round_has_them_all():
    def steps(seed):
        return list(itertools.islice(plan(list(Fault), seed, forever=True), 2 * len(Fault)))

    assert steps(1) == steps(1) != steps(2)
    assert Counter(step.fault for step in steps(1)) == dict.fromkeys(Fault, 2)
    assert list(plan(list(Fault), 1, forever=False)) == steps(1)[: len(Fault)]


@pytest.mark.parametrize(("num_blocks", "block_bytes"), [(100, 100), (10_000, 4096), (60_000_000, 65), (9000, 1 << 20)])
def test_an_arena_holds_exactly_the_blocks_asked_for(num_blocks, block_bytes):
    size = arena_bytes(num_blocks, block_bytes)
    assert size == num_blocks * extent_bytes(block_bytes, size)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"cluster": "prod", "chaos": True}, "--chaos cannot be used with --cluster"),
        ({"cluster": "prod", "num_nodes": 2, "policy": "lru"}, "--policy, --nodes cannot"),
        ({"chaos": True, "only_faults": [Fault.REPLACE_NODE]}, "needs --nodes 2"),
        ({"only_faults": [Fault.KILL_POOL]}, "--fault needs --chaos"),
        ({"duration_s": float("nan")}, "--duration"),
        ({"cluster": "prod", "routing": Routing.STICKY}, "--routing cannot"),
        ({"num_ranks": 0}, "--ranks"),
        ({"block_bytes": 0}, "--block-bytes"),
        ({"capacity_blocks": 0}, "--capacity-blocks"),
        ({"disk_path": "somewhere"}, "--disk-path needs --disk-bytes"),
    ],
)
def test_bad_options_name_the_flag(options, cause):
    with pytest.raises(ValueError, match=cause):
        ReplayOptions(**options)


@pytest.mark.parametrize(("cause", "shown"), [(MemoryError(), "MemoryError"), (OSError("one\ntwo"), "two")])
def test_a_worker_s_failure_is_one_line_even_if_it_has_no_message(monkeypatch, cause, shown):
    def fail(references, timeout):
        raise ray.exceptions.RayTaskError("serve", "traceback", cause)

    monkeypatch.setattr(ray, "get", fail)
    with pytest.raises(KVClusterError, match=f"^a replay worker failed: {shown}$"):
        _results([], 1)
