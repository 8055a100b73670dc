"""The conventions of the HTTP protocol's JSON."""

import json
import random

import pytest
from google.protobuf import json_format

from kvcluster._tair.gateway.json_codec import _is_repeated, from_json, to_json
from kvcluster._tair.gateway.schema import ADMIN, META, methods_of
from tests.tair.gateway.support import as_json, code_of, registration

BIG_KEY = 2**63 - 1


@pytest.fixture
def instance_id(http, name):
    http.ok("RegisterInstance", **registration(name, specs=[("tp1", 64), ("tp0", 32)]))
    return name


def test_replies_have_snake_case_enum_names_and_int64_as_text(http, instance_id):
    http.write(instance_id, [BIG_KEY])
    response = http.post("getCacheMetaDetail", json={"instance_id": instance_id, "block_keys": [BIG_KEY]})
    assert response.headers["Content-Type"] == "application/json"
    assert response.json()["header"]["status"] == {"code": "OK", "message": ""}
    (item,) = response.json()["items"]
    assert (item["block_key"], item["request_index"]) == (str(BIG_KEY), 0)
    assert [(each["status"], each["type"], each["spec_size"]) for each in item["locations"]] == [
        ("CLS_SERVING", "ST_NFS", 2)
    ]
    count = http.ok("GetCacheLocationLen", instance_id=instance_id, query_type=2, block_keys=[BIG_KEY])
    assert count["cache_location_len"] == "1"


def test_replies_include_empty_and_zero_fields_also_with_an_error(http, instance_id):
    query = {"instance_id": instance_id, "query_type": 2, "block_keys": [1]}
    assert http.ok("GetCacheLocation", **query)["locations"] == []
    assert http.ok("GetCacheLocationLen", **query)["cache_location_len"] == "0"
    assert http.ok("GetCacheLocation", **query | {"query_type": 1})["locations"] == [
        {"type": "ST_UNSPECIFIED", "spec_size": 2, "location_specs": [{"name": n, "uri": ""} for n in ("tp0", "tp1")]}
    ]
    info = http.ok("GetInstanceInfo", instance_id=instance_id)["instance_info"]
    assert (info["location_spec_groups"], info["default_query_type"]) == ([], "QT_UNSPECIFIED")
    assert (info["model_deployment"]["use_mla"], info["model_deployment"]["tp_size"]) == (False, 0)
    failed = http.call("RegisterInstance")
    assert (code_of(failed), failed["storage_configs"], failed["extra_info"]) == ("INVALID_ARGUMENT", "", "")
    assert failed["header"].keys() == {"status", "request_id", "tracer_result"}
    assert http.call("GetCacheLocation")["locations"] == []


def test_replies_omit_unset_messages_and_members_of_a_oneof(http, instance_id):
    assert http.call("GetInstanceInfo", instance_id="unknown").keys() == {"header", "instance_group"}
    assert "block_mask" not in http.call("StartWriteCache")
    start = {"instance_id": instance_id, "write_timeout_seconds": 30}
    assert http.ok("StartWriteCache", block_keys=[2], **start)["block_mask"] == {"offset": 0}
    assert http.ok("StartWriteCache", block_keys=[1, 2], **start)["block_mask"] == {
        "bool_masks": {"values": [False, True]}
    }


@pytest.mark.parametrize(
    "query",
    [
        {"query_type": "QT_PREFIX_MATCH", "block_keys": [5, BIG_KEY, -BIG_KEY], "block_mask": {"offset": 1}},
        {"queryType": 2, "blockKeys": ["5", str(BIG_KEY), -BIG_KEY], "blockMask": {"boolMasks": {"values": [True]}}},
        {"query_type": "2", "block_keys": [5.0, BIG_KEY, str(-BIG_KEY)], "blockMask": {"offset": "1"}, "sw_size": None},
        {"query_type": 2, "block_keys": [5, BIG_KEY, -BIG_KEY], "block_mask": {"offset": 1, "new": 1}, "new": [{}]},
    ],
)
def test_requests_may_be_written_in_several_ways(http, instance_id, query):
    written = http.write(instance_id, [BIG_KEY, -BIG_KEY])
    # Also: a queried location equals the one that the write returned.
    assert http.ok("GetCacheLocation", instanceId=instance_id, **query)["locations"] == written


def test_an_unknown_enum_name_is_ignored(http, name):
    http.ok("RegisterInstance", **registration(name), default_query_type="QT_OF_THE_FUTURE")
    assert http.ok("GetInstanceInfo", instance_id=name)["instance_info"]["default_query_type"] == "QT_UNSPECIFIED"


def test_the_vllm_connector_s_calls(http, instance_id):
    start = {"instance_id": instance_id, "block_keys": [], "token_ids": list(range(9)), "write_timeout_seconds": 30}
    first, second = http.ok("StartWriteCache", **start), http.ok("StartWriteCache", **start)
    assert (second["locations"], second["block_mask"]) == ([], {"offset": 2})
    for write, mask in ((second, {"offset": 0}), (first, {"values": [True, True]})):
        names = {"instance_id": instance_id, "write_session_id": write["write_session_id"]}
        http.ok("FinishWriteCache", **names, success_blocks={"bool_masks": mask}, locations=write["locations"])
    found = http.ok("GetCacheLocation", **start, query_type="QT_PREFIX_MATCH", block_mask={"offset": 1})
    assert found["locations"] == first["locations"][1:]


@pytest.mark.parametrize(
    ("body", "word"),
    [
        (b"", "truncated"),
        (b'{"trace_id": ', "truncated"),
        (b"[]", "object"),
        (b'{"trace_id": "\xff"}', "utf-8"),
        (b'{"trace_id": "\\ud800 and more"}', "malformed"),
        (b'{"trace_id": 1}', "trace_id"),
        (b'{"block_keys": 1}', "block_keys"),
        (b'{"block_keys": [null]}', "block_keys"),
        (b'{"block_keys": [true]}', "block_keys"),
        (b'{"block_keys": ["x"]}', "block_keys"),
        (b'{"block_keys": [1.5]}', "block_keys"),
        (b'{"block_keys": [9.223372036854775e18]}', "block_keys"),
        (b'{"block_keys": [9223372036854775808]}', "range"),
        (b'{"block_keys": [], "blockKeys": []}', "twice"),
        (b'{"sw_size": 2147483648}', "range"),
        (b'{"query_type": 99999999999999999999}', "range"),
        (b'{"query_type": []}', "query_type"),
        (b'{"block_mask": "all"}', "block_mask"),
        (b'{"block_mask": {"offset": 0, "bool_masks": {}}}', "twice"),
        (b'{"block_mask": {"bool_masks": {"values": [1]}}}', "values"),
        pytest.param(b'{"new": ' + b"[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_body_that_does_not_parse_gets_400_and_an_empty_object(http, body, word):
    response = http.post("getCacheLocation", data=body)
    assert (response.status_code, response.text) == (400, "{}")
    assert word in response.headers["Kvcluster-Error"].lower()


def fill(message, rng):
    for field in message.DESCRIPTOR.fields:
        if rng.random() < 0.3:
            continue
        value = getattr(message, field.name)
        if field.message_type is None and _is_repeated(field):
            value.extend(scalar(field, rng) for _ in range(rng.randrange(3)))
        elif field.message_type is None:
            setattr(message, field.name, scalar(field, rng))
        elif field.message_type.GetOptions().map_entry:
            value["a key"] = "a value"
        elif _is_repeated(field):
            fill(value.add(), rng)
        else:
            value.SetInParent()
            fill(value, rng)
    return message


def scalar(field, rng):
    choices = {
        field.TYPE_STRING: ["", 'a"\\\n', "键😀"],
        field.TYPE_BOOL: [False, True],
        field.TYPE_DOUBLE: [0.0, 0.8, 1e300],
        field.TYPE_ENUM: [0, 1, 2, 77],
        field.TYPE_INT32: [0, -(2**31), 2**31 - 1],
        field.TYPE_INT64: [0, -(2**63), 2**63 - 1],
    }
    return rng.choice(choices[field.type])


def test_every_message_is_read_and_written_as_protobuf_s_own_library_does():
    rng = random.Random(0)
    for method in [*methods_of(META).values(), *methods_of(ADMIN).values()] * 20:
        response, request = fill(method.response_class(), rng), fill(method.request_class(), rng)
        fields = {field.name: value for field, value in response.ListFields()}
        if "locations" in fields:
            fields["locations"] = [*map(as_json, response.locations)]
        assert json.loads(to_json(method.response_class, fields)) == as_json(response)
        for document in (as_json(request), json_format.MessageToDict(request, use_integers_for_enums=True)):
            assert from_json(json.dumps(document).encode(), method.request_class) == request
