"""TCP between fake hosts: each direction delivers in order, late or never, and a partition stalls it."""

import itertools
import zlib
from collections import deque
from enum import Enum, auto

import msgspec
import numpy as np

from kvcluster._core.records import CHANGE, ENTRY, ROW
from kvcluster._protocol import messages as m
from kvcluster._protocol.feed_messages import Fetch, FetchUses, Uses

MAX_LATENESS_S = 3.0
_PERIODIC = (m.FindLeader, m.LeaderInfo, m.Heartbeat, m.PoolUsage, Fetch, FetchUses, Uses)
_RECORDS = {"rows": ROW, "copies": ROW, "freed": ROW, "granted": ENTRY, "entries": ENTRY}


class Signal(Enum):
    """What travels besides frames, which are `bytes`, and raw data, which is a `bytearray`."""

    CONNECT = auto()
    ACCEPTED = auto()
    REFUSED = auto()
    CLOSED = auto()


class Wires:
    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.listeners = {}
        # How likely a message between two hosts is to be delayed for long, or to break its connection.
        self.late_chance = self.break_chance = 0.0
        # Each is called with the sending end and the message, before it leaves.
        self.taps = []
        # By then all that was delayed has arrived.
        self.quiet_at_s = 0.0
        self.ports = itertools.count(1)
        self._cuts = []
        self._blocked = set()
        self._stalled = []

    def cut(self, sources, targets, both_ways=True):
        """Stall all traffic from some hosts to others. Returns a function that ends this."""
        self.scheduler.log("network", f"*** cuts {sources} {'<->' if both_ways else '->'} {targets}")
        pairs = {(source, target) for source in sources for target in targets if source != target}
        if both_ways:
            pairs |= {(target, source) for source, target in pairs}
        self._cuts.append(pairs)
        self._blocked |= pairs

        def mend():
            if pairs in self._cuts:
                self.scheduler.log("network", f"*** mends {sources} {'<->' if both_ways else '->'} {targets}")
                self._cuts.remove(pairs)
                self._retransmit()

        return mend

    def mend_all(self):
        self.scheduler.log("network", "*** is whole")
        self.late_chance = self.break_chance = 0.0
        self._cuts.clear()
        self._retransmit()

    def is_blocked(self, source, target):
        return (source, target) in self._blocked

    def stall(self, retry):
        self._stalled.append(retry)

    def _retransmit(self):
        self._blocked = set().union(*self._cuts)
        stalled, self._stalled = self._stalled, []
        for retry in stalled:
            self.scheduler.call_later(self.scheduler.random.uniform(0, 0.3), retry)
        self.quiet_at_s = max(self.quiet_at_s, self.scheduler.now_s + 0.3)

    def connect(self, process, address):
        near, far = End(self, process.host), End(self, address.partition(":")[0])
        near.peer, far.peer, far.address = far, near, address
        near.belong_to(process)
        near.send(Signal.CONNECT)
        return near


class End:
    """One socket. `on_readable` runs in its process when `inbox` has grown."""

    def __init__(self, wires, host):
        self.host, self.process, self.peer, self.address = host, None, None, ""
        self.inbox, self.on_readable = deque(), None
        self.is_closed = False
        self._wires, self._scheduler = wires, wires.scheduler
        self._in_flight = deque()
        self._last_due_s = 0.0

    def belong_to(self, process):
        self.process = process
        process.on_exit.append(self._end_with_process)

    def send_message(self, message, frame):
        if self.is_closed:
            return
        wires, random = self._wires, self._scheduler.random
        if self._scheduler.write_log and not _is_periodic(message):
            target = self.peer.process.name if self.peer.process else self.peer.address
            self._scheduler.log(self.process.name, f"-> {target}: {describe(message)}")
        for tap in wires.taps:
            tap(self, message)
        if wires.late_chance and self.host != self.peer.host and random.random() < wires.late_chance:
            self.delay(random.uniform(0, MAX_LATENESS_S) * random.random())
        self.send(frame)
        if wires.break_chance and self.host != self.peer.host and random.random() < wires.break_chance:
            self.reset(lose=random.random() < 0.5)

    def send(self, item):
        if not self.is_closed:
            scheduler = self._scheduler
            self._in_flight.append(item)
            self._last_due_s = max(self._last_due_s, scheduler.now_s + 0.0001 + 0.001 * scheduler.random.random())
            scheduler.call_at(self._last_due_s, self._arrive)

    def delay(self, delay_s):
        """Hold back what is sent from now on."""
        self._last_due_s = max(self._last_due_s, self._scheduler.now_s + delay_s)
        self._wires.quiet_at_s = max(self._wires.quiet_at_s, self._last_due_s)

    def reset(self, lose):
        """This end sees the connection break at once. What it has sent is lost, or else may still arrive."""
        self._scheduler.log(self.process.name, "*** sees a connection break")
        if lose and not self.is_closed:
            self._in_flight.clear()
        self.close()
        self.inbox.append(Signal.CLOSED)
        self._scheduler.call_later(0, self._notify, self.process)

    def close(self):
        self.send(Signal.CLOSED)
        self.is_closed = True

    def _end_with_process(self):
        if not self.is_closed and self._scheduler.random.random() < 0.5:
            self._in_flight.clear()
        self.close()
        self.on_readable = None

    def _arrive(self):
        peer = self.peer
        if not self._in_flight:
            return
        if self._wires.is_blocked(self.host, peer.host):
            self._wires.stall(self._arrive)
        elif (item := self._in_flight.popleft()) is Signal.CONNECT:
            peer._accept()
        elif peer.process is not None and not peer.is_closed:
            peer.inbox.append(item)
            peer.process.run(peer._notify)

    def _accept(self):
        if listener := self._wires.listeners.get(self.address):
            self.belong_to(listener.process)
            listener.accept(self)
        else:
            self.send(Signal.REFUSED)
            self.is_closed = True

    def _notify(self):
        if self.on_readable is not None:
            self.on_readable()


def _is_periodic(message):
    return type(message) in _PERIODIC or (type(message) is m.Entries and not message.entries and not message.freed)


def describe(message):
    fields = (
        f"{name}={_show(name, value, message)}" for name, value in msgspec.structs.asdict(message).items() if value
    )
    return f"{type(message).__name__} {' '.join(fields)}"


def _show(name, value, message):
    if name in _RECORDS and not isinstance(message, m.Accepted):
        records = np.frombuffer(value, CHANGE if name == "freed" and type(message) is m.Entries else _RECORDS[name])
        parts = zip(records["key"], records["spec"], records["generation"] % (1 << 32), strict=True)
        return "[" + " ".join(f"{key}.{spec}#{generation}" for key, spec, generation in parts) + "]"
    if name == "keys":
        return np.frombuffer(value, np.int64).tolist()
    if name == "saved_state":
        return f"(no. {value.number}, {len(value.data)} bytes)"
    if name == "pools":
        return {pool.number: pool.address for pool in value}
    if name == "json":
        # With the content in the log, a replay differs whenever anything of the real process gets into a report.
        return f"(crc {zlib.crc32(value.encode() if isinstance(value, str) else value):08x})"
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value).hex() if len(value) <= 12 else f"({len(value)} bytes)"
    return "..." if name in ("arena_path", "definition", "storage_configs") else value
