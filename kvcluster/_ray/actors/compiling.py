"""Getting a role's code ready on a node."""

import contextlib
import importlib
import os
import socket
import time
from collections.abc import Iterator

from kvcluster._core.settings.config import Config
from kvcluster._ray.actors.names import Role

_COMPILE_WAIT_S = 400.0
_POLL_S = 0.05
_SERVICE_MODULES = {
    "manager": "kvcluster._tair.leader.service",
    "pool": "kvcluster._pool.service",
    "publisher": "kvcluster._publisher.service",
    "gateway": "kvcluster._tair.gateway.service",
}


def warm_up(role: Role, config: Config) -> None:
    """Import a role's code, and compile or load its kernels."""
    service = importlib.import_module(_SERVICE_MODULES[role])
    if compile_kernels := getattr(service, "compile_kernels", None):
        with compiling(role):
            compile_kernels(config)


@contextlib.contextmanager
def compiling(role: str) -> Iterator[None]:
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
