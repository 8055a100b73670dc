"""A manager's logic: a standby until it is elected, and then the owner of a term."""

import logging
from collections.abc import Callable
from functools import partial
from random import Random

from kvcluster._core.announcements import Announcement
from kvcluster._core.run import Run, Store
from kvcluster._manager.consensus.election import Election, Poll
from kvcluster._manager.consensus.state import State
from kvcluster._manager.index import Index
from kvcluster._manager.plugin import Plugin, PluginFactory
from kvcluster._manager.pools.discovery import PoolDiscovery
from kvcluster._manager.standby.replica import Replica
from kvcluster._manager.telemetry.outbox import Outbox
from kvcluster._manager.term import Term
from kvcluster._net.interfaces import Channel, Reactor, Step
from kvcluster._net.stalls import Stalls
from kvcluster._protocol import messages as m
from kvcluster._protocol.admin_messages import Campaign
from kvcluster._protocol.feed_messages import FetchUses

_log = logging.getLogger(__name__)


class Manager:
    """`after_term` is called on the tick after a term has ended, when nothing that runs refers to the term."""

    def __init__(
        self,
        run: Run,
        me: Announcement,
        gcs: Store,
        reactor: Reactor,
        random: Random,
        new_plugin: PluginFactory = lambda host: Plugin(),
        after_term: Callable[[], object] = lambda: None,
    ) -> None:
        self.term: Term | None = None
        self._reactor, self._after_term, self._has_term_ended = reactor, after_term, False
        self._config, self._outbox = run.config, Outbox(reactor)
        self._election = Election(run, me, 1 + random.getrandbits(62), gcs, reactor, self._on_state)
        self._discovery = PoolDiscovery(gcs, reactor, has_disks=run.config.disk_path is not None)
        self._new_term = partial(Term, run, self._election, self._discovery, reactor, random, self._outbox, new_plugin)
        self._stalls = Stalls(reactor.now_s())
        # A manager has either this or a term.
        self.replica: Replica | None = self._new_replica()

    @property
    def state(self) -> State:
        return self._election.store.state

    def open_step(self) -> Step | None:
        return None if self.term is None else self.term.open_step()

    def on_message(self, channel: Channel, message: m.Message) -> None:
        term, replica = self.term, self.replica
        if replica is not None and replica.on_message(channel, message):
            self._begin_term_if_due()
        elif type(message) is m.FindLeader:
            channel.send(self._leader_info())
        elif type(message) is m.LeaderInfo:
            self._election.on_message(channel, message)
        elif type(message) is m.PollTelemetry or channel is self._outbox.channel:
            self._outbox.on_message(channel, message)
        elif type(message) is m.Counts:
            if term is not None:
                term.on_counts(channel, message)
        elif term is not None and type(message) is FetchUses:
            term.standbys.answer(channel, message)
        elif term is None and type(message) is Campaign:
            self._election.on_invitation(message)
        elif term is not None and (pool := term.pools.by_channel.get(channel)):
            term.on_pool_message(pool, message)
        else:
            self._on_request(channel, message, None)

    def on_group_message(self, channel: Channel, claim: bytes, message: m.Message) -> None:
        if type(message) is m.FindLeader:
            channel.send(self._leader_info())
        elif type(message) is not m.Counts:
            self._on_request(channel, message, claim)
        elif self.term is not None:
            self.term.teams.counted(claim, message)

    def _on_request(self, channel: Channel, request: m.Message, claim: bytes | None) -> None:
        term = self.term
        # A request to an earlier term may be a late copy of one that has been done. A live client asks again.
        if term is None or term.not_ready_reason(request) or 0 < request.epoch < term.epoch:
            channel.send(self._leader_info())
        else:
            term.on_request(channel, request, claim)

    def on_close(self, channel: Channel, was_refused: bool) -> None:
        self._election.on_close(channel, was_refused)
        self._outbox.on_close(channel)
        if self.term is not None:
            self.term.on_close(channel)
        elif self.replica is not None:
            self.replica.on_close(channel)
            self._begin_term_if_due()

    def on_tick(self) -> None:
        if stall_s := self._stalls.on_tick(self._reactor.now_s()):
            self._election.discount_stall(stall_s)
            if self.term is not None:
                self.term.pools.discount_stall(stall_s)
            elif self.replica is not None:
                self.replica.discount_stall(stall_s)
        if self._has_term_ended:
            self._has_term_ended = False
            self._after_term()
        if self.term is not None and self.term.is_out_of_generations:
            self._election.learn_of_epoch(self.term.epoch + 1)
        if self._election.is_poll_due():
            self._poll()
        self._election.on_tick()
        if self.replica is not None:
            self.replica.on_tick(self._discovery.pools)
            self._begin_term_if_due()
        if self.term is not None:
            self.term.on_tick()
            self._outbox.on_tick(self._election.epoch, not self.term.not_ready_reason(), self.term.reporter.gauges())
        else:
            self._outbox.on_tick(self._election.epoch, is_serving=False)

    def work(self) -> bool:
        role = self.term or self.replica
        return (role is not None and role.work()) | self._outbox.work()

    def _poll(self) -> None:
        """Read the state and the pools in one job, so that a term never begins without knowing its pools."""
        membership = None if self.term is None else self.term.membership
        read_election = self._election.begin_poll(sends_heartbeat=membership is None or membership.can_serve)
        serving_ids = () if membership is None else membership.serving_ids

        def done(found: tuple[Poll, tuple[set[str] | None, list[Announcement]]]) -> None:
            self._discovery.update(*found[1])
            self._election.on_poll(found[0])

        self._reactor.offload(
            lambda: (read_election(), self._discovery.read(serving_ids)), done, self._election.on_poll_failed
        )

    def _on_state(self) -> None:
        election, term = self._election, self.term
        if term is not None and election.leads and term.epoch == election.epoch:
            term.on_state()
            return
        if term is not None:
            term.end()
            self.term, self._has_term_ended = None, True
            _log.warning("%s no longer leads in epoch %d", election.me.name, term.epoch)
        elif self.replica is not None and self.replica.epoch not in (0, election.epoch):
            self.replica.close()  # The pools that it has adopted send no more changes.
            self.replica = None
        replica = self.replica = self.replica or self._new_replica()
        replica.on_state(self.state)
        if election.leads and not replica.epoch:
            _log.info("%s leads in epoch %d", election.me.name, election.epoch)
            if self.state.number > 1:
                election.lease.note_predecessor()
            replica.take_over(election.epoch)
        self._begin_term_if_due()

    def _new_replica(self) -> Replica:
        index = Index(self._config.policy, self._config.max_blocks)
        return Replica(index, self.state, self._election.me, self._reactor)

    def _begin_term_if_due(self) -> None:
        if (replica := self.replica) is None or not replica.has_caught_up:
            return
        replica.finish()
        self.replica, self.term = None, self._new_term(replica)
        for channel, pool in replica.by_channel.items():
            for message in pool.inbox:
                if self.term is not None and channel in self.term.pools.by_channel:
                    self.on_message(channel, message)

    def _leader_info(self) -> m.LeaderInfo:
        election, state = self._election, self.state
        leader = state.leader.name if state.leader and state.epoch == election.epoch else ""
        if not election.leads and leader == election.me.name:
            leader = ""  # That was an earlier process of this name.
        if self.term is not None:
            reason = self.term.not_ready_reason()
        else:
            reason = "the leader is adopting the pools" if election.leads else "this manager is a standby"
        managers = [election.me, *(peer.announcement for peer in election.peers.values())]
        return m.LeaderInfo(
            epoch=election.epoch,
            run_id=state.run_id,
            name=election.me.name,
            leader=leader,
            managers=managers,
            is_serving=not reason,
            reason=reason,
        )
