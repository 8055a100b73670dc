"""Calling the step's kernels, and keeping what they know of the term up to date."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from kvcluster._core.group_secrets import CLAIM_BYTES
from kvcluster._core.kernels import bind
from kvcluster._core.types import Records
from kvcluster._index.queries import SLICE_KEYS
from kvcluster._manager.catalog import ListedInstance
from kvcluster._manager.index import Index
from kvcluster._manager.pools.connections import PoolConnections
from kvcluster._manager.serving.write_ids import WriteIds
from kvcluster._manager.step import kernels, puts, state
from kvcluster._manager.step.frames import QUERY_FIELDS, new_parsed
from kvcluster._manager.step.replay import Replay
from kvcluster._manager.telemetry.journal import Journal, new_journal
from kvcluster._manager.telemetry.recorder import Recorder
from kvcluster._net.interfaces import Channel, Reactor
from kvcluster._net.step_sockets import Bytes, StepSockets, new_step_sockets
from kvcluster._protocol import messages as m
from kvcluster._protocol.codec import encoder
from kvcluster._protocol.frames import LENGTH, decode_body, encode_frame

# No other field of a reply has this value, so it shows where the count goes.
_COUNT_MARK = -(1 << 63)


class LeaderStep:
    """The leader's `Step`. It knows an instance once Python has answered a call about it, until the state changes."""

    def __init__(
        self,
        index: Index,
        pools: PoolConnections,
        ids: WriteIds,
        recorder: Recorder,
        reactor: Reactor,
        epoch: int,
        replay: Replay,
    ) -> None:
        self._index, self._pools, self._recorder, self._reactor = index, pools, recorder, reactor
        self._epoch, self._replay = epoch, replay
        self._arrays, self._puts = _new_arrays(index, recorder.journal), _new_put_arrays(index, ids, epoch)
        replay.follow(self._puts)
        self._state_number, self._pools_version = 1, pools.version
        self._followed_pools: object = None
        self._known_uids: set[int] = set()
        self._lease_end_s = self._puts_until_s = 0.0
        self._serve: Callable[..., tuple[int, bool, int]] | None = None
        self._answer: Callable[..., tuple[int, bool, int]] | None = None
        self._follow_pools()

    def learn(self, instance: ListedInstance) -> None:
        if instance.uid not in self._known_uids:
            self._known_uids.add(instance.uid)
            instances, definition = self._arrays.instances, instance.definition
            claim = np.frombuffer(self._recorder.source_of(instance).claim.ljust(CLAIM_BYTES, b"\0"), np.int64)
            instances[state.place_of(instances, self._state_number, instance.uid)] = (
                *(self._state_number, instance.uid, instance.number, instance.num_specs),
                *(definition.block_size, definition.default_query_type, instance.group.queue, instance.dense_bytes),
                *(_hash(definition.instance_id), _hash(instance.own_id), claim),
            )

    def on_state(self) -> None:
        """Forget every instance, since any may have gone or its group's secret have ended."""
        self._state_number += 1
        self._arrays.term["state_number"] = self._state_number
        self._known_uids.clear()

    def open(self, lease_end_s: float, puts_until_s: float) -> "LeaderStep":
        self._lease_end_s, self._puts_until_s, pools = lease_end_s, puts_until_s, self._pools
        if pools.version != self._pools_version:
            self._follow_pools()
        if pools.by_number is not self._followed_pools:
            self._followed_pools = pools.by_number
            for number, pool in pools.by_number.items():
                self._puts.handles[number] = getattr(pool.channel, "handle", 0)
        return self

    def serve(self, sockets: StepSockets, timeout_s: float, channels: Mapping[int, Channel]) -> int:
        if self._serve is None:
            self._serve = bind(kernels.serve, (self._arrays, self._puts, sockets))
        num_left, is_journal_full, num_calls = self._serve(
            timeout_s, self._lease_end_s, self._puts_until_s, self._index.next_generation
        )
        if num_calls:
            self._replay.run(num_calls, channels)
        elif is_journal_full:
            self._recorder.flush()
        return num_left

    def answer(self, channel: Channel, frame: bytes, claim: bytes) -> bool:
        now_s, wall_s, sockets = self._reactor.now_s(), self._reactor.wall_s(), _no_sockets()
        if now_s >= self._lease_end_s:
            return False
        if self._answer is None:
            self._answer = bind(kernels.answer_frame, (self._arrays, self._puts, sockets))
        num_outputs, is_journal_full, num_calls = self._answer(
            _bytes(frame), _bytes(claim).view(np.int64), now_s, wall_s, self._puts_until_s, self._index.next_generation
        )
        start = 0
        for pool, stop in self._puts.outputs[:num_outputs].tolist():
            target = self._pools.by_number[pool].channel if start else channel
            target.send(decode_body(sockets.reply.data[start + LENGTH.size : stop]))
            start = stop
        if num_calls:
            self._replay.run(num_calls, {0: channel})
        elif is_journal_full:
            self._recorder.flush()
        return bool(num_outputs or num_calls)

    def _follow_pools(self) -> None:
        pools, self._pools_version = self._pools, self._pools.version
        self._arrays.term[0] = self._epoch, self._state_number, pools.version
        count = encoder.encode(m.Count(epoch=self._epoch, count=_COUNT_MARK))
        located = encoder.encode(pools.located(pools.version, m.NO_BYTES, _COUNT_MARK))
        before, _, after = located.partition(b"".join(map(encoder.encode, (_COUNT_MARK, 0, 0, m.NO_BYTES))))
        self._arrays = self._arrays._replace(
            nodes=_nodes(pools.number_on_node),
            before_count=_bytes(count.partition(encoder.encode(_COUNT_MARK))[0]),
            before_located=_bytes(before),
            after_located=_bytes(after),
        )
        self._serve = self._answer = None


def _bytes(data: bytes) -> Bytes:
    return np.frombuffer(bytearray(data), np.uint8)


def _hash(text: str) -> int:
    return state.hash_of(_bytes(text.encode()))


@functools.cache
def _no_sockets() -> StepSockets:
    """Without an epoll descriptor the wait fails, and the step returns."""
    return new_step_sockets(-1)


def _nodes(number_on_node: dict[str, int]) -> Records:
    nodes = [(_hash(node_id), pool) for node_id, pool in number_on_node.items()]
    return np.array(nodes, state.NODE)


def _new_arrays(index: Index, journal: Journal) -> state.StepArrays:
    return state.StepArrays(
        table=index.table,
        policy=index.policy.arrays,
        journal=journal,
        term=np.zeros(1, state.TERM),
        instances=np.zeros(state.NUM_INSTANCE_PLACES, state.INSTANCE),
        nodes=_nodes({}),
        query=new_parsed(QUERY_FIELDS),
        skipped=np.ones(SLICE_KEYS, np.bool_),
        before_count=_bytes(b""),
        before_located=_bytes(b""),
        after_located=_bytes(b""),
    )


def _new_put_arrays(index: Index, ids: WriteIds, epoch: int) -> puts.PutArrays:
    before_change = encoder.encode(m.Change(epoch=epoch)).removesuffix(2 * encoder.encode(m.NO_BYTES))
    done = encode_frame(m.Done(epoch=epoch))
    return puts.new_put_arrays(index.max_parts, index.arrays.quotas, ids.arrays, _bytes(before_change), _bytes(done))


def compile_step(index: Index) -> None:
    arrays = _new_arrays(index, new_journal(()))
    _nodes({"": 0})
    state.place_of(arrays.instances, 1, 1)
    kernels.serve((arrays, _new_put_arrays(index, WriteIds(), 0), _no_sockets()), 0.0, 0.0, 0.0, 0)
