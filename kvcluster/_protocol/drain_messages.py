"""The messages that move a pool's blocks to other pools. All of them need the admin secret."""

import msgspec

from kvcluster._protocol.messages import Blob, Message

MAX_DRAIN_TIMEOUT_S = 86400.0

# From an administrator to the leader.


class StartDrain(Message, kw_only=True):
    """Place nothing on this node from now on, and move its blocks for `timeout_s`. The reply is `Done`."""

    node_id: str
    timeout_s: float
    call_id: int


class UndoDrain(Message, kw_only=True):
    node_id: str
    call_id: int


class ListDrains(Message):
    pass


class DrainProgress(msgspec.Struct):
    """What this leader has done since the drain was last started. Each spec of a block counts."""

    is_over: bool = False
    num_moved: int = 0
    moved_bytes: int = 0
    num_left: int = 0
    left_bytes: int = 0
    num_evicted: int = 0
    num_damaged: int = 0
    problem: str = ""


class DrainList(Message, kw_only=True):
    by_node: dict[str, DrainProgress]


# Between the leader and the pool that is drained.

# What became of a part. DAMAGED: the source has no such bytes, or they fail their checksum at the target.
NOT_COPIED, COPIED, DAMAGED = range(3)


class Copy(Message, kw_only=True):
    """Fill the granted parts `copies`, in the pool at `address`, from `rows`. The leader commits them later."""

    call_id: int
    address: str
    rows: Blob
    copies: Blob


class Copied(Message, kw_only=True):
    """`outcomes` has a byte per row."""

    call_id: int
    outcomes: Blob
    problem: str


# From the drained pool to another, between `Open` with its bytes and `Close`.


class HashOpen(Message, kw_only=True):
    """Hash the parts that this connection has open. The reply is a `Reading`, with no bytes behind it."""

    # Each part's parent at the source. The leader knows only one parent for a key, which would hide a collision.
    parents: Blob
