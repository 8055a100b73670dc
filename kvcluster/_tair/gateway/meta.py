"""`MetaService`: each call becomes the request that a `Stub` would send, but about the blocks in shared files."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from kvcluster._client.stub.registrations import trace_label
from kvcluster._client.stub.stub import Stub
from kvcluster._core import masks
from kvcluster._core.definition import check_name
from kvcluster._core.errors import invalid_argument
from kvcluster._core.settings.shared_files import URI_SCHEMES, Storage
from kvcluster._core.types import Int64Array
from kvcluster._protocol import messages as m
from kvcluster._protocol.messages import array
from kvcluster._tair import messages as f
from kvcluster._tair.gateway.calls import Caller, Fields, Handler, unsupported
from kvcluster._tair.gateway.groups import group_of
from kvcluster._tair.gateway.inspection import detail_fields, meta_fields
from kvcluster._tair.gateway.instances import definition_of, info_fields
from kvcluster._tair.gateway.locations import FileLocations, Layout
from kvcluster._tair.gateway.schema import Proto, enum_name

_Reply = TypeVar("_Reply", bound=m.Message)


class MetaCalls:
    def __init__(self, stub: Stub) -> None:
        self._registrations, self._session = stub._registrations, stub._session
        # The leader's storages and their version, which spare it sending them again.
        self._storages: tuple[int, Sequence[Storage]] = (0, [])

    def handlers(self) -> dict[str, Handler]:
        return {
            "RegisterInstance": self._register,
            "GetInstanceInfo": self._describe,
            "GetCacheMeta": lambda request, caller: meta_fields(*self._inspect(request, caller)),
            "GetCacheMetaDetail": lambda request, caller: detail_fields(*self._inspect(request, caller)),
            "GetCacheLocation": self._locate,
            "GetCacheLocationLen": self._count,
            "StartWriteCache": self._start_write,
            "FinishWriteCache": self._finish_write,
            "RemoveCache": self._remove,
            "TrimCache": self._trim,
        }

    def _register(self, request: Proto, caller: Caller) -> Fields:
        definition = definition_of(request)
        instance = self._registrations.register(definition, caller.deadline_s)
        settings = self._session.call(f.KeepInstance(uid=instance.uid), f.InstanceSettings, caller.deadline_s)
        configs = [_storage_config(status) for status in settings.storages if status.storage.kind != "dummy"]
        return {
            "storage_configs": json.dumps(configs, ensure_ascii=False, separators=(",", ":")),
            "extra_info": group_of(definition.group, settings.policy).extra_info,
        }

    def _describe(self, request: Proto, caller: Caller) -> Fields:
        check_name(request.instance_id, "instance_id")
        definition = self._registrations.describe(request.instance_id, caller.deadline_s).definition
        return {"instance_group": definition.group, "instance_info": info_fields(definition)}

    def _inspect(self, request: Proto, caller: Caller) -> tuple[m.Registration, Int64Array, f.InspectedFiles]:
        inspect = m.Inspect(keys=m.NO_BYTES, mask=_packed(request.block_mask))
        return self._ask(request, caller, inspect, f.InspectedFiles)

    def _count(self, request: Proto, caller: Caller) -> Fields:
        query = m.Query(keys=m.NO_BYTES, query_type=request.query_type, window=request.sw_size, needs_every_spec=False)
        return {"cache_location_len": self._ask(request, caller, query, m.Count)[2].count}

    def _locate(self, request: Proto, caller: Caller) -> Fields:
        mask, wanted, known = _packed(request.block_mask), set(request.location_spec_names), self._storages
        query = m.Query(
            keys=m.NO_BYTES,
            query_type=request.query_type,
            mask=mask,
            window=request.sw_size,
            needs_every_spec=False,
            pools_version=known[0],
        )

        def choose_specs(instance: m.Registration) -> None:
            names = enumerate(instance.definition.specs)
            query.specs = [spec for spec, (name, _) in names if not wanted or name in wanted]

        instance, keys, reply = self._ask(request, caller, query, f.Placed, choose_specs)
        layout, places = self._layout(instance, known[1], reply), array(reply.places, f.PLACE)
        if reply.hits:
            hits = array(reply.hits, np.bool_)
            return {"locations": FileLocations(layout, places, np.arange(len(keys)), hits, query.specs or ())}
        positions = np.flatnonzero(~masks.selected(mask, len(keys)))[: reply.count] if mask else np.arange(reply.count)
        return {"locations": FileLocations(layout, places, positions)}

    def _start_write(self, request: Proto, caller: Caller) -> Fields:
        write_id, known, groups = self._session.new_write_id(), self._storages, list(request.location_spec_group_names)
        write = m.StartWrite(
            keys=m.NO_BYTES,
            write_id=write_id,
            timeout_s=request.write_timeout_seconds,
            pools_version=known[0],
            spec_groups=groups,
        )
        wrap = partial(f.InFiles, min_replicas=max(1, request.min_replica_count))
        instance, keys, reply = self._ask(request, caller, write, f.Placed, wrap=wrap)
        places, is_skipped = array(reply.places, f.PLACE), np.ones(len(keys), np.bool_)
        is_skipped[places["position"]] = False
        mask = masks.simplest_mask(is_skipped)
        return {
            "write_session_id": write_id,
            "block_mask": {"offset": mask} if isinstance(mask, int) else {"bool_masks": {"values": mask}},
            "locations": FileLocations(self._layout(instance, known[1], reply), places, np.flatnonzero(~is_skipped)),
        }

    def _finish_write(self, request: Proto, caller: Caller) -> Fields:
        # An absent mask is as invalid as a negative offset, and the leader says so once it has found the write.
        success = _packed(request.success_blocks) if request.success_blocks.WhichOneof("info") else -1
        finish = m.FinishWrite(
            trace_id=trace_label(request.trace_id),
            instance_id=request.instance_id,
            write_id=request.write_session_id,
            success=success,
            call_id=self._session.new_call_id(),
        )
        self._session.call(f.InFiles(request=finish), m.Done, caller.deadline_s)
        return {}

    def _remove(self, request: Proto, caller: Caller) -> Fields:
        remove = m.Remove(keys=m.NO_BYTES, mask=_packed(request.block_mask), call_id=self._session.new_call_id())
        self._ask(request, caller, remove, m.Done)
        return {}

    def _trim(self, request: Proto, caller: Caller) -> Fields:
        self._registrations.describe(request.instance_id, caller.deadline_s)  # An unknown instance is the first error.
        strategy = enum_name(request, "strategy")
        if strategy == "TS_UNSPECIFIED":
            raise invalid_argument("the strategy is unspecified")
        if strategy != "TS_REMOVE_ALL_CACHE":
            raise unsupported(f"the strategy {strategy} is not supported; use TS_REMOVE_ALL_CACHE")
        trim = m.Trim(instance_id=request.instance_id, call_id=self._session.new_call_id())
        self._session.call(f.InFiles(request=trim), m.Done, caller.deadline_s)
        return {}

    def _ask(
        self,
        request: Proto,
        caller: Caller,
        message: m.KeysRequest,
        reply_type: type[_Reply],
        adapt: Callable[[m.Registration], None] | None = None,
        wrap: Callable[..., m.Message] = f.InFiles,
    ) -> tuple[m.Registration, Int64Array, _Reply]:
        keys, tokens = _integers(request.block_keys), _integers(request.token_ids)
        return self._registrations.ask(
            request.trace_id, request.instance_id, keys, tokens, message, reply_type, caller.deadline_s, adapt, wrap
        )

    def _layout(self, instance: m.Registration, storages: Sequence[Storage], reply: f.Placed) -> Layout:
        if reply.storages is not None:
            self._storages = _, storages = reply.storages_version, reply.storages
        return Layout(instance.uid, reply.storages_version, instance.definition, storages)


def _integers(values: Sequence[int]) -> Int64Array | None:
    return np.array(values, np.int64) if values else None


def _packed(mask: Proto) -> masks.PackedMask:
    return masks.pack_mask(mask.offset if mask.HasField("offset") else list(mask.bool_masks.values) or None)


def _storage_config(status: f.StorageStatus) -> Fields:
    storage = status.storage
    return {
        "type": URI_SCHEMES[storage.kind],
        "is_available": not status.problem,
        "global_unique_name": storage.name,
        "storage_spec": {"root_path": storage.root_path, "key_count_per_file": storage.keys_per_file},
    }
