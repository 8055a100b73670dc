import struct

import numpy as np
import pytest
import xxhash

from kvcluster._arena import checksum
from kvcluster._arena.checksum import copy_parts, hash_parts
from kvcluster._core.records import ROW


def documented_checksum(data, uid, key, spec):
    padded = data.ljust(max(192, -(-len(data) // 64) * 64), b"\0")
    return xxhash.xxh3_64_intdigest(padded + struct.pack("<8q", uid, key, spec, len(data), 0, 0, 0, 0))


def cut_into_spans(buffer, rng):
    cuts = np.unique([0, len(buffer), *rng.integers(0, len(buffer), rng.integers(0, 12))])
    return np.stack([buffer.ctypes.data + cuts[:-1], np.diff(cuts)], axis=1)


@pytest.mark.parametrize("sizes", [[1], [63, 64, 65], [191, 192, 193], [1023, 1024, 1025, 2048], [9 << 20, 8 << 20, 7]])
def test_checksum_is_xxh3_of_the_documented_message_however_the_bytes_are_scattered(sizes):
    for seed in range(3 if sum(sizes) > 1 << 20 else 50):
        rng = np.random.default_rng(seed)
        rows = np.zeros(len(sizes), ROW)
        rows["num_bytes"], rows["key"], rows["spec"] = sizes, rng.integers(-(2**63), 2**63, len(sizes)), seed
        source = np.frombuffer(rng.bytes(sum(sizes)), np.uint8)
        guarded = np.zeros(len(source) + 32, np.uint8)
        target = guarded[16:-16]
        parts = np.split(source, np.cumsum(sizes)[:-1])
        expected = [documented_checksum(p.tobytes(), -7, k, seed) for p, k in zip(parts, rows["key"], strict=True)]

        assert hash_parts(rows, -7, cut_into_spans(source, rng)).tolist() == expected
        assert copy_parts(rows, -7, cut_into_spans(source, rng), cut_into_spans(target, rng)).tolist() == expected
        assert np.array_equal(target, source)
        assert not guarded[:16].any() and not guarded[-16:].any()


@pytest.mark.parametrize("offset", range(64))
def test_a_streamed_copy_fills_its_spans_and_nothing_between_them_at_every_alignment(offset):
    rng = np.random.default_rng(offset)
    rows = np.zeros(40, ROW)
    rows["num_bytes"] = rng.choice([1, 63, 4096, 65_537, 100_000], len(rows), p=[0.1, 0.1, 0.1, 0.3, 0.4])
    source = np.frombuffer(rng.bytes(int(rows["num_bytes"].sum())), np.uint8)
    assert len(source) >= checksum._BYPASS_CACHE_TO_ARENA_BYTES
    cuts = np.cumsum(rng.choice([0, 5, 64, 1024, 1030, 4096, 50_000], 2000))
    cuts = np.array([0, *cuts[cuts < len(source)], len(source)])
    memory = np.zeros(len(source) + 128 * (len(cuts) + 1), np.uint8)
    starts = -memory.ctypes.data % 64 + offset + cuts[:-1] + np.cumsum(rng.choice([0, 64, 77], len(cuts) - 1))
    expected = memory.copy()
    for start, piece in zip(starts, np.split(source, cuts[1:-1]), strict=True):
        expected[start : start + len(piece)] = piece

    target = np.stack([memory.ctypes.data + starts, np.diff(cuts)], axis=1)
    checksums = copy_parts(rows, 3, cut_into_spans(source, rng), target, to_arena=True)
    assert np.array_equal(memory, expected)
    assert np.array_equal(checksums, hash_parts(rows, 3, cut_into_spans(source, rng)))


def test_spans_that_do_not_fit_the_parts_are_never_touched():
    rows = np.zeros(1, ROW)
    rows["num_bytes"] = 100
    with pytest.raises(AssertionError, match="add up"):
        hash_parts(rows, 1, np.array([[0, 99]]))
