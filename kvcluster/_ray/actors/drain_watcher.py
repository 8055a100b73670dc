"""What the leader does about nodes that are leaving, or that an autoscaler should be free to remove."""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ray

from kvcluster._client.admin import drains
from kvcluster._client.admin.admin import Admin
from kvcluster._client.stub.stub import Stub
from kvcluster._core.errors import KVClusterError
from kvcluster._protocol.drain_messages import MAX_DRAIN_TIMEOUT_S, DrainProgress
from kvcluster._ray.actors.names import POOL_PREFIX, UPGRADE_LOCK
from kvcluster._ray.actors.placement import RayNode, nodes_unfit_for_managers
from kvcluster._ray.actors.roster import ActorRoster, draining_nodes

# A drain ends this long before Ray's deadline, so that the leader has time to leave the node.
_HAND_OVER_S = 3.0
_log = logging.getLogger(__name__)


class DrainWatcher:
    """Run by the leader before each step of the reconciler. All of it is safe for the next leader to repeat."""

    def __init__(self, roster: ActorRoster, stub: Stub) -> None:
        self._roster, self._admin = roster, Admin(stub.shared_session)
        self._drains: dict[str, DrainProgress] = {}
        # Of the nodes that Ray drains: those whose drain has been started, and the calls that stop their pools.
        self._started: set[str] = set()
        self._stopping: dict[str, Any] = {}
        self._moved_standbys: set[tuple[str, str]] = set()
        self._problem = ""

    def step(self, nodes: Sequence[RayNode]) -> list[RayNode]:
        """Returns the nodes for the reconciler: marked if they are drained, and without those that we have let go."""
        live_ids = {node.node_id for node in nodes}
        leaving = {node_id: due_ms for node_id, due_ms in draining_nodes().items() if node_id in live_ids}
        self._started &= leaving.keys()
        self._stopping = {node_id: call for node_id, call in self._stopping.items() if node_id in leaving}
        try:
            self._start_drains(leaving)
            self._move_managers(self._marked(nodes, leaving))
            self._problem = ""
        except KVClusterError as error:
            if str(error) != self._problem:
                _log.warning("cannot clear a node: %s", error)
            self._problem = str(error)
        released = {node_id for node_id in leaving if self._release(node_id)}
        return [node for node in self._marked(nodes, leaving) if node.node_id not in released]

    def _marked(self, nodes: Sequence[RayNode], leaving: dict[str, int]) -> list[RayNode]:
        return [replace(node, is_draining=node.node_id in self._drains or node.node_id in leaving) for node in nodes]

    def _start_drains(self, leaving: dict[str, int]) -> None:
        for node_id, due_ms in leaving.items():
            is_started = node_id in self._started and node_id in self._drains
            if not is_started and self._roster.handle(POOL_PREFIX + node_id) is not None:
                left_s = due_ms / 1000 - time.time()
                timeout_s = left_s - min(_HAND_OVER_S, left_s / 2) if due_ms else drains.DEFAULT_TIMEOUT_S
                _log.info("Ray is draining node %s, so its blocks move", node_id[:12])
                self._drains.pop(node_id, None)
                drains.start_drain(self._admin, node_id, min(max(0.0, timeout_s), MAX_DRAIN_TIMEOUT_S))
                self._started.add(node_id)
        self._drains = drains.list_drains(self._admin).by_node

    def _move_managers(self, nodes: Sequence[RayNode]) -> None:
        unfit = nodes_unfit_for_managers(nodes, self._roster.record.config)
        self._moved_standbys = {moved for moved in self._moved_standbys if moved[1] in unfit}
        if not 0 < len(unfit) < len(nodes):
            return
        placed = self._roster.manager_nodes()
        if unfit.isdisjoint(placed.values()) or self._roster.handle(UPGRADE_LOCK) is not None:
            return
        leader = self._admin.status().leader
        for name, node_id in placed.items():
            # The reconciler makes it again elsewhere. If it comes back here, no other node would have it.
            if name != leader.name and node_id in unfit and (name, node_id) not in self._moved_standbys:
                self._moved_standbys.add((name, node_id))
                self._roster.kill(name)
        # A new leader would not know which blocks are hot, so the blocks go first.
        if leader.node_id not in self._drains or self._drains[leader.node_id].is_over:
            drains.move_leader_off(self._admin, unfit, ())

    def _release(self, node_id: str) -> bool:
        """Ray keeps a draining node until it has no actor. Returns whether its pool has stopped."""
        if node_id not in self._stopping:
            if (pool := self._roster.handle(POOL_PREFIX + node_id)) is None:
                return True
            if node_id not in self._drains or not self._drains[node_id].is_over:
                return False
            self._stopping[node_id] = pool.stop.remote(False)
        return bool(ray.wait([self._stopping[node_id]], timeout=0)[0])
