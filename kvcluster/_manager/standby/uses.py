"""Keeping a standby's order of eviction close to the leader's, by replaying the leader's look-ups and writes."""

import math
from collections import deque
from collections.abc import Callable

import numpy as np

from kvcluster._core import limits
from kvcluster._core.announcements import Announcement
from kvcluster._core.types import Int32Array, Records
from kvcluster._index.eviction.state import JOURNAL_ENTRIES, USE
from kvcluster._index.following import LEARNED, replay, take_over_learned
from kvcluster._manager.index import Index
from kvcluster._net.interfaces import Channel, Reactor
from kvcluster._protocol import messages as m
from kvcluster._protocol.feed_messages import FetchUses, Uses
from kvcluster._protocol.messages import array

_FETCH_INTERVAL_S = 0.075
_REPLY_TIMEOUT_S = 2.0
# A write is journaled when it begins, and its blocks come from the pools when it ends. Each waits for the other.
_MAX_WAIT_S = 10.0
_MAX_WAITING_USES = 4096
_MAX_WAITING_BLOCKS = 1 << 18
_BLOCKS_PER_SLICE = 1 << 14


class UseFollower:
    """Only the hit rate after a failover depends on it, so it drops what it cannot keep up with."""

    def __init__(self, index: Index, name: str, reactor: Reactor) -> None:
        self.channel: Channel | None = None
        self._index, self._name, self._reactor, self._now_s = index, name, reactor, reactor.now_s
        self._leader: Announcement | None = None
        self._next_use: int | None = None
        self._is_awaited, self._asked_at_s = False, -math.inf
        # The uses before the cursor have been tried. Those that did not find their block go on waiting.
        self._uses: Records = np.empty(0, USE)
        self._arrived_at_s, self._cursor = np.empty(0, np.float64), 0
        self._chain = np.empty(limits.MAX_KEYS_PER_CALL, np.int32)
        self._new_blocks: deque[tuple[float, Int32Array]] = deque()
        self._num_new_blocks = 0

    def await_uses(self, new_blocks: Int32Array) -> None:
        """Leave blocks unknown to the policy until their write is replayed, so that it learns as the leader's did."""
        self._new_blocks.append((self._now_s(), new_blocks))
        self._num_new_blocks += len(new_blocks) + 1
        self._stop_awaiting(self._now_s() - _MAX_WAIT_S)

    def on_tick(self, leader: Announcement | None, whole_pool_ids: Callable[[], list[str]]) -> None:
        now_s = self._now_s()
        self._stop_awaiting(now_s - _MAX_WAIT_S)
        if leader != self._leader or (self._is_awaited and now_s > self._asked_at_s + _REPLY_TIMEOUT_S):
            self.hang_up()
        self._leader = leader
        if leader is None or leader.name == self._name:
            return
        if not self._is_awaited and now_s >= self._asked_at_s + _FETCH_INTERVAL_S:
            self.channel = self.channel or self._reactor.dial(leader.address)
            self._is_awaited, self._asked_at_s = True, now_s
            # A standby is not warm before it has the learned tables.
            pool_ids = [] if self._next_use is None else whole_pool_ids()
            self.channel.send(FetchUses(name=self._name, pool_ids=pool_ids, next_use=self._next_use))

    def on_message(self, reply: m.Message) -> None:
        if type(reply) is not Uses:
            self.hang_up()
            return
        self._is_awaited, self._next_use = False, reply.next_use
        take_over_learned(self._index.policy.state, array(reply.learned, LEARNED))
        if reply.uses or len(self._uses):
            self._add(array(reply.uses, USE), reply.uids)

    def on_close(self, channel: Channel) -> None:
        if channel is self.channel:
            self.hang_up()

    def hang_up(self) -> None:
        if self.channel is not None:
            self.channel.close()
        self.channel, self._next_use, self._is_awaited = None, None, False

    def work(self) -> bool:
        if self._cursor < len(self._uses):
            self._cursor = replay(self._index.policy.arrays, self._uses, self._cursor, self._chain, _BLOCKS_PER_SLICE)
        return self._cursor < len(self._uses)

    def finish(self) -> None:
        """Let the policy know every block. The uses that one more slice does not reach are lost."""
        self._add(self._uses[:0], {})
        self.work()
        self._stop_awaiting(math.inf)

    def _add(self, uses: Records, uids: dict[int, int]) -> None:
        numbers, by_uid = np.zeros(limits.MAX_INSTANCES + 1, np.uint16), self._index.catalog.by_uid
        for number, uid in uids.items():
            numbers[number] = by_uid[uid].number if uid in by_uid else 0
        uses["instance"] = numbers[uses["instance"]]
        uses["queue"] = self._index.catalog.queue_of_instance[uses["instance"]]
        uses, now_s = uses[uses["instance"] != 0], self._now_s()
        is_waiting = (self._uses["num_blocks"] > 0) & (self._arrived_at_s > now_s - _MAX_WAIT_S)
        waiting = np.flatnonzero(is_waiting[: self._cursor])[-_MAX_WAITING_USES:]
        kept = np.append(waiting, np.arange(self._cursor, len(self._uses))[-JOURNAL_ENTRIES:])
        self._uses, self._cursor = np.concatenate([self._uses[kept], uses], dtype=USE), 0
        self._arrived_at_s = np.append(self._arrived_at_s[kept], np.full(len(uses), now_s))

    def _stop_awaiting(self, before_s: float) -> None:
        while self._new_blocks and (self._new_blocks[0][0] < before_s or self._num_new_blocks > _MAX_WAITING_BLOCKS):
            blocks = self._new_blocks.popleft()[1]
            self._num_new_blocks -= len(blocks) + 1
            self._index.policy.on_load(blocks[self._index.table.tree.blocks["num_bytes"][blocks] > 0])
