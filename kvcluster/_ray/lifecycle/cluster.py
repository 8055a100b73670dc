"""`start`, `attach` and the `Cluster` that they return."""

import contextlib
import logging
import os
from typing import Any, Self

import ray

from kvcluster._client.admin.admin import Admin
from kvcluster._client.stub.stub import Stub
from kvcluster._core.errors import KVClusterError
from kvcluster._core.group_secrets import metrics_token
from kvcluster._core.settings.config import Config, cluster_name
from kvcluster._core.status import GatewayStatus, Status
from kvcluster._ray.actors.actors import job_environment, open_roster
from kvcluster._ray.actors.names import GATEWAY, MANAGER_PREFIX, POOL_PREFIX, PUBLISHER
from kvcluster._ray.actors.placement import check_selector
from kvcluster._ray.actors.roster import Handle, Roster, describe_failure, live_nodes
from kvcluster._ray.discovery import ByName, not_running
from kvcluster._ray.gcs import Gcs
from kvcluster._ray.lifecycle import session
from kvcluster._ray.lifecycle.administration import Administration
from kvcluster._ray.lifecycle.ended_secrets import with_recorded_versions
from kvcluster._ray.lifecycle.startup import Progress, wait_until_serving
from kvcluster._ray.lifecycle.teardown import Unreached, clean_up_after, tear_down
from kvcluster._ray.runs import RunRecord, find_managers, read_run, reread_run
from kvcluster._ray.upgrade.changes import Difference, RequestedSettings, complete, setting_differences
from kvcluster._ray.upgrade.release import Release, this_release
from kvcluster._ray.upgrade.upgrade import OnDifferences, differences, upgrade

_GCS_TIMEOUT_S = 30.0

_log = logging.getLogger(__name__)


class Cluster(Administration):
    """A running cluster, from `start` or `attach`. Leaving a `with` block stops it only if `start` started it."""

    def __init__(self, record: RunRecord, is_owner: bool = False) -> None:
        self._record = record
        self._is_owner = is_owner
        self._is_down = False
        self._admin = Admin(Stub(discover=ByName(self.config.name)).shared_session)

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
            if (gateway := reports.get(GATEWAY)) and gateway.address:
                status.gateway = GatewayStatus(node_id=gateway.node_id, pid=gateway.pid, endpoints=gateway.endpoints)
        if not status.pools and self.config.node_selector:
            status.warnings.append(f"no pool is running on a node with the labels {self.config.node_selector}")
        return status

    def client_env(self, group: str | None = None) -> dict[str, str]:
        """The variables with which `connect()` works without Ray. One of them is the admin secret.

        With `group`, the secret is that group's own, which reaches its instances and nothing else.
        """
        roster = self._roster()
        addresses, secret = find_managers(roster.gcs, self.config.name) or ([], "")
        if not addresses:
            raise KVClusterError(f"cluster {self.config.name!r} has no manager running; run `kvcluster up`")
        # Managers move, but the publisher stays on the head, and names them.
        if (publisher := roster.last_report(PUBLISHER)) and publisher.address:
            addresses.append(publisher.address)
        if group is not None:
            secret = self._admin.group_secret(group)
        return {"KVCLUSTER_ADDRESS": ",".join(addresses), "KVCLUSTER_SECRET": secret}

    def metrics_token(self) -> str:
        """The bearer token with which a scrape from beyond loopback sees the names of groups and instances."""
        return metrics_token(self._roster().record.secret)

    def apply(self, config: Config | str | os.PathLike[str] | None = None, /, **settings: Any) -> list[str]:
        """Bring the cluster to these settings and to this job's code, and return a line for each difference.

        It takes what `start` takes, replaces the actors concerned one at a time, and keeps the cached blocks. Raises
        `KVClusterError`, before anything is touched if a change cannot be applied. Safe to repeat.
        """
        requested = RequestedSettings.read(config, **{"name": self.config.name} | settings)
        if requested.name != self.config.name:
            raise ValueError(f"a cluster cannot be renamed, and this one is {self.config.name!r}")
        found: list[Difference] = []
        self._upgrade(requested, found.extend, lambda *_: None)
        return [str(difference) for difference in found]

    def down(self, *, purge: bool = False) -> None:
        """Stop the cluster, and the Ray that was started for it. `purge` deletes the disk tier and shared files.

        Raises `KVClusterError`, once all else is done, if a node that had a pool could not be reached.
        """
        if self._is_down or not session.connect("none"):
            return
        gcs = Gcs.of_this_process(_GCS_TIMEOUT_S)
        try:
            tear_down(Roster(gcs, self._record), purge)
            self._is_down = True
        finally:
            session.stop_ray_if_unused(gcs)

    def _upgrade(self, requested: RequestedSettings, on_differences: OnDifferences, show: Progress) -> None:
        self._roster()
        roster = Roster(Gcs.of_this_process(_GCS_TIMEOUT_S), self._record)
        self._record = upgrade(roster, self._admin, requested, on_differences, show)

    def _roster(self) -> Roster:
        """Raises if this run has ended, so that a later cluster of the same name is never taken for it."""
        if self._is_down or not session.connect("none"):
            raise not_running(self.config.name)
        gcs = Gcs.of_this_process()
        with contextlib.suppress(OSError):
            if (record := reread_run(gcs, self.config.name, self._record.run_id)) is None:
                raise not_running(self.config.name)
            self._record = record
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
    return bring_up(RequestedSettings.read(config, **settings), "private")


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
        cluster.down(purge=purge)
        return True
    try:
        if purge and config.disk_path is None and not config.gateway:
            raise KVClusterError(
                f"cluster {config.name!r} is not running, so nothing was purged; "
                "give its disk_path with --config, or run `up` first"
            )
        # Its Ray may have been killed, which leaves the arenas behind.
        clean_up_after(complete(config), purge)
    finally:
        if ray.is_initialized():
            session.stop_ray_if_unused(Gcs.of_this_process(_GCS_TIMEOUT_S))
    return False


def bring_up(
    requested: RequestedSettings,
    fallback: session.Fallback,
    show: Progress = lambda *_: None,
    on_differences: OnDifferences | None = None,
    apply: bool = False,
) -> Cluster:
    """Start, mend or with `apply` upgrade. Only a caller that takes the differences minds the running code."""
    running = _find(requested.name)
    if running is None or running._record.state != "running":
        running = _start_new(requested, fallback, show)
        if running._is_owner:
            return running
    gcs, record = Gcs.of_this_process(_GCS_TIMEOUT_S), running._record
    if apply:
        running._upgrade(requested, on_differences or (lambda _: None), show)
        return running
    wanted = requested.applied_to(record, this_release(job_environment()))
    found = setting_differences(record, wanted) if on_differences is None else differences(Roster(gcs, record), wanted)
    if found:
        if on_differences is not None:
            on_differences(found)
        summary = "; ".join(f"{each.subject} is {each.running}, not {each.wanted}" for each in found)
        remedy = "`Cluster.apply`" if on_differences is None else "`up --apply`"
        raise KVClusterError(
            f"cluster {requested.name!r} differs from what was asked for ({summary}); {remedy} changes it"
        )
    wait_until_serving(open_roster(gcs, record), running._admin, False, show)
    return running


def _start_new(requested: RequestedSettings, fallback: session.Fallback, show: Progress) -> Cluster:
    """Returns the cluster that has the name, which is not waited for if another caller was first."""
    proposal = requested.new_run(Release())  # A mistake in the settings must not start a Ray.
    session.connect(fallback)
    gcs = Gcs.of_this_process(_GCS_TIMEOUT_S)
    proposal = proposal.model_copy(update={"release": this_release(job_environment())})
    try:
        check_selector(live_nodes(), proposal.config)
        record = _claim_name(gcs, with_recorded_versions(proposal))
        cluster = Cluster(record, is_owner=record.run_id == proposal.run_id)
        if cluster._is_owner:
            wait_until_serving(open_roster(gcs, record), cluster._admin, True, show)
    except BaseException:
        _clear_away(Roster(gcs, proposal), orderly=False)
        session.stop_ray_if_unused(gcs)
        raise
    return cluster


def _claim_name(gcs: Gcs, proposal: RunRecord) -> RunRecord:
    """Returns the proposal if it took the name, and otherwise the run that has the name."""
    while True:
        gcs.put_if_absent(proposal.config.name, proposal.encode())
        record = read_run(gcs, proposal.config.name)
        if record is not None and record.state == "running":
            return record
        if record is not None:
            _clear_away(Roster(gcs, record), orderly=True)


def _clear_away(roster: Roster, orderly: bool) -> None:
    try:
        tear_down(roster, purge=False, orderly=orderly)
    except Unreached as error:
        _log.warning("%s", error)
