"""What a reactor shares with a compiled step, which waits for its sockets and answers some of their frames."""

import platform
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcluster._core.group_secrets import CLAIM_BYTES
from kvcluster._core.limits import MAX_POOLS
from kvcluster._core.types import Int32Array, Int64Array, Records

Bytes = NDArray[np.uint8]

MAX_EVENTS = 64
MAX_REQUEST_BYTES = 64 << 10
MAX_REPLY_BYTES = 1 << 20
# Python serves the sockets whose descriptors are higher.
MAX_DESCRIPTORS = 1 << 15
# A `struct epoll_event` in 32-bit words. Only x86-64 packs it.
EVENT_WORDS = 3 if platform.machine() == "x86_64" else 4

# An event that the step has left to Python, with where in `received` the bytes are that it has read, if any.
_LEFT = np.dtype([("descriptor", "i8"), ("event", "i8"), ("start", "i8"), ("stop", "i8")])
# What the network has not taken of a frame in `reply`.
_UNSENT = np.dtype([("descriptor", "i8"), ("start", "i8"), ("stop", "i8")])
_LOOP = np.dtype(
    [
        ("epoll", "i8"),
        # The events of the last wait, and how many of them have been looked at.
        ("num_events", "i8"),
        ("num_seen", "i8"),
        ("num_left", "i8"),
        ("num_left_bytes", "i8"),
        ("num_unsent", "i8"),
        # The socket whose frame is being answered.
        ("descriptor", "i8"),
        # When the step must return at the latest, and when the present frame had been read.
        ("until_s", "f8"),
        ("now_s", "f8"),
        # Whether the last two frames came from one socket; and the waits to pass without polling, now and next time.
        ("has_one_caller", "i8"),
        ("num_resting_waits", "i8"),
        ("next_rest_waits", "i8"),
    ]
)


class StepSockets(NamedTuple):
    loop: Records
    # By descriptor: whether a connection is past its handshake, and has nothing half read or half sent.
    is_idle: Bytes
    # By descriptor: its channel's handle while a whole frame may be sent on it, and else 0. A handle is the
    # descriptor plus a multiple of `MAX_DESCRIPTORS` that no other channel has, since descriptors are used again.
    ready_handles: Int64Array
    # By descriptor: the claim of the peer's secret.
    claims: Int64Array
    events: Int32Array
    left: Records
    unsent: Records
    received: Bytes
    reply: Bytes
    # A `struct timespec`.
    time: Int64Array


def new_step_sockets(epoll_descriptor: int) -> StepSockets:
    sockets = StepSockets(
        loop=np.zeros(1, _LOOP),
        is_idle=np.zeros(MAX_DESCRIPTORS, np.uint8),
        ready_handles=np.zeros(MAX_DESCRIPTORS, np.int64),
        claims=np.zeros((MAX_DESCRIPTORS, CLAIM_BYTES // 8), np.int64),
        events=np.zeros(MAX_EVENTS * EVENT_WORDS, np.int32),
        left=np.zeros(MAX_EVENTS, _LEFT),
        unsent=np.zeros(1 + MAX_POOLS, _UNSENT),
        received=np.zeros(MAX_EVENTS * MAX_REQUEST_BYTES, np.uint8),
        reply=np.zeros(MAX_REPLY_BYTES, np.uint8),
        time=np.zeros(2, np.int64),
    )
    sockets.loop["epoll"] = epoll_descriptor
    return sockets
