"""The leader's side of its standbys: what it tells their eviction policies, and which of them are warm."""

from collections.abc import Callable

import numpy as np

from kvcluster._core.status import Status
from kvcluster._index.following import learned_by, uses_since
from kvcluster._manager.index import Index
from kvcluster._manager.pools.connections import PoolConnections
from kvcluster._net.interfaces import Channel
from kvcluster._protocol.feed_messages import FetchUses, Uses
from kvcluster._protocol.messages import blob

_REPORT_LIFETIME_S = 1.0


class Standbys:
    def __init__(self, index: Index, pools: PoolConnections, now_s: Callable[[], float]) -> None:
        self._index, self._pools, self._now_s = index, pools, now_s
        self._reports: dict[Channel, tuple[float, FetchUses]] = {}

    def is_warm(self, name: str) -> bool:
        """Whether that standby has just said that it follows every pool that serves."""
        since_s, serving_ids = self._now_s() - _REPORT_LIFETIME_S, self._pools.serving_ids()
        reports = (report for at_s, report in self._reports.values() if at_s > since_s and report.name == name)
        return any(serving_ids.issubset(report.pool_ids) for report in reports)

    def describe(self, status: Status) -> None:
        for manager in status.managers:
            manager.is_warm = manager.role == "standby" and self.is_warm(manager.name)

    def answer(self, channel: Channel, request: FetchUses) -> None:
        self._reports[channel] = self._now_s(), request
        state, by_number = self._index.policy.state, self._index.catalog.by_number
        if request.next_use is None:
            channel.send(Uses(next_use=int(state["num_journaled"][0]), uids={}, learned=blob(learned_by(state))))
            return
        uses, next_use = uses_since(state, request.next_use)
        numbers = np.flatnonzero(np.bincount(uses["instance"])).tolist()
        uids = {number: by_number[number].uid for number in numbers if number in by_number}
        channel.send(Uses(next_use=next_use, uses=blob(uses), uids=uids))

    def on_close(self, channel: Channel) -> None:
        self._reports.pop(channel, None)
