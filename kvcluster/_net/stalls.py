"""Noticing that this process did not run for a while, which must not be held against the peers that it waits for."""

from kvcluster._net.interfaces import TICK_S

_STALL_S = 4 * TICK_S


class Stalls:
    def __init__(self, now_s: float) -> None:
        self._ticked_at_s = now_s

    def on_tick(self, now_s: float) -> float:
        """How late this tick is, or 0 if it is about on time."""
        gap_s, self._ticked_at_s = now_s - self._ticked_at_s, now_s
        return gap_s - TICK_S if gap_s > _STALL_S else 0.0
