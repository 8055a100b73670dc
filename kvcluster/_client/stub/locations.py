"""Locations as tair-kvcache shows them: spec names and URIs, built only when asked for."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self, overload
from urllib.parse import parse_qsl, quote, urlsplit

import numpy as np

from kvcluster._client.connection.pools import PoolList
from kvcluster._core.records import ROW
from kvcluster._core.types import Location, LocationSpec, Records
from kvcluster._protocol import messages as m
from kvcluster._protocol.messages import array

STORAGE_TYPE = "kvcluster"
_KEY_RANGE = 1 << 64


class PartUri(NamedTuple):
    """`kvcluster://POOL/INSTANCE/SPEC/KEY?size=...`, with the key in unsigned hexadecimal."""

    pool_id: str
    uid: int
    key: int
    spec: int
    generation: int
    slot: int
    size: int

    def location_spec(self, instance: m.Registration) -> LocationSpec:
        name, template = _template(instance, self.pool_id, self.spec, self.size)
        return LocationSpec(name, template % (self.key % _KEY_RANGE, self.generation, self.slot))

    @classmethod
    def parse(cls, uri: str) -> Self:
        try:
            parts = urlsplit(uri)
            key = int.from_bytes(int(parts.path.rpartition("/")[2], 16).to_bytes(8), signed=True)
            parsed = cls(parts.netloc, key=key, **{name: int(value) for name, value in parse_qsl(parts.query)})
            parsed.row(0)
            if parts.scheme == STORAGE_TYPE and parsed.size > 0 and 0 < parsed.uid < 1 << 63:
                return parsed
        except (ValueError, TypeError, OverflowError, AttributeError):
            pass
        raise ValueError(f"{uri!r:.200} is not the URI of a part in a pool")

    def row(self, pool_number: int) -> Records:
        return np.array([(self.key, self.generation, 0, self.slot, self.size, self.spec, pool_number)], ROW)


def _template(instance: m.Registration, pool_id: str, spec: int, size: int) -> tuple[str, str]:
    """A spec's name, and its URIs in one pool, with gaps for the key, the generation and the slot."""
    name = instance.definition.specs[spec][0]
    folder = f"{STORAGE_TYPE}://{pool_id}/{_segment(instance.definition.instance_id)}/{_segment(name)}"
    return name, f"{folder.replace('%', '%%')}/%x?size={size}&generation=%d&slot=%d&spec={spec}&uid={instance.uid}"


def _segment(name: str) -> str:
    return name.replace(".", "%2E") if name in (".", "..") else quote(name, safe="")


class Locations(Sequence[Location]):
    """A reply's locations. It compares equal to a list of the same ones.

    Entry i is that of the request's position `positions[i]`. A miss has the names of `specs`, with empty URIs.
    """

    def __init__(
        self,
        instance: m.Registration,
        pools: PoolList,
        reply: m.Located,
        positions: Sequence[int],
        specs: Sequence[int] = (),
    ) -> None:
        self._instance, self._pools, self._reply, self._specs = instance, pools, reply, specs
        self._positions, self._length = positions, len(positions)
        self._templates: dict[tuple[int, int], tuple[str, str]] = {}

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> Location: ...

    @overload
    def __getitem__(self, index: slice) -> list[Location]: ...

    def __getitem__(self, index: int | slice) -> Location | list[Location]:
        if isinstance(index, slice):
            return [self[each] for each in range(self._length)[index]]
        index = range(self._length)[index]
        rows, starts = self._rows_and_starts
        return self._unless_missed(index, self._parts(rows[starts[index] : starts[index + 1]]))

    def __iter__(self) -> Iterator[Location]:
        rows, starts = self._rows_and_starts
        parts = self._parts(rows)
        locations = [parts[start:stop] for start, stop in pairwise(starts)]
        return map(self._unless_missed, range(self._length), locations) if self._reply.hits else iter(locations)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple | Locations) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)

    def _unless_missed(self, index: int, parts: Location) -> Location:
        if self._reply.hits and not self._reply.hits[index]:
            return [LocationSpec(self._instance.definition.specs[spec][0], "") for spec in self._specs]
        return parts

    def _parts(self, rows: Records) -> list[LocationSpec]:
        parts, templates = [], self._templates
        for key, generation, _, slot, size, spec, pool in rows.tolist():
            if (pool, spec) not in templates:
                templates[pool, spec] = _template(self._instance, self._pools.by_number[pool].pool_id, spec, size)
            name, template = templates[pool, spec]
            parts.append(LocationSpec(name, template % (key % _KEY_RANGE, generation, slot)))
        return parts

    @cached_property
    def _rows_and_starts(self) -> tuple[Records, list[int]]:
        rows = array(self._reply.rows, ROW)
        return rows, [*rows["position"].searchsorted(self._positions).tolist(), len(rows)]
