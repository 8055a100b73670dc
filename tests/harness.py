"""A whole cluster in this process: real sockets, threads and shared memory, but a dict in place of Ray."""

import secrets
import socket
import threading
import time

import numpy as np

from kvcluster import Cache, Config, ModelDeployment, Stub
from kvcluster._client.admin.admin import Admin
from kvcluster._core.run import Node, Run
from kvcluster._pool.memory.orphans import delete_unlocked_arenas
from kvcluster._pool.service import PoolService
from kvcluster._tair.leader.service import ManagerWithFiles

MODEL = ModelDeployment(model_name="model", dtype="bf16")


def wait_until(condition, timeout_s=30.0):
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, "the condition never held"
        time.sleep(0.01)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def blocks_for(keys, num_bytes):
    """A row of bytes for each key that depends on nothing else."""
    words = np.asarray(keys, np.int64).view(np.uint64)[:, None] * np.uint64(0x9E3779B97F4A7C15)
    words = words + np.arange(-(-num_bytes // 8), dtype=np.uint64) * np.uint64(0xBF58476D1CE4E5B9)
    return np.ascontiguousarray(words.view(np.uint8)[:, :num_bytes])


class DictStore:
    def __init__(self):
        self.is_reachable = True
        self._values = {}
        self._lock = threading.Lock()

    def _reach(self):
        if not self.is_reachable:
            raise OSError("the store is unreachable")
        return self._values

    def get(self, key):
        return self._reach().get(key)

    def put(self, key, value):
        self._reach()[key] = value

    def put_if_absent(self, key, value):
        with self._lock:
            return key not in self._reach() and self._values.setdefault(key, value) is value

    def delete(self, key):
        self._reach().pop(key, None)

    def keys(self, prefix):
        return [key for key in list(self._reach()) if key.startswith(prefix)]


class LocalCluster:
    """Pool i is on the node `node-i`. A new cluster with the same name and `disk_path` is a restart of Ray."""

    def __init__(self, num_pools=1, secret=None, run_id=None, store=None, **settings):
        defaults = {"name": f"test-{secrets.token_hex(4)}", "memory_bytes": 4 << 20, "num_managers": 1, "policy": "lru"}
        self.config = Config(**defaults | settings)
        self.run = Run(run_id or secrets.token_hex(8), self.config, secret or secrets.token_hex(16))
        self.store = store or DictStore()
        self.managers, self.pools = {}, {}
        try:
            for index in range(num_pools):
                self.start_pool(index)
            for index in range(self.config.num_managers):
                self.start_manager(index)
            self.stub = self.connect()
            self.admin = Admin(self.stub.shared_session)
            self.wait_for_pools()
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def addresses(self):
        return [manager.address for manager in self.managers.values()]

    def connect(self, timeout_s=20.0):
        return Stub(self.addresses, self.run.secret, timeout_s=timeout_s)

    def cache(self, instance_id="instance", block_bytes=4096, **options):
        options = {"block_size": 4, "specs": {"kv": block_bytes}, "model": MODEL} | options
        return Cache(options.pop("stub", self.stub), instance_id, **options)

    def status(self):
        return self.admin.status()

    def wait_for_pools(self):
        expected = {pool.pool_id for pool in self.pools.values()}
        wait_until(lambda: {pool.pool_id for pool in self.status().pools if pool.state == "serving"} == expected)

    def start_manager(self, index):
        self.managers[index] = ManagerWithFiles(self.run, self.store, Node(f"node-{index}", "127.0.0.1"), index)

    def start_pool(self, index, memory_bytes=None):
        node = Node(f"node-{index}", "127.0.0.1")
        self.pools[index] = PoolService(self.run, self.store, node, memory_bytes or self.config.memory_bytes)

    def crash_pool(self, index):
        self.pools.pop(index).abandon()

    def crash_leader(self):
        index = wait_until(lambda: [index for index, manager in self.managers.items() if manager.is_leader])[0]
        self.managers.pop(index).stop()
        return index

    def close(self, purge=False):
        while self.managers:
            self.managers.popitem()[1].stop(is_run_over=True)
        while self.pools:
            self.pools.popitem()[1].stop(purge)
        delete_unlocked_arenas(self.config)
