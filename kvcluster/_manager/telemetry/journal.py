"""The queries that have been answered since the last event of another kind, in arrays that kernels can add to."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcluster._core import limits
from kvcluster._core.kernels import i64, kernel, subroutine
from kvcluster._core.types import Int32Array, Int64Array, QueryType, Records
from kvcluster._protocol.query_rows import QUERY_ROW

Bytes = NDArray[np.uint8]
# Stands for None in `num_matched` and `num_loaded`, and for the duration of a query that was part of a put.
UNKNOWN = -1
_PREFIX_MATCH = int(QueryType.QT_PREFIX_MATCH)
# The journal is full at any of these. It has room for twice as much, so that the step can end its round.
_MAX_QUERIES = 256
_MAX_KEYS = 1 << 15
_MAX_EXTRA_BYTES = 1 << 16
_LARGEST_EXTRA_BYTES = limits.MAX_KEYS_PER_CALL + 2 * limits.MAX_SPECS + 4 * limits.MAX_TRACE_ID_CHARS
_USED = np.dtype([("num_queries", "i8"), ("num_keys", "i8"), ("num_extra_bytes", "i8")])
# One instance's queries. Repeats are left out of the counts.
_SUM = np.dtype(
    [
        ("uid", "i8"),
        ("names_specs", "?"),
        ("num_queries", "i8"),
        ("num_tokens", "f8"),
        ("num_hits", "i8"),
        ("num_masked", "i8"),
    ]
)


class Journal(NamedTuple):
    used: Records
    queries: Records
    keys: Int64Array
    extras: Bytes
    sums: Records
    # The histogram of the queries' durations: the bounds, a count for each bucket, and the sum. `clear` leaves it.
    bounds_s: NDArray[np.float64]
    buckets: Int64Array
    total_s: NDArray[np.float64]


def new_journal(bounds_s: tuple[float, ...]) -> Journal:
    return Journal(
        used=np.zeros(1, _USED),
        queries=np.zeros(2 * _MAX_QUERIES, QUERY_ROW),
        keys=np.zeros(2 * _MAX_KEYS + limits.MAX_KEYS_PER_CALL, np.int64),
        extras=np.zeros(2 * _MAX_EXTRA_BYTES + _LARGEST_EXTRA_BYTES, np.uint8),
        sums=np.zeros(2 * _MAX_QUERIES, _SUM),
        bounds_s=np.array(bounds_s),
        buckets=np.zeros(len(bounds_s) + 1, np.int64),
        total_s=np.zeros(1),
    )


@subroutine
def _is_under(journal: Journal, times: int) -> bool:
    used = journal.used[0]
    is_few = used.num_queries < times * _MAX_QUERIES
    return bool(is_few and used.num_keys < times * _MAX_KEYS and used.num_extra_bytes < times * _MAX_EXTRA_BYTES)


@subroutine
def is_full(journal: Journal) -> bool:
    return not _is_under(journal, 1)


@subroutine
def has_room(journal: Journal) -> bool:
    """Whether one more query of any size fits."""
    return _is_under(journal, 2)


@subroutine
def _add_extra(journal: Journal, byte: int) -> None:
    journal.extras[journal.used[0].num_extra_bytes] = byte
    journal.used[0].num_extra_bytes += 1


@kernel
def add_query(
    journal: Journal,
    wall_s: float,
    duration_s: float,
    uid: int,
    block_size: int,
    query_type: int,
    window: int,
    num_tokens: int,
    offset: int,
    num_hits: int,
    is_repeat: bool,
    num_matched: int,
    num_loaded: int,
    keys: Int64Array,
    mask: Bytes,
    specs: Int32Array,
    trace_id: Bytes,
) -> bool:
    """Add a query to a journal that has room, and return whether it is full. `Query` explains the arguments.

    Its mask is `offset` or `mask`, of at most as many as the keys. `specs` is empty if it names all or none.
    """
    used = journal.used[0]
    query = journal.queries[used.num_queries]
    query.first_key, query.first_extra = used.num_keys, used.num_extra_bytes
    for position in range(len(keys)):
        journal.keys[query.first_key + position] = keys[position]
    used.num_queries += 1
    used.num_keys += len(keys)
    num_masked = offset
    for byte in mask:
        _add_extra(journal, i64(byte))
        num_masked += byte != 0
    for spec in specs:
        _add_extra(journal, i64(spec) & 0xFF)
        _add_extra(journal, i64(spec) >> 8)
    for byte in trace_id:
        _add_extra(journal, i64(byte))

    query.num_masked = num_masked if query_type == _PREFIX_MATCH else 0
    query.num_hits = num_hits if num_loaded == UNKNOWN else min(num_hits, num_loaded)
    # A `get` that finds more than its `match` did belongs to a later request.
    follows_match = num_matched != UNKNOWN and (not query.num_hits or query.num_masked + query.num_hits <= num_matched)
    query.is_repeat = is_repeat or follows_match
    query.wall_s, query.uid, query.block_size, query.num_tokens = wall_s, uid, block_size, num_tokens
    query.query_type, query.window, query.offset, query.num_keys = query_type, window, offset, len(keys)
    query.num_mask_bytes, query.num_specs, query.num_trace_bytes = len(mask), len(specs), len(trace_id)

    if duration_s != UNKNOWN:
        bucket = 0
        while bucket < len(journal.bounds_s) and journal.bounds_s[bucket] < duration_s:
            bucket += 1
        journal.buckets[bucket] += 1
        journal.total_s[0] += duration_s
    return is_full(journal)


@kernel
def clear(journal: Journal) -> tuple[int, int, int, int]:
    """Add the queries up by instance into `sums`, which their `source` then points to, and start afresh.

    Returns how much of `sums`, `queries`, `keys` and `extras` is filled. That stays until the next query is added.
    """
    used, num_sums = journal.used[0], 0
    for query in journal.queries[: used.num_queries]:
        query.source = 0
        while query.source < num_sums and journal.sums[query.source].uid != query.uid:
            query.source += 1
        total = journal.sums[query.source]
        if query.source == num_sums:
            num_sums += 1
            total.uid, total.names_specs = query.uid, False
            total.num_queries = total.num_tokens = total.num_hits = total.num_masked = 0
        total.names_specs |= query.num_specs > 0
        if not query.is_repeat:
            total.num_queries += 1
            total.num_tokens += max(float(query.num_tokens), float(query.num_keys) * query.block_size)
            total.num_hits += query.num_hits
            total.num_masked += query.num_masked
    sizes = num_sums, used.num_queries, used.num_keys, used.num_extra_bytes
    used.num_queries = used.num_keys = used.num_extra_bytes = 0
    return sizes
