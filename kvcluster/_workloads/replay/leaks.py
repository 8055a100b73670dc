"""Whether a cluster that has been through faults still has all of its capacity."""

from contextlib import ExitStack, suppress
from functools import partial

from kvcluster import Stub
from kvcluster._workloads.content import Content, numbered_keys
from kvcluster._workloads.processes import wait_for
from kvcluster._workloads.replay.private import PrivateCluster
from kvcluster._workloads.testbed import extent_bytes, open_cache, serving_pools, unique_name

_MAX_CALL_BLOCKS = 256
_MAX_CALL_BYTES = 16 << 20


def count_leaked_bytes(private: PrivateCluster, stub: Stub, block_bytes: int, timeout_s: float = 60.0) -> int:
    """Trim every instance, once all clients have gone. Return the bytes that then stay taken or cannot be used."""
    for instance in private.wait_until_whole().instances:
        wait_for(partial(stub.trim_cache, instance_id=instance.instance_id), "a trim")

    def taken_bytes() -> int:
        status = private.wait_until_whole()
        in_pools = sum(pool.used_bytes + pool.held_bytes + pool.disk_used_bytes for pool in serving_pools(status))
        in_groups = sum(group.used_bytes for group in status.groups)
        return max(in_pools, in_groups, status.num_open_writes * block_bytes)

    with suppress(TimeoutError):
        wait_for(lambda: taken_bytes() == 0, "capacity to come back", timeout_s)
    return max(taken_bytes(), _unusable_bytes(private, stub, block_bytes))


def _unusable_bytes(private: PrivateCluster, stub: Stub, block_bytes: int) -> int:
    """The cluster's own accounts could be wrong, so fill all of its memory and read it back.

    Each node writes and reads its own share. Nothing is then moved or copied, which would take room of its own.
    """
    extent = extent_bytes(block_bytes, private.cluster.config.memory_bytes)
    per_node = private.cluster.config.memory_bytes // extent
    per_call = max(1, min(_MAX_CALL_BLOCKS, _MAX_CALL_BYTES // block_bytes))
    content, instance_id = Content(block_bytes), unique_name("fill")
    num_good = 0
    with ExitStack() as stack:
        chains = []
        for number, node_id in enumerate(private.node_ids):
            cache = stack.enter_context(open_cache(stub, instance_id, block_bytes, node_id=node_id))
            for first in range(0, per_node, per_call):
                keys = numbered_keys(number * per_node + first, min(per_call, per_node - first))
                cache.put(keys, content.of(keys))
                chains.append((cache, keys))
        for cache, keys in chains:
            out = content.blank(len(keys))
            num_read = cache.get(keys, out)
            num_good += num_read - content.count_wrong(keys[:num_read], out[:num_read])
    return (len(private.node_ids) * per_node - num_good) * extent
