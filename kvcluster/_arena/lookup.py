"""Finding parts in an arena. Pools do it, and so do clients with a mapping, while the pool changes the directory."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcluster._arena.arena import Arena
from kvcluster._arena.extents import EXTENT, chain_length
from kvcluster._core.kernels import i64, kernel, prefetch
from kvcluster._core.records import ENTRY, HAS_PARENT, ROW, STORED
from kvcluster._core.types import BoolArray, Int64Array, Records


class FoundParts(NamedTuple):
    """`found` has a bool per row. The checksums and spans are those of the found rows, in order."""

    found: BoolArray
    checksums: NDArray[np.uint64]
    spans: Int64Array


def find_parts(arena: Arena, rows: Records, state: int) -> FoundParts:
    """The parts that are in memory in this state. Whatever it reads, the spans fit the arena and the rows."""
    return FoundParts(
        *_find_parts(
            arena.entries, arena.extents, rows, state, arena.data_address, arena.granule_bytes, arena.num_granules
        )
    )


def stored_parents(entries: Records, rows: Records) -> Int64Array:
    """The key that each row's part was written behind, or its own key if it began a chain."""
    parts = entries.take(rows["slot"], mode="clip")
    return np.where(parts["flags"] & HAS_PARENT, parts["parent_key"], parts["key"])


def compile_lookup() -> None:
    _find_parts(np.zeros(0, ENTRY), np.zeros(0, EXTENT), np.zeros(0, ROW), 0, 0, 0, 0)


@kernel
def _find_parts(
    entries: Records,
    extents: Records,
    rows: Records,
    state: int,
    data_address: int,
    granule_bytes: int,
    num_granules: int,
) -> tuple[BoolArray, NDArray[np.uint64], Int64Array]:
    found, first_extents = np.empty(len(rows), np.bool_), np.empty(len(rows), np.int32)
    checksums = np.empty(len(rows), np.uint64)
    for row in rows:
        prefetch(entries, row.slot)
    for index in range(len(rows)):
        row = rows[index]
        first_extents[index] = 0
        if 0 <= row.slot < len(entries):
            entry = entries[row.slot]
            if entry.generation == row.generation and entry.state == state and entry.num_bytes == row.num_bytes:
                first_extents[index], checksums[index] = entry.first_extent, entry.checksum
                prefetch(extents, entry.first_extent)
    max_spans = 0
    for first_extent in first_extents:
        max_spans += chain_length(extents, i64(first_extent), num_granules)[0]

    spans = np.empty((max_spans, 2), np.int64)
    num_found = num_spans = 0
    for index in range(len(rows)):
        extent, left_bytes, first_span = i64(first_extents[index]), i64(rows[index].num_bytes), num_spans
        while left_bytes and 0 < extent < len(extents) and num_spans < max_spans:
            start, length = i64(extents[extent].start), i64(extents[extent].length)
            if start < 0 or length <= 0 or start + length > num_granules:
                break
            spans[num_spans, 0] = data_address + start * granule_bytes
            spans[num_spans, 1] = min(left_bytes, length * granule_bytes)
            left_bytes -= spans[num_spans, 1]
            num_spans += 1
            extent = i64(extents[extent].next)
        found[index] = left_bytes == 0 and num_spans > first_span
        if found[index]:
            checksums[num_found] = checksums[index]
            num_found += 1
            if state == STORED and not extents[first_extents[index]].was_read:
                extents[first_extents[index]].was_read = 1
        else:
            num_spans = first_span
    return found, checksums[:num_found], spans[:num_spans]
