"""The messages that keep a standby warm. All of them need the admin secret."""

from kvcluster._protocol.messages import Message

# Between a manager and a pool. `Follow`, `Scan` and each `Fetch` ask for one `Entries`.


class Follow(Message, kw_only=True):
    """Send the directory, and go on with its changes. The pool hangs up if it cannot send every one of them."""

    pool_id: str


class Followed(Message, kw_only=True):
    """The first reply to `Follow`."""

    granule_bytes: int


class Fetch(Message):
    """The reply comes when there is something to send, and otherwise as a heartbeat."""
