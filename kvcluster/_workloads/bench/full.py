"""Making a cluster's pools full, as they are in use."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from kvcluster import Cluster
from kvcluster._core.settings.config import DEFAULT_GROUP
from kvcluster._workloads.bench.stores import CHAIN_BLOCKS, KVClusterStore, chain, kvcluster_store, warm_blocks
from kvcluster._workloads.bench.timing import require
from kvcluster._workloads.testbed import serving_pools

_BALLAST_GROUP = "bench-ballast"
_BALLAST_BLOCK_BYTES = 64 << 10
# The room that an evicting store has, in each pool.
_CHAINS_PER_POOL = 96
_FIRST_FILLING_CHAIN = 1 << 40


@contextmanager
def ballast(cluster: Cluster, room_bytes: int = 0) -> Iterator[None]:
    """Fill each pool until only `room_bytes` are free. The blocks are within a quota, so nothing evicts them."""
    pools = serving_pools(cluster.status())
    counts = [max(0, pool.capacity_bytes - pool.used_bytes - room_bytes) // _BALLAST_BLOCK_BYTES for pool in pools]
    cluster.set_group(_BALLAST_GROUP, quota_bytes=max(1, sum(counts)) * _BALLAST_BLOCK_BYTES)
    blocks, chains = warm_blocks(_BALLAST_BLOCK_BYTES), map(chain, itertools.count())
    node_ids = [pool.node_id for pool in pools]
    with kvcluster_store(cluster, _BALLAST_BLOCK_BYTES, node_ids, group=_BALLAST_GROUP) as store:
        for cache, count in zip(store.caches, counts, strict=True):
            for first in range(0, count, CHAIN_BLOCKS):
                keys = next(chains)[: count - first]
                require(cache.put(keys, blocks[: len(keys)]).num_stored == len(keys), "filling a pool")
        yield


@contextmanager
def evicting_store(cluster: Cluster, block_bytes: int) -> Iterator[KVClusterStore]:
    """A store that writes from each node in turn, into full pools. Each put evicts as many blocks as it stores."""
    blocks, chains = warm_blocks(block_bytes), map(chain, itertools.count(_FIRST_FILLING_CHAIN))
    node_ids = [pool.node_id for pool in serving_pools(cluster.status())]
    with (
        ballast(cluster, _CHAINS_PER_POOL * blocks.nbytes),
        kvcluster_store(cluster, block_bytes, node_ids) as store,
    ):
        num_evicted = _num_evicted(cluster)
        # Ballast comes in large blocks, so it leaves a little more room than it was asked to.
        num_puts = len(node_ids) * (2 * _CHAINS_PER_POOL + _BALLAST_BLOCK_BYTES // blocks.nbytes)
        for keys in itertools.islice(chains, num_puts):
            store.put(keys, blocks)
        require(_num_evicted(cluster) > num_evicted, "filling the cache")
        yield store


def _num_evicted(cluster: Cluster) -> int:
    return sum(group.num_evicted_blocks for group in cluster.list_groups() if group.name == DEFAULT_GROUP)
