"""Sequence slots: one row of a fixed-size KV cache per sequence, with context shift."""

from kvcluster.worker._slots.manager import SlotManager
from kvcluster.worker._slots.moves import Move, ShiftMode
from kvcluster.worker._slots.rope import Rope

__all__ = ["Move", "Rope", "ShiftMode", "SlotManager"]
