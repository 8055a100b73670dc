"""Shorthands for driving a `Stub` and a `Cache`."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from kvcluster import ClientErrorCode, QueryType
from tests.harness import MODEL, blocks_for

OK = ClientErrorCode.ER_OK
INTERNAL = ClientErrorCode.ER_SERVICE_INTERNAL_ERROR
INVALID = ClientErrorCode.ER_SERVICE_INVALID_ARGUMENT
NOT_EXIST = ClientErrorCode.ER_SERVICE_INSTANCE_NOT_EXIST
BATCH, PREFIX, WINDOW = QueryType.QT_BATCH_GET, QueryType.QT_PREFIX_MATCH, QueryType.QT_REVERSE_ROLL_SW_MATCH


def ok(result):
    code, value = result
    assert code is OK
    return value


def spec_names(location):
    return [spec.spec_name for spec in location]


def key_of(location):
    return int(location[0].uri.partition("?")[0].rpartition("/")[2], 16)


def assert_gets(cache, keys, block_bytes=4096):
    out = np.zeros((len(keys), block_bytes), np.uint8)
    assert cache.get(keys, out) == len(keys)
    assert np.array_equal(out, blocks_for(keys, block_bytes))


def start_python(code, cluster, *arguments):
    """A process in which `kvcluster.connect()` reaches the cluster."""
    variables = {"KVCLUSTER_ADDRESS": ",".join(cluster.addresses), "KVCLUSTER_SECRET": cluster.run.secret}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    root = Path(__file__).parents[2]
    return subprocess.Popen(command, cwd=root, env=os.environ | variables, stdout=subprocess.PIPE, text=True)


class Instance:
    """A registered instance with 4 tokens to a block. Its methods are the Stub's, less the first two arguments."""

    def __init__(self, stub, name, specs=None, groups=None, *, group="default", block_size=4, default_type=0):
        self.stub, self.name = stub, name
        specs = specs or {"tp0": 64, "tp1": 64}
        ok(stub.register_instance("", group, name, block_size, specs, MODEL, groups, default_type))

    def __getattr__(self, method):
        return lambda *arguments, **keywords: getattr(self.stub, method)("trace", self.name, *arguments, **keywords)

    def write(self, keys, tokens=None, groups=None):
        write = ok(self.start_write_cache(keys, tokens, groups))
        assert self.finish_write_cache(write.write_session_id, len(write.locations)) is OK
        return write

    def fill(self, picture):
        """Cache the keys 0, 1, ... that have an H in a picture such as `HH.H`, and return all of them."""
        if "H" in picture:
            self.write([key for key, sign in enumerate(picture) if sign == "H"])
        return list(range(len(picture)))

    def picture(self, keys, query_type=BATCH, **options):
        locations = ok(self.get_cache_location(query_type, keys, **options))
        return "".join("H" if location[0].uri else "." for location in locations)
