"""Draining nodes. A drain is part of the cluster's state, so the next leader carries it on."""

from msgspec.structs import replace

from kvcluster._core import limits
from kvcluster._core.errors import KVClusterError, invalid_argument
from kvcluster._manager.consensus.state import Drain, State
from kvcluster._manager.context import Context
from kvcluster._manager.drain.evacuation import Evacuation, nodes_with_pools
from kvcluster._manager.feature import Feature, Handlers, SlowHandlers
from kvcluster._manager.pools.moves import Moves
from kvcluster._manager.tasks import Task
from kvcluster._protocol.drain_messages import MAX_DRAIN_TIMEOUT_S, DrainList, ListDrains, StartDrain, UndoDrain

_MAX_DRAINS = 2 * limits.MAX_POOLS


class Drains(Feature):
    def __init__(self, context: Context) -> None:
        self._context, self._election = context, context.election
        self._moves = Moves(context)
        self._evacuations: dict[str, Evacuation] = {}

    def handlers(self) -> Handlers:
        return {ListDrains: lambda *_: self._list()}

    def slow_handlers(self) -> SlowHandlers:
        return {StartDrain: self._start, UndoDrain: self._undo}

    def on_state(self) -> None:
        drains, evacuations = self._election.state.drains, self._evacuations
        self._context.links.stop_placing_on(drains.keys())
        # One that is running follows the state by itself. Two at once would copy the same blocks.
        for node_id, evacuation in list(evacuations.items()):
            if evacuation.is_over and (node_id not in drains or drains[node_id].until_s != evacuation.until_s):
                del evacuations[node_id]
        for node_id in drains:
            if node_id not in evacuations:
                evacuations[node_id] = Evacuation(self._context, self._moves, node_id)

    def on_tick(self) -> None:
        self._moves.on_tick()

    def _list(self) -> DrainList:
        self.on_state()
        pool_nodes = nodes_with_pools(self._context)
        by_node = {node_id: self._evacuations[node_id].progress(pool_nodes) for node_id in self._election.state.drains}
        return DrainList(epoch=self._context.epoch, by_node=by_node)

    def _start(self, request: StartDrain) -> Task[None]:
        if not 0 <= request.timeout_s <= MAX_DRAIN_TIMEOUT_S:
            raise invalid_argument(f"the timeout must be from 0 to {MAX_DRAIN_TIMEOUT_S:g} s, got {request.timeout_s}")
        if not 0 < len(request.node_id) <= limits.MAX_NAME_CHARS:
            raise invalid_argument(f"a node's id has 1 to {limits.MAX_NAME_CHARS} characters")
        until_s = self._context.reactor.wall_s() + request.timeout_s

        def add(state: State) -> State:
            drains = self._without_departed(state)
            if len(drains) >= _MAX_DRAINS and request.node_id not in drains:
                raise KVClusterError(f"the cluster is at its limit of {_MAX_DRAINS} drained nodes")
            drain = drains.get(request.node_id, Drain(until_s))
            return replace(
                state, drains=drains | {request.node_id: replace(drain, until_s=max(until_s, drain.until_s))}
            )

        yield from self._election.change_state(add)
        # One that gave up before its time gets another try, also if that time has not changed.
        if request.timeout_s and (earlier := self._evacuations.get(request.node_id)) and earlier.has_given_up:
            del self._evacuations[request.node_id]
            self.on_state()

    def _undo(self, request: UndoDrain) -> Task[None]:
        yield from self._election.change_state(lambda state: without_drains(state, {request.node_id}))

    def _without_departed(self, state: State) -> dict[str, Drain]:
        election = self._election
        present = {
            election.me.node_id,
            *(peer.announcement.node_id for peer in election.peers.values()),
            *nodes_with_pools(self._context),
        }
        oldest_s = self._context.reactor.wall_s() - self._context.config.forget_pool_after_s
        return {
            node_id: each for node_id, each in state.drains.items() if node_id in present or each.until_s > oldest_s
        }


def without_drains(state: State, node_ids: set[str]) -> State:
    return replace(state, drains={node_id: each for node_id, each in state.drains.items() if node_id not in node_ids})
