"""Moving parts between a caller's memory and the pools: through a mapping, or over TCP."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from kvcluster._arena.checksum import copy_parts, hash_parts
from kvcluster._arena.lookup import compile_lookup, find_parts, stored_parents
from kvcluster._client.connection.pools import Mapping
from kvcluster._client.connection.session import Session
from kvcluster._client.transfer.buffers import Buffers
from kvcluster._client.transfer.deadline import Deadline
from kvcluster._core.records import GRANTED, ROW, STORED, split_by_pool
from kvcluster._core.types import BoolArray, Int64Array, Records
from kvcluster._net.interfaces import Connection, Spans
from kvcluster._protocol import messages as m
from kvcluster._protocol.frames import ProtocolError
from kvcluster._protocol.messages import array, blob

_Reply = TypeVar("_Reply", bound=m.Message)
# Below this, two more copies cost less than the extra round trip of opening and closing the write.
_INLINE_BYTES = 96 << 10
# Bytes are hashed in pieces of this size, while they are still in the processor's cache.
_PIECE_BYTES = 512 << 10
# A pool with a disk may answer for only some rows. Each further request then carries at most this many.
_MAX_ROWS_PER_REPEAT = 1 << 14
# A smaller share is not given to another thread, because copying it takes less time than waking that thread.
_MIN_BYTES_PER_THREAD = 4 << 20

# What became of a row. A transfer gives None if all are MOVED.
MOVED = 0
# The pool does not have it, or its bytes are wrong or another chain's.
BAD = 1
UNREACHED = 2
Outcomes = NDArray[np.int8] | None


@dataclass
class Traffic:
    """Threads add to these without a lock. That loses nothing as long as no call is made within the `+=`."""

    mapped_bytes: int = 0
    streamed_bytes: int = 0
    num_checksum_failures: int = 0


@dataclass(slots=True)
class Transfer:
    """One call's reads or writes. `spans_of` gives the caller's memory for some rows."""

    session: Session
    pools: dict[int, m.PoolAddress]
    uid: int
    spans_of: Callable[[Records], Spans]
    may_map: Callable[[m.PoolAddress], bool]
    traffic: Traffic
    deadline: Deadline
    # By position, the keys that the parts to read must have been written behind.
    parents: Int64Array | None = None
    problem: str = ""

    def read(self, rows: Records, parents: Int64Array | None = None, max_threads: int = 1) -> Outcomes:
        self.parents = parents
        num_threads = (
            1 if max_threads == 1 else min(max_threads, _total_bytes(rows) // _MIN_BYTES_PER_THREAD, len(rows))
        )
        if num_threads <= 1:
            return self._with_each_pool(self._read_from, rows)
        shares = np.array_split(rows, num_threads)
        results = self.session.network.run_together([functools.partial(self.read, share, parents) for share in shares])
        if all(result is None for result in results):
            return None
        pairs = zip(shares, results, strict=True)
        return np.concatenate([np.zeros(len(share), np.int8) if result is None else result for share, result in pairs])

    def write(self, rows: Records, store: bool) -> Outcomes:
        """With `store`, the parts are finished in their pools. Otherwise that waits for the leader."""
        return self._with_each_pool(functools.partial(self._write_to, store), rows)

    def _with_each_pool(self, move: Callable[[m.PoolAddress, Records], Outcomes], rows: Records) -> Outcomes:
        pools = self.pools
        if len(pools) == 1:
            (pool,) = pools.values()
            return move(pool, rows)
        shares = split_by_pool(rows)
        jobs: list[Callable[[], Outcomes]] = [
            functools.partial(move, pools[number], share) for number, share in shares.items()
        ]
        # Handing a job to another thread takes as long as a small one does.
        is_small = len(jobs) == 1 or (len(jobs) == 2 and _total_bytes(rows) <= _INLINE_BYTES)
        results = [job() for job in jobs] if is_small else self.session.network.run_together(jobs)
        if all(result is None for result in results):
            return None
        outcomes = np.zeros(len(rows), np.int8)
        for number, result in zip(shares, results, strict=True):
            if result is not None:
                outcomes[rows["pool"] == number] = result
        return outcomes

    def _mapping_of(self, pool: m.PoolAddress) -> Mapping | None:
        return self.session.pools.mapping_of(pool) if self.may_map(pool) else None

    def _read_from(self, pool: m.PoolAddress, rows: Records) -> Outcomes:
        mapping = self._mapping_of(pool)
        if mapping is None:
            return self._fetch(pool, rows)
        is_copied = self._copy_from(mapping, rows)
        if is_copied is None:
            return None
        # The part may be on disk, or have moved during the copy. Only the pool can tell.
        return _spread(self._fetch(pool, rows[~is_copied], mapping), ~is_copied)

    def _copy_from(self, mapping: Mapping, rows: Records) -> BoolArray | None:
        """Returns which rows were copied intact, or None if all were."""
        mapping.arena.refresh()
        # The parents are read first, so finding the parts shows that they were read from the same entries.
        if self.parents is not None and not self._have_parents(rows, stored_parents(mapping.arena.entries, rows)).all():
            return np.zeros(len(rows), np.bool_)
        found, checksums, source = find_parts(mapping.arena, rows, STORED)
        present = rows if len(checksums) == len(rows) else rows[found]
        copied = copy_parts(present, self.uid, source, self.spans_of(present))
        num_bytes = _total_bytes(present)
        self.traffic.mapped_bytes += num_bytes
        if present is rows and copied.tobytes() == checksums.tobytes():
            return None
        found[found.copy()] = copied == checksums
        return found

    def _have_parents(self, rows: Records, stored: Int64Array) -> BoolArray:
        """The first key of a call may be that of a block with no parent, whatever the reader expects."""
        assert self.parents is not None
        if len(stored) != len(rows):
            raise ProtocolError(f"it named the parents of {len(stored)} of {len(rows)} parts")
        is_first = (rows["position"] == 0) & (stored == rows["key"])
        have_parents: BoolArray = is_first | (stored == self.parents[rows["position"]])
        return have_parents

    def _fetch(self, pool: m.PoolAddress, rows: Records, mapping: Mapping | None = None) -> Outcomes:
        return self._in_steps(functools.partial(self._fetch_leading, pool, mapping), pool, rows)

    def _in_steps(self, step: Callable[[Records], BoolArray], pool: m.PoolAddress, rows: Records) -> Outcomes:
        """A pool with a disk takes as many leading rows as its memory allows. `step` tells how those went."""
        results: list[BoolArray] = []
        num_done = 0
        try:
            while num_done < len(rows):
                results.append(step(rows[num_done : num_done + _MAX_ROWS_PER_REPEAT] if results else rows))
                num_done += len(results[-1])
        except OSError as error:
            self.problem = f"pool {pool.pool_id} at {pool.address}: {error}"
        if len(results) == 1 and num_done == len(rows) and 0 not in results[0].tobytes():
            return None
        outcomes = np.full(len(rows), UNREACHED, np.int8)
        if results:
            outcomes[:num_done] = np.where(np.concatenate(results), MOVED, BAD)
        return outcomes if outcomes.any() else None

    def _fetch_leading(self, pool: m.PoolAddress, mapping: Mapping | None, rows: Records) -> BoolArray:
        def talk(connection: Connection) -> m.Reading:
            request = m.Read(rows=blob(rows), can_map=mapping is not None)
            reply = self._ask(connection, request, m.Reading)
            found, checksums = _per_row(reply.found, rows), array(reply.checksums, np.uint64)
            if not reply.is_mapped:
                present = rows if len(checksums) == len(rows) else rows[: len(found)][found]
                found[found.copy()] = self._stream(connection.receive_bytes, present) == checksums
                num_bytes = _total_bytes(present)
                self.traffic.streamed_bytes += num_bytes
                num_failures = len(present) - int(np.count_nonzero(found))
                self.traffic.num_checksum_failures += num_failures
                if self.parents is not None:
                    found &= self._have_parents(rows[: len(found)], array(reply.parents, np.int64))
            return reply

        reply = self.session.pools.exchange(pool, talk, self.deadline.at_s)
        found = _per_row(reply.found, rows)
        if mapping is None or not reply.is_mapped:
            return found
        is_copied = self._copy_from(mapping, rows[: len(found)][found])
        # If a part has left memory again, ask for a stream, during which the pool keeps the parts in place.
        return found if is_copied is None else self._fetch_leading(pool, None, rows[: len(found)])

    def _write_to(self, store: bool, pool: m.PoolAddress, rows: Records) -> Outcomes:
        return self._in_steps(functools.partial(self._write_leading, store, pool), pool, rows)

    def _write_leading(self, store: bool, pool: m.PoolAddress, rows: Records) -> BoolArray:
        num_bytes = _total_bytes(rows)
        mapping = None if num_bytes <= _INLINE_BYTES else self._mapping_of(pool)

        def put_inline(connection: Connection) -> BoolArray:
            data = np.empty(num_bytes, np.uint8)
            checksums = copy_parts(rows, self.uid, self.spans_of(rows), np.array([[data.ctypes.data, num_bytes]]))
            request = m.Put(rows=blob(rows), checksums=blob(checksums), data=m.as_blob(data), store=store)
            return _per_row(self._ask(connection, request, m.Accepted).rows, rows)

        def open_and_close(connection: Connection) -> BoolArray:
            mapping_id, mapping_key = (mapping.mapping_id, mapping.arena.mapping_key) if mapping else (0, b"")
            request = m.Open(rows=blob(rows), mapping_id=mapping_id, mapping_key=mapping_key)
            opened = self._ask(connection, request, m.Accepted)
            taken = _per_row(opened.rows, rows)
            accepted = rows[: len(taken)][taken] if 0 in opened.rows else rows[: len(taken)]
            checksums = self._copy_to(mapping, accepted) if mapping else self._stream(connection.send_bytes, accepted)
            closed = self._ask(connection, m.Close(checksums=blob(checksums), store=store), m.Accepted)
            return _per_row(closed.rows, rows)

        talk = put_inline if num_bytes <= _INLINE_BYTES else open_and_close
        accepted = self.session.pools.exchange(pool, talk, self.deadline.at_s)
        if len(accepted) < len(rows):
            num_bytes = _total_bytes(rows[: len(accepted)])
        if mapping is None:
            self.traffic.streamed_bytes += num_bytes
        else:
            self.traffic.mapped_bytes += num_bytes
        return accepted

    def _copy_to(self, mapping: Mapping, rows: Records) -> NDArray[np.uint64]:
        mapping.arena.refresh()
        _, checksums, target = find_parts(mapping.arena, rows, GRANTED)
        if len(checksums) < len(rows):
            # The write has been cancelled, in part at least. Giving up all of it keeps the checksums in step.
            return checksums[:0]
        return copy_parts(rows, self.uid, self.spans_of(rows), target, to_arena=True)

    def _stream(self, move_bytes: Callable[[Spans, float], None], rows: Records) -> NDArray[np.uint64]:
        """Send or receive the rows' bytes, and return their checksums."""
        checksums = [np.empty(0, np.uint64)]
        step = max(1, _PIECE_BYTES // int(rows["num_bytes"][0])) if len(rows) else 1
        for start in range(0, len(rows), step):
            piece = rows[start : start + step]
            spans = self.spans_of(piece)
            move_bytes(spans, self.deadline.at_s)
            self.deadline.note_progress()
            checksums.append(hash_parts(piece, self.uid, spans))
        return np.concatenate(checksums)

    def _ask(self, connection: Connection, request: m.Message, reply_type: type[_Reply]) -> _Reply:
        request.epoch = self.session.finder.epoch
        connection.send(request, self.deadline.at_s)
        reply = connection.receive(self.deadline.at_s)
        if type(reply) is reply_type:
            return reply
        if reply is None:
            raise TimeoutError("no answer")
        raise ProtocolError(reply.text if isinstance(reply, m.Failure) else f"it sent {type(reply).__name__}")


@functools.cache
def compile_kernels() -> None:
    """Compile, or load from numba's cache, what transfers need. On first use it would eat a call's deadline."""
    rows = np.zeros(0, ROW)
    for blocks in (np.zeros((0, 1), np.uint8), ()):
        hash_parts(rows, 0, Buffers(blocks, {"": 1}, 0, 0, writable=False).spans_of(rows))
    compile_lookup()


def _total_bytes(rows: Records) -> int:
    return sum(rows["num_bytes"].tolist())


def _per_row(data: m.Blob, rows: Records) -> BoolArray:
    if not 0 < len(data) <= len(rows):
        raise ProtocolError(f"it answered for {len(data)} of {len(rows)} parts")
    return array(data, np.bool_)


def _spread(outcomes: Outcomes, is_chosen: BoolArray) -> Outcomes:
    """The outcomes of the chosen rows, among others that were all moved."""
    if outcomes is None:
        return None
    spread = np.zeros(len(is_chosen), np.int8)
    spread[is_chosen] = outcomes
    return spread
