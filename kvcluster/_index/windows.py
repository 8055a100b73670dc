"""Specs that exist only at some positions.

A spec with a *window* of W is needed only for the last W blocks of a prefix: a sliding window's KV, or with W = 1 a
recurrent state. A block's *lack* is the longest window among the specs that it does not serve. So a prefix can be
restored if each of its blocks lies further from the end than its lack.
"""

import numpy as np

from kvcluster._core.definition import ENDLESS
from kvcluster._core.kernels import flag, i64, kernel, subroutine
from kvcluster._core.types import BoolArray, Int32Array, Int64Array
from kvcluster._index.eviction.lanes import UNKNOWN
from kvcluster._index.eviction.state import PolicyArrays
from kvcluster._index.eviction.victims import forget
from kvcluster._index.table import Table, next_mark, window_of
from kvcluster._index.tree import find_all, is_evictable
from kvcluster._index.write_rules import SLICE_KEYS, SLICE_PARTS


@subroutine
def _lack(table: Table, instance: int, block: int) -> int:
    owner, num_specs = table.tree.blocks[block], i64(table.shapes[instance].num_specs)
    if owner.num_serving_specs == num_specs:
        return 0
    mark, part, lack = next_mark(table), i64(owner.first_part), 0
    while part:
        if table.parts[part].is_serving:
            table.marks[table.parts[part].spec] = mark
        part = i64(table.parts[part].next)
    for spec in range(num_specs):
        if table.marks[spec] != mark:
            lack = max(lack, window_of(table, instance, spec))
    return lack


@kernel
def match_restorable(
    table: Table, instance: int, keys: Int64Array, skipped: BoolArray, first_end: int
) -> tuple[Int32Array, int, int]:
    """Match one slice of a prefix. The caller has all of the `skipped` blocks itself.

    Returns the blocks up to the first that lacks a spec without a window, with 0 for those that serve nothing; the
    length of the longest restorable prefix among them; and the next slice's `first_end`. That is the least length,
    from the slice's start, that the blocks before it allow.
    """
    chain, length, stop = find_all(table.tree, instance, keys), 0, 0
    while length < len(keys):
        block = i64(chain[length])
        lack = 0 if length < len(skipped) and skipped[length] else _lack(table, instance, block)
        if lack == ENDLESS:
            break
        if not table.tree.blocks[block].num_serving_specs:
            chain[length] = 0
        length += 1
        first_end = max(first_end, length + lack)
        stop = length if length >= first_end else stop
    return chain[:length], stop, first_end - length


@subroutine
def _num_stranded(table: Table, block: int) -> int:
    """How many blocks, from this one upwards, surely end no restorable prefix. A hole further up can be mended."""
    instance = i64(table.tree.blocks[block].instance)
    for distance in range(min(SLICE_KEYS, i64(table.shapes[instance].longest_window))):
        if _lack(table, instance, block) > distance:
            return distance + 1
        block = i64(table.tree.blocks[block].parent)
        if not block:
            break
    return 0


@kernel
def with_stranded(table: Table, policy: PolicyArrays, victims: Int32Array) -> Int32Array:
    """The victims, and the blocks before them that nothing can hit without them. The policy forgets those too.

    It takes about two slices of parts. The rest of a longer chain is as cold as its end was, and goes next.
    """
    blocks, has_windows = table.tree.blocks, False
    for victim in victims:
        has_windows |= table.shapes[blocks[victim].instance].longest_window > 0
    if not has_windows:
        return victims
    extended, count, num_parts = np.empty(len(victims) + 2 * SLICE_PARTS, np.int32), len(victims), 0
    for place in range(count):
        extended[place] = victims[place]
    for victim in victims:
        block, num_left = -i64(blocks[victim].parent), 0
        while policy.links[block].place != UNKNOWN and is_evictable(blocks, block) and num_parts < 2 * SLICE_PARTS:
            num_left = num_left or _num_stranded(table, block)
            if not num_left:
                # That walk was for nothing, but took its time.
                num_parts += min(SLICE_KEYS, i64(table.shapes[blocks[block].instance].longest_window))
                break
            extended[count], num_parts = block, num_parts + max(1, i64(blocks[block].num_serving_specs))
            forget(policy, extended[count : count + 1], flag(True))
            block, num_left, count = -i64(blocks[block].parent), num_left - 1, count + 1
    return extended[:count]


@subroutine
def count_ends_up_to(ends: Int64Array, length: int) -> int:
    """`ends` are sorted."""
    return i64(np.searchsorted(ends, length + 1))
