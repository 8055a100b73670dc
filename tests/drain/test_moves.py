"""Drains on the simulated cluster: real managers, pools and arenas, with a fake clock and network."""

import numpy as np
import pytest

from kvcluster import GroupConfig
from kvcluster._client.admin import drains
from kvcluster._core.records import FREE, ROW
from kvcluster._manager import index
from kvcluster._manager.drain import evacuation
from kvcluster._pool.pool import Pool
from kvcluster._protocol import messages as m
from kvcluster._protocol.drain_messages import Copied, Copy, HashOpen
from tests.simulation.audit import audit
from tests.simulation.scripting import KEYS, await_new_leader, index_of, other_host, put_on, sent
from tests.simulation.world import World

STEPS = [Copy, HashOpen, Copied, m.Commit, m.Committed]
BLOCK_BYTES = 256


def keys_in(world, pool):
    entries = world.directory(pool).arena.entries
    return sorted(entries["key"][entries["state"] != FREE].tolist())


def fill_a_follower(world, keys=KEYS, instance_id="one"):
    """Returns the number and the node of a pool that does not share the leader's host."""
    number = index_of(other_host(world))
    put_on(world, f"host-{number}", keys, instance_id)
    return number, f"node-{number}"


def begin_drain(world, node_id, timeout_s=30.0):
    client = world.client()
    return client.begin(client.drain, node_id, timeout_s)


@pytest.mark.parametrize("instance_id", ["one", "two"])
def test_blocks_move_and_the_node_takes_no_more_until_the_drain_is_undone(instance_id):
    with World() as world:
        source, node = fill_a_follower(world, instance_id=instance_id)
        num_parts, client = len(keys_in(world, source)), world.client(f"host-{source}")
        report = client.drain(node)
        assert (report.num_moved, report.num_left, report.problems, report.new_leader) == (num_parts, 0, [], None)
        assert keys_in(world, source) == [] and client.get(instance_id, KEYS) == 3

        assert client.put("one", [7]).num_stored == 1 and keys_in(world, source) == []
        client.undrain(node)
        assert client.put("one", [8]).num_stored == 1 and keys_in(world, source) == [8]
        assert audit(world) == 5


def test_a_reader_that_found_a_block_before_it_moved_still_reads_it_and_a_late_one_drops_nothing():
    with World() as world:
        _, node = fill_a_follower(world)
        reader = world.client()
        uris = reader.locate("one", KEYS)
        report = begin_drain(world, node)
        world.wait_for(sent(world, m.Committed))
        world.run_for(1.0)
        assert reader.locate("one", KEYS) != uris and reader.read_uri(uris[0])
        world.wait_for(report)
        assert not reader.read_uri(uris[0]) and reader.get("one", KEYS) == 3


@pytest.mark.parametrize("policy", ["lru", "adaptive"])
def test_pinned_and_hot_prefixes_go_first_and_parents_before_children(policy, monkeypatch):
    monkeypatch.setattr(evacuation, "_BATCH_PARTS", 2)
    with World(policy=policy) as world:
        source, node = fill_a_follower(world, [30, 31])
        client = world.client(f"host-{source}")
        assert client.pin("one", [30, 31])
        for first in (10, 20, 40):
            client.put("one", [first, first + 1, first + 2])
        client.put("one", [50])
        client.get("one", [10, 11, 12])
        client.put("one", [50])
        # A block is hot, and its ancestors are not.
        client.put("one", [60])
        client.locate("one", [22])
        copies = sent(world, Copy)
        assert client.drain(node).problems == []
        order = [key for copy in copies for key in np.frombuffer(copy.rows, ROW)["key"].tolist()]
        assert order[:2] == [30, 31] and order[-3:] == [40, 41, 42]
        assert [key for key in order if 10 <= key < 30] == [20, 21, 22, 10, 11, 12]


@pytest.mark.parametrize("policy", ["lru", "adaptive"])
def test_a_full_cache_gives_up_its_coldest_blocks_and_no_more(policy):
    with World(memory_bytes=16 * BLOCK_BYTES, policy=policy) as world:
        clients = [world.client(host.name) for host in world.hosts]
        for key in range(32):
            assert clients[key % 2].put("one", [key]).num_stored == 1
        report = clients[0].drain("node-1")
        assert (report.num_moved, report.num_evicted, report.num_left) == (8, 16, 0)
        assert keys_in(world, 0) == list(range(16, 32))


def test_a_group_at_its_quota_loses_nothing_while_its_blocks_are_listed_twice():
    with World(groups={"default": GroupConfig.model_construct(quota_bytes=3 * BLOCK_BYTES)}) as world:
        _, node = fill_a_follower(world)
        assert world.client().drain(node).num_moved == 3
        assert audit(world) == 3


def test_a_full_index_loses_nothing():
    with World(max_blocks=16) as world:
        _, node = fill_a_follower(world, list(range(16)))
        assert world.client().drain(node).num_moved == 16
        assert audit(world) == 16


def test_blocks_without_room_stay_readable_and_are_reported():
    with World(memory_bytes=16 * BLOCK_BYTES) as world:
        source, node = fill_a_follower(world)
        client = put_on(world, f"host-{1 - source}", list(range(100, 115)))
        assert client.pin("one", list(range(100, 115))) and client.pin("one", KEYS)
        report = client.drain(node, 1000.0)
        assert (report.num_moved, report.num_left, report.left_bytes) == (1, 2, 2 * BLOCK_BYTES)
        assert "no room" in report.problems[0]
        assert keys_in(world, source) == [2, 3] and client.get("one", KEYS) == 3


def test_the_only_pool_keeps_its_blocks():
    with World(num_hosts=1) as world:
        client = put_on(world, "host-0")
        report = client.drain("node-0")
        assert report.num_left == 3 and "no other pool" in report.problems[0] and "no standby" in report.problems[1]
        assert client.get("one", KEYS) == 3


def test_a_drain_that_ran_out_of_time_can_be_taken_up_again():
    with World() as world:
        _, node = fill_a_follower(world)
        client = world.client()
        first = client.drain(node, 0.0)
        assert (first.num_moved, first.num_left, first.problems) == (0, 3, ["the time ran out"])
        # This one ends while the originals are still kept for readers.
        assert client.drain(node, 1.0).num_moved == 3
        world.wait_for(lambda: world.state.drains[node].emptied_pool)


def test_a_drain_that_gave_up_is_tried_again_whatever_its_timeout():
    with World() as world:
        source, node = fill_a_follower(world)
        client, other = world.client(), f"node-{1 - source}"
        client.drain(other)
        assert client.drain(node, 3600.0).num_left == 3
        client.undrain(other)
        assert client.drain(node, 30.0).num_left == 0 and keys_in(world, source) == []


def test_a_drain_outlasts_a_failover_that_takes_longer_than_an_absence_may(monkeypatch):
    with World() as world:
        source, node = fill_a_follower(world)
        send_entries, read_at_s = Pool.work, world.scheduler.now_s + 15
        monkeypatch.setattr(Pool, "work", lambda pool: pool._reactor.now_s() >= read_at_s and send_entries(pool))
        result = begin_drain(world, node, 60.0)
        world.wait_for(sent(world, Copy))
        world.leader.kill()
        (report,) = world.wait_for(result)
        assert report.num_left == 0 and keys_in(world, source) == []


def test_a_write_that_is_open_moves_once_it_has_finished():
    with World() as world:
        source, node = fill_a_follower(world)
        writer = world.client(f"host-{source}")
        world.at_next(m.FinishPut, lambda end: end.delay(3.0))
        writer.begin(writer.put, "one", [7])
        world.run_for(0.5)
        assert world.client().drain(node).num_moved == 4
        assert keys_in(world, source) == [] and audit(world) == 4


def test_damaged_bytes_are_dropped_and_not_spread():
    with World() as world:
        source, node = fill_a_follower(world)
        world.corrupt(source, key=3)
        report = world.client().drain(node)
        assert (report.num_moved, report.num_damaged, report.num_left) == (2, 1, 0)
        assert keys_in(world, 1 - source) == [1, 2]


def test_a_target_that_the_source_cannot_reach_is_passed_over():
    with World(num_hosts=3, num_managers=1) as world:
        put_on(world, "host-1")
        put_on(world, "host-0", [9])
        world.wires.cut(["host-1"], ["host-2"])
        assert world.client().drain("node-1", 60.0).num_moved == 3
        assert keys_in(world, 0) == [*KEYS, 9] and audit(world) == 4


def test_the_leader_leaves_after_the_blocks():
    with World() as world:
        old, client = world.leader, put_on(world, world.leader.host)
        report = client.drain(f"node-{index_of(old.host)}")
        assert (report.num_moved, report.new_leader, report.problems) == (3, world.leader.name, [])
        assert world.leader.host != old.host and audit(world) == 3


def test_an_emptied_pool_that_leaves_is_forgotten_and_one_that_returns_as_a_new_node_is_used():
    with World() as world:
        source, node = fill_a_follower(world)
        client = world.client()
        client.drain(node)
        world.lose_host(source)
        world.run_for(0.1)
        world.return_host(source)
        world.wait_for(lambda: not world.state.drains and world.is_whole())
        put_on(world, f"host-{source}", [7])
        assert keys_in(world, source) == [7]

        client.drain(world.hosts[source].node_id)
        world.lose_host(source)
        world.run_for(6.0)
        assert len(client.status().pools) == 1 and audit(world) == 4


def test_the_other_disks_keep_their_blocks_through_a_restart_of_ray_without_the_drained_node():
    with World(memory_bytes=4096, disk_bytes=1 << 18, cold_start_wait_s=3.0) as world:
        keys = list(range(40))
        source, node = fill_a_follower(world, keys)
        assert world.client().drain(node).num_moved == 40
        world.lose_host(source)
        world.run_for(6.0)
        world.stop_pools()
        world.run_for(0.5)
        world.end_ray()
        world.start_missing()
        world.run_for(6.0)
        assert world.client().get("one", keys) == 40


@pytest.mark.parametrize("step", STEPS, ids=lambda step: step.__name__)
@pytest.mark.parametrize("removal", ["remove", "trim"])
def test_a_removal_in_mid_move_takes_both_copies_for_good(step, removal):
    with World() as world:
        _, node = fill_a_follower(world)
        client, steps = world.client(), sent(world, step)
        world.at_next(step, lambda end: end.delay(0.5))
        begin_drain(world, node)
        world.wait_for(steps)
        assert client.remove("one", KEYS) if removal == "remove" else client.trim("one")
        world.run_for(0.6)
        world.leader.kill()
        audit(world)
        assert keys_in(world, 0) == keys_in(world, 1) == []


def test_no_block_escapes_a_trim_that_is_under_way(monkeypatch):
    monkeypatch.setattr(index, "_SWEEP_SLICE_BLOCKS", 1)
    with World() as world:
        _, node = fill_a_follower(world)
        client, term = world.client(), world.roles[world.leader].term
        instance = term.index.catalog.named("one")
        sweep = term.index.sweep(index.PartFilter(before_generation=term.index.next_generation), instance)
        next(sweep)
        report = begin_drain(world, node)
        world.run_for(3.0)
        list(sweep)
        assert world.wait_for(report)[0].num_moved == 0 and client.locate("one", KEYS) == []


@pytest.mark.parametrize("step", [*STEPS, None], ids=lambda step: step.__name__ if step else "grace")
@pytest.mark.parametrize("victim", ["leader", "source", "target"])
def test_a_crash_in_mid_move_loses_nothing_and_leaves_no_duplicate(step, victim):
    with World() as world:
        source, node = fill_a_follower(world, instance_id="two")
        old = world.leader
        process = {"leader": old, "source": world.processes[f"pool-{source}"]}.get(victim)
        process = process or world.processes[f"pool-{1 - source}"]
        world.at_next(step or m.Committed, lambda _: world.scheduler.call_later(0.002 if step else 1.0, process.kill))
        report = begin_drain(world, node)
        world.wait_for(lambda: not process.is_alive)
        if victim == "leader":
            await_new_leader(world, old)
        world.scheduler.call_later(0.5, world.start_missing)
        assert world.wait_for(report)[0].problems == []
        assert keys_in(world, source) == [] and keys_in(world, 1 - source) == [1, 1, 2, 2, 3, 3]
        assert audit(world) == 3


def test_the_originals_stay_if_the_target_is_lost_at_once():
    with World(num_hosts=3, num_managers=1) as world:
        put_on(world, "host-0", [9])
        put_on(world, "host-1")
        world.at_next(m.Committed, lambda _: world.scheduler.call_later(0.5, world.processes["pool-2"].kill))
        assert world.client().drain("node-1").problems == []
        assert keys_in(world, 0) == [*KEYS, 9]
        # What the lost target brings back is older than the second copy, and so spare. The audit drops it.
        assert audit(world) == 4 and keys_in(world, 2) == []


def test_a_new_leader_knows_the_originals_as_spare_though_the_drain_was_undone():
    with World() as world:
        source, node = fill_a_follower(world)
        client = world.client()
        begin_drain(world, node)
        world.wait_for(sent(world, m.Committed))
        client.undrain(node)
        world.leader.kill()
        assert keys_in(world, source) == keys_in(world, 1 - source) == KEYS
        # The audit drops all that is spare.
        assert audit(world) == 3 and keys_in(world, source) == []


@pytest.mark.parametrize(
    ("node", "timeout_s", "cause"),
    [
        ("", 1, "name a node"),
        ("node-", 1, "fits 2 nodes"),
        ("elsewhere", 1, "no node .* 'elsewhere'"),
        ("node-0", -1, "timeout"),
        ("node-0", float("nan"), "timeout"),
        ("node-0", "5", "timeout"),
    ],
)
def test_a_mistake_drains_nothing(node, timeout_s, cause):
    def attempt():
        with pytest.raises(ValueError, match=cause):
            drains.drain(client.admin, node, timeout_s)

    with World() as world:
        client = world.client()
        world.wait_for(client.begin(attempt))
        assert not world.state.drains
