"""The three steps of a write, for `Cache.put` and for `begin_put`, `write` and `finish_put`."""

from collections.abc import Iterable

import numpy as np

from kvcluster._client.cache.link import OUTAGE_CODES, Link
from kvcluster._client.cache.meter import Counters, Meter
from kvcluster._client.cache.plans import Owner, Parts, PutPlan, Receipt
from kvcluster._client.transfer.buffers import Buffers
from kvcluster._client.transfer.deadline import Deadline
from kvcluster._client.transfer.transfers import MOVED, Transfer
from kvcluster._core.errors import KVClusterError
from kvcluster._core.records import ROW
from kvcluster._core.types import BoolArray, Int64Array, PutResult, Records
from kvcluster._protocol import messages as m
from kvcluster._protocol.messages import array, blob


class Writer:
    """Each step records its faults, and raises none of them."""

    def __init__(self, link: Link, owner: Owner, meter: Meter, counters: Counters) -> None:
        self._link, self._session, self._owner = link, link.session, owner
        self._meter, self._counters = meter, counters

    def begin(self, keys: Int64Array, offset: int, specs: list[int], timeout_s: float, deadline_s: float) -> PutPlan:
        """Open a write, which the leader drops after `timeout_s` or with this thread's connection."""
        session, num_blocks = self._session, len(keys) - offset
        if not num_blocks:
            return PutPlan(offset, 0, 0, 0, "", Parts(self._owner))
        known, write_id = session.pools.current, session.new_write_id()
        start = m.StartPut(
            keys=blob(keys),
            write_id=write_id,
            timeout_s=timeout_s,
            pools_version=known.version,
            node_id=self._link.node_id,
            specs=specs,
            offset=offset,
        )
        try:
            reply = self._link.call(start, m.Located, deadline_s)
        except KVClusterError as error:
            self._meter.record_fault(error)
            return PutPlan(offset, num_blocks, 0, 0, write_id, Parts(self._owner))
        if reply.num_unplaced:
            self._meter.record_fault("there is no room for all blocks of a put")
        rows = array(reply.rows, ROW)
        parts = Parts(self._owner, start.uid, rows, session.pools.list_for(known, reply).by_number)
        num_wanted = len(rows) if len(specs) == 1 else count_blocks(rows)
        return PutPlan(offset, num_blocks, num_wanted, num_blocks - num_wanted - reply.num_unplaced, write_id, parts)

    def write(self, plan: PutPlan, rows: Records, buffers: Buffers, deadline: Deadline) -> BoolArray | None:
        """Returns which of the rows their pools have stored, or None for all."""
        if not len(rows):
            return None
        link, parts = self._link, plan.parts
        transfer = Transfer(
            link.session, parts.pools, parts.uid, buffers.spans_of, link.may_map, self._counters, deadline
        )
        if (outcomes := transfer.write(rows, store=True)) is None:
            return None
        self._meter.record_fault(transfer.problem or "a pool refused a write, which had expired or been cancelled")
        is_written: BoolArray = outcomes == MOVED
        return is_written

    def write_share(self, plan: PutPlan, indices: Int64Array, buffers: Buffers, deadline: Deadline) -> Receipt:
        """Write some of the plan's rows."""
        rows = plan.parts.rows[indices]
        is_written = self.write(plan, rows, buffers, deadline)
        num_failed = 0 if is_written is None else count_blocks(rows[~is_written])
        receipt = Receipt(count_blocks(rows) - num_failed, num_failed, plan.write_id)
        if len(written := indices if is_written is None else indices[is_written]):
            bits = np.zeros(written[-1] + 1 - written[0], np.bool_)
            bits[written - written[0]] = True
            receipt.first_row, receipt.written_bits = int(written[0]), np.packbits(bits).tobytes()
        return receipt

    def finish_shares(self, plan: PutPlan, receipts: Iterable[Receipt], deadline_s: float) -> PutResult:
        is_written = np.zeros(len(plan.parts.rows), np.bool_)
        for receipt in receipts:
            bits = np.unpackbits(np.frombuffer(receipt.written_bits, np.uint8)).view(np.bool_)
            share = is_written[receipt.first_row : receipt.first_row + len(bits)]
            share |= bits[: len(share)]
        return self.finish(plan, None if is_written.all() else is_written, deadline_s)

    def finish(self, plan: PutPlan, is_written: BoolArray | None, deadline_s: float) -> PutResult:
        """Have the blocks served whose rows are all written, and the others dropped."""
        session, num_stored, success = self._session, plan.num_wanted, None
        if is_written is not None:
            firsts = np.flatnonzero(np.diff(plan.parts.rows["position"], prepend=-1))
            success = np.logical_and.reduceat(is_written, firsts).tobytes()
            num_stored -= success.count(0)
        if plan.num_wanted:
            request = m.FinishPut(
                instance_id=self._link.registered_id,
                write_id=plan.write_id,
                success=success,
                call_id=session.new_call_id(),
            )
            try:
                self._link.call(request, m.Done, deadline_s)
            except KVClusterError as error:
                if error.code in OUTAGE_CODES:
                    session.disconnect_thread()  # That ends the write, if the leader still has it.
                self._meter.record_fault(error)
                num_stored = 0
        return PutResult(num_stored, plan.num_skipped, plan.num_blocks - num_stored - plan.num_skipped)


def count_blocks(rows: Records) -> int:
    """How many blocks these rows, which are in the order of their blocks, belong to."""
    positions = rows["position"]
    return int(np.count_nonzero(positions[1:] != positions[:-1])) + (len(rows) > 0)
