"""Finding the leader. Each manager is asked on its own thread, so one that hangs does not hide the next.

A seed is a manager, or a pool or publisher that names the managers, or a DNS name for any number of these.
"""

import random
import threading
from collections.abc import Callable, Sequence
from functools import partial

from kvcluster._net.dns import is_numeric
from kvcluster._net.interfaces import Connection, Network
from kvcluster._protocol import messages as m
from kvcluster._protocol.handshake import HandshakeRefused

# Returns the managers' addresses and the secret. It may block or raise, and must be picklable.
Discover = Callable[[], tuple[list[str], str]]
# Returns an address for each of a seed's records, by a deadline. Raises `OSError`.
Resolve = Callable[[str, float], list[str]]

_PROBE_TIMEOUT_S = 2.0
_PROBE_INTERVAL_S = 0.02
_REDIAL_INTERVAL_S = 0.1
_DISCOVERY_INTERVAL_S = 0.5
_RESOLVE_TIMEOUT_S = 30.0
# A name may stand for every node of a large cluster, so each look-up picks some of its records.
_MAX_RECORDS = 8
_MAX_REFERRED = 16
# A search goes on this long after the last caller asked for it.
_SEARCH_S = 0.1


class LeaderFinder:
    def __init__(
        self,
        network: Network,
        seeds: Sequence[str],
        secret: str,
        discover: Discover | None,
        resolve: Resolve | None = None,
    ) -> None:
        self.seeds, self.secret, self.discover = list(seeds), secret, discover
        # The address of the manager that last claimed the newest epoch.
        self.leader: str | None = None
        self.epoch = 0
        # Whether the leader said that it serves, and no call to it has failed since.
        self.is_serving = False
        self.last_answer: m.LeaderInfo | None = None
        self.last_problem = "no manager has answered yet"
        # When a manager last said that it knows of no leader but itself, and cannot serve.
        self.leaderless_at_s = float("-inf")
        self._network, self._resolve = network, resolve
        self._run_id = ""
        # The managers that a manager or discovery has named, and those that a pool or the publisher has.
        self._learned: list[str] = []
        self._referred: list[str] = []
        self._records: dict[str, list[str]] = {}
        self._resolve_at_s: dict[str, float] = {}
        self._running: set[str] = set()
        self._refused_at_s: dict[str, float] = {}
        self._search_until_s = self._discover_at_s = self._discovered_at_s = float("-inf")
        self._lock = threading.Lock()

    @property
    def addresses(self) -> list[str]:
        return list(dict.fromkeys([*self._learned, *self.seeds]))

    def search(self) -> None:
        """Keep asking every manager who leads, in the background, for a moment from now."""
        now_s = self._network.now_s()
        with self._lock:
            self._search_until_s = now_s + _SEARCH_S
            jobs = self._probes(self._targets())
            if self.discover is not None and now_s >= self._discover_at_s:
                jobs[""] = partial(self._run_discovery, self.discover)
            for name in filter(self._is_name, self.addresses):
                if self._resolve is not None and now_s >= self._resolve_at_s.get(name, now_s):
                    if name not in self._resolve_at_s and not self._targets():
                        self.last_problem = f"{name} has not been resolved yet"
                    jobs[f"resolve {name}"] = partial(self._look_up, self._resolve, name)
        self._spawn(jobs)

    def is_refused_since(self, since_s: float) -> bool:
        """Whether every manager has turned this client away, which waiting will not change."""
        addresses = self._targets()
        if self.discover is not None:
            if self._discovered_at_s < since_s:
                return False
            since_s = self._discovered_at_s
        return bool(addresses) and all(self._refused_at_s.get(address, since_s - 1) >= since_s for address in addresses)

    def record_answer(self, address: str, answer: m.LeaderInfo) -> None:
        """Take note of who leads. An answer without a name comes from a pool or the publisher, and lists managers."""
        if not answer.name:
            self._follow_referral(address, answer)
            return
        with self._lock:
            self.last_answer = answer
            if answer.leader in ("", answer.name) and not answer.is_serving:
                self.leaderless_at_s = self._network.now_s()
            if answer.run_id != self._run_id:
                self._run_id, self.epoch = answer.run_id, 0
            if answer.epoch >= self.epoch:
                if answer.epoch > self.epoch or self.leader == address:
                    self.leader, self.is_serving = None, False
                if answer.leader == answer.name:
                    self.leader, self.is_serving, self._referred = address, answer.is_serving, []
                self.epoch = answer.epoch
                # A manager that has only just started may not know its peers yet.
                managers = [manager.address for manager in answer.managers]
                self._learned = managers if len(managers) > 1 else list(dict.fromkeys([*managers, *self._learned]))[:8]
            if self.leader in (None, address):
                self.last_problem = f"{address}: {answer.reason or 'it leads an older epoch'}"

    def record_failure(self, address: str, problem: object) -> None:
        with self._lock:
            self.last_problem = f"{address}: {problem}"
            if self.leader == address:
                self.leader, self.is_serving = None, False

    def _is_name(self, address: str) -> bool:
        return self._resolve is not None and not is_numeric(address)

    def _targets(self) -> list[str]:
        """The addresses to ask. A DNS name is replaced by the records that it had when it was last resolved."""
        known = (self._records.get(each, []) if self._is_name(each) else [each] for each in self.addresses)
        return list(dict.fromkeys([*self._referred, *(address for addresses in known for address in addresses)]))

    def _probes(self, addresses: list[str]) -> dict[str, Callable[[], None]]:
        return {address: partial(self._probe, address) for address in addresses}

    def _spawn(self, jobs: dict[str, Callable[[], None]]) -> None:
        with self._lock:
            jobs = {name: job for name, job in jobs.items() if name not in self._running}
            self._running.update(jobs)
        for name, job in jobs.items():
            if not self._network.spawn(job):
                with self._lock:
                    self._running.discard(name)
                    self.last_problem = "this process cannot start a thread"

    def _follow_referral(self, address: str, answer: m.LeaderInfo) -> None:
        managers = [manager.address for manager in answer.managers]
        with self._lock:
            # Earlier referrals are kept, because a pool that is cut off may name managers that have died.
            self._referred = list(dict.fromkeys([*managers, *self._referred]))[:_MAX_REFERRED]
            if not managers and self.leader is None:
                self.last_problem = f"{address}: {answer.reason}"
        # A `Cache` waits only briefly during an outage, so the search goes on without it.
        self._spawn(self._probes(managers))

    def _look_up(self, resolve: Resolve, name: str) -> None:
        try:
            records = resolve(name, self._network.now_s() + _RESOLVE_TIMEOUT_S)
            self._records[name] = records = random.sample(records, min(len(records), _MAX_RECORDS))
            self._spawn(self._probes(records))
        except OSError as error:
            if self.leader is None:
                self.last_problem = str(error)
        finally:
            with self._lock:
                self._resolve_at_s[name] = self._network.now_s() + _DISCOVERY_INTERVAL_S
                self._running.discard(f"resolve {name}")
                # Forget refusals from addresses that have gone, which would otherwise pile up as records change.
                self._refused_at_s = {a: self._refused_at_s[a] for a in self._targets() if a in self._refused_at_s}

    def _probe(self, address: str) -> None:
        network, connection = self._network, None
        try:
            while connection is None or network.now_s() < self._search_until_s:
                deadline_s = network.now_s() + _PROBE_TIMEOUT_S
                connection = connection or network.connect(address, self.secret, deadline_s)
                self.record_answer(address, answer := ask_who_leads(connection, deadline_s))
                if not answer.name:
                    connection.close()  # The publisher allows only a few connections.
                    network.sleep(_REDIAL_INTERVAL_S)
                    return
                network.sleep(_PROBE_INTERVAL_S)
        except OSError as error:
            if isinstance(error, HandshakeRefused):
                self._refused_at_s[address] = network.now_s()
            if self.leader is None:
                self.record_failure(address, error)
            network.sleep(_REDIAL_INTERVAL_S)
        finally:
            if connection is not None:
                connection.close()
            with self._lock:
                self._running.discard(address)

    def _run_discovery(self, discover: Discover) -> None:
        try:
            addresses, secret = discover()
            with self._lock:
                self.secret, self._learned = secret, list(addresses)
                self._discovered_at_s = self._network.now_s()
        except Exception as error:
            self.last_problem = f"cannot find the cluster: {error}"
        finally:
            with self._lock:
                self._discover_at_s = self._network.now_s() + _DISCOVERY_INTERVAL_S
                self._running.discard("")


def ask_who_leads(connection: Connection, deadline_s: float) -> m.LeaderInfo:
    connection.send(m.FindLeader(), deadline_s)
    answer = connection.receive(deadline_s)
    if not isinstance(answer, m.LeaderInfo):
        raise TimeoutError("no answer") if answer is None else ConnectionError("it is not a manager")
    return answer
