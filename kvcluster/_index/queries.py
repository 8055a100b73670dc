"""The three query types, and the locations of their hits."""

import numpy as np

from kvcluster._core.kernels import i64, kernel, prefetch
from kvcluster._core.records import ROW
from kvcluster._core.types import BoolArray, Int32Array, Int64Array, QueryType, Records
from kvcluster._index.table import Table, next_mark, part_bytes
from kvcluster._index.tree import Tree, find_all

_BATCH_GET = int(QueryType.QT_BATCH_GET)
_PREFIX_MATCH = int(QueryType.QT_PREFIX_MATCH)


@kernel
def match(
    tree: Tree, instance: int, keys: Int64Array, query_type: int, skipped: BoolArray, window: int, min_specs: int
) -> tuple[Int32Array, int]:
    """Return the block at each position that the query uses, or 0, and the number of hits.

    A prefix match passes over the `skipped` positions. Their blocks are used, since the caller builds on them,
    but they are not hits. `skipped` may be shorter than `keys`.
    """
    chain = find_all(tree, instance, keys)
    num_hits = 0
    for position in range(len(keys)):
        if tree.blocks[chain[position]].num_serving_specs < min_specs:
            chain[position] = 0
    if query_type == _BATCH_GET:
        for position in range(len(keys)):
            num_hits += chain[position] != 0
        return chain, num_hits

    start, stop = 0, len(keys)
    if query_type == _PREFIX_MATCH:
        for position in range(len(keys)):
            if position >= len(skipped) or not skipped[position]:
                if not chain[position]:
                    stop = position
                    break
                num_hits += 1
    else:
        start = stop
        while start > 0 and stop - start < window:
            start -= 1
            if not chain[start]:
                stop = start
        if stop - start < window:
            stop = start
        num_hits = stop - start
    for position in range(len(keys)):
        if not start <= position < stop:
            chain[position] = 0
    return chain, num_hits


@kernel
def locate(table: Table, chain: Int32Array, skipped: BoolArray, specs: Int32Array) -> Records:
    """One row for each of `specs` that each block serves, by position and then in the order of `specs`."""
    blocks = table.tree.blocks
    max_rows = 0
    for block in chain:
        prefetch(table.parts, blocks[block].first_part)
        max_rows += min(len(specs), blocks[block].num_serving_specs)
    rows = np.empty(max_rows, ROW)
    part_of_spec = np.empty(len(table.marks), np.int32)
    num_rows = 0
    for position in range(len(chain)):
        if position < len(skipped) and skipped[position]:
            continue
        block, mark = blocks[chain[position]], next_mark(table)
        part = block.first_part
        while part:
            spec = table.parts[part].spec
            if table.parts[part].is_serving and table.marks[spec] != mark:
                table.marks[spec] = mark
                part_of_spec[spec] = part
            part = table.parts[part].next
        for spec in specs:
            if table.marks[spec] == mark:
                found, row = table.parts[part_of_spec[spec]], rows[num_rows]
                row.key, row.position, row.spec = block.key, position, spec
                row.generation, row.pool, row.slot = found.generation, found.pool, found.slot
                row.num_bytes = part_bytes(table, i64(block.instance), i64(spec))
                num_rows += 1
    return rows[:num_rows]
