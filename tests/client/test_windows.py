"""Specs that exist only at some positions, against a model that is a set of parts."""

import asyncio
import pickle
import secrets
from random import Random

import numpy as np
import pytest

from kvcluster import AsyncCache, GroupConfig
from kvcluster._manager.serving import lookups
from tests.harness import MODEL, LocalCluster, blocks_for

PART_BYTES = 64
SHAPES = {
    "state": {"kv": None, "state": 1},
    "windows": {"a": 3, "b": None, "c": None, "d": 1, "e": 5},
    "only windows": {"long": 4, "short": 2},
}


def open_cache(cluster, name, shape, **options):
    windows = {spec: window for spec, window in shape.items() if window}
    return cluster.cache(name, specs=dict.fromkeys(shape, PART_BYTES), windows=windows, **options)


def content(keys, shape):
    return {spec: blocks_for(np.asarray(keys) * 16 + number, PART_BYTES) for number, spec in enumerate(shape)}


def needed(keys, shape, offset, end):
    """The parts behind `offset` that a prefix of this length needs."""
    return {
        (key, spec)
        for spec, window in shape.items()
        for position, key in enumerate(keys[:end])
        if position >= offset and (window is None or end - position <= window)
    }


def longest_restorable(parts, keys, shape, offset=0):
    return max(end for end in range(offset, len(keys) + 1) if needed(keys, shape, offset, end) <= parts)


def random_chain(random, max_blocks=14):
    """A path in a tree that seldom forks. A key names its whole path."""
    keys = [1]
    for _ in range(random.randrange(max_blocks)):
        keys.append(2 * keys[-1] + (random.random() < 0.15))
    return keys


def check_get(cache, keys, shape, offset, num_hits):
    out = {spec: np.zeros((len(keys) - offset, PART_BYTES), np.uint8) for spec in shape}
    assert cache.get(keys, out, offset) == num_hits
    wanted = needed(keys, shape, offset, offset + num_hits)
    for spec, blocks in content(keys[offset:], shape).items():
        blocks[[(key, spec) not in wanted for key in keys[offset:]]] = 0
        assert np.array_equal(out[spec], blocks)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("is_sliced", [False, True])
def test_a_look_up_gives_the_longest_restorable_prefix(cluster, name, shape, is_sliced, monkeypatch):
    random, parts, cache = Random(len(shape)), set(), open_cache(cluster, name, shape)
    if is_sliced:
        monkeypatch.setattr(lookups, "SLICE_KEYS", 3)
        # The compiled step leaves requests to Python if they name an old list of pools.
        locate, pools = cache._reader.locate, cache._session.pools
        monkeypatch.setattr(
            cache._reader,
            "locate",
            lambda *args: setattr(pools, "current", pools.current._replace(version=0)) or locate(*args),
        )
    num_hits = num_cut = 0
    for _ in range(300):
        keys = random_chain(random)
        offset = random.choice([0, 0, random.randrange(len(keys))])
        if (draw := random.random()) < 0.25:
            ends = random.choice([None, random.sample(range(len(keys) + 3), random.randrange(3))])
            specs = random.choice([list(shape), list(shape), random.sample(list(shape), 1)])
            blocks = {spec: rows for spec, rows in content(keys[offset:], shape).items() if spec in specs}
            dense = {(key, spec) for key in keys[offset:] for spec in shape if shape[spec] is None}
            written = dense.union(
                *(needed(keys, shape, offset, end) for end in ([len(keys)] if ends is None else ends))
            )
            new = {part for part in written if part[1] in specs} - parts
            result = cache.put(keys, blocks, offset, ends=ends)
            assert (result.num_stored, result.num_failed) == (len({key for key, _ in new}), 0)
            parts |= new
        elif draw < 0.3:
            cluster.stub.remove_cache("", name, [key := random.choice(keys)])
            parts -= {(key, spec) for spec in shape}
        else:
            expected = longest_restorable(parts, keys, shape, offset) - offset
            dense = {spec: None for spec in shape if shape[spec] is None}
            shared = longest_restorable(parts, keys, dense, offset) - offset if dense else expected
            found = cache.find(keys, offset)
            assert (found.num_blocks, found.num_shared_blocks, cache.match(keys, offset)) == (
                expected,
                shared,
                expected,
            )
            check_get(cache, keys, shape, offset, expected)
            num_hits, num_cut = num_hits + (expected > 0), num_cut + (shared > expected)
    assert num_hits > 20
    assert num_cut > 20 or not dense
    (status,) = [each for each in cluster.status().instances if each.instance_id == name]
    assert status.used_bytes == len(parts) * PART_BYTES
    assert status.windows == {spec: window for spec, window in shape.items() if window}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize("policy", ["lru", "adaptive"])
def test_eviction_leaves_no_chain_that_cannot_be_hit(shape, policy):
    random, chains = Random(1), []
    with LocalCluster(policy=policy, groups={"small": GroupConfig(quota_bytes=150 * PART_BYTES)}) as cluster:
        cache = open_cache(cluster, "full", shape, group="small")
        for _ in range(120):
            root = random.randrange(3) << 40
            keys = [root + key for key in random_chain(random, 24)]
            chains.append(keys)
            assert not cache.put(keys, content(keys, shape), ends=[random.randrange(len(keys)), len(keys)]).num_failed
            check_get(cache, keys, shape, 0, len(keys))
        status = cluster.status()
        assert status.groups[-1].num_evicted_blocks > 100
        ends = {tuple(keys[: cache.match(keys[:length])]) for keys in chains for length in range(1, len(keys) + 1)}
        useful = {key for keys in ends for key, _ in needed(keys, shape, 0, len(keys))}
        (instance,) = status.instances
        assert instance.num_blocks == len(useful)


def test_a_put_that_does_not_fit_ends_at_an_end():
    shape, keys = SHAPES["state"], list(range(1, 41))
    with LocalCluster(groups={"small": GroupConfig(quota_bytes=20 * PART_BYTES)}) as cluster:
        cache = open_cache(cluster, "small", shape, group="small")
        assert cache.put([99], content([99], shape)).num_stored == 1
        assert cache.put(keys, content(keys, shape)).num_stored == 0
        assert cache.match([99]) == 1
        assert cache.put(keys, content(keys, shape), ends=[5, 12, 40]).num_stored == 12
        check_get(cache, keys, shape, 0, 12)


def test_a_put_of_several_slices_that_does_not_fit_ends_at_an_end():
    shape, keys = SHAPES["state"], np.arange(1, 9001)
    blocks = content(keys, shape)
    with LocalCluster(groups={"small": GroupConfig(quota_bytes=8000 * PART_BYTES)}) as cluster:
        cache = open_cache(cluster, "small", shape, group="small")
        assert cache.put([-1], content([-1], shape)).num_stored == 1
        assert cache.put(keys, blocks) == (0, 0, 9000)
        assert cache.match([-1]) == 1
        # The blocks up to the second end fit, but not with their states.
        assert cache.put(keys, blocks, ends=[3000, 8000]) == (3000, 0, 6000)
        assert cache.match(keys) == 3000
        assert cluster.status().instances[0].num_blocks <= 3001
        assert cache.put(keys, blocks) == (0, 3000, 6000)


def test_ranks_write_chunks_and_read_batches_with_only_the_buffers_that_count(cluster, name):
    shape, keys = {"kv": None, "window": 3}, list(range(1, 11))
    scheduler, blocks = open_cache(cluster, name, shape), content(keys, shape)
    rank = pickle.loads(pickle.dumps(scheduler))
    for start, stop in ((0, 8), (8, 10)):
        plan = pickle.loads(pickle.dumps(scheduler.begin_put(keys[:stop], start, ends=[10])))
        assert plan.wanted_of("window").tolist() == [position >= 7 for position in range(start, stop)]
        window = [blocks["window"][position] if position >= 7 else None for position in range(start, stop)]
        receipts = [rank.write(plan, {"kv": blocks["kv"][start:stop]}), rank.write(plan, {"window": window})]
        assert scheduler.finish_put(plan, receipts).num_stored == stop - start
    found = pickle.loads(pickle.dumps(scheduler.find(keys)))
    assert (found.num_blocks, found.start_of("kv"), found.start_of("window")) == (10, 0, 7)
    out = np.zeros((3, PART_BYTES), np.uint8)
    assert rank.read(found, {"window": [None] * 6}) == 6
    assert rank.read(found, {"window": [None, *out]}, 6) == 4
    assert np.array_equal(out, blocks["window"][7:])
    with pytest.raises(TypeError, match="block 1 of spec 'window' needs a buffer"):
        rank.read(found, {"window": [None, None]}, 6)


def test_a_buffer_that_is_filled_through_a_copy_is_untouched_before_its_window(cluster, name):
    shape, keys = SHAPES["state"], [1, 2, 3]
    cache, blocks = open_cache(cluster, name, shape), content(keys, shape)
    cache.put(keys, blocks)
    strided = np.full((3, 2 * PART_BYTES), 7, np.uint8)[:, ::2]
    assert cache.get(keys, {"state": strided}) == 3
    assert (strided[:2] == 7).all() and np.array_equal(strided[2], blocks["state"][2])


def test_a_read_that_fails_in_part_is_no_hit(cluster, name):
    shape, keys = SHAPES["state"], [1, 2, 3, 4]
    cache = open_cache(cluster, name, shape)
    cache.put(keys, content(keys, shape))
    out = {spec: np.zeros((4, PART_BYTES), np.uint8) for spec in shape}
    assert cache.get(keys, out, parents=[1, 1, 2, 99]) == 0
    assert cache.match(keys) == 0
    assert cache.put(keys, content(keys, shape)).num_stored == 1
    check_get(cache, keys, shape, 0, 4)


def test_windows_outlast_the_leader_and_a_restart(tmp_path):
    shape, keys = SHAPES["windows"], list(range(1, 21))
    settings = {"name": f"windows-{secrets.token_hex(4)}", "disk_path": str(tmp_path), "disk_bytes": 8 << 20}
    with LocalCluster(num_managers=2, **settings) as cluster:
        cache = open_cache(cluster, "kept", shape)
        cache.put(keys, content(keys, shape), ends=[8, 20])
        cluster.crash_leader()
        cluster.wait_for_pools()
        check_get(cache, keys[:19], shape, 0, 8)
    with LocalCluster(**settings) as cluster:
        cache = open_cache(cluster, "kept", shape)
        check_get(cache, keys, shape, 0, 20)
        with pytest.raises(ValueError, match="different windows"):
            open_cache(cluster, "kept", shape | {"a": 4})


def test_explain_names_a_missing_window(cluster, name):
    shape, keys = SHAPES["state"], list(range(1, 9))
    cache = open_cache(cluster, name, shape)
    cache.put(keys, content(keys, shape), ends=[3, 8])
    explanation = cluster.admin.explain(name, keys=[*keys[:6], 99])
    assert (explanation.num_hits, explanation.cause, explanation.first_miss_key) == (3, "no_window", 4)
    assert explanation.reason.startswith("3 blocks")
    assert cluster.admin.explain(name, keys=keys).cause == "none"


def test_the_async_cache_has_windows_too(cluster, name):
    shape, keys = SHAPES["state"], [1, 2, 3]
    cache = AsyncCache(cluster.stub, name, 4, dict.fromkeys(shape, PART_BYTES), MODEL, windows={"state": 1})

    async def use():
        await cache.put(keys, content(keys, shape), ends=[2])
        return await cache.match(keys)

    assert asyncio.run(use()) == 2


@pytest.mark.parametrize(
    ("windows", "error", "text"),
    [
        ({"other": 1}, ValueError, "not one of the instance's specs"),
        ({"kv": 0}, ValueError, "must have 1 to"),
        ({"kv": 1 << 40}, ValueError, "must have 1 to"),
        ({"kv": 1.5}, TypeError, "must be an integer"),
        (["kv"], TypeError, "windows map spec names"),
    ],
)
def test_bad_windows_are_refused(cluster, name, windows, error, text):
    with pytest.raises(error, match=text):
        cluster.cache(name, windows=windows)


def test_bad_ends_are_refused(cluster, name):
    with pytest.raises(ValueError, match="ends must be from 0"):
        open_cache(cluster, name, SHAPES["state"]).begin_put([1], ends=[-1])
