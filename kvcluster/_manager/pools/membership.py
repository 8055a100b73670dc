"""Pools joining and leaving. Failover, a pool's restart and a node's return are all this one path."""

import contextlib
import logging
from collections.abc import Iterator

from msgspec.structs import replace

from kvcluster._core import limits
from kvcluster._core.announcements import Announcement
from kvcluster._core.errors import KVClusterError
from kvcluster._core.records import ENTRY
from kvcluster._index.removal import PartFilter
from kvcluster._manager.catalog import checked_keys
from kvcluster._manager.consensus.lease import Lease
from kvcluster._manager.consensus.state import Member, State
from kvcluster._manager.consensus.state_store import StateStore
from kvcluster._manager.index import Index
from kvcluster._manager.pools.connections import GREETING_TIMEOUT_S, Phase, PoolConnection, PoolConnections
from kvcluster._manager.pools.discovery import PoolDiscovery
from kvcluster._manager.pools.mirror import Cutoffs, Mirror
from kvcluster._manager.pools.restoration import without_pools
from kvcluster._manager.pools.restorer import Restorer
from kvcluster._manager.serving.removals import Removals
from kvcluster._manager.standby.replica import Replica
from kvcluster._manager.tasks import Task, Tasks
from kvcluster._protocol import messages as m
from kvcluster._protocol.feed_messages import Fetch
from kvcluster._protocol.messages import array, blob

_REDIAL_INTERVAL_S = 0.2
# A pool that a drain has emptied has nothing to come back with. Waiting for it would hold up a cold start.
_FORGET_EMPTIED_AFTER_S = 3.0
_log = logging.getLogger(__name__)


class Membership:
    def __init__(
        self,
        pools: PoolConnections,
        discovery: PoolDiscovery,
        index: Index,
        store: StateStore,
        lease: Lease,
        tasks: Tasks,
        removals: Removals,
        restorer: Restorer,
        forget_after_s: float,
        replica: Replica,
    ) -> None:
        # As of the last tick: the pools that polls can skip, and whether this leader is of any use. One that reaches
        # no pool stops its heartbeat in the GCS, so that a standby that cannot hear it may take over.
        self.serving_ids: set[str] = set()
        self.can_serve = True
        # The numbers of pools whose parts the standby listed, and may have been removed since. See `drop_stale`.
        self.stale_numbers: set[int] = set()
        self._stale_ids = set(replica.stale)
        self._pools, self._discovery, self._index, self._store, self._lease = pools, discovery, index, store, lease
        self._tasks, self._removals, self._restorer = tasks, removals, restorer
        self._now_s, self._forget_after_s = tasks.now_s, forget_after_s
        self._dialled_at_s: dict[str, float] = {}
        self._absent_since_s: dict[str, float] = {}
        # The pools that have yet to be loaded in full.
        self._mirrors: dict[PoolConnection, Mirror] = {}
        self._has_anyone_joined = False
        self._inherit(replica)
        self._dial_new_pools()
        self._first_pools = [pool for pool in pools.by_id.values() if pool.pool_id not in replica.silent_ids]
        self._greetings_due_s = tasks.now_s() + GREETING_TIMEOUT_S

    def _inherit(self, replica: Replica) -> None:
        for followed in (*replica.stale.values(), *replica.by_channel.values()):
            mirror, is_open = followed.mirror, followed.channel in replica.by_channel
            assert mirror is not None
            pool = PoolConnection(followed.announcement, followed.channel, self._now_s(), self._on_lost)
            pool.number, pool.phase = mirror.number, Phase.DIALLING if is_open else Phase.CLOSED
            self._pools.add(pool)
            self.stale_numbers.add(mirror.number)
            if is_open:
                self._mirrors[pool] = mirror
            self._tasks.start(self._follow(pool) if is_open else self._leave(pool))

    def drop_stale(self, request: m.KeysRequest) -> None:
        """Hide the stale parts of a request's keys. Clients do not wait for the sweep, which visits every block."""
        if instance := self._index.catalog.by_uid.get(request.uid):
            for number in self.stale_numbers:
                self._index.drop_keys(instance, checked_keys(request.keys), PartFilter(pool=number))

    def is_rebuilding(self) -> bool:
        """Whether the pools that answered at the start of the term are still being read."""
        members = self._store.state.members
        is_in_time = self._now_s() < self._greetings_due_s
        self._first_pools = [
            pool
            for pool in self._first_pools
            if pool.pool_id in members
            and (pool.phase in (Phase.GREETED, Phase.SCANNING) or (pool.phase is Phase.DIALLING and is_in_time))
        ]
        return bool(self._first_pools)

    def on_tick(self) -> None:
        self._dial_new_pools()
        # The other pools hear of all that have joined at once, or the messages would grow with their square.
        if self._has_anyone_joined:
            self._has_anyone_joined = False
            self._tasks.start(self._pools.save_state())
        members, now_s = self._store.state.members, self._now_s()
        self.serving_ids = serving = self._pools.serving_ids()
        # A scan may outlast a standby's timeout. Two managers that cannot hear each other would then take turns.
        self.can_serve = bool(serving) or self._pools.is_any_scanning() or bool(self._stale_ids) or not members
        names = {*members, *(pool.name for pool in self._discovery.pools)} - serving
        self._absent_since_s = {name: self._absent_since_s.get(name, now_s) for name in names}
        if self._overdue_members():
            self._tasks.start_unless_running(self._forget_members)

    def end(self) -> None:
        # The next term may be this manager's, and may begin before the next poll.
        self._discovery.add(pool.announcement for pool in self._pools.by_id.values())

    def _overdue_members(self) -> set[str]:
        oldest_s = self._now_s() - self._forget_after_s
        overdue = {name for name, since_s in self._absent_since_s.items() if since_s < oldest_s}
        return overdue | self._emptied_and_gone(self._store.state)

    def _emptied_and_gone(self, state: State) -> set[str]:
        oldest_s, absent_since_s = self._now_s() - _FORGET_EMPTIED_AFTER_S, self._absent_since_s
        emptied = (drain.emptied_pool for drain in state.drains.values())
        return {name for name in emptied if absent_since_s.get(name, oldest_s) < oldest_s}

    def _forget_members(self) -> Task[None]:
        # Removals do not wait for a pool that is no member, so no earlier leader may still be serving from it.
        yield from self._lease.wait_for_old_lease()
        overdue, emptied = self._overdue_members(), self._emptied_and_gone(self._store.state)

        def forget(state: State) -> State:
            # A pool whose drain has been undone meanwhile may hold blocks again.
            return without_pools(state, (overdue - emptied) | self._emptied_and_gone(state))

        with contextlib.suppress(KVClusterError):
            yield from self._store.change(forget)
            self._discovery.withdraw(overdue)
            self._tasks.start(self._pools.save_state())
        for name in overdue:
            self._absent_since_s.pop(name, None)

    def on_state(self) -> None:
        # A pool that is no longer a member would not be told of removals, so it must join afresh.
        for pool in self._pools.serving():
            if pool.pool_id not in self._store.state.members:
                self._pools.close(pool, "it was away for too long")

    def _dial_new_pools(self) -> None:
        now_s = self._now_s()
        self._dialled_at_s = {
            name: at_s for name, at_s in self._dialled_at_s.items() if at_s > now_s - _REDIAL_INTERVAL_S
        }
        for pool in self._discovery.pools:
            is_new = pool.name not in self._pools.by_id and pool.name not in self._dialled_at_s
            if is_new and len(self._pools.by_id) < limits.MAX_POOLS:
                self._dialled_at_s[pool.name] = now_s
                self._tasks.start(self._follow(self._pools.dial(pool, self._on_lost)))

    def _follow(self, pool: PoolConnection) -> Task[None]:
        try:
            yield from self._join(pool)
        except (KVClusterError, ValueError) as error:
            _log.warning("pool %s could not join: %s", pool.pool_id, error)
            self._pools.close(pool, str(error))
        self._mirrors.pop(pool, None)
        if pool.is_closed:
            yield from self._leave(pool)
        else:
            self._pools.start_serving(pool)
            # This goes ahead of any grant, so that the pool's disk learns of this epoch before it gets a part of it.
            self._tasks.start(self._pools.save_state(only=pool))
            self._has_anyone_joined = True

    def _on_lost(self, pool: PoolConnection) -> None:
        self._tasks.start(self._leave(pool))

    def _leave(self, pool: PoolConnection) -> Task[None]:
        yield None
        if pool.number is not None:
            yield from self._index.close_pool(pool.number)
            self.stale_numbers.discard(pool.number)
            self._stale_ids.discard(pool.pool_id)
        self._pools.forget(pool)
        # Polls pass over serving pools, and the next one may be long in coming if the GCS is unreachable.
        if all(other.name != pool.pool_id for other in self._discovery.pools) and pool.info is not None:
            self._discovery.add([pool.announcement])

    def _join(self, pool: PoolConnection) -> Task[None]:
        yield lambda: pool.phase is not Phase.DIALLING and (pool.is_closed or pool.pool_id not in self._stale_ids)
        if pool.info is not None:
            yield from self._restorer.hear(pool)
        is_member = pool.pool_id in self._store.state.members
        if not is_member and not pool.is_closed:
            # The predecessor does not know this pool, so its removals would pass over what is written there.
            yield from self._lease.wait_for_old_lease()
        if pool.is_closed:
            return
        yield from self._load(pool, discard=not is_member)
        if not is_member and not pool.is_closed:
            yield from self._store.change(lambda state: _with_member(state, pool.announcement))
        drains = self._store.state.drains
        left_nodes = {node_id for node_id, drain in drains.items() if drain.emptied_pool == pool.pool_id}
        if (left_nodes := left_nodes - {pool.announcement.node_id}) and not pool.is_closed:
            # Its machine has returned as a new node, so the pool will not stay empty.
            yield from self._store.change(lambda state: state.without_drains(left_nodes))
        yield from self._pools.send_state(pool)
        if pool.pool_id not in self._store.state.members:
            self._pools.close(pool, "it was away for too long")

    def _load(self, pool: PoolConnection, discard: bool) -> Task[None]:
        """Read a pool's directory, or what the standby had yet to read of it."""
        cutoffs, info = Cutoffs.of(self._store.state, pool.pool_id), pool.info
        assert info is not None
        if (mirror := self._mirrors.get(pool)) is None:
            number = self._pools.begin_scan(pool, discard)
            mirror = self._mirrors[pool] = Mirror(self._index, number, info.granule_bytes, info.num_slots, cutoffs)
        elif discard or mirror.cutoffs != cutoffs:
            raise KVClusterError("its blocks must be read again")
        else:
            self._pools.resume_scan(pool)
            self._tasks.start(self._read_on(pool, mirror))
            yield from self._removals.apply_missed(pool.pool_id, mirror.number)
            self.stale_numbers.remove(mirror.number)
        yield lambda: (mirror.is_whole and not len(mirror.unlisted)) or pool.is_closed
        # The pool can serve once it has the slots for the largest write. The rest come faster than writes take them.
        slices = mirror.offer_slots()
        yield from _offer_slots(pool, slices, limits.MAX_PARTS_PER_CALL)
        self._tasks.start(_offer_slots(pool, slices, info.num_slots + 1))

    def on_entries(self, pool: PoolConnection, message: m.Entries) -> None:
        if (mirror := self._mirrors.get(pool)) is None or mirror.is_whole:
            self._pools.close(pool, "it sent Entries")
            return
        entries = array(message.entries, ENTRY)
        self._index.expect(message.num_unscanned * len(self._store.state.members))
        mirror.load(entries, self._removals.selects(pool.pool_id, entries))
        mirror.is_whole = message.is_last
        # Before that, the state that the pool has saved may yet bring the instances of some unlisted parts.
        if pool.phase is Phase.SCANNING:
            self._tasks.start(self._read_on(pool, mirror))

    def _read_on(self, pool: PoolConnection, mirror: Mirror) -> Task[None]:
        if len(mirror.unlisted) and self.stale_numbers:
            # Stale parts may be all that fills the index, and must not cost a pool the parts that are still wanted.
            yield lambda: not self.stale_numbers or pool.is_closed
            if pool.is_closed:
                return
            mirror.load_unlisted(self._removals.selects(pool.pool_id, mirror.unlisted))
        if len(mirror.unlisted):
            pool.channel.send(m.Change(epoch=self._store.state.epoch, freed=blob(mirror.take_unlisted())))
        if not mirror.is_whole:
            pool.channel.send(Fetch())


def _offer_slots(pool: PoolConnection, slices: Iterator[int], num_wanted: int) -> Task[None]:
    while not pool.is_closed and next(slices, num_wanted) < num_wanted:
        yield None


def _with_member(state: State, pool: Announcement) -> State:
    # A node has one pool, so an earlier one there is gone for good. And the oldest members make way, if need be.
    gone = {name for name, member in state.members.items() if member.node_id == pool.node_id}
    # The node of a pool that has yet to report is that of an earlier run.
    gone -= state.awaited_pools
    gone.update(list(state.members)[: max(0, len(state.members) + 1 - 2 * limits.MAX_POOLS)])
    state = without_pools(state, gone)
    return replace(state, members=state.members | {pool.name: Member(pool.node_id)})
