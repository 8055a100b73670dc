"""Polling for a moment before sleeping, for as long as that pays.

Waking a sleeping thread costs 30 to 60 µs on a virtual machine, more than a whole look-up. So a thread that expects a
message keeps looking for it briefly, and offers its core to others between looks. But on a busy core each offer is
taken for a whole time slice, whereas a sleeper is woken at once.
"""

import ctypes
import socket
from collections.abc import Callable
from time import monotonic

_POLL_S = 200e-6
_SAVED_PER_WAIT_S = 40e-6
# A longer pause is not a peer's turn at the same request.
_LONG_PAUSE_S = 500e-6
_MAX_CREDIT_S = 20e-3
_SHORTEST_REST_S, _LONGEST_REST_S = 0.01, 2.0
# Builds of Python against old headers, such as conda-forge's, have no name for this.
_SO_INCOMING_CPU = 49

# Unlike os.sched_yield before Python 3.13, this lets go of the GIL.
_yield_core = ctypes.CDLL(None).sched_yield
_current_core = ctypes.PyDLL(None).sched_getcpu


def is_peer_on_this_core(sock: socket.socket) -> bool:
    """Whether the last packet was handled on this core, which over loopback is the sender's.

    Polling would then only keep the peer waiting: Linux passes an offered core on only within a session or a cgroup.
    """
    try:
        return bool(sock.getsockopt(socket.SOL_SOCKET, _SO_INCOMING_CPU) == _current_core())
    except OSError:
        return False  # Sandboxed kernels may lack the option.


class Balance:
    """What polling has saved, less what it has lost. Each time that runs out, polling rests twice as long."""

    def __init__(self) -> None:
        self.credit_s = _MAX_CREDIT_S
        self.rest_until_s = 0.0
        self._rest_s = _SHORTEST_REST_S

    def gain(self) -> None:
        if self.credit_s < _MAX_CREDIT_S:
            self.credit_s += _SAVED_PER_WAIT_S
        else:
            self._rest_s = _SHORTEST_REST_S

    def lose(self, pause_s: float, now_s: float) -> None:
        self.credit_s -= min(pause_s, _MAX_CREDIT_S / 4)
        if self.credit_s < 0:
            self.credit_s, self.rest_until_s = 0.0, now_s + self._rest_s
            self._rest_s = min(2 * self._rest_s, _LONGEST_REST_S)


# Cores are busy for a whole process or not at all, so its threads learn from each other. Races only blur the sums.
_PROCESS_BALANCE = Balance()


class Polling:
    def __init__(
        self,
        balance: Balance = _PROCESS_BALANCE,
        clock: Callable[[], float] = monotonic,
        yield_core: Callable[[], object] = _yield_core,
    ) -> None:
        self._balance, self._clock, self._yield_core = balance, clock, yield_core
        self._until_s = 0.0

    def begin(self) -> None:
        now_s = self._clock()
        if now_s > self._balance.rest_until_s:
            self._until_s = now_s + _POLL_S
            self._balance.gain()

    def end(self) -> None:
        self._until_s = 0.0

    def pause(self) -> bool:
        """Pause briefly and return True, or return False if it is time to sleep."""
        before_s = self._clock()
        if before_s > self._until_s:
            return False
        self._yield_core()
        now_s = self._clock()
        if now_s - before_s > _LONG_PAUSE_S:
            self._balance.lose(now_s - before_s, now_s)
        return True
