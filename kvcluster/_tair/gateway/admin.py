"""The calls of `AdminService` about storages, groups and instances."""

from kvcluster._client.admin.admin import Admin
from kvcluster._client.connection.session import Session
from kvcluster._core.errors import ClientErrorCode, KVClusterError
from kvcluster._core.settings.config import GroupConfig
from kvcluster._core.settings.shared_files import Storage
from kvcluster._protocol import messages as m
from kvcluster._tair import messages as f
from kvcluster._tair.gateway.calls import Caller, Fields, Handler, unsupported
from kvcluster._tair.gateway.groups import group_of, policy_of
from kvcluster._tair.gateway.instances import info_fields
from kvcluster._tair.gateway.schema import Proto


class AdminCalls:
    def __init__(self, session: Session, meta: dict[str, Handler]) -> None:
        self._session, self._admin, self._meta = session, Admin(session), meta

    def handlers(self) -> dict[str, Handler]:
        return {
            "AddStorage": self._add_storage,
            "ListStorage": self._list_storages,
            "CreateInstanceGroup": self._create_group,
            "UpdateInstanceGroup": self._update_group,
            "GetInstanceGroup": self._get_group,
            "RemoveInstanceGroup": self._remove_group,
            "RegisterInstance": self._register,
            "GetInstanceInfo": self._describe,
            "ListInstanceInfo": self._list_instances,
            "RemoveInstance": self._remove_instance,
            "GetCacheMeta": self._meta["GetCacheMeta"],
            "RemoveCache": self._meta["RemoveCache"],
        }

    def _add_storage(self, request: Proto, caller: Caller) -> Fields:
        config = request.storage
        if (kind := config.WhichOneof("storage_spec")) is None:
            raise unsupported("the storage has no type that the gateway knows; use 'nfs' or 'dummy'")
        # The leader refuses the types that have no such settings.
        spec = getattr(config, kind)
        settings = getattr(spec, "root_path", ""), getattr(spec, "key_count_per_file", 0)
        storage = Storage(config.global_unique_name, kind, *settings)
        return self._do(f.AddStorage(storage=storage, call_id=self._session.new_call_id()), caller)

    def _list_storages(self, _: Proto, caller: Caller) -> Fields:
        listed = self._session.call(f.ListStorages(), f.StorageList, caller.deadline_s)
        return {"storage": [_storage_fields(status.storage) for status in listed.storages]}

    def _create_group(self, request: Proto, caller: Caller) -> Fields:
        group, call_id, key_hash = request.instance_group, self._session.new_call_id(), GroupConfig().key_hash
        create = f.CreateFileGroup(name=group.name, policy=policy_of(group), key_hash=key_hash, call_id=call_id)
        return self._do(create, caller)

    def _update_group(self, request: Proto, caller: Caller) -> Fields:
        group, call_id, version = request.instance_group, self._session.new_call_id(), request.current_version
        update = f.UpdateFileGroup(name=group.name, policy=policy_of(group), current_version=version, call_id=call_id)
        return self._do(update, caller)

    def _get_group(self, request: Proto, caller: Caller) -> Fields:
        group = self._session.call(f.GetFileGroup(name=request.name), f.FileGroup, caller.deadline_s)
        return {"instance_group": group_of(request.name, group.policy)}

    def _remove_group(self, request: Proto, _: Caller) -> Fields:
        self._admin.remove_group(request.name)
        return {}

    def _register(self, request: Proto, caller: Caller) -> Fields:
        self._meta["RegisterInstance"](request, caller)
        return {}

    def _describe(self, request: Proto, caller: Caller) -> Fields:
        return {"instance_info": self._meta["GetInstanceInfo"](request, caller)["instance_info"]}

    def _list_instances(self, request: Proto, caller: Caller) -> Fields:
        name = request.instance_group_name
        groups = [name] if name else [group.name for group in self._admin.status().groups]
        lists = [
            self._session.call(f.ListGroupInstances(group=each), f.GroupInstances, caller.deadline_s) for each in groups
        ]
        return {"instance_info": [info_fields(definition) for listed in lists for definition in listed.definitions]}

    def _remove_instance(self, request: Proto, _: Caller) -> Fields:
        instance_id, group = request.instance_id, request.instance_group
        if group and self._admin.describe(instance_id).definition.group != group:
            text = f"instance {instance_id!r} is not in the group {group!r:.600}"
            raise KVClusterError(text, ClientErrorCode.ER_SERVICE_INSTANCE_NOT_EXIST)
        self._admin.remove_instance(instance_id)
        return {}

    def _do(self, request: m.Message, caller: Caller) -> Fields:
        self._session.call(request, m.Done, caller.deadline_s)
        return {}


def _storage_fields(storage: Storage) -> Fields:
    spec = {"root_path": storage.root_path, "key_count_per_file": storage.keys_per_file}
    return {"global_unique_name": storage.name, storage.kind: spec}
