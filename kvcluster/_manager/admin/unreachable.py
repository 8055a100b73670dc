"""Which clients say that they cannot reach which pools. It is only shown, and decides nothing."""

from collections import OrderedDict
from collections.abc import Callable

from kvcluster._core import limits
from kvcluster._core.status import Status, UnreachableStatus
from kvcluster._manager.pools.connections import PoolConnections
from kvcluster._net.interfaces import Channel
from kvcluster._protocol import admin_messages as a
from kvcluster._protocol import messages as m

# A client repeats its report every few seconds.
_REPORT_TTL_S = 10.0
# For each secret, so that no group can push out another's.
_MAX_REPORTS = 64
_MAX_TEXT_CHARS = 128
_MAX_NAMED_CLIENTS = 3


class UnreachablePools:
    def __init__(self, pools: PoolConnections, now_s: Callable[[], float]) -> None:
        self._pools, self._now_s = pools, now_s
        # By group, or "" for the admin secret, and then by client and address: the problem and when it was reported.
        self._reports: OrderedDict[str, OrderedDict[tuple[str, str], tuple[str, float]]] = OrderedDict()

    def on_report(self, _: Channel, report: a.ReportUnreachable) -> m.Located:
        """The reply lists the pools, so that the client stops probing one that has gone."""
        reports = self._reports.setdefault(report.for_group, OrderedDict())
        self._reports.move_to_end(report.for_group)
        key = report.client[:_MAX_TEXT_CHARS], report.address[:_MAX_TEXT_CHARS]
        reports.pop(key, None)
        if report.problem:
            reports[key] = report.problem[:_MAX_TEXT_CHARS], self._now_s()
        if len(reports) > _MAX_REPORTS:
            reports.popitem(last=False)
        if len(self._reports) > limits.MAX_GROUPS + 1:
            self._reports.popitem(last=False)
        return self._pools.located(report.pools_version, m.NO_BYTES)

    def describe(self, status: Status, for_group: str) -> None:
        """Add the reports about serving pools to a status: a group's own, or for the admin the latest of all."""
        serving = {pool.announcement.address: pool.announcement for pool in self._pools.serving()}
        since_s = self._now_s() - _REPORT_TTL_S
        clients_by_pool: dict[str, list[str]] = {}
        for group in [for_group] if for_group else reversed(self._reports):
            for (client, address), (problem, reported_s) in self._reports.get(group, {}).items():
                if reported_s > since_s and (pool := serving.get(address)):
                    status.unreachable.append(
                        UnreachableStatus(
                            client=client,
                            group=group or None,
                            pool_id=pool.name,
                            node_id=pool.node_id,
                            address=address,
                            problem=problem,
                        )
                    )
                    clients_by_pool.setdefault(f"pool {pool.name} at {address}", []).append(client)
            if len(status.unreachable) >= _MAX_REPORTS:
                break
        for name, clients in clients_by_pool.items():
            more = f" and {len(clients) - _MAX_NAMED_CLIENTS} more" if len(clients) > _MAX_NAMED_CLIENTS else ""
            status.warnings.append(f"{name} is unreachable from {', '.join(clients[:_MAX_NAMED_CLIENTS])}{more}")
