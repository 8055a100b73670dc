"""Finding the hits of a query, and their locations."""

import numpy as np

from kvcluster._core.kernels import i64, kernel, prefetch, subroutine
from kvcluster._core.records import NO_POOL, ROW
from kvcluster._core.types import BoolArray, Int32Array, Int64Array, QueryType, Records
from kvcluster._index.copies import SHARED_READER_CHANGES, list_copy
from kvcluster._index.table import MAX_WANTED, Table, next_mark, part_bytes, window_of
from kvcluster._index.tree import Tree, find_all

# The most keys, and the most keys times the instance's specs, that one call should be given.
SLICE_KEYS = 1 << 12
SLICE_PARTS = 1 << 14
_PREFIX_MATCH = int(QueryType.QT_PREFIX_MATCH)
# Each look-up goes through all copies of its blocks.
_MAX_COPIES = 16


@kernel
def match(
    tree: Tree, instance: int, keys: Int64Array, query_type: int, skipped: BoolArray, min_specs: int
) -> tuple[Int32Array, int]:
    """Return the block at each position that a batch get or a prefix match uses, or 0, and the number of hits.

    A prefix match passes over the `skipped` positions. Their blocks are used, since the caller builds on them,
    but they are not hits. `skipped` may be shorter than `keys`.
    """
    chain, num_hits, has_ended = find_all(tree, instance, keys), 0, False
    for position in range(len(keys)):
        if has_ended or tree.blocks[chain[position]].num_serving_specs < min_specs:
            chain[position] = 0
        if position >= len(skipped) or not skipped[position]:
            num_hits += chain[position] != 0
            has_ended = query_type == _PREFIX_MATCH and not chain[position]
    return chain, num_hits


@subroutine
def _note_read(table: Table, block: int, pool: int, is_wanted: bool) -> None:
    """A block should follow a conversation, which one node reads again and again, and be copied if many share it."""
    row, totals = table.tree.blocks[block], table.totals[0]
    row.num_reader_changes = min(SHARED_READER_CHANGES, row.num_reader_changes + (row.reader != pool))
    is_wanted &= row.reader == pool or row.num_reader_changes == SHARED_READER_CHANGES
    row.reader = pool
    if is_wanted and totals.num_wanted < MAX_WANTED:
        wanted = table.wanted[totals.num_wanted]
        wanted.generation, wanted.block, wanted.pool = table.parts[row.first_part].generation, block, pool
        totals.num_wanted += 1


@kernel
def locate(
    table: Table, chain: Int32Array, skipped: BoolArray, specs: Int32Array, reader_pool: int, stop: int
) -> Records:
    """One row for each of `specs` that each block serves, by position and then in the order of `specs`.

    A spec is left out before its window, if the hit ends at position `stop` of the chain. With 0, none is.
    Of twins, it is the one in `reader_pool`. Blocks that this pool should have are added to `table.wanted`.
    """
    blocks, parts = table.tree.blocks, table.parts
    max_rows = 0
    for block in chain:
        prefetch(parts, blocks[block].first_part)
        max_rows += min(len(specs), blocks[block].num_serving_specs)
    # Ranks that each look up their own spec make one read between them.
    is_read = False
    for spec in specs:
        is_read |= spec == 0 and reader_pool != NO_POOL
    rows = np.empty(max_rows, ROW)
    num_rows = 0
    for position in range(len(chain)):
        block, is_skipped = blocks[chain[position]], position < len(skipped) and skipped[position]
        mark, is_local, num_parts = next_mark(table), block.home == reader_pool, 0
        part = 0 if is_skipped and (is_local or not is_read) else i64(block.first_part)
        while part:
            listed = parts[part]
            if listed.is_serving and table.marks[listed.spec] != mark:
                table.marks[listed.spec], table.marked_parts[listed.spec] = mark, part
            elif listed.is_serving and listed.is_spare and listed.pool == reader_pool:
                newest = table.marked_parts[listed.spec]
                if listed.created_us == parts[newest].created_us:
                    table.marked_parts[listed.spec] = part
                    list_copy(table, part, np.bool_(True))
            is_local |= listed.pool == reader_pool
            part, num_parts = i64(listed.next), num_parts + 1
        if is_read and chain[position]:
            may_copy = num_parts < _MAX_COPIES * block.num_serving_specs
            _note_read(table, i64(chain[position]), reader_pool, may_copy and not is_local)
        for spec in specs:
            is_needed = not is_skipped and stop - position <= window_of(table, i64(block.instance), i64(spec))
            if table.marks[spec] == mark and is_needed:
                found, row = parts[table.marked_parts[spec]], rows[num_rows]
                row.key, row.position, row.spec = block.key, position, spec
                row.generation, row.pool, row.slot = found.generation, found.pool, found.slot
                row.num_bytes = part_bytes(table, i64(block.instance), i64(spec))
                num_rows += 1
    return rows[:num_rows]
