"""What the step's kernels know of a term, and how they are called."""

from collections.abc import Callable

import numpy as np

from kvcluster._core.group_secrets import CLAIM_BYTES
from kvcluster._core.kernels import bind
from kvcluster._core.types import Records
from kvcluster._index.queries import SLICE_KEYS
from kvcluster._manager.catalog import ListedInstance
from kvcluster._manager.index import Index
from kvcluster._manager.pools.connections import PoolConnections
from kvcluster._manager.step import kernels
from kvcluster._manager.step.frames import new_parsed_query
from kvcluster._manager.telemetry.journal import Journal, new_journal
from kvcluster._manager.telemetry.recorder import Recorder
from kvcluster._net.interfaces import Reactor
from kvcluster._net.step_sockets import MAX_REPLY_BYTES, Bytes, StepSockets, new_step_sockets
from kvcluster._protocol import messages as m
from kvcluster._protocol.codec import encoder

# No other field of a reply has this value, so it shows where the count goes.
_COUNT_MARK = -(1 << 63)


class LookupStep:
    """The leader's `Step`. It knows an instance once Python has answered a look-up of it, until the state changes."""

    def __init__(self, index: Index, pools: PoolConnections, recorder: Recorder, reactor: Reactor, epoch: int) -> None:
        self._pools, self._recorder, self._reactor, self._epoch = pools, recorder, reactor, epoch
        self._arrays = _new_arrays(index, recorder.journal)
        self._state_number, self._pools_version = 1, pools.version
        self._known_uids: set[int] = set()
        self._lease_end_s = 0.0
        self._serve: Callable[[float, float], tuple[int, bool]] | None = None
        self._answer: Callable[..., tuple[int, bool]] | None = None
        self._follow_pools()

    def learn(self, instance: ListedInstance) -> None:
        if instance.uid not in self._known_uids:
            self._known_uids.add(instance.uid)
            instances, definition = self._arrays.instances, instance.definition
            claim = np.frombuffer(self._recorder.source_of(instance).claim.ljust(CLAIM_BYTES, b"\0"), np.int64)
            instances[kernels.place_of(instances, self._state_number, instance.uid)] = (
                *(self._state_number, instance.uid, instance.number, instance.num_specs),
                *(definition.block_size, definition.default_query_type, claim),
            )

    def on_state(self) -> None:
        """Forget every instance, since any may have gone or its group's secret have ended."""
        self._state_number += 1
        self._arrays.term["state_number"] = self._state_number
        self._known_uids.clear()

    def open(self, lease_end_s: float) -> "LookupStep":
        self._lease_end_s = lease_end_s
        if self._pools.version != self._pools_version:
            self._follow_pools()
        return self

    def serve(self, sockets: StepSockets, timeout_s: float) -> int:
        if self._serve is None:
            self._serve = bind(kernels.serve, (self._arrays, sockets))
        num_left, is_journal_full = self._serve(timeout_s, self._lease_end_s)
        if is_journal_full:
            self._recorder.flush()
        return num_left

    def answer(self, frame: bytes, claim: bytes) -> bytes | None:
        if self._reactor.now_s() >= self._lease_end_s:
            return None
        if self._answer is None:
            self._answer = bind(kernels.answer_frame, self._arrays)
        reply, claim_words = np.empty(MAX_REPLY_BYTES, np.uint8), _bytes(claim).view(np.int64)
        num_bytes, is_journal_full = self._answer(_bytes(frame), claim_words, reply, self._reactor.wall_s())
        if is_journal_full:
            self._recorder.flush()
        return reply[:num_bytes].tobytes() or None

    def _follow_pools(self) -> None:
        pools, self._pools_version = self._pools, self._pools.version
        self._arrays.term[0] = self._epoch, self._state_number, pools.version
        count = encoder.encode(m.Count(epoch=self._epoch, count=_COUNT_MARK))
        located = encoder.encode(pools.located(pools.version, m.NO_BYTES, _COUNT_MARK))
        before, _, after = located.partition(encoder.encode(_COUNT_MARK) + encoder.encode(m.NO_BYTES))
        self._arrays = self._arrays._replace(
            nodes=_nodes(pools.number_on_node),
            before_count=_bytes(count.removesuffix(encoder.encode(_COUNT_MARK))),
            before_located=_bytes(before),
            after_located=_bytes(after),
        )
        self._serve = self._answer = None


def _bytes(data: bytes) -> Bytes:
    return np.frombuffer(bytearray(data), np.uint8)


def _nodes(number_on_node: dict[str, int]) -> Records:
    nodes = [(kernels.hash_of_node(_bytes(node_id.encode())), pool) for node_id, pool in number_on_node.items()]
    return np.array(nodes, kernels.NODE)


def _new_arrays(index: Index, journal: Journal) -> kernels.StepArrays:
    return kernels.StepArrays(
        table=index.table,
        policy=index.policy.arrays,
        journal=journal,
        term=np.zeros(1, kernels.TERM),
        instances=np.zeros(kernels.NUM_INSTANCE_PLACES, kernels.INSTANCE),
        nodes=_nodes({}),
        query=new_parsed_query(),
        skipped=np.ones(SLICE_KEYS, np.bool_),
        before_count=_bytes(b""),
        before_located=_bytes(b""),
        after_located=_bytes(b""),
    )


def compile_step(index: Index) -> None:
    arrays = _new_arrays(index, new_journal(()))
    _nodes({"": 0})
    kernels.place_of(arrays.instances, 1, 1)
    # Without an epoll descriptor the wait fails, and the step returns.
    kernels.serve((arrays, new_step_sockets(-1)), 0.0, 0.0)
