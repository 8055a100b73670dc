"""Lets a pool or the publisher tell a client where the managers are, since those may be on any node."""

import math

from kvcluster._core.announcements import Announcement, announced_managers
from kvcluster._core.run import Store
from kvcluster._net.interfaces import Channel, Handler, Reactor
from kvcluster._protocol import messages as m

# However many clients ask, the store is read no more often than this.
_FRESH_S = 0.2


class Redirector:
    """Answers `FindLeader` with a `LeaderInfo` that has no name, and leaves all else to the server."""

    def __init__(self, server: Handler, reactor: Reactor, store: Store, run_id: str) -> None:
        self.on_tick, self.work = server.on_tick, server.work
        self._server, self._reactor, self._store, self._run_id = server, reactor, store, run_id
        self._managers: list[Announcement] = []
        self._fresh_until_s = -math.inf
        self._is_reading = False
        self._waiting: set[Channel] = set()

    def on_message(self, channel: Channel, message: m.Message) -> None:
        if type(message) is m.FindLeader:
            self._refer(channel)
        else:
            self._server.on_message(channel, message)

    def on_group_message(self, channel: Channel, claim: bytes, message: m.Message) -> None:
        if type(message) is m.FindLeader:
            self._refer(channel)
        else:
            self._server.on_group_message(channel, claim, message)

    def on_close(self, channel: Channel, was_refused: bool) -> None:
        self._waiting.discard(channel)
        self._server.on_close(channel, was_refused)

    def _refer(self, channel: Channel) -> None:
        if self._reactor.now_s() < self._fresh_until_s:
            channel.send(self._referral())
            return
        self._waiting.add(channel)
        if not self._is_reading:
            self._is_reading = True
            self._reactor.offload(
                lambda: announced_managers(self._store), self._on_read, lambda _: self._on_read(self._managers)
            )

    def _on_read(self, managers: list[Announcement]) -> None:
        self._managers, self._is_reading = managers, False
        self._fresh_until_s = self._reactor.now_s() + _FRESH_S
        while self._waiting:
            self._waiting.pop().send(self._referral())

    def _referral(self) -> m.LeaderInfo:
        return m.LeaderInfo(
            run_id=self._run_id,
            name="",
            leader="",
            managers=self._managers,
            is_serving=False,
            reason="it knows of no manager",
        )
