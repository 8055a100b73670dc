"""The pins that are in force and what they add up to, kept up to date at the cost of each change."""

import heapq
from collections import Counter
from typing import NamedTuple

import numpy as np

from kvcluster._core import limits
from kvcluster._manager.catalog import Catalog, ListedInstance
from kvcluster._manager.consensus.state import Pin, count_distinct
from kvcluster._manager.consensus.tracked import changed_keys


class HoldChange(NamedTuple):
    """The index must add a hold to each of these keys, or with a sign of -1 take one off."""

    instance: ListedInstance
    keys: bytes
    sign: int


class PinBook:
    def __init__(self, catalog: Catalog) -> None:
        self.in_force: dict[str, tuple[Pin, ListedInstance]] = {}
        self.by_uid: dict[int, dict[str, Pin]] = {}
        # The state's other pins. The next change of pins drops them.
        self.ended: dict[str, None] = {}
        self.num_keys = 0
        # By group: what its pins would take if no two shared a key.
        self.max_bytes: Counter[str] = Counter()
        self._catalog = catalog
        self._pins: dict[str, Pin] = {}
        self._num_distinct: dict[int, int] = {}
        # A heap of each pin's end and name. Ends that have been changed stay in it until it is rebuilt.
        self._ends: list[tuple[float, str]] = []

    def follow(self, pins: dict[str, Pin], now_s: float) -> list[HoldChange]:
        old, self._pins = self._pins, pins
        holds, releases = [], []
        for name in changed_keys(old, pins):
            pin, held = pins.get(name), self.in_force.get(name)
            self.ended.pop(name, None)
            if pin is not None and (pin.until_s <= now_s or pin.uid not in self._catalog.by_uid):
                pin, self.ended[name] = None, None
            if held is not None and pin is not None and held[0].keys == pin.keys:
                self._list(name, pin, held[1])
                continue
            if held is not None:
                releases.append(self._release(name))
            if pin is not None:
                instance = self._catalog.by_uid[pin.uid]
                self._list(name, pin, instance)
                holds.append(self._count(pin, instance, 1))
        if len(self._ends) > 2 * limits.MAX_PINS:
            self._ends = [(pin.until_s, name) for name, (pin, _) in self.in_force.items()]
            heapq.heapify(self._ends)
        # Holds go first, so that a key that stays pinned is never without one.
        return holds + releases

    def is_any_due(self, now_s: float) -> bool:
        return bool(self._ends) and self._ends[0][0] <= now_s

    def expire(self, now_s: float, max_pins: int) -> list[HoldChange]:
        releases = []
        for _ in range(max_pins):
            if not self.is_any_due(now_s):
                break
            until_s, name = heapq.heappop(self._ends)
            if name in self.in_force and self.in_force[name][0].until_s == until_s:
                self.ended[name] = None
                releases.append(self._release(name))
        return releases

    def pinned_bytes(self, instance: ListedInstance) -> int:
        """What an instance's pinned keys take when all are cached. A key that several pins share counts once."""
        if (num_keys := self._num_distinct.get(instance.uid)) is None:
            if instance.uid not in self.by_uid:
                return 0
            num_keys = self._num_distinct[instance.uid] = count_keys(list(self.by_uid[instance.uid].values()))
        return num_keys * instance.block_bytes

    def _list(self, name: str, pin: Pin, instance: ListedInstance) -> None:
        self.in_force[name] = pin, instance
        self.by_uid.setdefault(pin.uid, {})[name] = pin
        heapq.heappush(self._ends, (pin.until_s, name))

    def _release(self, name: str) -> HoldChange:
        pin, instance = self.in_force.pop(name)
        del self.by_uid[pin.uid][name]
        if not self.by_uid[pin.uid]:
            del self.by_uid[pin.uid]
        return self._count(pin, instance, -1)

    def _count(self, pin: Pin, instance: ListedInstance, sign: int) -> HoldChange:
        num_keys, group = sign * (len(pin.keys) // 8), instance.group.name
        self.num_keys += num_keys
        self.max_bytes[group] += num_keys * instance.block_bytes
        if not self.max_bytes[group]:
            del self.max_bytes[group]
        self._num_distinct.pop(pin.uid, None)
        return HoldChange(instance, pin.keys, sign)


def count_keys(pins: list[Pin]) -> int:
    """How many distinct keys these pins have."""
    if len(pins) == 1:
        return len(pins[0].keys) // 8
    return count_distinct(np.frombuffer(b"".join([pin.keys for pin in pins]), "<i8"))
