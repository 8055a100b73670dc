"""`start`, `attach` and the `Cluster` that they return."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any, Self

import ray

from kvcluster._client.admin import Admin
from kvcluster._client.stub import Stub
from kvcluster._contract.config import Config, cluster_name, load_config
from kvcluster._contract.errors import KVClusterError
from kvcluster._contract.status import Status
from kvcluster._ray import session
from kvcluster._ray.actors import open_roster
from kvcluster._ray.administration import Administration
from kvcluster._ray.discovery import ByName, not_running
from kvcluster._ray.gcs import Gcs
from kvcluster._ray.placement import is_selected
from kvcluster._ray.reconciler import Reconciler
from kvcluster._ray.roster import MANAGER_PREFIX, POOL_PREFIX, PUBLISHER, Handle, Roster, describe_failure, live_nodes
from kvcluster._ray.runs import RunRecord, find_managers, read_run, reread_run
from kvcluster._ray.teardown import clean_up_after, tear_down

# Covers installing a runtime_env, compiling kernels and reserving a large arena.
_START_TIMEOUT_S = 600.0
_GCS_TIMEOUT_S = 30.0
_POLL_S = 0.1

# Takes what is going on, and the finished fraction.
_Progress = Callable[[str, float], None]


class Cluster(Administration):
    """A running cluster, from `start` or `attach`. Leaving a `with` block stops it only if `start` started it."""

    def __init__(self, record: RunRecord, is_owner: bool = False) -> None:
        self._record = record
        self._is_owner = is_owner
        self._is_down = False
        self._admin = Admin(Stub(discover=ByName(self.config.name)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_owner:
            self.down()

    def __reduce__(self) -> tuple[Any, ...]:
        return attach, (self.config.name,)

    def __repr__(self) -> str:
        return f"<kvcluster.Cluster {self.config.name!r}>"

    @property
    def config(self) -> Config:
        return self._record.config

    @property
    def leader(self) -> Handle:
        """The actor that leads now. It has the methods of `Stub`, which keep working after it is deposed."""
        address = self.status().leader.address
        roster = self._roster()
        for name, report in roster.reports(MANAGER_PREFIX).items():
            if report.address == address and (handle := roster.handle(name)) is not None:
                return handle
        raise KVClusterError("the leader has just changed; try again")

    @property
    def managers(self) -> list[Handle]:
        return list(self._roster().handles(MANAGER_PREFIX).values())

    @property
    def pools(self) -> list[Handle]:
        return list(self._roster().handles(POOL_PREFIX).values())

    @property
    def publisher(self) -> Handle:
        if (handle := self._roster().handle(PUBLISHER)) is None:
            raise KVClusterError("the publisher is not running; the leader will start another")
        return handle

    def status(self) -> Status:
        """The leader's view, with a warning for each actor that could not start."""
        roster = self._roster()
        status = self._admin.status()
        with contextlib.suppress(OSError):  # The leader serves without the GCS, so its view is still of use.
            reports = roster.reports()
            status.warnings += [describe_failure(name, report) for name, report in reports.items() if report.error]
        if not status.pools and self.config.node_selector:
            status.warnings.append(f"no pool is running on a node with the labels {self.config.node_selector}")
        return status

    def client_env(self) -> dict[str, str]:
        """The variables with which `connect()` works without Ray. One of them is the cluster's secret."""
        addresses, secret = find_managers(self._roster().gcs, self.config.name) or ([], "")
        if not addresses:
            raise KVClusterError(f"cluster {self.config.name!r} has no manager running; run `kvcluster up`")
        return {"KVCLUSTER_ADDRESS": ",".join(addresses), "KVCLUSTER_SECRET": secret}

    def down(self, purge: bool = False) -> None:
        """Stop the cluster, and the Ray that was started for it. `purge` deletes the disk tier's data."""
        if self._is_down or not session.connect("none"):
            return
        gcs = Gcs.of_this_process(_GCS_TIMEOUT_S)
        try:
            tear_down(Roster(gcs, self._record), purge)
            self._is_down = True
        finally:
            session.stop_ray_if_unused(gcs)

    def _roster(self) -> Roster:
        """Raises if this run has ended, so that a later cluster of the same name is never taken for it."""
        if self._is_down or not session.connect("none"):
            raise not_running(self.config.name)
        gcs = Gcs.of_this_process()
        with contextlib.suppress(OSError):
            if reread_run(gcs, self.config.name, self._record.run_id) is None:
                raise not_running(self.config.name)
        return Roster(gcs, self._record)

    def _running_admin(self) -> Admin:
        self._roster()
        return self._admin


def start(config: Config | str | os.PathLike[str] | None = None, /, **settings: Any) -> Cluster:
    """Start a cluster, or attach to the running one of that name, and return once it serves.

    `config` is a `Config` or a TOML file, and `settings` are fields of `Config`. Without a running Ray, a private
    one starts on loopback and ends with the cluster or this process. Raises `KVClusterError` if a running cluster
    differs from an explicit setting, or if a new one cannot start, in which case nothing is left behind.
    """
    return bring_up(load_config(config, **settings), "private")


def attach(name: str | None = None) -> Cluster:
    """Return the running cluster of that name, or else of `KVCLUSTER_NAME` or "default". Raises if there is none."""
    name = cluster_name(name)
    if (cluster := _find(name)) is None:
        raise not_running(name)
    return cluster


def _find(name: str) -> Cluster | None:
    if not session.connect("none"):
        return None
    record = read_run(Gcs.of_this_process(_GCS_TIMEOUT_S), name)
    return None if record is None else Cluster(record)


def take_down(config: Config, purge: bool) -> bool:
    """Stop the cluster that `config` names. Returns whether there was one."""
    if (cluster := _find(config.name)) is not None:
        cluster.down(purge)
        return True
    try:
        if purge and config.disk_path is None:
            raise KVClusterError(
                f"cluster {config.name!r} is not running, so nothing was purged; "
                "give its disk_path with --config, or run `up` first"
            )
        # Its Ray may have been killed, which leaves the arenas behind.
        clean_up_after(_with_absolute_paths(config), purge)
    finally:
        if ray.is_initialized():
            session.stop_ray_if_unused(Gcs.of_this_process(_GCS_TIMEOUT_S))
    return False


def bring_up(config: Config, fallback: session.Fallback, show: _Progress = lambda *_: None) -> Cluster:
    config = _with_absolute_paths(config)
    session.connect(fallback)
    gcs = Gcs.of_this_process(_GCS_TIMEOUT_S)
    proposal = RunRecord(config=config)
    try:
        record = _claim_name(gcs, proposal)
        cluster = Cluster(record, is_owner=record.run_id == proposal.run_id)
        _wait_until_serving(cluster, open_roster(gcs, record), show)
    except BaseException:
        tear_down(Roster(gcs, proposal), purge=False, orderly=False)
        session.stop_ray_if_unused(gcs)
        raise
    return cluster


def _with_absolute_paths(config: Config) -> Config:
    # Actors do not share the caller's working directory.
    paths = {key: getattr(config, key) for key in config.model_fields_set if key.endswith(("_path", "_file"))}
    return config.model_copy(
        update={key: os.path.abspath(os.path.expanduser(path)) for key, path in paths.items() if path is not None}
    )


def _claim_name(gcs: Gcs, proposal: RunRecord) -> RunRecord:
    """Returns the proposal if it took the name, and otherwise the run that has the name."""
    config = proposal.config
    while True:
        gcs.put_if_absent(config.name, proposal.encode())
        record = read_run(gcs, config.name)
        if record is not None and record.state == "running":
            break
        if record is not None:
            tear_down(Roster(gcs, record), purge=False)
    differences = [
        f"{key} is {getattr(record.config, key)!r}, not {getattr(config, key)!r}"
        for key in sorted(config.model_fields_set)
        if getattr(record.config, key) != getattr(config, key)
    ]
    if differences:
        raise KVClusterError(
            f"cluster {config.name!r} is running with other settings ({'; '.join(differences)}); "
            "stop it first, or choose another name"
        )
    return record


def _wait_until_serving(cluster: Cluster, roster: Roster, show: _Progress) -> None:
    """Create the actors that are missing. A new cluster needs all of them; a running one, a manager and a pool."""
    reconciler = Reconciler(roster)
    reconciler.watch_existing()
    deadline_s = time.monotonic() + _START_TIMEOUT_S
    waiting_for = "its actors"
    while time.monotonic() < deadline_s:
        record = reread_run(roster.gcs, cluster.config.name, roster.record.run_id)
        if record is None or record.state != "running":
            raise KVClusterError(f"cluster {cluster.config.name!r} was stopped while it was starting")
        nodes = live_nodes()
        reconciler.step(nodes, time.monotonic())
        wanted = reconciler.wanted(nodes)
        failed = [name for name in reconciler.failed if name in wanted]
        if failed and (cluster._is_owner or _leaves_a_role_empty(failed, wanted)):
            report = roster.last_report(failed[0])
            raise KVClusterError(describe_failure(failed[0], report) if report else f"{failed[0]} could not start")
        if reconciler.starting:
            waiting_for = ", ".join(name[:20] for name in reconciler.starting[:3])
        else:
            node_ids = {node.node_id for node in nodes if is_selected(node, cluster.config)}
            node_ids -= {name.removeprefix(POOL_PREFIX) for name in failed}
            if not (waiting_for := _not_serving(cluster, node_ids)):
                return
        show(f"Waiting for {waiting_for}", 1 - (len(reconciler.starting) + 1) / (len(wanted) + 1))
        time.sleep(_POLL_S)
    raise KVClusterError(f"the cluster did not start within {_START_TIMEOUT_S:g} s; it was waiting for {waiting_for}")


def _leaves_a_role_empty(failed: list[str], wanted: list[str]) -> bool:
    roles = ({name for name in wanted if name.startswith(prefix)} for prefix in (MANAGER_PREFIX, POOL_PREFIX))
    return any(names and names <= set(failed) for names in roles)


def _not_serving(cluster: Cluster, node_ids: set[str]) -> str:
    """What keeps the cluster from serving with a pool on each of these nodes, or nothing."""
    try:
        status = cluster._admin.status()
    except KVClusterError as error:
        return f"a leader ({error})"
    if cluster._is_owner and status.publisher is None:
        return "the publisher"
    missing = node_ids - {pool.node_id for pool in status.pools if pool.state == "serving"}
    return f"the pool on node {min(missing)[:12]} to serve" if missing else ""
