"""Stops a run. Any step may be repeated, so a second `down`, or the next `up`, finishes an interrupted one."""

import contextlib
import logging
import shlex
import time
from collections.abc import Collection, Mapping
from typing import Any

import psutil
import ray

from kvcluster._arena.supervisors import start_ticks
from kvcluster._core.announcements import announced_pools
from kvcluster._core.errors import KVClusterError
from kvcluster._core.settings.config import Config
from kvcluster._ray.actors.names import GATEWAY, MANAGER_PREFIX, POOL_PREFIX, PUBLISHER, role_of, shortened
from kvcluster._ray.actors.placement import head_node_id, is_selected
from kvcluster._ray.actors.roster import ActorReport, ActorRoster, describe_error, live_nodes, run_on
from kvcluster._ray.runs import reread_run

_GATEWAY_TIMEOUT_S = 5.0
_MANAGER_TIMEOUT_S = 5.0
_PUBLISHER_TIMEOUT_S = 8.0
_POOL_TIMEOUT_S = 15.0
_SWEEP_TIMEOUT_S = 60.0
_KILL_TIMEOUT_S = 30.0
_EXIT_TIMEOUT_S = 10.0
_PURGE_TIMEOUT_S = 3600.0
# A pool with a disk tier gets the time to save its memory at this rate.
_SLOWEST_DISK_BYTES_PER_S = 20e6
_DISK_TIMEOUT_S = 120.0
_POLL_S = 0.05

_log = logging.getLogger(__name__)


class Unreached(KVClusterError):
    """The cluster is down, but for what may remain on some nodes or in its shared files."""


def tear_down(roster: ActorRoster, purge: bool, orderly: bool = True) -> None:
    """Leave no actor, arena or GCS key. Unless `orderly`, actors are killed without being asked to stop."""
    name, run_id = roster.record.config.name, roster.record.run_id
    record = reread_run(roster.gcs, name, run_id)
    if record is None:
        return
    config, purge = record.config, purge or record.state == "purging"
    roster.gcs.put(name, record.model_copy(update={"state": "purging" if purge else "stopping"}).encode())

    outcomes = _stop(roster, GATEWAY, _GATEWAY_TIMEOUT_S if orderly else 0)
    # The publisher fetches the managers' last events as it stops.
    outcomes |= _stop(roster, PUBLISHER, _PUBLISHER_TIMEOUT_S if orderly else 0)
    # Managers go before pools, so that none takes the pools' leaving for a fault, or replaces them.
    outcomes |= _stop(roster, MANAGER_PREFIX, _MANAGER_TIMEOUT_S if orderly else 0)
    pool_nodes = {POOL_PREFIX + node.node_id: node.node_id for node in live_nodes() if is_selected(node, config)}
    outcomes |= dict.fromkeys(pool_nodes, "it was not running")
    outcomes |= _stop(roster, POOL_PREFIX, _pool_timeout_s(roster) if orderly else 0, purge)
    troubles = {actor: trouble for actor, trouble in outcomes.items() if trouble}
    _kill_all(roster, "")
    leftovers = _leftovers(roster.reports(), troubles, pool_nodes)
    # A pool that stops in order withdraws its announcement, so this also finds those of nodes that have died.
    for pool in announced_pools(roster.store):
        leftovers.setdefault(pool.node_id, [])
    unswept = _sweep_nodes(config, run_id, leftovers, purge) | (_purge_nodes(config) if purge else {})
    manager_nodes = roster.manager_nodes().values()
    files_problem = _purge_files_from(manager_nodes, config, run_id) if purge and config.gateway else ""

    roster.store.clear()
    if reread_run(roster.gcs, name, run_id) is not None:
        roster.gcs.delete(name)
    # An `up` or an upgrade may have created an actor meanwhile. One that comes after this finds no record, and ends.
    latecomers = dict.fromkeys(roster.names(), "it came late")
    _kill_all(roster, "")
    unswept |= _sweep_nodes(config, run_id, _leftovers(roster.reports(), latecomers, pool_nodes), purge)
    roster.store.clear()
    unsaved = [actor for actor in pool_nodes if actor in troubles]
    if unsaved and orderly and not purge and config.disk_path is not None:
        _log.warning("%d pools did not save their memory to disk; of one, %s", len(unsaved), troubles[unsaved[0]])
    _report_unswept(config, unswept, purge, files_problem)


def retire(roster: ActorRoster, name: str, for_good: bool = False) -> None:
    """End one actor. Unless `for_good`, a pool leaves its arena and disk to a successor."""
    if (handle := roster.handle(name)) is None:
        return
    report = roster.last_report(name)
    is_pool = role_of(name) == "pool"
    timeout_s = _pool_timeout_s(roster) if is_pool else _PUBLISHER_TIMEOUT_S
    try:
        ray.get(handle.stop.remote(False) if is_pool and for_good else handle.retire.remote(), timeout=timeout_s)
        report = None
    except ray.exceptions.RayError as error:
        _log.warning("%s did not stop by itself: %s", shortened(name), describe_error(error))
    _kill_all(roster, name)
    if report is not None:
        with contextlib.suppress(ray.exceptions.RayError):
            ray.get(run_on(report.node_id, _end_processes, [report]), timeout=_SWEEP_TIMEOUT_S)


def clean_up_after(config: Config, purge: bool) -> None:
    """Delete what a cluster that is not running has left on this machine, and with `purge` on Ray's other nodes."""
    # This goes first, because it refuses if the cluster turns out to be running on another Ray.
    if purge and config.gateway:
        _purge_files(config, "")
    _sweep(config, None, [], purge)
    if purge and ray.is_initialized():
        _report_unswept(config, _purge_nodes(config), purge)


def _purge_nodes(config: Config) -> dict[str, str]:
    """Purge every node, since a pool may have stopped or left the selection earlier. Returns the failures."""
    nodes = live_nodes()
    selected = {node.node_id for node in nodes if is_selected(node, config)}
    others: dict[str, list[ActorReport]] = {node.node_id: [] for node in nodes if node.node_id not in selected}
    # Most of these never had a pool, and need not even have kvcluster.
    if config.disk_path is not None and (failures := _sweep_nodes(config, None, others, purge=True)):
        _log.warning(
            "%d nodes outside node_selector were not purged, such as %s: %s", len(failures), *min(failures.items())
        )
    return _sweep_nodes(config, None, {node_id: [] for node_id in selected}, purge=True)


def _purge_files_from(manager_nodes: Collection[str], config: Config, run_id: str) -> str:
    """Only managers' nodes are sure to have the storages mounted. Returns why it failed, if it did."""
    nodes = live_nodes()
    try:
        for node_id in [node.node_id for node in nodes if node.node_id in manager_nodes] or [head_node_id(nodes)]:
            ray.get(run_on(node_id, _purge_files, config, run_id), timeout=_PURGE_TIMEOUT_S)
    except ray.exceptions.RayError as error:
        return describe_error(error)
    return ""


def _purge_files(config: Config, ended_run_id: str) -> None:
    from kvcluster._tair.storage.purge import purge_shared_files

    purge_shared_files(config, ended_run_id)


def _report_unswept(config: Config, unswept: Mapping[str, str], purge: bool, files_problem: str = "") -> None:
    problems = [_describe_unswept(config, unswept, purge)] if unswept else []
    if files_problem:
        retry = "mend that, and run `down --purge` with the cluster's settings where they are mounted"
        problems.append(f"its shared files remain ({files_problem}); {retry}")
    if problems:
        raise Unreached(f"cluster {config.name!r} is down, but {'; and '.join(problems)}")


def _describe_unswept(config: Config, unswept: Mapping[str, str], purge: bool) -> str:
    nodes = "; ".join(f"{node}: {cause}" for node, cause in sorted(unswept.items()))
    place = f" --shm-path {shlex.quote(config.shm_path)}" * (config.shm_path != Config().shm_path)
    advice = f"run `kvcluster clean{place}` there to remove any arena"
    if purge and config.disk_path is not None:
        advice += f", and delete the cluster's folders in {config.disk_path}"
    count = "1 node was" if len(unswept) == 1 else f"{len(unswept)} nodes were"
    return f"{count} not reached ({nodes}); {advice}"


def _pool_timeout_s(roster: ActorRoster) -> float:
    if roster.record.config.disk_path is None:
        return _POOL_TIMEOUT_S
    memory_bytes = max((report.memory_bytes for report in roster.reports(POOL_PREFIX).values()), default=0)
    return _DISK_TIMEOUT_S + memory_bytes / _SLOWEST_DISK_BYTES_PER_S


def _stop(roster: ActorRoster, prefix: str, timeout_s: float, *arguments: Any) -> dict[str, str]:
    """Ask actors to stop, then kill them. Returns for each why it did not stop by itself, or nothing."""
    handles = roster.handles(prefix)
    troubles = dict.fromkeys(handles, f"it did not answer within {timeout_s:.0f} s")
    if handles and timeout_s:
        calls = {handle.stop.options(max_task_retries=1).remote(*arguments): name for name, handle in handles.items()}
        for call in ray.wait(list(calls), num_returns=len(calls), timeout=timeout_s)[0]:
            try:
                ray.get(call)
                troubles[calls[call]] = ""
            except ray.exceptions.RayError as error:
                troubles[calls[call]] = describe_error(error)
    _kill_all(roster, prefix)
    return troubles


def _kill_all(roster: ActorRoster, prefix: str) -> None:
    deadline_s = time.monotonic() + _KILL_TIMEOUT_S
    while names := roster.names(prefix):
        if time.monotonic() > deadline_s:
            raise KVClusterError(f"Ray did not end {', '.join(names[:3])}; repeat the command")
        for name in names:
            roster.kill(name)
        time.sleep(_POLL_S)


def _leftovers(
    reports: Mapping[str, ActorReport], troubles: Mapping[str, str], pool_nodes: Mapping[str, str]
) -> dict[str, list[ActorReport]]:
    """The nodes where an actor did not clean up after itself, each with the processes that may still be there."""
    leftovers: dict[str, list[ActorReport]] = {pool_nodes[name]: [] for name in troubles if name in pool_nodes}
    for name in troubles.keys() & reports.keys():
        leftovers.setdefault(reports[name].node_id, []).append(reports[name])
    return leftovers


def _sweep_nodes(
    config: Config, run_id: str | None, leftovers: Mapping[str, list[ActorReport]], purge: bool
) -> dict[str, str]:
    """Clean up on these nodes. Returns why, for each one where that failed."""
    nodes = {node["NodeID"]: node for node in ray.nodes()}  # type: ignore[no-untyped-call]
    machine_of = {key: (node["NodeManagerAddress"], node["NodeManagerHostname"]) for key, node in nodes.items()}
    live_on = {machine_of[node_id]: node_id for node_id, node in nodes.items() if node["Alive"]}
    failures, calls = {}, {}
    for node_id, reports in leftovers.items():
        label = f"{node_id[:12]} at {machine_of[node_id][0]}" if node_id in nodes else node_id[:12]
        if node_id in nodes and machine_of[node_id] in live_on:
            # The machine of a dead node may have joined again as another.
            target = node_id if nodes[node_id]["Alive"] else live_on[machine_of[node_id]]
            calls[label] = run_on(target, _sweep, config, run_id, reports, purge)
        else:
            failures[label] = "it has left Ray"
    deadline_s = time.monotonic() + _SWEEP_TIMEOUT_S
    for label, call in calls.items():
        try:
            ray.get(call, timeout=max(_POLL_S, deadline_s - time.monotonic()))
        except ray.exceptions.GetTimeoutError:
            failures[label] = f"it did not answer within {_SWEEP_TIMEOUT_S:g} s"
        except (ray.exceptions.TaskUnschedulableError, ray.exceptions.NodeDiedError):
            failures[label] = "it has left Ray"
        except ray.exceptions.RayError as error:
            failures[label] = describe_error(error)
    return failures


def _sweep(config: Config, run_id: str | None, reports: list[ActorReport], purge: bool) -> None:
    from kvcluster._pool.disk.folder import purge_unlocked_folders
    from kvcluster._pool.memory.orphans import delete_unlocked_arenas, has_arena

    _end_processes(reports)
    delete_unlocked_arenas(config, run_id)
    # A pool that was killed before it reported its process keeps its arena locked until that has ended.
    deadline_s = time.monotonic() + _EXIT_TIMEOUT_S
    while run_id is not None and has_arena(config, run_id) and time.monotonic() < deadline_s:
        time.sleep(_POLL_S)
        delete_unlocked_arenas(config, run_id)
    if purge:
        purge_unlocked_folders(config)


def _end_processes(reports: list[ActorReport]) -> None:
    """A hung actor does not hear Ray's order to exit, and keeps its arena locked."""
    deadline_s = time.monotonic() + _KILL_TIMEOUT_S
    for report in reports:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(report.pid)
            if start_ticks(report.pid) == report.start_ticks:
                process.kill()
                while _holds_files(process) and time.monotonic() < deadline_s:
                    time.sleep(_POLL_S)


def _holds_files(process: psutil.Process) -> bool:
    # A process shows as a zombie as soon as its first thread has ended.
    return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
