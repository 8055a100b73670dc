"""Several threads share one verified copy."""

import threading

import numpy as np
import pytest

from kvcluster._arena import checksum
from kvcluster._client.transfer import pool_read, shares
from kvcluster._core.records import ROW
from tests.client.test_cache_faults import damage
from tests.harness import LocalCluster, blocks_for

SPECS = {"small": 512, "large": 40 << 10}
KEYS = np.arange(1, 33)


def random_spans(sizes, rng):
    """Spans that end with each part and at random. Their addresses count the bytes."""
    ends = np.cumsum(sizes)
    edges = np.unique([0, *ends, *rng.integers(0, ends[-1], len(sizes))])
    return np.stack([edges[:-1], np.diff(edges)], axis=1)


@pytest.mark.parametrize("seed", range(30))
def test_shares_have_whole_parts_with_their_own_spans_and_are_nearly_equal(seed):
    rng = np.random.default_rng(seed)
    rows, max_shares = np.zeros(rng.integers(1, 40), ROW), int(rng.integers(1, 10))
    rows["num_bytes"] = sizes = rng.choice([20, 64, 5000], len(rows))
    whole = rows, random_spans(sizes, rng), random_spans(sizes, rng)
    cut = shares.cut_copy(*whole, max_shares)
    assert len(cut) <= max_shares
    for given, pieces in zip(whole, zip(*cut, strict=True), strict=True):
        assert np.concatenate(pieces).tobytes() == given.tobytes()
    for share, source, target in cut:
        assert 0 < share["num_bytes"].sum() == source[:, 1].sum() == target[:, 1].sum()
        assert share["num_bytes"].sum() <= sizes.sum() / max_shares + sizes.max()


@pytest.fixture
def stored(monkeypatch):
    monkeypatch.setattr(shares, "MIN_BYTES_PER_THREAD", 4096)
    with LocalCluster() as cluster:
        cache, blocks = (
            cluster.cache(specs=SPECS),
            {spec: blocks_for(KEYS + size, size) for spec, size in SPECS.items()},
        )
        cache.put(KEYS, blocks)
        yield cluster, cache, blocks


def test_the_threads_copy_at_once_last_from_call_to_call_and_bypass_the_cache_together(stored, monkeypatch):
    _, cache, blocks = stored
    meeting, threads, kernel, find_parts = threading.Barrier(4), set(), checksum._copy_parts, pool_read.find_parts
    finders, bypass_bytes = [], set()

    def meet_and_copy(*arguments):
        threads.add(threading.current_thread())
        bypass_bytes.add(arguments[4])
        meeting.wait(60)
        return kernel(*arguments)

    def note_and_find(*arguments):
        finders.append(threading.current_thread())
        return find_parts(*arguments)

    monkeypatch.setattr(checksum, "_copy_parts", meet_and_copy)
    monkeypatch.setattr(pool_read, "find_parts", note_and_find)
    for _ in range(20):
        out = {spec: np.zeros_like(rows) for spec, rows in blocks.items()}
        assert cache.get(KEYS, out, max_threads=4) == len(KEYS)
        assert all(np.array_equal(out[spec], blocks[spec]) for spec in SPECS)
    assert len(threads) <= 17 and finders == [threading.current_thread()] * 20
    assert kernel.targetoptions["nogil"] and bypass_bytes == {checksum._BYPASS_CACHE_BYTES // 4}


@pytest.mark.parametrize("position", [0, 13, 31])
def test_a_damaged_part_ends_the_read_whichever_thread_copied_it(stored, position):
    cluster, cache, blocks = stored
    damage(cluster, blocks["large"][position])
    out = {spec: np.zeros_like(rows) for spec, rows in blocks.items()}
    assert cache.get(KEYS, out, max_threads=4) == position
    assert all(np.array_equal(out[spec][:position], blocks[spec][:position]) for spec in SPECS)
