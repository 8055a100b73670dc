"""Finds a running Ray, and a cluster's managers through it, without making this process a Ray driver."""

import contextlib
import importlib
import os
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from kvcluster._core.errors import ClientErrorCode, KVClusterError
from kvcluster._ray.gcs import Gcs
from kvcluster._ray.private_ray import control
from kvcluster._ray.process_tree import Rays, enclosing_rays, rays_of_drivers
from kvcluster._ray.runs import find_managers

_TIMEOUT_S = 5.0
# A private Ray's daemon that takes longer than this to answer is still starting its Ray.
_QUICK_TIMEOUT_S = 0.5

_Found = tuple[list[str], str] | None


def has_lasting_ray() -> bool:
    try:
        control.ask(control.lasting_folder(), "describe")
    except ConnectionError:
        return False
    return True


def started_ray_address() -> str | None:
    """The address of the Ray that `ray start` last ran on this machine, if that still answers."""
    from ray._private.utils import read_ray_address

    address = read_ray_address()
    return address if address and answers(address) else None


def enclosing_ray_address() -> str | None:
    """The address of the Ray whose task or actor has started this process, if that still answers."""
    return next(filter(answers, enclosing_rays().gcs_addresses), None)


def answers(address: str) -> bool:
    """Whether anything listens there. Ray itself would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _TIMEOUT_S).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True


def configured_ray_address() -> str | None:
    """`RAY_ADDRESS`, if that is set. Raises if it is of no use, since starting another Ray would hide the mistake."""
    address = os.environ.get("RAY_ADDRESS", "").strip()
    if address in ("", "local"):
        return None
    if "://" in address:
        raise KVClusterError(
            f"RAY_ADDRESS is {address}, but kvcluster must run on a Ray node: "
            "set it to the GCS's host:port, or use `ray job submit -- kvcluster ...`"
        )
    found = started_ray_address() if address == "auto" else address if answers(address) else None
    if found is None:
        raise KVClusterError(f"no Ray answers at RAY_ADDRESS={address}", ClientErrorCode.ER_CONNECT_FAIL)
    return found


@dataclass(frozen=True)
class ByName:
    """A `Stub`'s way to discover a cluster. It can be pickled."""

    name: str
    # Lets a child process find its parent's private Ray.
    private_folder: Path | None = field(default_factory=lambda: control.connected_folder)

    def __call__(self) -> tuple[list[str], str]:
        for found in self._search():
            if found is not None:
                return found
        raise not_running(self.name)

    def load_ray_if_needed(self) -> None:
        """Importing Ray takes seconds, and on a network file system minutes, which must not count against a call."""
        if "ray._raylet" in sys.modules:
            return
        if not os.environ.get("RAY_ADDRESS"):
            with contextlib.suppress(KVClusterError):
                if any(self._ask_daemon(folder, _QUICK_TIMEOUT_S) for folder in self._daemons_ahead_of_any_gcs()):
                    return
        # The search reports what is wrong.
        with contextlib.suppress(ImportError):
            importlib.import_module("ray")

    def _daemons_ahead_of_any_gcs(self) -> Iterator[Path]:
        """The folders of the daemons that `_search` asks before it needs Ray."""
        if self.private_folder is not None:
            yield self.private_folder
        for rays in (enclosing_rays(), rays_of_drivers()):
            if rays.gcs_addresses and not rays.daemon_folders:
                return
            yield from rays.daemon_folders
        yield control.lasting_folder()

    def _search(self) -> Iterator[_Found]:
        if self.private_folder is not None:
            yield self._ask_daemon(self.private_folder)
        ray = sys.modules.get("ray")
        # Another thread may be half way through importing Ray.
        if getattr(ray, "is_initialized", bool)():
            yield find_managers(Gcs.of_this_process(), self.name)
            yield self._ask_daemon(control.lasting_folder())
        elif address := configured_ray_address():
            yield find_managers(Gcs.at(address), self.name)
        else:
            yield from self._ask_each(enclosing_rays())
            yield from self._ask_each(rays_of_drivers())
            yield self._ask_daemon(control.lasting_folder())
            if address := started_ray_address():
                yield find_managers(Gcs.at(address), self.name)

    def _ask_each(self, rays: Rays) -> Iterator[_Found]:
        # A daemon answers for its Ray, and needs neither Ray's import nor its token.
        yield from map(self._ask_daemon, rays.daemon_folders)
        if not rays.daemon_folders:
            for address in filter(answers, rays.gcs_addresses):
                yield find_managers(Gcs.at(address), self.name)

    def _ask_daemon(self, folder: Path, timeout_s: float = _TIMEOUT_S) -> _Found:
        with contextlib.suppress(ConnectionError):
            if found := control.ask(folder, "discover", timeout_s, name=self.name):
                return found[0], found[1]
        return None


def not_running(name: str) -> KVClusterError:
    message = f"no cluster named {name!r} is running; start one with `kvcluster up`"
    return KVClusterError(message, ClientErrorCode.ER_CONNECT_FAIL)
