"""`kvcluster drain` without Ray, on real sockets, shared memory and files."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from kvcluster._cli import app
from kvcluster._client.admin import drains
from kvcluster._client.admin.admin import Admin
from tests.harness import LocalCluster, blocks_for


def run(cluster, *arguments):
    environment = {"KVCLUSTER_ADDRESS": ",".join(cluster.addresses), "KVCLUSTER_SECRET": cluster.run.secret}
    return CliRunner().invoke(app, ["drain", *arguments], env=environment, catch_exceptions=False)


def pool_on(cluster, node_id):
    return next(pool for pool in cluster.status().pools if pool.node_id == node_id)


def test_a_disk_tier_moves_with_several_instances_and_sizes(tmp_path):
    with LocalCluster(3, memory_bytes=1 << 20, disk_path=str(tmp_path), disk_bytes=16 << 20) as cluster:
        stored = {}
        for block_bytes, num_blocks in ((100, 700), (4096, 1000), (300_000, 20)):
            cache, keys = cluster.cache(f"of-{block_bytes}", block_bytes, node_id="node-1"), np.arange(num_blocks)
            assert cache.put(keys, blocks_for(keys, block_bytes)).num_stored == num_blocks
            stored[cache] = keys, blocks_for(keys, block_bytes)
        pool = pool_on(cluster, "node-1")
        assert pool.num_blocks == 1720 and pool.used_bytes > 8 * pool.memory_bytes

        done = run(cluster, pool.address, "--timeout", "2m", "--json")

        report = json.loads(done.stdout)
        assert (done.exit_code, report["num_moved"], report["num_left"], report["num_evicted"]) == (0, 1720, 0, 0)
        assert pool_on(cluster, "node-1").is_draining
        cluster.crash_pool(1)
        for cache, (keys, blocks) in stored.items():
            out = np.zeros_like(blocks)
            assert cache.get(keys, out) == len(keys) and (out == blocks).all()


def test_nodes_that_leave_together_send_each_other_nothing():
    with LocalCluster(3) as cluster:
        keys = np.arange(50)
        cluster.cache(node_id="node-2").put(keys, blocks_for(keys, 4096))
        # The roomiest target is then the other node that leaves.
        cluster.cache(node_id="node-0").put([99], blocks_for([99], 4096))
        reports = drains.drain_together(Admin(cluster.stub.shared_session), ["node-2", "node-1"], 60)
        assert [(report.num_moved, report.num_left) for report in reports] == [(50, 0), (0, 0)]


def test_self_is_the_one_node_on_this_machine():
    with LocalCluster(1) as cluster:
        cluster.cache().put([1, 2], blocks_for([1, 2], 4096))
        done = run(cluster, "--self")
        assert done.exit_code == 1
        assert "node-0 is not clear" in done.stdout and "left     2 blocks" in done.stdout
        assert "no other pool" in done.stdout
        assert run(cluster, "--self", "--undo").exit_code == 0 and not pool_on(cluster, "node-0").is_draining

        cluster.start_pool(1)
        cluster.wait_for_pools()
        with pytest.raises(ValueError, match="2 nodes run on this machine"):
            run(cluster, "--self")
        status = cluster.status()
        for actor in (*status.pools, *status.managers):
            actor.address = "192.0.2.1:1"
        assert drains.own_node(status) is None


@pytest.mark.parametrize("arguments", [(), ("node-0", "--self")])
def test_it_needs_one_node(arguments):
    done = CliRunner().invoke(app, ["drain", *arguments])
    assert done.exit_code == 2 and "either NODE" in done.output
