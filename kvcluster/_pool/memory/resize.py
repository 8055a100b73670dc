"""Carrying a pool's parts over to an arena of another size. Parts keep their slots, which the disk tier refers to."""

import numpy as np

from kvcluster._arena.arena import Arena
from kvcluster._arena.checksum import copy_parts
from kvcluster._arena.lookup import find_parts
from kvcluster._core.records import STORED
from kvcluster._pool.memory.directory import Directory, rows_of
from kvcluster._pool.memory.prefixes import best_first

_PARTS_PER_COPY = 1 << 16


def carry_over(old: Arena, new: Arena, has_disk: bool) -> bool:
    """Fill an empty arena from one that no pool serves. False if there is no memory for its directory."""
    Directory(old, has_disk)  # Frees whatever the last owner left unfinished.
    parts = old.entries[old.entries["state"] >= STORED]
    residents = parts[parts["first_extent"] != 0]
    were_read = old.extents["was_read"][residents["first_extent"]]
    lengths = -(-residents["num_bytes"].astype(np.int64) // new.granule_bytes)
    chosen = np.arange(len(residents))
    if lengths.sum() > new.num_granules:
        # Parts that have been read go first, then the newest.
        chosen = best_first(residents, residents["generation"] | (were_read != 0).astype(np.int64) << 62)
        chosen = chosen[lengths[chosen].cumsum() <= new.num_granules]
    kept, lengths = residents[chosen], lengths[chosen]
    if not new.grow(int(parts["slot"].max(initial=-1)) + 1, len(kept) + 1):
        return False

    starts, extents = lengths.cumsum() - lengths, new.extents[1 : len(kept) + 1]
    extents["start"], extents["length"], extents["was_read"] = starts, lengths, were_read[chosen]
    targets = np.column_stack((new.data_address + starts * new.granule_bytes, kept["num_bytes"]))
    for first in range(0, len(kept), _PARTS_PER_COPY):
        rows = rows_of(kept[first : first + _PARTS_PER_COPY])
        found, _, sources = find_parts(old, rows, STORED)
        copy_parts(rows[found], 0, sources, targets[first : first + _PARTS_PER_COPY][found])
    if has_disk:
        # The disk tier drops those that turn out to be in neither place.
        parts["first_extent"] = 0
        new.entries[parts["slot"]] = parts
    kept["first_extent"] = np.arange(1, len(kept) + 1)
    new.entries[kept["slot"]] = kept
    new.header["epoch"] = old.header["epoch"]
    return True
