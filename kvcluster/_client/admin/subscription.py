"""A live stream of a cluster's events, straight from its publisher."""

import math
import time
from collections import deque
from typing import Self

from kvcluster._client.connection.session import Session
from kvcluster._client.instances import check_integer
from kvcluster._core.closing import Closing
from kvcluster._core.errors import ClientErrorCode, KVClusterError
from kvcluster._core.events import Event, decode_events, dropped_event
from kvcluster._net.interfaces import Connection
from kvcluster._protocol import messages as m

_RETRY_S = 0.1
# A wait is cut into pieces of this length, so that `close` from another thread is noticed.
_WAIT_S = 0.25
_RECONNECT_TIMEOUT_S = 60.0


class Subscription(Closing):
    """An iterator of events, for one thread. It holds a connection until `close`, or the end of its `with` block.

    It follows the publisher through restarts, and raises `KVClusterError` once there has been none for a minute.
    """

    def __init__(self, session: Session, num_recent: int) -> None:
        if check_integer(num_recent, "num_recent") < 0:
            raise ValueError(f"num_recent must not be negative, got {num_recent}")
        self._session = session
        self._events: deque[Event] = deque()
        self._connection: Connection | None = None
        self._is_closed = False
        self._lost_at_s = math.inf
        self._last_id = 0
        deadline_s = session.deadline_s()
        while (problem := self._connect(int(num_recent), deadline_s)) is not None:
            if session.now_s() + 2 * _RETRY_S >= deadline_s:
                raise problem
            session.network.sleep(_RETRY_S)
        # How many of the first events are from before the subscription.
        self.num_recent = len(self._events)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        if (event := self.poll(math.inf)) is None:
            raise StopIteration
        return event

    def poll(self, timeout_s: float = 0.0) -> Event | None:
        """The next event, or None if none has come in time or the subscription is closed."""
        now_s = self._session.now_s
        deadline_s = now_s() + timeout_s
        while not self._events and not self._is_closed:
            self._receive(min(deadline_s, now_s() + _WAIT_S))
            if now_s() >= deadline_s:
                break
        if not self._events or self._is_closed:
            return None
        self._last_id = self._events[0].id
        return self._events.popleft()

    def close(self) -> None:
        self._is_closed = True
        self._disconnect()

    def _receive(self, deadline_s: float) -> None:
        if (connection := self._connection) is None:
            self._reconnect()
            return
        try:
            message = connection.receive(deadline_s)
        except OSError:
            self._disconnect()
            self._lost_at_s = self._session.now_s()
            return
        if isinstance(message, m.Events):
            self._events += decode_events(message.events)

    def _reconnect(self) -> None:
        session = self._session
        problem = self._connect(0, session.deadline_s())
        if problem is None:
            # Tell the reader that events may have been missed. Their number is not known.
            time_us = time.time_ns() // 1000
            self._events.append(dropped_event(self._last_id, "subscriber", time_us, session.finder.epoch, 0))
        elif session.now_s() > self._lost_at_s + _RECONNECT_TIMEOUT_S:
            raise problem
        else:
            session.network.sleep(_RETRY_S)

    def _connect(self, num_recent: int, deadline_s: float) -> KVClusterError | None:
        """Subscribe at the publisher. Returns the error, if there is one."""
        session = self._session
        try:
            status = session.status(deadline_s)
            if status.publisher is None:
                return KVClusterError("the cluster's publisher is not running", ClientErrorCode.ER_CONNECT_FAIL)
            self._connection = session.connect(status.publisher.address, deadline_s)
            self._connection.send(m.Subscribe(num_recent=num_recent), deadline_s)
            reply = self._connection.receive(deadline_s)
            if isinstance(reply, m.Events):
                self._events += decode_events(reply.events)
                return None
            problem = KVClusterError(reply.text if isinstance(reply, m.Failure) else "the publisher did not answer")
        except KVClusterError as error:
            problem = error
        except OSError as error:
            problem = KVClusterError(f"cannot reach the publisher: {error}", ClientErrorCode.ER_CONNECT_FAIL)
        self._disconnect()
        return problem

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()
