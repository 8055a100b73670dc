"""The results of `get_cache_meta` and `get_cache_meta_detail`."""

import json

from kvcluster._client.stub.locations import STORAGE_TYPE, PartUri
from kvcluster._core.errors import ClientErrorCode
from kvcluster._core.types import CacheLocationDetail, CacheLocationStatus, CacheMetaDetailItem, Int64Array, Metas
from kvcluster._protocol import messages as m

_PREVIOUS_KEY_PROPERTY = "BP#prev_key"


def detail_items(instance: m.Registration, keys: Int64Array, blocks: m.InspectedBlocks) -> list[CacheMetaDetailItem]:
    items = []
    for position, locations in blocks:
        key = int(keys[position])
        previous = "" if not locations or locations[0].previous_key is None else str(locations[0].previous_key)
        details = [_detail(instance, key, location) for location in locations]
        items.append(
            CacheMetaDetailItem(
                error_code=ClientErrorCode.ER_OK,
                error_message="",
                request_index=position,
                block_key=key,
                prev_block_key=previous,
                properties={_PREVIOUS_KEY_PROPERTY: previous} if locations else {},
                locations=details or [CacheLocationDetail("", CacheLocationStatus.CLS_NOT_FOUND, "", 0, 0, [])],
            )
        )
    return items


def metas_of(items: list[CacheMetaDetailItem]) -> Metas:
    firsts = [item.locations[0] for item in items]
    texts = [json.dumps({"id": each.location_id, "status": each.status.name}, separators=(",", ":")) for each in firsts]
    return Metas([location.location_specs for location in firsts], texts)


def _detail(instance: m.Registration, key: int, location: m.InspectedLocation) -> CacheLocationDetail:
    sizes = instance.definition.specs
    specs = [
        PartUri(location.pool_id, instance.uid, key, spec, location.generation, slot, sizes[spec][1])
        for spec, slot in sorted(location.parts)
    ]
    return CacheLocationDetail(
        location_id=f"{location.generation:016x}",
        status=CacheLocationStatus.CLS_SERVING if location.is_serving else CacheLocationStatus.CLS_WRITING,
        storage_type=STORAGE_TYPE,
        spec_size=len(specs),
        create_time=location.created_us,
        location_specs=[spec.location_spec(instance) for spec in specs],
    )
