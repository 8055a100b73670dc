"""A client without Ray, for tests to drive in another process. Prefix n has the keys from 1000 n on."""

import os
import signal
import sys

import numpy as np

import kvcluster
from kvcluster._client.admin.admin import Admin
from kvcluster._client.transfer.pool_write import PoolWrite
from tests.harness import MODEL, blocks_for

BLOCK_BYTES = 16 << 10
NUM_BLOCKS = 16


def open_cache(stub, **options):
    return kvcluster.Cache(stub, "faults", block_size=4, specs={"kv": BLOCK_BYTES}, model=MODEL, **options)


def keys_of(prefix):
    return np.arange(NUM_BLOCKS) + 1000 * prefix


def put(cache, prefix):
    return cache.put(keys_of(prefix), blocks_for(keys_of(prefix), BLOCK_BYTES))


def get(cache, prefix):
    """The number of hits, all of which must have the right bytes."""
    out = np.zeros((NUM_BLOCKS, BLOCK_BYTES), np.uint8)
    num_hits = cache.get(keys_of(prefix), out)
    assert np.array_equal(out[:num_hits], blocks_for(keys_of(prefix), BLOCK_BYTES)[:num_hits])
    return num_hits


def stop_in_the_middle_of_a_put(cache, prefix):
    """Stop this process once it has its extents. If it is continued, it writes to them."""
    copy = PoolWrite._copy

    def stop_first(write, mapping, rows):
        spans_of = write.call.spans_of
        write.call.spans_of = lambda some: (os.kill(os.getpid(), signal.SIGSTOP), spans_of(some))[1]
        return copy(write, mapping, rows)

    PoolWrite._copy = stop_first
    return put(cache, prefix)


def has_loaded_ray():
    return "ray" in sys.modules


if "KVCLUSTER_ADDRESS" in os.environ:
    stub = kvcluster.connect()
    cache = open_cache(stub)
    admin = Admin(stub.shared_session)
