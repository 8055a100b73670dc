"""The requests about blocks in shared files."""

import numpy as np

from kvcluster._core.errors import ClientErrorCode, KVClusterError
from kvcluster._core.records import split_by_pool
from kvcluster._core.types import Int64Array
from kvcluster._manager.catalog import ListedInstance
from kvcluster._manager.consensus.lease import Lease
from kvcluster._manager.consensus.state_store import StateStore
from kvcluster._manager.serving.lookups import NOTHING_SKIPPED, inspect, locations_of, look_up
from kvcluster._manager.serving.open_writes import OpenWrites
from kvcluster._manager.serving.removals import Removals
from kvcluster._manager.serving.replies import Replies
from kvcluster._manager.tasks import Task, Tasks
from kvcluster._manager.telemetry.recorder import Recorder
from kvcluster._net.interfaces import Channel
from kvcluster._protocol import messages as m
from kvcluster._tair import messages as f
from kvcluster._tair.leader.index import FileIndex
from kvcluster._tair.leader.storages import Storages
from kvcluster._tair.leader.writes import FileWrites


class Blocks:
    def __init__(
        self,
        index: FileIndex,
        storages: Storages,
        removals: Removals,
        store: StateStore,
        lease: Lease,
        replies: Replies,
        recorder: Recorder,
        tasks: Tasks,
    ) -> None:
        self._index, self._storages, self._removals, self._store = index, storages, removals, store
        self._lease, self._replies, self._recorder, self._now_s = lease, replies, recorder, tasks.now_s
        self._open_writes = OpenWrites(index, storages, replies, recorder, tasks)
        self._writes = FileWrites(index, storages, self._open_writes, store, tasks.wall_s)

    def on_request(self, channel: Channel, wrapped: f.InFiles) -> None:
        request, started_s = wrapped.request, self._now_s()
        match request:
            case m.Query():
                self._replies.send_after(None, channel, self._query(request, started_s))
            case m.StartWrite():
                self._replies.send_after(None, channel, self._start(channel, request, wrapped.min_replicas, started_s))
            case m.FinishWrite():
                self._open_writes.finish_write(channel, request)
                self._recorder.served(request, None, started_s)
            case m.Inspect():
                self._replies.send_after(None, channel, self._inspect(request))
            case m.Remove():
                self._replies.send_after(request.call_id, channel, self._remove(request))
            case m.Trim(instance_id=str(instance_id)):
                self._replies.send_after(request.call_id, channel, self._trim(request, instance_id))
            case m.Trim():
                self._replies.send_after(request.call_id, channel, self.reclaim())

    def _storages_of(self, instance: ListedInstance) -> list[str]:
        return self._store.state.files.storages_of(instance.group.name)

    def _must_prepare(self, instance: ListedInstance) -> bool:
        names = self._storages_of(instance)
        return self._storages.is_awaited(names) or any(name in names for name in self._storages.checked)

    def _prepare(self, request: m.KeysRequest) -> Task[tuple[ListedInstance, Int64Array]]:
        """Wait for the instance's storages to be read, and drop the locations whose files are missing."""
        instance, keys = self._index.target(request)
        if self._must_prepare(instance):
            yield from self._storages.wait_for(self._storages_of(instance))
            # Each round may uncover an older location of the same block.
            while (yield from self._drop_missing(request)):
                pass
            if not self._lease.is_valid():
                raise KVClusterError(
                    "the leader cannot confirm that it still leads", ClientErrorCode.ER_SERVICE_NOT_LEADER
                )
            instance, keys = self._index.target(request)
        return instance, keys

    def _drop_missing(self, request: m.KeysRequest) -> Task[int]:
        instance, keys = self._index.target(request)
        specs = np.arange(instance.num_specs, dtype=np.int32)
        rows = self._index.locate(self._index.find(instance, np.unique(keys)), NOTHING_SKIPPED, specs)
        mounts = ((self._storages.by_number[number], share) for number, share in split_by_pool(rows).items())
        checks = [mount.missing(share) for mount, share in mounts if mount.storage.name in self._storages.checked]
        num_dropped = 0
        for check in checks:
            missing = yield from check
            if len(missing):
                num_dropped += self._index.drop_generations(self._index.target(request)[0], missing)
        return num_dropped

    def _query(self, request: m.Query, started_s: float) -> Task[m.Message]:
        yield from self._prepare(request)
        storages = self._storages
        count, places, hits, _ = yield from look_up(
            self._index, request, lambda: storages.version, describe=storages.places
        )
        reply = m.Count(count=count) if places is None else storages.placed(request.pools_version, count, places, hits)
        self._recorder.served(request, reply, started_s)
        return reply

    def _start(self, channel: Channel, request: m.StartWrite, min_replicas: int, started_s: float) -> Task[m.Message]:
        instance, keys = yield from self._prepare(request)
        reply = yield from self._writes.start(channel, request, instance, keys, min_replicas)
        self._recorder.served(request, reply, started_s)
        return reply

    def _inspect(self, request: m.Inspect) -> Task[m.Message]:
        yield from self._storages.wait_for(self._storages_of(self._index.target(request)[0]))
        places = bytearray()

        def locations(block: int) -> list[m.InspectedLocation]:
            found = locations_of(self._index, self._storages, block)
            for location in found:
                ledger = self._storages.with_id(location.pool_id).ledger
                for index, (spec, slot) in enumerate(location.parts):
                    location.parts[index] = spec, len(places) // f.PLACE.itemsize
                    places.extend(ledger.places[slot].tobytes())
            return found

        inspected = yield from inspect(self._index, request, locations)
        return f.InspectedFiles(encoded_blocks=inspected.encoded_blocks, places=places, storages=self._storages.listed)

    def _remove(self, request: m.Remove) -> Task[None]:
        yield from self._storages.wait_for(self._storages_of(self._index.target(request)[0]))
        yield from self._removals.remove(request)

    def _trim(self, request: m.Trim, instance_id: str) -> Task[None]:
        yield from self._storages.wait_for(self._storages_of(self._index.catalog.named(instance_id)))
        yield from self._removals.trim(request, instance_id)

    def may_have_blocks(self, uid: int) -> bool:
        instance = self._index.catalog.by_uid.get(uid)
        if instance is None or self._index.num_keys(instance):
            return True
        return any(
            self._storages.problem(name) for name in self._storages_of(instance) if name in self._storages.by_name
        )

    def on_tick(self) -> None:
        self._open_writes.expire()
        self._removals.on_tick()

    def reclaim(self) -> Task[None]:
        self._open_writes.expire()
        groups = self._index.catalog.groups
        for name in list(groups):
            while name in groups and self._index.evict_to_watermark(groups[name], self._storages.live_bytes):
                yield None
