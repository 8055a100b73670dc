"""Python has only those of Linux's constants that its builder's headers had, and conda-forge's 3.11.0 lacks these."""

import fcntl
import mmap
import os
import socket
import tempfile

import numpy as np

from kvcluster._manager.index import Index
from tests.harness import LocalCluster, blocks_for

MISSING = {
    fcntl: ("F_OFD_GETLK", "F_OFD_SETLK"),
    mmap: ("MADV_HUGEPAGE", "MADV_NOHUGEPAGE"),
    os: ("O_TMPFILE",),
    socket: ("SO_INCOMING_CPU",),
}


def test_pools_clients_and_standbys_do_without_newer_constants(monkeypatch):
    for module, names in MISSING.items():
        for name in names:
            monkeypatch.delattr(module, name, raising=False)
    monkeypatch.setattr(tempfile, "_O_TMPFILE_WORKS", False)
    index = Index("lru", 1 << 16)
    index.expect(1 << 16)
    assert index._has_huge_pages
    index.begin_term(1)
    with LocalCluster(memory_bytes=1 << 20) as cluster:
        cache, keys, out = cluster.cache(block_bytes=8), np.arange(3), np.zeros((3, 8), np.uint8)
        assert cache.put(keys, blocks_for(keys, 8)).num_stored == 3
        assert cache.get(keys, out) == 3 and (out == blocks_for(keys, 8)).all()
