"""Clients of a gateway. Each takes and gives JSON objects, whatever it speaks."""

import contextlib

import grpc
import requests
from google.protobuf import json_format

from kvcluster import ClientErrorCode, ModelDeployment, QueryType
from kvcluster._core import types
from kvcluster._core.run import Node
from kvcluster._tair.gateway.schema import ADMIN, META, methods_of
from kvcluster._tair.gateway.service import GatewayService
from tests.harness import LocalCluster

ANY_PORTS = {"rpc_port": 0, "http_port": 0, "admin_rpc_port": 0, "admin_http_port": 0}
NODE = Node("node-0", "127.0.0.1")
TIMEOUT_S = 60
_CLIENT_CODES = {
    "OK": ClientErrorCode.ER_OK,
    "UNSUPPORTED": ClientErrorCode.ER_SERVICE_UNSUPPORTED,
    "INVALID_ARGUMENT": ClientErrorCode.ER_SERVICE_INVALID_ARGUMENT,
    "DUPLICATE_ENTITY": ClientErrorCode.ER_SERVICE_DUPLICATE_ENTITY,
    "INSTANCE_NOT_EXIST": ClientErrorCode.ER_SERVICE_INSTANCE_NOT_EXIST,
    "INTERNAL_ERROR": ClientErrorCode.ER_SERVICE_INTERNAL_ERROR,
}


@contextlib.contextmanager
def cluster_with_gateway(folder, **settings):
    with LocalCluster(gateway=True, shared_files_path=str(folder), metrics_port=0, **ANY_PORTS | settings) as cluster:
        cluster.gateway = GatewayService(cluster.run, cluster.store, NODE)
        try:
            yield cluster
        finally:
            cluster.gateway.stop()


def as_json(message):
    """By protobuf's own library."""
    try:
        return json_format.MessageToDict(
            message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
        )
    except TypeError:
        return json_format.MessageToDict(message, preserving_proto_field_name=True, including_default_value_fields=True)


def open_channel(address):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)])


def code_of(reply):
    return reply["header"]["status"]["code"]


def text_of(reply):
    return reply["header"]["status"]["message"]


def registration(instance_id, group="default", specs=(("tp0", 64),)):
    return {
        "instance_group": group,
        "instance_id": instance_id,
        "block_size": 4,
        "location_spec_infos": [{"name": name, "size": size} for name, size in specs],
        "model_deployment": {"model_name": "model", "dtype": "bf16"},
    }


class _Client:
    def ok(self, method, /, **fields):
        reply = self.call(method, **fields)
        assert code_of(reply) == "OK", reply
        return reply

    def write(self, instance_id, keys, **more):
        write = self.ok("StartWriteCache", instance_id=instance_id, block_keys=keys, write_timeout_seconds=60, **more)
        names = {"instance_id": instance_id, "write_session_id": write["write_session_id"]}
        self.ok("FinishWriteCache", success_blocks={"offset": len(write["locations"])}, **names)
        return write["locations"]

    def count(self, instance_id, keys):
        reply = self.ok("GetCacheLocationLen", instance_id=instance_id, query_type="QT_BATCH_GET", block_keys=keys)
        return int(reply["cache_location_len"])


class HttpClient(_Client):
    def __init__(self, endpoints, admin=False):
        self.url = f"http://{endpoints['admin_http' if admin else 'http']}/api/"
        self.session = requests.Session()
        self.session.trust_env = False
        self.close = self.session.close

    def post(self, path, **options):
        return self.session.post(self.url + path, timeout=TIMEOUT_S, **options)

    def call(self, method, /, **fields):
        response = self.post(method[0].lower() + method[1:], json=fields)
        assert response.status_code == 200, response.headers
        return response.json()


class GrpcClient(_Client):
    def __init__(self, endpoints, admin=False):
        self.service = ADMIN if admin else META
        self.channel = open_channel(endpoints["admin_rpc" if admin else "rpc"])
        self.close = self.channel.close

    def call_raw(self, method, data):
        return self.channel.unary_unary(f"/{self.service}/{method}")(data, timeout=TIMEOUT_S)

    def call(self, method, /, **fields):
        _, request_class, response_class = methods_of(self.service)[method]
        request = json_format.ParseDict(fields, request_class(), ignore_unknown_fields=True)
        return as_json(response_class.FromString(self.call_raw(method, request.SerializeToString())))


class WireStub:
    """`Stub`'s methods on top of a client, as tair-kvcache's `Stub` is on top of gRPC."""

    def __init__(self, client):
        self._client, self.last_error = client, ""

    def _call(self, method, trace_id, instance_id, convert, **fields):
        reply = self._client.call(method, trace_id=trace_id, instance_id=instance_id, **fields)
        code, self.last_error = _CLIENT_CODES[code_of(reply)], text_of(reply)
        if convert is None:
            return code
        return code, None if code else convert(reply)

    def register_instance(self, trace_id, group, instance_id, block_size, specs, model, groups=None, default_type=0):
        fields = registration(instance_id, group, specs.items()) | {
            "block_size": block_size,
            "model_deployment": model.model_dump(),
            "location_spec_groups": [{"name": name, "spec_names": names} for name, names in (groups or {}).items()],
            "default_query_type": int(default_type),
        }
        return self._call("RegisterInstance", trace_id, convert=lambda reply: reply["storage_configs"], **fields)

    def get_instance_info(self, trace_id, instance_id):
        return self._call("GetInstanceInfo", trace_id, instance_id, _instance_info)

    def get_cache_meta(self, trace_id, instance_id, keys, tokens=None, block_mask=None):
        def convert(reply):
            return types.Metas(_locations(reply), reply["metas"])

        return self._call("GetCacheMeta", trace_id, instance_id, convert, **_blocks(keys, tokens, block_mask))

    def get_cache_meta_detail(self, trace_id, instance_id, keys, tokens=None, block_mask=None):
        return self._call("GetCacheMetaDetail", trace_id, instance_id, _items, **_blocks(keys, tokens, block_mask))

    def get_cache_location(
        self, trace_id, instance_id, query_type, keys, tokens=None, block_mask=None, sw_size=0, location_spec_names=()
    ):
        fields = {"query_type": int(query_type), "sw_size": sw_size, "location_spec_names": list(location_spec_names)}
        fields |= _blocks(keys, tokens, block_mask)
        return self._call("GetCacheLocation", trace_id, instance_id, _locations, **fields)

    def get_cache_location_len(self, trace_id, instance_id, query_type, keys, tokens=None, sw_size=0):
        fields = _blocks(keys, tokens) | {"query_type": int(query_type), "sw_size": sw_size}
        return self._call(
            "GetCacheLocationLen", trace_id, instance_id, lambda r: int(r["cache_location_len"]), **fields
        )

    def start_write_cache(self, trace_id, instance_id, keys, tokens=None, groups=None, write_timeout_seconds=30):
        def convert(reply):
            mask = reply["block_mask"]
            mask = mask["offset"] if "offset" in mask else mask["bool_masks"]["values"]
            return types.WriteLocation(reply["write_session_id"], mask, _locations(reply))

        fields = {"location_spec_group_names": groups, "write_timeout_seconds": write_timeout_seconds}
        return self._call("StartWriteCache", trace_id, instance_id, convert, **fields | _blocks(keys, tokens))

    def finish_write_cache(self, trace_id, instance_id, write_id, success):
        fields = {"write_session_id": write_id, "success_blocks": _mask(success)}
        return self._call("FinishWriteCache", trace_id, instance_id, None, **fields)

    def remove_cache(self, trace_id, instance_id, keys, tokens=None, block_mask=None):
        return self._call("RemoveCache", trace_id, instance_id, None, **_blocks(keys, tokens, block_mask))

    def trim_cache(self, *, instance_id):
        return not self._call("TrimCache", "", instance_id, None, strategy="TS_REMOVE_ALL_CACHE")

    def get_cluster_info(self, trace_id, instance_id):
        def convert(reply):
            endpoint = types.LeaderEndpoint(**reply["leader_endpoint"])
            return types.ClusterInfo(reply["self_node_id"], reply["leader_node_id"], endpoint)

        return self._call("GetClusterInfo", trace_id, instance_id, convert)


def _mask(mask):
    if mask is None:
        return None
    return {"offset": mask} if isinstance(mask, int) else {"bool_masks": {"values": mask}}


def _blocks(keys, tokens, mask=None):
    return {"block_keys": keys, "token_ids": tokens, "block_mask": _mask(mask)}


def _specs(location):
    assert location["spec_size"] == len(location["location_specs"])
    return [types.LocationSpec(spec["name"], spec["uri"]) for spec in location["location_specs"]]


def _locations(reply):
    return [_specs(location) for location in reply["locations"]]


def _instance_info(reply):
    info = reply["instance_info"]
    assert reply["instance_group"] == info["instance_group_name"]
    return types.InstanceInfo(
        info["instance_group_name"],
        info["instance_id"],
        info["block_size"],
        {spec["name"]: int(spec["size"]) for spec in info["location_spec_infos"]},
        ModelDeployment(**info["model_deployment"]),
        {group["name"]: group["spec_names"] for group in info["location_spec_groups"]},
        QueryType[info["default_query_type"]],
    )


def _items(reply):
    def detail(location):
        status, created = types.CacheLocationStatus[location["status"]], int(location["create_time"])
        return types.CacheLocationDetail(
            location["location_id"], status, location["type"], location["spec_size"], created, _specs(location)
        )

    return [
        types.CacheMetaDetailItem(
            _CLIENT_CODES[item["status"]["code"]],
            item["status"]["message"],
            item["request_index"],
            int(item["block_key"]),
            item["prev_block_key"],
            item["properties"],
            [detail(location) for location in item["locations"]],
        )
        for item in reply["items"]
    ]
