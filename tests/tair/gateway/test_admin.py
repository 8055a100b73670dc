"""Storages, groups and instances, over gRPC and HTTP alike."""

import json

import pytest

from kvcluster import QueryType
from tests.harness import blocks_for
from tests.tair.gateway.support import code_of, registration, text_of


def group_with(name, **settings):
    return {"name": name, "storage_candidates": ["nfs_01"], "version": 1} | settings


def test_the_presets(cluster, admin, meta, name):
    spec = {"root_path": f"{cluster.config.shared_files_path}/", "key_count_per_file": 8}
    assert {"global_unique_name": "nfs_01", "nfs": spec} in admin.ok("ListStorage")["storage"]
    assert json.loads(meta.ok("RegisterInstance", **registration(name))["storage_configs"]) == [
        {"type": "file", "is_available": True, "global_unique_name": "nfs_01", "storage_spec": spec}
    ]
    group = admin.ok("GetInstanceGroup", name="default")["instance_group"]
    assert group["storage_candidates"] == ["nfs_01"]
    assert group["quota"] == {
        "capacity": "30000000000",
        "quota_config": [{"storage_type": "ST_NFS", "capacity": "10000000000"}],
    }
    cache, reclaim = group["cache_config"], group["cache_config"]["reclaim_strategy"]
    assert (cache["data_storage_strategy"], cache["meta_indexer_config"]["max_key_count"]) == (
        "CPS_PREFER_3FS",
        "1000000",
    )
    assert (reclaim["trigger_strategy"]["used_percentage"], reclaim["delay_before_delete_ms"]) == (0.8, 1000)


def test_a_group_may_name_a_storage_that_is_added_later(admin, meta, name, tmp_path):
    admin.ok("CreateInstanceGroup", instance_group=group_with(name, storage_candidates=[name]))
    admin.ok("RegisterInstance", **registration(name, group=name))
    assert code_of(meta.call("StartWriteCache", instance_id=name, block_keys=[1])) != "OK"
    storage = {"global_unique_name": name, "dummy": {"root_path": f"{tmp_path}/", "key_count_per_file": 1}}
    admin.ok("AddStorage", storage=storage)
    assert storage in admin.ok("ListStorage")["storage"]
    assert meta.ok("RegisterInstance", **registration(name, group=name))["storage_configs"] == "[]"
    (location,) = meta.write(name, [0x7B])
    assert location["type"] == "ST_DUMMY"
    assert location["location_specs"][0]["uri"].startswith(f"dummy://{name}{tmp_path}/{name}/tp0/7b_")


def test_a_new_client_is_told_of_a_former_candidate_that_has_blocks(admin, meta, name, tmp_path):
    admin.ok("AddStorage", storage={"global_unique_name": name, "nfs": {"root_path": str(tmp_path)}})
    admin.ok("CreateInstanceGroup", instance_group=group_with(name, storage_candidates=[name]))
    meta.ok("RegisterInstance", **registration(name, group=name))
    meta.write(name, [1])
    admin.ok("UpdateInstanceGroup", instance_group=group_with(name, version=2), current_version=1)
    configs = json.loads(meta.ok("RegisterInstance", **registration(name, group=name))["storage_configs"])
    assert meta.count(name, [1]) == 1
    assert [config["global_unique_name"] for config in configs] == ["nfs_01", name]


def test_a_group_passes_on_its_extra_info_and_has_the_preset_quotas(admin, meta, name):
    admin.ok("CreateInstanceGroup", instance_group=group_with(name, extra_info='{"a": 1}'))
    assert meta.ok("RegisterInstance", **registration(name, group=name))["extra_info"] == '{"a": 1}'
    own, preset = (admin.ok("GetInstanceGroup", name=each)["instance_group"] for each in (name, "default"))
    assert own["quota"] == preset["quota"]


@pytest.mark.parametrize(
    "kind", ["local", "threefs", "mooncake", "tair_mem_pool", "vcnsthreefs", "vineyard", "event_report"]
)
def test_other_storage_types_are_refused_by_name(admin, name, kind):
    reply = admin.call("AddStorage", storage={"global_unique_name": name, kind: {"mountpoint": "/3fs"}})
    assert code_of(reply) == "UNSUPPORTED" and kind in text_of(reply)


def test_bad_storages_and_groups(admin, name):
    assert code_of(admin.call("AddStorage", storage={"global_unique_name": name, "newer": {}})) == "UNSUPPORTED"
    relative = {"global_unique_name": name, "nfs": {"root_path": "data"}}
    assert code_of(admin.call("AddStorage", storage=relative)) == "INVALID_ARGUMENT"
    assert code_of(admin.call("CreateInstanceGroup")) == "INVALID_ARGUMENT"
    assert code_of(admin.call("CreateInstanceGroup", instance_group=group_with("default"))) == "DUPLICATE_ENTITY"
    for strategy, code, word in (("CPS_ALWAYS_MOONCAKE", "UNSUPPORTED", "mooncake"), (99, "INVALID_ARGUMENT", "99")):
        group = group_with(name, cache_config={"data_storage_strategy": strategy})
        reply = admin.call("CreateInstanceGroup", instance_group=group)
        assert code_of(reply) == code and word in text_of(reply)
    assert code_of(admin.call("GetInstanceGroup", name=name)) == "INSTANCE_NOT_EXIST"


def test_a_group_is_read_changed_and_written_back_by_version(admin, meta, name):
    quota = {"capacity": "128", "quota_config": [{"storage_type": "ST_TAIRMEMPOOL", "capacity": "5"}]}
    cache = {"data_storage_strategy": 6, "reclaim_strategy": {"trigger_strategy": {"used_percentage": 3.2}}}
    admin.ok("CreateInstanceGroup", instance_group=group_with(name, quota=quota, cache_config=cache, user_data="mine"))
    meta.ok("RegisterInstance", **registration(name, group=name))
    meta.write(name, [1, 2])
    assert code_of(meta.call("StartWriteCache", instance_id=name, block_keys=[3])) == "INTERNAL_ERROR"

    group = admin.ok("GetInstanceGroup", name=name)["instance_group"]
    assert (group["quota"], group["user_data"]) == (quota, "mine")
    assert group["cache_config"]["data_storage_strategy"] == "CPS_PREFER_TAIR_MEMPOOL"
    group["quota"]["capacity"] = "1000"
    assert code_of(admin.call("UpdateInstanceGroup", instance_group=group, current_version=1)) != "OK"
    group["version"] = "2"
    assert code_of(admin.call("UpdateInstanceGroup", instance_group=group, current_version=0)) != "OK"
    admin.ok("UpdateInstanceGroup", instance_group=group, current_version=1)
    assert admin.ok("GetInstanceGroup", name=name)["instance_group"] == group
    assert len(meta.write(name, [3])) == 1


def test_instances_are_listed_and_removed(admin, meta, name):
    def listed(group):
        return [
            info["instance_id"] for info in admin.ok("ListInstanceInfo", instance_group_name=group)["instance_info"]
        ]

    assert listed(name) == []
    admin.ok("CreateInstanceGroup", instance_group=group_with(name))
    admin.ok("RegisterInstance", **registration(name, group=name))
    assert listed(name) == [name] and name in listed("") and name not in listed("default")
    assert admin.ok("GetInstanceInfo", instance_id=name)["instance_info"]["instance_group_name"] == name
    written = meta.write(name, [1, 2])
    admin.ok("RemoveCache", instance_id=name, block_keys=[1])
    assert admin.ok("GetCacheMeta", instance_id=name, block_keys=[2])["locations"] == written[1:]

    assert code_of(admin.call("RemoveInstanceGroup", name=name)) == "INVALID_ARGUMENT"
    assert code_of(admin.call("RemoveInstance", instance_group="default", instance_id=name)) == "INSTANCE_NOT_EXIST"
    assert meta.count(name, [1, 2]) == 1
    admin.ok("RemoveInstance", instance_id=name)
    admin.ok("RegisterInstance", **registration(name, group=name))
    assert meta.count(name, [1, 2]) == 0
    admin.ok("RemoveInstance", instance_group=name, instance_id=name)
    admin.ok("RemoveInstanceGroup", name=name)
    assert code_of(admin.call("GetInstanceGroup", name=name)) == "INSTANCE_NOT_EXIST"


def test_a_spec_may_not_be_named_twice(meta, name):
    assert (
        code_of(meta.call("RegisterInstance", **registration(name, specs=[("a", 1), ("a", 2)]))) == "INVALID_ARGUMENT"
    )


def test_blocks_in_pools_and_in_files_do_not_see_each_other(cluster, meta, name):
    cache = cluster.cache(name)
    assert cache.put([1], blocks_for([1], 4096)).num_stored == 1
    assert meta.count(name, [1]) == 0
    assert "kvcluster://" not in json.dumps(meta.ok("GetCacheMetaDetail", instance_id=name, block_keys=[1]))
    assert len(meta.write(name, [1, 2])) == 2
    assert cluster.stub.get_cache_location_len("", name, QueryType.QT_BATCH_GET, [1, 2])[1] == 1
    meta.ok("RemoveCache", instance_id=name, block_keys=[1])
    meta.ok("TrimCache", instance_id=name, strategy="TS_REMOVE_ALL_CACHE")
    assert cache.match([1]) == 1
