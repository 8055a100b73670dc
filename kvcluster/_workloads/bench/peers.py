"""Mooncake Store and Redis, each through its fastest batch calls."""

import importlib.util
import shutil
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from kvcluster._core.types import Int64Array
from kvcluster._workloads.bench.helper import LOOPBACK, answer, free_port, helper, server
from kvcluster._workloads.bench.rows import Unavailable
from kvcluster._workloads.bench.stores import OpenLookups, PreparedLookup
from kvcluster._workloads.bench.timing import require, timed
from kvcluster._workloads.content import Blocks

_MOONCAKE_BUFFER_BYTES = 16 << 20
_REDIS_TIMEOUT_S = 60.0
_REDIS_JOINED_BYTES = 16 << 10


class MooncakeStore:
    """Zero-copy batch calls on registered buffers, with all writes going to one segment."""

    def __init__(self, client: Any, port: int, segment: str, registered: dict[int, Blocks]) -> None:
        from mooncake.store import ReplicateConfig

        self.open_lookups: OpenLookups = partial(_open_mooncake_lookups, port)
        self._client = client
        self._placement = ReplicateConfig()
        self._placement.preferred_segment = segment
        # Holding the arrays keeps their addresses from being used again.
        self._registered = registered

    def put(self, keys: Int64Array, blocks: Blocks) -> float:
        duration_s, codes = timed(self._client.batch_put_from, _names(keys), *self._extents(blocks), self._placement)
        require(codes == [0] * len(keys), "Mooncake's batch_put_from")
        return duration_s

    def get(self, keys: Int64Array, out: Blocks) -> float:
        duration_s, sizes = timed(self._client.batch_get_into, _names(keys), *self._extents(out))
        require(sizes == [out.shape[1]] * len(keys), "Mooncake's batch_get_into")
        return duration_s

    def remove(self, keys: Int64Array) -> None:
        require(not any(self._client.batch_remove(_names(keys), force=True)), "Mooncake's batch_remove")

    def batch_is_exist(self, keys: Int64Array) -> float:
        duration_s, found = timed(self._client.batch_is_exist, _names(keys))
        require(found == [1] * len(keys), "Mooncake's batch_is_exist")
        return duration_s

    def batch_get_replica_desc(self, keys: Int64Array) -> float:
        duration_s, replicas = timed(self._client.batch_get_replica_desc, _names(keys))
        require(len(replicas) == len(keys) and all(replicas.values()), "Mooncake's batch_get_replica_desc")
        return duration_s

    def endpoint_of_writes(self) -> str:
        keys = np.zeros(1, np.int64)
        self.put(keys, np.zeros((1, 64), np.uint8))
        (replica,) = self._client.get_replica_desc(*_names(keys))
        self.remove(keys)
        return str(replica.get_memory_descriptor().buffer_descriptor.transport_endpoint)

    def _extents(self, blocks: Blocks) -> tuple[list[int], list[int]]:
        address, block_bytes = blocks.ctypes.data, blocks.shape[1]
        if address not in self._registered:
            require(self._client.register_buffer(address, blocks.nbytes) == 0, "Mooncake's register_buffer")
            self._registered[address] = blocks
        return list(range(address, address + blocks.nbytes, block_bytes)), [block_bytes] * len(blocks)


@contextmanager
def mooncake(segment_bytes: int, *, allow_open_ports: bool) -> Iterator[tuple[MooncakeStore, MooncakeStore]]:
    """Yield a store that writes to a segment in this process, and one that writes to another process over TCP."""
    package = importlib.util.find_spec("mooncake")
    if package is None or package.origin is None:
        raise Unavailable("Mooncake is not installed")
    if not allow_open_ports and any(name != "lo" for _, name in socket.if_nameindex()):
        raise Unavailable(
            "Mooncake listens on every interface and this run has no private network (--allow-open-ports)"
        )
    port = free_port()
    command = [
        str(Path(package.origin).with_name("mooncake_master")),
        *(f"--rpc_address={LOOPBACK}", f"--rpc_port={port}", f"--metrics_host={LOOPBACK}"),
        *(f"--metrics_port={free_port()}", "--enable_metric_reporting=false"),
    ]
    with ExitStack() as stack:
        stack.enter_context(server("Mooncake's master", command, port))
        holder = stack.enter_context(helper(_hold_segment, port, segment_bytes))
        client = stack.enter_context(closing(_mooncake_client(port, segment_bytes)))
        registered: dict[int, Blocks] = {}
        local = MooncakeStore(client, port, client.get_hostname(), registered)
        remote = MooncakeStore(client, port, answer(holder), registered)
        require(local.endpoint_of_writes() != remote.endpoint_of_writes(), "Mooncake's choice of segment")
        yield local, remote


def _mooncake_client(port: int, segment_bytes: int) -> Any:
    try:
        from mooncake.store import MooncakeDistributedStore
    except ImportError as error:
        raise Unavailable(f"Mooncake does not load: {error}") from None
    client = MooncakeDistributedStore()
    code = client.setup(
        LOOPBACK, "P2PHANDSHAKE", segment_bytes, _MOONCAKE_BUFFER_BYTES, "tcp", "", f"{LOOPBACK}:{port}"
    )
    if code:
        raise Unavailable(f"Mooncake's setup returned {code}")
    return client


def _open_mooncake_lookups(port: int) -> Callable[[Int64Array], PreparedLookup]:
    client = _mooncake_client(port, segment_bytes=0)
    return lambda keys: partial(lambda names: client.batch_is_exist(names).count(1), _names(keys))


def _hold_segment(pipe: Connection, port: int, segment_bytes: int) -> None:
    client = _mooncake_client(port, segment_bytes)
    pipe.send(client.get_hostname())
    pipe.recv()


class RedisStore:
    def __init__(self, client: Any, port: int) -> None:
        self.open_lookups: OpenLookups = partial(_open_redis_lookups, port)
        self._client = client

    def put(self, keys: Int64Array, blocks: Blocks) -> float:
        # redis-py sends each view by itself, uncopied, and joins bytes into one message.
        is_small = blocks.shape[1] <= _REDIS_JOINED_BYTES
        values = dict(zip(_byte_names(keys), (b.tobytes() if is_small else b.data for b in blocks), strict=True))
        duration_s, is_done = timed(self._client.mset, values)
        require(is_done, "Redis's MSET")
        return duration_s

    def get(self, keys: Int64Array, out: Blocks) -> float:
        """The copy into `out` is not charged to Redis."""
        duration_s, values = self._fetch(keys)
        for block, value in zip(out, values, strict=True):
            block.data[:] = value
        return duration_s

    def remove(self, keys: Int64Array) -> None:
        self._client.delete(*_byte_names(keys))

    def mget(self, keys: Int64Array) -> float:
        return self._fetch(keys)[0]

    def exists(self, keys: Int64Array) -> float:
        duration_s, num_found = timed(self._client.exists, *_byte_names(keys))
        require(num_found == len(keys), "Redis's EXISTS")
        return duration_s

    def _fetch(self, keys: Int64Array) -> tuple[float, list[bytes]]:
        duration_s, values = timed(self._client.mget, _byte_names(keys))
        require(len(values) == len(keys) and all(values), "Redis's MGET")
        return duration_s, values


@contextmanager
def redis() -> Iterator[RedisStore]:
    program = shutil.which("redis-server")
    if program is None:
        raise Unavailable("redis-server is not installed")
    if not (importlib.util.find_spec("redis") and importlib.util.find_spec("hiredis")):
        raise Unavailable("the Python packages redis and hiredis are not both installed")
    port = free_port()
    command = [program, "--bind", LOOPBACK, "--port", str(port), "--save", "", "--appendonly", "no"]
    with server("Redis", command, port), closing(_redis_client(port)) as client:
        yield RedisStore(client, port)


def _redis_client(port: int) -> Any:
    from redis import Redis

    # A single connection spares each call the trip to the connection pool.
    return Redis(LOOPBACK, port, single_connection_client=True, socket_timeout=_REDIS_TIMEOUT_S)


def _open_redis_lookups(port: int) -> Callable[[Int64Array], PreparedLookup]:
    client = _redis_client(port)
    return lambda keys: partial(client.exists, *_byte_names(keys))


def _names(keys: Int64Array) -> list[str]:
    return [f"{key:016x}" for key in keys.view(np.uint64).tolist()]


def _byte_names(keys: Int64Array) -> list[bytes]:
    return [key.tobytes() for key in keys]
