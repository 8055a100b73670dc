"""The clusters and peers that sections measure. Each is started on first use, and shared by later sections."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

import kvcluster
from kvcluster import Cluster, Config, QueryType, Status
from kvcluster._core.settings.config import DEFAULT_GROUP
from kvcluster._core.settings.sizes import format_size
from kvcluster._core.types import Int64Array
from kvcluster._ray.private_ray.local import LocalRay
from kvcluster._workloads import witness
from kvcluster._workloads.bench import peers
from kvcluster._workloads.bench.options import BenchOptions
from kvcluster._workloads.bench.peers import MooncakeStore, RedisStore
from kvcluster._workloads.bench.rows import Unavailable, count_text
from kvcluster._workloads.bench.stores import (
    CHAIN_BLOCKS,
    INDEX_BLOCK_BYTES,
    Store,
    chain,
    kvcluster_store,
    warm_blocks,
)
from kvcluster._workloads.bench.timing import require, timed
from kvcluster._workloads.content import numbered_keys
from kvcluster._workloads.processes import interruptible
from kvcluster._workloads.testbed import extent_bytes, serving_pools, unique_name, wait_until_whole

T = TypeVar("T")

_INDEX_GROUP = "bench-index"
_NODE_ID_LABEL = "ray.io/node-id"
_SPARE_BYTES = 16 << 20
_COUNT_BLOCKS = 1 << 16
_CHAINS_PER_PEER_CALL = 16


class IndexedCluster:
    """A cluster with an instance of `num_blocks` tiny blocks, which are there to make its index large."""

    def __init__(
        self, stack: ExitStack, cluster: Cluster, num_blocks: int, node_ids: Sequence[str | None], group: str
    ) -> None:
        """Each of the nodes writes an equal share of the blocks."""
        self.cluster = cluster
        self.num_blocks = num_blocks
        self.node_ids = node_ids
        self.store = stack.enter_context(kvcluster_store(cluster, INDEX_BLOCK_BYTES, node_ids, group=group))
        self.stub = self.store.stub

    def fill(self) -> None:
        """Write whichever of the blocks are missing."""
        if self.count_missing():
            blocks, caches = warm_blocks(INDEX_BLOCK_BYTES), self.store.caches
            for number in range(self.num_blocks // CHAIN_BLOCKS):
                require(not caches[number % len(caches)].put(chain(number), blocks).num_failed, "kvcluster's put")
            require(not self.count_missing(), "filling the index")

    def count_missing(self) -> int:
        num_missing = self.num_blocks
        for first in range(0, self.num_blocks, _COUNT_BLOCKS):
            keys = numbered_keys(first, min(_COUNT_BLOCKS, self.num_blocks - first))
            code, num_found = self.stub.get_cache_location_len(
                "", self.store.instance_id, QueryType.QT_BATCH_GET, keys, [], 0
            )
            require(not code, "counting the indexed blocks")
            num_missing -= num_found
        return num_missing

    def location_len(self, keys: Int64Array | list[int]) -> float:
        arguments = ("", self.store.instance_id, QueryType.QT_PREFIX_MATCH, keys, None, 0)
        duration_s, (_, num_hits) = timed(self.stub.get_cache_location_len, *arguments)
        require(num_hits == len(keys), "get_cache_location_len")
        return duration_s

    def location(self, keys: Int64Array, *, build_uris: bool = False) -> float:
        arguments = ("", self.store.instance_id, QueryType.QT_PREFIX_MATCH, keys, None, 0, 0, ())
        duration_s, (_, locations) = timed(self.stub.get_cache_location, *arguments)
        require(len(locations) == len(keys), "get_cache_location")
        return duration_s + (timed(list, locations)[0] if build_uris else 0.0)

    def wait_until_whole(self) -> Status:
        return wait_until_whole(self.cluster, len(self.node_ids))


class Rig:
    def __init__(self, options: BenchOptions, owns_network: bool, announce: Callable[[str], None]) -> None:
        self.options = options
        self.sizes = options.sizes
        # Whether this process is in a network namespace that was made for it.
        self.owns_network = owns_network
        self.announce = announce
        self._nodes = ExitStack()
        self._clusters = ExitStack()
        self._peers = ExitStack()

    def close(self) -> None:
        with self._nodes, self._clusters:
            self.close_peers()

    def close_clusters(self) -> None:
        """For good: `base` and `large` do not start again."""
        self._clusters.close()

    def close_peers(self) -> None:
        self._peers.close()

    def need_private_cluster(self) -> None:
        if self.options.cluster is not None:
            raise Unavailable("needs a private cluster, and --cluster was given")

    def start_cluster(self, num_nodes: int = 1, **settings: Any) -> Cluster:
        """A cluster with a pool on each of Ray's nodes, which become as many as this, or only on the head."""
        self.need_private_cluster()
        for _ in range(num_nodes - len(self._ray.node_ids)):
            self._ray.add_node()
        if num_nodes == 1:
            settings["node_selector"] = {_NODE_ID_LABEL: self.own_node_id}
        cluster = kvcluster.start(Config(name=unique_name("bench"), groups=witness.GROUPS, **settings))
        try:
            wait_until_whole(cluster, num_nodes)
        except BaseException:
            cluster.down()
            raise
        return cluster

    @property
    def own_node_id(self) -> str | None:
        """The node of a client that works on one node. On a cluster of the user's, that is this machine's."""
        return self._ray.node_ids[0] if self.options.cluster is None else None

    @cached_property
    def base(self) -> IndexedCluster:
        """The cluster that most rows measure. Each pool has room for a working set, and nothing evicts the index."""
        num_blocks = self.sizes.num_blocks
        if self.options.cluster is None:
            indexed = self._start_indexed(num_blocks, self.sizes.working_set_bytes + _SPARE_BYTES, _INDEX_GROUP)
        else:
            cluster = kvcluster.attach(self.options.cluster)
            self._clusters.enter_context(interruptible())
            self._check_room(cluster.status())
            indexed = IndexedCluster(self._clusters, cluster, num_blocks, [None], DEFAULT_GROUP)
        self.announce(f"Indexing {count_text(num_blocks)} blocks in kvcluster")
        indexed.fill()
        return indexed

    @cached_property
    def large(self) -> IndexedCluster:
        """The cluster for the rows at scale. It starts empty, because one of them watches it grow."""
        return self._start_indexed(self.sizes.num_blocks_at_scale, witness.QUOTA_BYTES, DEFAULT_GROUP)

    def _start_indexed(self, num_blocks: int, room_bytes: int, group: str) -> IndexedCluster:
        num_nodes, index_bytes = self.sizes.num_nodes, num_blocks * INDEX_BLOCK_BYTES
        cluster = self.start_cluster(num_nodes, memory_bytes=index_bytes // num_nodes + room_bytes)
        self._clusters.enter_context(cluster)
        if group != DEFAULT_GROUP:
            cluster.set_group(group, quota_bytes=index_bytes)
        return IndexedCluster(self._clusters, cluster, num_blocks, self._ray.node_ids, group)

    @cached_property
    def mooncake(self) -> tuple[MooncakeStore, MooncakeStore] | Unavailable:
        """Its local and its remote segment. They are large enough to stay far below its mark for eviction."""
        starting = peers.mooncake(2 * self._store_bytes, allow_open_ports=self.options.allow_open_ports)
        return self._start_peer("Mooncake", starting, lambda stores: stores[0])

    @cached_property
    def redis(self) -> RedisStore | Unavailable:
        return self._start_peer("Redis", peers.redis(), lambda store: store)

    @cached_property
    def _ray(self) -> LocalRay:
        self.announce("Starting Ray")
        ray = self._nodes.enter_context(LocalRay())
        self._nodes.enter_context(interruptible())
        return ray

    @property
    def _store_bytes(self) -> int:
        return self.sizes.num_blocks * INDEX_BLOCK_BYTES + self.sizes.working_set_bytes + _SPARE_BYTES

    def _start_peer(
        self, name: str, starting: AbstractContextManager[T], store_of: Callable[[T], Store]
    ) -> T | Unavailable:
        try:
            peer = self._peers.enter_context(starting)
        except Unavailable as reason:
            return reason
        self.announce(f"Indexing {count_text(self.sizes.num_blocks)} blocks in {name}")
        # Peers know nothing of chains, so larger calls give them the same keys sooner.
        blocks = np.tile(warm_blocks(INDEX_BLOCK_BYTES), (_CHAINS_PER_PEER_CALL, 1))
        for first in range(0, self.sizes.num_blocks, len(blocks)):
            keys = numbered_keys(first, min(len(blocks), self.sizes.num_blocks - first))
            store_of(peer).put(keys, blocks[: len(keys)])
        return peer

    def _check_room(self, status: Status) -> None:
        """The benchmark must not evict the blocks of the cluster's real users."""
        pools = serving_pools(status)
        free_bytes = sum(max(0, pool.memory_bytes - pool.used_bytes - pool.held_bytes) for pool in pools)
        extent = extent_bytes(INDEX_BLOCK_BYTES, max((pool.memory_bytes for pool in pools), default=1))
        needed_bytes = self._store_bytes + self.sizes.num_blocks * (extent - INDEX_BLOCK_BYTES)
        for group in status.groups:
            if group.name == "default" and group.quota_bytes is not None:
                free_bytes = min(free_bytes, max(0, group.quota_bytes - group.used_bytes))
        if free_bytes < needed_bytes:
            raise Unavailable(
                f"would evict: needs {format_size(needed_bytes)} and the cluster has {format_size(free_bytes)} free"
            )
