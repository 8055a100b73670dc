"""Polling for a moment before sleeping.

Waking a sleeping thread costs 30 to 60 µs on a virtual machine, more than a whole look-up. So a thread that expects a
message keeps looking for it briefly, and offers its core to others between looks.
"""

import ctypes
from time import monotonic

_POLL_S = 200e-6
# On a busy core each offer is taken for a whole time slice, whereas a sleeper is woken at once. After a few long
# pauses close together, polling therefore stops for a while.
_LONG_PAUSE_S = 1e-3
_MAX_LOST_S = 10e-3
_FORGIVEN_SHARE = 0.1
_REST_S = 0.25

# Unlike os.sched_yield before Python 3.13, this lets go of the GIL.
_yield_core = ctypes.CDLL(None).sched_yield


class Polling:
    def __init__(self) -> None:
        self._until_s = self._rest_until_s = self._lost_s = self._last_loss_at_s = 0.0

    def begin(self) -> None:
        now_s = monotonic()
        if now_s > self._rest_until_s:
            self._until_s = now_s + _POLL_S

    def pause(self) -> bool:
        """Pause briefly and return True, or return False if it is time to sleep."""
        before_s = monotonic()
        if before_s > self._until_s:
            return False
        _yield_core()
        pause_s = monotonic() - before_s
        if pause_s > _LONG_PAUSE_S:
            forgiven_s = _FORGIVEN_SHARE * (before_s - self._last_loss_at_s)
            self._lost_s = max(0.0, self._lost_s - forgiven_s) + pause_s
            self._last_loss_at_s = before_s + pause_s
            if self._lost_s > _MAX_LOST_S:
                self._rest_until_s = self._last_loss_at_s + _REST_S
        return True
