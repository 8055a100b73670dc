"""The leader's connections to its pools, and what it sends on them."""

import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from kvcluster._core.announcements import Announcement
from kvcluster._core.errors import KVClusterError
from kvcluster._core.records import ENTRY, ROW, split_by_pool
from kvcluster._core.types import BoolArray, Records
from kvcluster._manager.index import Index
from kvcluster._manager.tasks import Task
from kvcluster._net.interfaces import Channel, Reactor
from kvcluster._protocol import messages as m
from kvcluster._protocol.drain_messages import Copied, Copy
from kvcluster._protocol.messages import array, blob

POOL_SILENCE_S = 2.0
_HEARTBEAT_INTERVAL_S = 0.25
# A pool whose disk takes longer than this to confirm is treated as having missed the message.
_SYNC_PATIENCE_S = 2.0
# A pool that is missing may well be back within this time.
_SETTLE_S = 10.0
_log = logging.getLogger(__name__)


class Phase(Enum):
    DIALLING = auto()
    GREETED = auto()
    SCANNING = auto()
    SERVING = auto()
    CLOSED = auto()


@dataclass(eq=False)
class Link:
    """One connection to a pool. A pool that comes back gets a new link."""

    announcement: Announcement
    channel: Channel
    heard_at_s: float
    phase: Phase = Phase.DIALLING
    info: m.PoolInfo | None = None
    # Whether the leader has read what the pool kept of earlier runs.
    has_reported: bool = False
    # The pool's number in the index, from the start of its scan until its parts are swept out.
    number: int | None = None
    on_entries: Callable[[m.Entries], None] | None = None
    on_closed: Callable[[], None] | None = None
    usage: m.PoolUsage = field(default_factory=lambda: m.PoolUsage(held_bytes=0, reserved_bytes=0))
    synced_number: int = 0
    # The cluster's state as it was last sent. The pool keeps at it until it is durable.
    sent_state: bytes = b""
    commits: dict[int, BoolArray] = field(default_factory=dict)
    # By call, while it is awaited.
    copies: dict[int, Copied | None] = field(default_factory=dict)

    @property
    def pool_id(self) -> str:
        return self.announcement.name

    @property
    def is_closed(self) -> bool:
        return self.phase is Phase.CLOSED


class Links:
    def __init__(self, index: Index, reactor: Reactor, epoch: int, first_version: int) -> None:
        self.by_id: dict[str, Link] = {}
        # Replaced rather than changed, so that an open write can keep the one that it began with.
        self.by_number: dict[int, Link] = {}
        self.by_channel: dict[Channel, Link] = {}
        # What clients need to reach the pools, and a version that changes with it.
        self.addresses: list[m.PoolAddress] = []
        self.version = first_version
        self.number_on_node: dict[str, int] = {}
        self._index, self._reactor, self._epoch = index, reactor, epoch
        self._unsent_frees: list[Records] = []
        index.on_freed = self._unsent_frees.append
        self._last_call_id = 0
        self._newest_state = b""
        self._heartbeat_at_s = 0.0
        self._changed_at_s = reactor.now_s()
        self._drained_nodes: frozenset[str] = frozenset()

    def serving(self) -> list[Link]:
        return [link for link in self.by_number.values() if link.phase is Phase.SERVING]

    def is_settled(self, members: Collection[str]) -> bool:
        """Whether the serving pools are all that can be expected for now."""
        if {link.pool_id for link in self.serving()}.issuperset(members):
            return True
        is_any_joining = any(link.phase is Phase.SCANNING for link in self.by_number.values())
        return not is_any_joining and self._reactor.now_s() > self._changed_at_s + _SETTLE_S

    def stop_placing_on(self, node_ids: Collection[str]) -> None:
        """And place on all other nodes."""
        if self._drained_nodes != frozenset(node_ids):
            self._drained_nodes = frozenset(node_ids)
            for link in self.serving():
                self._apply_limit(link)

    def dial(self, pool: Announcement) -> Link:
        link = Link(pool, self._reactor.dial(pool.address), self._reactor.now_s())
        self.by_id[pool.name] = self.by_channel[link.channel] = link
        link.channel.send(m.Adopt(epoch=self._epoch))
        return link

    def assign_number(self, link: Link) -> int:
        link.number = next(number for number in range(len(self.by_number) + 1) if number not in self.by_number)
        self.by_number = self.by_number | {link.number: link}
        self._publish()
        return link.number

    def start_serving(self, link: Link) -> None:
        link.phase, self._changed_at_s = Phase.SERVING, self._reactor.now_s()
        self._apply_limit(link)

    def close(self, link: Link, reason: str) -> None:
        if link.phase is Phase.SERVING:
            _log.warning("pool %s at %s is absent: %s", link.pool_id, link.announcement.address, reason)
            self._changed_at_s = self._reactor.now_s()
        if self.by_channel.pop(link.channel, None):
            link.phase = Phase.CLOSED
            link.channel.close()
            self._apply_limit(link)
            if link.on_closed is not None:
                link.on_closed()

    def forget(self, link: Link) -> None:
        """Drop a closed link whose parts have left the index."""
        self.flush()  # Its number must not stand for another pool in rows that are still waiting.
        del self.by_id[link.pool_id]
        if link.number is not None:
            self.by_number = {number: other for number, other in self.by_number.items() if other is not link}
            self._publish()

    def on_message(self, link: Link, message: m.Message) -> None:
        link.heard_at_s = self._reactor.now_s()
        match message:
            case m.PoolUsage():
                link.usage = message
                self._apply_limit(link)
            case m.Committed():
                link.commits[message.call_id] = array(message.stored, np.bool_)
            case Copied():
                if message.call_id in link.copies:
                    link.copies[message.call_id] = message
            case m.Synced():
                link.synced_number = max(link.synced_number, message.number)
            case m.Entries() if link.on_entries is not None:
                link.on_entries(message)
            case m.Lost():
                self._drop_lost(array(message.entries, ENTRY))
            case m.PoolInfo() if link.phase is Phase.DIALLING and message.pool_id == link.pool_id:
                link.info, link.phase = message, Phase.GREETED
            case _:
                self.close(link, f"it sent {type(message).__name__}")

    def on_tick(self) -> None:
        now_s = self._reactor.now_s()
        if now_s < self._heartbeat_at_s:
            return
        self._heartbeat_at_s = now_s + _HEARTBEAT_INTERVAL_S
        for link in list(self.by_channel.values()):
            if now_s - link.heard_at_s > POOL_SILENCE_S:
                self.close(link, f"it has been silent for {POOL_SILENCE_S:g} s")
            elif link.info is not None:
                link.channel.send(m.Heartbeat(epoch=self._epoch))

    def excuse_silence(self, stall_s: float) -> None:
        for link in self.by_id.values():
            link.heard_at_s = min(self._reactor.now_s(), link.heard_at_s + stall_s)

    def flush(self, rows: Records | None = None, entries: Records | None = None) -> None:
        """Send each pool the parts that have been freed, and then its share of these new ones."""
        frees = self._unsent_frees
        if not frees and rows is None:
            return
        freed = b"".join([each.tobytes() for each in frees])
        frees.clear()
        if len(self.by_number) == 1:
            (link,) = self.by_number.values()
            granted = m.NO_BYTES if entries is None else blob(entries)
            link.channel.send(m.Change(epoch=self._epoch, freed=m.Blob(freed), granted=granted))
            return
        frees_by_pool = split_by_pool(np.frombuffer(freed, ROW))
        grants_by_pool = {} if rows is None or entries is None else split_by_pool(rows, entries)
        for number in frees_by_pool | grants_by_pool:
            to_free, to_grant = (
                blob(of[number]) if number in of else m.NO_BYTES for of in (frees_by_pool, grants_by_pool)
            )
            self.by_number[number].channel.send(m.Change(epoch=self._epoch, freed=to_free, granted=to_grant))

    def commit(self, links: dict[int, Link], rows: Records) -> Task[Records]:
        """Have the pools that got these rows store them. Returns the rows that they do not have."""
        self.flush()
        call_id = self._last_call_id = self._last_call_id + 1
        shares = {links[number]: share for number, share in split_by_pool(rows).items()}
        for link, share in shares.items():
            link.channel.send(m.Commit(epoch=self._epoch, call_id=call_id, rows=blob(share)))
        yield lambda: all(call_id in link.commits or link.is_closed for link in shares)
        answers = {link: link.commits.pop(call_id) for link in shares if call_id in link.commits}
        missing = [rows[:0]]
        for link, share in shares.items():
            if link not in answers:
                raise KVClusterError(f"pool {link.pool_id} was lost during the write")
            missing.append(share[~answers[link]])
        return np.concatenate(missing)

    def copy(self, source: Link, rows: Records, target: Link, copies: Records) -> Task[Copied]:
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

    def sync(self, state: bytes = b"", only: Link | None = None) -> Task[set[str]]:
        """Returns the serving pools that have durably applied all that was freed so far, and `state` if given."""
        self.flush()
        number = self._last_call_id = self._last_call_id + 1
        links = self.serving() if only is None else [only]
        if state and state != self._newest_state:
            self._newest_state = state
        for link in links:
            is_news = bool(state) and link.sent_state is not self._newest_state
            link.channel.send(m.Sync(epoch=self._epoch, number=number, state=state if is_news else b""))
            if is_news:
                link.sent_state = self._newest_state
        now_s = self._reactor.now_s
        give_up_at_s = now_s() + _SYNC_PATIENCE_S
        yield lambda: all(link.synced_number >= number or link.is_closed for link in links) or now_s() > give_up_at_s
        return {link.pool_id for link in links if link.synced_number >= number}

    def _drop_lost(self, entries: Records) -> None:
        for uid in np.unique(entries["instance_uid"]).tolist():
            if instance := self._index.catalog.by_uid.get(uid):
                self._index.drop_generations(instance, entries[entries["instance_uid"] == uid])

    def _apply_limit(self, link: Link) -> None:
        if link.number is not None and link.info is not None:
            limit_bytes = max(0, link.info.capacity_bytes - link.usage.reserved_bytes)
            is_open = link.phase is Phase.SERVING and link.announcement.node_id not in self._drained_nodes
            self._index.set_limit(link.number, limit_bytes if is_open else 0)

    def _publish(self) -> None:
        self.version += 1
        self.addresses = []
        for number, link in self.by_number.items():
            pool, info = link.announcement, link.info
            assert info is not None
            arena = info.arena_path, info.arena_token
            self.addresses.append(m.PoolAddress(number, pool.name, pool.node_id, pool.address, *arena))
        self.number_on_node = {pool.node_id: pool.number for pool in self.addresses}
