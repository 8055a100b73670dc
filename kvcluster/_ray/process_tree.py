"""The Rays that this process's ancestors belong to, or have started. Imports no Ray.

Ray tells a child process neither: vLLM's engine core, which a Ray actor or a driver starts, has no `RAY_ADDRESS`.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from kvcluster._ray.private_ray import control

_GCS_FLAG = "--gcs-address="


class Rays(NamedTuple):
    """Nearest first. A private Ray is in both lists."""

    daemon_folders: list[Path]
    gcs_addresses: list[str]


def enclosing_rays() -> Rays:
    """The Rays of which an ancestor is a worker."""
    processes = _ancestors()
    # A process that has been detached from its parent still has the worker's environment.
    with contextlib.suppress(KeyError, ValueError, psutil.Error):
        raylet = psutil.Process(int(os.environ["RAY_RAYLET_PID"]))
        processes += [raylet, *raylet.parents()]
    return _rays_of(processes)


def rays_of_drivers() -> Rays:
    """The Rays that an ancestor has started for itself, with `kvcluster.start()` or `ray.init()`."""
    rays = _rays_of(list(_children_of_python_ancestors()))
    # Another TMPDIR sets a process apart from private Rays, as it does from the lasting one.
    return rays._replace(daemon_folders=[each for each in rays.daemon_folders if each.parent == control.temp_dir()])


def _ancestors() -> list[psutil.Process]:
    try:
        return psutil.Process().parents()
    except psutil.Error:
        return []


def _children_of_python_ancestors() -> Iterator[psutil.Process]:
    for ancestor in _ancestors():
        with contextlib.suppress(psutil.Error):
            # The children of a shell, or of init, include Rays that have nothing to do with this process.
            if Path(ancestor.exe()).name.startswith("python"):
                yield from ancestor.children()


def _rays_of(processes: list[psutil.Process]) -> Rays:
    rays = Rays([], [])
    for process in dict.fromkeys(processes):
        with contextlib.suppress(psutil.Error):
            if process.uids().effective != os.geteuid() or not (command := process.cmdline()):
                continue
            if (folder := control.folder_of_daemon(command)) is not None:
                rays.daemon_folders.append(folder)
            elif Path(command[0]).name == "raylet":
                rays.gcs_addresses.extend(
                    word.removeprefix(_GCS_FLAG) for word in command if word.startswith(_GCS_FLAG)
                )
    return rays
