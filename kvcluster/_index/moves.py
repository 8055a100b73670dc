"""Moving locations between pools, in the table.

1. `add_copies` lists a location again, in the target pool, as spare and being written.
2. `switch` serves from the copy, and makes the original the spare one. Readers that have found it can go on.
3. `retirable` lets the original go, unless the copy has been lost meanwhile.

Both are ordinary parts all along, so removals, trims, eviction and a pool's loss need not know of moves. A copy has
a new generation, so that a late report about the original does not drop it. It keeps the time of the write, by which
trims select, and by which it is known as the original's *twin* after a failover.
"""

import numpy as np

from kvcluster._core.kernels import i64, kernel, subroutine
from kvcluster._core.records import ENTRY, HAS_PARENT, HAS_PREVIOUS, ROW
from kvcluster._core.types import BoolArray, Int32Array, Int64Array, Records
from kvcluster._index.table import (
    MAX_SPARE_PARTS,
    PREVIOUS_IS_LISTED,
    Table,
    add_part,
    part_bytes,
    put_in_pool,
    recount_serving_specs,
    set_spare,
    take_slot,
)

# Generations are never used again, so this names nothing once its parts have gone, whoever has the block's row then.
LOCATION = np.dtype([("generation", "i8"), ("block", "i4")], align=True)
# A part that is to move. `position` is its block's place in the list that it was taken from.
MOVABLE = np.dtype([("part", "i4"), ("block", "i4"), ("position", "i4"), ("num_bytes", "i8")], align=True)


@subroutine
def _must_move(table: Table, part: int, pool: int) -> bool:
    listed = table.parts[part]
    return bool(listed.pool == pool and listed.is_serving and not listed.is_spare)


@kernel
def blocks_in(table: Table, pool: int, start: int, stop: int) -> Int32Array:
    """The blocks among these rows that have a part to move out of the pool."""
    found, num_found = np.empty(stop - start, np.int32), 0
    for block in range(start, stop):
        part = i64(table.tree.blocks[block].first_part)
        while part and not _must_move(table, part, pool):
            part = i64(table.parts[part].next)
        found[num_found] = block
        num_found += part != 0
    return found[:num_found]


@kernel
def parents_first(blocks: Records, chosen: Int32Array, is_seen: BoolArray) -> Int32Array:
    """The chosen blocks that have not been seen, each behind its unseen ancestors. All these are then seen."""
    depths = np.empty(len(chosen), np.int32)
    num_ordered = 0
    for index in range(len(chosen)):
        block, depths[index] = chosen[index], 0
        while block and not is_seen[block]:
            is_seen[block] = True
            block, depths[index] = blocks[block].parent, depths[index] + 1
        num_ordered += depths[index]
    ordered, start = np.empty(num_ordered, np.int32), 0
    for index in range(len(chosen)):
        block = chosen[index]
        for place in range(start + depths[index] - 1, start - 1, -1):
            ordered[place], block = block, blocks[block].parent
        start += depths[index]
    return ordered


@kernel
def movable(table: Table, blocks: Int32Array, pool: int, max_parts: int, max_bytes: int) -> tuple[Records, int]:
    """The parts that the leading blocks must move, until a limit is reached, and how many blocks that took."""
    num_blocks = num_parts = num_bytes = 0
    while num_blocks < len(blocks) and num_parts < max_parts and num_bytes < max_bytes:
        owner = table.tree.blocks[blocks[num_blocks]]
        part = i64(owner.first_part)
        while part:
            if _must_move(table, part, pool):
                num_parts += 1
                num_bytes += part_bytes(table, i64(owner.instance), i64(table.parts[part].spec))
            part = i64(table.parts[part].next)
        num_blocks += 1
    found, num_parts = np.empty(num_parts, MOVABLE), 0
    for position in range(num_blocks):
        owner = table.tree.blocks[blocks[position]]
        part = i64(owner.first_part)
        while part:
            if _must_move(table, part, pool):
                row = found[num_parts]
                row.part, row.block, row.position = part, blocks[position], position
                row.num_bytes = part_bytes(table, i64(owner.instance), i64(table.parts[part].spec))
                num_parts += 1
            part = i64(table.parts[part].next)
    return found, num_blocks


@kernel
def add_copies(table: Table, parts: Records, generations: Int64Array, pool: int) -> tuple[Records, Records, Records]:
    """List and hold a copy of each part. Returns the originals' rows, and the copies' rows and entries, without uid."""
    rows, copies, entries = np.empty(len(parts), ROW), np.empty(len(parts), ROW), np.empty(len(parts), ENTRY)
    for index in range(len(parts)):
        block, old_part = i64(parts[index].block), i64(parts[index].part)
        owner, old, row, entry = table.tree.blocks[block], table.parts[old_part], rows[index], entries[index]
        row.key, row.generation, row.position, row.spec = owner.key, old.generation, index, old.spec
        row.pool, row.slot, row.num_bytes = old.pool, old.slot, parts[index].num_bytes
        copies[index] = row
        slot = take_slot(table, pool)
        copies[index].generation, copies[index].pool, copies[index].slot = generations[index], pool, slot

        entry.key, entry.generation, entry.created_us = owner.key, generations[index], old.created_us
        entry.spec, entry.slot, entry.num_bytes = old.spec, slot, row.num_bytes
        entry.instance_uid = entry.checksum = entry.first_extent = entry.state = 0
        entry.flags = (HAS_PARENT if owner.parent else 0) | (HAS_PREVIOUS if old.previous else 0)
        entry.parent_key = entry.previous_key = table.tree.blocks[owner.parent].key

        part = add_part(table, block, i64(old.spec), entry)
        table.parts[part].previous = old.previous
        if old.previous == PREVIOUS_IS_LISTED:
            entry.previous_key = table.previous_keys[part] = table.previous_keys[old_part]
        put_in_pool(table, part, pool, slot, np.int64(row.num_bytes))
        set_spare(table, block, part, np.bool_(True))
        owner.num_holds += 1
    return rows, copies, entries


@kernel
def switch(table: Table, originals: Records, copies: Records) -> tuple[Int32Array, int, int]:
    """Serve the copies that are still listed. Returns their blocks, or 0, and their parts' number and bytes."""
    served, num_parts, num_bytes = np.empty(len(copies), np.int32), 0, 0
    for index in range(len(copies)):
        block, served[index] = i64(copies[index].block), 0
        owner = table.tree.blocks[block]
        part = i64(owner.first_part)
        while part:
            listed = table.parts[part]
            if listed.generation == copies[index].generation and not listed.is_serving:
                set_spare(table, block, part, np.bool_(False))
                listed.is_serving = True
                owner.num_holds -= 1
                served[index] = block
                num_parts += 1
                num_bytes += part_bytes(table, i64(owner.instance), i64(listed.spec))
            # A copy is listed ahead of its original.
            elif listed.generation == originals[index].generation and served[index]:
                set_spare(table, block, part, np.bool_(True))
            part = i64(listed.next)
        if served[index]:
            recount_serving_specs(table, block)
    return served, num_parts, num_bytes


@subroutine
def _twin_of(table: Table, block: int, part: int, after_generation: int) -> int:
    listed, other = table.parts[part], i64(table.tree.blocks[block].first_part)
    while other:
        twin = table.parts[other]
        is_same = twin.spec == listed.spec and twin.created_us == listed.created_us
        if is_same and twin.is_serving and twin.pool != listed.pool and twin.generation > after_generation:
            break
        other = i64(twin.next)
    return int(other)


@subroutine
def supersede_twin(table: Table, block: int, part: int) -> int:
    """If the part has a twin, make the older one spare, and return its generation. Else 0."""
    twin = _twin_of(table, block, part, np.int64(0))
    if not twin or table.totals[0].num_spare_parts >= MAX_SPARE_PARTS:
        return 0
    older = twin if table.parts[twin].generation < table.parts[part].generation else part
    set_spare(table, block, older, np.bool_(True))
    return int(table.parts[older].generation)


@kernel
def retirable(table: Table, locations: Records) -> BoolArray:
    """Which of these spare locations have a newer twin for every part. The others are no longer spare."""
    has_twins = np.empty(len(locations), np.bool_)
    for index in range(len(locations)):
        block, generation = i64(locations[index].block), locations[index].generation
        has_twins[index] = True
        part = i64(table.tree.blocks[block].first_part)
        while part:
            if table.parts[part].generation == generation and not _twin_of(table, block, part, generation):
                has_twins[index] = False
            part = i64(table.parts[part].next)
        part = 0 if has_twins[index] else i64(table.tree.blocks[block].first_part)
        while part:
            if table.parts[part].generation == generation:
                set_spare(table, block, part, np.bool_(False))
            part = i64(table.parts[part].next)
    return has_twins
