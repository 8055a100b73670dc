import itertools
from contextlib import closing

import pytest

from kvcluster import GroupConfig
from tests.tair.gateway.support import GrpcClient, HttpClient, cluster_with_gateway

_numbers = itertools.count()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_with_gateway(tmp_path_factory.mktemp("shared"), groups={"tair": GroupConfig(key_hash="tair")}) as one:
        yield one


@pytest.fixture
def name():
    """A name that no other test uses."""
    return f"name-{next(_numbers)}"


@pytest.fixture(params=[GrpcClient, HttpClient], ids=["grpc", "http"])
def client_class(request):
    return request.param


@pytest.fixture
def meta(cluster, client_class):
    with closing(client_class(cluster.gateway.endpoints)) as client:
        yield client


@pytest.fixture
def admin(cluster, client_class):
    with closing(client_class(cluster.gateway.endpoints, admin=True)) as client:
        yield client


@pytest.fixture
def http(cluster):
    with closing(HttpClient(cluster.gateway.endpoints)) as client:
        yield client
