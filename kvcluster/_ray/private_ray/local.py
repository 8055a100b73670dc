"""A private Ray on this machine's loopback."""

import atexit
import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import ray

from kvcluster._core.errors import KVClusterError
from kvcluster._ray.private_ray import control, loopback

_POLL_S = 0.02
_EXIT_TIMEOUT_S = 30.0


class LocalRay:
    """Starts a private Ray and connects this process to it. The first of `node_ids` is the head.

    It ends with `stop`, the `with` block or this process, however that ends. A `lasting` one is shared by the
    user's processes, is joined if it is already there, and ends only with `stop`. A `quiet` one hides what Ray
    and its workers would print in this process.
    """

    def __init__(
        self, num_nodes: int = 1, *, dashboard: bool = False, lasting: bool = False, quiet: bool = True
    ) -> None:
        if num_nodes < 1:
            raise ValueError(f"a Ray needs at least one node, got {num_nodes}")
        self._num_nodes = num_nodes
        self._dashboard = dashboard
        self._lasting = lasting
        self._quiet = quiet
        self.folder: Path | None = None
        self._daemon: subprocess.Popen[bytes] | None = None
        self._owner_pid = os.getpid()
        self.address = ""
        self.token_path = ""
        self.dashboard_url: str | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> Self:
        if ray.is_initialized():
            raise KVClusterError("this process is already connected to a Ray; call ray.shutdown() first")
        if self._lasting:
            self.folder = control.lasting_folder()
        else:
            self.folder = Path(tempfile.mkdtemp(prefix="kvcluster-", dir=control.temp_dir()))
            atexit.register(self.stop)
        try:
            head = self._wait_for_head(self.folder)
            self.address, self.token_path, self.dashboard_url = (
                head[key] for key in ("address", "token_path", "dashboard_url")
            )
            # While the head is alone, since a driver ends with the node that it is attached to.
            self._join(head["pid"])
            control.connected_folder = self.folder
            for _ in range(self._num_nodes - len(head["node_ids"])):
                self.add_node()
        except BaseException:
            if control.connected_folder == self.folder:
                self._leave()
            if self._daemon is not None and self._daemon.poll() is None:
                self.stop()
            elif not self._lasting:
                shutil.rmtree(self.folder, ignore_errors=True)
            raise
        return self

    @property
    def node_ids(self) -> list[str]:
        """The nodes that have not been killed, oldest first."""
        return list(self._ask("describe")["node_ids"])

    def add_node(self, labels: Mapping[str, str] | None = None) -> str:
        return str(self._ask("add_node", labels=dict(labels or {})))

    def kill_node(self, node_id: str) -> None:
        """SIGKILL a node's raylet and workers. This process depends on the head's, so that one is refused."""
        if node_id == self.node_ids[0]:
            raise ValueError("the head node cannot be killed")
        self._ask("kill_node", node_id=node_id)

    def stop(self) -> None:
        """End Ray's processes, and delete its files and its clusters' arenas. Safe to repeat."""
        folder, self.folder = self.folder, None
        if folder is None or os.getpid() != self._owner_pid:
            return
        atexit.unregister(self.stop)
        try:
            if control.connected_folder == folder:
                self._leave()
        finally:
            with contextlib.suppress(ConnectionError):
                control.ask(folder, "stop")
            if self._daemon is not None:
                self._daemon.terminate()  # For one that was not listening yet.
                self._daemon.wait(_EXIT_TIMEOUT_S)
            if not self._lasting:
                shutil.rmtree(folder, ignore_errors=True)

    def _leave(self) -> None:
        control.connected_folder = None
        loopback.leave()
        if self._quiet:
            loopback.show_ray_messages(True)

    def _join(self, daemon_pid: int) -> None:
        if self._quiet:
            loopback.show_ray_messages(False)
        try:
            loopback.join(self.address, self.token_path)
        except RuntimeError as error:
            if not self._lasting:
                raise
            raise KVClusterError(
                f"cannot join the Ray that `kvcluster up` started ({' '.join(str(error).split())}); if Ray or Python "
                f"has changed since, run `down` with the old ones, or end that Ray with `kill {daemon_pid}`"
            ) from None

    def _wait_for_head(self, folder: Path) -> Any:
        deadline_s = time.monotonic() + control.START_TIMEOUT_S
        while time.monotonic() < deadline_s:
            with contextlib.suppress(ConnectionError):
                return control.ask(folder, "describe")
            # A daemon exits with 0 if another has the folder, and that one may be about to stop.
            if self._daemon is None or self._daemon.poll() == 0:
                self._daemon = control.spawn(folder, lasting=self._lasting, dashboard=self._dashboard)
            elif self._daemon.returncode is not None:
                raise KVClusterError(f"the private Ray in {folder} exited with status {self._daemon.returncode}")
            time.sleep(_POLL_S)
        raise KVClusterError(f"the private Ray in {folder} did not start within {control.START_TIMEOUT_S:g} s")

    def _ask(self, command: str, **arguments: Any) -> Any:
        if self.folder is None:
            raise KVClusterError("this Ray is not running")
        return control.ask(self.folder, command, **arguments)
