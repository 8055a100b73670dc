"""Locations in both encodings, against those that are built one by one."""

import json
import random

import numpy as np
import pytest

from kvcluster._core.definition import InstanceDefinition
from kvcluster._core.settings.shared_files import Storage
from kvcluster._tair.gateway.json_codec import to_json
from kvcluster._tair.gateway.locations import FileLocations
from kvcluster._tair.gateway.schema import META, methods_of
from kvcluster._tair.messages import PLACE
from kvcluster._tair.storage.paths import uri, uri_prefixes
from tests.tair.gateway.support import as_json

STORAGES = [
    Storage("a", "nfs", "/", 1),
    Storage("b", "dummy", '/键 "\\/', 8),
    Storage("c", "nfs", "/x" * 1000 + "/", 8),
]


@pytest.mark.parametrize("seed", range(40))
def test_both_encodings_match_the_reference(seed):
    rng = random.Random(seed)
    names = [rng.choice(["tp", '"\n😀', "n" * rng.randrange(500)]) + str(n) for n in range(rng.choice([1, 2, 5, 200]))]
    specs = [(name, 1 << rng.randrange(32)) for name in names]
    definition = InstanceDefinition(rng.choice(["i", "../ü"]), "default", 1, specs, {}, [], 0)
    prefixes = [uri_prefixes(storage, definition) for storage in STORAGES]
    wanted = [spec for spec in range(len(specs)) if rng.random() < 0.8]
    is_batch, rows, expected = seed % 2, [], []
    positions = range(rng.randrange(20)) if is_batch else sorted(rng.sample(range(100), rng.randrange(20)))
    hits = [not is_batch or rng.random() < 0.7 for _ in positions]
    for position, is_hit in zip(positions, hits, strict=True):
        kind, entries, storage = "ST_UNSPECIFIED", [], rng.randrange(3)
        for spec in wanted:
            key, tag, blkid = (rng.getrandbits(bits) >> rng.randrange(bits + 1) for bits in (64, 64, 16))
            if not is_hit:
                entries.append({"name": names[spec], "uri": ""})
            elif rng.random() < 0.8:
                kind = "ST_DUMMY" if storage == 1 else "ST_NFS"
                rows.append((key, tag, position, blkid, spec, storage))
                text = uri(prefixes[storage][spec], key, tag, blkid, specs[spec][1])
                entries.append({"name": names[spec], "uri": text})
        expected.append({"type": kind, "spec_size": len(entries), "location_specs": entries})

    files = FileLocations(definition, STORAGES)
    found = files.at(np.array(rows, PLACE), positions)
    locations = [each if is_hit else files.of_miss(wanted) for each, is_hit in zip(found, hits, strict=True)]
    response_class = methods_of(META)["StartWriteCache"].response_class
    assert json.loads(to_json(response_class, {"locations": locations}))["locations"] == expected
    assert as_json(response_class(locations=locations))["locations"] == expected
