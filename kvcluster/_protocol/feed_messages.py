"""The messages that keep a standby warm. All of them need the admin secret."""

from kvcluster._protocol.messages import NO_BYTES, Blob, Message

# Between a manager and a pool. `Follow`, `Scan` and each `Fetch` ask for one `Entries`.


class Follow(Message, kw_only=True):
    """Send the directory, and go on with its changes. The pool hangs up if it cannot send every one of them."""

    pool_id: str


class Followed(Message, kw_only=True):
    """The first reply to `Follow`."""

    granule_bytes: int
    num_slots: int


class Fetch(Message):
    """The reply comes when there is something to send, and otherwise as a heartbeat."""


# Between a standby and the leader.


class FetchUses(Message, kw_only=True):
    """`next_use` is None on a new connection. `pool_ids` are the pools whose whole directory the standby has."""

    name: str
    pool_ids: list[str]
    next_use: int | None


class Uses(Message, kw_only=True):
    """The leader's journal of look-ups and writes, up to `next_use`. The first has what its policy has learned."""

    next_use: int
    uses: Blob = NO_BYTES
    # By the number that the leader's index has for the instance.
    uids: dict[int, int]
    learned: Blob = NO_BYTES
