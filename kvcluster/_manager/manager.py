"""A manager's logic: a standby until it is elected, and then the owner of a term."""

import logging
from collections.abc import Callable
from functools import partial
from random import Random

from kvcluster._core.announcements import Announcement
from kvcluster._core.run import Run, Store
from kvcluster._manager.consensus.election import Election, Poll
from kvcluster._manager.consensus.state import State
from kvcluster._manager.plugin import Plugin, PluginFactory
from kvcluster._manager.pools.discovery import PoolDiscovery
from kvcluster._manager.spare_index import SpareIndex
from kvcluster._manager.telemetry.outbox import Outbox
from kvcluster._manager.term import Term
from kvcluster._net.interfaces import Channel, Reactor, Step
from kvcluster._net.stalls import Stalls
from kvcluster._protocol import messages as m
from kvcluster._protocol.admin_messages import Campaign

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
        self._outbox, self._spare = Outbox(reactor), SpareIndex(run.config)
        self._election = Election(run, me, 1 + random.getrandbits(62), gcs, reactor, self._on_state)
        self._discovery = PoolDiscovery(gcs, reactor, has_disks=run.config.disk_path is not None)
        self._new_term = partial(Term, run, self._election, self._discovery, reactor, random, self._outbox, new_plugin)
        self._stalls = Stalls(reactor.now_s())

    @property
    def state(self) -> State:
        return self._election.store.state

    def open_step(self) -> Step | None:
        return None if self.term is None else self.term.open_step()

    def on_message(self, channel: Channel, message: m.Message) -> None:
        term = self.term
        if type(message) is m.FindLeader:
            channel.send(self._leader_info(0 if term is None else term.index.num_parts))
        elif type(message) is m.LeaderInfo:
            self._election.on_message(channel, message)
        elif type(message) is m.PollTelemetry or channel is self._outbox.channel:
            self._outbox.on_message(channel, message)
        elif type(message) is m.Counts:
            if term is not None:
                term.on_counts(channel, message)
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

    def on_tick(self) -> None:
        if stall_s := self._stalls.on_tick(self._reactor.now_s()):
            self._election.discount_stall(stall_s)
            if self.term is not None:
                self.term.pools.discount_stall(stall_s)
        if self._has_term_ended:
            self._has_term_ended = False
            self._after_term()
        if self.term is not None and self.term.is_out_of_generations:
            self._election.learn_of_epoch(self.term.epoch + 1)
        if self._election.is_poll_due():
            self._poll()
        self._election.on_tick()
        if self.term is not None:
            self.term.on_tick()
            self._outbox.on_tick(self._election.epoch, not self.term.not_ready_reason(), self.term.reporter.gauges())
        else:
            self._spare.grow_towards(self._election.num_indexed_parts)
            self._outbox.on_tick(self._election.epoch, is_serving=False)

    def work(self) -> bool:
        return (self.term is not None and self.term.work()) | self._outbox.work()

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
        if election.leads:
            _log.info("%s leads in epoch %d", election.me.name, election.epoch)
            if self.state.number > 1:
                election.lease.note_predecessor()
            self.term = self._new_term(self._spare.take())

    def _leader_info(self, num_parts: int = 0) -> m.LeaderInfo:
        election, state = self._election, self.state
        leader = state.leader.name if state.leader and state.epoch == election.epoch else ""
        if self.term is None and leader == election.me.name:
            leader = ""  # That was an earlier process of this name.
        reason = "this manager is a standby" if self.term is None else self.term.not_ready_reason()
        managers = [election.me, *(peer.announcement for peer in election.peers.values())]
        return m.LeaderInfo(
            epoch=election.epoch,
            run_id=state.run_id,
            name=election.me.name,
            leader=leader,
            managers=managers,
            is_serving=not reason,
            reason=reason,
            num_parts=num_parts,
        )
