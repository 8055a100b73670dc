"""Polling for a moment before sleeping, for as long as that pays.

Waking a sleeping thread costs up to 60 µs on a virtual machine, more than a whole look-up. So a thread that expects a
message keeps looking for it briefly, and offers its core to others between looks. That gains nothing if the message
comes later, or if another thread takes the core, which it may then keep for a whole time slice.
"""

import ctypes
from collections.abc import Callable
from time import monotonic
from typing import TypeVar

_Event = TypeVar("_Event")
_POLL_S = 200e-6
# A look and an offer that take longer have let another thread run.
_LONG_PAUSE_S = 20e-6
LONGEST_REST_WAITS = 256

# Unlike os.sched_yield before Python 3.13, this lets go of the GIL.
_yield_core = ctypes.CDLL(None).sched_yield


class Polling:
    """For one kind of wait. After each poll in vain it passes twice as many waits, and after each success half."""

    def __init__(self, clock: Callable[[], float] = monotonic, yield_core: Callable[[], object] = _yield_core) -> None:
        self._clock, self._yield_core = clock, yield_core
        self._num_resting_waits = self._next_rest_waits = 0

    def poll(self, look: Callable[[int], list[_Event]]) -> list[_Event]:
        """What `look(0)` finds, or nothing if it is time to sleep."""
        if self._num_resting_waits:
            self._num_resting_waits -= 1
            return []
        if events := look(0):
            return events
        started_s = before_s = self._clock()
        while before_s < started_s + _POLL_S:
            self._yield_core()
            now_s = self._clock()
            if now_s > before_s + _LONG_PAUSE_S:
                break
            if events := look(0):
                self._next_rest_waits >>= 1
                return events
            before_s = now_s
        self._num_resting_waits = self._next_rest_waits
        self._next_rest_waits = min(2 * self._next_rest_waits + 1, LONGEST_REST_WAITS)
        return []
