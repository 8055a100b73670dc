"""The socket calls of a compiled step. Its kernel calls `begin`, and then `send` or `leave` for each `next_frame`.

A request that the step answers runs no Python, which after a sleep would take longer than all the rest.
"""

import math
import select
import socket
import time

import numba

from kvcluster._core.kernels import i64, subroutine
from kvcluster._net.polling import LONGEST_REST_WAITS
from kvcluster._net.step_sockets import EVENT_WORDS, MAX_DESCRIPTORS, MAX_EVENTS, MAX_REQUEST_BYTES, StepSockets

_INT, _LONG, _ADDRESS = numba.int32, numba.int64, numba.uintp
_epoll_wait = numba.types.ExternalFunction("epoll_wait", _INT(_INT, _ADDRESS, _INT, _INT))
_recv = numba.types.ExternalFunction("recv", _LONG(_INT, _ADDRESS, _LONG, _INT))
_send = numba.types.ExternalFunction("send", _LONG(_INT, _ADDRESS, _LONG, _INT))
_clock_gettime = numba.types.ExternalFunction("clock_gettime", _INT(_INT, _ADDRESS))
_READABLE, _NO_SIGNAL = select.EPOLLIN, int(socket.MSG_NOSIGNAL)
_MONOTONIC, _WALL = time.CLOCK_MONOTONIC, time.CLOCK_REALTIME

# About what falling asleep and being woken costs, so a poll that succeeds has cost no more than it has saved.
_POLL_S = 50e-6


@subroutine
def _read_clock(sockets: StepSockets, clock: int) -> float:
    _clock_gettime(clock, sockets.time.ctypes.data)
    return float(sockets.time[0] + sockets.time[1] / 1e9)


@subroutine
def now_s(sockets: StepSockets) -> float:
    return _read_clock(sockets, _MONOTONIC)


@subroutine
def wall_s(sockets: StepSockets) -> float:
    return _read_clock(sockets, _WALL)


@subroutine
def _wait_for_events(sockets: StepSockets, timeout_ms: int) -> int:
    loop = sockets.loop[0]
    loop.num_seen = 0
    loop.num_events = max(0, _epoll_wait(loop.epoll, sockets.events.ctypes.data, MAX_EVENTS, timeout_ms))
    return i64(loop.num_events)


@subroutine
def _wait(sockets: StepSockets) -> None:
    """Polling helps only a lone caller whose calls follow each other. It rests as `Polling` does."""
    loop, started_s = sockets.loop[0], now_s(sockets)
    if loop.has_one_caller and started_s < loop.until_s:
        loop.has_one_caller = False
        if loop.num_resting_waits:
            loop.num_resting_waits -= 1
        elif _wait_for_events(sockets, 0):
            return
        else:
            while now_s(sockets) < started_s + _POLL_S:
                if _wait_for_events(sockets, 0):
                    loop.next_rest_waits >>= 1
                    return
            loop.num_resting_waits = loop.next_rest_waits
            loop.next_rest_waits = min(2 * loop.next_rest_waits + 1, LONGEST_REST_WAITS)
    _wait_for_events(sockets, max(0, math.ceil(1000 * (loop.until_s - started_s))))


@subroutine
def begin(sockets: StepSockets, timeout_s: float) -> None:
    loop = sockets.loop[0]
    loop.num_left = loop.num_left_bytes = loop.num_unsent = 0
    loop.until_s = now_s(sockets) + timeout_s
    _wait(sockets)


@subroutine
def _event(sockets: StepSockets, number: int) -> tuple[int, int]:
    words = sockets.events[number * EVENT_WORDS :]
    return i64(words[EVENT_WORDS - 2]), i64(words[0])


@subroutine
def leave(sockets: StepSockets, num_bytes: int) -> None:
    """Leave the present event to Python, with the bytes that have been read for it."""
    loop = sockets.loop[0]
    left = sockets.left[loop.num_left]
    left.descriptor, left.event = _event(sockets, loop.num_seen - 1)
    left.start, left.stop = loop.num_left_bytes, loop.num_left_bytes + num_bytes if num_bytes else 0
    loop.num_left += 1
    loop.num_left_bytes += num_bytes


@subroutine
def next_frame(sockets: StepSockets, may_wait: bool) -> tuple[int, int]:
    """Read from an idle connection, and return the range of `received` that has its bytes. They need not be one frame.

    An empty range means that the step must return. Every event of a wait is looked at before that, or a busy
    connection could keep the later ones from their turn.
    """
    loop = sockets.loop[0]
    while loop.num_events:
        if loop.num_seen == loop.num_events:
            if not may_wait or loop.num_left or loop.num_unsent or now_s(sockets) >= loop.until_s:
                break
            _wait(sockets)
            continue
        descriptor, event = _event(sockets, loop.num_seen)
        loop.num_seen += 1
        if event == _READABLE and descriptor < MAX_DESCRIPTORS and sockets.is_idle[descriptor] and not loop.num_unsent:
            free = sockets.received[loop.num_left_bytes :]
            # Python reads again after an error or the end, and deals with it.
            num_bytes = _recv(descriptor, free.ctypes.data, MAX_REQUEST_BYTES, 0)
            if num_bytes > 0:
                loop.has_one_caller, loop.descriptor = descriptor == loop.descriptor, descriptor
                loop.now_s = now_s(sockets)
                return loop.num_left_bytes, loop.num_left_bytes + num_bytes
        leave(sockets, 0)
    return 0, 0


@subroutine
def send(sockets: StepSockets, descriptor: int, start: int, stop: int) -> None:
    """Send this range of `sockets.reply`. Python sends whatever the network does not take at once."""
    loop = sockets.loop[0]
    start += max(0, _send(descriptor, sockets.reply[start:].ctypes.data, stop - start, _NO_SIGNAL))
    if start < stop:
        unsent = sockets.unsent[loop.num_unsent]
        unsent.descriptor, unsent.start, unsent.stop = descriptor, start, stop
        loop.num_unsent += 1
