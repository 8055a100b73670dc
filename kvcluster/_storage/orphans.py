"""Finding and deleting the arenas that no pool will come back for. Needs no Ray."""

import os
from dataclasses import dataclass
from pathlib import Path

from kvcluster._storage import arena


@dataclass(frozen=True)
class Verdict:
    path: str
    cluster: str
    num_bytes: int
    # Empty for an orphan.
    kept_because: str


def remove_orphans(
    folder: Path, name: str | None = None, *, force: bool = False, dry_run: bool = False
) -> list[Verdict]:
    """Judge each arena in the folder, or those of one cluster. Even `force` spares an arena that a pool has."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        raise ValueError(f"cannot read {folder}: {error.strerror}") from None
    verdicts = []
    for path in paths:
        cluster = arena.cluster_of(path)
        if cluster is None or name not in (None, cluster) or path.is_symlink() or not path.is_file():
            continue
        num_bytes = 0
        try:
            num_bytes = path.lstat().st_blocks * 512
            reason = _remove_if_orphaned(path, force, dry_run)
        except FileNotFoundError:
            continue
        except OSError as error:
            reason = f"this user cannot remove it ({error.strerror})"
        verdicts.append(Verdict(str(path), cluster, num_bytes, reason))
    return verdicts


def _remove_if_orphaned(path: Path, force: bool, dry_run: bool) -> str:
    owned = "its pool is running"
    with open(os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK), "r+b", buffering=0) as file:
        # Only looking comes first: a restarting pool that found its arena locked would make an empty one.
        if arena.is_owned(file.fileno()):
            return owned
        if not force and (reason := _why_it_may_return(file.fileno())):
            return reason
        if dry_run:
            return ""
        # A pool that has resized the arena meanwhile has put another file under this name.
        if not arena.try_to_own(file.fileno()) or not os.fstat(file.fileno()).st_nlink:
            return owned
        path.unlink()
    return ""


def _why_it_may_return(descriptor: int) -> str:
    if arena.is_of_another_format(descriptor):
        return "another release of kvcluster made it"
    supervisor = arena.supervisor_of(descriptor)
    if not supervisor.is_visible:
        return "it was made in another container, where its pool may be restarting"
    if supervisor.is_running:
        return f"its Ray node (pid {supervisor.pid}) is running, so its pool may be restarting"
    return ""
