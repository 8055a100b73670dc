"""Pools joining and leaving. Failover, a pool's restart and a node's return are all this one path."""

import contextlib
import logging

import numpy as np
from msgspec.structs import replace

from kvcluster._core import limits
from kvcluster._core.announcements import Announcement
from kvcluster._core.errors import KVClusterError
from kvcluster._core.records import ENTRY, GENERATION_EPOCH_SHIFT, ROW
from kvcluster._core.types import BoolArray
from kvcluster._manager.consensus.state import Member, State
from kvcluster._manager.context import Context
from kvcluster._manager.drain.drains import without_drains
from kvcluster._manager.pools.links import Link, Phase
from kvcluster._manager.pools.restoration import without_pools
from kvcluster._manager.pools.restorer import Restorer
from kvcluster._manager.serving.removals import Removals
from kvcluster._manager.tasks import Task
from kvcluster._protocol import messages as m
from kvcluster._protocol.messages import array, blob

# How long a new leader keeps clients waiting for a pool that has not answered at all.
_GREETING_PATIENCE_S = 0.4
# A pool goes through its directory before it answers. This much more is still less than reading the parts takes.
_GREETING_PATIENCE_PER_PART_S = 50e-9
_REDIAL_INTERVAL_S = 0.2
# A pool that a drain has emptied has nothing to come back with. Waiting for it would hold up a cold start.
_FORGET_EMPTIED_AFTER_S = 3.0
_log = logging.getLogger(__name__)


class Membership:
    def __init__(self, context: Context, removals: Removals, restorer: Restorer) -> None:
        self._context, self._removals, self._restorer = context, removals, restorer
        self._election, self._links, self._now_s = context.election, context.links, context.reactor.now_s
        self._dialled_at_s: dict[str, float] = {}
        self._absent_since_s: dict[str, float] = {}
        self._is_forgetting = self._has_anyone_joined = False
        self._dial_new_pools()
        self._first_links = list(self._links.by_id.values())
        patience_s = _GREETING_PATIENCE_S + _GREETING_PATIENCE_PER_PART_S * self._election.num_indexed_parts
        self._greetings_due_s = self._now_s() + patience_s

    def is_rebuilding(self) -> bool:
        """Whether the pools that answered at the start of the term are still being read."""
        members = self._election.state.members
        is_patient = self._now_s() < self._greetings_due_s
        self._first_links = [
            link
            for link in self._first_links
            if link.pool_id in members
            and (link.phase in (Phase.GREETED, Phase.SCANNING) or (link.phase is Phase.DIALLING and is_patient))
        ]
        return bool(self._first_links)

    def on_tick(self) -> None:
        self._dial_new_pools()
        # The other pools hear of all that have joined at once, or the messages would grow with their square.
        if self._has_anyone_joined:
            self._has_anyone_joined = False
            self._context.tasks.start(self._context.save_state_in_pools())
        members, now_s = self._election.state.members, self._now_s()
        serving = {link.pool_id for link in self._links.serving()}
        self._election.known_pools = serving
        # Reading may outlast a standby's patience. Two managers that cannot hear each other would then take turns.
        is_reading = any(link.phase is Phase.SCANNING for link in self._links.by_number.values())
        self._election.is_useful = bool(serving) or is_reading or not members
        names = {*members, *(pool.name for pool in self._election.other_pools)} - serving
        self._absent_since_s = {name: self._absent_since_s.get(name, now_s) for name in names}
        if not self._is_forgetting and self._overdue_members():
            self._context.tasks.start(self._forget_members())

    def end(self) -> None:
        # The next term may be this manager's, and may begin before the next poll.
        linked = [link.announcement for link in self._links.by_id.values()]
        self._election.other_pools = [*self._election.other_pools, *linked]
        self._election.known_pools, self._election.is_useful = (), True

    def _overdue_members(self) -> set[str]:
        oldest_s = self._now_s() - self._context.config.forget_pool_after_s
        overdue = {name for name, since_s in self._absent_since_s.items() if since_s < oldest_s}
        return overdue | self._emptied_and_gone(self._election.state)

    def _emptied_and_gone(self, state: State) -> set[str]:
        oldest_s, absent_since_s = self._now_s() - _FORGET_EMPTIED_AFTER_S, self._absent_since_s
        emptied = (drain.emptied_pool for drain in state.drains.values())
        return {name for name in emptied if absent_since_s.get(name, oldest_s) < oldest_s}

    def _forget_members(self) -> Task[None]:
        self._is_forgetting = True
        # Removals do not wait for a pool that is no member, so no earlier leader may still be serving from it.
        yield from self._context.wait_for_old_lease()
        overdue, emptied = self._overdue_members(), self._emptied_and_gone(self._election.state)

        def forget(state: State) -> State:
            # A pool whose drain has been undone meanwhile may hold blocks again.
            return without_pools(state, (overdue - emptied) | self._emptied_and_gone(state))

        with contextlib.suppress(KVClusterError):
            yield from self._election.change_state(forget)
            self._election.withdraw_pools(overdue)
            self._context.tasks.start(self._context.save_state_in_pools())
        for name in overdue:
            self._absent_since_s.pop(name, None)
        self._is_forgetting = False

    def on_state(self) -> None:
        # A pool that is no longer a member would not be told of removals, so it must join afresh.
        for link in self._links.serving():
            if link.pool_id not in self._election.state.members:
                self._links.close(link, "it was away for too long")

    def _dial_new_pools(self) -> None:
        now_s = self._now_s()
        self._dialled_at_s = {
            name: at_s for name, at_s in self._dialled_at_s.items() if at_s > now_s - _REDIAL_INTERVAL_S
        }
        for pool in self._election.other_pools:
            is_new = pool.name not in self._links.by_id and pool.name not in self._dialled_at_s
            if is_new and len(self._links.by_id) < limits.MAX_POOLS:
                self._dialled_at_s[pool.name] = now_s
                self._context.tasks.start(self._follow(pool))

    def _follow(self, pool: Announcement) -> Task[None]:
        link = self._links.dial(pool)
        try:
            yield from self._join(link)
        except (KVClusterError, ValueError) as error:
            _log.warning("pool %s could not join: %s", pool.name, error)
            self._links.close(link, str(error))
        if link.is_closed:
            yield from self._leave(link)
        else:
            # Nothing waits on a serving pool, so that it costs the event loop nothing.
            link.on_closed = lambda: self._context.tasks.start(self._leave(link))

    def _leave(self, link: Link) -> Task[None]:
        yield None
        if link.number is not None:
            yield from self._context.index.close_pool(link.number)
        self._links.forget(link)
        # Polls pass over serving pools, and the next one may be long in coming if the store is unreachable.
        if all(pool.name != link.pool_id for pool in self._election.other_pools) and link.info is not None:
            self._election.other_pools = [*self._election.other_pools, link.announcement]

    def _join(self, link: Link) -> Task[None]:
        context = self._context
        yield lambda: link.phase is not Phase.DIALLING
        if link.info is not None:
            yield from self._restorer.hear(link)
        is_member = link.pool_id in self._election.state.members
        if not is_member and not link.is_closed:
            # The predecessor does not know this pool, so its removals would pass over what is written there.
            yield from context.wait_for_old_lease()
        if link.is_closed:
            return
        yield from self._scan(link, discard=not is_member)
        if not is_member and not link.is_closed:
            yield from self._election.change_state(lambda state: _with_member(state, link.announcement))
        drains = self._election.state.drains
        left_nodes = {node_id for node_id, drain in drains.items() if drain.emptied_pool == link.pool_id}
        if (left_nodes := left_nodes - {link.announcement.node_id}) and not link.is_closed:
            # Its machine has returned as a new node, so the pool will not stay empty.
            yield from self._election.change_state(lambda state: without_drains(state, left_nodes))
        if link.pool_id not in self._election.state.members:
            self._links.close(link, "it was away for too long")
        if not link.is_closed:
            self._links.start_serving(link)
            # Ahead of any grant, so that its disk learns of this epoch before it gets a part of it.
            context.tasks.start(context.save_state_in_pools(only=link))
            self._has_anyone_joined = True

    def _scan(self, link: Link, discard: bool) -> Task[None]:
        context, index, info = self._context, self._context.index, link.info
        assert info is not None
        number = self._links.assign_number(link)
        expected_blocks = 0 if discard else info.num_parts * len(self._election.state.members)
        index.open_pool(number, info.granule_bytes, info.num_slots, expected_blocks)
        is_free: BoolArray = np.ones(info.num_slots, np.bool_)
        state = self._election.state
        member = state.members.get(link.pool_id, Member(""))
        first_served = member.first_epoch << GENERATION_EPOCH_SHIFT if state.is_holding_back else 0

        def load(message: m.Entries) -> None:
            entries = array(message.entries, ENTRY)
            unwanted = self._removals.selects(link.pool_id, entries)
            if member.first_kept_epoch:
                is_discarded = entries["generation"] < member.first_kept_epoch << GENERATION_EPOCH_SHIFT
                unwanted = is_discarded if unwanted is None else unwanted | is_discarded
            taken = index.load(number, entries, unwanted, first_served)
            is_free[entries["slot"]] = ~taken
            if not taken.all():
                rows = np.zeros(len(entries), ROW)
                rows["slot"], rows["generation"] = entries["slot"], entries["generation"]
                link.channel.send(m.Change(epoch=context.epoch, freed=blob(rows[~taken])))
            if message.is_last:
                link.on_entries = None

        link.phase, link.on_entries = Phase.SCANNING, load
        link.channel.send(m.Scan(epoch=context.epoch, discard=discard))
        yield lambda: link.on_entries is None or link.is_closed
        if not link.is_closed:
            yield from index.offer_slots(number, is_free)


def _with_member(state: State, pool: Announcement) -> State:
    # A node has one pool, so an earlier one there is gone for good. And the oldest members make way, if need be.
    gone = {name for name, member in state.members.items() if member.node_id == pool.node_id}
    # The node of a pool that has yet to report is that of an earlier run.
    gone -= state.awaited_pools
    gone.update(list(state.members)[: max(0, len(state.members) + 1 - 2 * limits.MAX_POOLS)])
    state = without_pools(state, gone)
    return replace(state, members=state.members | {pool.name: Member(pool.node_id)})
