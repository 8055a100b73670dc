"""The step: from a look-up's frame to its reply, its counts and its event.

It has no errors of its own. It answers only where it is sure that Python would, and leaves all else to Python.
"""

from typing import NamedTuple

import numpy as np

from kvcluster._core import limits
from kvcluster._core.kernels import i64, kernel, nogil_kernel, subroutine
from kvcluster._core.records import NO_POOL
from kvcluster._core.types import Int32Array, Int64Array, QueryType, Records
from kvcluster._index.eviction.state import PolicyArrays
from kvcluster._index.eviction.uses import look_up as note_uses
from kvcluster._index.queries import SLICE_KEYS, SLICE_PARTS, locate, match
from kvcluster._index.table import Table, next_mark
from kvcluster._manager.step.frames import ParsedQuery, read_query, write_count, write_located
from kvcluster._manager.telemetry.journal import UNKNOWN, Journal, add_query, has_room, is_full
from kvcluster._net import step_io
from kvcluster._net.step_sockets import Bytes, StepSockets

_PREFIX_MATCH = int(QueryType.QT_PREFIX_MATCH)
# The instances that Python has looked up since the state last changed, by uid with open addressing.
NUM_INSTANCE_PLACES = 2 * limits.MAX_INSTANCES
INSTANCE = np.dtype(
    [
        # The place is free unless this is the present one.
        ("state_number", "i8"),
        ("uid", "i8"),
        ("number", "i8"),
        ("num_specs", "i8"),
        ("block_size", "i8"),
        ("default_query_type", "i8"),
        # Of its group's secret.
        ("claim", "i8", (2,)),
    ]
)
TERM = np.dtype([("epoch", "i8"), ("state_number", "i8"), ("pools_version", "i8")])
# A node with a pool. Two ids with one hash would at worst have a reader sent to the wrong one of two copies.
NODE = np.dtype([("hash", "i8"), ("pool", "i8")])


class StepArrays(NamedTuple):
    table: Table
    policy: PolicyArrays
    journal: Journal
    term: Records
    instances: Records
    nodes: Records
    query: ParsedQuery
    # True throughout, for the positions before an offset.
    skipped: np.ndarray
    # The bytes of a `Count` before its count, and those of a `Located` before its count and after its rows.
    before_count: Bytes
    before_located: Bytes
    after_located: Bytes


@kernel
def place_of(instances: Records, state_number: int, uid: int) -> int:
    """The instance's place, or the free one that it would take."""
    place = uid % NUM_INSTANCE_PLACES
    while instances[place].state_number == state_number and instances[place].uid != uid:
        place = (place + 1) % NUM_INSTANCE_PLACES
    return place


@kernel
def hash_of_node(node_id: Bytes) -> int:
    """FNV-1a."""
    hashed = np.uint64(0xCBF29CE484222325)
    for byte in node_id:
        hashed = (hashed ^ np.uint64(byte)) * np.uint64(0x100000001B3)
    return i64(hashed)


@subroutine
def _pool_on(nodes: Records, node_id: Bytes) -> int:
    hashed = hash_of_node(node_id)
    for node in nodes:
        if node.hash == hashed:
            return i64(node.pool)
    return NO_POOL


@subroutine
def _are_distinct_specs(table: Table, specs: Int32Array, num_specs: int) -> bool:
    mark = next_mark(table)
    for spec in specs:
        if spec >= num_specs or table.marks[spec] == mark:
            return False
        table.marks[spec] = mark
    return True


@subroutine
def _admit(step: StepArrays, frame: Bytes, claim: Int64Array) -> int:
    """Read the frame, and return the place of its instance if the step may answer it, or else -1."""
    if not read_query(frame, step.query) or not has_room(step.journal):
        return -1
    query, term = step.query.fields[0], step.term[0]
    place = place_of(step.instances, term.state_number, query.uid)
    instance, num_keys = step.instances[place], query.keys // 8
    # The admin's claim is 0.
    is_allowed = not (claim[0] or claim[1]) or (claim[0] == instance.claim[0] and claim[1] == instance.claim[1])
    if instance.state_number != term.state_number or not is_allowed or 0 < query.epoch < term.epoch:
        return -1
    if (query.query_type or instance.default_query_type) != _PREFIX_MATCH:
        return -1
    if num_keys > SLICE_KEYS or not (num_keys or query.num_tokens):
        return -1
    if query.specs != UNKNOWN:
        is_current = query.pools_version == term.pools_version
        if not is_current or not _are_distinct_specs(step.table, step.query.specs[: query.specs], instance.num_specs):
            return -1
    return place


@kernel
def _answer(step: StepArrays, frame: Bytes, place: int, reply: Bytes) -> tuple[int, Int32Array, int]:
    """Returns the size of the reply, or 0 if its rows are too many for one slice; the used blocks; and the hits."""
    query, instance = step.query.fields[0], step.instances[place]
    keys, min_specs = step.query.keys[: query.keys // 8], instance.num_specs if query.needs_every_spec else 1
    skipped = step.skipped[: min(query.mask, len(keys))]
    chain, num_hits = match(step.table.tree, instance.number, keys, i64(_PREFIX_MATCH), skipped, min_specs)
    chain = chain[: len(skipped) + num_hits]
    if query.specs == UNKNOWN:
        return write_count(reply, step.before_count, num_hits), chain, num_hits
    if len(chain) * instance.num_specs > SLICE_PARTS:
        return 0, chain, num_hits
    reader_pool = _pool_on(step.nodes, frame[step.query.starts[0].node_id :][: query.node_id])
    rows = locate(step.table, chain, skipped, step.query.specs[: query.specs], reader_pool)
    return write_located(reply, step.before_located, num_hits, rows, step.after_located), chain, num_hits


@kernel
def _record(
    step: StepArrays, frame: Bytes, place: int, chain: Int32Array, num_hits: int, wall_s: float, duration_s: float
) -> None:
    query, instance = step.query.fields[0], step.instances[place]
    keys, num_named = step.query.keys[: query.keys // 8], query.specs if 0 < query.specs < instance.num_specs else 0
    note_uses(step.policy, chain)
    add_query(
        step.journal,
        wall_s,
        duration_s,
        instance.uid,
        instance.block_size,
        i64(_PREFIX_MATCH),
        i64(0),
        query.num_tokens,
        min(query.mask, len(keys)),
        num_hits,
        query.is_repeat != 0,
        query.num_matched,
        query.num_loaded,
        keys,
        frame[:0],
        step.query.specs[:num_named],
        frame[step.query.starts[0].trace_id :][: query.trace_id],
    )


@nogil_kernel
def serve(arrays: tuple[StepArrays, StepSockets], timeout_s: float, lease_end_s: float) -> tuple[int, bool]:
    """Answer the reactor's sockets. Returns how many events are left to Python, and whether the journal is full."""
    step, sockets = arrays
    loop = sockets.loop[0]
    step_io.begin(sockets, timeout_s)
    while True:
        start, stop = step_io.next_frame(sockets, not is_full(step.journal))
        if start == stop:
            return loop.num_left, is_full(step.journal)
        frame = sockets.received[start:stop]
        place = _admit(step, frame, sockets.claims[loop.descriptor]) if loop.now_s < lease_end_s else -1
        if place >= 0:
            num_bytes, chain, num_hits = _answer(step, frame, place, sockets.reply)
            if num_bytes:
                # The reply leaves first, so its client waits neither for the policy nor for the event.
                step_io.reply(sockets, num_bytes)
                duration_s = step_io.now_s(sockets) - loop.now_s
                _record(step, frame, place, chain, num_hits, step_io.wall_s(sockets), duration_s)
                continue
        step_io.leave(sockets, len(frame))


@kernel
def answer_frame(step: StepArrays, frame: Bytes, claim: Int64Array, reply: Bytes, wall_s: float) -> tuple[int, bool]:
    """`serve` for one frame. Returns the size of its reply, or 0, and whether the journal is full."""
    num_bytes, place = 0, _admit(step, frame, claim)
    if place >= 0:
        num_bytes, chain, num_hits = _answer(step, frame, place, reply)
        if num_bytes:
            _record(step, frame, place, chain, num_hits, wall_s, 0.0)
    return num_bytes, is_full(step.journal)
