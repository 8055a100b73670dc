"""Waiting, signalling and being signalled. Imports neither Ray nor numba."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import TypeVar

import psutil

from kvcluster._core.errors import KVClusterError

RECOVERY_TIMEOUT_S = 120.0
_POLL_S = 0.05

T = TypeVar("T")


def wait_for(condition: Callable[[], T | None], what: str, timeout_s: float = RECOVERY_TIMEOUT_S) -> T:
    """Return the first true result of `condition`, which may meet a cluster without a leader."""
    deadline_s = time.monotonic() + timeout_s
    while time.monotonic() < deadline_s:
        with suppress(KVClusterError):
            if result := condition():
                return result
        time.sleep(_POLL_S)
    raise TimeoutError(f"waited {timeout_s:g} s in vain for {what}")


def is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    except psutil.NoSuchProcess:
        return False


def cpu_time_s(pid: int) -> float:
    """What all threads of a process have used. /proc would round that to 10 ms."""
    # This is the id that clock_getcpuclockid gives on Linux.
    return time.clock_gettime(~pid << 3 | 2)


def kill(*pids: int) -> None:
    for pid in pids:
        psutil.Process(pid).kill()
    wait_for(lambda: not any(map(is_running, pids)), "killed processes to end")


@contextmanager
def stopped(*pids: int) -> Iterator[None]:
    """SIGSTOP now and SIGCONT afterwards. psutil refuses to signal an id that another process has taken over."""
    processes = [psutil.Process(pid) for pid in pids]
    try:
        for process in processes:
            process.suspend()
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


@contextmanager
def interruptible() -> Iterator[None]:
    """Turn the first SIGINT, SIGTERM or SIGHUP into `KeyboardInterrupt`, and let no later one cut clean-up short.

    `ray.init` replaces the SIGTERM handler, so enter this again once Ray is connected.
    """
    # A signal that the caller ignores, as nohup does, stays ignored.
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]

    def carry_on(number: int, frame: FrameType | None) -> None:
        """Unlike SIG_IGN, this is not passed on to the processes that clean-up starts."""

    def interrupt(number: int, frame: FrameType | None) -> None:
        for each in numbers:
            signal.signal(each, carry_on)
        raise KeyboardInterrupt

    previous = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            if signal.getsignal(number) is interrupt:
                signal.signal(number, handler or signal.SIG_DFL)
