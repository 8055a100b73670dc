"""A reply's locations in shared files, ready to be encoded."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np

from kvcluster._core.definition import InstanceDefinition
from kvcluster._core.settings.shared_files import Storage
from kvcluster._core.types import BoolArray, Int64Array, Records
from kvcluster._tair.gateway.json_codec import to_json_object
from kvcluster._tair.gateway.location_bytes import SLACK_BYTES, Bytes, write_json, write_protobuf
from kvcluster._tair.gateway.schema import Proto, meta_class
from kvcluster._tair.messages import PLACE
from kvcluster._tair.storage.paths import uri_prefixes

ALL_HIT = np.zeros(0, np.bool_)
_NO_BYTES = np.zeros(0, np.uint8)
_MAX_CACHED_TEXTS = 1024
_WITH_LENGTH = 2
_CacheLocation, _LocationSpec = meta_class("CacheLocation"), meta_class("LocationSpec")
_MakeTexts = Callable[[Storage, str, str, int], list[bytes]]


def storage_type(storage: Storage) -> str:
    return f"ST_{storage.kind.upper()}"


@dataclass(frozen=True)
class Layout:
    """What an instance's URIs are made of. The two numbers identify it."""

    uid: int
    storages_version: int
    definition: InstanceDefinition = field(compare=False)
    storages: Sequence[Storage] = field(compare=False)


class _Texts(NamedTuple):
    data: Bytes
    spans: Int64Array
    most_bytes_per_spec: int


class FileLocations(NamedTuple):
    """An entry for each of `positions`. A miss has the names of the specs `miss_specs`, with empty URIs."""

    layout: Layout
    places: Records
    positions: Int64Array
    hits: BoolArray = ALL_HIT
    miss_specs: Sequence[int] = ()

    def as_json(self) -> bytes:
        miss = msgspec.json.encode(to_json_object(self._miss())) if len(self.hits) else b""
        return b"[%b]" % self._write(write_json, _json_texts, miss)[:-1].tobytes()

    def as_protobuf(self, field_number: int) -> bytes:
        miss = self._miss().SerializeToString() if len(self.hits) else b""
        return self._write(write_protobuf, _protobuf_texts, miss, field_number << 3 | _WITH_LENGTH).tobytes()

    def _write(self, write: Callable[..., int], make_texts: _MakeTexts, miss: bytes, *more: int) -> Bytes:
        layout, places, positions, hits, _ = self
        texts = _texts(layout, frozenset(places["storage"].tolist()), make_texts)
        out = np.empty(len(places) * texts.most_bytes_per_spec + len(positions) * (len(miss) + SLACK_BYTES), np.uint8)
        return out[: write(out, places, positions, hits, _as_array(miss), texts.data, texts.spans, *more)]

    def _miss(self) -> Proto:
        specs = [{"name": self.layout.definition.specs[spec][0]} for spec in self.miss_specs]
        return _CacheLocation(spec_size=len(specs), location_specs=specs)


def compile_encoders() -> None:
    layout = Layout(0, 0, InstanceDefinition("", "", 1, [], {}, [], 0), [])
    nothing = FileLocations(layout, np.zeros(0, PLACE), np.zeros(0, np.int64))
    nothing.as_json()
    nothing.as_protobuf(1)


@functools.lru_cache(_MAX_CACHED_TEXTS)
def _texts(layout: Layout, storage_numbers: Iterable[int], make_texts: _MakeTexts) -> _Texts:
    specs, data, most_bytes = layout.definition.specs, bytearray(), 0
    spans = np.zeros((len(layout.storages), len(specs), 4, 2), np.int64)
    for number in storage_numbers:
        storage = layout.storages[number]
        for spec, prefix in enumerate(uri_prefixes(storage, layout.definition)):
            texts = make_texts(storage, specs[spec][0], prefix, specs[spec][1])
            most_bytes = max(most_bytes, sum(map(len, texts)))
            for index, text in enumerate(texts):
                spans[number, spec, index] = len(data), len(data) + len(text)
                data += text
    return _Texts(_as_array(data), spans, most_bytes + SLACK_BYTES)


def _json_texts(storage: Storage, name: str, prefix: str, num_bytes: int) -> list[bytes]:
    quoted = msgspec.json.encode
    opening = b'{"type":%b,"spec_size":' % quoted(storage_type(storage))
    return [opening, b'{"name":%b,"uri":' % quoted(name), quoted(prefix)[:-1], b'&size=%d"}' % num_bytes]


def _protobuf_texts(storage: Storage, name: str, prefix: str, num_bytes: int) -> list[bytes]:
    # The first two end with the tag of the field that follows: `spec_size`, and `uri`.
    opening = _CacheLocation(type=storage_type(storage), spec_size=1).SerializeToString()[:-1]
    named = _LocationSpec(name=name, uri="-").SerializeToString()[:-2]
    return [opening, named, prefix.encode(), b"&size=%d" % num_bytes]


def _as_array(data: bytes | bytearray) -> Bytes:
    # numba would compile the loops once more for an array that is read-only.
    return np.frombuffer(bytearray(data), np.uint8) if data else _NO_BYTES
