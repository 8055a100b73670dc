"""Draining nodes. A drain is part of the cluster's state, so the next leader carries it on."""

from functools import partial

from msgspec.structs import replace

from kvcluster._core import limits
from kvcluster._core.errors import KVClusterError, invalid_argument
from kvcluster._manager.consensus.election import Election
from kvcluster._manager.consensus.state import Drain, State
from kvcluster._manager.drain.evacuation import Evacuation
from kvcluster._manager.index import Index
from kvcluster._manager.pools.connections import PoolConnections
from kvcluster._manager.tasks import Task, Tasks
from kvcluster._protocol.drain_messages import MAX_DRAIN_TIMEOUT_S, DrainList, StartDrain, UndoDrain

_MAX_DRAINS = 2 * limits.MAX_POOLS


class Drains:
    def __init__(
        self, election: Election, index: Index, pools: PoolConnections, tasks: Tasks, forget_after_s: float
    ) -> None:
        self._election, self._store, self._pools, self._wall_s = election, election.store, pools, tasks.wall_s
        self._forget_after_s = forget_after_s
        self._evacuate = partial(Evacuation, index, pools, self._store, election.lease, tasks)
        self._evacuations: dict[str, Evacuation] = {}

    def on_state(self) -> None:
        drains, evacuations = self._store.state.drains, self._evacuations
        self._pools.stop_placing_on(drains.keys())
        # A running evacuation follows the state by itself, and a second one would copy the same blocks.
        for node_id, evacuation in list(evacuations.items()):
            if evacuation.is_over and (node_id not in drains or drains[node_id].until_s != evacuation.until_s):
                del evacuations[node_id]
        for node_id in drains:
            if node_id not in evacuations:
                evacuations[node_id] = self._evacuate(node_id)

    def progress(self) -> DrainList:
        self.on_state()
        pool_nodes = self._pools.node_ids()
        by_node = {node_id: self._evacuations[node_id].progress(pool_nodes) for node_id in self._store.state.drains}
        return DrainList(by_node=by_node)

    def start(self, request: StartDrain) -> Task[None]:
        if not 0 <= request.timeout_s <= MAX_DRAIN_TIMEOUT_S:
            raise invalid_argument(f"the timeout must be from 0 to {MAX_DRAIN_TIMEOUT_S:g} s, got {request.timeout_s}")
        if not 0 < len(request.node_id) <= limits.MAX_NAME_CHARS:
            raise invalid_argument(f"a node's id has 1 to {limits.MAX_NAME_CHARS} characters")
        until_s = self._wall_s() + request.timeout_s

        def add(state: State) -> State:
            drains = self._without_departed(state)
            if len(drains) >= _MAX_DRAINS and request.node_id not in drains:
                raise KVClusterError(f"the cluster is at its limit of {_MAX_DRAINS} drained nodes")
            drain = drains.get(request.node_id, Drain(until_s))
            return replace(
                state, drains=drains | {request.node_id: replace(drain, until_s=max(until_s, drain.until_s))}
            )

        yield from self._store.change(add)
        # An evacuation that gave up early gets another try, even if its deadline has not changed.
        if request.timeout_s and (earlier := self._evacuations.get(request.node_id)) and earlier.has_given_up:
            del self._evacuations[request.node_id]
            self.on_state()

    def undo(self, request: UndoDrain) -> Task[None]:
        return self._store.change(lambda state: state.without_drains({request.node_id}))

    def _without_departed(self, state: State) -> dict[str, Drain]:
        election = self._election
        present = {
            election.me.node_id,
            *(peer.announcement.node_id for peer in election.peers.values()),
            *self._pools.node_ids(),
        }
        oldest_s = self._wall_s() - self._forget_after_s
        return {
            node_id: each for node_id, each in state.drains.items() if node_id in present or each.until_s > oldest_s
        }
