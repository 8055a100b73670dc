"""Two-phase writes: the open ones, their deadlines, and their end."""

import math
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from kvcluster._core import limits, masks
from kvcluster._core.errors import ClientErrorCode, KVClusterError, invalid_argument
from kvcluster._core.records import NO_POOL, ROW
from kvcluster._core.types import Int32Array, Int64Array, Records
from kvcluster._index.write_rules import (
    NEEDS_ANY_LOCATION,
    NEEDS_EACH_SPEC,
    NEEDS_ONE_LOCATION,
    NO_SPEC_SET,
    UNWRITABLE,
)
from kvcluster._manager.catalog import ListedInstance
from kvcluster._manager.context import Context
from kvcluster._manager.index import Allocation, Index, WriteRequest
from kvcluster._manager.serving.holders import Holder, Holders
from kvcluster._manager.serving.lookups import check_num_parts
from kvcluster._manager.serving.replies import Replies
from kvcluster._manager.tasks import Task
from kvcluster._net.interfaces import Channel
from kvcluster._protocol import messages as m
from kvcluster._protocol.messages import blob

_EMPTY_WRITE_TIMEOUT_S = 10.0
_MAX_ENDED_IDS = 1 << 14
_MAX_EXPIRIES_PER_TICK = 256
_NO_ROWS = np.empty(0, ROW)


@dataclass(slots=True)
class _OpenWrite:
    instance: ListedInstance
    rows: Records
    num_unplaced: int
    deadline_s: float
    # The pools' links at the start: a pool that has been away since has failed the write.
    links: Mapping[int, Holder]
    # A Cache's write ends with its connection. A Stub's may be finished by another process.
    owner: Channel | None


class Writes:
    def __init__(
        self, context: Context, replies: Replies, index: Index | None = None, holders: Holders | None = None
    ) -> None:
        self._context, self._replies = context, replies
        self._index, self._now_s = index or context.index, context.reactor.now_s
        self._links = context.links
        self._holders: Holders = holders or context.links
        self._open: dict[str, _OpenWrite] = {}
        # Writes with nothing to write are often never finished, so the oldest make way.
        self._empty: OrderedDict[str, _OpenWrite] = OrderedDict()
        # A copy of a start that arrives late must not open the write again.
        self._ended: OrderedDict[str, None] = OrderedDict()
        self._next_deadline_s = math.inf
        self._done = m.Done(epoch=context.epoch)

    def __len__(self) -> int:
        return len(self._open)

    def start(self, channel: Channel, request: m.StartWrite, instance: ListedInstance, keys: Int64Array) -> None:
        write = self._open.get(request.write_id) or self._empty.get(request.write_id)
        if write is None:
            self._begin(channel, request, instance, keys)
            return
        if write.instance.uid != instance.uid:
            raise invalid_argument("the write's id is in use")
        if any(write.links[pool].is_closed for pool in set(write.rows["pool"].tolist())):
            # Its rows' pool numbers no longer mean what they did.
            self._fail(request.write_id)
            raise KVClusterError("a pool or storage was lost during the write")
        if write.owner is not None:
            write.owner = channel
        self._reply(channel, request, write.rows, write.num_unplaced)

    def _reply(self, channel: Channel, request: m.StartWrite, rows: Records, num_unplaced: int) -> None:
        links = self._links
        pools = None if request.pools_version == links.version else links.addresses
        channel.send(
            m.Located(
                epoch=self._context.epoch,
                rows=blob(rows),
                pools_version=links.version,
                pools=pools,
                num_unplaced=num_unplaced,
            )
        )

    def _begin(self, channel: Channel, request: m.StartWrite, instance: ListedInstance, keys: Int64Array) -> None:
        if request.write_id in self._ended:
            raise KVClusterError(f"write {request.write_id!r} was cancelled before it could start")
        if len(self._open) >= limits.MAX_OPEN_WRITES:
            raise KVClusterError(f"the cluster is at its limit of {limits.MAX_OPEN_WRITES} open writes")
        if math.isnan(request.timeout_s) or not 0 < len(request.write_id) <= 64:
            raise invalid_argument("a write needs a timeout, and an id of at most 64 characters")
        self.expire()
        is_cache = request.specs is not None
        rows, _, num_unplaced = self._grant(channel, request, instance, self._plan(request, instance, keys))
        timeout_s = min(request.timeout_s, limits.MAX_WRITE_TIMEOUT_S) if len(rows) else _EMPTY_WRITE_TIMEOUT_S
        owner = channel if is_cache else None
        write = _OpenWrite(instance, rows, num_unplaced, self._now_s() + timeout_s, self._holders.by_number, owner)
        self._context.recorder.write_started(instance, request, rows, num_unplaced)
        if len(rows):
            self._open[request.write_id] = write
            self._next_deadline_s = min(self._next_deadline_s, write.deadline_s)
        else:
            write.rows = _NO_ROWS
            if not is_cache:
                self._empty[request.write_id] = write
                if len(self._empty) > limits.MAX_OPEN_WRITES:
                    self._empty.popitem(last=False)

    def _grant(
        self, channel: Channel, request: m.StartWrite, instance: ListedInstance, wanted: WriteRequest
    ) -> Allocation:
        """Allocate the write's parts, and tell its client and their holders."""
        allocation = self._index.allocate(instance, wanted, self._context.reactor.wall_s())
        rows, entries, num_unplaced = allocation
        if num_unplaced and request.specs is None:
            raise self._no_room(instance)
        # The client prepares its bytes meanwhile, and a pool waits for a grant that is behind its writer.
        self._reply(channel, request, rows, num_unplaced)
        if len(rows):
            self._links.flush(rows, entries)
        return allocation

    def _plan(self, request: m.StartWrite, instance: ListedInstance, keys: Int64Array) -> WriteRequest:
        spec_sets, set_of_key = instance.spec_sets, np.zeros(len(keys), np.int32)
        skip_rule, max_parts = NEEDS_ANY_LOCATION, len(keys) * instance.num_specs
        if request.specs is not None:
            specs = instance.spec_numbers(request.specs)
            if len(specs) < instance.num_specs:
                spec_sets = np.zeros((1, instance.num_specs), np.bool_)
                spec_sets[0, specs] = True
            if request.offset > 0:
                set_of_key[: request.offset] = NO_SPEC_SET
            skip_rule = NEEDS_EACH_SPEC
            max_parts = max(0, len(keys) - max(0, request.offset)) * len(specs)
        elif request.spec_groups:
            skip_rule, set_of_key = NEEDS_ONE_LOCATION, self._sets_of(instance, keys, request.spec_groups)
        check_num_parts(max_parts)
        preferred = self._links.number_on_node.get(request.node_id, NO_POOL)
        return WriteRequest(keys, spec_sets, set_of_key, skip_rule, max_parts, preferred, request.specs is not None)

    def _sets_of(self, instance: ListedInstance, keys: Int64Array, names: list[str]) -> Int32Array:
        if len(names) != len(keys):
            raise KVClusterError(f"got {len(names)} location_spec_group_names for {len(keys)} keys")
        if unknown := set(names) - instance.set_of_spec_group.keys() - {""}:
            raise invalid_argument(f"unknown spec group {min(unknown)!r:.600}")
        sets = np.array([instance.set_of_spec_group.get(name, UNWRITABLE) for name in names], np.int32)
        unnamed = self._index.find(instance, keys[sets == UNWRITABLE])
        if not self._index.table.tree.blocks["num_bytes"][unnamed].all():
            raise KVClusterError("a block that must be written has an empty spec group name")
        return sets

    def _no_room(self, instance: ListedInstance) -> KVClusterError:
        if not self._links.serving():
            return KVClusterError("no pool can take the write", ClientErrorCode.ER_SERVICE_INSTANCE_NOT_EXIST)
        return KVClusterError(
            f"no room for the write in group {instance.group.name!r}: it is larger than the quota or the pools, or "
            "the space is pinned, being written or within other groups' quotas"
        )

    def finish(self, channel: Channel, request: m.FinishWrite) -> None:
        call = request.call_id
        if self._replies.is_repeat(call, channel):
            return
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
            self._index.drop_generations(instance, failed)
        if request.is_stored or not len(written):
            # No other request is handled in between, so the reply can go first.
            self._replies.send(call, channel, self._done)
            self._index.serve(instance, written)
            self._context.recorder.write_ended(instance, request.write_id, write.rows, "finished", request)
        else:
            self._replies.send_after(call, channel, self._recorded(self._commit(write, written), write, request))

    def _recorded(self, commit: Task[None], write: _OpenWrite, request: m.FinishWrite) -> Task[None]:
        try:
            yield from commit
        except KVClusterError:
            self._context.recorder.write_ended(write.instance, request.write_id, write.rows, "failed", request)
            raise
        self._context.recorder.write_ended(write.instance, request.write_id, write.rows, "finished", request)

    def _commit(self, write: _OpenWrite, rows: Records) -> Task[None]:
        instance = write.instance
        try:
            missing = yield from self._holders.commit(write.links, rows)
        except KVClusterError:
            self._index.drop_generations(instance, rows)
            raise
        # Parts that were removed during the write are missing too, but no longer listed.
        num_refused = self._index.drop_generations(instance, missing) if len(missing) else 0
        self._index.serve(instance, rows)
        if num_refused:
            raise KVClusterError(f"a pool had no room for {num_refused} parts of the write")

    def on_close(self, channel: Channel) -> None:
        for write_id in [write_id for write_id, write in self._open.items() if write.owner is channel]:
            self._fail(write_id)

    def expire(self) -> None:
        now_s = self._now_s()
        if now_s >= self._next_deadline_s:
            overdue = [write_id for write_id, write in self._open.items() if write.deadline_s <= now_s]
            for write_id in overdue[:_MAX_EXPIRIES_PER_TICK]:
                self._fail(write_id)
            self._next_deadline_s = min((write.deadline_s for write in self._open.values()), default=math.inf)

    def _fail(self, write_id: str) -> None:
        write = self._open[write_id]
        self._end(write_id)
        self._index.drop_generations(write.instance, write.rows)
        outcome = "expired" if write.deadline_s <= self._now_s() else "abandoned"
        self._context.recorder.write_ended(write.instance, write_id, write.rows, outcome)

    def _end(self, write_id: str) -> None:
        if self._open.pop(write_id, None) is None:
            del self._empty[write_id]
        self._ended[write_id] = None
        if len(self._ended) > _MAX_ENDED_IDS:
            self._ended.popitem(last=False)


def _split(rows: Records, success: masks.PackedMask | None) -> tuple[Records, Records]:
    """The rows that were written, and the others. The mask counts a write's blocks."""
    if success is None:
        return rows, _NO_ROWS
    block_of_row = np.diff(rows["position"], prepend=-1).astype(np.bool_).cumsum() - 1
    num_blocks = int(block_of_row[-1]) + 1 if len(rows) else 0
    if not (0 <= success <= num_blocks if isinstance(success, int) else len(success) == num_blocks):
        raise invalid_argument(f"success_block must be {num_blocks} bools, or an offset of at most {num_blocks}")
    is_written = masks.selected(success, num_blocks)[block_of_row]
    return rows[is_written], rows[~is_written]
