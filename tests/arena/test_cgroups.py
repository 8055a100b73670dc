"""A pool's memory against its cgroups' limits, on trees laid out as the kernel lays them out."""

from functools import partial
from pathlib import Path

import pytest

from kvcluster import Config, KVClusterError
from kvcluster._core.run import Run
from kvcluster._pool.memory import adoption
from kvcluster._pool.memory.cgroups import memory_room
from kvcluster._pool.memory.mounts import file_system_of
from tests.ray.support import shm_folder

MIB = 1 << 20


class Process:
    """A stand-in for /proc/self, in the cgroup `path`, of which the part below `root` is mounted."""

    def __init__(self, folder, version, path="/pod/container", root="/"):
        self.folder, self.version, self.mount = folder, version, folder / "my cgroups"
        mount = str(self.mount).replace(" ", r"\040")
        kind = "cgroup2 cgroup2 rw" if version == 2 else "cgroup cgroup rw,cpu,memory"
        (folder / "mountinfo").write_text(f"1 0 0:1 / / rw - ext4  rw\n2 1 0:2 {root} {mount} rw shared:1 - {kind}\n")
        (folder / "cgroup").write_text(f"0::{path}\n" if version == 2 else f"4:cpu,memory:{path}\n0::/\n")

    def set(self, path, limit_mib, used_mib=0, cached_mib=0, stat=""):
        cgroup, used, cached = self.mount / path, (used_mib + cached_mib) * MIB, cached_mib * MIB
        cgroup.mkdir(parents=True, exist_ok=True)
        if self.version == 2:
            files = {"max": "max" if limit_mib is None else limit_mib * MIB, "current": used}
            files["stat"] = f"file {used}\nshmem {used - cached}\ninactive_file {cached}"
        else:
            files = {"limit_in_bytes": (limit_mib or 1 << 42) * MIB, "usage_in_bytes": used}
            files["stat"] = f"total_cache {used}\n{stat}total_active_file {cached}"
        for name, content in files.items():
            (cgroup / f"memory.{name}").write_text(f"{content}\n")


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def version(request):
    return request.param


def test_the_tightest_level_counts_and_cached_files_do_not(tmp_path, version):
    process = Process(tmp_path, version)
    process.set("pod", 100, used_mib=60, cached_mib=30)
    process.set("pod/container", None, used_mib=10)
    assert memory_room(tmp_path) == (40 * MIB, 100 * MIB, process.mount / "pod")
    process.set("pod/container", 30, used_mib=10)
    assert memory_room(tmp_path) == (20 * MIB, 30 * MIB, process.mount / "pod/container")


@pytest.mark.parametrize(("path", "root"), [("/", "/"), ("/pod/container", "/pod/container")])
def test_a_container_finds_its_limit_at_the_top_of_its_mount(tmp_path, version, path, root):
    Process(tmp_path, version, path, root).set("", 50)
    assert memory_room(tmp_path).free_bytes == 50 * MIB


def test_v1_tells_of_a_limit_above_the_mount(tmp_path):
    Process(tmp_path, 1, root="/pod/container").set("", None, stat=f"hierarchical_memory_limit {MIB}\n")
    assert memory_room(tmp_path).free_bytes == MIB


@pytest.mark.parametrize(("path", "root"), [("/../other", "/"), ("/other", "/pod")])
def test_another_cgroups_limit_is_not_taken_for_ours(tmp_path, version, path, root):
    Process(tmp_path, version, path, root).set("", 50)
    assert memory_room(tmp_path) is None


def test_this_machines_own_files_can_be_read():
    assert file_system_of(Path("/proc/self/missing")) == "proc"
    assert (room := memory_room()) is None or 0 < room.free_bytes <= room.limit_bytes


def test_a_new_or_resized_arena_beyond_the_limit_is_refused(tmp_path, version, monkeypatch):
    process = Process(tmp_path, version)
    monkeypatch.setattr(adoption, "memory_room", partial(memory_room, tmp_path))
    with shm_folder() as shm:
        run = Run("run", Config(shm_path=str(shm)), "")
        process.set("pod", 8)
        with pytest.raises(KVClusterError, match=r"cgroup .*pod has 8 MiB free.*memory_bytes.*--memory"):
            adoption.own_arena(run, "node", 8 * MIB)
        assert not list(shm.iterdir())

        arena = adoption.own_arena(run, "node", 5 * MIB)
        process.set("pod", 8, used_mib=5)
        with pytest.raises(KVClusterError, match=r"cgroup .* beside its present arena"):
            adoption.check_room(run.config, 4 * MIB, arena.pool_id)
        arena.disown()
        with pytest.raises(KVClusterError, match=r"cgroup .* beside its present arena"):
            adoption.own_arena(run, "node", 4 * MIB, arena.pool_id)
        adoption.check_room(run.config, 5 * MIB, arena.pool_id)
        assert list(shm.iterdir()) == [arena.path]
