"""Messages that administer a cluster."""

from kvcluster._wire.messages import Message


class HandOver(Message):
    """Done once the manager `leader` no longer leads, so it is the successor that answers the repeated request."""

    leader: str
    # Empty for any standby.
    successor: str
    stay_out_s: float


class Campaign(Message):
    """From the leader of `epoch` to the standby that is to follow it. There is no reply."""
