"""The writes that have started and not yet ended: their ids, their deadlines, and what each kind of end does."""

import math
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvcluster._core import limits, masks
from kvcluster._core.errors import KVClusterError, invalid_argument
from kvcluster._core.records import ROW
from kvcluster._core.types import Records
from kvcluster._index.rows import count_blocks, split_rows
from kvcluster._index.write_rules import SLICE_PARTS
from kvcluster._manager.catalog import ListedInstance
from kvcluster._manager.index import Index
from kvcluster._manager.serving.allocation import drop_rows
from kvcluster._manager.serving.backends import Backend, Backends
from kvcluster._manager.serving.replies import Replies
from kvcluster._manager.serving.write_ids import MAX_ID_CHARS, WriteIds
from kvcluster._manager.tasks import Task, Tasks
from kvcluster._manager.telemetry.recorder import Recorder
from kvcluster._net.interfaces import Channel
from kvcluster._protocol import messages as m

_EMPTY_WRITE_TIMEOUT_S = 10.0
_MAX_ENDED_IDS = 1 << 14
_MAX_EXPIRIES_PER_TICK = 256
_MAX_STARTING = 256
_NO_ROWS = np.empty(0, ROW)


@dataclass(slots=True)
class OpenWrite:
    instance: ListedInstance
    rows: Records
    deadline_s: float
    # The backends as they were at the start. One that has been away since has failed the write.
    backends: Mapping[int, Backend]
    # A put ends with its connection. Any other write has no owner, since another process may finish it.
    owner: Channel | None
    # What else the write's starter needs to answer a repeat of the start.
    grant: Any


class OpenWrites:
    def __init__(self, index: Index, backends: Backends, replies: Replies, recorder: Recorder, tasks: Tasks) -> None:
        self._index, self._backends, self._replies = index, backends, replies
        self._recorder, self._tasks, self._now_s = recorder, tasks, tasks.now_s
        # Long writes that are still being allocated, each with the connection that waits for it.
        self.starting: dict[str, Channel] = {}
        self._open: dict[str, OpenWrite] = {}
        # Writes with nothing to write are often never finished, so the oldest make way.
        self._empty: OrderedDict[str, OpenWrite] = OrderedDict()
        # A copy of a start that arrives late must not open the write again.
        self._ended: OrderedDict[str, None] = OrderedDict()
        self._next_deadline_s = math.inf
        self._done, self.ids = m.Done(), WriteIds()

    def __len__(self) -> int:
        return len(self._open) + len(self.starting)

    def admits_until_s(self, num_writes: int) -> float:
        """Until when `admit` would do nothing but let in this many writes whose ids are not among `ids`."""
        has_room = not self.starting and len(self._open) + num_writes <= limits.MAX_OPEN_WRITES
        return self._next_deadline_s if has_room else 0.0

    def admit(self, channel: Channel, request: m.StartPut | m.StartWrite, instance: ListedInstance) -> OpenWrite | None:
        """Returns the write whose start this repeats, or None if a new one may open. Raises otherwise."""
        if write := self._open.get(request.write_id) or self._empty.get(request.write_id):
            if write.instance.uid != instance.uid:
                raise invalid_argument("the write's id is in use")
            if any(write.backends[pool].is_closed for pool in np.flatnonzero(np.bincount(write.rows["pool"])).tolist()):
                # Its rows' pool numbers no longer mean what they did.
                self.fail(request.write_id)
                raise KVClusterError("a pool or storage was lost during the write")
            if write.owner is not None:
                write.owner = channel
            return write
        if request.write_id in self._ended:
            raise KVClusterError(f"write {request.write_id!r} was cancelled before it could start")
        if len(self._open) >= limits.MAX_OPEN_WRITES:
            raise KVClusterError(f"the cluster is at its limit of {limits.MAX_OPEN_WRITES} open writes")
        if len(self.starting) >= _MAX_STARTING:
            raise KVClusterError(f"the leader is at its limit of {_MAX_STARTING} long writes that are starting")
        if math.isnan(request.timeout_s) or not 0 < len(request.write_id) <= MAX_ID_CHARS:
            raise invalid_argument(f"a write needs a timeout, and an id of at most {MAX_ID_CHARS} characters")
        self.expire()
        return None

    def note_starting(self, channel: Channel, write_id: str, instance: ListedInstance) -> Callable[[], None]:
        """List an admitted write in `starting`. Returns the check that its allocation needs after each pause."""
        self.starting[write_id], backends = channel, self._backends.by_number

        def check() -> None:
            self._index.catalog.with_uid(instance.uid)
            if write_id not in self.starting or self._backends.by_number is not backends:
                raise KVClusterError("the connection closed, or a pool or storage came or went, as the write started")

        return check

    def add(
        self,
        request: m.StartPut | m.StartWrite,
        instance: ListedInstance,
        rows: Records,
        num_unplaced: int,
        owner: Channel | None,
        grant: Any,
        num_declined: int = 0,
    ) -> OpenWrite:
        rows = rows if len(rows) else _NO_ROWS
        timeout_s = min(request.timeout_s, limits.MAX_WRITE_TIMEOUT_S) if len(rows) else _EMPTY_WRITE_TIMEOUT_S
        write = OpenWrite(instance, rows, self._now_s() + timeout_s, self._backends.by_number, owner, grant)
        self._list(request, write, num_unplaced, num_declined)
        if len(rows) or owner is None:
            self.ids.count(request.write_id, 1)
        return write

    def _list(self, request: m.StartPut | m.StartWrite, write: OpenWrite, num_unplaced: int, num_declined: int) -> None:
        self._recorder.write_started(write.instance, request, write.rows, num_unplaced, num_declined)
        if len(write.rows):
            self._open[request.write_id] = write
            self._next_deadline_s = min(self._next_deadline_s, write.deadline_s)
        elif write.owner is None:
            self._empty[request.write_id] = write
            if len(self._empty) > limits.MAX_OPEN_WRITES:
                self.ids.count(self._empty.popitem(last=False)[0], -1)

    def replay_start(
        self, channel: Channel, request: m.StartPut, rows: Records, num_declined: int, started_s: float
    ) -> None:
        """The compiled step has started this put, and has counted its id."""
        instance = self._index.catalog.by_uid[request.uid]
        instance.is_used, deadline_s = True, started_s + min(request.timeout_s, limits.MAX_WRITE_TIMEOUT_S)
        write = OpenWrite(instance, rows, deadline_s, self._backends.by_number, channel, (0, num_declined))
        self._list(request, write, 0, num_declined)

    def replay_finish(self, request: m.FinishPut) -> None:
        """The compiled step has served all of this put, and has replied."""
        write = self._open[request.write_id]
        self._end(request.write_id)
        self._replies.remember(request.call_id, self._done)
        self._recorder.write_ended(write.instance, request.write_id, write.rows, "finished", request)

    def finish_put(self, channel: Channel, request: m.FinishPut) -> None:
        """The pools have stored a put's parts already, so they can be served at once."""
        if not self._replies.is_repeat(request.call_id, channel):
            write, written = self._take(request)
            if len(written) > SLICE_PARTS:
                self._replies.send_after(request.call_id, channel, self._serve_slices(request, write, written))
            else:
                self._serve(channel, request, write, written)

    def finish_write(self, channel: Channel, request: m.FinishWrite) -> None:
        """The backends must first store the parts, so the reply waits for them."""
        if not self._replies.is_repeat(request.call_id, channel):
            write, written = self._take(request)
            if len(written):
                self._replies.send_after(request.call_id, channel, self._commit(request, write, written))
            else:
                self._serve(channel, request, write, written)

    def _take(self, request: m.FinishPut | m.FinishWrite) -> tuple[OpenWrite, Records]:
        """End a write, and drop the parts that were not written. Returns it with the rows of the others."""
        instance = self._index.catalog.named(request.instance_id)
        if not request.write_id:
            raise invalid_argument("write_session_id is empty")
        write = self._open.get(request.write_id) or self._empty.get(request.write_id)
        if write is None or write.instance is not instance or write.deadline_s <= self._now_s():
            raise KVClusterError(f"write {request.write_id!r:.80} is unknown, finished or expired")
        written, failed = _split(write.rows, request.success)
        self._replies.check_room()
        self._end(request.write_id)
        if len(failed):
            self._tasks.start(drop_rows(self._index, instance, failed))
        return write, written

    def _serve(self, channel: Channel, request: m.FinishPut | m.FinishWrite, write: OpenWrite, rows: Records) -> None:
        # No other request is handled in between, so the reply can go first.
        self._replies.send(request.call_id, channel, self._done)
        self._index.serve(write.instance, rows)
        self._recorder.write_ended(write.instance, request.write_id, write.rows, "finished", request)

    def _serve_slices(
        self, request: m.FinishPut | m.FinishWrite, write: OpenWrite, rows: Records, outcome: str = "finished"
    ) -> Task[None]:
        for start in range(0, len(rows), SLICE_PARTS):
            if start:
                yield None
            self._index.serve(write.instance, rows[start : start + SLICE_PARTS])
        self._recorder.write_ended(write.instance, request.write_id, write.rows, outcome, request)

    def _commit(self, request: m.FinishWrite, write: OpenWrite, rows: Records) -> Task[None]:
        instance, num_refused = write.instance, 0
        try:
            for start in range(0, len(rows), SLICE_PARTS):
                missing = yield from self._backends.commit(write.backends, rows[start : start + SLICE_PARTS])
                # Parts that were removed during the write are missing too, but no longer listed.
                num_refused += self._index.drop_generations(instance, missing) if len(missing) else 0
        except KVClusterError:
            yield from drop_rows(self._index, instance, rows)
            self._recorder.write_ended(instance, request.write_id, write.rows, "failed", request)
            raise
        yield from self._serve_slices(request, write, rows, "failed" if num_refused else "finished")
        if num_refused:
            raise KVClusterError(f"a pool had no room for {num_refused} parts of the write")

    def on_close(self, channel: Channel) -> None:
        for write_id in [write_id for write_id, waiting in self.starting.items() if waiting is channel]:
            del self.starting[write_id]
        for write_id in [write_id for write_id, write in self._open.items() if write.owner is channel]:
            self.fail(write_id)

    def expire(self) -> None:
        now_s = self._now_s()
        if now_s >= self._next_deadline_s:
            overdue = [write_id for write_id, write in self._open.items() if write.deadline_s <= now_s]
            for write_id in overdue[:_MAX_EXPIRIES_PER_TICK]:
                self.fail(write_id)
            self._next_deadline_s = min((write.deadline_s for write in self._open.values()), default=math.inf)

    def fail(self, write_id: str) -> None:
        if (write := self._open.get(write_id)) is None:
            return
        self._end(write_id)
        self._tasks.start(drop_rows(self._index, write.instance, write.rows))
        outcome = "expired" if write.deadline_s <= self._now_s() else "abandoned"
        self._recorder.write_ended(write.instance, write_id, write.rows, outcome)

    def _end(self, write_id: str) -> None:
        if self._open.pop(write_id, None) is None:
            del self._empty[write_id]
        self.ids.end(write_id)
        self._ended[write_id] = None
        if len(self._ended) > _MAX_ENDED_IDS:
            self.ids.count(self._ended.popitem(last=False)[0], -1)


def _split(rows: Records, success: masks.PackedMask | None) -> tuple[Records, Records]:
    """The rows that were written, and the others. The mask counts a write's blocks."""
    if success is None:
        return rows, _NO_ROWS
    num_blocks = count_blocks(rows)
    if not (0 <= success <= num_blocks if isinstance(success, int) else len(success) == num_blocks):
        raise invalid_argument(f"success_block must be {num_blocks} bools, or an offset of at most {num_blocks}")
    return split_rows(rows, masks.selected(success, num_blocks))
