"""Writes that do not fit, and writes that are too long for one slice."""

import itertools

import numpy as np
import pytest

from kvcluster._index.write_rules import SLICE_PARTS
from kvcluster._manager.serving import allocation
from tests.placement.fleet import Fleet


def keys_from(first, count):
    return np.arange(first, first + count)


def pin_all(fleet, keys):
    fleet.index.pin(fleet.index.catalog.named(""), keys, 1)


def pin_the_last(fleet, keys):
    pin_all(fleet, keys[-1:])


def write_behind(fleet, keys):
    fleet.begin([*keys, -1], 0, len(keys))


@pytest.mark.parametrize("limit", ["bytes", "max_blocks"])
@pytest.mark.parametrize("scale", [1, SLICE_PARTS // 100])
@pytest.mark.parametrize("keep", [pin_all, pin_the_last, write_behind])
def test_a_refused_write_evicts_nothing(keep, scale, limit):
    pool_blocks, max_parts = (200 * scale, 1 << 21) if limit == "bytes" else (1 << 20, 600 * scale)
    fleet = Fleet([pool_blocks] * 3, quotas={"": None, "neighbour": None, "owner": 100 * scale}, max_parts=max_parts)
    fleet.put(kept := keys_from(0, 200 * scale), 0)
    keep(fleet, kept)
    fleet.put(keys_from(0, 100 * scale), 1, group="owner")
    fleet.put(keys_from(0, 250 * scale), 1, group="neighbour")
    assert fleet.put(keys_from(1 << 30, 300 * scale + 1), 0, is_all_or_none=True).num_unplaced
    assert not fleet.counts["evicted"]
    assert not fleet.put(keys_from(1 << 30, 300 * scale - 1), 0, is_all_or_none=True).num_unplaced
    assert len(fleet.pools_of(kept)) == len(kept)
    assert len(fleet.pools_of(keys_from(0, 100 * scale), group="owner")) == 100 * scale


@pytest.mark.parametrize("num_blocks", [10, SLICE_PARTS // 2, SLICE_PARTS])
@pytest.mark.parametrize("prefix_blocks", [0, 7])
def test_a_write_that_is_one_block_over_max_blocks_evicts_nothing_and_a_put_takes_the_rest(num_blocks, prefix_blocks):
    fleet, keys = Fleet([1 << 20], num_specs=2, max_parts=2 * num_blocks), keys_from(0, num_blocks)
    fleet.put(keys_from(1 << 30, num_blocks), 0)
    pin_all(fleet, keys_from(1 << 30, 1))
    fleet.put(keys[:prefix_blocks], 0)
    assert fleet.put(keys, 0, is_all_or_none=True).num_unplaced
    assert fleet.counts["evicted"] == prefix_blocks
    assert fleet.put(keys, 0).num_unplaced == 1
    assert len(fleet.pools_of(keys)) == num_blocks - 1


@pytest.mark.parametrize("options", [{}, {"offset": 2000}, {"is_all_or_none": True}])
def test_a_block_behind_a_long_prefix_needs_no_survey(options, monkeypatch):
    fleet = Fleet([4000], num_specs=8)
    fleet.put(keys_from(0, 2000), 0)
    monkeypatch.delattr(allocation, "survey")
    assert len(fleet.put(keys_from(0, 2001), 0, **options).rows) == 8


def test_a_write_does_not_evict_for_room_that_its_own_prefix_or_the_gaps_of_pools_take():
    fleet = Fleet([10.5] * 4, num_specs=2)
    fleet.put(keys_from(100, 20), 0)
    fleet.put(keys_from(0, 20), 0)
    assert fleet.put(keys_from(0, 41), 0, is_all_or_none=True).num_unplaced
    assert not fleet.counts["evicted"]


@pytest.mark.parametrize("limit", ["quota", "pools"])
@pytest.mark.parametrize("order", ["rank by rank", "chunk by chunk", "all open at once"])
@pytest.mark.parametrize(("num_fitting", "num_blocks", "chunk"), [(64, 80, 80), (64, 512, 24), (9000, 12_000, 12_000)])
def test_ranks_that_put_too_long_a_prompt_store_its_leading_blocks_whole(limit, order, num_fitting, num_blocks, chunk):
    pools, quota = ([num_fitting] * 2, num_fitting) if limit == "quota" else ([num_fitting // 2] * 2, None)
    fleet, keys, open_rows = Fleet(pools, num_specs=4, quotas={"": quota}), keys_from(0, num_blocks), []
    fleet.put(keys_from(1 << 30, 20), 0)
    calls = list(itertools.product(range(4), range(0, num_blocks, chunk)))
    for rank, start in sorted(calls, key=lambda call: call[1]) if order == "chunk by chunk" else calls:
        write = fleet.begin if order == "all open at once" else fleet.put
        open_rows.append(write(keys[: start + chunk], 0, start, specs=[rank]).rows)
    for rows in open_rows:
        fleet.index.serve(fleet.index.catalog.named(""), rows)
    assert len(fleet.pools_of(keys)) == num_fitting


def test_a_copy_that_is_under_way_keeps_no_write_out():
    fleet = Fleet([20, 20], copy_requests=1000)
    fleet.put(keys := keys_from(0, 28), 0)
    fleet.serve(keys, 1)
    fleet.serve(keys, 1)
    assert fleet.index.table.totals["num_spare_parts"][0]
    assert not fleet.put(keys_from(100, 40), 0, is_all_or_none=True).num_unplaced
    fleet.step(1000)
    fleet.check()


def test_a_long_write_is_one_chain_in_bounded_slices():
    fleet, keys = Fleet([20_000] * 2, num_specs=2), keys_from(0, 30_000)
    for first in range(1 << 30, (1 << 30) + 40_000, 100):
        fleet.put(keys_from(first, 100), first // 100 % 2)
    rows = fleet.put(keys, 0).rows
    assert fleet.counts["pauses"] >= len(rows) // SLICE_PARTS and fleet.counts["evicted"] == len(keys)
    assert np.array_equal(rows["position"], np.repeat(keys, 2)) and (np.diff(rows["generation"][::2]) > 0).all()
    blocks = fleet.index.table.tree.blocks
    parents = blocks["parent"][fleet.index.find(fleet.index.catalog.named(""), keys)]
    assert np.array_equal(blocks["key"][parents[1:]], keys[:-1])


def test_a_repeated_key_of_many_specs_is_one_part_and_takes_bounded_slices():
    fleet = Fleet([4], num_specs=1024)
    fleet.put([1], 0, specs=list(range(1, 1024)))
    assert len(fleet.put(np.ones(4096, np.int64), 0, specs=[0]).rows) == 1
    assert fleet.counts["pauses"] >= 16
