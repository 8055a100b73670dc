"""Sending the directory to managers: a scan of what it holds, and to a standby also every change from then on."""

import logging

import numpy as np

from kvcluster._core.kernels import reserve
from kvcluster._core.records import CHANGE, ENTRY
from kvcluster._core.types import Int32Array, Records
from kvcluster._net.interfaces import Channel, Reactor
from kvcluster._pool.memory.directory import Directory, stored_slots
from kvcluster._pool.scan_order import oldest_first
from kvcluster._protocol import messages as m
from kvcluster._protocol.feed_messages import Fetch, Follow, Followed

_CHUNK_ENTRIES = 8192
# Changes are gathered for this long, since a standby hears from every pool.
_GATHER_S = 0.075
_HEARTBEAT_INTERVAL_S = 0.5
# More than there can be managers. Beyond it the oldest feed ends, which is most likely a dead manager's.
_MAX_FEEDS = 16
_log = logging.getLogger(__name__)


class _Feed:
    """One manager's place in the scan and in the ring of changes. It is sent each part once.

    The scan's slots are found on another thread, while the directory changes. That can be wrong only about slots that
    have changed since the feed began, and the scan leaves those to the ring.
    """

    def __init__(self, directory: Directory, channel: Channel, now_s: float) -> None:
        self.is_asked, self.answered_at_s = True, now_s
        # The number of the next change to send. None for a leader, who makes the changes.
        self.next_change: int | None = int(directory.changes.total[0])
        # None until they have been found.
        self.unscanned: Int32Array | None = None
        self.is_scanning = True
        self._directory, self._channel = directory, channel
        self._has_changed = reserve(directory.arena.max_slots, np.bool_)

    @property
    def num_unsent_changes(self) -> int:
        return 0 if self.next_change is None else int(self._directory.changes.total[0]) - self.next_change

    def send(self, may_scan: bool) -> bool:
        """Send one `Entries`. Returns False if changes have been lost."""
        if (changes := self._take_changes()) is None:
            return False
        is_freed = changes["is_freed"]
        entries = self._directory.still_stored(changes[~is_freed])
        if self.is_scanning:
            self._has_changed[changes["slot"]] = True
            if may_scan and self.unscanned is not None and not self.num_unsent_changes:
                slots, self.unscanned = self.unscanned[:_CHUNK_ENTRIES], self.unscanned[_CHUNK_ENTRIES:]
                scanned = self._directory.stored_entries(slots[~self._has_changed[slots]])
                entries = np.concatenate([scanned, entries], dtype=ENTRY) if len(entries) else scanned
                if not len(self.unscanned):
                    self.is_scanning, self.unscanned, self._has_changed = False, None, np.empty(0, np.bool_)
        self._channel.send(
            m.Entries(
                freed=m.blob(changes[is_freed]),
                entries=m.as_blob(entries.view(np.uint8)),
                num_unscanned=0 if self.unscanned is None else len(self.unscanned),
                is_last=not self.is_scanning,
            )
        )
        return True

    def _take_changes(self) -> Records | None:
        if self.next_change is None:
            return np.empty(0, CHANGE)
        changes = self._directory.changes.since(self.next_change, _CHUNK_ENTRIES)
        self.next_change += 0 if changes is None else len(changes)
        return changes


class Feeds:
    """A manager asks for each message, so a slow one costs the pool no memory."""

    def __init__(self, directory: Directory, reactor: Reactor) -> None:
        self._directory, self._reactor = directory, reactor
        self._feeds: dict[Channel, _Feed] = {}

    def follow(self, standby: Channel, request: Follow) -> None:
        if request.pool_id != self._directory.arena.pool_id:
            raise ValueError(f"this is not pool {request.pool_id!r:.80}")
        standby.send(
            Followed(granule_bytes=self._directory.granule_bytes, num_slots=len(self._directory.arena.entries))
        )
        self._begin(standby)

    def scan(self, leader: Channel) -> None:
        self._begin(leader).next_change = None

    def end_changes(self, channel: Channel) -> bool:
        """Send a standby that now leads the rest of the changes. Returns False if some have been lost."""
        if (feed := self._feeds.get(channel)) is None:
            return True
        while feed.num_unsent_changes:
            if not self._send(channel, feed, may_scan=False):
                return False
        feed.next_change = None
        if not feed.is_scanning:
            del self._feeds[channel]
        return True

    def fetch(self, channel: Channel, _: Fetch) -> None:
        if feed := self._feeds.get(channel):
            feed.is_asked = True
            self._answer_if_due(channel, feed)

    def on_tick(self) -> None:
        for channel, feed in list(self._feeds.items()):
            self._answer_if_due(channel, feed)

    def on_close(self, channel: Channel) -> None:
        self._feeds.pop(channel, None)

    def _begin(self, channel: Channel) -> _Feed:
        def on_found(slots: Int32Array) -> None:
            feed.unscanned = slots
            if self._feeds.get(channel) is feed:
                self._answer_if_due(channel, feed)

        if channel in self._feeds:
            raise ValueError("this connection is already being sent the directory")
        if len(self._feeds) >= _MAX_FEEDS:
            self._end(next(iter(self._feeds)))
        feed = self._feeds[channel] = _Feed(self._directory, channel, self._reactor.now_s())
        entries = self._directory.arena.entries
        self._reactor.offload(lambda: oldest_first(*stored_slots(entries)), on_found, lambda _: self._end(channel))
        return feed

    def _answer_if_due(self, channel: Channel, feed: _Feed) -> None:
        now_s, num_changes = self._reactor.now_s(), feed.num_unsent_changes
        has_chunk = feed.unscanned is not None or num_changes >= _CHUNK_ENTRIES
        wait_s = 0.0 if has_chunk else _GATHER_S if num_changes else _HEARTBEAT_INTERVAL_S
        if feed.is_asked and now_s >= feed.answered_at_s + wait_s:
            feed.is_asked, feed.answered_at_s = False, now_s
            if self._send(channel, feed, may_scan=True) and feed.next_change is None and not feed.is_scanning:
                del self._feeds[channel]

    def _send(self, channel: Channel, feed: _Feed, may_scan: bool) -> bool:
        if not (is_sent := feed.send(may_scan)):
            _log.info("a standby has fallen behind the ring of changes, and must read the directory again")
            self._end(channel)
        return is_sent

    def _end(self, channel: Channel) -> None:
        self._feeds.pop(channel, None)
        channel.close()
