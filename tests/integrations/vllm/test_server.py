"""`vllm serve` with two tensor ranks in spawned processes, and the connector inside `MultiConnector`."""

import json
import os
import sys
import urllib.request
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.harness import LocalCluster, free_port, wait_until
from tests.integrations.vllm.engines import (
    ARGUMENTS,
    ENVIRONMENT,
    prompt,
    require_vllm,
    transfer_config,
    write_tiny_model,
)

require_vllm()


class Server:
    def __init__(self, cluster, model):
        port = free_port()
        self._url, self._opener = (
            f"http://127.0.0.1:{port}",
            urllib.request.build_opener(urllib.request.ProxyHandler({})),
        )
        command = [Path(sys.executable).with_name("vllm"), "serve", model, "--host", "127.0.0.1"]
        command += [f"--{name}={value}" for name, value in ARGUMENTS.items() if value is not True]
        command += [f"--port={port}", "--enforce-eager", "--skip-tokenizer-init", "--no-enable-prefix-caching"]
        other = {
            "kv_connector": "Peer",
            "kv_connector_module_path": "tests.integrations.vllm.peer",
            "kv_role": "kv_both",
        }
        connectors = {"connectors": [other, transfer_config(cluster, transfer_timeout_s=5)]}
        transfer = json.dumps(
            {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": connectors}
        )
        command += ["--tensor-parallel-size=2", "--kv-transfer-config", transfer]
        environment = os.environ | ENVIRONMENT | {"KVCLUSTER_SECRET": cluster.run.secret, "VLLM_SERVER_DEV_MODE": "1"}
        self._process = psutil.Popen(command, env=environment)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        family = [] if self._process.poll() is not None else [self._process, *self._process.children(recursive=True)]
        for process in family[:1]:
            process.terminate()
        for process in psutil.wait_procs(family, timeout=30)[1]:
            process.kill()

    def is_ready(self):
        assert self._process.poll() is None, "the server has ended"
        try:
            return self._opener.open(f"{self._url}/health", timeout=60).status == 200
        except OSError:
            return False

    def complete(self, tokens, num_tokens=8):
        body = {"prompt": tokens, "max_tokens": num_tokens, "temperature": 0, "ignore_eos": True}
        body["return_token_ids"] = True
        return self.post("v1/completions", body)["choices"][0]["token_ids"]

    def post(self, path, body):
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self._url}/{path}", json.dumps(body).encode(), headers)
        return json.load(self._opener.open(request, timeout=120))

    def metric(self, name):
        families = text_string_to_metric_families(self._opener.open(f"{self._url}/metrics", timeout=60).read().decode())
        (value,) = (s.value for family in families for s in family.samples if s.name == f"vllm:{name}_total")
        return value


def test_two_ranks_share_and_count_through_an_outage(tmp_path, monkeypatch):
    # The command looks up the version of a distribution called vllm, and the CPU build has another name.
    (tmp_path / "vllm-0.dist-info").mkdir()
    (tmp_path / "vllm-0.dist-info" / "METADATA").write_text("Name: vllm\nVersion: 0+cpu\n")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}{os.pathsep}{Path(__file__).parents[3]}", prepend=os.pathsep)
    tokens = prompt("server", 100)
    with LocalCluster() as cluster, Server(cluster, write_tiny_model(tmp_path / "model")) as server:
        wait_until(server.is_ready, timeout_s=500)
        cold = server.complete(tokens, 70)[:8]
        # The last two blocks leave when the engine has nothing else to do.
        wait_until(lambda: server.metric("kvcluster_saved_tokens") == 160)
        assert server.complete(tokens) == cold
        wait_until(lambda: server.metric("kvcluster_loaded_tokens") == 96)
        assert server.metric("external_prefix_cache_hits") == 96
        (instance,) = cluster.status().instances
        _, info = cluster.stub.get_instance_info("", instance.instance_id)
        assert list(info.location_spec_infos) == ["pp0.g0.0of2", "pp0.g0.1of2"]

        other = write_tiny_model(tmp_path / "other", seed=1)
        server.post("collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": other}})
        assert (updated := server.complete(tokens)) != cold
        wait_until(lambda: server.metric("kvcluster_saved_tokens") == 160 + 96)
        assert server.metric("kvcluster_loaded_tokens") == 96

        cluster.crash_leader()
        assert server.complete(tokens) == updated
        wait_until(lambda: server.metric("kvcluster_unanswered_lookups") == 1)
        assert server.metric("kvcluster_lookups") == 4
