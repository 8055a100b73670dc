"""Who leads: watching the store and the other managers, campaigning, and the leader's lease."""

import logging
import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from kvcluster._core.announcements import (
    Announcement,
    announce_manager,
    announced_live_nodes,
    announced_managers,
    announced_pools,
    withdraw_pool,
)
from kvcluster._core.errors import KVClusterError
from kvcluster._core.run import Run, Store
from kvcluster._manager.consensus import journal
from kvcluster._manager.consensus.state import State
from kvcluster._manager.tasks import Task
from kvcluster._net.interfaces import Channel, Reactor
from kvcluster._protocol import messages as m
from kvcluster._protocol.admin_messages import Campaign

# A leader answers only this long after it last confirmed that it has no successor.
LEASE_S = 2.0
# A leader that is neither heard nor seen in the store for this long is replaced.
LEADER_SILENCE_S = 1.5
# A standby that the leader has invited to take over tries for this long.
INVITATION_S = 2.0
_PING_INTERVAL_S = 0.1
_POLL_INTERVAL_S = 0.2
_PULSE_KEY = "pulse"
_log = logging.getLogger(__name__)


@dataclass
class Peer:
    announcement: Announcement
    channel: Channel | None = None
    is_awaited: bool = False
    asked_at_s: float = -math.inf
    heard_at_s: float = -math.inf
    # When the newest question was sent whose answer showed this manager's epoch.
    agreed_at_s: float = -math.inf
    epoch: int = 0


class _Poll(NamedTuple):
    state: State
    pulse: bytes | None
    managers: list[Announcement]
    pools: list[Announcement]
    live_nodes: set[str] | None


class Election:
    """Follows the cluster's state, and changes it while this manager leads. Calls `on_state` after each change."""

    def __init__(
        self, run: Run, me: Announcement, token: int, store: Store, reactor: Reactor, on_state: Callable[[], None]
    ) -> None:
        self.me = me
        self.state = State.first(run)
        # The newest epoch that anyone has mentioned.
        self.epoch = 0
        self.peers: dict[str, Peer] = {}
        # The pools announced at the last poll, but for `known_pools`, which the leader sets.
        self.other_pools: list[Announcement] = []
        self.known_pools: Container[str] = ()
        # The nodes that should have a pool, as of the last poll. None if nobody says, or if pools have no disk.
        self.live_nodes: set[str] | None = None
        # The leader clears this while it reaches no pool, so that a standby that cannot hear it may take over.
        self.is_useful = True
        self.store_error = ""
        # The size of the leader's index, as it last told this standby.
        self.num_indexed_parts = 0
        self._num_managers, self._has_disks = run.config.num_managers, run.config.disk_path is not None
        self._token, self._store, self._reactor, self._on_state = token, store, reactor, on_state
        self._lease_end_s = self._poll_at_s = -math.inf
        self._leader_seen_at_s = reactor.now_s()
        self._invited_until_s = self._stay_out_until_s = -math.inf
        self._pulse: bytes | None = None
        self._is_leader_gone = self._has_polled = self._is_polling = self._is_proposing = False

    @property
    def leads(self) -> bool:
        return self.state.leader_token == self._token and self.state.epoch == self.epoch

    def has_lease(self) -> bool:
        return self._reactor.now_s() < self._lease_end_s

    def learn_of_epoch(self, epoch: int) -> None:
        if epoch > self.epoch:
            self.epoch, self._poll_at_s, self._invited_until_s = epoch, -math.inf, -math.inf
            self._on_state()

    def ready_standbys(self) -> list[Peer]:
        """Those that have just answered in this epoch, by name."""
        since_s = self._reactor.now_s() - 5 * _PING_INTERVAL_S
        peers = [peer for _, peer in sorted(self.peers.items())]
        return [peer for peer in peers if peer.heard_at_s > since_s and peer.epoch == self.epoch]

    def stay_out(self, duration_s: float) -> None:
        """Do not campaign for this long, unless invited."""
        self._stay_out_until_s = self._reactor.now_s() + duration_s

    def invite(self, standby: Peer) -> None:
        """Have a standby campaign against this leader."""
        if standby.channel is not None:
            standby.channel.send(Campaign(epoch=self.epoch))

    def on_invitation(self, invitation: Campaign) -> None:
        if invitation.epoch == self.epoch:
            self._invited_until_s = self._reactor.now_s() + INVITATION_S
            self._campaign_if_leaderless()

    def excuse_silence(self, stall_s: float) -> None:
        """This process did not run for a while, so what it has not heard is not the others' fault."""
        now_s = self._reactor.now_s()
        self._leader_seen_at_s = min(now_s, self._leader_seen_at_s + stall_s)
        for peer in self.peers.values():
            peer.heard_at_s = min(now_s, peer.heard_at_s + stall_s)

    def on_tick(self) -> None:
        now_s = self._reactor.now_s()
        if not self._is_polling and now_s >= self._poll_at_s:
            self._poll(now_s)
        for peer in self.peers.values():
            if peer.is_awaited and now_s - peer.asked_at_s > LEASE_S:
                self._hang_up(peer)
            if not peer.is_awaited and now_s - peer.asked_at_s >= _PING_INTERVAL_S:
                self._ping(peer)
        self._campaign_if_leaderless()

    def on_message(self, channel: Channel, reply: m.LeaderInfo) -> None:
        if (peer := self._peer_on(channel)) is None or reply.run_id != self.state.run_id or not peer.is_awaited:
            return
        peer.is_awaited, peer.heard_at_s, peer.epoch = False, self._reactor.now_s(), reply.epoch
        if reply.leader == reply.name and reply.epoch >= self.state.epoch:
            self._leader_seen_at_s, self._is_leader_gone = peer.heard_at_s, False
            self.num_indexed_parts = reply.num_parts
        self.learn_of_epoch(reply.epoch)
        # A standby that knows only an earlier epoch may have restarted, and forgotten that it led in a later one.
        if self.leads and reply.epoch == self.epoch:
            peer.agreed_at_s = peer.asked_at_s
            if len(self.peers) >= self._num_managers - 1:
                self._extend_lease(min(each.agreed_at_s for each in self.peers.values()))

    def on_close(self, channel: Channel, was_refused: bool) -> None:
        if (peer := self._peer_on(channel)) is None:
            return
        was_heard = peer.heard_at_s > self._reactor.now_s() - 3 * _PING_INTERVAL_S
        peer.channel, peer.is_awaited, peer.heard_at_s = None, False, -math.inf
        if peer.announcement == self.state.leader:
            # A dead leader's host refuses the next connection, long before its silence would tell.
            if was_refused:
                self._is_leader_gone = True
                self._campaign_if_leaderless()
            elif was_heard:
                self._ping(peer)

    def change_state(self, edit: Callable[[State], State]) -> Task[None]:
        """Apply `edit` to the state, durably. It may run more than once, and may raise to refuse the change.

        The state is written even if `edit` leaves it as it is, since only that shows that it is still the newest.
        """
        while True:
            if self._is_proposing:
                yield lambda: not self._is_proposing
            outcome = self._propose(edit(self.state))
            yield outcome.__len__
            if isinstance(outcome[0], OSError):
                raise KVClusterError(f"cannot record the change, because Ray's GCS is unreachable: {outcome[0]}")
            if outcome[0]:
                return

    def withdraw_pools(self, pool_ids: set[str]) -> None:
        """Stop looking for these pools. One that is alive after all announces itself again."""
        for pool_id in sorted(pool_ids):
            self._reactor.offload(partial(withdraw_pool, self._store, pool_id), _ignore, _ignore)

    def _propose(self, edited: State) -> list[bool | OSError]:
        """Returns a list that will get the outcome."""
        known, proposed, started_s = self.state, replace(edited, number=self.state.number + 1), self._reactor.now_s()
        outcome: list[bool | OSError] = []

        def done(newest: State) -> None:
            self._is_proposing = False
            outcome.append(newest == proposed)
            self._observe(newest, started_s)
            if self._reactor.now_s() < self._invited_until_s:
                # It lost to a change that it had not yet polled, and the leader holds back writes meanwhile.
                self._has_polled = True
                self._campaign_if_leaderless()

        def failed(error: OSError) -> None:
            self._is_proposing = False
            outcome.append(error)

        self._is_proposing = True
        self._reactor.offload(lambda: journal.propose(self._store, known, proposed), done, failed)
        return outcome

    def _campaign_if_leaderless(self) -> None:
        if self.leads or self._is_proposing or not self._has_polled:
            return
        now_s = self._reactor.now_s()
        is_silent = now_s - self._leader_seen_at_s > LEADER_SILENCE_S
        is_vacant = self.state.leader is None or self._is_leader_gone or is_silent
        if now_s < self._invited_until_s or (is_vacant and now_s >= self._stay_out_until_s):
            self._has_polled = False  # Try again only once the store has answered.
            self._propose(replace(self.state, epoch=self.epoch + 1, leader=self.me, leader_token=self._token))

    def _poll(self, started_s: float) -> None:
        me, store, known, known_pools = self.me, self._store, self.state, self.known_pools
        own_pulse = f"{self.epoch} {started_s}".encode() if self.leads and self.is_useful else None

        def read() -> _Poll:
            if own_pulse:
                store.put(_PULSE_KEY, own_pulse)
            state, pulse = journal.read_newer(store, known), own_pulse or store.get(_PULSE_KEY)
            managers = announced_managers(store)
            # A put that failed in an earlier process of this name may have taken effect since this one started.
            if me not in managers:
                announce_manager(store, me)
            live_nodes = announced_live_nodes(store) if self._has_disks else None
            return _Poll(state, pulse, managers, announced_pools(store, known_pools), live_nodes)

        def done(poll: _Poll) -> None:
            now_s = self._reactor.now_s()
            # After a gap in polling, an unchanged pulse may mean that the leader could not reach the store either.
            if poll.pulse != self._pulse or self.store_error:
                self._pulse, self._leader_seen_at_s = poll.pulse, now_s
            self._is_polling, self._has_polled, self.store_error, self.other_pools = False, True, "", poll.pools
            self.live_nodes = poll.live_nodes
            for manager in poll.managers:
                self._meet(manager)
            # A manager is withdrawn only once it is dead.
            for name in sorted(self.peers.keys() - {manager.name for manager in poll.managers}):
                self._hang_up(self.peers.pop(name))
            self._observe(poll.state, started_s)

        def failed(error: OSError) -> None:
            if not self.store_error:
                _log.warning("%s cannot reach the store: %s", self.me.name, error)
            self._is_polling, self._has_polled, self.store_error = False, False, str(error) or repr(error)

        self._is_polling, self._poll_at_s = True, started_s + _POLL_INTERVAL_S
        self._reactor.offload(read, done, failed)

    def _observe(self, state: State, read_at_s: float) -> None:
        """Take in a state that was the newest at some time since `read_at_s`."""
        is_news = state.number > self.state.number
        if is_news:
            if state.epoch > self.epoch or state.leader_token == self._token:
                self._invited_until_s = -math.inf
            if state.epoch != self.state.epoch:
                self._leader_seen_at_s, self._is_leader_gone = self._reactor.now_s(), False
            self.state, self.epoch = state, max(self.epoch, state.epoch)
        if self.leads and state.epoch == self.epoch:
            self._extend_lease(read_at_s)
        if is_news:
            self._on_state()

    def _extend_lease(self, confirmed_at_s: float) -> None:
        self._lease_end_s = max(self._lease_end_s, confirmed_at_s + LEASE_S)

    def _meet(self, manager: Announcement) -> None:
        peer = self.peers.get(manager.name)
        if manager.name != self.me.name and (peer is None or peer.announcement != manager):
            if peer is not None:
                self._hang_up(peer)
            self.peers[manager.name] = Peer(manager)

    def _ping(self, peer: Peer) -> None:
        peer.channel = peer.channel or self._reactor.dial(peer.announcement.address)
        peer.is_awaited, peer.asked_at_s = True, self._reactor.now_s()
        peer.channel.send(m.FindLeader(epoch=self.epoch))

    def _hang_up(self, peer: Peer) -> None:
        if peer.channel is not None:
            peer.channel.close()
        peer.channel, peer.is_awaited = None, False

    def _peer_on(self, channel: Channel) -> Peer | None:
        return next((peer for peer in self.peers.values() if peer.channel is channel), None)


def _ignore(_: object) -> None:
    pass
