"""Queries and inspection."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kvcluster._core import limits, masks
from kvcluster._core.definition import max_hit_parts
from kvcluster._core.errors import KVClusterError, invalid_argument
from kvcluster._core.records import NO_POOL
from kvcluster._core.types import BoolArray, Int32Array, Int64Array, QueryType, Records
from kvcluster._index.queries import SLICE_KEYS, SLICE_PARTS
from kvcluster._index.table import previous_key
from kvcluster._manager.catalog import ListedInstance
from kvcluster._manager.index import Index
from kvcluster._manager.pools.connections import PoolConnections
from kvcluster._manager.serving.backends import Backends
from kvcluster._manager.serving.replies import Replies
from kvcluster._manager.tasks import Task
from kvcluster._manager.telemetry.recorder import Recorder
from kvcluster._net.interfaces import Channel
from kvcluster._protocol import messages as m
from kvcluster._protocol.codec import encoder

_BATCH_GET, _PREFIX_MATCH = int(QueryType.QT_BATCH_GET), int(QueryType.QT_PREFIX_MATCH)
_WINDOW = int(QueryType.QT_REVERSE_ROLL_SW_MATCH)
_SUPPORTED = frozenset((_BATCH_GET, _PREFIX_MATCH, _WINDOW))
NOTHING_SKIPPED = np.zeros(0, np.bool_)
_INSPECTION_SLICE_PARTS = 128
# How MessagePack begins a long array.
_ARRAY_HEAD = b"\xdd"
# Each may hold 16 MiB of rows. Further ones wait after their first slice.
_MAX_SLICED_LOOKUPS = 16


class Found(NamedTuple):
    """`rows` is None if only the count was asked for. The rest is as in `Located`."""

    num_hits: int
    rows: m.Blob | None
    hits: m.Blob
    num_unrestorable: int = 0


class Lookups:
    """Answers the queries about blocks in pools that the compiled step has left. `on_answered` gets their instances."""

    def __init__(
        self,
        index: Index,
        pools: PoolConnections,
        replies: Replies,
        recorder: Recorder,
        on_answered: Callable[[ListedInstance], None],
    ) -> None:
        self._index, self._pools, self._replies = index, pools, replies
        self._recorder, self._on_answered = recorder, on_answered
        self._num_sliced = 0

    def answer(self, channel: Channel, request: m.Query, started_s: float) -> None:
        task = self._answer(request, started_s)
        try:
            next(task)
        except StopIteration as end:
            self._replies.send(None, channel, end.value)
        else:
            self._replies.send_after(None, channel, self._in_turn(task))

    def _in_turn(self, task: Task[m.Message]) -> Task[m.Message]:
        yield lambda: self._num_sliced < _MAX_SLICED_LOOKUPS
        self._num_sliced += 1
        try:
            return (yield from task)
        finally:
            self._num_sliced -= 1

    def _answer(self, request: m.Query, started_s: float) -> Task[m.Message]:
        pools = self._pools
        num_hits, rows, hits, num_unrestorable = yield from look_up(
            self._index, request, lambda: pools.version, lambda: pools.number_on_node.get(request.node_id, NO_POOL)
        )
        reply: m.Message = m.Count(count=num_hits, num_unrestorable=num_unrestorable)
        if rows is not None:
            reply = pools.located(request.pools_version, rows, num_hits, hits)
            reply.num_unrestorable = num_unrestorable
        self._recorder.served(request, reply, started_s)
        self._on_answered(self._index.catalog.with_uid(request.uid))
        return reply


def look_up(
    index: Index,
    request: m.Query,
    version: Callable[[], int],
    reader_pool: Callable[[], int] = lambda: NO_POOL,
    describe: Callable[[Records], Records] = lambda rows: rows,
) -> Task[Found]:
    """Answer a query a slice at a time, and tell the policy. `describe` turns a slice's rows into the reply's records.

    Blocks may come and go between slices, as they may before the client reads them. But the pools' numbers must mean
    the same in all rows, so the look-up begins again if their `version` changes.
    """
    while True:
        first_version, found = version(), None
        task = _Lookup(index, request, reader_pool(), describe).run()
        try:
            while version() == first_version:
                yield next(task)
        except StopIteration as end:
            found = end.value
        if isinstance(found, Found):
            return found


class _Lookup:
    def __init__(
        self, index: Index, request: m.Query, reader_pool: int, describe: Callable[[Records], Records]
    ) -> None:
        self._index, self._request, self._reader_pool, self._describe = index, request, reader_pool, describe
        self._instance, self._keys = instance, keys = index.catalog.target(request)
        self._type = query_type = request.query_type or instance.definition.default_query_type
        if query_type not in _SUPPORTED:
            raise KVClusterError(
                f"query type {query_type} is not supported" if query_type else "the query type is unspecified"
            )
        if query_type == _WINDOW and not 0 < request.window <= len(keys):
            raise invalid_argument(f"sw_size must be from 1 to the number of keys ({len(keys)}), got {request.window}")
        self._specs = None if request.specs is None else instance.spec_numbers(request.specs)
        # Only a prefix match leaves out its misses. Otherwise the caller spells out every spec of each.
        if self._specs is not None and query_type != _PREFIX_MATCH:
            check_num_parts(len(keys) * len(self._specs))
        self._min_specs = instance.num_specs if request.needs_every_spec else 1

    def run(self) -> Task[Found | None]:
        """Returns None if a block of the window or the prefix that it chose has gone since."""
        request, specs, num_keys, is_prefix = self._request, self._specs, len(self._keys), self._type == _PREFIX_MATCH
        if is_prefix and request.needs_every_spec and self._instance.definition.windows:
            return (yield from self._run_with_windows())
        first, stop = (yield from self._find_window()) if self._type == _WINDOW else (0, num_keys)
        all_skipped = masks.selected(request.mask, num_keys) if request.mask and is_prefix else NOTHING_SKIPPED
        is_hit = np.zeros(0 if is_prefix or specs is None else num_keys, np.bool_)
        # Finding a block's rows goes through all its parts, however few specs are asked for.
        step = SLICE_KEYS if specs is None else _keys_per_slice(self._instance)
        rows, num_hits = _Rows(0 if specs is None else (stop - first) * len(specs)), 0
        for start in range(first, stop, step):
            if start != first:
                yield from self._pause()
            end = min(stop, start + step)
            skipped = all_skipped[start:end]
            chain, num_new = self._match(start, end, _PREFIX_MATCH if is_prefix else _BATCH_GET, skipped)
            is_whole, num_hits = num_new + np.count_nonzero(skipped) == len(chain), num_hits + num_new
            if self._type == _WINDOW and not is_whole:
                return None
            if specs is not None:
                check_num_parts(num_hits * len(specs))
                located = self._index.locate(chain, skipped, specs, self._reader_pool)
                located["position"] += start
                rows.add(self._describe(located))
                if not is_prefix:
                    is_hit[start:end] = chain != 0
            self._index.note_uses(chain)
            if is_prefix and not is_whole:
                break
        return Found(num_hits, None if specs is None else rows.blob(), m.blob(is_hit))

    def _run_with_windows(self) -> Task[Found | None]:
        """Which parts a block gives depends on where the hit ends, so a second pass locates them."""
        index, instance, specs = self._index, self._instance, self._specs
        all_skipped = masks.selected(self._request.mask, len(self._keys))
        stop, num_shared = yield from find_restorable(index, instance, self._keys, all_skipped)
        num_hits = stop - int(np.count_nonzero(all_skipped[:stop]))
        num_rows = 0 if specs is None else max_hit_parts([instance.windows[spec] for spec in specs], num_hits)
        check_num_parts(num_rows)
        rows, step, first_end = _Rows(num_rows), _keys_per_slice(instance), 0
        for start in range(0, stop, step):
            if len(self._keys) > step:
                yield from self._pause()
            end = min(stop, start + step)
            keys, skipped = self._keys[start:end], all_skipped[start:end]
            chain, _, first_end = index.match_restorable(instance.number, keys, skipped, first_end)
            if len(chain) < len(keys) or end + first_end > stop:
                return None
            if specs is not None:
                located = index.locate(chain, skipped, specs, self._reader_pool, stop - start)
                located["position"] += start
                rows.add(self._describe(located))
            index.note_uses(chain)
        return Found(num_hits, None if specs is None else rows.blob(), m.NO_BYTES, num_shared - stop)

    def _find_window(self) -> Task[tuple[int, int]]:
        """The start and the end of the last run of `window` hits, or an empty range."""
        window, stop = self._request.window, len(self._keys)
        for end in range(stop, 0, -SLICE_KEYS):
            start = max(0, end - SLICE_KEYS)
            misses = start + np.flatnonzero(self._match(start, end, _BATCH_GET, NOTHING_SKIPPED)[0] == 0)
            # Between two of these there are only hits.
            edges = np.concatenate(([start - 1], misses, [stop]))
            if len(ends := edges[1:][np.diff(edges) > window]):
                return int(ends[-1]) - window, int(ends[-1])
            stop = int(edges[1])
            if start:
                yield from self._pause()
        return 0, 0

    def _match(self, start: int, end: int, query_type: int, skipped: BoolArray) -> tuple[Int32Array, int]:
        return self._index.match(self._instance.number, self._keys[start:end], query_type, skipped, self._min_specs)

    def _pause(self) -> Task[None]:
        yield None
        # If the instance has gone, its number may be another's by now.
        self._index.catalog.with_uid(self._request.uid)


def find_restorable(
    index: Index, instance: ListedInstance, keys: Int64Array, skipped: BoolArray
) -> Task[tuple[int, int]]:
    """The length of the longest restorable prefix, and of the longest that has every spec without a window."""
    step, stop, num_shared, first_end = _keys_per_slice(instance), 0, 0, 0
    for start in range(0, len(keys), step):
        if start:
            yield None
            index.catalog.with_uid(instance.uid)  # Once it has gone, its number may be another instance's.
        some = slice(start, start + step)
        chain, length, first_end = index.match_restorable(instance.number, keys[some], skipped[some], first_end)
        stop, num_shared = start + length if length else stop, start + len(chain)
        if len(chain) < step:
            break
    return stop, num_shared if instance.num_dense_specs else stop


def _keys_per_slice(instance: ListedInstance) -> int:
    return min(SLICE_KEYS, SLICE_PARTS // instance.num_specs)


class _Rows:
    """A reply's records. Each is written once, where it is sent from."""

    def __init__(self, max_records: int) -> None:
        self._max_records = min(max_records, limits.MAX_PARTS_PER_CALL)
        self._data, self._num_bytes = np.empty(0, np.uint8), 0

    def add(self, records: Records) -> None:
        if not len(self._data):
            self._data = np.empty(self._max_records * records.itemsize, np.uint8)
        self._data[self._num_bytes : self._num_bytes + records.nbytes] = records.view(np.uint8)
        self._num_bytes += records.nbytes

    def blob(self) -> m.Blob:
        return m.as_blob(self._data[: self._num_bytes])


def inspect(
    index: Index, request: m.Inspect, locations: Callable[[int], list[m.InspectedLocation]]
) -> Task[m.Inspected]:
    instance, keys = index.catalog.target(request)
    positions = np.flatnonzero(~masks.selected(request.mask, len(keys)))
    check_num_parts(len(positions) * instance.num_specs)
    encoded = bytearray(_ARRAY_HEAD + len(positions).to_bytes(4, "big"))
    step = max(1, _INSPECTION_SLICE_PARTS // instance.num_specs)
    for start in range(0, len(positions), step):
        if start:
            yield None
            index.catalog.with_uid(instance.uid)  # Once it has gone, its number may be another instance's.
        some = positions[start : start + step]
        for position, block in zip(some.tolist(), index.find(instance, keys[some]).tolist(), strict=True):
            encoded += encoder.encode((position, locations(block)))
    return m.Inspected(encoded_blocks=encoded)


def locations_of(index: Index, backends: Backends, block: int) -> list[m.InspectedLocation]:
    """A block's locations, from oldest to newest."""
    locations: dict[int, m.InspectedLocation] = {}
    for part in index.parts_of(block):
        generation, created_us, _, slot, spec, pool, serves, *_ = index.table.parts[part].item()
        if generation not in locations:
            pool_id, previous = backends.by_number[pool].pool_id, previous_key(index.table, block, part)
            locations[generation] = m.InspectedLocation(generation, serves, created_us, previous, pool_id, [])
        locations[generation].parts.append((spec, slot))
    return [locations[generation] for generation in sorted(locations)]


def check_num_parts(num_parts: int) -> None:
    if num_parts > limits.MAX_PARTS_PER_CALL:
        raise invalid_argument(f"a call is limited to {limits.MAX_PARTS_PER_CALL} keys times specs, got {num_parts}")
