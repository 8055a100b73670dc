"""For tests in which vLLM's scheduler drives the connector. Others bring a `cluster` of their own."""

import pytest

from tests.harness import LocalCluster
from tests.integrations.vllm.engines import write_model_without_weights


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model_without_weights(tmp_path_factory.mktemp("model"))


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
