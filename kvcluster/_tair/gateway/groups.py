"""The protocol's `InstanceGroup` as a `GroupPolicy`, and back."""

from typing import Any

from kvcluster._core.settings.shared_files import GroupPolicy
from kvcluster._tair.gateway.schema import ADMIN, Proto, enum_name, methods_of

_GroupResponse = methods_of(ADMIN)["GetInstanceGroup"].response_class


def policy_of(group: Proto) -> GroupPolicy:
    """A message that is left out keeps the defaults. Within one, a 0 counts as 0, except as `max_key_count`."""
    cache, reclaim = group.cache_config, group.cache_config.reclaim_strategy
    settings: dict[str, Any] = {}
    if group.HasField("quota"):
        settings["capacity_bytes"] = group.quota.capacity
        settings["capacity_bytes_by_kind"] = {
            enum_name(quota, "storage_type").removeprefix("ST_").lower(): quota.capacity
            for quota in group.quota.quota_config
        }
    if cache.meta_indexer_config.max_key_count:
        settings["max_keys"] = cache.meta_indexer_config.max_key_count
    if cache.data_storage_strategy:
        _, how, kind = enum_name(cache, "data_storage_strategy").split("_", 2)
        settings |= {"preferred_kind": kind.lower(), "is_kind_required": how == "ALWAYS"}
    if cache.HasField("reclaim_strategy"):
        settings["delete_delay_ms"] = reclaim.delay_before_delete_ms
    if reclaim.HasField("trigger_strategy"):
        settings["watermark"] = reclaim.trigger_strategy.used_percentage
    return GroupPolicy(group.version, list(group.storage_candidates), as_given=group.SerializeToString(), **settings)


def group_of(name: str, policy: GroupPolicy) -> Proto:
    """The settings in effect, among whatever else their author sent."""
    group = _GroupResponse().instance_group
    group.MergeFromString(policy.as_given)
    group.name, group.version, group.quota.capacity = name, policy.version, policy.capacity_bytes
    group.storage_candidates[:] = policy.candidates
    group.quota.ClearField("quota_config")
    for kind, capacity_bytes in policy.capacity_bytes_by_kind.items():
        group.quota.quota_config.add(storage_type=f"ST_{kind.upper()}", capacity=capacity_bytes)
    cache, reclaim = group.cache_config, group.cache_config.reclaim_strategy
    strategy = f"CPS_{'ALWAYS' if policy.is_kind_required else 'PREFER'}_{policy.preferred_kind.upper()}"
    cache.MergeFrom(type(cache)(data_storage_strategy=strategy))
    cache.meta_indexer_config.max_key_count = policy.max_keys
    reclaim.delay_before_delete_ms, reclaim.trigger_strategy.used_percentage = policy.delete_delay_ms, policy.watermark
    return group
