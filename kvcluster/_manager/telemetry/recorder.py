"""What a term tells the publisher. On the serving path it only adds integers and queues bytes that exist already."""

from dataclasses import dataclass
from typing import Any

from kvcluster._core.limits import MAX_NAME_CHARS
from kvcluster._core.types import Int64Array, QueryType, Records
from kvcluster._manager.catalog import ListedInstance
from kvcluster._manager.telemetry.outbox import Outbox
from kvcluster._metrics import definitions as metric
from kvcluster._metrics.tally import Tally
from kvcluster._net.interfaces import Reactor
from kvcluster._protocol import messages as m
from kvcluster._protocol import telemetry as t

_PREFIX_MATCH = int(QueryType.QT_PREFIX_MATCH)
_CALLS: dict[type, str] = {m.Query: "query", m.StartPut: "start_write", m.StartWrite: "start_write"}
_CALLS |= {m.FinishPut: "finish_write", m.FinishWrite: "finish_write"}
_METERS_PER_TAKE = 64


@dataclass(slots=True, eq=False)
class _Meter:
    """One instance's queries since they were last taken."""

    instance: ListedInstance
    source: t.Source
    num_queries: int = 0
    num_tokens: int = 0
    num_hits: int = 0
    num_masked: int = 0


class Recorder:
    def __init__(self, outbox: Outbox, reactor: Reactor, epoch: int) -> None:
        self._outbox, self._epoch = outbox, epoch
        self._add, self._now_s, self._wall_s = outbox.add, reactor.now_s, reactor.wall_s
        self._tally = Tally()
        timers = {call: self._tally.timer(metric.REQUEST_SECONDS, call) for call in dict.fromkeys(_CALLS.values())}
        self._timers = {kind: timers[call] for kind, call in _CALLS.items()}
        self._by_uid: dict[int, _Meter] = {}
        self._queried: list[_Meter] = []
        self._claims: dict[str, bytes] = {}

    def elected(self, name: str) -> None:
        self._add(t.Elected(self._wall_s(), self._epoch, name))

    def set_claims(self, claims: dict[str, bytes]) -> None:
        """Set each group's claim. An event carries its group's, by which the publisher knows who may see it."""
        if claims != self._claims:
            self._claims = claims
            self._outbox.set_claims(list(claims.values()))
            for meter in self._by_uid.values():
                meter.source = self._new_source(meter.instance)

    def follow(self, listed: dict[int, ListedInstance]) -> None:
        """Call it after each update of the catalog, with its instances by uid."""
        for uid in sorted(self._by_uid.keys() - listed.keys()):
            meter = self._by_uid.pop(uid)
            self._add(t.InstanceRemoved(self._wall_s(), self._epoch, meter.source))
        for uid in listed.keys() - self._by_uid.keys():
            self._by_uid[uid] = _Meter(listed[uid], self._new_source(listed[uid]))

    def served(self, request: Any, reply: Any, started_s: float) -> None:
        """Time a request, and count and record it if it is a query. Call it once the reply is on its way."""
        kind = type(request)
        if timer := self._timers.get(kind):
            timer.observe(self._now_s() - started_s)
        if kind is not m.Query:
            return
        meter, num_hits, num_keys = self._by_uid[request.uid], reply.count, len(request.keys) >> 3
        instance, mask, specs = meter.instance, request.mask, request.specs
        query_type = request.query_type or instance.definition.default_query_type
        num_masked = num_mask_bytes = 0
        if mask and type(mask) is int:
            num_masked = min(mask, num_keys) if mask > 0 else num_keys
        elif mask:
            num_masked, num_mask_bytes = mask.count(1, 0, num_keys), len(mask)
        if query_type != _PREFIX_MATCH:
            num_masked = 0
        if request.num_loaded is not None:
            num_hits = min(num_hits, max(0, request.num_loaded))
        is_repeat = request.is_repeat
        if not is_repeat and request.num_matched is not None:
            # A `get` that finds more than its `match` did belongs to a later request.
            is_repeat = not num_hits or num_masked + num_hits <= request.num_matched
        if not is_repeat:
            if not meter.num_queries:
                self._queried.append(meter)
            meter.num_queries += 1
            meter.num_tokens += max(request.num_tokens, num_keys * meter.source.block_size)
            meter.num_hits += num_hits
            meter.num_masked += num_masked
        names = None
        if specs and len(specs) < instance.num_specs:
            names = [instance.definition.specs[spec][0] for spec in specs]
        record = t.Queried(self._wall_s(), self._epoch, meter.source, request, query_type, num_hits, is_repeat, names)
        self._add(record, 8 * num_keys + num_mask_bytes + len(request.trace_id))

    def write_started(
        self, instance: ListedInstance, request: m.StartPut | m.StartWrite, rows: Records, num_unplaced: int
    ) -> None:
        source, positions = self._source_of(instance), rows["position"].tobytes()
        num_bytes = len(request.keys) + len(positions) + len(request.trace_id)
        if type(request) is m.StartWrite:
            num_bytes += 64 * len(request.spec_groups)
        self._add(t.WriteStarted(self._wall_s(), self._epoch, source, request, positions, num_unplaced), num_bytes)

    def write_ended(
        self,
        instance: ListedInstance,
        write_id: str,
        rows: Records,
        outcome: str,
        request: m.FinishPut | m.FinishWrite | None = None,
    ) -> None:
        source, trace_id = self._source_of(instance), request.trace_id if type(request) is m.FinishWrite else ""
        success = request.success if request and outcome == "finished" else 0
        self._tally.add(metric.WRITES, source.instance_id, outcome)
        record = t.WriteEnded(self._wall_s(), self._epoch, source, trace_id, write_id, rows.tobytes(), success, outcome)
        self._add(record, rows.nbytes + len(trace_id))

    def evicted(self, instance: ListedInstance, keys: Int64Array) -> None:
        source = self._source_of(instance)
        self._tally.add(metric.EVICTED_BLOCKS, source.instance_id, "", len(keys))
        self._add(t.Evicted(self._wall_s(), self._epoch, source, keys.tobytes()), keys.nbytes)

    def removed(self, instance: ListedInstance, keys: Int64Array) -> None:
        self._add(t.Removed(self._wall_s(), self._epoch, self._source_of(instance), keys.tobytes()), keys.nbytes)

    def trimmed(self, instance: ListedInstance, begin_us: int, end_us: int) -> None:
        self._add(t.Trimmed(self._wall_s(), self._epoch, self._source_of(instance), begin_us, end_us))

    def counted(self, counts: m.Counts, pool_node_id: str | None) -> None:
        """A client's counts, or those of the pool on that node."""
        owner = pool_node_id[: metric.NODE_ID_CHARS] if pool_node_id else counts.instance_id[:MAX_NAME_CHARS]
        self._outbox.forward(owner, counts.changes)
        for uid, num_bytes in counts.disk_bytes_by_uid.items():
            if meter := self._by_uid.get(uid):
                num_tokens = num_bytes * meter.source.block_size / meter.source.block_bytes
                self._tally.add(metric.DISK_HIT_TOKENS, meter.source.instance_id, "", num_tokens)

    def take_changes(self) -> bytes:
        add = self._tally.add
        for meter in self._queried[:_METERS_PER_TAKE]:
            name, block_size = meter.source.instance_id, meter.source.block_size
            add(metric.QUERIES, name, "", meter.num_queries)
            add(metric.QUERY_TOKENS, name, "", float(meter.num_tokens))
            add(metric.HIT_TOKENS, name, "cluster", float(meter.num_hits * block_size))
            add(metric.HIT_TOKENS, name, "engine", float(meter.num_masked * block_size))
            meter.num_queries = meter.num_tokens = meter.num_hits = meter.num_masked = 0
        del self._queried[:_METERS_PER_TAKE]
        return self._tally.take()

    def _source_of(self, instance: ListedInstance) -> t.Source:
        meter = self._by_uid.get(instance.uid)
        return self._new_source(instance) if meter is None else meter.source

    def _new_source(self, instance: ListedInstance) -> t.Source:
        definition, claim = instance.definition, self._claims.get(instance.group.name, b"")
        own_id = "" if instance.own_id == definition.instance_id else instance.own_id
        return t.Source(definition.instance_id, definition.block_size, sum(instance.spec_bytes), claim, own_id)
