"""Who leads: watching the GCS and the other managers, campaigning, and renewing the lease."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from kvcluster._core.announcements import Announcement, announce_manager, announced_managers
from kvcluster._core.run import Run, Store
from kvcluster._manager.consensus.lease import LEASE_S, Lease
from kvcluster._manager.consensus.state import State
from kvcluster._manager.consensus.state_log import Head, read_newer
from kvcluster._manager.consensus.state_store import StateStore
from kvcluster._net.interfaces import Channel, Reactor
from kvcluster._protocol import messages as m
from kvcluster._protocol.admin_messages import Campaign

# A leader that is neither heard nor seen in the GCS for this long is replaced.
LEADER_SILENCE_S = 1.5
# A standby that the leader has invited to take over tries for this long.
INVITATION_S = 2.0
_PING_INTERVAL_S = 0.1
_POLL_INTERVAL_S = 0.2
# A dying process closes its sockets one by one, so its port may still take a connection or two, and then reset them.
_MAX_REDIALS = 8
# The leader writes a new value here at each poll.
_HEARTBEAT_KEY = "pulse"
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
    num_redials_left: int = 0
    epoch: int = 0


class Poll(NamedTuple):
    started_s: float
    head: Head
    heartbeat: bytes | None
    managers: list[Announcement]


class Election:
    """Decides whether this manager leads. Calls `on_state` whenever the state or the epoch has changed."""

    def __init__(
        self, run: Run, me: Announcement, token: int, gcs: Store, reactor: Reactor, on_state: Callable[[], None]
    ) -> None:
        self.me = me
        self.store, self.lease = StateStore(State.first(run), gcs, reactor, self._on_read), Lease(reactor.now_s)
        # The newest epoch that anyone has mentioned.
        self.epoch = 0
        self.peers: dict[str, Peer] = {}
        self.gcs_error = ""
        self._num_managers = run.config.num_managers
        self._token, self._gcs, self._reactor, self._on_state = token, gcs, reactor, on_state
        self._leader_seen_at_s = reactor.now_s()
        # When the last poll that succeeded began.
        self._polled_at_s = -math.inf
        self._poll_at_s = self._invited_until_s = self._stay_out_until_s = -math.inf
        self._heartbeat: bytes | None = None
        self._is_leader_gone = self._has_polled = self._is_polling = False

    @property
    def leads(self) -> bool:
        return self.store.state.leader_token == self._token and self.store.state.epoch == self.epoch

    def learn_of_epoch(self, epoch: int) -> None:
        if epoch > self.epoch:
            self.epoch, self._poll_at_s, self._invited_until_s = epoch, -math.inf, -math.inf
            self._on_state()

    def ready_standbys(self) -> list[Peer]:
        """The standbys that have just answered in this epoch, sorted by name."""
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

    def discount_stall(self, stall_s: float) -> None:
        """This process did not run for `stall_s`, so that time does not count as the others' silence."""
        now_s = self._reactor.now_s()
        self._leader_seen_at_s = min(now_s, self._leader_seen_at_s + stall_s)
        for peer in self.peers.values():
            peer.heard_at_s = min(now_s, peer.heard_at_s + stall_s)

    def on_tick(self) -> None:
        now_s = self._reactor.now_s()
        for peer in self.peers.values():
            if peer.is_awaited and now_s - peer.asked_at_s > LEASE_S:
                self._hang_up(peer)
            if not peer.is_awaited and now_s - peer.asked_at_s >= _PING_INTERVAL_S:
                self._ping(peer)
        self._campaign_if_leaderless()

    def on_message(self, channel: Channel, reply: m.LeaderInfo) -> None:
        if (peer := self._peer_on(channel)) is None or reply.run_id != self.store.state.run_id or not peer.is_awaited:
            return
        peer.is_awaited, peer.heard_at_s, peer.epoch = False, self._reactor.now_s(), reply.epoch
        if reply.leader == reply.name and reply.epoch >= self.store.state.epoch:
            self._leader_seen_at_s, self._is_leader_gone = peer.heard_at_s, False
        self.learn_of_epoch(reply.epoch)
        # A standby that knows only an earlier epoch may have restarted, and forgotten that it led in a later one.
        if self.leads and reply.epoch == self.epoch:
            peer.agreed_at_s = peer.asked_at_s
            if len(self.peers) >= self._num_managers - 1:
                self.lease.extend(min(each.agreed_at_s for each in self.peers.values()))

    def on_close(self, channel: Channel, was_refused: bool) -> None:
        if (peer := self._peer_on(channel)) is None:
            return
        if peer.heard_at_s > self._reactor.now_s() - LEADER_SILENCE_S:
            peer.num_redials_left = _MAX_REDIALS
        peer.channel, peer.is_awaited, peer.heard_at_s = None, False, -math.inf
        if peer.announcement == self.store.state.leader:
            # A dead leader's host refuses the next connection, long before its silence would tell.
            if was_refused:
                self._is_leader_gone = True
                self._campaign_if_leaderless()
            elif peer.num_redials_left:
                peer.num_redials_left -= 1
                self._ping(peer)

    def is_poll_due(self) -> bool:
        return not self._is_polling and self._reactor.now_s() >= self._poll_at_s

    def begin_poll(self, sends_heartbeat: bool) -> Callable[[], Poll]:
        """Returns a blocking job, whose outcome must go to `on_poll` or `on_poll_failed`."""
        me, gcs, known, started_s = self.me, self._gcs, self.store.head, self._reactor.now_s()
        own_heartbeat = f"{self.epoch} {started_s}".encode() if self.leads and sends_heartbeat else None
        self._is_polling, self._poll_at_s = True, started_s + _POLL_INTERVAL_S

        def read() -> Poll:
            if own_heartbeat:
                gcs.put(_HEARTBEAT_KEY, own_heartbeat)
            head, heartbeat = read_newer(gcs, known), own_heartbeat or gcs.get(_HEARTBEAT_KEY)
            managers = announced_managers(gcs)
            # A put that failed in an earlier process of this name may have taken effect since this one started.
            if me not in managers:
                announce_manager(gcs, me)
            return Poll(started_s, head, heartbeat, managers)

        return read

    def on_poll(self, poll: Poll) -> None:
        # After a gap in polling, an unchanged heartbeat may mean that the leader could not reach the GCS either.
        if poll.heartbeat != self._heartbeat or self.gcs_error:
            self._heartbeat, self._leader_seen_at_s = poll.heartbeat, self._reactor.now_s()
        self._is_polling, self._has_polled, self.gcs_error = False, True, ""
        self._polled_at_s = poll.started_s
        for manager in poll.managers:
            self._meet(manager)
        # A manager is withdrawn only once it is dead.
        for name in sorted(self.peers.keys() - {manager.name for manager in poll.managers}):
            self._hang_up(self.peers.pop(name))
        self.store.observe(poll.head, poll.started_s)
        self._campaign_if_leaderless()

    def on_poll_failed(self, error: OSError) -> None:
        if not self.gcs_error:
            _log.warning("%s cannot reach the GCS: %s", self.me.name, error)
        self._is_polling, self._has_polled, self.gcs_error = False, False, str(error) or repr(error)

    def _campaign_if_leaderless(self) -> None:
        if self.leads or self.store.is_proposing or not self._has_polled:
            return
        now_s = self._reactor.now_s()
        # Only a poll that began after the silence had lasted shows it. A slow one says nothing about the leader.
        is_silent = self._polled_at_s - self._leader_seen_at_s > LEADER_SILENCE_S
        if not is_silent and now_s - self._leader_seen_at_s > LEADER_SILENCE_S:
            self._poll_at_s = -math.inf
        is_vacant = self.store.state.leader is None or self._is_leader_gone or is_silent
        if now_s < self._invited_until_s or (is_vacant and now_s >= self._stay_out_until_s):
            self._has_polled = False  # Try again only once the GCS has answered.
            self.store.propose(
                replace(self.store.state, epoch=self.epoch + 1, leader=self.me, leader_token=self._token)
            )

    def _on_read(self, previous: State, state: State, read_at_s: float, was_proposal: bool) -> None:
        has_changed = state.number > previous.number
        if has_changed:
            if state.epoch > self.epoch or state.leader_token == self._token:
                self._invited_until_s = -math.inf
            if state.epoch != previous.epoch:
                self._leader_seen_at_s, self._is_leader_gone = self._reactor.now_s(), False
            self.epoch = max(self.epoch, state.epoch)
        if self.leads and state.epoch == self.epoch:
            self.lease.extend(read_at_s)
        if has_changed:
            self._on_state()
        if was_proposal and (self._reactor.now_s() < self._invited_until_s or (has_changed and self._is_leader_gone)):
            # A standby that lost to a change that it had yet to read tries again at once, since calls are waiting.
            self._has_polled = True
            self._campaign_if_leaderless()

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
