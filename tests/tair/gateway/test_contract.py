"""The Stub's contract, alike through the Python `Stub` on pools, and through gRPC and HTTP on shared files."""

import json
import re
import time
from contextlib import closing

import pytest

from kvcluster import ClientErrorCode, ModelDeployment, QueryType
from kvcluster._core.types import CacheLocationStatus
from tests.client.support import BATCH, INTERNAL, INVALID, NOT_EXIST, OK, PREFIX, WINDOW, Instance, ok, spec_names
from tests.harness import MODEL, wait_until
from tests.tair.gateway.support import GrpcClient, HttpClient, WireStub

HYBRID = {"full": 64, "mamba": 32}, {"attention": ["full"], "state": ["mamba"], "both": ["full", "mamba"]}


@pytest.fixture(scope="module", params=["stub", "grpc", "http"])
def stub(request, cluster):
    if request.param == "stub":
        yield cluster.stub
    else:
        with closing({"grpc": GrpcClient, "http": HttpClient}[request.param](cluster.gateway.endpoints)) as client:
            yield WireStub(client)


@pytest.fixture
def instance(stub, name):
    return Instance(stub, name)


def test_registration_is_reported_and_may_be_repeated(stub, name):
    model = ModelDeployment(model_name="m", dtype="fp8", use_mla=True, tp_size=2, extra="ü", user_data="first")
    configs = ok(stub.register_instance("", "default", name, 16, *HYBRID[:1], model, HYBRID[1], PREFIX))
    assert json.loads(configs)[0]["is_available"] is True
    other_data = model.model_copy(update={"user_data": "second"})
    assert ok(stub.register_instance("", "default", name, 16, *HYBRID[:1], other_data, HYBRID[1], PREFIX)) == configs
    info = ok(stub.get_instance_info("", name))
    assert (info.instance_group_name, info.instance_id, info.block_size) == ("default", name, 16)
    assert (info.location_spec_infos, info.location_spec_groups) == HYBRID
    assert (info.model_deployment, info.default_query_type) == (model, PREFIX)


def test_a_different_registration_names_each_difference(stub, instance):
    code, _ = stub.register_instance("", "default", instance.name, 8, {"tp0": 1}, MODEL)
    assert code is ClientErrorCode.ER_SERVICE_DUPLICATE_ENTITY
    assert all(word in stub.last_error for word in (instance.name, "block_size", "location_spec_infos"))


@pytest.mark.parametrize(
    ("change", "code", "word"),
    [
        ({0: ""}, INVALID, "group"),
        ({0: "nowhere"}, NOT_EXIST, "nowhere"),
        ({1: ""}, INVALID, "instance_id"),
        ({2: 0}, INVALID, "block_size"),
        ({3: {}}, INVALID, "location_spec_infos"),
        ({3: {"": 1}}, INVALID, "spec name"),
        ({4: ModelDeployment(dtype="bf16")}, INVALID, "model_name"),
        ({4: ModelDeployment(model_name="m")}, INVALID, "dtype"),
    ],
)
def test_bad_registrations(stub, name, change, code, word):
    arguments = dict(enumerate(["default", name, 4, {"tp0": 64}, MODEL])) | change
    assert stub.register_instance("", *arguments.values())[0] is code
    assert word in stub.last_error


@pytest.mark.parametrize(
    ("cached", "returned"), [("HHHHH", "..HHH"), ("HHHH.H", ".HHH.."), ("HH.HH", "....."), ("...", "...")]
)
def test_sliding_window(instance, cached, returned):
    keys = instance.fill(cached)
    assert instance.picture(keys, WINDOW, sw_size=3) == returned
    assert ok(instance.get_cache_location_len(WINDOW, keys, sw_size=3)) == returned.count("H")


@pytest.mark.parametrize(
    ("mask", "returned"),
    [(None, []), (0, []), (1, [1, 2]), ([True, False, False, True, False], [1, 2, 4]), ([True], [1, 2]), (-1, [])],
)
def test_prefix_match(instance, mask, returned):
    keys = instance.fill(".HH.H")
    everything = ok(instance.get_cache_location(BATCH, keys))
    assert ok(instance.get_cache_location(PREFIX, keys, block_mask=mask)) == [everything[key] for key in returned]
    assert ok(instance.get_cache_location_len(PREFIX, keys[1:])) == 2


def test_batch_get_ignores_its_mask_and_names_the_specs_of_a_miss(instance):
    keys = instance.fill("H.H")
    assert instance.picture(keys, block_mask=2) == "H.H"
    assert ok(instance.get_cache_location(BATCH, keys))[1] == [("tp0", ""), ("tp1", "")]
    assert ok(instance.get_cache_location_len(BATCH, keys)) == 2


def test_spec_names_trim_entries_after_matching(instance):
    keys = instance.fill("HH.")
    trimmed = ok(instance.get_cache_location(BATCH, keys, location_spec_names=["tp1", "unknown"]))
    assert [spec_names(location) for location in trimmed] == [["tp1"]] * 3
    assert ok(instance.get_cache_location(PREFIX, keys, location_spec_names=["unknown"])) == [[], []]


def test_keys_cover_all_of_int64(instance):
    keys = [-(2**63), -1, 0, 2**53 + 1, 2**63 - 1]
    written = instance.write(keys).locations
    assert ok(instance.get_cache_location(PREFIX, keys)) == list(written)
    assert [item.block_key for item in ok(instance.get_cache_meta_detail(keys))] == keys
    assert instance.picture([2**53, 2**63 - 2]) == ".."


def test_tokens_become_keys_that_cover_their_prefix(instance):
    assert len(instance.write(None, list(range(1, 10))).locations) == 2
    assert ok(instance.get_cache_location_len(PREFIX, None, [1, 2, 3, 4, 5, 6, 7, 0])) == 1
    assert ok(instance.get_cache_location_len(BATCH, None, [0, 2, 3, 4, 5, 6, 7, 8])) == 0
    assert ok(instance.get_cache_location(PREFIX, None, [1, 2, 3])) == []
    assert ok(instance.get_cache_location_len(PREFIX, [5], [1, 2, 3, 4])) == 0


def test_a_group_can_hash_as_upstream_does(stub, name):
    instance = Instance(stub, name, group="tair")
    instance.write(None, list(range(1, 10)))
    assert instance.picture([455111481605203084, 6902853672176602142]) == "HH"


@pytest.mark.parametrize(
    ("cached", "mask"), [("....", 0), ("HH..", 2), ("HHHH", 4), ("H.H.", [True, False, True, False])]
)
def test_a_write_skips_what_is_there(instance, cached, mask):
    write = ok(instance.start_write_cache(instance.fill(cached)))
    assert (write.block_mask, len(write.locations)) == (mask, cached.count("."))
    assert re.fullmatch("[a-z0-9]{32}", write.write_session_id)


def test_only_the_finished_blocks_serve(instance):
    keys = instance.fill("H...")
    write = ok(instance.start_write_cache(keys))
    assert instance.picture(keys) == "H..."
    assert ok(instance.start_write_cache(keys)).block_mask == 4
    assert instance.finish_write_cache(write.write_session_id, [True, False, True]) is OK
    assert instance.picture(keys) == "HH.H"
    assert ok(instance.get_cache_location(BATCH, [3])) == [write.locations[2]]
    assert instance.finish_write_cache(write.write_session_id, 3) is INTERNAL
    assert len(ok(instance.start_write_cache(keys)).locations) == 1


@pytest.mark.parametrize("wrong_mask", [None, 3, -1, [], [True], [True] * 3])
def test_a_wrong_success_mask_leaves_the_write_open(instance, wrong_mask):
    write = ok(instance.start_write_cache([1, 2]))
    assert instance.finish_write_cache(write.write_session_id, wrong_mask) is INVALID
    assert instance.finish_write_cache(write.write_session_id, 2) is OK


@pytest.mark.parametrize("mask", [0, []])
def test_an_empty_write_can_be_finished(instance, mask):
    write = ok(instance.start_write_cache(instance.fill("H")))
    assert instance.finish_write_cache(write.write_session_id, mask) is OK


def test_an_overdue_write_fails(instance):
    write = ok(instance.start_write_cache([1], write_timeout_seconds=0))
    wait_until(lambda: ok(instance.start_write_cache([1])).locations)
    assert instance.finish_write_cache(write.write_session_id, 1) is INTERNAL


def test_spec_groups_are_written_apart_and_merged_by_queries(stub, name):
    instance = Instance(stub, name, *HYBRID)
    write = instance.write([1, 2], groups=["attention", "both"])
    assert [spec_names(location) for location in write.locations] == [["full"], ["full", "mamba"]]
    assert instance.write([1, 2], groups=["state", "state"]).block_mask == [False, True]
    assert spec_names(ok(instance.get_cache_location(BATCH, [1]))[0]) == ["full", "mamba"]
    assert instance.start_write_cache([3], None, ["unknown"])[0] is INVALID
    assert instance.start_write_cache([3, 4], None, ["both"])[0] is INTERNAL


def test_inspection_shows_every_state(instance):
    before_us = time.time() * 1e6
    written = instance.write([7, 1]).locations
    ok(instance.start_write_cache([2]))
    metas = ok(instance.get_cache_meta([0, 1, 2, 3], block_mask=1))
    assert [json.loads(text)["status"] for text in metas.metas] == ["CLS_SERVING", "CLS_WRITING", "CLS_NOT_FOUND"]
    assert (metas.locations[0], metas.locations[2]) == (written[1], [])

    serving, writing, missing = items = ok(instance.get_cache_meta_detail([0, 1, 2, 3], block_mask=[True]))
    assert [(item.error_code, item.request_index, item.block_key) for item in items] == [(OK, n, n) for n in (1, 2, 3)]
    assert (serving.prev_block_key, serving.properties, writing.prev_block_key) == ("7", {"BP#prev_key": "7"}, "")
    (location,) = serving.locations
    assert (location.location_id, location.location_specs) == (json.loads(metas.metas[0])["id"], written[1])
    assert before_us - 1e6 < location.create_time < time.time() * 1e6 + 1e6
    assert [each.status for each in missing.locations] == [CacheLocationStatus.CLS_NOT_FOUND]


def test_removal_leaves_later_blocks_and_trimming_leaves_the_instance(stub, instance):
    keys = instance.fill("HHHH")
    assert instance.remove_cache([0, 1, 99], block_mask=1) is OK
    assert instance.picture(keys) == "H.HH"
    assert stub.trim_cache(instance_id=instance.name)
    assert instance.picture(keys) == "...."
    assert len(instance.write(keys).locations) == 4


def test_bad_calls(instance):
    assert instance.get_cache_location(QueryType.QT_UNSPECIFIED, [1])[0] is INTERNAL
    assert instance.get_cache_location_len(QueryType.QT_PREFIX_MATCH_WITH_MAMBA, [1])[0] is INTERNAL
    assert instance.get_cache_location(PREFIX, [])[0] is INVALID
    assert instance.start_write_cache([], [])[0] is INVALID
    assert instance.remove_cache([]) is INVALID
    assert [instance.get_cache_location(WINDOW, [1], sw_size=size)[0] for size in (-1, 0, 2)] == [INVALID] * 3
    assert instance.finish_write_cache("", 0) is INVALID
    assert instance.finish_write_cache("x" * 32, 0) is INTERNAL


@pytest.mark.parametrize("unknown", ["unknown", ""])
def test_an_unknown_instance_is_reported_first(stub, unknown):
    assert stub.get_cache_location("", unknown, 0, [])[0] is NOT_EXIST
    assert stub.get_cache_location_len("", unknown, 0, [])[0] is NOT_EXIST
    assert stub.get_cache_meta("", unknown, [])[0] is NOT_EXIST
    assert stub.start_write_cache("", unknown, [])[0] is NOT_EXIST
    assert stub.finish_write_cache("", unknown, "", None) is NOT_EXIST
    assert stub.remove_cache("", unknown, []) is NOT_EXIST
    assert not stub.trim_cache(instance_id=unknown)
    assert stub.get_instance_info("", unknown)[0] is (NOT_EXIST if unknown else INVALID)
    info = ok(stub.get_cluster_info("", unknown))
    assert info.self_node_id == info.leader_node_id == info.leader_endpoint.node_id == "manager-0"


def test_an_instance_that_is_registered_anew_starts_empty(cluster, stub, instance):
    keys = instance.fill("HH")
    cluster.admin.remove_instance(instance.name)
    Instance(cluster.connect(), instance.name, {"other": 128})
    assert ok(instance.get_cache_location(BATCH, keys)) == [[("other", "")]] * 2
