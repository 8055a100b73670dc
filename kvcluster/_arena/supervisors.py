"""The process that would restart a pool. While it lives, an arena without an owner is about to get one again."""

import os
from pathlib import Path
from typing import NamedTuple


class Supervisor(NamedTuple):
    """The start time tells it from a later process with the same id. All zeros stand for none."""

    pid: int = 0
    start_ticks: int = 0
    pid_namespace: int = 0

    @property
    def is_visible(self) -> bool:
        """False if it ran in another container, where its id means nothing to this process."""
        return self.pid_namespace in (0, _own_pid_namespace())

    @property
    def is_running(self) -> bool:
        return self.pid != 0 and find_supervisor(self.pid) == self


def find_supervisor(pid: int) -> Supervisor:
    is_running, ticks = _read_stat(pid)
    return Supervisor(pid, ticks, _own_pid_namespace()) if is_running else Supervisor()


def start_ticks(pid: int) -> int:
    """When a process began, since the machine booted, even if it is a zombie by now. 0 if there is none."""
    return _read_stat(pid)[1]


def _read_stat(pid: int) -> tuple[bool, int]:
    try:
        # The command's name, in brackets, may hold anything.
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False, 0
    return state != b"Z", int(fields[18])


def _own_pid_namespace() -> int:
    return os.stat("/proc/self/ns/pid").st_ino
