"""Blocks by instance and key, each linked to its parent.

A block is a row of one array, and its id is the row's number; 0 means none. Keys are found by linear hashing, which
grows one bucket at a time: doubling a table of 10M blocks would stop look-ups for a quarter of a second.

A *live* block has bytes. A *ghost* has none, and stays only because it has children or is held, so that writing it
again mends the prefix. A ghost has no parent, so there are never more ghosts than live or held blocks.

A *held* block cannot be evicted, and so holds its parent. That tells, before anything is evicted, how much can be.
"""

from typing import NamedTuple

import numpy as np

from kvcluster._core.kernels import i64, kernel, prefetch, reserve, subroutine
from kvcluster._core.limits import MAX_GROUPS, MAX_PINNED_KEYS, MAX_POOLS
from kvcluster._core.records import NO_POOL
from kvcluster._core.types import Int32Array, Int64Array, Records

BLOCK = np.dtype(
    [
        ("key", "i8"),
        # Without its spare parts.
        ("num_bytes", "i8"),
        # The next block of the bucket, or of the free list.
        ("next", "i4"),
        # Negated between `leave_parent` and `delete`.
        ("parent", "i4"),
        ("num_children", "i4"),
        ("first_part", "i4"),
        # Pins, parts that are being written, and children that are held.
        ("num_holds", "i4"),
        # From 1; a free row has 0.
        ("instance", "u2"),
        # The eviction queue: one per instance group.
        ("queue", "u2"),
        ("num_serving_specs", "u2"),
        # The pool that has it, or its newest part.
        ("home", "i2"),
        # The pool on the node that last wrote or read it, and how often that has changed.
        ("reader", "i2"),
        ("num_reader_changes", "u1"),
        # Set only within a kernel, for a request that may name a key twice.
        ("is_counted", "?"),
    ],
    align=True,
)
# A block whose root was looked for, and that root. It holds until a block is deleted, and so loses its parent.
_SHORTCUT = np.dtype([("block", "i4"), ("ancestor", "i4"), ("num_deletions", "i8")])
_NUM_SHORTCUTS = 1 << 12
_TOTALS = np.dtype(
    [
        ("num_blocks", "i8"),
        ("num_rows", "i8"),
        ("first_free", "i8"),
        ("num_buckets", "i8"),
        # The smallest power of two that is at least num_buckets, less one.
        ("bucket_mask", "i8"),
        ("num_deletions", "i8"),
        # By the block's low bits. Without them, mending chains that lie across pools takes the square of their length.
        ("shortcuts", _SHORTCUT, (_NUM_SHORTCUTS,)),
        ("held_bytes_by_queue", "i8", (MAX_GROUPS,)),
        ("held_parts_by_queue", "i8", (MAX_GROUPS,)),
        ("held_bytes_by_home", "i8", (MAX_POOLS,)),
    ]
)
_BUCKETS_PER_BLOCK = 1.5
_PREFETCH_BATCH = 64
# A new leader's tree already has the pinned keys.
_MAX_REHASHED_ROWS = MAX_PINNED_KEYS + 1


class Tree(NamedTuple):
    blocks: Records
    # By block, without its spare parts. Look-ups do not need it, and in `BLOCK` it would take twice the room.
    num_parts: Int32Array
    buckets: Int32Array
    totals: Records


def new_tree(max_blocks: int) -> Tree:
    """A tree for up to `max_blocks` blocks, ghosts included. The caller keeps to that bound."""
    tree = Tree(
        reserve(max_blocks + 1, BLOCK),
        reserve(max_blocks + 1, np.int32),
        reserve(int(_BUCKETS_PER_BLOCK * max_blocks) + 1, np.int32),
        np.zeros(1, _TOTALS),
    )
    tree.totals["num_rows"] = tree.totals["num_buckets"] = 1
    return tree


@subroutine
def bucket_of(tree: Tree, instance: int, key: int) -> int:
    # Callers may use 1, 2, 3 as keys, so mix them (splitmix64's finaliser).
    mixed = np.uint64(key) + np.uint64(instance) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    totals = tree.totals[0]
    bucket: int = np.int64(mixed ^ (mixed >> np.uint64(31))) & totals.bucket_mask
    return bucket if bucket < totals.num_buckets else bucket & (totals.bucket_mask >> 1)


@subroutine
def find(tree: Tree, instance: int, key: int) -> int:
    block: int = i64(tree.buckets[bucket_of(tree, instance, key)])
    while block and (tree.blocks[block].key != key or tree.blocks[block].instance != instance):
        block = tree.blocks[block].next
    return block


@kernel
def find_all(tree: Tree, instance: int, keys: Int64Array) -> Int32Array:
    """Each key's block, or 0. The cache misses of a batch overlap, so a large table is as fast as a small one."""
    found = np.empty(len(keys), np.int32)
    for start in range(0, len(keys), _PREFETCH_BATCH):
        stop = min(len(keys), start + _PREFETCH_BATCH)
        for position in range(start, stop):
            found[position] = bucket_of(tree, instance, keys[position])
            prefetch(tree.buckets, found[position])
        for position in range(start, stop):
            prefetch(tree.blocks, tree.buckets[found[position]])
        for position in range(start, stop):
            found[position] = find(tree, instance, keys[position])
    return found


@subroutine
def _link(tree: Tree, block: int) -> None:
    row = tree.blocks[block]
    bucket = bucket_of(tree, i64(row.instance), row.key)
    row.next = tree.buckets[bucket]
    tree.buckets[bucket] = block


@kernel
def expect_blocks(tree: Tree, num_blocks: int) -> None:
    """Give a small tree its buckets at once, which spares a bulk load the splitting."""
    totals, num_buckets = tree.totals[0], min(len(tree.buckets), int(_BUCKETS_PER_BLOCK * num_blocks))
    if totals.num_rows > _MAX_REHASHED_ROWS or num_buckets < 2 * totals.num_buckets:
        return
    for row in tree.blocks[: totals.num_rows]:
        tree.buckets[bucket_of(tree, i64(row.instance), row.key)] = 0
    totals.num_buckets = num_buckets
    while totals.bucket_mask < num_buckets - 1:
        totals.bucket_mask = 2 * totals.bucket_mask + 1
    for block in range(totals.num_rows):
        if tree.blocks[block].instance:
            _link(tree, block)


@subroutine
def find_or_add(tree: Tree, instance: int, queue: int, key: int) -> int:
    """A new block is a ghost: the caller gives it bytes, a child or a hold."""
    block = find(tree, instance, key)
    if block:
        return block
    totals = tree.totals[0]
    block = int(totals.first_free)
    if block:
        totals.first_free = tree.blocks[block].next
    else:
        block = int(totals.num_rows)
        totals.num_rows += 1
    row = tree.blocks[block]
    row.key, row.instance, row.queue = key, instance, queue
    row.home, row.reader, row.num_reader_changes = 0, NO_POOL, 0
    _link(tree, block)
    totals.num_blocks += 1
    while totals.num_buckets < _BUCKETS_PER_BLOCK * totals.num_blocks:
        # Split: the bucket that one more bit of the hash would divide gives some blocks to a new one.
        if totals.num_buckets > totals.bucket_mask:
            totals.bucket_mask = 2 * totals.bucket_mask + 1
        source = totals.num_buckets & (totals.bucket_mask >> 1)
        totals.num_buckets += 1
        prefetch(tree.blocks, tree.buckets[min(source + 16, totals.num_buckets - 1)])
        moving = tree.buckets[source]
        tree.buckets[source] = 0
        while moving:
            following = tree.blocks[moving].next
            _link(tree, i64(moving))
            moving = following
    return block


@subroutine
def count_held(tree: Tree, block: int, num_bytes: int, num_parts: int) -> None:
    tree.totals[0].held_parts_by_queue[tree.blocks[block].queue] += num_parts
    tree.totals[0].held_bytes_by_queue[tree.blocks[block].queue] += num_bytes
    tree.totals[0].held_bytes_by_home[tree.blocks[block].home] += num_bytes


@subroutine
def add_holds(tree: Tree, block: int, change: int) -> None:
    """Add holds to a block, or take them off. Its first hold and its last are passed on to its parent."""
    while block > 0 and change:
        row = tree.blocks[block]
        was_held = row.num_holds > 0
        row.num_holds += change
        change = int(row.num_holds > 0) - int(was_held)
        count_held(tree, block, change * row.num_bytes, change * i64(tree.num_parts[block]))
        block = i64(row.parent)


@subroutine
def set_home(tree: Tree, block: int, pool: int) -> None:
    held_bytes = tree.blocks[block].num_bytes if tree.blocks[block].num_holds else 0
    count_held(tree, block, -held_bytes, i64(0))
    tree.blocks[block].home = pool
    count_held(tree, block, held_bytes, i64(0))


@subroutine
def attach(tree: Tree, block: int, parent: int) -> None:
    """Give a live block its parent, unless it has one or would become its own ancestor and so unevictable."""
    if tree.blocks[block].parent or block == parent:
        return
    totals = tree.totals[0]
    if tree.blocks[block].num_children:
        root = parent
        while tree.blocks[root].parent:
            known = totals.shortcuts[root & (_NUM_SHORTCUTS - 1)]
            is_known = known.block == root and known.num_deletions == totals.num_deletions
            root = known.ancestor if is_known else tree.blocks[root].parent
        if root == block:
            return
        known = totals.shortcuts[block & (_NUM_SHORTCUTS - 1)]
        known.block, known.ancestor, known.num_deletions = block, root, totals.num_deletions
    tree.blocks[block].parent = parent
    tree.blocks[parent].num_children += 1
    add_holds(tree, parent, np.int64(tree.blocks[block].num_holds > 0))


@subroutine
def leave_parent(tree: Tree, block: int) -> int:
    """Stop counting a departing block as a child, and return its parent or 0. `delete` must follow."""
    row = tree.blocks[block]
    parent: int = i64(row.parent)
    if parent:
        row.parent = -parent
        tree.blocks[parent].num_children -= 1
        add_holds(tree, parent, -np.int64(row.num_holds > 0))
    return parent


@subroutine
def is_evictable(blocks: Records, block: int) -> bool:
    return bool(blocks[block].num_children == 0 and blocks[block].num_holds == 0)


@subroutine
def free_if_unused(tree: Tree, block: int) -> None:
    row = tree.blocks[block]
    if row.instance == 0 or row.num_bytes or row.parent or not is_evictable(tree.blocks, block):
        return
    bucket = bucket_of(tree, i64(row.instance), row.key)
    if tree.buckets[bucket] == block:
        tree.buckets[bucket] = row.next
    else:
        before = tree.buckets[bucket]
        while tree.blocks[before].next != block:
            before = tree.blocks[before].next
        tree.blocks[before].next = row.next
    totals = tree.totals[0]
    row.instance = 0
    row.next = totals.first_free
    totals.first_free = block
    totals.num_blocks -= 1


@kernel
def delete(tree: Tree, departed: Int32Array) -> None:
    """Free blocks that the policy has evicted or forgotten, or keep them as ghosts."""
    tree.totals[0].num_deletions += 1
    for block in departed:
        prefetch(tree.buckets, bucket_of(tree, i64(tree.blocks[block].instance), tree.blocks[block].key))
    for block in departed:
        row = tree.blocks[block]
        parent = -i64(row.parent)
        row.parent = row.num_bytes = 0
        free_if_unused(tree, i64(block))
        free_if_unused(tree, parent)
