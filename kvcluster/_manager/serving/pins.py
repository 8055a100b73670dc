"""Pins: holds on a prefix's keys, for a time, that survive the leader."""

import math
from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from kvcluster._core import limits
from kvcluster._core.errors import KVClusterError, invalid_argument
from kvcluster._core.settings.sizes import format_size
from kvcluster._core.status import PinStatus
from kvcluster._core.types import Int64Array
from kvcluster._manager.catalog import ListedInstance, unknown_instance
from kvcluster._manager.consensus.state import Pin, State, pack_keys, pins_fit
from kvcluster._manager.consensus.state_store import StateStore
from kvcluster._manager.index import Index
from kvcluster._manager.pools.connections import PoolConnections
from kvcluster._manager.tasks import Task
from kvcluster._protocol.admin_messages import ChangePins, PinList
from kvcluster._protocol.messages import Count


class Pins:
    def __init__(self, index: Index, store: StateStore, pools: PoolConnections, wall_s: Callable[[], float]) -> None:
        self._index, self._store, self._pools, self._wall_s = index, store, pools, wall_s
        self._held: dict[str, tuple[Pin, ListedInstance]] = {}
        self._next_expiry_s = math.inf

    def on_tick(self) -> None:
        if self._wall_s() >= self._next_expiry_s:
            self.on_state()

    def on_state(self) -> None:
        """Make the index's holds those of the pins that are in force."""
        wanted = self._in_force(self._store.state)
        for name in [name for name, (pin, _) in self._held.items() if wanted.get(name) != pin]:
            pin, instance = self._held.pop(name)
            self._index.pin(instance, _keys_of(pin), -1)
        for name, pin in wanted.items():
            if name not in self._held:
                instance = self._index.catalog.by_uid[pin.uid]
                self._held[name] = pin, instance
                self._index.pin(instance, _keys_of(pin), 1)
        self._next_expiry_s = min((pin.until_s for pin in wanted.values()), default=math.inf)

    def bytes_by_group(self, pins: dict[str, Pin] | None = None) -> dict[str, int]:
        """What the pinned keys take when all are cached. A key that several pins share counts once."""
        keys_by_uid: dict[int, list[bytes]] = {}
        for pin in (self._in_force(self._store.state) if pins is None else pins).values():
            keys_by_uid.setdefault(pin.uid, []).append(pin.keys)
        totals = dict.fromkeys(self._index.catalog.groups, 0)
        for uid, keys in keys_by_uid.items():
            instance = self._index.catalog.by_uid[uid]
            num_keys = len(pack_keys(np.frombuffer(b"".join(keys), "<i8"))) // 8
            totals[instance.group.name] += num_keys * sum(instance.spec_bytes)
        return totals

    def holds(self, uid: int) -> bool:
        return any(pin.uid == uid for pin, _ in self._held.values())

    def list_pins(self, for_group: str) -> Task[PinList]:
        listed = []
        for name, (pin, instance) in list(self._held.items()):
            if for_group in ("", instance.group.name) and name in self._held:
                blocks = self._index.find(instance, _keys_of(pin))
                is_cached = self._index.table.tree.blocks["num_serving_specs"][blocks] >= instance.num_specs
                status = PinStatus(
                    instance_id=instance.id_for(for_group),
                    group=instance.group.name,
                    last_key=int(name.partition("/")[2]),
                    num_blocks=len(blocks),
                    num_cached_blocks=int(np.count_nonzero(is_cached)),
                    pinned_bytes=len(blocks) * sum(instance.spec_bytes),
                    until_s=pin.until_s,
                )
                listed.append(status.model_dump())
                yield None
        return PinList(pins=listed)

    def change_pins(self, request: ChangePins) -> Task[Count]:
        """Give one of the instance's pins, or all, a new time limit. Returns how many there were."""
        instance, last_key, ttl_s = self._index.catalog.named(request.instance_id), request.last_key, request.ttl_s
        if not 0 <= ttl_s <= limits.MAX_PIN_TTL_S:
            raise invalid_argument(f"a pin's time limit must be from 0 to {limits.MAX_PIN_TTL_S:g} s, got {ttl_s}")
        reply, until_s = Count(count=0), self._wall_s() + ttl_s

        def edit(state: State) -> State:
            pins = self._in_force(state)
            chosen = [name for name, pin in pins.items() if pin.uid == instance.uid]
            chosen = [name for name in chosen if last_key is None or name == f"{instance.uid}/{last_key}"]
            reply.count = len(chosen)
            for name in chosen:
                pin = pins.pop(name)
                if ttl_s:
                    pins[name] = replace(pin, until_s=until_s)
            return replace(state, pins=pins)

        yield from self._store.change(edit)
        yield from self._pools.save_state()
        return reply

    def set_pin(self, instance: ListedInstance, keys: Int64Array, ttl_s: float) -> Task[None]:
        """A pin is known by its last key, so pinning a prefix again sets its time limit, and 0 ends it."""
        if not 0 <= ttl_s <= limits.MAX_PIN_TTL_S or not len(keys):
            raise invalid_argument(f"a pin needs keys, and a time limit of at most {limits.MAX_PIN_TTL_S:g} s")
        name = f"{instance.uid}/{keys[-1]}"
        pin = Pin(instance.uid, pack_keys(keys), self._wall_s() + ttl_s)

        def edit(state: State) -> State:
            if instance.uid not in self._index.catalog.by_uid:
                raise unknown_instance(instance.definition.instance_id)
            pins = {other: each for other, each in self._in_force(state).items() if other != name}
            if ttl_s:
                pins[name] = pin
                self._check_room(instance, pins)
            return replace(state, pins=pins)

        yield from self._store.change(edit)
        yield from self._pools.save_state()

    def _check_room(self, instance: ListedInstance, pins: dict[str, Pin]) -> None:
        if not pins_fit(pins):
            raise KVClusterError(f"the cluster is limited to {limits.MAX_PINS} pins of {limits.MAX_PINNED_KEYS} keys")
        group, groups, pinned = instance.group, self._index.catalog.groups.values(), self.bytes_by_group(pins)
        if group.quota_bytes is not None:
            room_bytes, what = min(group.quota_bytes, self._index.capacity_bytes), "its quota"
        else:
            claims = (pinned[each.name] if each.quota_bytes is None else each.quota_bytes for each in groups)
            room_bytes = max(0, self._index.capacity_bytes - sum(claims) + pinned[group.name])
            what = "the capacity that other groups leave it"
        if pinned[group.name] > room_bytes:
            raise KVClusterError(
                f"group {group.name!r} would have {format_size(pinned[group.name])} pinned, "
                f"which is more than {what} ({format_size(room_bytes)})"
            )

    def _in_force(self, state: State) -> dict[str, Pin]:
        now_s, uids = self._wall_s(), self._index.catalog.by_uid
        return {name: pin for name, pin in state.pins.items() if pin.until_s > now_s and pin.uid in uids}


def _keys_of(pin: Pin) -> Int64Array:
    return np.frombuffer(pin.keys, "<i8").astype(np.int64)
