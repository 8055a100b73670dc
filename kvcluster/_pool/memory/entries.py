"""The compiled steps of a directory entry's life. `Directory` says what each is for.

A chain of extents that a writer *holds* is never reused, since a write through a mapping cannot be stopped. If its
entry is freed meanwhile, the chain is *orphaned* until the writer lets go.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcluster._arena.extents import NEEDS_ROWS, Space, allocate, chain_length, free_length, mark, release
from kvcluster._arena.xxh3 import copy_bytes
from kvcluster._core.kernels import i64, kernel, prefetch, subroutine
from kvcluster._core.records import FILLED, FREE, GRANTED, STORED, STORED_EMPTY
from kvcluster._core.types import BoolArray, Int32Array, Records
from kvcluster._pool.memory.changes import Changes, note_change


class Books(NamedTuple):
    """What a directory keeps beside its entries. The kernels of every put are bound to it."""

    space: Space
    changes: Changes


@subroutine
def _state_of(entries: Records, slot: int, generation: int) -> int:
    return i64(entries[slot].state) if 0 <= slot < len(entries) and entries[slot].generation == generation else FREE


@subroutine
def _advance(changes: Changes, entry: np.record, state: int) -> None:
    entry["state"] = state
    if state >= STORED:
        note_change(changes, entry, np.bool_(False))


@subroutine
def _free(entries: Records, space: Space, changes: Changes, slot: int) -> None:
    entry, totals = entries[slot], space.totals[0]
    if entry.state >= STORED:
        note_change(changes, entry, np.bool_(True))
    extent = i64(entry.first_extent)
    entry.state, entry.generation, entry.first_extent = FREE, 0, 0
    if space.extents[extent].holder:
        totals.num_orphaned_granules += chain_length(space.extents, extent, totals.num_granules)[1]
    elif extent:
        release(space, extent)


@kernel
def free(books: Books, entries: Records, rows: Records) -> None:
    space, changes = books
    for row in rows:
        prefetch(entries, row.slot)
    for row in rows:
        if _state_of(entries, i64(row.slot), row.generation) != FREE:
            _free(entries, space, changes, i64(row.slot))


@kernel
def grant(books: Books, entries: Records, granted: Records, start: int) -> int:
    """Returns the index of the first entry for which the directory must grow, or the number of entries."""
    space, changes = books
    for entry in granted[start:]:
        prefetch(entries, entry.slot)
    for index in range(start, len(granted)):
        slot = i64(granted[index].slot)
        if not 0 <= slot < len(entries):
            return index
        if entries[slot].state != FREE:
            _free(entries, space, changes, slot)
        extent = allocate(space, i64(granted[index].num_bytes))
        if extent == NEEDS_ROWS:
            return index
        if extent:
            granted[index].state, granted[index].first_extent = FREE, extent
            entries[slot] = granted[index]
            entries[slot].state = GRANTED
    return len(granted)


@subroutine
def _fillable_chain(entries: Records, space: Space, rows: Records, index: int) -> int:
    row = rows[index]
    state = _state_of(entries, i64(row.slot), row.generation)
    if state == FREE or state >= STORED or entries[row.slot].num_bytes != row.num_bytes:
        return 0
    chain: int = i64(entries[row.slot].first_extent)
    return 0 if space.extents[chain].holder else chain


@kernel
def put(
    books: Books,
    entries: Records,
    data_address: int,
    rows: Records,
    data: NDArray[np.uint8],
    checksums: NDArray[np.uint64],
    state: int,
) -> BoolArray:
    space, changes = books
    total_bytes = 0
    for row in rows:
        total_bytes += row.num_bytes
    if total_bytes != len(data) or len(checksums) != len(rows):
        raise ValueError("a write needs each part's bytes and checksum")
    accepted, granule_bytes = np.empty(len(rows), np.bool_), space.totals[0].granule_bytes
    stop = int(np.int64(data.ctypes.data))
    for index in range(len(rows)):
        start, stop = stop, stop + rows[index].num_bytes
        extent = _fillable_chain(entries, space, rows, index)
        accepted[index] = extent != 0
        while extent:
            piece = space.extents[extent]
            num_bytes = min(stop - start, piece.length * granule_bytes)
            copy_bytes(data_address + piece.start * granule_bytes, start, num_bytes)
            start, extent = start + num_bytes, i64(piece.next)
        if accepted[index]:
            entries[rows[index].slot].checksum = checksums[index]
            _advance(changes, entries[rows[index].slot], state)
    return accepted


@kernel
def hold(books: Books, entries: Records, rows: Records, holder: int) -> tuple[BoolArray, Int32Array]:
    """Returns which rows can be filled, and each row's chain or 0."""
    space = books.space
    accepted, chains = np.empty(len(rows), np.bool_), np.empty(len(rows), np.int32)
    for index in range(len(rows)):
        chains[index] = _fillable_chain(entries, space, rows, index)
        accepted[index] = chains[index] != 0
        if accepted[index]:
            entries[rows[index].slot].state = GRANTED
            space.extents[chains[index]].holder = holder
    return accepted, chains


@kernel
def let_go(
    books: Books,
    entries: Records,
    rows: Records,
    chains: Int32Array,
    checksums: NDArray[np.uint64],
    state: int,
) -> BoolArray:
    """End the holds. `checksums` has one for each held row, or none. Returns which rows have reached `state`."""
    space, changes = books
    accepted = np.empty(len(rows), np.bool_)
    totals, num_held = space.totals[0], 0
    for index in range(len(rows)):
        row, chain = rows[index], i64(chains[index])
        accepted[index] = False
        if chain:
            space.extents[chain].holder = 0
            current = _state_of(entries, i64(row.slot), row.generation)
            if current == FREE or entries[row.slot].first_extent != chain:
                totals.num_orphaned_granules -= chain_length(space.extents, chain, totals.num_granules)[1]
                release(space, chain)
            elif current == GRANTED and num_held < len(checksums):
                entries[row.slot].checksum = checksums[num_held]
                _advance(changes, entries[row.slot], state)
                accepted[index] = True
            num_held += 1
    return accepted


@kernel
def commit(entries: Records, changes: Changes, rows: Records) -> BoolArray:
    stored = np.empty(len(rows), np.bool_)
    for index in range(len(rows)):
        row = rows[index]
        state = _state_of(entries, i64(row.slot), row.generation)
        if FREE < state < STORED:
            _advance(changes, entries[row.slot], STORED if state == FILLED else STORED_EMPTY)
        stored[index] = state != FREE
    return stored


@kernel
def copy_stored(entries: Records, slots: Int32Array, copies: Records) -> int:
    num_copied = 0
    for index in range(len(slots)):
        prefetch(entries, slots[min(index + 16, len(slots) - 1)])
        if entries[slots[index]].state >= STORED:
            copies[num_copied] = entries[slots[index]]
            num_copied += 1
    return num_copied


@subroutine
def _reclaim(space: Space, is_taken: BoolArray, first: int, num_granules: int) -> bool:
    """Mark a chain as used, unless it is unsound, has another size or overlaps one that is already marked."""
    extents = space.extents[: len(is_taken)]
    if not num_granules or chain_length(extents, first, space.totals[0].num_granules)[1] != num_granules:
        return False
    extent = first
    while extent:
        row = extents[extent]
        if is_taken[extent] or free_length(space, i64(row.start), i64(row.length)) < row.length:
            while first != extent:
                mark(space, first, -1)
                is_taken[first] = False
                first = i64(extents[first].next)
            return False
        mark(space, extent, 1)
        is_taken[extent] = True
        extent = i64(row.next)
    space.totals[0].num_chains += 1
    return True


@kernel
def recover(entries: Records, space: Space, is_taken: BoolArray, has_disk: bool) -> None:
    """Rebuild the allocator from a directory whose last owner may have died at any instruction."""
    totals = space.totals[0]
    totals.num_rows = len(is_taken)
    for extent in range(1, len(is_taken)):
        if space.extents[extent].holder:
            num_granules = chain_length(space.extents[: len(is_taken)], extent, totals.num_granules)[1]
            if _reclaim(space, is_taken, extent, num_granules):
                totals.num_orphaned_granules += num_granules
            else:
                space.extents[extent].holder = 0
    for entry in entries:
        num_granules = (entry.num_bytes + totals.granule_bytes - 1) // totals.granule_bytes
        is_stored = entry.state == STORED or entry.state == STORED_EMPTY
        is_on_disk = has_disk and entry.first_extent == 0
        if not (is_stored and (is_on_disk or _reclaim(space, is_taken, i64(entry.first_extent), num_granules))):
            entry.state, entry.generation, entry.first_extent = FREE, 0, 0
    for extent in range(len(is_taken) - 1, 0, -1):
        if not is_taken[extent]:
            space.extents[extent].next = totals.first_free_row
            totals.first_free_row = extent
