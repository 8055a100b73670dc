"""What the step's kernels know of a term: its instances, its pools' nodes and the fixed bytes of its replies."""

from typing import NamedTuple

import numpy as np

from kvcluster._core import limits
from kvcluster._core.kernels import i64, kernel, subroutine
from kvcluster._core.records import NO_POOL
from kvcluster._core.types import Int32Array, Int64Array, QueryType, Records
from kvcluster._index.eviction.state import PolicyArrays
from kvcluster._index.table import Table, next_mark
from kvcluster._manager.step.frames import Parsed
from kvcluster._manager.telemetry.journal import Journal
from kvcluster._net.step_sockets import Bytes

PREFIX_MATCH = int(QueryType.QT_PREFIX_MATCH)
# The instances that Python has looked up or put to since the state last changed, by uid with open addressing.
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
        ("queue", "i8"),
        ("dense_bytes", "i8"),
        # Of the ids by which the admin secret and its group's know it.
        ("id_hash", "i8"),
        ("own_id_hash", "i8"),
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
    query: Parsed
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
def hash_of(text: Bytes) -> int:
    """FNV-1a."""
    hashed = np.uint64(0xCBF29CE484222325)
    for byte in text:
        hashed = (hashed ^ np.uint64(byte)) * np.uint64(0x100000001B3)
    return i64(hashed)


@subroutine
def pool_on(nodes: Records, node_id: Bytes) -> int:
    hashed = hash_of(node_id)
    for node in nodes:
        if node.hash == hashed:
            return i64(node.pool)
    return NO_POOL


@subroutine
def are_distinct_specs(table: Table, specs: Int32Array, num_specs: int) -> bool:
    mark = next_mark(table)
    for spec in specs:
        if spec >= num_specs or table.marks[spec] == mark:
            return False
        table.marks[spec] = mark
    return True


@subroutine
def find_instance(step: StepArrays, epoch: int, uid: int, claim: Int64Array) -> int:
    """The instance's place, or -1 unless the step knows it and may answer a request with this epoch and claim."""
    term = step.term[0]
    place = place_of(step.instances, term.state_number, uid)
    instance = step.instances[place]
    # The admin's claim is 0.
    is_allowed = not (claim[0] or claim[1]) or (claim[0] == instance.claim[0] and claim[1] == instance.claim[1])
    return place if instance.state_number == term.state_number and is_allowed and not 0 < epoch < term.epoch else -1
