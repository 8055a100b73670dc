"""Reading parts from one pool: through a mapping what is in its memory, and otherwise by asking it."""

import functools

import numpy as np
from numpy.typing import NDArray

from kvcluster._arena.checksum import copy_parts, hash_parts
from kvcluster._arena.lookup import find_parts, stored_parents
from kvcluster._client.connection.pools import Mapping
from kvcluster._client.transfer.exchange import (
    BAD,
    MOVED,
    PIECE_BYTES,
    UNREACHED,
    Call,
    Exchange,
    Outcomes,
    checked_answers,
)
from kvcluster._client.transfer.shares import count_threads, cut_copy
from kvcluster._client.transfer.steps import MAX_STEP_BYTES, MAX_STEP_ROWS, leading, total_bytes
from kvcluster._core.records import STORED
from kvcluster._core.types import BoolArray, Int64Array, Records
from kvcluster._net.interfaces import Connection, Spans
from kvcluster._protocol import messages as m
from kvcluster._protocol.frames import ProtocolError
from kvcluster._protocol.messages import array, blob


class PoolRead(Exchange):
    """`parents` has, by position, the keys that the parts must have been written behind.

    Up to `max_threads` threads share the copies from a mapping, and each gets a step's bytes.
    """

    __slots__ = ("_max_threads", "_outcomes", "_parents", "_rows")

    def __init__(
        self, call: Call, pool: m.PoolAddress, rows: Records, parents: Int64Array | None, max_threads: int = 1
    ) -> None:
        super().__init__(call, pool)
        self._rows, self._parents, self._max_threads = rows, parents, max_threads

    def run(self) -> Outcomes:
        rows, mapping = self._rows, self.mapping()
        is_moved = is_mapped = None
        if mapping is not None and self._count_step(rows) < len(rows):
            mapping.arena.refresh()
            is_mapped = find_parts(mapping.arena, rows, STORED).found
        elif mapping is not None and (is_moved := self._copy(mapping, rows)) is None:
            return None
        self._outcomes: NDArray[np.int8] = np.full(len(rows), UNREACHED, np.int8)
        if is_moved is not None:
            self._outcomes[is_moved] = MOVED
        is_asked = self._outcomes != MOVED if is_mapped is None else ~is_mapped
        try:
            self._read_in_order(mapping, np.flatnonzero(() if is_mapped is None else is_mapped), is_asked.nonzero()[0])
        except OSError as error:
            self.record_failure(error)
        return self._outcomes if self._outcomes.any() else None

    def _count_step(self, rows: Records) -> int:
        return leading(rows, self._max_threads * MAX_STEP_BYTES)[0]

    def _read_in_order(self, mapping: Mapping | None, to_copy: Int64Array, to_ask_for: Int64Array) -> None:
        """Each step takes the earliest rows that are left, whichever way they come."""
        while len(to_copy) or len(to_ask_for):
            self.check_time()
            if mapping is None or not len(to_copy) or (len(to_ask_for) and to_ask_for[0] < to_copy[0]):
                to_ask_for = to_ask_for[self._fetch(mapping, to_ask_for[:MAX_STEP_ROWS]) :]
            else:
                count, failed = self._copy_step(mapping, to_copy[:MAX_STEP_ROWS])
                # Such a part may have left memory for the disk meanwhile. Only the pool can tell.
                to_copy, to_ask_for = to_copy[count:], np.union1d(to_ask_for, failed) if len(failed) else to_ask_for
            self.deadline.note_progress()

    def _copy_step(self, mapping: Mapping, indices: Int64Array) -> tuple[int, Int64Array]:
        """Returns how many of these rows it tried, and those that failed."""
        rows = self._rows.take(indices)
        indices = indices[: self._count_step(rows)]
        is_copied = self._copy(mapping, rows[: len(indices)])
        self._outcomes[indices if is_copied is None else indices[is_copied]] = MOVED
        return len(indices), indices[:0] if is_copied is None else indices[~is_copied]

    def _copy(self, mapping: Mapping, rows: Records) -> BoolArray | None:
        """Returns which rows were copied intact, or None if all were."""
        call, arena = self.call, mapping.arena
        arena.refresh()
        # The parents are read first, so finding the parts shows that they were read from the same entries.
        have_parents = None if self._parents is None else self._have_parents(rows, stored_parents(arena.entries, rows))
        found, checksums, source = find_parts(arena, rows, STORED)
        present = rows if len(checksums) == len(rows) else rows[found]
        copied = self._copy_on_threads(present, source, call.spans_of(present))
        num_bytes = leading(present, 1 << 62)[1]
        call.traffic.mapped_bytes += num_bytes
        if present is rows and copied.tobytes() == checksums.tobytes():
            return None if have_parents is None or 0 not in have_parents.tobytes() else have_parents
        found[found.copy()] = copied == checksums
        return found if have_parents is None else found & have_parents

    def _copy_on_threads(self, rows: Records, source: Spans, target: Spans) -> NDArray[np.uint64]:
        """The other threads run only the kernel, which needs no GIL. Returns the checksums."""
        if (num_threads := count_threads(rows, self._max_threads)) == 1:
            return copy_parts(rows, self.call.uid, source, target)
        jobs = [
            functools.partial(copy_parts, share, self.call.uid, sources, targets, num_shares=num_threads)
            for share, sources, targets in cut_copy(rows, source, target, num_threads)
        ]
        return np.concatenate(self.call.session.network.run_together(list(jobs)))

    def _fetch(self, mapping: Mapping | None, indices: Int64Array) -> int:
        """Ask the pool for these rows. Returns how many of the leading ones are settled."""
        rows = self._rows if len(indices) == len(self._rows) else self._rows.take(indices)

        def dialogue(connection: Connection) -> m.Reading:
            request = m.Read(rows=blob(rows), can_map=mapping is not None)
            reply = self.ask(connection, request, m.Reading, self.deadline.at_s)
            if not reply.is_mapped:
                self._receive(connection, reply, rows, indices)
            return reply

        reply = self.talk(dialogue)
        found = array(checked_answers(reply.found, rows), np.bool_)
        if mapping is None or not reply.is_mapped:
            return len(found)
        count = self._count_step(rows[: len(found)])
        indices, found = indices[:count], found[:count]
        self._outcomes[indices[~found]] = BAD
        _, failed = self._copy_step(mapping, indices[found])
        # If a part has left memory again, ask for a stream, during which the pool keeps the parts in place.
        while len(failed):
            failed = failed[self._fetch(None, failed) :]
        return count

    def _receive(self, connection: Connection, reply: m.Reading, rows: Records, indices: Int64Array) -> None:
        """Take the bytes that follow a reply. If they stop coming, the parts that have arrived still count."""
        call, found, expected = (
            self.call,
            array(checked_answers(reply.found, rows), np.bool_),
            array(reply.checksums, np.uint64),
        )
        rows, indices = rows[: len(found)], indices[: len(found)]
        is_usable = found
        if self._parents is not None:
            is_usable = found & self._have_parents(rows, array(reply.parents, np.int64))
        # An attempt on a connection that broke may have settled these, and their buffers are now written again.
        self._outcomes[indices] = np.where(is_usable, UNREACHED, BAD)
        if len(expected) != np.count_nonzero(found):
            raise ProtocolError("it did not send a checksum for each part")
        if len(expected) < len(rows):
            rows, indices, is_usable = rows[found], indices[found], is_usable[found]
        is_intact, num_received = np.zeros(len(rows), np.bool_), 0
        try:
            while num_received < len(rows):
                self.check_time()
                start, stop = num_received, num_received + leading(rows[num_received:], PIECE_BYTES)[0]
                spans = call.spans_of(rows[start:stop])
                try:
                    connection.receive_bytes(spans, self.deadline.at_s)
                finally:
                    # Of a piece that is cut short, the checksums tell which parts are whole.
                    is_intact[start:stop] = hash_parts(rows[start:stop], call.uid, spans) == expected[start:stop]
                num_received = stop
                self.deadline.note_progress()
        finally:
            damaged = indices[:num_received][~is_intact[:num_received]]
            self._outcomes[damaged] = BAD
            self._outcomes[indices[is_intact & is_usable]] = MOVED
            num_bytes, num_failures = total_bytes(rows[:num_received]), len(damaged)
            call.traffic.streamed_bytes += num_bytes
            call.traffic.num_checksum_failures += num_failures

    def _have_parents(self, rows: Records, stored: Int64Array) -> BoolArray:
        """The first key of a call may be that of a block with no parent, whatever the reader expects."""
        assert self._parents is not None
        if len(stored) != len(rows):
            raise ProtocolError(f"it named the parents of {len(stored)} of {len(rows)} parts")
        is_first = (rows["position"] == 0) & (stored == rows["key"])
        have_parents: BoolArray = is_first | (stored == self._parents[rows["position"]])
        return have_parents
