"""What a `Stub` and the `Cache`s on it share: the way to the leader, and the ways to the pools."""

import os
import random
import threading
import weakref
from collections.abc import Sequence
from typing import TypeVar

from kvcluster._client.connection.finder import Discover, LeaderFinder
from kvcluster._client.connection.pools import PoolList, Pools
from kvcluster._core.errors import ClientErrorCode, KVClusterError
from kvcluster._net.connection import SocketNetwork
from kvcluster._net.dns import resolve
from kvcluster._net.interfaces import Connection, Network
from kvcluster._protocol import messages as m

_Reply = TypeVar("_Reply", bound=m.Message)
# A leader that takes longer than this may be hung, so the others are asked meanwhile.
_SUSPICION_S = 0.25
_FIRST_RETRY_S = 0.001
_LONGEST_RETRY_S = 0.02
# Doing these twice in a row is harmless, but a copy that arrives late would undo a later call.
_SETTERS = (m.Register, m.Pin, m.SetGroup)
_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


class _PerThread(threading.local):
    address: str | None = None
    connection: Connection | None = None


class Session:
    """Safe to share between threads: each has its own connection to the leader."""

    def __init__(
        self, seeds: Sequence[str], secret: str, discover: Discover | None, network: Network | None = None
    ) -> None:
        self._start(seeds, secret, discover, network)
        if network is None:
            _sessions.add(self)

    def _start(self, seeds: Sequence[str], secret: str, discover: Discover | None, network: Network | None) -> None:
        self.network = network or SocketNetwork()
        self.now_s = self.network.now_s
        # A simulated network has no DNS.
        self._resolve = resolve if network is None else None
        self.finder = LeaderFinder(self.network, seeds, secret, discover, self._resolve)
        self.pools = Pools(self.network, self.finder)
        self.random = random.Random()
        self._thread = _PerThread()

    def restart_after_fork(self) -> None:
        self.pools.abandon()
        self._start(self.finder.addresses, self.finder.secret, self.finder.discover, None)

    def disconnect(self) -> None:
        """Forget every manager, and how to find more."""
        self.pools.abandon()
        self.finder = LeaderFinder(self.network, (), self.finder.secret, None, self._resolve)
        self.pools, self._thread = Pools(self.network, self.finder), _PerThread()

    def new_call_id(self) -> int:
        return self.random.getrandbits(63)

    def new_write_id(self) -> str:
        return f"{self.random.getrandbits(128):032x}"

    def call(self, request: m.Message, reply_type: type[_Reply], deadline_s: float) -> _Reply:
        """Send a request to whoever leads, again and again until the deadline. Raises `KVClusterError`."""
        finder, thread = self.finder, self._thread
        if isinstance(request, _SETTERS):
            request.call_id = self.new_call_id()
        pause_s, started_s = _FIRST_RETRY_S, None
        while True:
            address = finder.leader
            reply = None if address is None else self._try(thread, address, request, deadline_s)
            if type(reply) is reply_type:
                return reply
            if isinstance(reply, m.Failure):
                raise KVClusterError(reply.text, _known_code(reply.code))
            if isinstance(reply, m.LeaderInfo):
                finder.hear(str(address), reply)
            elif reply is not None:
                self.hang_up()
                raise KVClusterError(f"the leader sent {type(reply).__name__}", ClientErrorCode.ER_SERVICE_NO_STATUS)
            started_s = started_s or self.now_s()
            self._wait_to_retry(started_s, pause_s, deadline_s, was_answered=reply is not None)
            pause_s = min(2 * pause_s, _LONGEST_RETRY_S)

    def is_connected(self) -> bool:
        return self._thread.connection is not None and self._thread.address == self.finder.leader

    def post(self, message: m.Message) -> None:
        """Send a message that has no reply on this thread's connection, if that takes it at once."""
        try:
            if (connection := self._thread.connection) is not None:
                connection.send(message, self.now_s() + _FIRST_RETRY_S)
        except BaseException as error:
            self.hang_up()
            if not isinstance(error, OSError):
                raise

    def ask_anyone(self, deadline_s: float) -> m.LeaderInfo:
        """A fresh answer from any manager."""
        stale, started_s = self.finder.last_answer, self.now_s()
        while (answer := self.finder.last_answer) is stale or answer is None or answer.epoch < self.finder.epoch:
            self._wait_to_retry(started_s, _FIRST_RETRY_S, deadline_s, was_answered=False)
        return answer

    def list_pools(self, deadline_s: float) -> PoolList:
        return self.pools.list_for(self.pools.current, self.call(m.ListPools(), m.Located, deadline_s))

    def hang_up(self) -> None:
        """Close this thread's connection, which also ends the `Cache` write that it has open."""
        thread = self._thread
        if thread.connection is not None:
            thread.connection.close()
        thread.address = thread.connection = None

    def _wait_to_retry(self, started_s: float, pause_s: float, deadline_s: float, was_answered: bool) -> None:
        finder = self.finder
        if not finder.addresses and finder.discover is None:
            raise KVClusterError("no connection has been added", ClientErrorCode.ER_INVALID_STUB)
        finder.search()
        if self.now_s() + pause_s >= deadline_s or finder.is_refused_since(started_s):
            # Managers answer, but none serves: that is not a failure of transport.
            is_leaderless = was_answered or (
                finder.leader is None and finder.unserved_at_s >= self.now_s() - _SUSPICION_S
            )
            code = ClientErrorCode.ER_SERVICE_NOT_LEADER if is_leaderless else ClientErrorCode.ER_INVALID_GRPCSTATUS
            raise KVClusterError(f"no leader answered in time ({finder.last_problem})", code)
        self.network.sleep(pause_s)

    def _try(self, thread: _PerThread, address: str, request: m.Message, deadline_s: float) -> m.Message | None:
        finder = self.finder
        try:
            if thread.address != address:
                self.hang_up()
                patience_s = min(deadline_s, self.now_s() + 4 * _SUSPICION_S)
                thread.connection, thread.address = self.network.connect(address, finder.secret, patience_s), address
            connection = thread.connection
            assert connection is not None
            request.epoch = epoch = finder.epoch
            connection.send(request, deadline_s)
            reply = connection.receive(min(deadline_s, self.now_s() + _SUSPICION_S))
            while reply is None:
                if self.now_s() >= deadline_s or finder.epoch != epoch:
                    raise TimeoutError("no answer")
                finder.search()
                reply = connection.receive(min(deadline_s, self.now_s() + _LONGEST_RETRY_S))
        except BaseException as error:
            # The reply may still come, and must not be taken for the next request's.
            self.hang_up()
            if not isinstance(error, OSError):
                raise
            finder.doubt(address, error)
            return None
        return reply


def _known_code(code: int) -> ClientErrorCode:
    return ClientErrorCode(code) if code in set(ClientErrorCode) else ClientErrorCode.ER_SERVICE_INTERNAL_ERROR


def _restart_sessions() -> None:
    for session in list(_sessions):
        session.restart_after_fork()


os.register_at_fork(after_in_child=_restart_sessions)
