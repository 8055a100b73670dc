"""The Ray actors that host each service. Their arguments hold no secret: they read it from the GCS."""

import contextlib
import functools
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import psutil
import ray

from kvcluster._client.stub import STUB_METHODS, Stub
from kvcluster._contract.errors import KVClusterError
from kvcluster._contract.run import Node, Run
from kvcluster._ray.gcs import Gcs
from kvcluster._ray.placement import pool_memory_bytes
from kvcluster._ray.publisher import lower_priority_after
from kvcluster._ray.reconciler import Reconciler
from kvcluster._ray.roster import MANAGER_PREFIX, POOL_PREFIX, PUBLISHER, Report, Roster, describe_error, live_nodes
from kvcluster._ray.runs import RunRecord, find_managers, reread_run

if TYPE_CHECKING:
    from kvcluster._manager.service import ManagerService
    from kvcluster._pool.service import PoolService
    from kvcluster.events._service import PublisherService

_RECONCILE_PERIOD_S = 1.0
# Listing nodes holds the GIL for a time that grows with their number, so large clusters are listed less often.
_RECONCILE_PERIOD_PER_NODE_S = 0.02
_START_GCS_TIMEOUT_S = 30.0
_COMPILE_WAIT_S = 120.0
_POLL_S = 0.05
# Ray would restart an actor that is killed in its constructor for ever, and at once.
_MAX_CRASHES = 3

_Service = TypeVar("_Service", "ManagerService", "PoolService", "PublisherService")
_log = logging.getLogger(__name__)


class _Host(Generic[_Service]):
    """Starts a service and reports how that went. If it fails, the actor dies and the leader tries again later."""

    def __init__(self, cluster_name: str, run_id: str, name: str) -> None:
        _log_to_stderr()
        self._name = name
        gcs = Gcs.of_this_process(_START_GCS_TIMEOUT_S)
        record = reread_run(gcs, cluster_name, run_id)
        if record is None:
            raise KVClusterError(f"cluster {cluster_name!r} has been stopped")
        self._roster = open_roster(Gcs.of_this_process(), record)
        host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        node = Node(ray.get_runtime_context().get_node_id(), host)
        report = functools.partial(Report, node.node_id, os.getpid(), psutil.Process().create_time())
        patient_roster = Roster(gcs, record)
        earlier = patient_roster.last_report(name)
        num_crashes = earlier.num_crashes + 1 if earlier and earlier.is_starting else 0
        # A warning stays up during a retry.
        error_so_far = earlier.error if earlier else ""
        patient_roster.report(name, report(is_starting=True, num_crashes=num_crashes, error=error_so_far))
        try:
            if num_crashes >= _MAX_CRASHES:
                raise KVClusterError(f"its process died {num_crashes} times while starting; is memory short?")
            self._service: _Service = self._start(record.as_run(), node)
        except Exception as error:
            patient_roster.report(name, report(error=describe_error(error)))
            raise
        patient_roster.report(name, report(address=self._service.address))

    def ready(self) -> int:
        """Returns the process id, once the service has started."""
        return os.getpid()

    def _start(self, run: Run, node: Node) -> _Service:
        raise NotImplementedError


class Manager(_Host["ManagerService"]):
    """Has the methods of `Stub`, and on a standby too they reach the leader. The leader also reconciles."""

    def __init__(self, cluster_name: str, run_id: str, name: str) -> None:
        super().__init__(cluster_name, run_id, name)
        self.remove_all_connections()
        self._stopping = threading.Event()
        self._reconciling = threading.Thread(target=self._reconcile, name="reconcile", daemon=True)
        self._reconciling.start()

    def remove_all_connections(self) -> None:
        """Every job shares this actor, so it drops its connections but keeps its way to the cluster."""
        self._stub = Stub([self._service.address], self._roster.record.secret, discover=self._discover)

    def stop(self) -> None:
        """Once it returns, this manager creates no more actors and writes nothing to the GCS."""
        self._stopping.set()
        self._reconciling.join()
        self._service.stop()

    def _start(self, run: Run, node: Node) -> "ManagerService":
        from kvcluster._manager.service import ManagerService

        with _compiling("manager"):
            return ManagerService(run, self._roster.store, node, int(self._name.removeprefix(MANAGER_PREFIX)))

    def _discover(self) -> tuple[list[str], str]:
        return find_managers(self._roster.gcs, self._roster.record.config.name) or ([], self._roster.record.secret)

    def _reconcile(self) -> None:
        record, reconciler, period_s = self._roster.record, Reconciler(self._roster), _RECONCILE_PERIOD_S
        while not self._stopping.wait(period_s):
            if not self._service.is_leader:
                continue
            try:
                # This call has a deadline and Ray's own have none, so it goes first.
                current = reread_run(self._roster.gcs, record.config.name, record.run_id)
                if current is not None and current.state == "running":
                    nodes = live_nodes()
                    reconciler.step(nodes, time.monotonic(), leader=self._name)
                    period_s = max(_RECONCILE_PERIOD_S, _RECONCILE_PERIOD_PER_NODE_S * len(nodes))
            except OSError as error:
                _log.warning("cannot reconcile: %s", error)
            except Exception:
                _log.exception("cannot reconcile")


def _forward(method_name: str) -> Callable[..., Any]:
    def method(self: Manager, *args: Any, **kwargs: Any) -> Any:
        return getattr(self._stub, method_name)(*args, **kwargs)

    method.__name__ = method_name
    return method


for _method_name in STUB_METHODS:
    if not hasattr(Manager, _method_name):
        setattr(Manager, _method_name, _forward(_method_name))


class Pool(_Host["PoolService"]):
    """One node's arena and disk tier. After a restart it adopts them again."""

    _is_stopped = False

    def stop(self, purge: bool) -> None:
        """Save to disk or purge it, and delete the arena. Safe to repeat."""
        from kvcluster._storage.arena import delete_unlocked_arenas

        if not self._is_stopped:
            self._service.stop(purge)
            self._is_stopped = True
        delete_unlocked_arenas(self._roster.record.config)

    def _start(self, run: Run, node: Node) -> "PoolService":
        from kvcluster._pool.service import PoolService

        labels = next(other.labels for other in live_nodes() if other.node_id == node.node_id)
        memory_bytes = pool_memory_bytes(labels, run.config)
        with _compiling("pool"):
            return PoolService(run, self._roster.store, node, memory_bytes)


class Publisher(_Host["PublisherService"]):
    """Hands the managers' events to sinks, and serves the metrics. Nothing else depends on it."""

    def stop(self) -> None:
        """Deliver what is on its way, within a few seconds. Safe to repeat."""
        self._service.stop()

    def _start(self, run: Run, node: Node) -> "PublisherService":
        from kvcluster.events._service import PublisherService

        service = PublisherService(run, self._roster.store, node)
        lower_priority_after(service.wait_until_at_work)
        return service


def open_roster(gcs: Gcs, record: RunRecord) -> Roster:
    """A roster that can create actors."""
    # Wrapped here and not by a decorator, so that the classes are pickled by name and not by value.
    classes = {MANAGER_PREFIX: ray.remote(Manager), POOL_PREFIX: ray.remote(Pool), PUBLISHER: ray.remote(Publisher)}
    return Roster(gcs, record, classes)


@contextlib.contextmanager
def _compiling(role: str) -> Iterator[None]:
    """Let one process of a machine compile a role's kernels while the others wait to load them from the cache."""
    deadline_s = time.monotonic() + _COMPILE_WAIT_S
    # An abstract socket's name is a lock that needs no file and dies with its holder. Nothing listens on it.
    with socket.socket(socket.AF_UNIX) as lock:
        while time.monotonic() < deadline_s:
            with contextlib.suppress(OSError):
                lock.bind(f"\0kvcluster-{os.getuid()}-compiling-{role}")
                break
            time.sleep(_POLL_S)
        yield


def _log_to_stderr() -> None:
    """Ray keeps an actor's stderr in its log folder."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logger = logging.getLogger("kvcluster")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
