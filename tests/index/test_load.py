"""An index that is built from several pools' directories, in whatever order their entries arrive."""

import numpy as np
import pytest

from kvcluster._core.definition import InstanceDefinition
from kvcluster._core.records import ENTRY, HAS_PARENT
from kvcluster._manager.consensus.state import Group, Instance, State
from kvcluster._manager.index import Index

NUM_POOLS = 3


def new_index(max_parts=1 << 16):
    index = Index("lru", max_parts)
    definition = InstanceDefinition("", "", 1, [("a", 64), ("b", 64)], {}, [], 0)
    index.catalog.update(State(run_id="", groups={"": Group()}, instances={"": Instance(1, definition)}))
    for pool in range(NUM_POOLS):
        index.open_pool(pool, 64)
    return index, index.catalog.named("")


def entries_of(keys, **fields):
    entries = np.zeros(len(keys), ENTRY)
    entries["key"], entries["instance_uid"], entries["num_bytes"] = keys, 1, 64
    entries["slot"] = entries["generation"] = entries["created_us"] = 1 + np.arange(len(keys))
    for name, values in fields.items():
        entries[name] = values
    return entries


@pytest.mark.parametrize("seed", range(5))
def test_a_look_up_gets_the_newest_part_of_each_spec(seed):
    (index, instance), rng = new_index(), np.random.default_rng(seed)
    entries = entries_of([7] * 12, spec=[0, 1] * 6, generation=np.arange(2, 14) // 2)
    for place in rng.permutation(len(entries)):
        index.load(place // 2 % NUM_POOLS, entries[place : place + 1], None)
    rows = index.locate(index.find(instance, np.array([7])), np.zeros(0, np.bool_), np.arange(2, dtype=np.int32))
    assert rows["generation"].tolist() == [6, 6]


@pytest.mark.parametrize("seed", range(5))
def test_every_block_gets_its_parent_unless_that_closes_a_loop(seed):
    (index, instance), rng = new_index(), np.random.default_rng(seed)
    num_rings, keys = 8, np.arange(10_000)
    entries = entries_of(keys, parent_key=np.roll(keys, num_rings), flags=HAS_PARENT)
    pools = rng.integers(0, NUM_POOLS, len(keys))
    for pool in range(NUM_POOLS):
        index.load(pool, entries[pools == pool], None)
    blocks = index.table.tree.blocks
    parents = blocks["parent"][index.find(instance, keys)]
    assert sorted(keys[parents == 0] % num_rings) == list(range(num_rings))
    assert np.array_equal(blocks["key"][parents[parents != 0]], entries["parent_key"][parents != 0])


@pytest.mark.parametrize("num_specs", [1, 2])
def test_copies_take_no_room_from_the_blocks_behind_them(num_specs):
    index, _ = new_index(max_parts=4 * num_specs)
    keys = np.repeat(np.arange(1, 6), num_specs)
    entries = entries_of(keys, spec=np.arange(len(keys)) % num_specs, generation=keys, created_us=keys)
    index.load(0, entries[: 3 * num_specs], None)
    entries["generation"] += 10
    assert keys[~index.load(1, entries, None)].tolist() == [5] * num_specs
    assert index.num_parts == 4 * num_specs


def test_a_former_ancestor_can_become_a_descendant():
    index, instance = new_index()
    index.load(0, entries_of([4, 3, 2], parent_key=[3, 2, 1], flags=HAS_PARENT), None)
    index.load(0, entries_of([6, 5], parent_key=[5, 4], flags=HAS_PARENT), None)
    index.drop_keys(instance, np.array([3]))
    index.load(0, entries_of([1], parent_key=6, flags=HAS_PARENT), None)
    first, last = index.find(instance, np.array([1, 6]))
    assert index.table.tree.blocks["parent"][first] == last
