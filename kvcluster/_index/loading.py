"""Adding parts to the table from a pool's directory."""

import numpy as np

from kvcluster._core.kernels import i64, kernel, prefetch, subroutine
from kvcluster._core.limits import MAX_SPECS
from kvcluster._core.records import HAS_PARENT
from kvcluster._core.types import Int32Array, Int64Array, Records
from kvcluster._index.copies import settle
from kvcluster._index.table import (
    MAX_SPARE_PARTS,
    Table,
    add_part,
    count_held_back,
    put_in_pool,
    return_slot,
    set_previous_key,
)
from kvcluster._index.tree import Tree, attach, bucket_of, find, find_or_add

_LOAD_BATCH = 256
_PREFETCHED_LEVELS = 3


@kernel
def instances_of(entries: Records, sorted_uids: Int64Array, numbers: Int32Array, spec_bytes: Int64Array) -> Int32Array:
    """Each entry's instance, or 0 if it has none or does not fit it. The last uid is above all others."""
    found, place = np.empty(len(entries), np.int32), 0
    for index in range(len(entries)):
        entry = entries[index]
        if sorted_uids[place] != entry.instance_uid:
            place = int(np.searchsorted(sorted_uids, entry.instance_uid))
        is_known = sorted_uids[place] == entry.instance_uid and entry.spec < MAX_SPECS and entry.num_bytes > 0
        fits = is_known and spec_bytes[numbers[place] * MAX_SPECS + entry.spec] == entry.num_bytes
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


@subroutine
def _is_copy(table: Table, instance: int, entry: np.record, pool: int) -> bool:
    """Whether the entry has a twin, so that one of them would be spare."""
    part = i64(table.tree.blocks[find(table.tree, instance, entry["key"])].first_part)
    while part:
        listed = table.parts[part]
        if listed.is_serving and (listed.spec, listed.created_us) == (entry["spec"], entry["created_us"]):
            return bool(listed.pool != pool and table.totals[0].num_spare_parts < MAX_SPARE_PARTS)
        part = i64(listed.next)
    return False


@kernel
def load(
    table: Table,
    entries: Records,
    instances: Int32Array,
    queues: Int32Array,
    pool: int,
    first_served: int,
    max_parts: int,
) -> tuple[int, Int32Array, Int32Array]:
    """List a pool's stored parts, where entry i is of `instances[i]`. Generations below `first_served` are held back.

    It stops once the table has `max_parts`, towards which copies do not count. Returns how many entries it took, the
    blocks that came to life, and those that have another home now.
    """
    tree, wanted = table.tree, np.empty(2 * _LOAD_BATCH, np.int32)
    new_blocks, moved = np.empty(len(entries), np.int32), np.empty(len(entries), np.int32)
    num_new = num_moved = block = 0
    for index in range(len(entries)):
        entry, instance, previous = entries[index], i64(instances[index]), block
        is_held_back = entry.generation < first_served
        if table.totals[0].num_parts >= max_parts and (is_held_back or not _is_copy(table, instance, entry, pool)):
            return index, new_blocks[:num_new], moved[:num_moved]
        if index % _LOAD_BATCH == 0:
            _prefetch_rows(tree, entries, instances, index, wanted)
        queue = i64(queues[instance])
        block = find_or_add(tree, instance, queue, entry.key)
        is_new = tree.blocks[block].num_bytes == 0
        part = add_part(table, block, i64(entry.spec), entry)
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
            new_blocks[num_new] = block
            num_new += 1
        else:
            _sort_in_first_part(table, block)
        # Settling takes a pass over the block's parts, so it waits for the last one of this location.
        is_last = index + 1 == len(entries) or table.totals[0].num_parts >= max_parts
        if is_last or entries[index + 1].key != entry.key or instances[index + 1] != instance:
            home = i64(tree.blocks[block].home)
            settle(table, block)
            moved[num_moved] = block
            num_moved += not is_new and tree.blocks[block].home != home
    return len(entries), new_blocks[:num_new], moved[:num_moved]


@kernel
def offer_slots(table: Table, pool: int, slots: Int64Array) -> None:
    """Make directory slots of a pool that has joined available to writes."""
    for index in range(len(slots) - 1, -1, -1):
        return_slot(table, pool, slots[index])
