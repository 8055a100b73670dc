"""Restarts of Ray, which empty the store, and of hosts, with a disk tier."""

import itertools

import pytest

from kvcluster._pool.disk.saver import Saver
from kvcluster._protocol import messages as m
from tests.simulation.audit import audit
from tests.simulation.scripting import KEYS, await_new_leader, index_of, other_host, put_on, sent
from tests.simulation.world import World

DISK = {"disk_bytes": 1 << 20, "cold_start_wait_s": 5.0}


def miss_a_removal(world):
    """Host 1 is away while its block 1 is removed, and then Ray ends. Returns a client."""
    client = world.client()
    put_on(world, "host-1")
    put_on(world, "host-0", [7])
    world.run_for(1.0)
    world.lose_host(1)
    world.start_missing()
    world.run_for(3.0)
    assert client.remove("one", KEYS[:1])
    world.end_ray()
    return client


def test_restarting_ray_neither_repeats_an_epoch_nor_forgets_a_removal():
    with World(**DISK) as world:
        (first := world.leader).kill()
        await_new_leader(world, first)
        world.start_missing()
        world.wait_for(world.is_whole)
        client, scans = miss_a_removal(world), sent(world, m.Scan)
        # The pool that missed the removal is the first to return, and must wait for its peer.
        world.lose_host(0)
        world.return_host(1)
        world.run_for(2.0)
        assert scans == []
        audit(world)
        assert min(scan.epoch for scan in scans) > 2
        assert [client.get("one", [key]) for key in (*KEYS, 7)] == [0, 1, 1, 1]


def test_an_epoch_whose_state_never_reached_a_disk_is_not_repeated(monkeypatch):
    with World(num_hosts=1, **DISK) as world:
        client = put_on(world, "host-0", [7])
        world.run_for(1.0)
        with monkeypatch.context() as patch:
            patch.setattr(Saver, "sync", lambda *_: None)
            (first := world.leader).kill()
            await_new_leader(world, first)
            assert client.put("one", KEYS).num_stored == 3
            world.run_for(1.0)
            epoch = world.state.epoch
            world.end_ray()
        audit(world)
        assert world.state.epoch > epoch and client.get("one", KEYS) == 3


def test_an_instance_removed_while_a_pool_was_away_stays_removed_after_a_restart():
    with World(**DISK) as world:
        client = put_on(world, world.leader.host, [7], "two")
        put_on(world, away := other_host(world))
        world.run_for(1.0)
        world.lose_host(index_of(away))
        assert client.remove_instance("one")
        world.end_ray()
        audit(world)
        assert list(world.state.instances) == ["two"]
        assert (client.get("one", KEYS), client.get("two", [7])) == (0, 1)


@pytest.mark.parametrize("num_restarts", [1, 3])
def test_an_orderly_stop_keeps_every_block_and_pin(num_restarts):
    with World(**DISK) as world:
        client = world.client()
        for number in range(num_restarts):
            assert client.put("one", [number]).num_stored == 1
            assert client.pin("one", [number])
            world.stop_pools()
            world.wait_for(lambda: not world.running("pool"))
            world.end_ray()
            audit(world)
        assert client.get("one", list(range(num_restarts))) == len(world.state.pins) == num_restarts


def test_a_deposed_leader_frees_nothing_in_a_pool_that_has_lost_its_memory():
    with World(num_hosts=3, **DISK) as world:
        old, port = world.leader, int(world.roles[world.processes["pool-2"]].address.split(":")[1])
        world.run_for(1.0)
        world.wires.cut([old.host], [name for name in world.host_names if name != "host-2"])
        mend = world.wires.cut([old.host], ["host-2"])
        new = await_new_leader(world, old)
        put_on(world, "host-2")  # Of an instance that the old leader has never heard of.
        world.run_for(1.0)
        # The pool returns with only its disk, on its old port, and at first only the old leader can reach it.
        world.lose_host(2, keep_memory=False)
        world.wires.cut([new.host], ["host-2"])
        world.wires.ports = itertools.count(port)
        world.return_host(2)
        world.run_for(0.5)
        mend()
        world.run_for(4.0)
        audit(world)
        assert world.client().get("one", KEYS) == 3


@pytest.mark.parametrize("how", ["remove", "trim", "remove_instance"])
def test_a_removal_that_no_disk_has_witnessed_is_not_acknowledged(how):
    with World(**DISK) as world:
        client = world.client()
        put_on(world, "host-1")
        world.run_for(1.0)
        world.end_ray()
        world.lose_host(1)
        world.start_missing()
        # The leader has given up on host 1, and host 0 has not yet joined. Another restart keeps the blocks of both.
        world.wait_for(lambda: world.leaders() and world.state.merged_runs)
        world.processes["pool-0"].kill()
        assert not (client.remove("one", KEYS) if how == "remove" else getattr(client, how)("one"))
        world.end_ray()
        audit(world)
        assert client.get("one", KEYS) == 3
