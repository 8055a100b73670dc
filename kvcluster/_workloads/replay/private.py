"""The cluster that a replay starts for itself, and the only kind that it injects faults into."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import kvcluster
from kvcluster import Cluster, Config, Status
from kvcluster._core.settings.config import load_config
from kvcluster._ray.private_ray.local import LocalRay
from kvcluster._workloads import witness
from kvcluster._workloads.processes import interruptible
from kvcluster._workloads.replay.options import DEFAULT_CAPACITY_BLOCKS, ReplayOptions
from kvcluster._workloads.testbed import arena_bytes, unique_name, wait_until_whole

_MIN_ARENA_BYTES = 4096


@dataclass(frozen=True)
class PrivateCluster:
    ray: LocalRay
    cluster: Cluster
    # The head comes first, and a node's replacement takes its place.
    node_ids: list[str]

    @property
    def head_node_id(self) -> str:
        return self.node_ids[0]

    def wait_until_whole(self) -> Status:
        return wait_until_whole(self.cluster, len(self.node_ids))


@contextmanager
def private_cluster(options: ReplayOptions) -> Iterator[PrivateCluster]:
    num_nodes = options.num_nodes or 1
    settings = _settings(options, num_nodes)
    with ExitStack() as stack:
        if options.disk_bytes:
            if options.disk_path and not options.disk_path.is_dir():
                raise ValueError(f"--disk-path {options.disk_path} is not a folder")
            folder = tempfile.TemporaryDirectory(prefix="kvcluster-replay-", dir=options.disk_path)
            settings |= {"disk_path": stack.enter_context(folder), "disk_bytes": options.disk_bytes}
        # Starting from a Config keeps the KVCLUSTER_* variables of a real cluster out of this one.
        config = load_config(Config(), **settings)
        ray = stack.enter_context(LocalRay(num_nodes=num_nodes))
        stack.enter_context(interruptible())
        cluster = stack.enter_context(kvcluster.start(config))
        private = PrivateCluster(ray, cluster, ray.node_ids)
        private.wait_until_whole()
        yield private


def _settings(options: ReplayOptions, num_nodes: int) -> dict[str, Any]:
    blocks_per_pool = -(-(options.capacity_blocks or DEFAULT_CAPACITY_BLOCKS) // num_nodes)
    memory_bytes = arena_bytes(blocks_per_pool * options.num_ranks, options.part_bytes)
    if memory_bytes < _MIN_ARENA_BYTES:
        raise ValueError(
            f"each pool would have {memory_bytes} bytes and needs {_MIN_ARENA_BYTES}: "
            "raise --capacity-blocks or --block-bytes"
        )
    settings: dict[str, Any] = {"name": unique_name("replay"), "memory_bytes": memory_bytes}
    if options.policy is not None:
        settings["policy"] = options.policy
    if options.chaos:
        # Room for the witness in every pool, so that its quota holds whichever nodes are left.
        settings |= {"groups": witness.GROUPS, "memory_bytes": memory_bytes + witness.QUOTA_BYTES}
    return settings
