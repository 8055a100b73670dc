"""Which pools a client cannot reach, although the leader may: through a firewall, or over a bad route.

A transfer that fails or waits only raises a suspicion, since a pool may be slow or busy. A probe decides. It asks for
nothing that the pool must wait for, and has as long as the leader gives a pool.
"""

import contextlib
import logging
import math
import os
import socket
import threading
import weakref
from typing import TYPE_CHECKING

from kvcluster._client.connection.pools import SILENCE_S, SilentPoolError
from kvcluster._core.errors import KVClusterError
from kvcluster._core.records import ROW
from kvcluster._protocol import admin_messages as a
from kvcluster._protocol import messages as m

if TYPE_CHECKING:
    from kvcluster._client.connection.session import Session

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.02, 0.5
_REPORT_INTERVAL_S, _REPORT_TIMEOUT_S = 3.0, 2.0
# Rows that no part has. There are enough to fill several packets each way, which some broken routes lose.
_PROBE_ROWS = bytearray(1024 * ROW.itemsize)
_log = logging.getLogger("kvcluster")


class Reachability:
    def __init__(self, session: "Session") -> None:
        # The reasons, by address, since a pool that restarts may listen elsewhere. Replaced rather than changed.
        self.unreachable: dict[str, str] = {}
        self._session = weakref.ref(session)
        self._probed: set[str] = set()
        self._lock = threading.Lock()

    def check(self, pool: m.PoolAddress) -> None:
        """Raises `OSError` for a pool that is not worth trying."""
        if pool.address in (unreachable := self.unreachable):
            raise OSError(f"this client cannot reach it ({unreachable[pool.address]})")

    def suspect(self, pool: m.PoolAddress, error: OSError | None = None) -> None:
        """Probe the pool in the background, until it answers or the leader no longer lists it."""
        session = self._session()
        with self._lock:
            if session is None or pool.address in self._probed:
                return
            self._probed.add(pool.address)
        if isinstance(error, SilentPoolError):
            self._set(pool, str(error))
        if not session.network.spawn(lambda: self._watch(pool)):
            self._end(pool)

    def _watch(self, pool: m.PoolAddress) -> None:
        pause_s, reported_s = _FIRST_PAUSE_S, -math.inf
        try:
            while (session := self._session()) is not None:
                problem = _probe(session, pool)
                self._set(pool, problem)
                if not problem:
                    if reported_s > -math.inf:
                        _log.warning("pool %s at %s can be reached again", pool.pool_id, pool.address)
                        _report(session, pool, "")
                    return
                if session.now_s() >= reported_s + _REPORT_INTERVAL_S:
                    if not _report(session, pool, problem):
                        return
                    if reported_s == -math.inf:
                        _log.warning("avoiding pool %s, as %s is unreachable: %s", pool.pool_id, pool.address, problem)
                    reported_s = session.now_s()
                # This thread must not keep a session alive that nobody uses.
                sleep = session.network.sleep
                del session
                sleep(pause_s)
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
        finally:
            self._end(pool)

    def _set(self, pool: m.PoolAddress, problem: str) -> None:
        with self._lock:
            others = {address: reason for address, reason in self.unreachable.items() if address != pool.address}
            self.unreachable = others | {pool.address: problem} if problem else others

    def _end(self, pool: m.PoolAddress) -> None:
        self._set(pool, "")
        with self._lock:
            self._probed.discard(pool.address)


def _probe(session: "Session", pool: m.PoolAddress) -> str:
    """Returns what is wrong, if anything."""
    deadline_s = session.now_s() + SILENCE_S
    try:
        with contextlib.closing(session.connect(pool.address, deadline_s)) as connection:
            deadline_s = session.now_s() + SILENCE_S
            connection.send(m.Read(rows=_PROBE_ROWS), deadline_s)
            return "no answer" if connection.receive(deadline_s) is None else ""
    except OSError as error:
        return str(error) or type(error).__name__


def _report(session: "Session", pool: m.PoolAddress, problem: str) -> bool:
    """Tell the leader, for `status`. Returns False if there is no such pool any more."""
    known = session.pools.current
    request = a.ReportUnreachable(
        client=f"{socket.gethostname()}:{os.getpid()}",
        address=pool.address,
        problem=problem,
        pools_version=known.version,
    )
    try:
        with session.apart() as apart:
            reply = apart.call(request, m.Located, session.now_s() + _REPORT_TIMEOUT_S)
    except KVClusterError:
        # Without a leader the pool is forgotten, so that nothing goes on dialling a cluster that has ended.
        return False
    return any(listed.address == pool.address for listed in session.pools.list_for(known, reply).by_number.values())
