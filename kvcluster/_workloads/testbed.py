"""What every workload needs from a cluster: clients, sizes, and knowing when it is whole."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import kvcluster
from kvcluster import Cache, ClientErrorCode, Cluster, KVClusterError, ModelDeployment, Status, Stub
from kvcluster._core.settings.sizes import granule_bytes
from kvcluster._core.status import PoolStatus
from kvcluster._workloads.processes import is_running, wait_for

MODEL = ModelDeployment(model_name="kvcluster-workload", dtype="uint8")


def unique_name(prefix: str) -> str:
    """A name for a cluster or an instance that no other run, and no user, has taken."""
    return f"{prefix}-{secrets.token_hex(4)}"


def connect(cluster: Cluster) -> Stub:
    """A handle on exactly this cluster, whichever one the environment names."""
    return kvcluster.connect(cluster.config.name)


def open_cache(stub: Stub, instance_id: str, block_bytes: int, block_size: int = 16, **options: Any) -> Cache:
    # Workloads bring their own keys, so the tokens per block only weigh the hit rate.
    return Cache(stub, instance_id, block_size, specs={"kv": block_bytes}, model=MODEL, **options)


@contextmanager
def temporary_instance(cluster: Cluster, prefix: str) -> Iterator[str]:
    """A fresh instance id. Whatever is registered and stored under it is removed afterwards."""
    instance_id = unique_name(prefix)
    try:
        yield instance_id
    finally:
        try:
            cluster.remove_instance(instance_id)
        except KVClusterError as error:
            if error.code != ClientErrorCode.ER_SERVICE_INSTANCE_NOT_EXIST:
                raise KVClusterError(f"could not remove the instance {instance_id}: {error}", error.code) from error


def extent_bytes(block_bytes: int, memory_bytes: int) -> int:
    """The space that one block takes in an arena of this size."""
    granule = granule_bytes(memory_bytes)
    return -(-block_bytes // granule) * granule


def arena_bytes(num_blocks: int, block_bytes: int) -> int:
    """The size of the arena that holds exactly this many blocks."""
    size = num_blocks * block_bytes
    # A larger arena may have a coarser granule, which makes it larger again.
    while (needed := num_blocks * extent_bytes(block_bytes, size)) > size:
        size = needed
    return size


def serving_pools(status: Status) -> list[PoolStatus]:
    return [pool for pool in status.pools if pool.state == "serving"]


def wait_until_whole(cluster: Cluster, num_pools: int) -> Status:
    """Wait until a cluster on this machine has all of its managers and pools, each in a running process."""
    num_managers = cluster.config.num_managers

    def whole_status() -> Status | None:
        status = cluster.status()
        managers = [each for each in status.managers if each.role != "unreachable" and is_running(each.pid)]
        pools = [each for each in serving_pools(status) if is_running(each.pid)]
        return status if len(managers) >= num_managers and len(pools) >= num_pools else None

    return wait_for(whole_status, f"{num_managers} managers and {num_pools} serving pools")


def transfers_per_write(before: Status, after: Status, num_stored: int) -> tuple[float | None, float | None]:
    """The blocks moved away, and those copied to readers, for each block stored. A new leader counts from zero."""
    if after.leader.epoch != before.leader.epoch or not num_stored:
        return None, None
    num_moved = after.num_blocks_moved_away - before.num_blocks_moved_away
    num_copied = after.num_blocks_copied_to_readers - before.num_blocks_copied_to_readers
    return round(num_moved / num_stored, 4), round(num_copied / num_stored, 4)
