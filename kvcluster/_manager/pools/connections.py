"""The leader's connections to its pools, and what it sends on them."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from kvcluster._core.announcements import Announcement
from kvcluster._core.errors import KVClusterError
from kvcluster._core.records import ENTRY, split_by_pool
from kvcluster._core.types import BoolArray, Records
from kvcluster._manager.consensus.state_store import StateStore
from kvcluster._manager.index import Index
from kvcluster._manager.pools.changes import divide
from kvcluster._manager.pools.state_copies import StateCopies, StateCopy
from kvcluster._manager.tasks import Task
from kvcluster._net.interfaces import Channel, Reactor
from kvcluster._protocol import messages as m
from kvcluster._protocol.drain_messages import Copied, Copy
from kvcluster._protocol.messages import array, blob

POOL_SILENCE_S = 2.0
# How long a new leader keeps clients waiting for a pool that has not answered at all.
GREETING_TIMEOUT_S = 0.4
_HEARTBEAT_INTERVAL_S = 0.25
# A pool whose disk takes longer than this to confirm is treated as having missed the message.
_SYNC_TIMEOUT_S = 2.0
# A pool that is missing may well be back within this time, so a drain does not evict for it yet.
_SETTLE_S = 10.0
_POOLS_PER_SLICE = 64
_STATE_BYTES_PER_SLICE = 1 << 20
_log = logging.getLogger(__name__)


class Phase(Enum):
    DIALLING = auto()
    GREETED = auto()
    SCANNING = auto()
    SERVING = auto()
    CLOSED = auto()


@dataclass(eq=False)
class PoolConnection:
    """One connection to a pool. Reconnecting makes a new one, so writes opened on the old one fail."""

    announcement: Announcement
    channel: Channel
    heard_at_s: float
    # Called if the connection closes while the pool is serving.
    on_lost: Callable[["PoolConnection"], None]
    phase: Phase = Phase.DIALLING
    info: m.PoolInfo | None = None
    # The pool's number in the index, from the start of its scan until its parts are swept out.
    number: int | None = None
    usage: m.PoolUsage = field(default_factory=lambda: m.PoolUsage(held_bytes=0, reserved_bytes=0))
    synced_number: int = 0
    # What its disk has been sent of the cluster's state.
    state_copy: StateCopy | None = None
    commits: dict[int, BoolArray] = field(default_factory=dict)
    # The replies to `Copy` by call id, which are None until they arrive.
    copies: dict[int, Copied | None] = field(default_factory=dict)

    @property
    def pool_id(self) -> str:
        return self.announcement.name

    @property
    def is_closed(self) -> bool:
        return self.phase is Phase.CLOSED


class PoolConnections:
    """`freed` is the list to which the index adds the rows of the parts that it drops. `flush` sends them."""

    def __init__(
        self,
        index: Index,
        freed: list[Records],
        store: StateStore,
        reactor: Reactor,
        first_version: int,
        has_disks: bool,
    ) -> None:
        self.by_id: dict[str, PoolConnection] = {}
        # Replaced rather than changed, so that an open write can keep the one that it began with.
        self.by_number: dict[int, PoolConnection] = {}
        self.by_channel: dict[Channel, PoolConnection] = {}
        # What clients need to reach the pools, and a version that changes with it.
        self.addresses: list[m.PoolAddress] = []
        self.version = first_version
        self.number_on_node: dict[str, int] = {}
        self._index, self._unsent_frees, self._store, self._reactor = index, freed, store, reactor
        self._epoch, self._has_disks = store.state.epoch, has_disks
        self._last_call_id = 0
        self._state_copies = StateCopies(store)
        self._heartbeat_at_s = 0.0
        self._changed_at_s = reactor.now_s()
        self._drained_nodes: frozenset[str] = frozenset()

    def serving(self) -> list[PoolConnection]:
        return [pool for pool in self.by_number.values() if pool.phase is Phase.SERVING]

    def serving_ids(self) -> set[str]:
        return {pool.pool_id for pool in self.serving()}

    def absent_members(self) -> set[str]:
        return self._store.state.members.keys() - self.serving_ids()

    def node_ids(self) -> set[str]:
        """The nodes whose pools serve, are joining or may yet return."""
        connected = (pool.announcement.node_id for pool in self.by_id.values())
        return {*connected, *(member.node_id for member in self._store.state.members.values())}

    def is_any_scanning(self) -> bool:
        return any(pool.phase is Phase.SCANNING for pool in self.by_number.values())

    def is_settled(self) -> bool:
        """Whether the serving pools are all that can be expected for now."""
        if not self.absent_members():
            return True
        return not self.is_any_scanning() and self._reactor.now_s() > self._changed_at_s + _SETTLE_S

    def stop_placing_on(self, node_ids: Collection[str]) -> None:
        """Place no new part on these nodes, and resume placing on all others."""
        if self._drained_nodes != frozenset(node_ids):
            self._drained_nodes = frozenset(node_ids)
            for pool in self.serving():
                self._apply_limit(pool)

    def dial(self, announced: Announcement, on_lost: Callable[[PoolConnection], None]) -> PoolConnection:
        pool = PoolConnection(announced, self._reactor.dial(announced.address), self._reactor.now_s(), on_lost)
        self.add(pool)
        pool.channel.send(m.Adopt(epoch=self._epoch))
        return pool

    def add(self, pool: PoolConnection) -> None:
        """One that the standby made has a number already. If it is closed, its pool may be dialled again at once."""
        if not pool.is_closed:
            self.by_id[pool.pool_id] = self.by_channel[pool.channel] = pool
        if pool.number is not None:
            self.by_number = self.by_number | {pool.number: pool}

    def begin_scan(self, pool: PoolConnection, discard: bool) -> int:
        """Ask for the pool's directory. Returns the number that the pool has in the index from now on."""
        pool.number = next(number for number in range(len(self.by_number) + 1) if number not in self.by_number)
        self.by_number = self.by_number | {pool.number: pool}
        self._publish()
        pool.phase = Phase.SCANNING
        pool.channel.send(m.Scan(epoch=self._epoch, discard=discard))
        return pool.number

    def resume_scan(self, pool: PoolConnection) -> None:
        """Go on with a directory that the standby has begun to read."""
        pool.phase = Phase.SCANNING
        if all(address.number != pool.number for address in self.addresses):
            self._publish()

    def start_serving(self, pool: PoolConnection) -> None:
        pool.phase, self._changed_at_s = Phase.SERVING, self._reactor.now_s()
        self._apply_limit(pool)

    def close(self, pool: PoolConnection, reason: str) -> None:
        if was_serving := pool.phase is Phase.SERVING:
            _log.warning("pool %s at %s is absent: %s", pool.pool_id, pool.announcement.address, reason)
            self._changed_at_s = self._reactor.now_s()
        if self.by_channel.pop(pool.channel, None):
            pool.phase = Phase.CLOSED
            if pool.state_copy is not None:
                pool.state_copy.is_closed = True
            pool.channel.close()
            self._apply_limit(pool)
            if was_serving:
                pool.on_lost(pool)

    def forget(self, pool: PoolConnection) -> None:
        """Drop a closed connection whose parts have left the index."""
        self.flush()  # Its number must not stand for another pool in rows that are still waiting.
        if self.by_id.get(pool.pool_id) is pool:
            del self.by_id[pool.pool_id]
        if pool.number is not None:
            self.by_number = {number: other for number, other in self.by_number.items() if other is not pool}
            self._publish()

    def on_message(self, pool: PoolConnection, message: m.Message) -> None:
        pool.heard_at_s = self._reactor.now_s()
        match message:
            case m.PoolUsage():
                pool.usage = message
                self._apply_limit(pool)
            case m.Committed():
                pool.commits[message.call_id] = array(message.stored, np.bool_)
            case Copied():
                if message.call_id in pool.copies:
                    pool.copies[message.call_id] = message
            case m.Synced():
                pool.synced_number = max(pool.synced_number, message.number)
            case m.Entries():
                pass  # `Membership` loads them.
            case m.Lost():
                self._drop_lost(array(message.entries, ENTRY))
            case m.PoolInfo() if pool.phase is Phase.DIALLING and message.pool_id == pool.pool_id:
                pool.info, pool.phase = message, Phase.GREETED
            case _:
                self.close(pool, f"it sent {type(message).__name__}")

    def on_tick(self) -> None:
        now_s = self._reactor.now_s()
        if now_s < self._heartbeat_at_s:
            return
        self._heartbeat_at_s = now_s + _HEARTBEAT_INTERVAL_S
        for pool in list(self.by_channel.values()):
            if now_s - pool.heard_at_s > POOL_SILENCE_S:
                self.close(pool, f"it has been silent for {POOL_SILENCE_S:g} s")
            elif pool.info is not None:
                pool.channel.send(m.Heartbeat(epoch=self._epoch))

    def discount_stall(self, stall_s: float) -> None:
        for pool in self.by_id.values():
            pool.heard_at_s = min(self._reactor.now_s(), pool.heard_at_s + stall_s)

    def located(self, known_version: int, rows: m.Blob, count: int = 0, hits: m.Blob = m.NO_BYTES) -> m.Located:
        """A reply with these rows, and with the pools' addresses unless the client's version of them is current."""
        addresses = None if known_version == self.version else self.addresses
        return m.Located(
            epoch=self._epoch,
            count=count,
            rows=rows,
            pools_version=self.version,
            pools=addresses,
            hits=hits,
        )

    @property
    def has_unsent_frees(self) -> bool:
        return bool(self._unsent_frees)

    def flush(self, rows: Records | None = None, entries: Records | None = None) -> None:
        """Send each pool the parts that have been freed, and then its share of these new ones."""
        if self._unsent_frees or rows is not None:
            for number, freed, granted in divide(self._unsent_frees, rows, entries):
                self.by_number[number].channel.send(m.Change(epoch=self._epoch, freed=freed, granted=granted))
            self._unsent_frees.clear()

    def commit(self, pools: dict[int, PoolConnection], rows: Records) -> Task[Records]:
        """Have the pools that got these rows store them. Returns the rows that they do not have."""
        self.flush()
        call_id = self._last_call_id = self._last_call_id + 1
        shares = {pools[number]: share for number, share in split_by_pool(rows).items()}
        for pool, share in shares.items():
            pool.channel.send(m.Commit(epoch=self._epoch, call_id=call_id, rows=blob(share)))
        yield lambda: all(call_id in pool.commits or pool.is_closed for pool in shares)
        answers = {pool: pool.commits.pop(call_id) for pool in shares if call_id in pool.commits}
        missing = [rows[:0]]
        for pool, share in shares.items():
            if pool not in answers:
                raise KVClusterError(f"pool {pool.pool_id} was lost during the write")
            missing.append(share[~answers[pool]])
        return np.concatenate(missing)

    def copy(self, source: PoolConnection, rows: Records, target: PoolConnection, copies: Records) -> Task[Copied]:
        """Have one pool fill parts that another has been granted."""
        call_id = self._last_call_id = self._last_call_id + 1
        source.copies[call_id] = None
        source.channel.send(
            Copy(
                epoch=self._epoch,
                call_id=call_id,
                address=target.announcement.address,
                rows=blob(rows),
                copies=blob(copies),
            )
        )
        yield lambda: source.copies[call_id] is not None or source.is_closed or target.is_closed
        reply = source.copies.pop(call_id)
        if reply is None or target.is_closed:
            raise KVClusterError(f"pool {(target if target.is_closed else source).pool_id} was lost")
        return reply

    def sync(self, only: PoolConnection | None = None, sends_state: bool = False) -> Task[set[str]]:
        """Returns the serving pools that have durably applied all that was freed so far, and any state sent."""
        numbers: dict[PoolConnection, int] = {}
        num_bytes = 0
        for pool in self.serving() if only is None else [only]:
            if num_bytes > _STATE_BYTES_PER_SLICE or (numbers and not len(numbers) % _POOLS_PER_SLICE):
                num_bytes = 0
                yield None
            self.flush()
            if sends_state:
                num_bytes += yield from self._state_copies.update(self._state_copy_of(pool))
            numbers[pool] = self._last_call_id = self._last_call_id + 1
            pool.channel.send(m.Sync(epoch=self._epoch, number=self._last_call_id))
        now_s, deadline_s, awaited = self._reactor.now_s, self._reactor.now_s() + _SYNC_TIMEOUT_S, list(numbers)

        def have_all_answered() -> bool:
            while awaited and (awaited[-1].synced_number >= numbers[awaited[-1]] or awaited[-1].is_closed):
                awaited.pop()
            return not awaited

        yield lambda: have_all_answered() or now_s() > deadline_s
        return {pool.pool_id for pool, number in numbers.items() if pool.synced_number >= number}

    def save_state(self, must_succeed: bool = False, only: PoolConnection | None = None) -> Task[None]:
        """Have the disk tiers save the state. They outlive the GCS, and need it to give their blocks meaning."""
        if self._has_disks:
            saved_by = yield from self.sync(only, sends_state=True)
            if must_succeed and not saved_by:
                raise KVClusterError("no pool could save the removal, so a restart of Ray might undo it; try again")

    def send_state(self, pool: PoolConnection) -> Task[None]:
        """Send the state to a member that is about to serve, since that may take a snapshot and so some time."""
        if self._has_disks and not pool.is_closed and pool.pool_id in self._store.state.members:
            yield from self._state_copies.update(self._state_copy_of(pool))

    def compact_states(self) -> Task[None]:
        return self._state_copies.compact([pool.state_copy for pool in self.serving() if pool.state_copy])

    def _state_copy_of(self, pool: PoolConnection) -> StateCopy:
        assert pool.info is not None
        pool.state_copy = pool.state_copy or StateCopy(pool.channel, pool.info.saved_state)
        pool.state_copy.is_closed = pool.is_closed
        return pool.state_copy

    def _drop_lost(self, entries: Records) -> None:
        for uid in np.unique(entries["instance_uid"]).tolist():
            if instance := self._index.catalog.by_uid.get(uid):
                self._index.drop_generations(instance, entries[entries["instance_uid"] == uid])

    def _apply_limit(self, pool: PoolConnection) -> None:
        if pool.number is not None and pool.info is not None:
            limit_bytes = max(0, pool.info.capacity_bytes - pool.usage.reserved_bytes)
            is_open = pool.phase is Phase.SERVING and pool.announcement.node_id not in self._drained_nodes
            self._index.set_limit(pool.number, limit_bytes if is_open else 0)

    def _publish(self) -> None:
        self.version += 1
        self.addresses = []
        for number, pool in self.by_number.items():
            who, info = pool.announcement, pool.info
            if info is not None:
                arena = info.arena_path, info.arena_token
                self.addresses.append(m.PoolAddress(number, who.name, who.node_id, who.address, *arena))
        self.number_on_node = {pool.node_id: pool.number for pool in self.addresses}
