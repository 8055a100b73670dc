"""The replies to `GetCacheMeta` and `GetCacheMetaDetail`."""

from dataclasses import replace
from functools import cache

from kvcluster._client.stub.inspection import detail_items, metas_of
from kvcluster._core.types import CacheLocationDetail, CacheMetaDetailItem, Int64Array, LocationSpec
from kvcluster._protocol import messages as m
from kvcluster._protocol.messages import array
from kvcluster._tair import messages as f
from kvcluster._tair.gateway.calls import Fields
from kvcluster._tair.gateway.locations import storage_type
from kvcluster._tair.storage.paths import uri, uri_prefixes


def meta_fields(instance: m.Registration, keys: Int64Array, reply: f.InspectedFiles) -> Fields:
    items = _items(instance, keys, reply)
    return {"locations": [_location(item.locations[0]) for item in items], "metas": metas_of(items).metas}


def detail_fields(instance: m.Registration, keys: Int64Array, reply: f.InspectedFiles) -> Fields:
    return {"items": [_item(item) for item in _items(instance, keys, reply)]}


def _items(instance: m.Registration, keys: Int64Array, reply: f.InspectedFiles) -> list[CacheMetaDetailItem]:
    """What a `Stub` makes of the same blocks, with files in place of pools."""
    specs, places = instance.definition.specs, array(reply.places, f.PLACE).tolist()
    prefixes_in = cache(lambda storage: uri_prefixes(reply.storages[storage], instance.definition))
    items = detail_items(instance, keys, m.Inspected(epoch=reply.epoch, blocks=reply.blocks))
    for item, (_, locations) in zip(items, reply.blocks, strict=True):
        for number, location in enumerate(locations):
            rows = [places[row] for _, row in sorted(location.parts)]
            files = [
                LocationSpec(specs[spec][0], uri(prefixes_in(storage)[spec], key, tag, blkid, specs[spec][1]))
                for key, tag, _, blkid, spec, storage in rows
            ]
            kind = storage_type(reply.storages[rows[0][-1]])
            item.locations[number] = replace(item.locations[number], storage_type=kind, location_specs=files)
    return items


def _item(item: CacheMetaDetailItem) -> Fields:
    return {
        "request_index": item.request_index,
        "block_key": item.block_key,
        "prev_block_key": item.prev_block_key,
        "properties": item.properties,
        "locations": [
            _location(each) | {"location_id": each.location_id, "status": each.status, "create_time": each.create_time}
            for each in item.locations
        ],
        "status": {"code": "OK"},
    }


def _location(detail: CacheLocationDetail) -> Fields:
    specs = [{"name": spec.spec_name, "uri": spec.uri} for spec in detail.location_specs]
    return {"type": detail.storage_type or "ST_UNSPECIFIED", "spec_size": len(specs), "location_specs": specs}
