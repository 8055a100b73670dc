"""A `Cache`'s calls to the leader: they register its instance as needed, and fail fast during an outage."""

import math
from collections.abc import Collection
from typing import TypeVar

from kvcluster._client.connection.session import Session
from kvcluster._core.definition import InstanceDefinition
from kvcluster._core.errors import ClientErrorCode, KVClusterError
from kvcluster._protocol import messages as m

_Reply = TypeVar("_Reply", bound=m.Message)
# Once the cluster has failed to answer, only one call in each interval waits for it, and only briefly.
_OUTAGE_RETRY_INTERVAL_S = 0.25
_OUTAGE_TIMEOUT_S = 0.02
# Ranks send no receipts while all blocks hit, so for reads their word on a pool holds only this long.
_RANKS_WORD_S = 10.0
OUTAGE_CODES = (ClientErrorCode.ER_INVALID_GRPCSTATUS, ClientErrorCode.ER_SERVICE_NOT_LEADER)


class Link:
    def __init__(self, session: Session, definition: InstanceDefinition, node_id: str | None, may_map: bool) -> None:
        self.session, self.definition = session, definition
        # The leader has another id for it if the admin secret joins an instance that a group's secret has registered.
        self.registered_id = definition.instance_id
        self.key_hash = "sha256"
        self.given_node_id, self._may_map = node_id, may_map
        self.registration: m.Registration | None = None
        self._retry_at_s: float | None = None
        # The addresses that the ranks could not reach at their last write. A scheduler itself never tries a pool.
        self._unreachable_for_ranks: frozenset[str] = frozenset()
        self._ranks_heard_s = -math.inf

    @property
    def node_id(self) -> str:
        """The node whose pool this client prefers."""
        return self.session.pools.current.own_node_id if self.given_node_id is None else self.given_node_id

    def may_map(self, pool: m.PoolAddress) -> bool:
        return self._may_map and self.given_node_id in (None, pool.node_id)

    def hear_from_ranks(self, unreachable: Collection[str]) -> None:
        self._unreachable_for_ranks, self._ranks_heard_s = frozenset(unreachable), self.session.now_s()

    def avoided_pools(self, pools: dict[int, m.PoolAddress], is_write: bool = False) -> list[m.PoolAddress]:
        """Those of the pools that this client or its ranks cannot reach."""
        own, of_ranks = self.session.reachability.unreachable, self._unreachable_for_ranks
        if not own and not of_ranks:
            return []
        if not is_write and self.session.now_s() > self._ranks_heard_s + _RANKS_WORD_S:
            of_ranks = frozenset()
        return [pool for pool in pools.values() if pool.address in own or pool.address in of_ranks]

    def forget_what_ranks_said(self) -> None:
        """A write without a place brings no receipt that could correct them, so their word must end by itself."""
        if self.session.now_s() > self._ranks_heard_s + _RANKS_WORD_S:
            self._unreachable_for_ranks = frozenset()

    def call(self, request: m.Message, reply_type: type[_Reply], deadline_s: float) -> _Reply:
        """During an outage most calls fail at once, so that the engine does not wait for them."""
        session = self.session
        if self._retry_at_s is not None and not session.finder.is_serving:
            now_s = session.now_s()
            if now_s < self._retry_at_s:
                raise KVClusterError(
                    f"the cluster is not answering ({session.finder.last_problem})",
                    ClientErrorCode.ER_SERVICE_NOT_LEADER,
                )
            self._retry_at_s = now_s + _OUTAGE_RETRY_INTERVAL_S
            deadline_s = min(deadline_s, now_s + _OUTAGE_TIMEOUT_S)
        try:
            if isinstance(request, m.KeysRequest):
                reply = self._call_registered(request, reply_type, deadline_s)
            else:
                reply = session.call(request, reply_type, deadline_s)
        except KVClusterError as error:
            self._retry_at_s = session.now_s() + _OUTAGE_RETRY_INTERVAL_S if error.code in OUTAGE_CODES else None
            raise
        self._retry_at_s = None
        return reply

    def register(self, deadline_s: float) -> int:
        """Returns the registration's uid."""
        instance = self.session.call(m.Register(definition=self.definition), m.Registration, deadline_s)
        self.registration, self.key_hash = instance, instance.key_hash
        self.registered_id = instance.definition.instance_id
        # Mapping now lets the pages be faulted in before the first block arrives.
        for pool in self.session.list_pools(deadline_s).by_number.values():
            if self.may_map(pool):
                self.session.pools.mapping_of(pool)
        return instance.uid

    def _call_registered(self, request: m.KeysRequest, reply_type: type[_Reply], deadline_s: float) -> _Reply:
        """Register the instance first if the leader does not know it, as after its expiry or a restart."""
        if (registration := self.registration) is not None:
            try:
                request.uid = registration.uid
                return self.session.call(request, reply_type, deadline_s)
            except KVClusterError as error:
                if error.code is not ClientErrorCode.ER_SERVICE_INSTANCE_NOT_EXIST:
                    raise
                self.registration = None
        request.uid = self.register(deadline_s)
        return self.session.call(request, reply_type, deadline_s)
