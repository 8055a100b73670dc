"""The parts of `down` that need no running Ray."""

import signal
import subprocess
from types import SimpleNamespace
from unittest import mock

import pytest

from kvcluster import Config, KVClusterError
from kvcluster._arena.supervisors import start_ticks
from kvcluster._ray.actors.roster import ActorReport
from kvcluster._ray.lifecycle import teardown
from kvcluster._ray.private_ray import loopback
from kvcluster._ray.private_ray.local import LocalRay


def test_the_advice_for_an_unreached_node_names_the_arenas_folder():
    for shm_path, command in (("/dev/shm", "clean"), ("/mnt/my shm", "clean --shm-path '/mnt/my shm'")):
        with pytest.raises(teardown.Unreached, match=f"a at b: it has left Ray.*`kvcluster {command}` there"):
            teardown._report_unswept(Config(shm_path=shm_path), {"a at b": "it has left Ray"}, purge=False)


@pytest.mark.parametrize(("disk_path", "swept"), [(None, ["in"]), ("/disk", ["out", "in"])])
def test_a_purge_sweeps_the_selected_nodes_and_with_a_disk_tier_all(monkeypatch, disk_path, swept):
    nodes = [SimpleNamespace(node_id=tier, labels={"tier": tier}) for tier in ("in", "out")]
    monkeypatch.setattr(teardown, "live_nodes", lambda: nodes)
    monkeypatch.setattr(teardown, "_sweep_nodes", sweep := mock.Mock(return_value={}))
    disk = {"disk_path": disk_path, "disk_bytes": "1GiB"} if disk_path else {}
    teardown._purge_nodes(Config(node_selector={"tier": "in"}, **disk))
    assert [node_id for call in sweep.call_args_list for node_id in call.args[2]] == swept


def test_a_hung_pool_is_awaited_by_the_size_of_its_memory_and_not_of_its_disk():
    record = SimpleNamespace(config=Config(disk_path="/disk", disk_bytes="8TB"))
    roster = SimpleNamespace(record=record, reports=lambda _: {"pool-a": ActorReport("a", memory_bytes=2 * 10**9)})
    assert teardown._pool_timeout_s(roster) == 220


def test_only_the_process_that_reported_is_killed():
    with subprocess.Popen(["sleep", "600"]) as process:
        ticks = start_ticks(process.pid)
        teardown._end_processes([ActorReport("a", process.pid, ticks - 1)])
        assert process.poll() is None
        teardown._end_processes([ActorReport("a", process.pid, ticks)])
        # A zombie's other threads may still hold its arena, so it must still be recognised.
        assert start_ticks(process.pid) == ticks
        assert process.poll() == -signal.SIGKILL


def test_a_lasting_ray_of_another_version_says_how_to_end_it(monkeypatch):
    monkeypatch.setattr(loopback, "join", mock.Mock(side_effect=RuntimeError("Version mismatch:\n    Ray: 2.49")))
    with pytest.raises(KVClusterError, match=r"\(Version mismatch: Ray: 2.49\).*`kill 123`"):
        LocalRay(lasting=True)._join(123)
