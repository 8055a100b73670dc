"""A standby's index, which follows the pools' directories until its manager is elected."""

import logging
import math
from dataclasses import dataclass, field

import numpy as np

from kvcluster._core import limits
from kvcluster._core.announcements import Announcement
from kvcluster._core.records import CHANGE, ENTRY
from kvcluster._core.types import Int32Array, Records
from kvcluster._manager.catalog import ListedInstance
from kvcluster._manager.consensus.state import State
from kvcluster._manager.index import Index
from kvcluster._manager.pools.connections import GREETING_TIMEOUT_S, POOL_SILENCE_S
from kvcluster._manager.pools.mirror import Cutoffs, Mirror
from kvcluster._manager.standby.uses import UseFollower
from kvcluster._manager.tasks import Task, Tasks
from kvcluster._net.interfaces import Channel, Reactor
from kvcluster._protocol import messages as m
from kvcluster._protocol.feed_messages import Fetch, Follow, Followed
from kvcluster._protocol.messages import array

MAX_UNLISTED_PARTS = 1 << 16
_REDIAL_INTERVAL_S = 0.2
# A pool that has more than the index can take is likely to have that for a while.
_OVERFLOW_PAUSE_S = 5.0
_log = logging.getLogger(__name__)


@dataclass(eq=False)
class FollowedPool:
    announcement: Announcement
    channel: Channel
    heard_at_s: float
    mirror: Mirror | None = None
    # Once the pool has been adopted: its `PoolInfo` and all that has come since, for the term to handle.
    inbox: list[m.Message] = field(default_factory=list)


class Replica:
    """It changes nothing in the pools, and applies no removal, so it may lag behind both them and the state.

    At `take_over`, each pool fences the old leader and sends the rest of its changes. The index is then what a scan
    would give, but for the missed removals, and the term takes it from there (`Membership`).
    """

    def __init__(self, index: Index, state: State, me: Announcement, reactor: Reactor) -> None:
        self.index, self.uses = index, UseFollower(index, me.name, reactor)
        # The epoch in which it is taking over, or 0.
        self.epoch = 0
        self.by_channel: dict[Channel, FollowedPool] = {}
        # By id: the pools whose feed has ended, and whose parts are being swept out.
        self.stale: dict[str, FollowedPool] = {}
        # The pools that have not answered in time, and not since.
        self.silent_ids: set[str] = set()
        # Instances that the state no longer has. Their parts stay until the pools free them, or the term does.
        self.gone_instances: list[ListedInstance] = []
        self._reactor, self._now_s, self._tasks = reactor, reactor.now_s, Tasks(reactor)
        self._dial_at_s: dict[str, float] = {}
        self._adoptions_due_s = math.inf
        self.on_state(state)

    @property
    def has_caught_up(self) -> bool:
        """Whether a term can begin."""
        return bool(self.epoch) and all(pool.inbox for pool in self.by_channel.values())

    def on_state(self, state: State) -> None:
        self._state, catalog = state, self.index.catalog
        self.gone_instances += catalog.update(state)
        # An instance that a disk tier has brought back has a new number, which its listed parts do not.
        has_returned = any(instance.uid in catalog.by_uid for instance in self.gone_instances)
        for pool in list(self.by_channel.values()):
            pool_id = pool.announcement.name
            is_outdated = pool.mirror is not None and pool.mirror.cutoffs != Cutoffs.of(state, pool_id)
            if has_returned or is_outdated or not self._is_wanted(pool_id):
                self._drop(pool)

    def on_tick(self, announced: list[Announcement]) -> None:
        now_s = self._now_s()
        for pool in list(self.by_channel.values()):
            if not pool.inbox and now_s > min(pool.heard_at_s + POOL_SILENCE_S, self._adoptions_due_s):
                self.silent_ids.add(pool.announcement.name)
                self._drop(pool)
        if self.epoch:
            return
        self._dial_new_pools(announced)
        self._load_unlisted()
        self._release_instances()
        self.uses.on_tick(self._state.leader, self.whole_pool_ids)

    def whole_pool_ids(self) -> list[str]:
        return [pool.announcement.name for pool in self.by_channel.values() if pool.mirror and pool.mirror.is_whole]

    def discount_stall(self, stall_s: float) -> None:
        self._adoptions_due_s += stall_s
        for pool in self.by_channel.values():
            pool.heard_at_s = min(self._now_s(), pool.heard_at_s + stall_s)

    def work(self) -> bool:
        return self._tasks.work() | self.uses.work()

    def on_message(self, channel: Channel, message: m.Message) -> bool:
        """Returns whether the channel is one of its own."""
        if channel is self.uses.channel:
            self.uses.on_message(message)
        elif pool := self.by_channel.get(channel):
            self._on_pool_message(pool, message)
        else:
            return False
        return True

    def _on_pool_message(self, pool: FollowedPool, message: m.Message) -> None:
        pool_id, pool.heard_at_s = pool.announcement.name, self._now_s()
        self.silent_ids.discard(pool_id)
        if pool.inbox or (type(message) is m.PoolInfo and self.epoch):
            pool.inbox.append(message)
        elif type(message) is m.Entries and pool.mirror is not None:
            self._apply(pool, pool.mirror, message)
        elif type(message) is Followed and pool.mirror is None:
            taken = {each.mirror.number for each in (*self.by_channel.values(), *self.stale.values()) if each.mirror}
            number, cutoffs = min(set(range(len(taken) + 1)) - taken), Cutoffs.of(self._state, pool_id)
            pool.mirror = Mirror(self.index, number, message.granule_bytes, message.num_slots, cutoffs)
        else:
            self._drop(pool)

    def on_close(self, channel: Channel) -> None:
        self.uses.on_close(channel)
        if pool := self.by_channel.get(channel):
            self._drop(pool)

    def take_over(self, epoch: int) -> None:
        """Adopt the pools that it follows. It must have been given the state that began the epoch."""
        self.epoch, self._adoptions_due_s = epoch, self._now_s() + GREETING_TIMEOUT_S
        self.uses.hang_up()
        for pool in list(self.by_channel.values()):
            if pool.mirror is None:
                self._drop(pool)
            else:
                pool.channel.send(m.Adopt(epoch=epoch))

    def finish(self) -> None:
        """Leave the index to a term, which also goes on with the sweeps."""
        self._tasks.cancel_all()
        self._load_unlisted()
        self.uses.finish()

    def close(self) -> None:
        self.uses.hang_up()
        for channel in self.by_channel:
            channel.close()

    def _is_wanted(self, pool_id: str) -> bool:
        """A leader empties any other pool, or first takes over its state."""
        return pool_id in self._state.members and pool_id not in self._state.awaited_pools

    def _dial_new_pools(self, announced: list[Announcement]) -> None:
        now_s = self._now_s()
        self._dial_at_s = {name: at_s for name, at_s in self._dial_at_s.items() if at_s > now_s}
        self.silent_ids &= self._state.members.keys()
        busy = {*self.stale, *(pool.announcement.name for pool in self.by_channel.values())}
        for pool in announced:
            is_new = pool.name not in busy and pool.name not in self._dial_at_s
            if is_new and self._is_wanted(pool.name) and len(busy) < limits.MAX_POOLS:
                busy.add(pool.name)
                self._dial_at_s[pool.name] = now_s + _REDIAL_INTERVAL_S
                channel = self._reactor.dial(pool.address)
                self.by_channel[channel] = FollowedPool(pool, channel, now_s)
                channel.send(Follow(pool_id=pool.name))

    def _apply(self, pool: FollowedPool, mirror: Mirror, message: m.Entries) -> None:
        if not self.epoch:
            pool.channel.send(Fetch())  # The pool prepares the next while this one is loaded.
        if message.freed:
            freed = array(message.freed, CHANGE)
            mirror.note_freed(freed)
            self.index.drop_freed(mirror.number, freed, self._instances_of(freed))
        if message.entries:
            self.index.expect(message.num_unscanned * len(self._state.members))
            mirror.load(array(message.entries, ENTRY), None, self.uses.await_uses if mirror.is_whole else None)
        mirror.is_whole = message.is_last
        if len(mirror.unlisted) > MAX_UNLISTED_PARTS:
            _log.warning("pool %s has too many blocks that this standby cannot list yet", pool.announcement.name)
            self._dial_at_s[pool.announcement.name] = self._now_s() + _OVERFLOW_PAUSE_S
            self._drop(pool)

    def _instances_of(self, changes: Records) -> Int32Array:
        """Each change's instance number, or 0."""
        gone, by_uid = {instance.uid: instance for instance in self.gone_instances}, self.index.catalog.by_uid
        uids, places = np.unique(changes["instance_uid"], return_inverse=True)
        instances = [by_uid.get(uid) or gone.get(uid) for uid in uids.tolist()]
        return np.array([instance.number if instance else 0 for instance in instances], np.int32)[places]

    def _load_unlisted(self) -> None:
        for pool in self.by_channel.values():
            if pool.mirror is not None and len(pool.mirror.unlisted):
                pool.mirror.load_unlisted(None, self.uses.await_uses)

    def _release_instances(self) -> None:
        num_blocks = self.index.table.usage["num_blocks"]
        for instance in [instance for instance in self.gone_instances if not num_blocks[instance.number]]:
            self.gone_instances.remove(instance)
            self.index.catalog.release(instance)
            self.on_state(self._state)

    def _drop(self, pool: FollowedPool) -> None:
        del self.by_channel[pool.channel]
        pool.channel.close()
        if pool.mirror is not None:
            self.stale[pool.announcement.name] = pool
            self._tasks.start(self._sweep_out(pool.announcement.name, pool.mirror.number))

    def _sweep_out(self, pool_id: str, number: int) -> Task[None]:
        yield from self.index.close_pool(number)
        del self.stale[pool_id]
