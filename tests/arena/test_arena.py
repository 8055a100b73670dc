import os
import stat

import pytest

from kvcluster import Config, KVClusterError
from kvcluster._arena.arena import map_arena
from kvcluster._arena.supervisors import find_supervisor
from kvcluster._core.run import Run
from kvcluster._pool.memory.adoption import own_arena
from kvcluster._pool.memory.orphans import delete_unlocked_arenas


def run_in(folder, run_id="run", name="name"):
    return Run(run_id, Config(name=name, shm_path=str(folder)), "")


def test_an_arena_is_its_owners_alone_and_reserved_in_full(tmp_path):
    umask = os.umask(0)
    try:
        file = own_arena(run_in(tmp_path), "node", 1 << 20).path.stat()
    finally:
        os.umask(umask)
    assert stat.S_IMODE(file.st_mode) == 0o600
    assert file.st_blocks * 512 >= 1 << 20


def test_too_small_a_folder_is_a_clear_error_and_leaves_nothing(tmp_path):
    usage = os.statvfs(tmp_path)
    with pytest.raises(KVClusterError, match=r"has .* free, and the pool needs .*memory_bytes.*--shm-size"):
        own_arena(run_in(tmp_path), "node", 2 * usage.f_blocks * usage.f_frsize)
    assert list(tmp_path.iterdir()) == []


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(KVClusterError, match="missing: No such file"):
        own_arena(run_in(tmp_path / "missing"), "node", 4096)


def test_only_an_unowned_arena_of_the_same_run_is_adopted(tmp_path):
    first, second = (own_arena(run_in(tmp_path), "node", 4096) for _ in range(2))
    assert first.pool_id != second.pool_id
    first.disown()
    adopted = own_arena(run_in(tmp_path), "node", 4096)
    assert adopted.pool_id == first.pool_id
    adopted.disown()
    later = own_arena(run_in(tmp_path, "later"), "node", 4096)
    assert set(tmp_path.iterdir()) == {second.path, later.path}


def test_cleaning_up_spares_live_arenas_and_other_clusters(tmp_path):
    live, dead, other = (own_arena(run_in(tmp_path, name=name), "node", 4096) for name in ("a", "a", "a-b"))
    dead.disown()
    other.disown()
    delete_unlocked_arenas(run_in(tmp_path, name="a").config)
    assert set(tmp_path.iterdir()) == {live.path, other.path}


def test_a_restarting_pool_keeps_its_arena_from_another_cluster_of_the_same_name(tmp_path):
    def restarting(run_id, node_id):
        arena = own_arena(run_in(tmp_path, run_id), node_id, 4096)
        arena.header["supervisor"] = find_supervisor(os.getpid())
        arena.disown()
        return arena.path

    theirs, ours = restarting("theirs", "their-node"), restarting("ours", "our-node")
    delete_unlocked_arenas(run_in(tmp_path).config)
    assert set(tmp_path.iterdir()) == {theirs, ours}
    delete_unlocked_arenas(run_in(tmp_path).config, "ours")
    assert set(tmp_path.iterdir()) == {theirs}
    # A node has one pool of a name, so nothing else can return to this arena.
    successor = restarting("later", "their-node")
    assert set(tmp_path.iterdir()) == {successor}


def test_a_client_maps_only_a_whole_file_with_the_token(tmp_path):
    arena = own_arena(run_in(tmp_path), "node", 4096)
    arena.data[:3] = 7
    assert map_arena(str(arena.path), arena.token).data[:4].tolist() == [7, 7, 7, 0]
    assert map_arena(str(arena.path), b"0" * 32) is None
    (tmp_path / "cut").write_bytes(arena.path.read_bytes()[:-1])
    assert map_arena(str(tmp_path / "cut"), arena.token) is None
