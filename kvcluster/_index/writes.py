"""Adding parts to the table: from a write, in three steps, or from a pool's directory."""

import numpy as np

from kvcluster._core import limits
from kvcluster._core.kernels import i64, kernel, prefetch, subroutine
from kvcluster._core.records import ENTRY, HAS_PARENT, HAS_PREVIOUS, NO_POOL, ROW
from kvcluster._core.types import BoolArray, Int32Array, Int64Array, Records
from kvcluster._index.moves import LOCATION, supersede_twin
from kvcluster._index.table import (
    Table,
    add_part,
    count_held_back,
    next_mark,
    part_bytes,
    put_in_pool,
    recount_serving_specs,
    return_slot,
    round_up,
    set_previous_key,
    take_slot,
)
from kvcluster._index.tree import Tree, attach, bucket_of, find, find_all, find_or_add
from kvcluster._index.write_rules import NEEDS_ANY_LOCATION, NEEDS_EACH_SPEC, NEVER_SKIPPED, NO_SPEC_SET, UNWRITABLE

_LOAD_BATCH = 256
_PREFETCHED_LEVELS = 3
_MAX_SPECS = limits.MAX_SPECS


@subroutine
def _has_visible_part(table: Table, block: int) -> bool:
    """Whether any part is served or being written."""
    if table.tree.blocks[block].num_serving_specs:
        return True
    part = table.tree.blocks[block].first_part
    while part and table.parts[part].is_held_back:
        part = table.parts[part].next
    return bool(part != 0)


@subroutine
def _one_location_has(table: Table, block: int, specs: BoolArray, num_specs: int) -> bool:
    """The list is newest first, so each location is one run of it."""
    part, last_generation, num_found = table.tree.blocks[block].first_part, 0, 0
    while part:
        listed = table.parts[part]
        num_found = (num_found if listed.generation == last_generation else 0) + specs[listed.spec]
        if num_found == num_specs and not listed.is_held_back:
            return True
        part, last_generation = listed.next, listed.generation
    return False


@kernel
def begin(
    table: Table,
    instance: int,
    queue: int,
    keys: Int64Array,
    spec_sets: BoolArray,
    set_of_key: Int32Array,
    skip_rule: int,
    template: Records,
    max_parts: int,
) -> tuple[Int32Array, Records, Records, Int32Array]:
    """List and hold the parts that the write must make, and link the request's blocks to their parents.

    Key i takes the specs in `spec_sets[set_of_key[i]]`. `template` is an entry with the instance's uid, the time and
    the first generation. Returns each position's live block or 0, and for each new part its row, entry and id.
    """
    tree = table.tree
    chain = find_all(tree, instance, keys)
    rows, entries, part_ids = np.empty(max_parts, ROW), np.empty(max_parts, ENTRY), np.empty(max_parts, np.int32)
    num_parts = 0
    for position in range(len(keys)):
        key, spec_set, first_part = keys[position], set_of_key[position], num_parts
        block = i64(chain[position]) if chain[position] else find(tree, instance, key)
        is_live = _has_visible_part(table, block)
        if spec_set != NO_SPEC_SET and spec_set != UNWRITABLE and not (is_live and skip_rule == NEEDS_ANY_LOCATION):
            specs, mark, num_specs = spec_sets[spec_set], next_mark(table), 0
            for spec in range(len(specs)):
                num_specs += specs[spec]
            if skip_rule == NEEDS_EACH_SPEC:
                part = tree.blocks[block].first_part
                while part:
                    if not table.parts[part].is_held_back:
                        table.marks[table.parts[part].spec] = mark
                    part = table.parts[part].next
            elif skip_rule != NEVER_SKIPPED and _one_location_has(table, block, specs, num_specs):
                num_specs = 0
            for spec in range(len(specs) if num_specs else 0):
                if specs[spec] and table.marks[spec] != mark:
                    block = block if block else find_or_add(tree, instance, queue, key)
                    entries[num_parts] = template[0]
                    entry, row = entries[num_parts], rows[num_parts]
                    entry.generation += position
                    entry.key, entry.spec, entry.num_bytes = key, spec, part_bytes(table, instance, spec)
                    if position:
                        entry.parent_key = keys[position - 1]
                        entry.flags |= HAS_PARENT
                    if first_part:
                        entry.previous_key = rows[first_part - 1].key
                        entry.flags |= HAS_PREVIOUS
                    row.key, row.generation, row.position, row.spec = key, entry.generation, position, spec
                    row.num_bytes, row.pool, row.slot = entry.num_bytes, NO_POOL, 0
                    part_ids[num_parts] = add_part(table, block, spec, entry)
                    tree.blocks[block].num_holds += 1
                    num_parts += 1
        chain[position] = block if tree.blocks[block].num_bytes else 0
        if position and chain[position] and not tree.blocks[block].parent:
            parent = i64(chain[position - 1])
            attach(tree, block, parent if parent else find_or_add(tree, instance, queue, keys[position - 1]))
        for index in range(first_part, num_parts):
            set_previous_key(table, block, i64(part_ids[index]), entries[index])
    return chain, rows[:num_parts], entries[:num_parts], part_ids[:num_parts]


@subroutine
def _spare_bytes(table: Table, pool: int, rows: Records, start: int, stop: int) -> int:
    """What the pool would have left after taking these rows. Negative if they do not fit."""
    space = table.pools[pool]
    if space.limit_bytes == 0:
        return -(1 << 62)
    spare_bytes: int = space.limit_bytes - space.used_bytes
    for index in range(start, stop):
        spare_bytes -= round_up(np.int64(rows[index].num_bytes), space.granule_bytes)
    return spare_bytes


@kernel
def place(
    table: Table, rows: Records, entries: Records, part_ids: Int32Array, start: int, preferred: int, num_pools: int
) -> tuple[int, int]:
    """Give the blocks from row `start` on a pool: the preferred one while it has room, and then the emptiest.

    Returns the first row that is still unplaced, and the least that must be evicted to place the rest, or 0 if its
    block is larger than any pool.
    """
    pool = preferred
    while start < len(rows):
        stop = start + 1
        while stop < len(rows) and rows[stop].position == rows[start].position:
            stop += 1
        if pool == NO_POOL or _spare_bytes(table, pool, rows, start, stop) < 0:
            most_spare_bytes, missing_bytes, could_fit = -(1 << 62), 0, False
            for candidate in range(num_pools):
                spare_bytes = _spare_bytes(table, candidate, rows, start, stop)
                missing_bytes -= max(0, table.pools[candidate].limit_bytes - table.pools[candidate].used_bytes)
                could_fit |= spare_bytes + table.pools[candidate].used_bytes >= 0
                if spare_bytes > most_spare_bytes:
                    pool, most_spare_bytes = candidate, spare_bytes
            if most_spare_bytes < 0:
                for index in range(start, len(rows)):
                    missing_bytes += rows[index].num_bytes
                return start, max(missing_bytes, -most_spare_bytes) if could_fit else 0
        for index in range(start, stop):
            slot = take_slot(table, pool)
            rows[index].pool, rows[index].slot, entries[index].slot = pool, slot, slot
            put_in_pool(table, i64(part_ids[index]), pool, slot, np.int64(rows[index].num_bytes))
        start = stop
    return start, 0


@kernel
def serve(table: Table, instance: int, rows: Records) -> Int32Array:
    """Let queries see the written parts that are still listed, and return their blocks."""
    served = np.empty(len(rows), np.int32)
    num_served = 0
    for index in range(len(rows)):
        row = rows[index]
        if index and row.generation == rows[index - 1].generation:
            continue
        block = find(table.tree, instance, row.key)
        part, num_parts = table.tree.blocks[block].first_part, 0
        while part:
            listed = table.parts[part]
            if listed.generation == row.generation and not (listed.is_serving or listed.is_held_back):
                listed.is_serving = True
                num_parts += 1
            part = listed.next
        if num_parts:
            table.tree.blocks[block].num_holds -= num_parts
            recount_serving_specs(table, block)
            served[num_served] = block
            num_served += 1
    return served[:num_served]


@kernel
def instances_of(entries: Records, sorted_uids: Int64Array, numbers: Int32Array, spec_bytes: Int64Array) -> Int32Array:
    """Each entry's instance, or 0 if it has none or does not fit it. The last uid is above all others."""
    found, place = np.empty(len(entries), np.int32), 0
    for index in range(len(entries)):
        entry = entries[index]
        if sorted_uids[place] != entry.instance_uid:
            place = int(np.searchsorted(sorted_uids, entry.instance_uid))
        is_known = sorted_uids[place] == entry.instance_uid and entry.spec < _MAX_SPECS and entry.num_bytes > 0
        fits = is_known and spec_bytes[numbers[place] * _MAX_SPECS + entry.spec] == entry.num_bytes
        found[index] = numbers[place] if fits else 0
    return found


@subroutine
def _prefetch_rows(tree: Tree, entries: Records, instances: Int32Array, start: int, wanted: Int32Array) -> None:
    """Fetch what the next entries' searches will read, a level at a time, so that the cache misses overlap."""
    num_wanted = 0
    for index in range(start, min(len(entries), start + _LOAD_BATCH)):
        entry, instance = entries[index], i64(instances[index])
        wanted[num_wanted] = bucket_of(tree, instance, entry.key)
        num_wanted += 1
        if entry.parent_key != entries[index - 1].key:
            wanted[num_wanted] = bucket_of(tree, instance, entry.parent_key)
            num_wanted += 1
    for index in range(num_wanted):
        prefetch(tree.buckets, wanted[index])
    for level in range(_PREFETCHED_LEVELS):
        num_left = 0
        for index in range(num_wanted):
            block = tree.blocks[wanted[index]].next if level else tree.buckets[wanted[index]]
            # Half of the rows end in the next cache line.
            prefetch(tree.blocks, block)
            prefetch(tree.blocks, block + 1)
            wanted[num_left] = block
            num_left += block != 0
        num_wanted = num_left


@subroutine
def _sort_in_first_part(table: Table, block: int) -> None:
    """Pools are read side by side and return at any time, but a block's list must stay newest first."""
    owner, parts = table.tree.blocks[block], table.parts
    newer = part = i64(owner.first_part)
    while parts[newer].next and parts[parts[newer].next].generation > parts[part].generation:
        newer = i64(parts[newer].next)
    if newer != part:
        owner.first_part = parts[part].next
        parts[part].next, parts[newer].next = parts[newer].next, part


@kernel
def load(
    table: Table, entries: Records, instances: Int32Array, queues: Int32Array, pool: int, first_served: int
) -> tuple[Int32Array, Records]:
    """List a pool's stored parts, where entry i is of `instances[i]`. Generations below `first_served` are held back.

    Returns the blocks that came to life, and the locations that an interrupted move has left behind, now spare.
    """
    tree, wanted = table.tree, np.empty(2 * _LOAD_BATCH, np.int32)
    new_blocks, older = np.empty(len(entries), np.int32), np.empty(len(entries), LOCATION)
    num_new = num_older = block = 0
    for index in range(len(entries)):
        if index % _LOAD_BATCH == 0:
            _prefetch_rows(tree, entries, instances, index, wanted)
        entry, instance, previous = entries[index], i64(instances[index]), block
        queue = i64(queues[instance])
        block = find_or_add(tree, instance, queue, entry.key)
        is_new = tree.blocks[block].num_bytes == 0
        part = add_part(table, block, i64(entry.spec), entry)
        is_held_back = entry.generation < first_served
        table.parts[part].is_serving, table.parts[part].is_held_back = not is_held_back, is_held_back
        put_in_pool(table, part, pool, i64(entry.slot), np.int64(entry.num_bytes))
        if is_held_back:
            count_held_back(table, pool, np.int64(entry.num_bytes), np.int64(1))
        if entry.flags & HAS_PARENT and not tree.blocks[block].parent:
            # Entries come in the order of writing, so the parent is usually the block before.
            if tree.blocks[previous].key != entry.parent_key or tree.blocks[previous].instance != instance:
                previous = find_or_add(tree, instance, queue, entry.parent_key)
            attach(tree, block, previous)
        set_previous_key(table, block, part, entry)
        if is_new:
            tree.blocks[block].num_serving_specs = 0 if is_held_back else 1
            new_blocks[num_new] = block
            num_new += 1
            continue
        _sort_in_first_part(table, block)
        recount_serving_specs(table, block)
        generation = 0 if is_held_back else supersede_twin(table, block, part)
        if generation:
            older[num_older].block, older[num_older].generation = block, generation
            num_older += 1
    return new_blocks[:num_new], older[:num_older]


@kernel
def offer_slots(table: Table, pool: int, slots: Int64Array) -> None:
    """Make directory slots of a pool that has joined available to writes."""
    for index in range(len(slots) - 1, -1, -1):
        return_slot(table, pool, slots[index])
