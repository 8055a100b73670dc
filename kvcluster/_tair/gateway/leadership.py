"""The calls about who leads. To its clients the gateway is the leader, under the name of the manager behind it."""

import math
import re
import time
from typing import NamedTuple

from kvcluster._client.admin.admin import Admin
from kvcluster._client.connection.session import Session
from kvcluster._core.errors import KVClusterError, invalid_argument
from kvcluster._manager.consensus.handover import MAX_STAY_OUT_S
from kvcluster._protocol import messages as m
from kvcluster._tair.gateway.calls import Caller, Fields, Handler
from kvcluster._tair.gateway.schema import Proto

_OWN_NAME = "gateway"
# All of a fleet's clients ask at once after a failure, so one answer serves them for this long.
_ANSWER_TTL_S = 0.1
_LEADER_TIMEOUT_S = 0.5
_MAX_CAMPAIGN_DELAY_MS = int(MAX_STAY_OUT_S * 1000)
_AUTHORITY = re.compile(r"(\[[0-9A-Fa-f:.]+\]|[\w.-]+)(?::([0-9]{1,5}))?", re.ASCII)


class Endpoint(NamedTuple):
    host: str
    meta_rpc_port: int
    meta_http_port: int
    admin_rpc_port: int
    admin_http_port: int


class _KnownLeader(NamedTuple):
    # Empty if no leader served.
    leader: str
    time_us: int
    fresh_until_s: float


class LeadershipCalls:
    def __init__(self, session: Session, endpoint: Endpoint) -> None:
        self._session, self._admin, self._endpoint = session, Admin(session), endpoint
        self._known = _KnownLeader("", 0, -math.inf)
        self._campaign_delay_ms = 0

    def handlers(self) -> dict[str, Handler]:
        return {
            "GetClusterInfo": self._cluster_info,
            "GetManagerClusterInfo": self._manager_info,
            "CheckHealth": self._health,
            "LeaderDemote": self._demote,
            "GetLeaderElectorConfig": lambda *_: {"campaign_delay_time_ms": self._campaign_delay_ms},
            "UpdateLeaderElectorConfig": self._set_campaign_delay,
        }

    def _cluster_info(self, _: Proto, caller: Caller) -> Fields:
        if not (leader := self._find_leader().leader):
            return {"self_node_id": _OWN_NAME}
        endpoint = self._endpoint_for(leader, caller, "meta_http_port")
        del endpoint["admin_rpc_port"], endpoint["admin_http_port"]
        return {"self_node_id": leader, "leader_node_id": leader, "leader_endpoint": endpoint}

    def _manager_info(self, _: Proto, caller: Caller) -> Fields:
        leader, time_us, _ = self._find_leader()
        return {
            "info_updated_time": time_us,
            "self_node_id": leader or _OWN_NAME,
            "leader_node_id": leader,
            "leader_endpoint": self._endpoint_for(leader, caller, "admin_http_port") if leader else None,
        }

    def _endpoint_for(self, leader: str, caller: Caller, http_port_name: str) -> Fields:
        endpoint = self._endpoint._asdict() | {"node_id": leader}
        if reached := _AUTHORITY.fullmatch(caller.authority):
            # Behind a forwarded port or a service's name, only the client knows an address that works for it.
            endpoint |= {"host": reached[1], http_port_name: int(reached[2] or 80)}
        elif ":" in self._endpoint.host:
            endpoint["host"] = f"[{self._endpoint.host}]"  # Clients append a port to it.
        return endpoint

    def _health(self, _: Proto, __: Caller) -> Fields:
        leader, time_us, _ = self._find_leader()
        return {"is_leader": bool(leader), "is_health": True, "elector_last_loop_time_ms": time_us // 1000}

    def _demote(self, _: Proto, __: Caller) -> Fields:
        self._admin.hand_over(stay_out_s=self._campaign_delay_ms / 1000)
        self._known = self._known._replace(fresh_until_s=-math.inf)
        return {}

    def _set_campaign_delay(self, request: Proto, _: Caller) -> Fields:
        delay_ms = request.campaign_delay_time_ms
        if not 0 <= delay_ms <= _MAX_CAMPAIGN_DELAY_MS:
            raise invalid_argument(f"campaign_delay_time_ms must be from 0 to {_MAX_CAMPAIGN_DELAY_MS}, got {delay_ms}")
        self._campaign_delay_ms = delay_ms
        return {}

    def _find_leader(self) -> _KnownLeader:
        session = self._session
        if session.now_s() >= self._known.fresh_until_s:
            deadline_s = session.now_s() + _LEADER_TIMEOUT_S
            try:
                # Standbys answer `FindLeader` too, so a call that only a serving leader answers goes first.
                session.call(m.ListPools(), m.Located, deadline_s)
                leader = session.call(m.FindLeader(), m.LeaderInfo, deadline_s).leader
            except KVClusterError:
                leader = ""
            self._known = _KnownLeader(leader, time.time_ns() // 1000, session.now_s() + _ANSWER_TTL_S)
        return self._known
