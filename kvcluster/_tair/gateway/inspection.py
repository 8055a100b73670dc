"""The replies to `GetCacheMeta` and `GetCacheMetaDetail`: what a `Stub` returns, with files in place of pools."""

from kvcluster._client.stub.inspection import detail_items, metas_of
from kvcluster._core.types import CacheMetaDetailItem, Int64Array
from kvcluster._protocol import messages as m
from kvcluster._protocol.messages import array
from kvcluster._tair import messages as f
from kvcluster._tair.gateway.calls import Fields
from kvcluster._tair.gateway.locations import FileLocations


def meta_fields(instance: m.Registration, keys: Int64Array, reply: f.InspectedFiles) -> Fields:
    metas = metas_of(detail_items(instance, keys, reply.blocks)).metas
    return {"locations": [locations[0] for locations in _locations_by_block(instance, reply)], "metas": metas}


def detail_fields(instance: m.Registration, keys: Int64Array, reply: f.InspectedFiles) -> Fields:
    return {"items": list(map(_item, detail_items(instance, keys, reply.blocks), _locations_by_block(instance, reply)))}


def _locations_by_block(instance: m.Registration, reply: f.InspectedFiles) -> list[list[Fields]]:
    """A block that is not found has one empty location."""
    files, places = FileLocations(instance.definition, reply.storages), array(reply.places, f.PLACE).tolist()
    return [
        [files.of_block([places[row] for _, row in sorted(each.parts)]) for each in locations] or [files.of_block(())]
        for _, locations in reply.blocks
    ]


def _item(item: CacheMetaDetailItem, locations: list[Fields]) -> Fields:
    return {
        "request_index": item.request_index,
        "block_key": item.block_key,
        "prev_block_key": item.prev_block_key,
        "properties": item.properties,
        "locations": [
            location | {"location_id": detail.location_id, "status": detail.status, "create_time": detail.create_time}
            for location, detail in zip(locations, item.locations, strict=True)
        ],
        "status": {"code": "OK"},
    }
