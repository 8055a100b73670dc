"""Queries and inspection."""

from collections.abc import Callable

import numpy as np

from kvcluster._core import limits, masks
from kvcluster._core.errors import ClientErrorCode, KVClusterError, invalid_argument
from kvcluster._core.types import Int32Array, Int64Array, QueryType
from kvcluster._index.table import previous_key
from kvcluster._manager.catalog import Catalog, ListedInstance
from kvcluster._manager.context import Context
from kvcluster._manager.index import Index
from kvcluster._manager.serving.holders import Holders
from kvcluster._manager.tasks import Task
from kvcluster._net.interfaces import Channel
from kvcluster._protocol import messages as m
from kvcluster._protocol.messages import array, blob

_PREFIX_MATCH, _WINDOW = int(QueryType.QT_PREFIX_MATCH), int(QueryType.QT_REVERSE_ROLL_SW_MATCH)
_SUPPORTED = frozenset((int(QueryType.QT_BATCH_GET), _PREFIX_MATCH, _WINDOW))
_NOTHING_SKIPPED = np.zeros(0, np.bool_)
_INSPECTION_SLICE_KEYS = 128


def listed_instance(catalog: Catalog, uid: int) -> ListedInstance:
    instance = catalog.by_uid.get(uid)
    if instance is None:
        raise KVClusterError("the instance has been removed", ClientErrorCode.ER_SERVICE_INSTANCE_NOT_EXIST)
    return instance


def check_num_parts(num_parts: int) -> None:
    if num_parts > limits.MAX_PARTS_PER_CALL:
        raise invalid_argument(f"a call is limited to {limits.MAX_PARTS_PER_CALL} keys times specs, got {num_parts}")


def target(catalog: Catalog, request: m.KeysRequest) -> tuple[ListedInstance, Int64Array]:
    """The instance and the keys that a request is about."""
    instance = listed_instance(catalog, request.uid)
    instance.is_used = True
    keys = array(request.keys, np.int64)
    if len(keys) > limits.MAX_KEYS_PER_CALL:
        raise invalid_argument(f"a call is limited to {limits.MAX_KEYS_PER_CALL} keys, got {len(keys)}")
    if not request.keys and request.num_tokens <= 0:
        raise invalid_argument("keys and tokens are both empty")
    return instance, keys


class Lookups:
    def __init__(self, context: Context, index: Index | None = None, holders: Holders | None = None) -> None:
        self._index, self._epoch = index or context.index, context.epoch
        self._links, self._recorder, self._now_s = context.links, context.recorder, context.reactor.now_s
        self._holders: Holders = holders or context.links

    def answer(self, channel: Channel, request: m.Query) -> None:
        """The reply leaves first, so its client waits neither for the policy nor for the event."""
        started_s = self._now_s()
        instance, keys = target(self._index.catalog, request)
        reply, chain = self._match(request, instance, keys)
        channel.send(reply)
        self._recorder.served(request, reply, started_s)
        self._index.note_uses(chain)

    def query(self, request: m.Query, instance: ListedInstance, keys: Int64Array) -> m.Count | m.Located:
        reply, chain = self._match(request, instance, keys)
        self._index.note_uses(chain)
        return reply

    def _match(
        self, request: m.Query, instance: ListedInstance, keys: Int64Array
    ) -> tuple[m.Count | m.Located, Int32Array]:
        query_type = request.query_type or instance.definition.default_query_type
        if query_type not in _SUPPORTED:
            raise KVClusterError(
                f"query type {query_type} is not supported" if query_type else "the query type is unspecified"
            )
        if query_type == _WINDOW and not 0 < request.window <= len(keys):
            raise invalid_argument(f"sw_size must be from 1 to the number of keys ({len(keys)}), got {request.window}")
        skipped = _NOTHING_SKIPPED
        if request.mask and query_type == _PREFIX_MATCH:
            skipped = masks.selected(request.mask, len(keys))
        min_specs = instance.num_specs if request.needs_every_spec else 1
        window = request.window if query_type == _WINDOW else 0
        chain, num_hits = self._index.match(instance, keys, query_type, skipped, window, min_specs)
        if request.specs is None:
            return m.Count(epoch=self._epoch, count=num_hits), chain

        specs, links = instance.spec_numbers(request.specs), self._links
        # Only a prefix match leaves out its misses. Otherwise the caller spells out every spec of each.
        check_num_parts((num_hits if query_type == _PREFIX_MATCH else len(keys)) * len(specs))
        rows = blob(self._index.locate(chain, skipped, specs))
        pools = None if request.pools_version == links.version else links.addresses
        hits = m.NO_BYTES if query_type == _PREFIX_MATCH else blob(chain != 0)
        return m.Located(
            epoch=self._epoch, count=num_hits, rows=rows, pools_version=links.version, pools=pools, hits=hits
        ), chain

    def inspect(
        self,
        request: m.Inspect,
        instance: ListedInstance,
        keys: Int64Array,
        locations: Callable[[int], list[m.InspectedLocation]] | None = None,
    ) -> Task[m.Inspected]:
        positions = np.flatnonzero(~masks.selected(request.mask, len(keys)))
        check_num_parts(len(positions) * instance.num_specs)
        found: list[tuple[int, list[m.InspectedLocation]]] = []
        for start in range(0, len(positions), _INSPECTION_SLICE_KEYS):
            if start:
                yield None
            some = positions[start : start + _INSPECTION_SLICE_KEYS]
            blocks = self._index.find(instance, keys[some])
            found += zip(some.tolist(), map(locations or self.locations, blocks.tolist()), strict=True)
        return m.Inspected(epoch=self._epoch, blocks=found)

    def locations(self, block: int) -> list[m.InspectedLocation]:
        table = self._index.table
        locations: dict[int, m.InspectedLocation] = {}
        part = int(table.tree.blocks["first_part"][block])
        while part:
            generation, created_us, following, slot, spec, pool, serves, *_ = table.parts[part].item()
            if not table.parts["is_held_back"][part]:
                if generation not in locations:
                    pool_id, previous = self._holders.by_number[pool].pool_id, previous_key(table, block, part)
                    locations[generation] = m.InspectedLocation(generation, serves, created_us, previous, pool_id, [])
                locations[generation].parts.append((spec, slot))
            part = following
        return [locations[generation] for generation in sorted(locations)]
