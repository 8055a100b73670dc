"""For tests in which vLLM's scheduler drives the connector. Others bring a `cluster` of their own."""

import pytest

from tests.harness import LocalCluster
from tests.integrations.vllm.engines import tiny_config


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from vllm import ModelRegistry
    from vllm.model_executor.models.llama import LlamaForCausalLM

    # Left to itself, vLLM starts another interpreter to inspect the architecture.
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    folder = tmp_path_factory.mktemp("model")
    tiny_config(architectures=["LlamaForCausalLM"], max_position_embeddings=1 << 16).save_pretrained(folder)
    (folder / "model.bin").write_bytes(b"never loaded")
    return str(folder)


@pytest.fixture
def cluster(request, monkeypatch):
    with LocalCluster(**{"memory_bytes": 32 << 20, "groups": {"team": {}}} | getattr(request, "param", {})) as cluster:
        monkeypatch.setenv("KVCLUSTER_SECRET", cluster.run.secret)
        yield cluster


@pytest.fixture
def start(cluster, model):
    from tests.integrations.vllm.rig import Rig

    rigs = []

    def start(**options):
        rigs.append(Rig(cluster, model, **options))
        return rigs[-1]

    yield start
    for rig in rigs:
        rig.close()
