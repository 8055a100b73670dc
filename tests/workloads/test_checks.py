"""The workloads' checks must be able to fail, and must leave a user's cluster as they found it."""

from contextlib import closing

import pytest

import kvcluster
from kvcluster._ray.private_ray.local import LocalRay
from kvcluster._workloads import witness
from kvcluster._workloads.bench.options import BenchOptions, Section
from kvcluster._workloads.bench.rig import Rig
from kvcluster._workloads.bench.sections import measure
from kvcluster._workloads.content import Content, numbered_keys
from kvcluster._workloads.replay.leaks import count_leaked_bytes
from kvcluster._workloads.replay.options import ReplayOptions
from kvcluster._workloads.replay.private import PrivateCluster
from kvcluster._workloads.replay.run import run_replay
from kvcluster._workloads.testbed import connect, open_cache, temporary_instance, unique_name

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def private():
    with (
        LocalRay() as ray,
        kvcluster.start(name=unique_name("checks"), memory_bytes=4 << 20, groups=witness.GROUPS) as cluster,
    ):
        yield PrivateCluster(ray, cluster, ray.node_ids)


@pytest.fixture
def stub(private):
    return connect(private.cluster)


def instance_ids(private):
    return {instance.instance_id for instance in private.cluster.status().instances}


@pytest.mark.parametrize("was_node_emptied", [False, True])
def test_vanished_witness_blocks_are_lost_unless_their_node_was_emptied(private, stub, was_node_emptied):
    with closing(witness.Witness(stub, grace_s=0.1)) as watcher:
        watcher.write_to([private.head_node_id])
        with watcher.watching():
            pass
        assert watcher.audit() == 0 < watcher.num_checked
        assert stub.trim_cache(instance_id=watcher.instance_id)
        num_lost = watcher.audit([private.head_node_id if was_node_emptied else "another node"])
    assert (num_lost == 0) == was_node_emptied


def test_a_removed_witness_block_that_returns_is_noticed(private, stub):
    with closing(witness.Witness(stub)) as watcher:
        watcher.write_to([private.head_node_id])
        with watcher.watching():
            pass
        watcher.audit()
        # Watching takes at least two probes, and an audit keeps the first block and removes the second.
        with closing(open_cache(stub, watcher.instance_id, 64, group=witness.GROUP)) as cache:
            assert cache.put(numbered_keys(1, 1), Content(64).blank(1)).num_stored == 1
        watcher.audit()
    assert watcher.num_revived == 1


def test_a_write_that_stays_open_counts_as_leaked(private, stub):
    writer = connect(private.cluster)
    with temporary_instance(private.cluster, "test") as instance_id:
        with closing(open_cache(writer, instance_id, 4096)) as cache:
            cache.put([1], Content(4096).blank(1))
        _, write = writer.start_write_cache("", instance_id, numbered_keys(0, 10), [], [], 600)
        assert count_leaked_bytes(private, stub, 4096, timeout_s=0.1) > 0
        writer.finish_write_cache("", instance_id, write.write_session_id, 0, [])
    assert count_leaked_bytes(private, stub, 4096) == 0


def test_a_replay_on_a_running_cluster_removes_its_instance(private):
    before = instance_ids(private)
    options = ReplayOptions(cluster=private.cluster.config.name, num_requests=200, num_workers=2, block_bytes=256)
    report = run_replay(options, lambda text, fraction: None)
    assert (report.requests, report.wrong_blocks) == (200, 0) and report.hit_rate > 0
    assert instance_ids(private) == before


def test_bench_neither_disturbs_nor_overfills_a_running_cluster(private):
    before = private.cluster.status()
    with closing(Rig(BenchOptions(cluster=before.name), False, print)) as rig:
        # The worker's sections use no cluster.
        sections = [each for each in Section if each not in (Section.TREE, Section.RESHARD, Section.SHIFT)]
        rows = [row for section in sections for row in measure(section, rig)]
    assert [row.verdict for row in rows] == ["skipped"] * len(sections)
    assert "would evict" in rows[0].note and "private cluster" in rows[-1].note
    after = private.cluster.status()
    assert (after.leader, after.instances) == (before.leader, before.instances)
