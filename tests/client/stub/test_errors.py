"""Connections, and the error codes that all methods share."""

import inspect
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvcluster import ClientErrorCode, Stub
from kvcluster._client.stub.stub import STUB_METHODS
from kvcluster._protocol import messages as m
from tests.client.support import BATCH, INTERNAL, INVALID, NOT_EXIST, OK, Instance, ok
from tests.harness import MODEL, LocalCluster, wait_until
from tests.net.support import serving

ARGUMENTS = {
    "add_connection": "address connection_timeout",
    "remove_all_connections": "",
    "register_instance": "trace_id instance_group instance_id block_size location_spec_infos model_deployment "
    "location_spec_groups default_query_type",
    "get_instance_info": "trace_id instance_id",
    "get_cache_meta": "trace_id instance_id keys tokens block_mask detail_level",
    "get_cache_meta_detail": "trace_id instance_id keys tokens block_mask detail_level",
    "get_cache_location": "trace_id instance_id query_type keys tokens block_mask sw_size location_spec_names",
    "get_cache_location_len": "trace_id instance_id query_type keys tokens sw_size",
    "start_write_cache": "trace_id instance_id keys tokens location_spec_group_names write_timeout_seconds",
    "finish_write_cache": "trace_id instance_id write_session_id success_block locations",
    "remove_cache": "trace_id instance_id keys tokens block_mask",
    "trim_cache": "",
    "get_cluster_info": "trace_id instance_id",
}


def assert_key_calls_fail(stub, name, keys, code):
    assert stub.get_cache_meta("", name, keys) == (code, ([], []))
    assert stub.get_cache_meta_detail("", name, keys) == (code, [])
    assert stub.get_cache_location("", name, BATCH, keys) == (code, [])
    assert stub.get_cache_location_len("", name, BATCH, keys) == (code, 0)
    assert stub.start_write_cache("", name, keys) == (code, ("", [], []))
    assert stub.remove_cache("", name, keys) is code


def assert_leader_calls_fail(stub, code):
    assert_key_calls_fail(stub, "name", [1], code)
    assert stub.register_instance("", "default", "name", 4, {"kv": 1}, MODEL) == (code, "")
    assert stub.get_instance_info("", "name") == (code, None)
    assert stub.finish_write_cache("", "name", "id", 0) is code
    assert stub.trim_cache() is False


@pytest.fixture
def dead_address():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{unused.getsockname()[1]}"


def test_the_methods_have_upstreams_arguments_in_order():
    assert list(ARGUMENTS) == list(STUB_METHODS)
    for method, names in ARGUMENTS.items():
        parameters = inspect.signature(getattr(Stub(), method)).parameters.values()
        assert [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY] == names.split()


def test_the_codes_have_upstreams_numbers():
    names = "NO_STATUS INTERNAL_ERROR UNSUPPORTED INVALID_ARGUMENT DUPLICATE_ENTITY INSTANCE_NOT_EXIST NOT_LEADER"
    expected = {"ER_OK": 0, "ER_INVALID_STUB": 1, "ER_INVALID_GRPCSTATUS": 2, "ER_CONNECT_FAIL": 9}
    expected |= {f"ER_SERVICE_{name}": number for number, name in enumerate(names.split(), 50)}
    assert {code.name: code.value for code in ClientErrorCode} == expected


def test_a_stub_works_only_while_it_has_a_connection(cluster, name, dead_address):
    stub = Stub(secret=cluster.run.secret, timeout_s=20)
    for address in (dead_address, "no-port", ""):
        assert stub.add_connection(address, 100) is ClientErrorCode.ER_CONNECT_FAIL
    for timeout_ms in (20_000, float("inf")):
        assert_leader_calls_fail(stub, ClientErrorCode.ER_INVALID_STUB)
        assert stub.get_cluster_info() == (ClientErrorCode.ER_INVALID_STUB, None)
        assert stub.add_connection(cluster.addresses[0], timeout_ms) is OK
        assert Instance(stub, name).picture([1]) == "."
        assert stub.remove_all_connections() is None


def test_a_dead_address_is_a_transport_failure(dead_address):
    assert_leader_calls_fail(Stub([dead_address], "secret", timeout_s=0.02), ClientErrorCode.ER_INVALID_GRPCSTATUS)


@pytest.mark.parametrize(
    ("reply", "code"),
    [
        (m.Done(epoch=1), ClientErrorCode.ER_SERVICE_NO_STATUS),
        (m.Failure(epoch=1, code=100, text="a code of a later release"), INTERNAL),
        (m.Failure(epoch=1, code=52, text="unsupported"), ClientErrorCode.ER_SERVICE_UNSUPPORTED),
    ],
)
def test_unexpected_replies_have_codes(reply, code):
    leading = m.LeaderInfo(epoch=1, run_id="run", name="me", leader="me", managers=[], is_serving=True)
    with serving(lambda request: leading if isinstance(request, m.FindLeader) else reply) as address:
        assert Stub([address], "secret", timeout_s=20).get_instance_info("", "name") == (code, None)


def test_without_a_leader_only_cluster_info_is_answered():
    with serving(
        lambda _: m.LeaderInfo(
            epoch=1,
            run_id="run",
            name="me",
            leader="",
            managers=[],
            is_serving=False,
            reason="this manager is a standby",
        )
    ) as address:
        stub = Stub([address], "secret", timeout_s=20)
        assert ok(stub.get_cluster_info("", "unknown")) == ("me", "", None)
        stub.timeout_s = 0.05
        wait_until(lambda: stub.remove_cache("", "name", [1]) is ClientErrorCode.ER_SERVICE_NOT_LEADER)
        assert "standby" in stub.last_error


def test_a_stub_that_knows_only_a_standby_follows_the_leader():
    with LocalCluster(num_managers=2) as cluster:
        leader = cluster.status().leader
        (standby,) = set(cluster.addresses) - {leader.address}
        stub = Stub([standby], cluster.run.secret, timeout_s=20)
        Instance(stub, "known").write([1])
        for instance_id in ("", "unknown", "known"):
            _, leader_id, endpoint = ok(stub.get_cluster_info("", instance_id))
            assert (leader_id, f"{endpoint.host}:{endpoint.meta_rpc_port}") == (leader.name, leader.address)


def test_without_a_pool_a_write_has_no_storage():
    with LocalCluster(num_pools=0) as cluster:
        instance = Instance(cluster.stub, "name")
        assert instance.start_write_cache([1])[0] is NOT_EXIST
        assert instance.picture([1]) == "."


@pytest.mark.parametrize("unknown", ["", "unknown"])
def test_an_unknown_instance_is_reported_before_empty_keys(stub, unknown):
    assert_key_calls_fail(stub, unknown, [], NOT_EXIST)
    assert stub.finish_write_cache("", unknown, "", None) is NOT_EXIST


@pytest.mark.parametrize("keys", [[], None, [1.5], ["1"], [[1]], [2**64], 1, "12", [None]])
def test_empty_or_malformed_keys_are_invalid(stub, name, instance, keys):
    assert_key_calls_fail(stub, name, keys, INVALID)
    assert "keys" in stub.last_error


def test_malformed_options_are_invalid(instance):
    assert instance.get_cache_location(BATCH, [1], location_spec_names="tp0")[0] is INVALID
    assert instance.get_cache_location(BATCH, [1], block_mask=[2])[0] is INVALID
    assert instance.get_cache_location("batch", [1])[0] is INVALID
    for timeout_s in (float("nan"), None, 10**400):
        assert instance.start_write_cache([1], write_timeout_seconds=timeout_s)[0] is INVALID
    with pytest.raises(TypeError, match="missing"):
        instance.get_cache_location()


@pytest.mark.parametrize("trace_id", ["\udc80", "🙂" * 1000, None, 7], ids=["surrogate", "long", "none", "number"])
def test_a_trace_id_is_free_form(stub, name, instance, trace_id):
    assert stub.get_cache_location_len(trace_id, name, BATCH, [1]) == (OK, 0)


def test_the_last_error_is_per_thread_and_cleared_by_success(stub, instance):
    stub.get_instance_info("", "mine")
    with ThreadPoolExecutor(1) as thread:
        assert "theirs" in thread.submit(lambda: (stub.get_instance_info("", "theirs"), stub.last_error)).result()[1]
    assert "mine" in stub.last_error
    ok(instance.get_instance_info())
    assert stub.last_error == ""
