"""Ray nodes that listen on loopback and connect to nothing else, and how a process joins them.

Ray has no public way to do either, so every use of its start-up internals is in this file.
"""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ray
import ray._private.node
from ray._private import ray_constants
from ray._private.parameter import RayParams
from ray._private.utils import write_ray_address

HOST = "127.0.0.1"
# Ray's minimum is 75 MiB. Blocks never pass through the object store.
_OBJECT_STORE_BYTES = 128 << 20
_NO_JOB = "ffffffff"
_SYSTEM_CONFIG = {
    # An idle worker per core only slows the start.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    # On one machine, a killed node can be given up after 5 s instead of 15.
    "health_check_period_ms": 1000,
}


class _LoopbackNode(ray._private.node.Node):
    def start_api_server(self, *, include_dashboard: bool | None, **options: Any) -> None:
        """Ray starts this process even without a dashboard, and it is the one that calls out."""
        if not include_dashboard:
            return
        # It queries the cloud's metadata address unless its home holds this file.
        home = Path(str(self._ray_params.temp_dir)) / "home"
        home.mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("{}\n")
        quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": f"http://{HOST}:9/"}
        user_base = os.environ.get("PYTHONUSERBASE") or os.path.expanduser("~/.local")
        with _environment({"HOME": str(home), "TMPDIR": str(home), "PYTHONUSERBASE": user_base, **quiet}):
            super().start_api_server(include_dashboard=include_dashboard, **options)


def start_node(folder: Path, head: Any, labels: dict[str, str], dashboard: bool) -> Any:
    """Start a node that joins `head`, or the head itself if that is None. Its processes die with this thread."""
    is_head = head is None
    make_parameters: Any = RayParams  # Several of its annotations are wrong.
    parameters = make_parameters(
        node_ip_address=HOST,
        gcs_address=None if is_head else head.gcs_address,
        temp_dir=str(folder / "ray"),  # Ray opens its own folder to everyone.
        session_name="session",
        labels=labels,
        object_store_memory=_OBJECT_STORE_BYTES,
        include_dashboard=dashboard,
        dashboard_host=HOST,
        dashboard_port=0,
        dashboard_agent_listen_port=0,
        min_worker_port=0,
        max_worker_port=0,
        no_monitor=True,
        include_log_monitor=is_head,
        # Ray's own metrics take a twentieth of a core, and without its dashboard nothing shows them.
        _system_config=_SYSTEM_CONFIG | {"enable_metrics_collection": dashboard} if is_head else {},
    )
    node = _LoopbackNode(parameters, head=is_head, shutdown_at_exit=False, spawn_reaper=True, ray_init_cluster=is_head)
    if is_head:
        # Without this note in its own folder, Ray sends a job to whichever Ray it first finds on the machine.
        write_ray_address(node.gcs_address, parameters.temp_dir)
    return node


def join(address: str, token_path: str) -> None:
    """Connect this process to a private Ray, and leave its environment as it was."""
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": token_path, "RAY_AUTH_TOKEN": None}
    was_enabled, ray_constants.ENABLE_RAY_CLUSTER = ray_constants.ENABLE_RAY_CLUSTER, False
    try:
        # PYTHONBREAKPOINT is listed because `ray.init` sets it.
        with _environment(token | {"PYTHONBREAKPOINT": None}):
            _reload_token()
            become_driver(address)
    except BaseException:
        leave()
        raise
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = was_enabled


def become_driver(address: str) -> None:
    """Like `ray.init`, without its greeting. What tasks and actors print shows as usual, unless it has been hidden."""
    logger, is_shown = logging.getLogger("ray"), ray._private.worker._worker_logs_enabled
    level = logger.level
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=None if is_shown else False)
    finally:
        if is_shown:
            logger.setLevel(level)


def leave() -> None:
    ray.shutdown()
    _reload_token()


def show_ray_messages(is_shown: bool) -> None:
    """Even without `log_to_driver`, Ray prints each death of an actor or a node on stdout, which may hold JSON."""
    ray._private.worker._worker_logs_enabled = is_shown


def keep_stderr_from_drivers() -> None:
    """Ray copies a worker's log to the driver of the job that the log last named, so this names none that exists."""
    print(f"{ray_constants.LOG_PREFIX_JOB_ID}{_NO_JOB}", file=sys.stderr, flush=True)


def _reload_token() -> None:
    """Ray reads its token, and whether to use one, once per process."""
    raylet: Any = ray._raylet
    raylet.Config.initialize("")
    raylet.AuthenticationTokenLoader.instance().reset_cache()


@contextlib.contextmanager
def _environment(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Set variables, or unset those given as None, until the block ends."""
    before = {name: os.environ.get(name) for name in changes}
    try:
        _set_variables(changes)
        yield
    finally:
        _set_variables(before)


def _set_variables(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
