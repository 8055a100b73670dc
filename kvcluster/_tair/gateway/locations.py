"""Blocks in shared files as the protocol's `CacheLocation`s."""

from collections.abc import Sequence
from functools import cache

from kvcluster._core.definition import InstanceDefinition
from kvcluster._core.settings.shared_files import Storage
from kvcluster._core.types import Records
from kvcluster._tair.gateway.calls import Fields
from kvcluster._tair.storage.paths import uri, uri_prefixes


class FileLocations:
    """Makes one instance's locations. Each has all of its fields, so it is ready for JSON as well as for protobuf."""

    def __init__(self, definition: InstanceDefinition, storages: Sequence[Storage]) -> None:
        self._specs, self._storages = definition.specs, storages
        self._prefixes_in = cache(lambda storage: uri_prefixes(storages[storage], definition))

    def at(self, places: Records, positions: Sequence[int]) -> list[Fields]:
        """The location of the block at each position of a request."""
        by_position: dict[int, list[tuple[int, ...]]] = {}
        for position, place in zip(places["position"].tolist(), places.tolist(), strict=True):
            by_position.setdefault(position, []).append(place)
        return [self.of_block(by_position.get(position, ())) for position in positions]

    def of_block(self, places: Sequence[tuple[int, ...]]) -> Fields:
        """One location from its `PLACE` records, which are all in the same storage."""
        specs, kind = [], "unspecified"
        for file_key, file_tag, _, blkid, spec, storage in places:
            (name, num_bytes), kind = self._specs[spec], self._storages[storage].kind
            prefix = self._prefixes_in(storage)[spec]
            specs.append({"name": name, "uri": uri(prefix, file_key, file_tag, blkid, num_bytes)})
        return {"type": f"ST_{kind.upper()}", "spec_size": len(specs), "location_specs": specs}

    def of_miss(self, wanted_specs: Sequence[int]) -> Fields:
        """What a batch query returns for a miss: the names of the specs, with empty URIs."""
        specs = [{"name": self._specs[spec][0], "uri": ""} for spec in wanted_specs]
        return {"type": "ST_UNSPECIFIED", "spec_size": len(specs), "location_specs": specs}
