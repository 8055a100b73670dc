"""Dividing frees and grants among their pools. With numpy's calls that took longer than the index's work for a put."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from kvcluster._core.kernels import i64, kernel
from kvcluster._core.records import ENTRY, ROW
from kvcluster._core.types import Int64Array, Records

_NO_ROWS, _NO_ENTRIES = np.empty(0, ROW), np.empty(0, ENTRY)


def divide(frees: list[Records], rows: Records | None, entries: Records | None) -> Iterator[tuple[int, Any, Any]]:
    """Each pool's number, with the bytes of its freed rows and of its entries. `rows` say where the entries go."""
    freed = frees[0] if len(frees) == 1 else np.frombuffer(bytearray().join([each.tobytes() for each in frees]), ROW)
    if rows is None or entries is None:
        rows, entries = _NO_ROWS, _NO_ENTRIES
    freed, granted, shares = sort_by_pool(*map(np.ascontiguousarray, (freed, rows, entries)))
    freed_bytes, granted_bytes, free_start, grant_start = freed.data, granted.data, 0, 0
    for pool, free_stop, grant_stop in shares.tolist():
        yield pool, freed_bytes[free_start:free_stop], granted_bytes[grant_start:grant_stop]
        free_start, grant_start = free_stop, grant_stop


@kernel
def sort_by_pool(freed: Records, rows: Records, entries: Records) -> tuple[Records, Records, Int64Array]:
    """The bytes of the frees and of the grants, and for each pool that has any: its number, and where both end."""
    num_pools = 0
    for each in (freed, rows):
        for row in each:
            num_pools = max(num_pools, i64(row.pool) + 1)
    # First how many frees and grants each pool has, and then where the next of them go.
    free_at, grant_at = np.zeros(num_pools, np.int64), np.zeros(num_pools, np.int64)
    for row in freed:
        free_at[row.pool] += 1
    for row in rows:
        grant_at[row.pool] += 1
    shares, num_shares, num_frees, num_grants = np.empty((num_pools, 3), np.int64), 0, 0, 0
    for pool in range(num_pools):
        if free_at[pool] or grant_at[pool]:
            free_at[pool], num_frees = num_frees, num_frees + free_at[pool]
            grant_at[pool], num_grants = num_grants, num_grants + grant_at[pool]
            share = shares[num_shares]
            share[0], share[1], share[2] = pool, num_frees * freed.itemsize, num_grants * entries.itemsize
            num_shares += 1
    sorted_frees, sorted_grants = np.empty_like(freed), np.empty_like(entries)
    for row in freed:
        sorted_frees[free_at[row.pool]] = row
        free_at[row.pool] += 1
    for number in range(len(rows)):
        sorted_grants[grant_at[rows[number].pool]] = entries[number]
        grant_at[rows[number].pool] += 1
    return sorted_frees.view(np.uint8), sorted_grants.view(np.uint8), shares[:num_shares]
