"""`Cache`: blocks in and out, with every fault of the cluster turned into a miss."""

import functools
import logging
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from kvcluster._client.cache.meter import Counters, Meter
from kvcluster._client.connection.pools import PoolList
from kvcluster._client.instances import check_integer, check_text, define_instance
from kvcluster._client.stub.stub import Stub
from kvcluster._client.transfer.buffers import Buffers
from kvcluster._client.transfer.transfers import BAD, MOVED, Outcomes, Transfer, compile_kernels
from kvcluster._core import limits
from kvcluster._core.closing import Closing
from kvcluster._core.definition import check_definition
from kvcluster._core.errors import ClientErrorCode, KVClusterError
from kvcluster._core.keys import as_int64, block_keys, check_num_keys
from kvcluster._core.records import ROW
from kvcluster._core.settings.config import DEFAULT_GROUP
from kvcluster._core.types import Int64Array, Integers, ModelDeployment, PutResult, Records
from kvcluster._protocol import messages as m
from kvcluster._protocol.messages import array, blob

_Reply = TypeVar("_Reply", bound=m.Message)
_FIRST_REGISTRATION_TIMEOUT_S = 2.0
# Once the cluster has failed to answer, only one call in each interval waits for it, and only briefly.
_OUTAGE_RETRY_INTERVAL_S = 0.25
_OUTAGE_TIMEOUT_S = 0.02
# A transfer leaves this share of the call's time for telling the leader how it went.
_REPORTING_SHARE = 0.1
_OUTAGE_CODES = (ClientErrorCode.ER_INVALID_GRPCSTATUS, ClientErrorCode.ER_SERVICE_NOT_LEADER)
# At registration, these are the caller's mistakes and not faults of the cluster.
_MISTAKE_CODES = (ClientErrorCode.ER_SERVICE_DUPLICATE_ENTITY, ClientErrorCode.ER_SERVICE_INSTANCE_NOT_EXIST)
_log = logging.getLogger("kvcluster")


class Cache(Closing):
    """One model's KV blocks in a cluster. docs/cache.md is the guide.

    It can be shared between threads, and pickled. It raises only `ValueError` and `TypeError`, for the caller's own
    mistakes. Any fault of the cluster is a miss or a failed put, and is logged and counted in `counters`.
    """

    _COUNTS_HITS_EARLY = True

    def __init__(
        self,
        stub: Stub,
        instance_id: str,
        block_size: int,
        specs: Mapping[str, int],
        model: ModelDeployment,
        group: str = DEFAULT_GROUP,
        *,
        node_id: str | None = None,
        shared_memory: bool = True,
        timeout_s: float | None = None,
    ) -> None:
        if not isinstance(stub, Stub):
            raise TypeError(f"a Cache needs a Stub, such as kvcluster.connect() returns, got {type(stub).__name__}")
        instance_id = check_text(instance_id, "instance_id")
        self._definition = define_instance(group, instance_id, block_size, specs, model)
        self.call_timeout_s = min(stub.timeout_s, limits.MAX_WRITE_TIMEOUT_S) if timeout_s is None else float(timeout_s)
        try:
            check_definition(self._definition)
        except KVClusterError as error:
            raise ValueError(str(error)) from None
        if not 0 < self.call_timeout_s <= limits.MAX_WRITE_TIMEOUT_S:
            raise ValueError(f"timeout_s must be above 0 and at most {limits.MAX_WRITE_TIMEOUT_S:g}, got {timeout_s}")
        self.instance_id, self.block_size, self.counters = instance_id, self._definition.block_size, Counters()
        self._stub, self._session, self._shared_memory = stub, stub.shared_session, shared_memory
        self._node_id = None if node_id is None else check_text(node_id, "node_id")
        self._spec_bytes = dict(self._definition.specs)
        self.meter = Meter(self._session, instance_id, self.block_size, self.counters, self._COUNTS_HITS_EARLY)
        self._instance: m.Registration | None = None
        # The leader has another id for it if the admin secret joins an instance that a group's secret has registered.
        self._registered_id = instance_id
        self._key_hash = "sha256"
        self._retry_at_s: float | None = None
        compile_kernels()
        try:
            self._register(self._session.now_s() + min(self.call_timeout_s, _FIRST_REGISTRATION_TIMEOUT_S))
        except KVClusterError as error:
            if error.code in _MISTAKE_CODES:
                raise ValueError(str(error)) from None
            _log.warning("instance %r will be registered once the cluster answers: %s", instance_id, error)

    def __reduce__(self) -> tuple[Any, ...]:
        model, group = self._definition.model, self._definition.group
        make = functools.partial(
            Cache, node_id=self._node_id, shared_memory=self._shared_memory, timeout_s=self.call_timeout_s
        )
        return make, (self._stub, self.instance_id, self.block_size, self._spec_bytes, model, group)

    def close(self) -> None:
        """Let go of mappings and connections now, rather than when the `Stub` is collected. Later calls reopen them."""
        self.meter.report()
        self._session.pools.drop_all()
        self._session.disconnect_thread()

    def block_keys(
        self, tokens: Integers, salt: str | bytes | None = None, extra_keys: Mapping[int, bytes] | None = None
    ) -> Int64Array:
        """A key for each full block. `extra_keys` adds bytes, such as an image's hash, at block positions."""
        return block_keys(as_int64(tokens, "tokens"), self.block_size, self._key_hash, salt, extra_keys)

    def match(self, keys: Integers, offset: int = 0, *, num_tokens: int = 0, is_repeat: bool = False) -> int:
        """How many blocks in a row, from `keys[offset]` on, are cached with every spec.

        The caller has the blocks before `offset` itself, so they count as the engine's hits.
        The keywords only make hit rates true: the prompt's length, and whether this request has been counted before.
        """
        offset = check_integer(offset, "offset")
        return self._match(_query(checked_keys(keys, offset), offset, num_tokens, is_repeat))

    def _match(self, query: m.Query) -> int:
        if not query.keys and not query.num_tokens:
            return 0
        started_s = self._session.now_s()
        try:
            num_hits = self._call(query, m.Count, started_s + self.call_timeout_s).count
        except KVClusterError as error:
            self.meter.record_fault(error)
            self.meter.record_timeout(query)
            num_hits = 0
        self.meter.record_match(query, num_hits, started_s)
        return num_hits

    def locate(self, keys: Integers) -> dict[str, int]:
        """How many of the leading hits each Ray node holds, in whole or in part."""
        all_keys, specs = checked_keys(keys, 0, len(self._spec_bytes)), list(range(len(self._spec_bytes)))
        if not len(all_keys):
            return {}
        try:
            pools, rows = self._find(_query(all_keys, 0, 0, is_repeat=True), specs, self._deadline_s())
        except KVClusterError as error:
            self.meter.record_fault(error)
            return {}
        counts = {pool.node_id: _num_blocks(rows[rows["pool"] == number]) for number, pool in pools.by_number.items()}
        return {node_id: count for node_id, count in counts.items() if count}

    def get(
        self,
        keys: Integers,
        out: Any,
        offset: int = 0,
        *,
        parents: Integers | None = None,
        max_threads: int = 1,
        num_tokens: int = 0,
        is_repeat: bool = False,
    ) -> int:
        """Fill `out` with the run of hits that starts at `keys[offset]`, and return its length.

        The buffers behind that run are left as they were, unless a read fails: then their content is undefined.
        `parents` has, for each key, the one before it in its chain. A block that was put behind another is then a miss.
        A large read is shared among up to `max_threads` threads.
        The other keywords are as for `match`. A `get` that follows this `Cache`'s `match` is a repeat by itself.
        """
        all_keys, offset, buffers = self._prepare(keys, out, offset, writable=True)
        if check_integer(max_threads, "max_threads") < 1:
            raise ValueError(f"max_threads must be at least 1, got {max_threads}")
        all_parents = None if parents is None else as_int64(parents, "parents")
        if all_parents is not None and len(all_parents) != len(all_keys):
            raise ValueError(f"parents must have an entry for each of the {len(all_keys)} keys, got {len(all_parents)}")
        query = _query(all_keys, offset, num_tokens, is_repeat)
        if offset == len(all_keys) and not num_tokens:
            return 0
        if not is_repeat:
            self.meter.link_to_match(query, buffers.specs)
        deadline_s = self._deadline_s()
        try:
            pools, rows = self._find(query, buffers.specs, deadline_s)
        except KVClusterError as error:
            self.meter.record_fault(error)
            self.meter.record_timeout(query)
            self.meter.record_get(query, 0, 0, deadline_s - self.call_timeout_s)
            return 0
        num_hits = num_located = len(rows) // len(buffers.specs)
        if num_hits:
            transfer = self._transfer(query.uid, pools, buffers, deadline_s, all_parents)
            if (outcomes := transfer.read(rows, max_threads)) is not None:
                num_hits = int(np.flatnonzero(outcomes)[0]) // len(buffers.specs)
                self._report_failed_reads(transfer, rows, outcomes, deadline_s)
            buffers.write_back(num_hits)
        self.meter.record_get(query, num_located, num_hits, deadline_s - self.call_timeout_s)
        return num_hits

    def put(self, keys: Integers, blocks: Any, offset: int = 0) -> PutResult:
        """Store the blocks of `keys[offset:]` that are not cached yet. Once this returns, any client can get them."""
        all_keys, offset, buffers = self._prepare(keys, blocks, offset, writable=False)
        num_blocks = len(all_keys) - offset
        if not num_blocks:
            return PutResult(0, 0, 0)
        session, deadline_s = self._session, self._deadline_s()
        known, write_id = session.pools.current, session.new_write_id()
        node_id = known.own_node_id if self._node_id is None else self._node_id
        start = m.StartPut(
            keys=blob(all_keys),
            write_id=write_id,
            timeout_s=self.call_timeout_s,
            pools_version=known.version,
            node_id=node_id,
            specs=buffers.specs,
            offset=offset,
        )
        num_skipped = num_stored = 0
        try:
            reply = self._call(start, m.Located, deadline_s)
            rows = array(reply.rows, ROW)
            num_begun = len(rows) if len(buffers.specs) == 1 else _num_blocks(rows)
            num_skipped = num_blocks - num_begun - reply.num_unplaced
            if num_begun:
                transfer = self._transfer(start.uid, session.pools.list_for(known, reply), buffers, deadline_s)
                num_stored = num_begun - self._finish(write_id, transfer, rows, deadline_s)
            if reply.num_unplaced:
                self.meter.record_fault("there is no room for all blocks of a put")
        except BaseException as error:
            session.disconnect_thread()
            if not isinstance(error, KVClusterError):
                raise
            self.meter.record_fault(error)
        result = PutResult(num_stored, num_skipped, num_blocks - num_stored - num_skipped)
        self.meter.record_put(result, deadline_s - self.call_timeout_s)
        return result

    def pin(self, keys: Integers, ttl_s: float) -> bool:
        """Keep a prefix from eviction for a time, whether it is cached now or later. False if that was refused."""
        if not 0 < ttl_s <= limits.MAX_PIN_TTL_S:
            raise ValueError(f"ttl_s must be above 0 and at most {limits.MAX_PIN_TTL_S:g}, got {ttl_s}")
        return self._set_pin(keys, float(ttl_s))

    def unpin(self, keys: Integers) -> bool:
        """End the pin of the same prefix. False if the cluster could not be told."""
        return self._set_pin(keys, 0.0)

    def _set_pin(self, keys: Integers, ttl_s: float) -> bool:
        all_keys = checked_keys(keys)
        try:
            if len(all_keys):
                self._call(m.Pin(keys=blob(all_keys), ttl_s=ttl_s), m.Done, self._deadline_s())
        except KVClusterError as error:
            self.meter.record_fault(error)
            return False
        return True

    def _prepare(self, keys: Integers, given: Any, offset: int, writable: bool) -> tuple[Int64Array, int, Buffers]:
        offset = check_integer(offset, "offset")
        all_keys = checked_keys(keys, offset, len(given) if isinstance(given, dict) else 1)
        return all_keys, offset, Buffers(given, self._spec_bytes, offset, len(all_keys) - offset, writable)

    def _find(self, query: m.Query, specs: list[int], deadline_s: float) -> tuple[PoolList, Records]:
        known = self._session.pools.current
        query.specs, query.pools_version = specs, known.version
        reply = self._call(query, m.Located, deadline_s)
        return self._session.pools.list_for(known, reply), array(reply.rows, ROW)

    def _finish(self, write_id: str, transfer: Transfer, rows: Records, deadline_s: float) -> int:
        """Write the rows and end the write. Returns how many blocks failed."""
        success, outcomes = None, transfer.write(rows, store=True)
        if outcomes is not None:
            self.meter.record_fault(transfer.problem or "a pool refused a write, which had expired or been cancelled")
            positions = rows["position"]
            success = (~np.isin(np.unique(positions), positions[outcomes != MOVED])).tobytes()
        request = m.FinishPut(
            instance_id=self._registered_id, write_id=write_id, success=success, call_id=self._session.new_call_id()
        )
        self._session.call(request, m.Done, deadline_s)
        return 0 if success is None else success.count(0)

    def _report_failed_reads(self, transfer: Transfer, rows: Records, outcomes: Outcomes, deadline_s: float) -> None:
        assert outcomes is not None
        self.counters.num_failed_reads += int(np.count_nonzero(outcomes))
        self.meter.record_fault(
            transfer.problem or "a block was evicted in mid-read, or had the wrong checksum or parent"
        )
        if (outcomes == BAD).any():
            try:
                self._session.call(m.ReportBad(uid=transfer.uid, rows=blob(rows[outcomes == BAD])), m.Done, deadline_s)
            except KVClusterError as error:
                _log.debug("could not report failed reads: %s", error)

    def _transfer(
        self, uid: int, pools: PoolList, buffers: Buffers, deadline_s: float, parents: Int64Array | None = None
    ) -> Transfer:
        deadline_s -= _REPORTING_SHARE * self.call_timeout_s
        return Transfer(self._session, pools, uid, buffers.spans_of, self._may_map, self.counters, deadline_s, parents)

    def _may_map(self, pool: m.PoolAddress) -> bool:
        return self._shared_memory and self._node_id in (None, pool.node_id)

    def _deadline_s(self) -> float:
        return self._session.now_s() + self.call_timeout_s

    def _call(self, request: m.KeysRequest, reply_type: type[_Reply], deadline_s: float) -> _Reply:
        """Call the leader. During an outage most calls fail at once, so that the engine does not wait for them."""
        session = self._session
        if self._retry_at_s is not None and not session.finder.is_serving:
            now_s = session.now_s()
            if now_s < self._retry_at_s:
                raise KVClusterError(f"the cluster is not answering ({session.finder.last_problem})")
            self._retry_at_s = now_s + _OUTAGE_RETRY_INTERVAL_S
            deadline_s = min(deadline_s, now_s + _OUTAGE_TIMEOUT_S)
        try:
            reply = self._call_registered(request, reply_type, deadline_s)
        except KVClusterError as error:
            self._retry_at_s = session.now_s() + _OUTAGE_RETRY_INTERVAL_S if error.code in _OUTAGE_CODES else None
            raise
        self._retry_at_s = None
        return reply

    def _call_registered(self, request: m.KeysRequest, reply_type: type[_Reply], deadline_s: float) -> _Reply:
        """Register the instance first if the leader does not know it, as after its expiry or a restart."""
        if (instance := self._instance) is not None:
            try:
                request.uid = instance.uid
                return self._session.call(request, reply_type, deadline_s)
            except KVClusterError as error:
                if error.code is not ClientErrorCode.ER_SERVICE_INSTANCE_NOT_EXIST:
                    raise
                self._instance = None
        request.uid = self._register(deadline_s).uid
        return self._session.call(request, reply_type, deadline_s)

    def _register(self, deadline_s: float) -> m.Registration:
        instance = self._session.call(m.Register(definition=self._definition), m.Registration, deadline_s)
        self._instance, self._key_hash = instance, instance.key_hash
        self._registered_id = self.meter.instance_id = instance.definition.instance_id
        # Mapping now lets the pages be faulted in before the first block arrives.
        for pool in self._session.list_pools(deadline_s).by_number.values():
            if self._may_map(pool):
                self._session.pools.mapping_of(pool)
        return instance


class ConnectorCache(Cache):
    """A `Cache` for an engine that counts each request itself, after its load, as the vLLM connector does.

    Its `match` and `get` calls must be repeats. A block that fails to load is never counted as a hit, so it is not
    taken back as a `failed_load` either.
    """

    _COUNTS_HITS_EARLY = False

    def count_request(self, keys: Int64Array, offset: int, num_loaded: int, num_tokens: int) -> None:
        """Count a request whose engine had `offset` blocks itself, and has loaded `num_loaded` more."""
        query = _query(keys, offset, num_tokens, is_repeat=False)
        query.num_loaded = num_loaded
        self._match(query)


def checked_keys(keys: Integers, offset: int = 0, num_specs: int = 1) -> Int64Array:
    all_keys = as_int64(keys, "keys")
    check_num_keys(len(all_keys))
    if not 0 <= offset <= len(all_keys):
        raise ValueError(f"offset must be from 0 to the number of keys ({len(all_keys)}), got {offset}")
    if (len(all_keys) - offset) * num_specs > limits.MAX_PARTS_PER_CALL:
        raise ValueError(f"a call is limited to {limits.MAX_PARTS_PER_CALL} keys times specs")
    return all_keys


def _query(keys: Int64Array, offset: int, num_tokens: int, is_repeat: bool) -> m.Query:
    if type(num_tokens) is not int:
        num_tokens = check_integer(num_tokens, "num_tokens")
    if not 0 <= num_tokens <= limits.MAX_PROMPT_TOKENS:
        raise ValueError(f"num_tokens must be from 0 to {limits.MAX_PROMPT_TOKENS}, got {num_tokens}")
    return m.Query(keys=blob(keys), num_tokens=num_tokens, mask=offset, is_repeat=bool(is_repeat))


def _num_blocks(rows: Records) -> int:
    return len(set(rows["position"].tolist()))
