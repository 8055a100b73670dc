import pytest

from tests.harness import LocalCluster


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(num_pools=2, memory_bytes=16 << 20) as cluster:
        yield cluster
