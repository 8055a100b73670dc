"""A pool on real sockets and real shared memory."""

import contextlib
import os
from functools import partial

import numpy as np

from kvcluster._contract.directory import Announcement, announce_pool, withdraw_pool
from kvcluster._contract.records import ENTRY, ROW
from kvcluster._contract.run import Node, Run, Store
from kvcluster._pool.directory import STREAM_HOLDER, Directory
from kvcluster._pool.pool import Pool
from kvcluster._storage.arena import own_arena
from kvcluster._storage.lookup import compile_lookup
from kvcluster._wire.reactor import SocketReactor


class PoolService:
    """Serves from construction until `stop`. Raises `KVClusterError` if it cannot have its arena."""

    def __init__(self, run: Run, store: Store, node: Node, memory_bytes: int) -> None:
        self._store = store
        with contextlib.ExitStack() as on_failure:
            self._reactor = SocketReactor(node.host, run.secret)
            on_failure.callback(self._reactor.stop)
            arena = own_arena(run, node.node_id, memory_bytes)
            on_failure.callback(arena.disown)
            self._directory = Directory(arena)
            _compile_kernels(self._directory)
            arena.prefault()
            self.address = self._reactor.address
            self.pool_id = arena.pool_id
            announce = partial(
                announce_pool, store, Announcement(self.pool_id, self.address, node.node_id, os.getpid())
            )
            self._reactor.start(Pool(self._directory, self._reactor, announce))
            announce()
            on_failure.pop_all()

    def stop(self, purge: bool = False) -> None:
        """Stop for good, and delete the arena."""
        self._reactor.stop()
        self._directory.arena.delete()
        with contextlib.suppress(OSError):
            withdraw_pool(self._store, self.pool_id)

    def abandon(self) -> None:
        """Stop, and leave the arena for the next pool to adopt."""
        self._reactor.stop()
        self._directory.arena.disown()


def _compile_kernels(directory: Directory) -> None:
    """Compiling on first use would stall heartbeats for seconds."""
    rows = np.zeros(0, ROW)
    directory.grant(np.zeros(0, ENTRY))
    directory.let_go(directory.hold(rows, STREAM_HOLDER))
    directory.put(rows, np.zeros(0, np.uint8), np.zeros(0, np.uint64), store=True)
    directory.commit(rows)
    directory.free(rows)
    directory.stored_entries(directory.fail_open_writes()[0][:0])
    compile_lookup()
