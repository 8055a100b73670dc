"""Reading and writing single parts by URI, for callers of the plain `Stub`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kvcluster._client.connection.session import Session
from kvcluster._client.stub.locations import PartUri
from kvcluster._client.transfer.buffers import Buffers
from kvcluster._client.transfer.deadline import Deadline
from kvcluster._client.transfer.exchange import BAD, Outcomes, Traffic
from kvcluster._client.transfer.transfers import Transfer, compile_kernels
from kvcluster._core.errors import ClientErrorCode, KVClusterError
from kvcluster._core.types import Records
from kvcluster._protocol import messages as m
from kvcluster._protocol.messages import blob


def write_part(session: Session, uri: str, data: Any) -> None:
    compile_kernels()
    deadline_s = session.deadline_s()
    part = PartUri.parse(uri)
    buffers = Buffers([data], {"in the URI": part.size}, 0, 1, writable=False)
    if _move(session, part, buffers, lambda transfer, row: transfer.write(row, store=False), deadline_s) is not None:
        raise KVClusterError("the URI's write is finished, expired or cancelled")


def read_part(session: Session, uri: str) -> bytes:
    compile_kernels()
    deadline_s = session.deadline_s()
    part = PartUri.parse(uri)
    data = np.empty((1, part.size), np.uint8)
    if _move(session, part, Buffers(data, {"": part.size}, 0, 1, writable=True), Transfer.read, deadline_s) is not None:
        session.call(m.ReportBad(uid=part.uid, rows=blob(part.row(0))), m.Done, deadline_s)
        raise KVClusterError("the part is no longer at this URI, or is damaged")
    return data.tobytes()


def _move(
    session: Session, part: PartUri, buffers: Buffers, move: Callable[[Transfer, Records], Outcomes], deadline_s: float
) -> Outcomes:
    pools = session.list_pools(deadline_s)
    number = next((number for number, pool in pools.by_number.items() if pool.pool_id == part.pool_id), None)
    if number is None:
        raise KVClusterError(f"pool {part.pool_id} is not serving")

    def spans_of(rows: Records) -> Any:
        rows = rows.copy()
        rows["spec"] = 0
        return buffers.spans_of(rows)

    # With a group's secret the bytes go through the pool, which alone can refuse the URI of another group's part.
    may_map = session.own_group is None
    deadline = Deadline(session.now_s, session.timeout_s, deadline_s)
    transfer = Transfer(session, pools.by_number, part.uid, spans_of, lambda _: may_map, Traffic(), deadline)
    outcomes = move(transfer, part.row(number))
    if outcomes is not None and outcomes[0] != BAD:
        raise KVClusterError(transfer.problem, ClientErrorCode.ER_INVALID_GRPCSTATUS)
    return outcomes
