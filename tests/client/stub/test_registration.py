import json

import numpy as np
import pytest

from kvcluster import ClientErrorCode, GroupConfig, KVClusterError, ModelDeployment
from kvcluster._core import limits
from tests.client.support import BATCH, INTERNAL, INVALID, NOT_EXIST, OK, PREFIX, Instance, ok, spec_names
from tests.harness import MODEL


def register(stub, name, **changes):
    arguments = {
        "instance_group": "default",
        "instance_id": name,
        "block_size": 4,
        "location_spec_infos": {"b": 64, "a": 128},
        "model_deployment": MODEL,
        "location_spec_groups": {"y": ["a", "b"], "x": ["a"]},
        "default_query_type": PREFIX,
    }
    return stub.register_instance("", **arguments | changes)


def model(**changes):
    return {"model_deployment": MODEL.model_copy(update=changes)}


def test_an_instance_is_reported_as_registered_with_sorted_names(cluster, stub, name):
    (storage,) = json.loads(ok(register(stub, name)))
    assert storage.keys() == {"type", "is_available", "global_unique_name", "storage_spec"}
    info = ok(cluster.connect().get_instance_info("", name))
    assert (info.instance_id, info.instance_group_name, info.quota_group_name) == (name, "default", "default")
    assert (info.block_size, info.model_deployment, info.default_query_type) == (4, MODEL, PREFIX)
    assert list(info.location_spec_infos.items()) == [("a", 128), ("b", 64)]
    assert list(info.location_spec_groups.items()) == [("x", ["a"]), ("y", ["a", "b"])]


def test_registering_again_changes_nothing(stub, name):
    configs = ok(register(stub, name, **model(user_data="first")))
    write = ok(stub.start_write_cache("", name, [1]))
    assert stub.finish_write_cache("", name, write.write_session_id, 1) is OK
    assert ok(register(stub, name, location_spec_infos={"a": 128, "b": 64}, **model(user_data="second"))) == configs
    assert ok(stub.get_instance_info("", name)).model_deployment.user_data == "first"
    assert ok(stub.get_cache_location("", name, BATCH, [1])) == write.locations


DIFFERENCES = {
    "instance_group_name": {"instance_group": "tair"},
    "block_size": {"block_size": 8},
    "location_spec_infos": {"location_spec_infos": {"a": 128, "b": 65}},
    "model_deployment": model(tp_size=2),
    "location_spec_groups": {"location_spec_groups": None},
    "default_query_type": {"default_query_type": BATCH},
}


@pytest.mark.parametrize("fields", [*([field] for field in DIFFERENCES), list(DIFFERENCES)])
def test_a_mismatch_names_the_instance_and_each_differing_field(stub, name, fields):
    ok(register(stub, name))
    changes = {argument: value for field in fields for argument, value in DIFFERENCES[field].items()}
    assert register(stub, name, **changes) == (ClientErrorCode.ER_SERVICE_DUPLICATE_ENTITY, "")
    assert name in stub.last_error
    assert [field for field in DIFFERENCES if field in stub.last_error] == fields


def test_each_model_field_but_user_data_is_identity(stub, name):
    ok(register(stub, name))
    for field in ModelDeployment.model_fields.keys() - {"user_data"}:
        other = {str: "other", int: 7, bool: True}[type(getattr(MODEL, field))]
        assert register(stub, name, **model(**{field: other}))[0] is ClientErrorCode.ER_SERVICE_DUPLICATE_ENTITY
        assert field in stub.last_error


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"instance_id": ""}, "instance_id"),
        ({"instance_id": "x" * (limits.MAX_NAME_CHARS + 1)}, "instance_id"),
        ({"instance_id": "\udc80"}, "instance_id"),
        ({"instance_id": b"x"}, "instance_id"),
        ({"instance_group": ""}, "instance_group"),
        ({"block_size": 0}, "block_size"),
        ({"block_size": -1}, "block_size"),
        ({"block_size": 4.0}, "block_size"),
        (model(model_name=""), "model_name"),
        (model(dtype=""), "dtype"),
        (model(tp_size=2**70), "tp_size"),
        (model(extra="x" * limits.MAX_INSTANCE_BYTES), "limited"),
        ({"model_deployment": None}, "model_deployment"),
        ({"location_spec_infos": {}}, "location_spec_infos"),
        ({"location_spec_infos": {"": 1}}, "spec name"),
        ({"location_spec_infos": {"a": 0, "b": 1}}, "'a'"),
        ({"location_spec_infos": {"a": limits.MAX_SPEC_BYTES + 1, "b": 1}}, "'a'"),
        ({"location_spec_infos": [("a", 1)]}, "specs"),
        ({"location_spec_groups": {"x": ["c"]}}, "'x'"),
        ({"location_spec_groups": {"x": "ab"}}, "'x'"),
        ({"default_query_type": 9}, "query type"),
    ],
)
def test_an_invalid_registration_names_the_cause(stub, name, changes, cause):
    assert register(stub, name, **changes) == (INVALID, "")
    assert cause in stub.last_error
    assert stub.get_instance_info("", name) == (NOT_EXIST, None)


def test_an_unknown_group_is_named(stub, name):
    assert register(stub, name, instance_group="nowhere") == (NOT_EXIST, "")
    assert "nowhere" in stub.last_error


def test_instance_info_needs_an_id(stub):
    assert stub.get_instance_info("", "") == (INVALID, None)


def test_numpy_scalars_are_taken_as_text_and_numbers(stub, name):
    text = np.str_
    instance = Instance(stub, text(name), {text("a"): np.int32(64)}, {text("x"): np.array(["a"])}, group=text("tair"))
    assert len(instance.write([1, 2], groups=np.array(["x", "x"])).locations) == 2


def test_spec_names_that_differ_only_by_a_nul_are_two_specs(stub, name):
    instance = Instance(stub, name, {"a": 64, "a\0": 64}, {"x": ["a"]})
    assert spec_names(instance.write([1], groups=["x"]).locations[0]) == ["a"]


def test_a_removed_instance_takes_its_blocks_and_writes_along(cluster, stub, name, instance):
    instance.write([1])
    write = ok(instance.start_write_cache([2]))
    cluster.admin.remove_instance(name)
    assert instance.get_cache_location_len(BATCH, [1]) == (NOT_EXIST, 0)
    assert name in stub.last_error
    Instance(cluster.connect(), name)
    assert instance.finish_write_cache(write.write_session_id, 1) is INTERNAL
    assert instance.picture([1, 2]) == ".."


def test_a_stub_notices_that_an_id_has_a_new_definition(cluster, name, instance):
    instance.write([], range(8))
    cluster.admin.remove_instance(name)
    Instance(cluster.connect(), name, {"new": 64}, block_size=2).write([], range(8))
    assert [spec_names(each) for each in ok(instance.get_cache_location(PREFIX, [], range(8)))] == [["new"]] * 4


def test_a_group_with_instances_keeps_its_existence_and_its_hash(cluster, stub, name):
    cluster.admin.set_group(name, GroupConfig())
    Instance(stub, name, group=name)
    with pytest.raises(KVClusterError, match="still has 1 instances"):
        cluster.admin.remove_group(name)
    with pytest.raises(KVClusterError, match="key_hash cannot change"):
        cluster.admin.set_group(name, GroupConfig(key_hash="tair"))
    cluster.admin.remove_instance(name)
    cluster.admin.remove_group(name)
    assert register(stub, name, instance_group=name)[0] is NOT_EXIST


def test_quotas_beyond_the_capacity_are_reported(cluster, name):
    cluster.admin.set_group(name, GroupConfig(quota_bytes="1TiB"))
    assert any("quotas add up" in warning for warning in cluster.status().warnings)
    cluster.admin.remove_group(name)
    assert cluster.status().warnings == []
