"""`kvcluster up --gateway`, and a client that has only `requests` and plain files."""

import json
import os
import signal
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest
import requests

from tests.ray.support import bare_machine, wait_for

pytestmark = pytest.mark.ray

BLOCK_BYTES = 1024
TOKENS = list(range(1000, 1160))
QUERY = {"instance_id": "llama", "query_type": "QT_PREFIX_MATCH", "token_ids": TOKENS, "block_mask": {"offset": 0}}


def post(address, method, **fields):
    with requests.Session() as session:
        session.trust_env = False
        reply = session.post(f"http://{address}/api/{method}", json=fields, timeout=60).json()
    assert reply["header"]["status"]["code"] == "OK", reply
    return reply


def place_of(location):
    uri = urlsplit(location["location_specs"][0]["uri"])
    parameters = parse_qs(uri.query)
    return Path(uri.path), int(parameters["blkid"][0]) * int(parameters["size"][0])


def write(location, data):
    path, offset = place_of(location)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT), "wb") as file:
        file.seek(offset)
        file.write(data)


def read_prefix(address):
    places = map(place_of, post(address, "getCacheLocation", **QUERY)["locations"])
    return [path.read_bytes()[offset : offset + BLOCK_BYTES] for path, offset in places]


def test_a_prefix_outlives_the_leader_and_goes_when_the_watermark_is_lowered(tmp_path):
    ports = [word for name in ("rpc", "http", "admin-rpc", "admin-http") for word in (f"--{name}-port", "0")]
    settings = ["--memory-bytes", "4MiB", "--metrics-port", "0", "--shared-files-path", tmp_path]
    with bare_machine() as machine:
        up = machine.cli("up", "--gateway", *ports, *settings, "--json")
        assert up.returncode == 0, up.stderr
        status = json.loads(up.stdout)
        admin, seed = (status["gateway"]["endpoints"][kind] for kind in ("admin_http", "http"))
        assert seed.startswith("127.0.0.1:")
        meta = "{host}:{meta_http_port}".format(**wait_for(lambda: post(seed, "getClusterInfo").get("leader_endpoint")))

        model, specs = {"model_name": "llama", "dtype": "bf16"}, [{"name": "tp0", "size": BLOCK_BYTES}]
        definition = {"block_size": 16, "model_deployment": model, "location_spec_infos": specs}
        post(meta, "registerInstance", instance_group="default", instance_id="llama", **definition)
        started = post(meta, "startWriteCache", instance_id="llama", token_ids=TOKENS, write_timeout_seconds=300)
        blocks = [bytes([number + 1]) * BLOCK_BYTES for number in range(10)]
        for location, block in zip(started["locations"], blocks, strict=True):
            write(location, block)
        outcome = {"write_session_id": started["write_session_id"], "success_blocks": {"offset": len(blocks)}}
        post(meta, "finishWriteCache", instance_id="llama", **outcome)
        assert read_prefix(meta) == blocks

        # Not one call may fail or miss.
        os.kill(status["leader"]["pid"], signal.SIGKILL)
        for _ in range(20):
            assert read_prefix(meta) == blocks

        group = post(admin, "getInstanceGroup", name="default")["instance_group"]
        group["cache_config"]["reclaim_strategy"]["trigger_strategy"]["used_percentage"] = 1e-9
        version = int(group["version"])
        post(admin, "updateInstanceGroup", instance_group=group | {"version": version + 1}, current_version=version)
        wait_for(lambda: not post(meta, "getCacheLocation", **QUERY)["locations"])
        wait_for(lambda: not any(place_of(location)[0].exists() for location in started["locations"]))
        assert machine.cli("down").returncode == 0
