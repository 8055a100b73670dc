"""The process that owns a private Ray: it starts the nodes, and ends every process and file that they leave."""

import contextlib
import ctypes
import fcntl
import json
import os
import secrets
import shutil
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from kvcluster._core.errors import KVClusterError
from kvcluster._ray.private_ray import control

if TYPE_CHECKING:
    from kvcluster._ray.gcs import Gcs

_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.2
_REQUEST_TIMEOUT_S = 5.0
_KILL_TIMEOUT_S = 20.0
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Daemon:
    """Runs on the main thread only: Ray's processes die with the thread that started them."""

    def __init__(self, folder: Path, dashboard: bool) -> None:
        self._folder = folder
        self._dashboard = dashboard
        self._nodes: dict[str, Any] = {}
        self._head: Any = None
        self.is_stopped = False

    def describe(self) -> dict[str, Any]:
        """Start the head if it is not there yet, and say how to reach it."""
        if self._head is None:
            try:
                self._head = self._start_node({})
            except Exception:
                self.stop()
                raise
        return {
            "address": self._head.gcs_address,
            "token_path": os.environ["RAY_AUTH_TOKEN_PATH"],
            "dashboard_url": f"http://{self._head.webui_url}" if self._dashboard else None,
            "node_ids": list(self._nodes),
            "pid": os.getpid(),
        }

    def add_node(self, labels: dict[str, str]) -> str:
        return str(self._start_node(labels).node_id)

    def kill_node(self, node_id: str) -> None:
        if node_id not in self._nodes:
            raise KVClusterError(f"{node_id!r} is not a live node of this Ray")
        process = self._nodes.pop(node_id).all_processes["raylet"][0].process
        with contextlib.suppress(psutil.NoSuchProcess):
            raylet = psutil.Process(process.pid)
            if raylet.ppid() == os.getpid():
                raylet.suspend()  # It must not start a worker between the listing and the killing.
                _kill([*raylet.children(recursive=True), raylet])

    def discover(self, name: str) -> tuple[list[str], str] | None:
        from kvcluster._ray.runs import find_managers

        return None if self._head is None else find_managers(self._gcs(), name)

    def stop(self) -> None:
        """End every descendant, then delete the arenas of the clusters that were still running, and the folder."""
        if self.is_stopped:
            return
        self.is_stopped = True
        configs = []
        if self._head is not None:
            from kvcluster._ray.runs import list_runs

            with contextlib.suppress(OSError, KVClusterError):
                configs = [record.config for record in list_runs(self._gcs())]
        deadline_s = time.monotonic() + _KILL_TIMEOUT_S
        while (descendants := psutil.Process().children(recursive=True)) and time.monotonic() < deadline_s:
            _kill(descendants)
        try:
            for config in configs:
                from kvcluster._pool.memory.orphans import delete_unlocked_arenas

                delete_unlocked_arenas(config)
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    def is_broken(self) -> bool:
        """Without its GCS or its head's raylet nobody can join this Ray, not even to stop it."""
        if self._head is None:
            return False
        vital = (self._head.all_processes[name][0].process for name in ("gcs_server", "raylet"))
        return not all(psutil.pid_exists(process.pid) for process in vital)

    def _gcs(self) -> "Gcs":
        from kvcluster._ray.gcs import Gcs

        return Gcs(self._head.get_gcs_client())

    def _start_node(self, labels: dict[str, str]) -> Any:
        # Ray reads the environment as it is imported, and the socket should be there before this slow import.
        from kvcluster._ray.private_ray.loopback import start_node

        node = start_node(self._folder, self._head, labels, self._dashboard)
        self._nodes[node.node_id] = node
        return node


def main(options_json: str) -> None:
    options = json.loads(options_json)
    folder, owner_pid = Path(options["folder"]), options["owner_pid"]
    if not _claim(folder):
        return
    with (folder / "daemon.log").open("wb") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    # Orphans, such as the workers of a killed raylet, become our children, so that none escapes.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signals_seen: list[int] = []
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda seen, _frame: signals_seen.append(seen))
    daemon = Daemon(folder, options["dashboard"])
    try:
        _prepare_environment(folder)
        for connection in _accept(folder / control.SOCKET_NAME):
            if connection is not None:
                _answer(daemon, connection)
            _reap()
            if daemon.is_stopped or daemon.is_broken() or signals_seen or owner_pid not in (None, os.getppid()):
                break
    finally:
        daemon.stop()
    os._exit(0)  # Ray's client threads would wait for the GCS that has just gone.


def _claim(folder: Path) -> bool:
    """Lock the folder for the life of this process and empty it, unless another daemon has it."""
    folder.mkdir(mode=0o700, exist_ok=True)
    control.check_private(folder)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if not os.path.samestat(os.fstat(descriptor), folder.stat()):
            return False
    except (BlockingIOError, FileNotFoundError):
        return False
    for entry in folder.iterdir():
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink()
    return True


def _prepare_environment(folder: Path) -> None:
    """Set the variables that every process of this Ray needs. Tasks see these, and otherwise the caller's."""
    # Without it, Ray replaces 127.0.0.1 by the machine's own address.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    # Without a token, any user of the machine could join this Ray, run code in it and read the clusters' secrets.
    os.environ["RAY_AUTH_MODE"] = "token"
    # Ray would write a new token into the home folder. One that the user has is kept, so that `ray.init` can join.
    token = os.environ.get("RAY_AUTH_TOKEN", "").strip()
    with contextlib.suppress(OSError):
        token = token or Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser().read_text()
    token_path = folder / "token"
    token_path.touch(mode=0o600)
    token_path.write_text(token.strip() or secrets.token_hex(32))
    os.environ["RAY_AUTH_TOKEN_PATH"] = str(token_path)
    # These would point the new Ray, or its tasks, at another one.
    for variable in ("RAY_ADDRESS", "RAY_REDIS_ADDRESS", "RAY_GCS_SERVER_PORT", "RAY_JOB_CONFIG_JSON_ENV_VAR"):
        os.environ.pop(variable, None)


def _accept(path: Path) -> Iterator[socket.socket | None]:
    """Yield each new connection, and None whenever none has come for a moment."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen(socket.SOMAXCONN)
        listener.settimeout(_POLL_S)
        while True:
            try:
                yield listener.accept()[0]
            except TimeoutError:
                yield None


def _answer(daemon: Daemon, connection: socket.socket) -> None:
    commands: dict[str, Callable[..., Any]] = {
        command.__name__: command
        for command in (daemon.describe, daemon.add_node, daemon.kill_node, daemon.discover, daemon.stop)
    }
    connection.settimeout(_REQUEST_TIMEOUT_S)
    with contextlib.suppress(OSError), connection, connection.makefile("rb") as requests:
        try:
            request = json.loads(requests.readline(control.MAX_LINE_BYTES))
            if request["version"] != control.PROTOCOL_VERSION:
                raise KVClusterError("another release of kvcluster started this Ray; stop it with that release")
            reply = {"result": commands[request["command"]](**request["arguments"])}
        except KVClusterError as error:
            reply = {"error": str(error)}
        except Exception as error:
            traceback.print_exc()
            reply = {"error": "the private Ray failed: " + " ".join(str(error).split())}
        connection.sendall(json.dumps(reply).encode() + b"\n")


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()  # psutil checks the start time, and so spares a process that reuses the id.
    psutil.wait_procs(processes, timeout=1.0)
    _reap()


def _reap() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
