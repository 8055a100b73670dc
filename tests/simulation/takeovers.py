"""Comparing an index with the pools' directories, part by part."""

import numpy as np

from kvcluster._core.records import STORED
from kvcluster._manager.standby.replica import Replica
from kvcluster._protocol import messages as m
from tests.simulation.scheduler import ViolationError


def parts_in(entries):
    return set(entries[["key", "spec", "generation", "slot"]].tolist())


def stored_parts(directory):
    entries = directory.arena.entries
    return parts_in(entries[entries["state"] >= STORED])


def listed_parts(index, pool_number):
    blocks, parts, found = index.table.tree.blocks, index.table.parts, set()
    for block in np.flatnonzero(blocks["first_part"][: index.table.tree.totals["num_rows"][0]]):
        part = blocks["first_part"][block]
        while part:
            if parts["pool"][part] == pool_number:
                found.add((blocks["key"][block].item(), *parts[["spec", "generation", "slot"]][part].item()))
            part = parts["next"][part]
    return found


class Takeovers:
    """Checks that what a standby brings into its term is exactly what each pool had when it was adopted."""

    def __init__(self, wires):
        self.num_checked_parts = 0
        self._wires, self._at_adoption = wires, {}
        wires.taps.append(self._on_send)

    def patch(self, patch):
        finish = Replica.finish
        patch.setattr(Replica, "finish", lambda replica: (finish(replica), self._check(replica)))

    def _on_send(self, end, message):
        if type(message) is m.PoolInfo:
            directory = self._wires.listeners[end.address].handler._server._directory
            self._at_adoption[message.pool_id, message.epoch] = stored_parts(directory)

    def _check(self, replica):
        for pool in replica.by_channel.values():
            mirror, what = pool.mirror, f"the takeover of pool {pool.announcement.name} in epoch {replica.epoch}"
            stored = self._at_adoption[pool.announcement.name, replica.epoch]
            known = listed_parts(replica.index, mirror.number) | parts_in(mirror.unlisted)
            if known - stored:
                raise ViolationError(3, f"{what} brings back {known - stored}")
            if mirror.is_whole and stored - known:
                raise ViolationError(2, f"{what} loses {stored - known}")
            if set(np.flatnonzero(~mirror._is_free).tolist()) != {slot for *_, slot in known}:
                raise ViolationError(5, f"{what} is wrong about the free slots")
            self.num_checked_parts += len(known)
