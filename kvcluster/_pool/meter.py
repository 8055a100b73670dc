"""A pool's share of the cluster's metrics, which travel by way of the leader."""

from collections import Counter

from kvcluster._core.types import Records
from kvcluster._metrics import definitions as metric
from kvcluster._metrics.tally import Tally
from kvcluster._net.interfaces import Channel
from kvcluster._protocol import messages as m

_REPORT_INTERVAL_S = 0.5


class PoolMeter:
    def __init__(self) -> None:
        self._tally = Tally()
        self._disk_bytes_by_uid: Counter[int] = Counter()
        self._report_at_s = 0.0

    def count_request(self, call: str) -> None:
        self._tally.add(metric.POOL_REQUESTS, "", call)

    def count_granted(self, entries: Records) -> None:
        self._tally.add(metric.POOL_MOVED_BYTES, "", "written", sum(entries["num_bytes"].tolist()))

    def count_disk_reads(self, entries: Records) -> None:
        uids = entries["instance_uid"]
        for uid in set(uids.tolist()):
            num_bytes = int(entries["num_bytes"][uids == uid].sum())
            self._disk_bytes_by_uid[uid] += num_bytes
            self._tally.add(metric.POOL_MOVED_BYTES, "", "disk_read", num_bytes)

    def on_tick(self, leader: Channel | None, epoch: int, now_s: float) -> None:
        if leader is not None and now_s >= self._report_at_s and (changes := self._tally.take()):
            self._report_at_s = now_s + _REPORT_INTERVAL_S
            leader.send(m.Counts(epoch=epoch, changes=changes, disk_bytes_by_uid=dict(self._disk_bytes_by_uid)))
            self._disk_bytes_by_uid.clear()
