"""`Session`: a client's connection to a cluster. `Stub`, `Cache`, `Admin` and the gateway are each built on it."""

import contextlib
import copy
import os
import random
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import TypeVar, cast

from kvcluster._client.connection.finder import Discover, LeaderFinder
from kvcluster._client.connection.pools import PoolList, Pools
from kvcluster._client.connection.reachability import Reachability
from kvcluster._core.errors import ClientErrorCode, KVClusterError
from kvcluster._core.group_secrets import read_secret
from kvcluster._core.settings.config import DEFAULT_GROUP
from kvcluster._core.status import Status
from kvcluster._net.connection import SocketNetwork
from kvcluster._net.dns import resolve
from kvcluster._net.interfaces import Connection, Network
from kvcluster._protocol import messages as m

_Reply = TypeVar("_Reply", bound=m.Message)
# A leader that takes longer than this to reply may be hung, so the other managers are asked who leads meanwhile.
_SLOW_REPLY_S = 0.25
_CONNECT_TIMEOUT_S = 1.0
_FIRST_RETRY_S = 0.001
_LONGEST_RETRY_S = 0.02
# These get a `call_id`, because a copy that came late would undo a later call.
_SETTERS = frozenset((m.Register, m.Pin, m.SetGroup))
_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


class KeptConnection:
    """Keeps a connection open, with the writes that were begun on it, for as long as this object lives."""

    def __init__(self, connection: Connection | None) -> None:
        self._connection = connection


class _PerThread(threading.local):
    address: str | None = None
    connection: Connection | None = None
    kept: "weakref.ref[KeptConnection] | None" = None
    is_calling: bool = False


class Session:
    """Sends requests to whichever manager leads. Threads may share it, because each has its own socket to the leader.

    `finder` knows who leads, and `pools` holds the connections to the pools and the mappings of their memory.
    """

    def __init__(
        self,
        seeds: Sequence[str],
        secret: str,
        discover: Discover | None,
        timeout_s: float,
        network: Network | None = None,
    ) -> None:
        self.timeout_s = timeout_s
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
        self.reachability = Reachability(self)
        self.random = random.Random()
        self._thread = _PerThread()

    def restart_after_fork(self) -> None:
        self.pools.drop_all()
        self._start(self.finder.addresses, self.finder.secret, self.finder.discover, None)

    def disconnect(self) -> None:
        """Forget every manager, and how to find more."""
        self.pools.drop_all()
        self.finder = LeaderFinder(self.network, (), self.finder.secret, None, self._resolve)
        self.pools, self._thread = Pools(self.network, self.finder), _PerThread()

    @property
    def own_group(self) -> str | None:
        """The group whose secret this session has, or None for the admin secret."""
        return read_secret(self.finder.secret).group

    def resolve_group(self, group: str) -> str:
        """The group that an instance will be in. With a group's secret, the default group stands for that group."""
        return (self.own_group or group) if group == DEFAULT_GROUP else group

    def deadline_s(self) -> float:
        """The deadline of a call that begins now."""
        return self.now_s() + self.timeout_s

    def new_call_id(self) -> int:
        """An id by which the leader recognises a repeated request, so that it takes effect only once."""
        return self.random.getrandbits(63)

    def new_write_id(self) -> str:
        return f"{self.random.getrandbits(128):032x}"

    def call(self, request: m.Message, reply_type: type[_Reply], deadline_s: float) -> _Reply:
        """Send a request to whoever leads, again and again until the deadline. Raises `KVClusterError`."""
        finder, thread = self.finder, self._thread
        if thread.is_calling:
            # A signal handler or a finalizer has interrupted a call, and would get its reply on the same connection.
            with self.apart() as session:
                return session.call(request, reply_type, deadline_s)
        if type(request) in _SETTERS:
            cast(m.Register, request).call_id = self.new_call_id()
        pause_s, started_s = _FIRST_RETRY_S, None
        while True:
            address = finder.leader
            reply = None if address is None else self._try(thread, address, request, deadline_s)
            if type(reply) is reply_type:
                return reply
            if isinstance(reply, m.Failure):
                raise KVClusterError(reply.text, _known_code(reply.code))
            if isinstance(reply, m.LeaderInfo):
                finder.record_answer(str(address), reply)
            elif reply is not None:
                self.disconnect_thread()
                raise KVClusterError(f"the leader sent {type(reply).__name__}", ClientErrorCode.ER_SERVICE_NO_STATUS)
            started_s = started_s or self.now_s()
            self._wait_to_retry(started_s, pause_s, deadline_s, was_answered=reply is not None)
            pause_s = min(2 * pause_s, _LONGEST_RETRY_S)

    @contextlib.contextmanager
    def apart(self) -> Iterator["Session"]:
        """This session for background work, with a connection to the leader that is closed afterwards."""
        session = copy.copy(self)
        session._thread = _PerThread()
        try:
            yield session
        finally:
            session.disconnect_thread()

    def is_connected(self) -> bool:
        """Whether this thread has a connection to the leader that no call is using."""
        thread = self._thread
        return thread.connection is not None and thread.address == self.finder.leader and not thread.is_calling

    def post(self, message: m.Message) -> None:
        """Send a message that has no reply on this thread's connection, if that takes it at once."""
        try:
            if (connection := self._thread.connection) is not None:
                connection.send(message, self.now_s() + _FIRST_RETRY_S)
        except BaseException as error:
            self.disconnect_thread()
            if not isinstance(error, OSError):
                raise

    def ask_any_manager(self, deadline_s: float) -> m.LeaderInfo:
        """Return a fresh answer from any manager, whether or not it leads."""
        stale, started_s = self.finder.last_answer, self.now_s()
        while (answer := self.finder.last_answer) is stale or answer is None or answer.epoch < self.finder.epoch:
            self._wait_to_retry(started_s, _FIRST_RETRY_S, deadline_s, was_answered=False)
        return answer

    def status(self, deadline_s: float) -> Status:
        return Status.model_validate_json(self.call(m.GetStatus(), m.StatusReport, deadline_s).json)

    def list_pools(self, deadline_s: float) -> PoolList:
        return self.pools.list_for(self.pools.current, self.call(m.ListPools(), m.Located, deadline_s))

    def connect(self, address: str, deadline_s: float) -> Connection:
        """Open a new connection to one of the cluster's servers. Raises `OSError`."""
        return self.network.connect(address, self.finder.secret, deadline_s)

    def disconnect_thread(self) -> None:
        """Close this thread's connection, which ends its `Cache` writes. One that is kept is only no longer used."""
        thread = self._thread
        if thread.connection is not None and not (thread.kept and thread.kept()):
            thread.connection.close()
        thread.address = thread.connection = thread.kept = None

    def keep_connection(self) -> KeptConnection:
        """Keep this thread's connection open, even if a later call on it fails or the thread ends."""
        thread = self._thread
        kept = (thread.kept and thread.kept()) or KeptConnection(thread.connection)
        thread.kept = weakref.ref(kept)
        return kept

    def _wait_to_retry(self, started_s: float, pause_s: float, deadline_s: float, was_answered: bool) -> None:
        finder = self.finder
        if not finder.addresses and finder.discover is None:
            raise KVClusterError("no connection has been added", ClientErrorCode.ER_INVALID_STUB)
        finder.search()
        if self.now_s() + pause_s >= deadline_s or finder.is_refused_since(started_s):
            # If managers answer but none of them serves, the error must not blame the network.
            is_leaderless = was_answered or (
                finder.leader is None and finder.leaderless_at_s >= self.now_s() - _SLOW_REPLY_S
            )
            code = ClientErrorCode.ER_SERVICE_NOT_LEADER if is_leaderless else ClientErrorCode.ER_INVALID_GRPCSTATUS
            raise KVClusterError(f"no leader answered in time ({finder.last_problem})", code)
        self.network.sleep(pause_s)

    def _try(self, thread: _PerThread, address: str, request: m.Message, deadline_s: float) -> m.Message | None:
        finder = self.finder
        try:
            thread.is_calling = True
            if thread.address != address:
                self.disconnect_thread()
                thread.connection = self.connect(address, min(deadline_s, self.now_s() + _CONNECT_TIMEOUT_S))
                thread.address = address
            connection = thread.connection
            assert connection is not None
            request.epoch = epoch = finder.epoch
            connection.send(request, deadline_s)
            slow_at_s = self.now_s() + _SLOW_REPLY_S
            reply = connection.receive(slow_at_s if slow_at_s < deadline_s else deadline_s)
            while reply is None:
                if self.now_s() >= deadline_s or finder.epoch != epoch:
                    raise TimeoutError("no answer")
                finder.search()
                reply = connection.receive(min(deadline_s, self.now_s() + _LONGEST_RETRY_S))
        except BaseException as error:
            # The reply may still come, and must not be taken for the next request's.
            self.disconnect_thread()
            if not isinstance(error, OSError):
                raise
            finder.record_failure(address, error)
            return None
        finally:
            thread.is_calling = False
        return reply


def _known_code(code: int) -> ClientErrorCode:
    return ClientErrorCode(code) if code in set(ClientErrorCode) else ClientErrorCode.ER_SERVICE_INTERNAL_ERROR


def _restart_sessions() -> None:
    for session in list(_sessions):
        session.restart_after_fork()


os.register_at_fork(after_in_child=_restart_sessions)
