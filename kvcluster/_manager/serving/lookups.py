"""Queries and inspection."""

from collections.abc import Callable

import numpy as np

from kvcluster._core import limits, masks
from kvcluster._core.errors import KVClusterError, invalid_argument
from kvcluster._core.types import Int32Array, Int64Array, QueryType
from kvcluster._index.table import previous_key
from kvcluster._manager.catalog import ListedInstance
from kvcluster._manager.index import Index
from kvcluster._manager.pools.connections import PoolConnections
from kvcluster._manager.serving.backends import Backends
from kvcluster._manager.tasks import Task
from kvcluster._manager.telemetry.recorder import Recorder
from kvcluster._net.interfaces import Channel
from kvcluster._protocol import messages as m
from kvcluster._protocol.messages import blob

_PREFIX_MATCH, _WINDOW = int(QueryType.QT_PREFIX_MATCH), int(QueryType.QT_REVERSE_ROLL_SW_MATCH)
_SUPPORTED = frozenset((int(QueryType.QT_BATCH_GET), _PREFIX_MATCH, _WINDOW))
NOTHING_SKIPPED = np.zeros(0, np.bool_)
_INSPECTION_SLICE_KEYS = 128


class Lookups:
    """Answers queries about the blocks in pools."""

    def __init__(self, index: Index, pools: PoolConnections, recorder: Recorder, epoch: int) -> None:
        self._index, self._pools, self._recorder, self._epoch = index, pools, recorder, epoch

    def answer(self, channel: Channel, request: m.Query, started_s: float) -> None:
        """The reply leaves first, so its client waits neither for the policy nor for the event."""
        instance, keys = self._index.catalog.target(request)
        chain, num_hits, rows, hits = look_up(self._index, request, instance, keys)
        if rows is None:
            reply: m.Message = m.Count(epoch=self._epoch, count=num_hits)
        else:
            reply = self._pools.located(request.pools_version, rows, num_hits, hits)
        channel.send(reply)
        self._recorder.served(request, reply, started_s)
        self._index.note_uses(chain)


def look_up(
    index: Index, request: m.Query, instance: ListedInstance, keys: Int64Array
) -> tuple[Int32Array, int, m.Blob | None, m.Blob]:
    """Returns the blocks to pass to `Index.note_uses`, the number of hits, their rows if wanted, and which keys hit."""
    query_type = request.query_type or instance.definition.default_query_type
    if query_type not in _SUPPORTED:
        raise KVClusterError(
            f"query type {query_type} is not supported" if query_type else "the query type is unspecified"
        )
    if query_type == _WINDOW and not 0 < request.window <= len(keys):
        raise invalid_argument(f"sw_size must be from 1 to the number of keys ({len(keys)}), got {request.window}")
    skipped = NOTHING_SKIPPED
    if request.mask and query_type == _PREFIX_MATCH:
        skipped = masks.selected(request.mask, len(keys))
    min_specs = instance.num_specs if request.needs_every_spec else 1
    window = request.window if query_type == _WINDOW else 0
    chain, num_hits = index.match(instance.number, keys, query_type, skipped, window, min_specs)
    if request.specs is None:
        return chain, num_hits, None, m.NO_BYTES

    specs = instance.spec_numbers(request.specs)
    # Only a prefix match leaves out its misses. Otherwise the caller spells out every spec of each.
    check_num_parts((num_hits if query_type == _PREFIX_MATCH else len(keys)) * len(specs))
    hits = m.NO_BYTES if query_type == _PREFIX_MATCH else blob(chain != 0)
    return chain, num_hits, blob(index.locate(chain, skipped, specs)), hits


def inspect(
    index: Index, request: m.Inspect, locations: Callable[[int], list[m.InspectedLocation]]
) -> Task[m.Inspected]:
    instance, keys = index.catalog.target(request)
    positions = np.flatnonzero(~masks.selected(request.mask, len(keys)))
    check_num_parts(len(positions) * instance.num_specs)
    found: list[tuple[int, list[m.InspectedLocation]]] = []
    for start in range(0, len(positions), _INSPECTION_SLICE_KEYS):
        if start:
            yield None
        some = positions[start : start + _INSPECTION_SLICE_KEYS]
        found += zip(some.tolist(), map(locations, index.find(instance, keys[some]).tolist()), strict=True)
    return m.Inspected(blocks=found)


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
