"""`MetaService`: each call becomes the request that a `Stub` would send, but about the blocks in shared files."""

import json
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from kvcluster._client.connection.session import Session
from kvcluster._client.stub.registrations import Registrations, finish_request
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
from kvcluster._tair.gateway.locations import FileLocations
from kvcluster._tair.gateway.schema import Proto, enum_name

_Reply = TypeVar("_Reply", bound=m.Message)


class MetaCalls:
    def __init__(self, session: Session) -> None:
        self._registrations, self._session = Registrations(session), session
        # The version of the leader's list of storages, and that list. The leader sends it only when it has changed.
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
        inspect = m.Inspect(mask=_packed(request.block_mask))
        return self._ask(request, caller, inspect, f.InspectedFiles)

    def _count(self, request: Proto, caller: Caller) -> Fields:
        return {"cache_location_len": self._ask(request, caller, _query(request), m.Count)[2].count}

    def _locate(self, request: Proto, caller: Caller) -> Fields:
        mask, known, query = _packed(request.block_mask), self._storages, _query(request)
        query.mask, query.pools_version = mask, known[0]
        instance, keys, reply = self._ask(request, caller, query, f.Placed, set(request.location_spec_names))
        files, places = self._files(instance, known[1], reply), array(reply.places, f.PLACE)
        if reply.hits:
            miss, found = files.of_miss(query.specs or ()), files.at(places, range(len(keys)))
            return {"locations": [each if is_hit else miss for each, is_hit in zip(found, reply.hits, strict=True)]}
        positions = np.flatnonzero(~masks.selected(mask, len(keys))).tolist() if mask else range(len(keys))
        return {"locations": files.at(places, positions[: reply.count])}

    def _start_write(self, request: Proto, caller: Caller) -> Fields:
        write_id, known, groups = self._session.new_write_id(), self._storages, list(request.location_spec_group_names)
        timeout_s = request.write_timeout_seconds
        write = m.StartWrite(write_id=write_id, timeout_s=timeout_s, pools_version=known[0], spec_groups=groups)
        wrap = partial(f.InFiles, min_replicas=max(1, request.min_replica_count))
        instance, keys, reply = self._ask(request, caller, write, f.Placed, wrap=wrap)
        places, is_skipped = array(reply.places, f.PLACE), np.ones(len(keys), np.bool_)
        is_skipped[places["position"]] = False
        mask = masks.simplest_mask(is_skipped)
        return {
            "write_session_id": write_id,
            "block_mask": {"offset": mask} if isinstance(mask, int) else {"bool_masks": {"values": mask}},
            "locations": self._files(instance, known[1], reply).at(places, np.flatnonzero(~is_skipped).tolist()),
        }

    def _finish_write(self, request: Proto, caller: Caller) -> Fields:
        mask = _packed(request.success_blocks) if request.success_blocks.WhichOneof("info") else None
        call_id = self._session.new_call_id()
        finish = finish_request(request.trace_id, request.instance_id, request.write_session_id, mask, call_id)
        self._session.call(f.InFiles(request=finish), m.Done, caller.deadline_s)
        return {}

    def _remove(self, request: Proto, caller: Caller) -> Fields:
        remove = m.Remove(mask=_packed(request.block_mask), call_id=self._session.new_call_id())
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
        spec_names: Collection[str] | None = None,
        wrap: Callable[..., m.Message] = f.InFiles,
    ) -> tuple[m.Registration, Int64Array, _Reply]:
        keys, tokens = np.array(request.block_keys, np.int64), np.array(request.token_ids, np.int64)
        ask = partial(self._registrations.ask, request.trace_id, request.instance_id, keys, tokens)
        return ask(message, reply_type, caller.deadline_s, spec_names, wrap)

    def _files(self, instance: m.Registration, storages: Sequence[Storage], reply: f.Placed) -> FileLocations:
        if reply.storages is not None:
            self._storages = _, storages = reply.storages_version, reply.storages
        return FileLocations(instance.definition, storages)


def _query(request: Proto) -> m.Query:
    return m.Query(query_type=request.query_type, window=request.sw_size, needs_every_spec=False)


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
