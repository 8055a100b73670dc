"""Two clusters of one name on one root, with real threads and the file system's own clock."""

import os

import pytest

from kvcluster import KVClusterError
from kvcluster._core.settings.shared_files import preset_storage
from kvcluster._tair.storage import claims
from kvcluster._tair.storage import manifest as shared_manifest
from kvcluster._tair.storage.manifest import Manifest
from kvcluster._tair.storage.purge import purge_shared_files
from tests.harness import LocalCluster
from tests.tair.files.rig import data_files, paths_of
from tests.tair.files.test_cluster import in_files


@pytest.fixture
def settings(root):
    return {"name": f"claims-{os.getpid()}", "gateway": True, "shared_files_path": str(root)}


@pytest.mark.parametrize("do_clocks_agree", [True, False])
def test_a_live_cluster_is_neither_purged_nor_taken_over(settings, root, monkeypatch, do_clocks_agree):
    if not do_clocks_agree:
        monkeypatch.setattr(shared_manifest, "CLAIM_LEASE_S", 0)
        monkeypatch.setattr(claims, "MIN_WATCH_S", 60)
    with LocalCluster(num_managers=2, **settings) as cluster:
        files = in_files(cluster, cluster.cache())
        uris = files.put([1])
        with pytest.raises(KVClusterError, match=f"another cluster named .* is running.* at {root}"):
            LocalCluster(num_pools=0, **settings)
        cluster.crash_leader()
        with pytest.raises(KVClusterError, match="is running"):
            purge_shared_files(cluster.config)
        assert (files.read([1]), data_files(root)) == ([1], paths_of(uris))
        assert list(files.put([2])) == [2]


def test_a_cluster_that_stops_in_order_leaves_no_claim_to_wait_for(settings, root):
    manifest = Manifest(preset_storage(str(root)), settings["name"], "next", 0)
    with LocalCluster(**settings) as cluster:
        in_files(cluster, cluster.cache())
        assert manifest.other_claims()
    assert not manifest.other_claims()


def test_a_crashed_cluster_is_succeeded_and_purged_once_its_claim_has_lapsed(settings, root, monkeypatch):
    monkeypatch.setattr(shared_manifest, "CLAIM_LEASE_S", 1)
    monkeypatch.setattr(claims, "MIN_WATCH_S", 0)
    with LocalCluster(**settings) as cluster:
        in_files(cluster, cluster.cache()).put([1])
        cluster.crash_leader()
    with LocalCluster(**settings) as cluster:
        assert in_files(cluster, cluster.cache()).read([1]) == [1]
        cluster.crash_leader()
    # As if the clock had stepped back by years.
    for path in root.rglob("*.claim"):
        os.utime(path, (1 << 32, 1 << 32))
    purge_shared_files(cluster.config)
    assert not data_files(root)
