import itertools

import pytest

from kvcluster import GroupConfig
from tests.client.support import Instance
from tests.harness import LocalCluster

_numbers = itertools.count()


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(memory_bytes=32 << 20, groups={"tair": GroupConfig(key_hash="tair")}) as shared:
        yield shared


@pytest.fixture
def stub(cluster):
    return cluster.stub


@pytest.fixture
def name():
    """An instance id that no other test uses."""
    return f"instance-{next(_numbers)}"


@pytest.fixture
def instance(stub, name):
    return Instance(stub, name)
