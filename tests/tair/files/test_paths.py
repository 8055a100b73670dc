"""No name leads outside a storage's root, and only allocated files are deleted."""

import os
import random
from urllib.parse import quote

import pytest

from kvcluster import KVClusterError
from kvcluster._net.interfaces import TICK_S
from kvcluster._tair.storage.job_queue import HANG_TIMEOUT_S
from kvcluster._tair.storage.paths import folder_name, is_folder_name
from tests.tair.files.rig import data_files, paths_of

ODD_NAMES = [
    ".",
    "..",
    "../..",
    "/etc",
    "a/b",
    "a~2fb",
    "a\0b",
    ".kvcluster",
    "a?b#c%2e",
    " é\n",
    "x" * 512,
    "界" * 512,
]


def test_distinct_names_get_distinct_plain_folders():
    rng = random.Random(0)
    names = {"".join(rng.choices("./~2fea\0é", k=rng.randint(1, 5))) for _ in range(5000)}
    names |= {"x" * 300 + name for name in list(names)[:200]} | {*ODD_NAMES}
    names |= {folder_name(name) for name in names}
    folders = {folder_name(name) for name in names}
    assert len(folders) == len(names)
    assert all(is_folder_name(name) and quote(name, safe="") == name and len(name) < 256 for name in folders)
    assert folder_name("Qwen3-8B_v1.2") == "Qwen3-8B_v1.2"


def test_odd_names_stay_inside_the_root(cluster, root, tmp_path):
    instances = [cluster.instance(name, specs=sorted(ODD_NAMES)) for name in ODD_NAMES]
    paths = set().union(*(paths_of(instance.put([1])) for instance in instances))
    assert len(paths) == len(ODD_NAMES) ** 2
    assert all(path.resolve().parents[2] == root for path in paths)
    assert data_files(tmp_path) == paths
    cluster.restart()
    for instance in instances:
        assert instance.read([1]) == [1]
        instance.trim()
    cluster.advance(1.1)
    assert data_files(tmp_path) == set()


def test_root_without_a_slash_is_still_a_folder(cluster, tmp_path):
    cluster.add_storage("more", f"{tmp_path}/x/../more")
    cluster.create_group("team", candidates=["more"])
    (path,) = paths_of(cluster.instance(group="team").put([1]))
    assert path.parent == tmp_path / "more/model/tp0"


def test_a_root_that_the_leader_makes_is_private(cluster, root):
    (path,) = paths_of(cluster.instance().start([1]).uris)
    assert {folder.stat().st_mode & 0o777 for folder in path.parents[:3]} == {0o700}


def test_folders_get_the_roots_permissions(cluster, root):
    root.chmod(0o777)
    (path,) = paths_of(cluster.instance().start([1]).uris)
    assert {folder.stat().st_mode & 0o777 for folder in path.parents[:2]} == {0o777}


@pytest.mark.root
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_folders_get_the_roots_owner_and_group(cluster, root):
    os.chown(root, 1234, 5678)
    (path,) = paths_of(cluster.instance().start([1]).uris)
    assert {(folder.stat().st_uid, folder.stat().st_gid) for folder in path.parents[:2]} == {(1234, 5678)}


def test_making_many_folders_slowly_is_not_taken_for_a_hang(cluster, monkeypatch):
    instance, real_mkdir = cluster.instance(specs=["tp0", "tp1", "tp2"]), os.mkdir
    files = cluster.leader.manager.term.plugin

    def slow_mkdir(*arguments, **options):
        for _ in range(round(HANG_TIMEOUT_S / 3 / TICK_S)):
            files._storages.by_name["nfs_01"].queue.on_tick()
        real_mkdir(*arguments, **options)

    monkeypatch.setattr(os, "mkdir", slow_mkdir)
    assert list(instance.put([1])) == [1]


def test_link_in_place_of_a_folder_fails_only_that_instances_writes(cluster, root, tmp_path):
    (tmp_path / "outside").mkdir()
    (root / "model").symlink_to(tmp_path / "outside")
    instance = cluster.instance()
    with pytest.raises(KVClusterError, match="model/tp0: it is a link or a file"):
        instance.start([1])
    assert os.listdir(tmp_path / "outside") == []
    assert list(cluster.instance("other").put([1])) == [1]
    (root / "model").unlink()
    assert list(instance.put([1])) == [1]


def test_deletion_spares_strangers_and_follows_no_link(cluster, root, tmp_path):
    instance, moved = cluster.instance(), cluster.instance("moved")
    (linked,), (behind_link,) = paths_of(instance.put([1])), paths_of(moved.put([1]))
    strangers = {linked.with_name("1"), linked.with_name("2_0000000000000001"), tmp_path / "target"}
    for path in strangers:
        path.touch()
    linked.unlink()
    linked.symlink_to(tmp_path / "target")
    (root / "moved").rename(tmp_path / "moved")
    (root / "moved").symlink_to(tmp_path / "moved")
    cluster.remove_instance("model")
    moved.trim()
    cluster.restart()
    cluster.advance(3.1)
    assert not linked.is_symlink()
    assert all(path.exists() for path in (*strangers, behind_link))


def test_file_that_will_not_go_is_tried_again(cluster, root):
    instance = cluster.instance()
    (path,) = paths_of(instance.put([1]))
    path.unlink()
    path.mkdir()
    instance.remove([1])
    cluster.advance(1.1)
    path.rmdir()
    path.touch()
    cluster.advance(2.1)
    assert data_files(root) == set()
