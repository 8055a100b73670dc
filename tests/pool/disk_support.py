"""What the disk tier's tests share."""

import hashlib

import numpy as np

from tests.harness import blocks_for

BLOCK_BYTES = 4096
MEMORY_BLOCKS = 256


def settings(folder, **changes):
    """The same folder gives the same cluster, so that starting one again is a restart."""
    name = "disk-" + hashlib.sha256(bytes(folder)).hexdigest()[:8]
    sizes = {"memory_bytes": MEMORY_BLOCKS * BLOCK_BYTES, "disk_bytes": 16 << 20}
    return {"name": name, "disk_path": str(folder), **sizes} | changes


def chain(number, num_blocks):
    return (number << 32) + np.arange(1, num_blocks + 1)


def put(cache, keys, block_bytes=BLOCK_BYTES):
    assert cache.put(keys, blocks_for(keys, block_bytes)).num_stored == len(keys)


def num_readable(cache, keys, block_bytes=BLOCK_BYTES):
    out = np.zeros((len(keys), block_bytes), np.uint8)
    num_hits = cache.get(keys, out)
    assert np.array_equal(out[:num_hits], blocks_for(keys, block_bytes)[:num_hits])
    return num_hits
