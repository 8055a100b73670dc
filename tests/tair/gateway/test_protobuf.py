"""The protocol's bytes, written and read here by field number and without the .proto files."""

import struct
import subprocess
import sys
from collections import defaultdict
from contextlib import closing, suppress
from pathlib import Path

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool

from kvcluster._publisher.service import PublisherService
from kvcluster._tair.gateway import schema
from tests.harness import wait_until
from tests.tair.gateway.support import NODE, TIMEOUT_S, open_channel

ROOT = Path(__file__).parents[3]
SHIPPED = Path(schema.__file__).parent / "protos" / "descriptors.binpb"


def varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def packed(*numbers):
    return b"".join(map(varint, numbers))


def encode(fields):
    """From field numbers to integers, floats, text, bytes, dicts like this one, or lists of any of them."""
    data = b""
    for number, values in fields.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, int):
                data += packed(number << 3, value)
            elif isinstance(value, float):
                data += varint(number << 3 | 1) + struct.pack("<d", value)
            else:
                value = encode(value) if isinstance(value, dict) else value.encode() if type(value) is str else value
                data += packed(number << 3 | 2, len(value)) + value
    return data


def decode(data):
    """From field numbers to lists of integers or bytes."""

    def read_varint():
        byte = next(stream)
        return byte if byte < 0x80 else byte & 0x7F | read_varint() << 7

    fields, stream = defaultdict(list), iter(data)
    for tag in stream:
        assert tag < 0x80 and tag & 7 in (0, 2)
        value = read_varint()
        fields[tag >> 3].append(bytes(next(stream) for _ in range(value)) if tag & 7 else value)
    return dict(fields)


@pytest.fixture
def call(cluster):
    def call(method, fields, code=1):
        channel, service = (admin, "admin.AdminService") if method[0] == "/" else (meta, "meta.MetaService")
        function = channel.unary_unary(f"/kv_cache_manager.proto.{service}/{method.lstrip('/')}")
        reply = decode(function(encode({1: "trace"} | fields), timeout=TIMEOUT_S))
        header = decode(reply.pop(1)[0])
        status = decode(header[1][0])
        assert status[1] == [code] and header[2] and (2 in status) == (code != 1), status
        return reply

    endpoints = cluster.gateway.endpoints
    with closing(open_channel(endpoints["rpc"])) as meta, closing(open_channel(endpoints["admin_rpc"])) as admin:
        yield call


def instance_fields():
    model = {1: "m", 2: "fp8", 3: 1, 4: 4, 5: 5, 6: "lora", 7: 7, 8: "extra", 9: "data", 10: 1}
    return {4: 2, 5: [{1: "a", 2: 100}, {1: "b", 2: 200}], 6: model, 7: [{1: "first", 2: ["a"]}], 8: 2}


def test_the_metadata_calls(cluster, call, name):
    assert (
        b'"global_unique_name":"nfs_01"' in call("RegisterInstance", {2: "default", 3: name} | instance_fields())[2][0]
    )
    info = encode({1: "default", 2: "default", 3: name} | instance_fields())
    assert call("GetInstanceInfo", {2: name}) == {2: [b"default"], 3: [info]}
    stored = cluster.stub.get_instance_info("", name)[1].model_deployment
    assert list(stored.model_dump().values()) == ["m", "fp8", True, 4, 5, "lora", 7, "extra", "data", True]

    write = call("StartWriteCache", {2: name, 3: packed(-1, 9), 5: ["first", "first"], 6: 60})
    assert write[3] == [b"\x08\x00"]
    location = decode(write[4][0])
    spec = decode(location[3][0])
    assert (location[1], location[2], spec[1]) == ([4], [1], [b"a"])
    assert spec[2][0].startswith(b"file://nfs_01/") and spec[2][0].endswith(b"?blkid=0&size=100")
    assert call("FinishWriteCache", {2: name, 3: write[2], 4: {2: {1: packed(1, 1)}}, 5: write[4]}) == {}
    assert call("StartWriteCache", {2: name, 3: packed(5, 9), 6: 60})[3] == [encode({2: {1: packed(0, 1)}})]
    assert len(call("StartWriteCache", {2: name, 3: packed(5), 6: 60, 7: 2})[4]) == 1

    assert call("GetCacheLocation", {2: name, 3: 2, 4: packed(0, -1, 9), 6: {1: 1}}) == {2: write[4]}
    # Repeated numbers may also come unpacked.
    window = call("GetCacheLocation", {2: name, 3: 3, 4: [-1, 9], 7: 1, 8: ["a"]})
    assert window == {2: [encode({2: 1, 3: {1: "a"}}), write[4][1]]}
    assert call("GetCacheLocationLen", {2: name, 3: 1, 4: packed(9, 0, -1)}) == {2: [2]}
    assert call("GetCacheLocationLen", {2: name, 3: 3, 4: packed(-1, 9), 6: 1}) == {2: [1]}

    metas = call("GetCacheMeta", {2: name, 3: packed(-1, 9), 5: {1: 1}, 6: 1})
    assert metas[2] == write[4][1:] and b"CLS_SERVING" in metas[3][0]
    item = decode(call("GetCacheMetaDetail", {2: name, 3: packed(-1, 9), 5: {1: 1}})[2][0])
    detail = decode(item.pop(5)[0])
    assert item == {1: [1], 2: [9], 3: [b"-1"], 4: [encode({1: "BP#prev_key", 2: "-1"})], 6: [encode({1: 1})]}
    assert detail.pop(1)[0] in metas[3][0] and detail.pop(5)[0] > 10**15
    assert detail == {2: [3], 3: [4], 4: [1], 6: decode(write[4][1])[3]}

    tokens = packed(1, 2, 3, 4)
    write = call("StartWriteCache", {2: name, 4: tokens, 6: 60})
    call("FinishWriteCache", {2: name, 3: write[2], 4: {1: 2}})
    assert call("GetCacheLocation", {2: name, 3: 2, 5: tokens})[2] == write[4]
    assert call("GetCacheMeta", {2: name, 4: tokens})[2] == write[4]
    call("RemoveCache", {2: name, 4: tokens, 5: {1: 1}})
    assert call("GetCacheLocationLen", {2: name, 3: 2, 5: tokens}) == {2: [1]}
    call("RemoveCache", {2: name, 3: packed(9)})
    assert call("GetCacheLocationLen", {2: name, 3: 1, 4: packed(-1, 9)}) == {2: [1]}
    for strategy, code in ((0, 5), (2, 2), (3, 2), (9, 5), (1, 1)):
        call("TrimCache", {2: name, 3: strategy, 4: 1, 5: 2}, code)
    assert call("GetCacheLocationLen", {2: name, 3: 1, 4: packed(-1, 9)}) == {}

    call("GetCacheLocationLen", {2: name, 3: 4, 4: packed(1)}, code=3)
    call("RegisterInstance", {2: "default", 3: name} | instance_fields() | {4: 3}, code=6)
    call("GetInstanceInfo", {2: "unknown"}, code=8)
    ports = [int(cluster.gateway.endpoints[kind].rpartition(":")[2]) for kind in ("rpc", "http")]
    endpoint = encode({1: "manager-0", 2: "127.0.0.1", 3: ports[0], 4: ports[1]})
    assert call("GetClusterInfo", {2: name}) == {2: [b"manager-0"], 3: [b"manager-0"], 4: [endpoint]}


def test_the_administrative_calls(cluster, call, name, tmp_path):
    storage = {1: name, 6: {1: f"{tmp_path}/", 2: 3}}
    call("/AddStorage", {2: storage})
    assert encode(storage) in call("/ListStorage", {})[2]
    call("/AddStorage", {2: {1: f"{name}-dummy", 9: storage[6]}})
    reclaim = {1: name, 2: 1, 3: {1: 11, 2: 0.5}, 7: 12}
    group = {1: name, 2: [name], 3: "quota", 4: 13, 5: {1: 1000, 2: {1: 4, 2: 900}}, 6: {1: reclaim, 2: 4, 3: {1: 2}}}
    call("/CreateInstanceGroup", {2: group | {8: 1}})
    call("/UpdateInstanceGroup", {2: group | {7: "data", 8: 2, 9: "extra"}, 3: 1})
    assert call("/GetInstanceGroup", {2: name}) == {2: [encode(group | {7: "data", 8: 2, 9: "extra"})]}
    # Unknown fields would come back too, so this shows that they have been understood.
    parsed = schema.methods_of(schema.ADMIN)["GetInstanceGroup"].response_class.FromString(
        encode({2: group | {7: "d"}})
    )
    parsed.DiscardUnknownFields()
    assert parsed.SerializeToString() == encode({2: group | {7: "d"}})

    assert call("/RegisterInstance", {2: name, 3: name} | instance_fields()) == {}
    assert call("RegisterInstance", {2: name, 3: name} | instance_fields())[3] == [b"extra"]
    call("StartWriteCache", {2: name, 3: packed(1, 2, 3), 6: 60}, code=3)
    info = {2: [encode({1: name, 2: name, 3: name} | instance_fields())]}
    assert call("/GetInstanceInfo", {2: name}) == call("/ListInstanceInfo", {2: name}) == info
    call("/RemoveInstance", {2: name, 3: name})
    call("/RemoveInstanceGroup", {2: name})

    health = call("/CheckHealth", {})
    assert health.pop(4)[0] > 10**12 and health == {2: [1], 3: [1]}
    managers = call("/GetManagerClusterInfo", {})
    addresses = [cluster.gateway.endpoints[kind] for kind in ("rpc", "http", "admin_rpc", "admin_http")]
    endpoint = {1: "manager-0", 2: "127.0.0.1"} | {n: int(each.split(":")[1]) for n, each in enumerate(addresses, 3)}
    assert managers.pop(2) and managers == {4: [b"manager-0"], 5: [b"manager-0"], 6: [encode(endpoint)]}
    call("/UpdateLeaderElectorConfig", {2: 1500})
    assert call("/GetLeaderElectorConfig", {}) == {2: [1500]}


def test_the_event_stream(cluster, call, name):
    publisher = PublisherService(cluster.run, cluster.store, NODE)
    try:
        wait_until(lambda: cluster.status().publisher)
        call("RegisterInstance", {2: "default", 3: name} | instance_fields())
        with closing(open_channel(cluster.gateway.address)) as channel:
            path = "/kv_cache_manager.proto.optimizer.OptimizerEventStreamService/SubscribeEvents"
            streams = []
            for _ in range(5):
                streams.append(channel.unary_stream(path)(encode({1: "consumer"}), timeout=TIMEOUT_S))
                streams[-1].initial_metadata()
            assert streams.pop().code() is grpc.StatusCode.UNAVAILABLE

            call("StartWriteCache", {2: name, 3: packed(1), 6: 60})
            call("GetCacheLocationLen", {2: name, 3: 4, 4: packed(1)}, code=3)
            call("GetCacheLocation", {2: name, 3: 2, 4: packed(-1, 9), 5: packed(1, 2, 3, 4, 5), 6: {1: 1}, 8: ["b"]})
            call("GetCacheLocationLen", {2: name, 3: 2, 5: packed(1)})
            cluster.stub.get_cache_location_len("of a pool", name, 2, [3])
            for stream in streams:
                queries = (query for query in map(decode, stream) if query.pop(2) == [name.encode()])
                events = [next(queries) for _ in range(3)]
                assert all(event.pop(6)[0] > 10**18 for event in events)
                assert events == [
                    {1: [b"trace"], 3: [packed(-1, 9)], 5: [5], 7: [b"b"]},
                    {1: [b"trace"], 5: [1]},
                    {1: [b"of a pool"], 3: [packed(3)]},
                ]

            def can_subscribe():
                stream = channel.unary_stream(path)(b"", timeout=TIMEOUT_S)
                stream.initial_metadata()
                call("GetCacheLocationLen", {2: name, 3: 2, 5: packed(1)})
                with suppress(grpc.RpcError):
                    return next(stream)

            streams[0].cancel()
            wait_until(can_subscribe)
    finally:
        publisher.stop()


def test_the_shipped_descriptors_are_those_of_the_proto_files(tmp_path):
    pytest.importorskip("grpc_tools")
    subprocess.run([sys.executable, ROOT / "scripts" / "build_protos.py", tmp_path / "fresh"], check=True)
    fresh, shipped = (
        descriptor_pb2.FileDescriptorSet.FromString(p.read_bytes()) for p in (tmp_path / "fresh", SHIPPED)
    )
    assert fresh == shipped, "run scripts/build_protos.py"


def test_the_messages_stay_out_of_the_pool_that_generated_code_uses():
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName("kv_cache_manager.proto.meta.Status")
