import pytest

from tests.tair.files.rig import Cluster, FileSystem


@pytest.fixture
def file_system(monkeypatch):
    return FileSystem(monkeypatch)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def cluster(root, file_system):
    return Cluster(root)
