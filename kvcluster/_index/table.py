"""The parts of each block, and the running totals that placement and quotas need."""

from typing import NamedTuple

import numpy as np

from kvcluster._core import limits
from kvcluster._core.kernels import i64, reserve, subroutine
from kvcluster._core.records import HAS_PREVIOUS, NO_POOL
from kvcluster._core.types import Int64Array, Records
from kvcluster._index.tree import Tree, new_tree

# A block's parts form a list, newest first. As with blocks, an id is a row number and 0 means none.
PART = np.dtype(
    [
        ("generation", "i8"),
        ("created_us", "i8"),
        ("next", "i4"),
        ("slot", "i4"),
        ("spec", "u2"),
        ("pool", "i2"),
        ("is_serving", "?"),
        ("previous", "u1"),
        # While a part moves it is listed twice, and one of the two counts towards neither a quota nor `max_parts`.
        ("is_spare", "?"),
        # An earlier run may have removed it. It can be evicted and removed, but queries and writes do not see it.
        ("is_held_back", "?"),
    ],
    align=True,
)
# PART.previous: where the key is that the same call allocated before this one. It is nearly always the parent's.
_NO_PREVIOUS, _PREVIOUS_IS_PARENT, PREVIOUS_IS_LISTED = range(3)
POOL_SPACE = np.dtype(
    [
        # What may be placed there: 0 unless the pool is serving.
        ("limit_bytes", "i8"),
        ("used_bytes", "i8"),
        ("granule_bytes", "i8"),
        ("num_parts", "i8"),
        # The share of those two that is spare.
        ("spare_bytes", "i8"),
        ("num_spare_parts", "i8"),
        # And the share that is held back.
        ("held_back_bytes", "i8"),
        ("num_held_back_parts", "i8"),
        # Directory slots below `num_slots` have been used; the free ones among them form a list.
        ("num_slots", "i8"),
        ("first_free_slot", "i8"),
    ]
)
_FREE_SLOT = np.dtype([("slot", "i4"), ("next", "i4")])
_USAGE = np.dtype([("used_bytes", "i8"), ("num_blocks", "i8")])
_TOTALS = np.dtype(
    [
        # Without the spare ones.
        ("num_parts", "i8"),
        ("num_spare_parts", "i8"),
        ("num_part_rows", "i8"),
        ("first_free_part", "i8"),
        ("num_slot_rows", "i8"),
        ("first_free_slot_row", "i8"),
        ("mark", "i8"),
    ]
)


class Table(NamedTuple):
    tree: Tree
    parts: Records
    # By part, and written only for PREVIOUS_IS_LISTED, so that it usually takes no memory.
    previous_keys: Int64Array
    free_slots: Records
    pools: Records
    # Usage by instance, and after those by queue.
    usage: Records
    # By instance * MAX_SPECS + spec.
    spec_bytes: Int64Array
    # By spec: equal to `totals.mark` if the spec was seen since `next_mark`. It spares clearing a set per block.
    marks: Int64Array
    totals: Records


FIRST_QUEUE_USAGE = limits.MAX_INSTANCES + 1
MAX_SPARE_PARTS = 1 << 20
_MAX_SPECS = limits.MAX_SPECS
_MAX_INT32 = (1 << 31) - 1


def new_table(max_parts: int) -> Table:
    # One write may overshoot `max_parts` until it has evicted. Each live block may have a ghost for its parent.
    max_rows = max_parts + limits.MAX_PARTS_PER_CALL + 2 * MAX_SPARE_PARTS
    table = Table(
        tree=new_tree(2 * max_rows + limits.MAX_PINNED_KEYS),
        parts=reserve(max_rows + 1, PART),
        previous_keys=reserve(max_rows + 1, np.int64),
        # Each pool keeps as many slots as it ever had parts, and each may have had all of them in its turn.
        free_slots=reserve(min(max_rows + max_parts * limits.MAX_POOLS, _MAX_INT32), _FREE_SLOT),
        pools=np.zeros(limits.MAX_POOLS, POOL_SPACE),
        usage=np.zeros(FIRST_QUEUE_USAGE + limits.MAX_GROUPS, _USAGE),
        spec_bytes=reserve(FIRST_QUEUE_USAGE * limits.MAX_SPECS, np.int64),
        marks=np.zeros(limits.MAX_SPECS, np.int64),
        totals=np.zeros(1, _TOTALS),
    )
    table.totals["num_part_rows"] = table.totals["num_slot_rows"] = 1
    return table


@subroutine
def part_bytes(table: Table, instance: int, spec: int) -> int:
    return int(table.spec_bytes[instance * _MAX_SPECS + spec])


@subroutine
def round_up(num_bytes: int, granule_bytes: int) -> int:
    return (num_bytes + granule_bytes - 1) & -granule_bytes


@subroutine
def next_mark(table: Table) -> int:
    table.totals[0].mark += 1
    return int(table.totals[0].mark)


@subroutine
def charge(table: Table, block: int, num_bytes: int) -> None:
    """Add to a block's bytes, or take from them, along with its instance's and its queue's."""
    row = table.tree.blocks[block]
    num_blocks = int(row.num_bytes == 0) - int(row.num_bytes + num_bytes == 0)
    row.num_bytes += num_bytes
    for account in (np.int64(row.instance), FIRST_QUEUE_USAGE + np.int64(row.queue)):
        table.usage[account].used_bytes += num_bytes
        table.usage[account].num_blocks += num_blocks


@subroutine
def add_part(table: Table, block: int, spec: int, entry: np.record) -> int:
    """List a part that is neither placed nor serving yet."""
    totals, row = table.totals[0], table.tree.blocks[block]
    part: int = totals.first_free_part
    if part:
        totals.first_free_part = table.parts[part].next
    else:
        part = totals.num_part_rows
        totals.num_part_rows += 1
    totals.num_parts += 1
    new = table.parts[part]
    new.generation, new.created_us = entry["generation"], entry["created_us"]
    new.spec, new.pool, new.is_serving, new.previous = spec, NO_POOL, False, _NO_PREVIOUS
    new.next, new.is_spare, new.is_held_back = row.first_part, False, False
    row.first_part = part
    charge(table, block, part_bytes(table, i64(row.instance), spec))
    return part


@subroutine
def set_previous_key(table: Table, block: int, part: int, entry: np.record) -> None:
    """Call it after `attach`: from then on a live block's parent does not change."""
    parent = table.tree.blocks[block].parent
    if not entry["flags"] & HAS_PREVIOUS:
        return
    if parent and table.tree.blocks[parent].key == entry["previous_key"]:
        table.parts[part].previous = _PREVIOUS_IS_PARENT
    else:
        table.parts[part].previous, table.previous_keys[part] = PREVIOUS_IS_LISTED, entry["previous_key"]


def previous_key(table: Table, block: int, part: int) -> int | None:
    previous, blocks = table.parts["previous"][part], table.tree.blocks
    if previous == _NO_PREVIOUS:
        return None
    return int(blocks["key"][blocks["parent"][block]] if previous == _PREVIOUS_IS_PARENT else table.previous_keys[part])


@subroutine
def put_in_pool(table: Table, part: int, pool: int, slot: int, num_bytes: int) -> None:
    table.parts[part].pool, table.parts[part].slot = pool, slot
    space = table.pools[pool]
    space.used_bytes += round_up(num_bytes, space.granule_bytes)
    space.num_parts += 1


@subroutine
def set_spare(table: Table, block: int, part: int, is_spare: np.bool_) -> None:
    """The part must have been placed."""
    listed, owner = table.parts[part], table.tree.blocks[block]
    change = int(is_spare) - int(listed.is_spare)
    listed.is_spare = is_spare
    num_bytes, space = part_bytes(table, i64(owner.instance), i64(listed.spec)), table.pools[listed.pool]
    table.usage[FIRST_QUEUE_USAGE + np.int64(owner.queue)].used_bytes -= change * num_bytes
    space.spare_bytes += change * round_up(num_bytes, space.granule_bytes)
    space.num_spare_parts += change
    table.totals[0].num_spare_parts += change
    table.totals[0].num_parts -= change


@subroutine
def count_held_back(table: Table, pool: int, num_bytes: int, change: int) -> None:
    space = table.pools[pool]
    space.held_back_bytes += change * round_up(num_bytes, space.granule_bytes)
    space.num_held_back_parts += change


@subroutine
def take_slot(table: Table, pool: int) -> int:
    space, totals = table.pools[pool], table.totals[0]
    row = space.first_free_slot
    if not row:
        space.num_slots += 1
        return int(space.num_slots - 1)
    space.first_free_slot = table.free_slots[row].next
    table.free_slots[row].next = totals.first_free_slot_row
    totals.first_free_slot_row = row
    return i64(table.free_slots[row].slot)


@subroutine
def return_slot(table: Table, pool: int, slot: int) -> None:
    totals = table.totals[0]
    row = totals.first_free_slot_row
    if row:
        totals.first_free_slot_row = table.free_slots[row].next
    elif totals.num_slot_rows < len(table.free_slots):
        row = totals.num_slot_rows
        totals.num_slot_rows += 1
    else:
        return  # The slot stays unused until its pool next joins.
    table.free_slots[row].slot, table.free_slots[row].next = slot, table.pools[pool].first_free_slot
    table.pools[pool].first_free_slot = row


@subroutine
def recount_serving_specs(table: Table, block: int) -> None:
    mark, num_specs = next_mark(table), 0
    part = table.tree.blocks[block].first_part
    while part:
        row = table.parts[part]
        if row.is_serving and table.marks[row.spec] != mark:
            table.marks[row.spec] = mark
            num_specs += 1
        part = row.next
    table.tree.blocks[block].num_serving_specs = num_specs
