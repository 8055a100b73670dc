"""The parts of `down` that need no running Ray."""

from types import SimpleNamespace

import pytest

from kvcluster import Config
from kvcluster._ray import teardown
from kvcluster._ray.roster import Report


def test_the_advice_for_an_unreached_node_names_the_arenas_folder():
    for shm_path, command in (("/dev/shm", "clean"), ("/mnt/my shm", "clean --shm-path '/mnt/my shm'")):
        with pytest.raises(teardown.Unreached, match=f"a at b: it has left Ray.*`kvcluster {command}` there"):
            teardown._report_unswept(Config(shm_path=shm_path), {"a at b": "it has left Ray"}, purge=False)


def test_a_hung_pool_is_awaited_by_the_size_of_its_memory_and_not_of_its_disk():
    record = SimpleNamespace(config=Config(disk_path="/disk", disk_bytes="8TB"))
    roster = SimpleNamespace(record=record, reports=lambda _: {"pool-a": Report("a", memory_bytes=2 * 10**9)})
    assert teardown._pool_timeout_s(roster) == 220
