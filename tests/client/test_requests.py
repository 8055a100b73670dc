"""The calls per request: a scheduler asks the leader, and ranks that never do move the bytes."""

import pickle

import numpy as np

from kvcluster._core.keys import parent_keys
from tests.harness import LocalCluster, blocks_for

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
