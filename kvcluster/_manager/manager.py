"""A manager's logic: a standby until it is elected, and then the owner of a term."""

import logging
import math
from collections.abc import Callable
from random import Random

from kvcluster._core.announcements import Announcement
from kvcluster._core.run import Run, Store
from kvcluster._manager.consensus.election import LEASE_S, Election
from kvcluster._manager.consensus.state import State
from kvcluster._manager.spare_index import SpareIndex
from kvcluster._manager.telemetry.outbox import Outbox
from kvcluster._manager.term import Term
from kvcluster._net.interfaces import Channel, Reactor
from kvcluster._net.stalls import Stalls
from kvcluster._protocol import messages as m
from kvcluster._protocol.admin_messages import Campaign

_log = logging.getLogger(__name__)


class Manager:
    def __init__(self, run: Run, me: Announcement, store: Store, reactor: Reactor, random: Random) -> None:
        self.term: Term | None = None
        # Called on the tick after a term has ended, when nothing that runs refers to it.
        self.after_term: Callable[[], object] = lambda: None
        self._has_term_ended = False
        self._run, self._reactor, self._random = run, reactor, random
        self._outbox, self._spare = Outbox(reactor), SpareIndex(run.config)
        self._election = Election(run, me, 1 + random.getrandbits(62), store, reactor, self._on_state)
        self._stalls = Stalls(reactor.now_s())

    @property
    def state(self) -> State:
        return self._election.state

    def on_message(self, channel: Channel, message: m.Message) -> None:
        term = self.term
        if type(message) is m.FindLeader:
            channel.send(self._leadership(0 if term is None else term.context.index.num_parts))
        elif type(message) is m.LeaderInfo:
            self._election.on_message(channel, message)
        elif type(message) is m.PollTelemetry or channel is self._outbox.channel:
            self._outbox.on_message(channel, message)
        elif type(message) is m.Counts:
            if term is not None:
                link = term.links.by_channel.get(channel)
                term.context.recorder.counted(message, link.announcement.node_id if link else None)
        elif term is None:
            if type(message) is Campaign:
                self._election.on_invitation(message)
                return
            channel.send(self._leadership())
        elif link := term.links.by_channel.get(channel):
            term.links.on_message(link, message)
            if type(message) is m.Fenced:
                self._election.learn_of_epoch(message.epoch)
            elif type(message) is m.PoolInfo:
                term.teams.tell(link)
        elif term.not_ready_reason(message) or 0 < message.epoch < term.epoch:
            # A request to an earlier term may be a late copy of one that has been done. A live client asks again.
            channel.send(self._leadership())
        else:
            term.on_request(channel, message)

    def on_group_message(self, channel: Channel, claim: bytes, message: m.Message) -> None:
        term = self.term
        if type(message) is m.Counts:
            if term is not None:
                term.teams.counted(claim, message)
        elif (
            term is None
            or type(message) is m.FindLeader
            or term.not_ready_reason(message)
            or 0 < message.epoch < term.epoch
        ):
            channel.send(self._leadership())
        else:
            term.on_request(channel, message, claim)

    def on_close(self, channel: Channel, was_refused: bool) -> None:
        self._election.on_close(channel, was_refused)
        self._outbox.on_close(channel)
        if self.term is not None:
            self.term.on_close(channel)

    def on_tick(self) -> None:
        if stall_s := self._stalls.on_tick(self._reactor.now_s()):
            self._election.excuse_silence(stall_s)
            if self.term is not None:
                self.term.links.excuse_silence(stall_s)
        if self._has_term_ended:
            self._has_term_ended = False
            self.after_term()
        if self.term is not None and self.term.is_out_of_generations:
            self._election.learn_of_epoch(self.term.epoch + 1)
        self._election.on_tick()
        if self.term is not None:
            self.term.on_tick()
        else:
            self._spare.grow_towards(self._election.num_indexed_parts)
        self._outbox.on_tick(self._election.epoch, self.term is not None and not self.term.not_ready_reason())

    def work(self) -> bool:
        return (self.term is not None and self.term.work()) | self._outbox.work()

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
            gone_at_s = -math.inf if election.state.number == 1 else self._reactor.now_s() + LEASE_S
            self.term = Term(self._run, election, self._reactor, self._random, gone_at_s, self._outbox, self._spare)

    def _leadership(self, num_parts: int = 0) -> m.LeaderInfo:
        election, state = self._election, self._election.state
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
