import pytest

from tests.harness import LocalCluster


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(2, memory_bytes=48 << 20) as cluster, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVCLUSTER_SECRET", cluster.run.secret)
        yield cluster


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device(request.param)
