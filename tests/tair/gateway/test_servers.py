"""Ports, limits, requests that must be refused, and changes of leader."""

import dataclasses
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPResponse

import grpc
import pytest

from kvcluster import KVClusterError
from kvcluster._core.limits import MAX_KEYS_PER_CALL
from kvcluster._net.sockets import split_address
from kvcluster._tair.gateway import grpc_server, http_server
from kvcluster._tair.gateway.calls import MAX_REQUEST_BYTES
from kvcluster._tair.gateway.schema import META, methods_of
from kvcluster._tair.gateway.service import GatewayService
from tests.harness import wait_until
from tests.tair.gateway.support import (
    NODE,
    TIMEOUT_S,
    GrpcClient,
    HttpClient,
    cluster_with_gateway,
    code_of,
    registration,
    text_of,
)

PORTS = ["rpc", "http", "admin_rpc", "admin_http"]
REQUEST = b"POST /api/getClusterInfo HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}"


@contextmanager
def another_gateway(cluster, **settings):
    run = dataclasses.replace(cluster.run, config=cluster.config.model_copy(update=settings))
    gateway = GatewayService(run, cluster.store, NODE)
    try:
        yield gateway
    finally:
        gateway.stop()


@contextmanager
def reserved_port():
    """Bound but not listening: a server can have it, and the kernel gives it to nobody else."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def connect(gateway):
    return socket.create_connection(split_address(gateway.endpoints["http"]), TIMEOUT_S)


def exchange(connection, data):
    connection.sendall(data)
    response = HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


@pytest.mark.parametrize("kind", PORTS)
def test_a_port_that_another_gateway_has_is_an_error_and_nothing_is_kept(cluster, kind):
    address = cluster.gateway.endpoints[kind]
    with reserved_port() as first, reserved_port() as second:
        free = {"http_port": first, "rpc_port": second}
        with (
            pytest.raises(KVClusterError) as raised,
            another_gateway(cluster, **free | {f"{kind}_port": split_address(address)[1]}),
        ):
            pass
        assert str(raised.value) == f"the gateway cannot listen on {address} ({kind}_port): Address already in use"
        with another_gateway(cluster, **free) as gateway:
            assert gateway.address == f"127.0.0.1:{second}"


def test_the_grpc_services_share_a_port_only_if_asked(cluster):
    with reserved_port() as port, another_gateway(cluster, rpc_port=port, admin_rpc_port=port) as gateway:
        assert gateway.endpoints["rpc"] == gateway.endpoints["admin_rpc"]
        with closing(GrpcClient(gateway.endpoints)) as meta, closing(GrpcClient(gateway.endpoints, True)) as admin:
            assert meta.ok("GetClusterInfo")["leader_endpoint"]["meta_rpc_port"] == port
            admin.ok("ListStorage")
    meta_port = {"admin_rpc": cluster.gateway.address}
    with closing(GrpcClient(meta_port, admin=True)) as admin, pytest.raises(grpc.RpcError) as raised:
        admin.call("ListStorage")
    assert raised.value.code() is grpc.StatusCode.UNIMPLEMENTED


def test_the_endpoint_in_cluster_info_works(meta, name):
    endpoint = meta.ok("GetClusterInfo")["leader_endpoint"]
    endpoints = {kind: f"{endpoint['host']}:{endpoint[f'meta_{kind}_port']}" for kind in ("rpc", "http")}
    for client_class in (GrpcClient, HttpClient):
        with closing(client_class(endpoints)) as client:
            client.ok("RegisterInstance", **registration(name))


def test_http_clients_are_told_the_address_that_they_used(http):
    for authority, expected in [("cache.svc:8080", ("cache.svc", 8080)), ("[::1]", ("[::1]", 80))]:
        endpoint = http.post("getClusterInfo", json={}, headers={"Host": authority}).json()["leader_endpoint"]
        assert (endpoint["host"], endpoint["meta_http_port"]) == expected


def test_stopping_ends_open_connections(cluster):
    with another_gateway(cluster) as gateway, connect(gateway) as connection:
        assert exchange(connection, REQUEST)[0] == 200
        gateway.stop()
        assert connection.recv(1) == b""


@pytest.mark.parametrize(
    ("head", "status"),
    [
        (b"POST /api/getClusterInfo HTTP/1.1\r\nOrigin: http://page.example\r\nContent-Length: 58", 403),
        (b"POST /api/getClusterInfo HTTP/1.1\r\norigin: null\r\nContent-Length: 58", 403),
        (b"POST /api/getClusterInfo HTTP/1.1\r\nSec-Fetch-Site: same-origin\r\nContent-Length: 58", 403),
        (b"GET /api/getClusterInfo HTTP/1.1", 501),
        (b"OPTIONS /api/getClusterInfo HTTP/1.1", 501),
        (b"POST /api/getClusterInfo HTTP/1.1", 411),
        (b"POST /api/getClusterInfo HTTP/1.1\r\nTransfer-Encoding: chunked\r\nContent-Length: 2", 411),
        (b"POST /api/getClusterInfo HTTP/1.1\r\nContent-Length: -1", 400),
        (b"POST /api/getClusterInfo HTTP/1.1\r\nContent-Length: 2\r\nContent-Length: 3", 400),
        pytest.param(b"POST /api/getClusterInfo HTTP/1.1\r\nContent-Length: " + b"9" * 5000, 413, id="long length"),
        pytest.param(b"POST /api/getClusterInfo HTTP/1.1" + b"\r\nA: b" * 200, 431, id="many headers"),
        (b"\x16\x03\x01 this is not HTTP", 400),
    ],
)
def test_a_refused_request_ends_its_connection_so_its_body_is_no_request(cluster, head, status):
    with connect(cluster.gateway) as connection:
        assert exchange(connection, head + b"\r\n\r\n" + REQUEST) == (status, b"{}")
        assert connection.recv(1) == b""


def test_a_call_that_the_port_lacks_is_named(http):
    response = http.post("listStorage", json={})
    assert (response.status_code, code_of(response.json())) == (404, "UNSUPPORTED")
    assert "listStorage" in text_of(response.json())


def test_the_size_limit_of_a_body(http):
    assert http.post("getClusterInfo", data=b"{}".ljust(MAX_REQUEST_BYTES)).status_code == 200
    response = http.post("getClusterInfo", data=b"{}".ljust(MAX_REQUEST_BYTES + 1))
    assert response.status_code == 413 and str(MAX_REQUEST_BYTES) in response.headers["Kvcluster-Error"]


def test_grpc_messages_that_are_too_large_or_malformed(cluster):
    with closing(GrpcClient(cluster.gateway.endpoints)) as client:
        request = methods_of(META)["GetClusterInfo"].request_class(trace_id="t" * (MAX_REQUEST_BYTES - 5))
        assert request.ByteSize() == MAX_REQUEST_BYTES
        assert b"manager-0" in client.call_raw("GetClusterInfo", request.SerializeToString())
        for data, code in ((bytes(MAX_REQUEST_BYTES + 1), "RESOURCE_EXHAUSTED"), (b"\x0a\x05ab", "INTERNAL")):
            with pytest.raises(grpc.RpcError) as raised:
                client.call_raw("GetClusterInfo", data)
            assert raised.value.code().name == code


def test_the_limit_of_keys(http, name):
    http.ok("RegisterInstance", **registration(name))
    assert http.count(name, [1] * MAX_KEYS_PER_CALL) == 0
    reply = http.call("GetCacheLocationLen", instance_id=name, query_type=1, block_keys=[1] * (MAX_KEYS_PER_CALL + 1))
    assert code_of(reply) == "INVALID_ARGUMENT" and str(MAX_KEYS_PER_CALL) in text_of(reply)


def test_connections_are_limited_and_a_stalled_one_is_dropped(cluster, monkeypatch):
    monkeypatch.setattr(http_server, "MAX_CONNECTIONS", 1)
    monkeypatch.setattr(http_server, "REQUEST_TIMEOUT_S", 0.2)
    with another_gateway(cluster) as gateway, connect(gateway) as first:
        assert exchange(first, REQUEST)[0] == 200
        with connect(gateway) as second:
            assert exchange(second, b"")[0] == 503
        first.sendall(REQUEST[:-1])
        assert first.recv(1) == b""


def test_a_grpc_connection_without_calls_is_pinged(monkeypatch):
    options = dict(grpc_server._OPTIONS) | {"grpc.keepalive_time_ms": 50}
    monkeypatch.setattr(grpc_server, "_OPTIONS", list(options.items()))
    # HTTP/2's preface, empty settings, and the acknowledgement of the server's.
    info = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes.fromhex("000000040000000000 000000040100000000")
    ping, frame_type = 6, None
    server = grpc_server.GrpcServer("127.0.0.1", 0)
    try:
        server.start()
        with socket.create_connection(("127.0.0.1", server.port), TIMEOUT_S) as client, client.makefile("rb") as frames:
            client.sendall(info)
            while frame_type != ping and (header := frames.read(9)):
                frames.read(int.from_bytes(header[:3]))
                frame_type = header[3]
    finally:
        server.stop()
    assert frame_type == ping


def test_many_clients_each_get_their_own_answers(cluster, client_class, name):
    def work(number):
        with closing(client_class(cluster.gateway.endpoints)) as client:
            instance_id, keys = f"{name}-{number}", list(range(number + 1))
            client.ok("RegisterInstance", **registration(instance_id))
            written = client.write(instance_id, keys)
            query = {"instance_id": instance_id, "query_type": 2, "block_keys": list(range(20))}
            return all(client.ok("GetCacheLocation", **query)["locations"] == written for _ in range(5))

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(8)))


def test_the_address_stays_good_while_leaders_come_and_go(tmp_path, monkeypatch):
    with (
        cluster_with_gateway(tmp_path, num_managers=2) as cluster,
        closing(GrpcClient(cluster.gateway.endpoints)) as meta,
        closing(HttpClient(cluster.gateway.endpoints, admin=True)) as admin,
    ):
        meta.ok("RegisterInstance", **registration("llama"))
        meta.write("llama", [1, 2])
        first = wait_until(lambda: meta.ok("GetClusterInfo")["leader_node_id"])
        assert code_of(admin.call("UpdateLeaderElectorConfig", campaign_delay_time_ms=-1)) == "INVALID_ARGUMENT"
        admin.ok("LeaderDemote")
        assert wait_until(lambda: admin.ok("GetManagerClusterInfo")["leader_node_id"]) != first
        assert meta.count("llama", [1, 2]) == 2

        cluster.crash_leader()
        assert meta.count("llama", [1, 2]) == 2
        refused = admin.call("LeaderDemote")
        assert code_of(refused) != "OK" and "standby" in text_of(refused)

        index = cluster.crash_leader()
        wait_until(lambda: not admin.ok("CheckHealth")["is_leader"])
        info = meta.ok("GetClusterInfo")
        assert info["leader_node_id"] == "" and "leader_endpoint" not in info
        with monkeypatch.context() as patch:
            patch.setattr(grpc_server, "TIMEOUT_S", 0.1)
            assert code_of(meta.call("GetInstanceInfo", instance_id="llama")) == "SERVER_NOT_LEADER"
        cluster.start_manager(index)
        assert meta.count("llama", [1, 2]) == 2
