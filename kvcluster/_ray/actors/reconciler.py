"""Makes a run's actors match its configuration and Ray's nodes."""

import logging
from collections.abc import Sequence
from typing import Any

import ray

from kvcluster._core.announcements import announce_live_nodes, manager_name, withdraw_manager
from kvcluster._core.settings.config import Config
from kvcluster._ray.actors.names import GATEWAY, MANAGER_PREFIX, POOL_PREFIX, PUBLISHER, UPGRADE_LOCK
from kvcluster._ray.actors.placement import RayNode, head_node_id, is_selected, place_manager
from kvcluster._ray.actors.roster import ActorReport, ActorRoster, describe_error, describe_failure

RETRY_AFTER_S = 20.0
# A standby moves to a better node only once nodes and managers have stayed as they are for this long.
SETTLE_S = 30.0

_log = logging.getLogger(__name__)


def wanted_actors(config: Config, nodes: Sequence[RayNode]) -> list[str]:
    managers = [manager_name(index) for index in range(config.num_managers)]
    pools = [POOL_PREFIX + node.node_id for node in nodes if is_selected(node, config)]
    return [*managers, *pools, PUBLISHER, *[GATEWAY] * config.gateway]


class Reconciler:
    """Run by `start` and then by the leader. Every step is safe to repeat, and to run in two processes at once."""

    def __init__(self, roster: ActorRoster) -> None:
        self._roster = roster
        self._config = roster.record.config
        # For each actor that is starting: its node, and a call that returns once it has started.
        self._starting: dict[str, tuple[str, Any]] = {}
        self._retry_at_s: dict[str, float] = {}
        self._nodes_unfit_for_managers: set[str] = set()
        self._unwanted_before: set[str] = set()
        self._layout: object = None
        self._layout_since_s = 0.0

    def step(self, nodes: Sequence[RayNode], now_s: float, leader: str | None = None) -> None:
        """Create what is missing. With `leader`, the caller's own name, also remove and move what is misplaced."""
        failures = self._collect_starts(now_s)
        wanted, existing = wanted_actors(self._config, nodes), set(self._roster.names())
        if self._config.disk_path is not None:
            # This precedes the first manager, which serves no disk's blocks until these nodes' pools have reported.
            announce_live_nodes(self._roster.store, [node.node_id for node in nodes if is_selected(node, self._config)])
        if UPGRADE_LOCK in existing:
            return
        manager_nodes = self._manager_nodes(existing)
        for name in wanted:
            if name not in existing and name not in self._starting and now_s >= self._retry_at_s.get(name, now_s):
                if name.startswith(MANAGER_PREFIX):
                    node_id = manager_nodes[name] = self._place(name, nodes, manager_nodes)
                elif name.startswith(POOL_PREFIX):
                    node_id = name.removeprefix(POOL_PREFIX)
                else:
                    node_id = head_node_id(nodes)
                self._watch(name, node_id, self._roster.create(name, node_id))
        if leader is not None:
            for failure in failures:
                _log.warning("%s", failure)
            # What an interrupted upgrade has yet to remove may lead, or hold blocks. That is for the next upgrade.
            live_pools = {POOL_PREFIX + node.node_id for node in nodes}
            spared = {name for name in existing if name in live_pools or not name.startswith(POOL_PREFIX)}
            self._remove_unwanted(existing, {*wanted, *spared})
            self._move_a_standby(nodes, manager_nodes, leader, now_s)

    def watch_existing(self) -> None:
        """Also wait for the actors that somebody else has created."""
        reports = self._roster.reports()
        for name, handle in self._roster.handles().items():
            if name == UPGRADE_LOCK:
                continue
            report = reports.get(name)
            node_id = name.removeprefix(POOL_PREFIX) if name.startswith(POOL_PREFIX) else report and report.node_id
            self._watch(name, node_id or "", handle)

    @property
    def starting(self) -> list[str]:
        return list(self._starting)

    @property
    def failed(self) -> list[str]:
        """The actors whose last start failed."""
        return [name for name in self._retry_at_s if name not in self._starting]

    def _watch(self, name: str, node_id: str, handle: Any) -> None:
        self._starting[name] = (node_id, handle.ready.options(max_task_retries=-1).remote())

    def _collect_starts(self, now_s: float) -> list[str]:
        """Returns a line for each start that has failed since the last call."""
        failures = []
        for name, (node_id, call) in list(self._starting.items()):
            if not ray.wait([call], timeout=0)[0]:
                continue
            del self._starting[name]
            try:
                ray.get(call)
                self._retry_at_s.pop(name, None)
            except ray.exceptions.RayError as error:
                self._retry_at_s[name] = now_s + RETRY_AFTER_S
                failures.append(self._note_failure(name, node_id, error))
        return failures

    def _note_failure(self, name: str, node_id: str, error: Exception) -> str:
        report = self._roster.last_report(name)
        # An actor reports its own failure more clearly, unless it never got to run.
        if report is None or not report.error:
            report = ActorReport(node_id, error=describe_error(error))
            self._roster.report(name, report)
        if name.startswith(MANAGER_PREFIX):
            self._nodes_unfit_for_managers.add(node_id)
        return describe_failure(name, report)

    def _manager_nodes(self, existing: set[str]) -> dict[str, str]:
        placed = self._roster.manager_nodes() | {name: node_id for name, (node_id, _) in self._starting.items()}
        return {name: placed[name] for name in existing & placed.keys() if name.startswith(MANAGER_PREFIX)}

    def _place(self, name: str, nodes: Sequence[RayNode], manager_nodes: dict[str, str]) -> str:
        taken = [node_id for other, node_id in manager_nodes.items() if other != name]
        return place_manager(nodes, self._config, taken, self._nodes_unfit_for_managers, manager_nodes.get(name))

    def _remove_unwanted(self, existing: set[str], wanted: set[str]) -> None:
        # A pool that `start` has just put on a new node is not in our older list of nodes, so check twice.
        unwanted = {*existing, *self._roster.reported_names(), *self._retry_at_s} - wanted
        for name in unwanted & self._unwanted_before:
            self._roster.kill(name)
            if name.startswith(MANAGER_PREFIX):
                withdraw_manager(self._roster.store, name)
            self._roster.forget(name)
            self._starting.pop(name, None)
            self._retry_at_s.pop(name, None)
        self._unwanted_before = unwanted

    def _move_a_standby(
        self, nodes: Sequence[RayNode], manager_nodes: dict[str, str], leader: str, now_s: float
    ) -> None:
        """Nodes often join after `up`, and Ray restarts a manager anywhere. The next step recreates it."""
        node_ids = {node.node_id for node in nodes}
        self._nodes_unfit_for_managers &= node_ids
        if self._starting.keys() - {PUBLISHER, GATEWAY} or self._layout != (node_ids, manager_nodes):
            self._layout, self._layout_since_s = (node_ids, manager_nodes), now_s
        if now_s - self._layout_since_s < SETTLE_S:
            return
        for name, node_id in manager_nodes.items():
            if name != leader and self._place(name, nodes, manager_nodes) != node_id:
                _log.info("moving %s to a better node", name)
                self._roster.kill(name)
                self._layout_since_s = now_s
                return
