import json
import os
import subprocess
import sys

from kvcluster import Config
from kvcluster._arena.supervisors import find_supervisor
from kvcluster._core.run import Run
from kvcluster._pool.memory.adoption import own_arena
from kvcluster._pool.memory.orphans import remove_orphans


def arena_in(folder, name, supervisor=None, is_owned=False):
    arena = own_arena(Run("run", Config(name=name, shm_path=str(folder)), ""), "node", 4096)
    if supervisor is not None:
        arena.header["supervisor"] = supervisor
    if not is_owned:
        arena.disown()
    return arena


def removed(folder, name=None, **options):
    return [verdict.cluster for verdict in remove_orphans(folder, name, **options) if not verdict.kept_because]


def test_only_arenas_that_no_pool_can_return_to_are_removed(tmp_path):
    own = find_supervisor(os.getpid())
    live = arena_in(tmp_path, "live", is_owned=True)
    arena_in(tmp_path, "orphan")
    arena_in(tmp_path, "reused-pid", own._replace(start_ticks=own.start_ticks - 1))
    arena_in(tmp_path, "container", own._replace(pid_namespace=1))
    arena_in(tmp_path, "later-release").header["version"] = 2
    (tmp_path / f"kvcluster-damaged-{'0' * 16}.arena").write_bytes(b"kv")
    (tmp_path / "notes.arena").write_text("mine")
    (tmp_path / f"kvcluster-link-{'0' * 16}.arena").symlink_to(tmp_path / "notes.arena")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as raylet:
        arena_in(tmp_path, "restarting", find_supervisor(raylet.pid))
        assert removed(tmp_path, dry_run=True) == ["damaged", "orphan", "reused-pid"]
        assert removed(tmp_path, "orphan") == ["orphan"]
        assert removed(tmp_path) == ["damaged", "reused-pid"]
    assert removed(tmp_path) == ["restarting"]
    assert removed(tmp_path, force=True) == ["container", "later-release"]
    assert {path.name for path in tmp_path.iterdir()} == {
        *(live.path.name, "notes.arena", f"kvcluster-link-{'0' * 16}.arena")
    }


def test_the_command_says_what_it_did_and_loads_no_ray(tmp_path):
    live, orphan = arena_in(tmp_path, "live", is_owned=True), arena_in(tmp_path, "orphan")
    command = [sys.executable, "-X", "importtime", "-m", "kvcluster", "clean", "--shm-path", tmp_path, "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "ray" not in {line.split()[-1] for line in result.stderr.splitlines()}
    report = json.loads(result.stdout)
    assert [each["path"] for each in report["removed"]] == [str(orphan.path)]
    assert [(each["path"], each["kept_because"]) for each in report["kept"]] == [
        (str(live.path), "its pool is running")
    ]
    assert list(tmp_path.iterdir()) == [live.path]
