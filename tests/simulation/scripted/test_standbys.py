"""A standby that follows the pools, and what its takeover must get right although it lags."""

from types import SimpleNamespace

import pytest

from kvcluster._core.announcements import withdraw_pool
from kvcluster._manager.index import Index
from kvcluster._manager.standby import replica
from kvcluster._pool import feed
from kvcluster._pool.memory import changes
from kvcluster._protocol import messages as m
from kvcluster._protocol.feed_messages import Follow
from tests.simulation.audit import audit
from tests.simulation.fakes import STORE_HOST
from tests.simulation.scripting import KEYS, await_new_leader, index_of, other_host, put_on, sent
from tests.simulation.world import World


def standby_of(world):
    return next(process for process in world.running("manager") if process is not world.leader)


def fail_over(world):
    """Returns the scans that the new leader asks for."""
    scans, old = sent(world, m.Scan), world.leader
    old.kill()
    await_new_leader(world, old)
    return scans


@pytest.fixture
def slow_sweeps(monkeypatch):
    """Sweeping out a pool takes as long as in a large index. The fixture takes the world."""

    def slow_down(world):
        def close_slowly(index, pool):
            done_at_s = world.scheduler.now_s + 3.0
            yield lambda: world.scheduler.now_s > done_at_s
            yield from close_pool(index, pool)

        close_pool = Index.close_pool
        monkeypatch.setattr(Index, "close_pool", close_slowly)

    return slow_down


def test_a_warm_standby_takes_over_without_a_scan_and_with_the_last_changes():
    with World() as world:
        client = put_on(world, other_host(world), [*KEYS, 4, 5])
        world.wait_for(world.are_standbys_warm)
        assert [manager.is_warm for manager in client.status().managers if manager.role == "standby"] == [True]
        assert client.remove("one", [4, 5])
        put_on(world, world.leader.host, [7, 8])
        scans = fail_over(world)
        assert [client.get("one", keys) for keys in (KEYS, [7, 8])] == [3, 2]
        assert client.match("one", [4]) == 0
        assert not scans
        assert audit(world) == 5


def test_writes_after_a_takeover_use_the_free_slots_and_no_others():
    with World(num_hosts=1) as world:
        client = put_on(world, "host-0", range(1, 9))
        assert client.remove("one", [2, 5, 6])
        world.wait_for(world.are_standbys_warm)
        fail_over(world)
        put_on(world, "host-0", range(11, 15))
        entries = world.directory(0).arena.entries
        assert sorted(entries["slot"][entries["generation"] != 0]) == list(range(9))
        assert audit(world) == 9


def test_a_standby_that_falls_behind_the_ring_scans_again(monkeypatch):
    monkeypatch.setattr(changes, "MAX_RING_CHANGES", 4)
    with World(num_hosts=1) as world:
        world.wait_for(world.are_standbys_warm)
        follows = sent(world, Follow)
        client = put_on(world, "host-0", range(1, 6))
        world.wait_for(follows)
        world.run_for(0.5)
        scans = fail_over(world)
        assert client.get("one", range(1, 6)) == 5
        assert not scans


def test_a_gap_at_the_takeover_falls_back_to_a_scan_of_that_pool_alone(monkeypatch):
    monkeypatch.setattr(changes, "MAX_RING_CHANGES", 4)
    with World() as world:
        client = put_on(world, "host-0", [9])
        world.run_for(1.0)
        monkeypatch.setattr(feed, "_GATHER_S", 1.0)
        put_on(world, "host-1", range(1, 6))
        scans = fail_over(world)
        assert (client.get("one", range(1, 6)), client.get("one", [9])) == (5, 1)
        assert len(scans) == 1
        assert audit(world) == 6


def test_a_takeover_goes_on_with_a_scan_that_the_standby_has_begun(monkeypatch):
    monkeypatch.setattr(feed, "_CHUNK_ENTRIES", 1)
    with World(num_hosts=1) as world:
        client, old = put_on(world, "host-0", range(1, 201)), world.leader
        standby_of(world).kill()
        world.start_missing()
        world.at_next(m.Entries, lambda _: world.scheduler.call_later(0, old.kill), lambda each: each.num_unscanned)
        scans = sent(world, m.Scan)
        world.wait_for(lambda: not old.is_alive)
        assert client.get("one", range(1, 201)) == 200
        assert 0 < world.takeovers.num_checked_parts < 200
        assert not scans


@pytest.mark.parametrize("max_unlisted", [2, 100])
def test_a_standby_keeps_the_blocks_of_an_instance_that_it_has_yet_to_hear_of(monkeypatch, max_unlisted):
    monkeypatch.setattr(replica, "MAX_UNLISTED_PARTS", max_unlisted)
    with World() as world:
        world.wait_for(world.are_standbys_warm)
        mend = world.wires.cut([standby_of(world).host], [STORE_HOST])
        client = put_on(world, world.leader.host, [*KEYS, 4])
        assert client.remove("one", [4])
        world.run_for(1.0)
        assert not world.roles[standby_of(world)].state.instances
        old, scans = world.leader, sent(world, m.Scan)
        old.kill()
        mend()
        assert client.get("one", [*KEYS, 4]) == 3
        assert len(scans) == (max_unlisted < len(KEYS))
        assert audit(world) == 3


def test_the_blocks_of_a_removed_instance_go_though_the_leader_died_before_it_freed_them():
    with World() as world:
        client, old = put_on(world, other_host(world)), world.leader
        world.run_for(1.0)
        world.at_next(m.Change, lambda end: (end.reset(lose=True), world.scheduler.call_later(0, old.kill)))
        client.remove_instance("one")
        world.wait_for(lambda: not old.is_alive)
        audit(world)
        assert client.status().used_bytes == 0


@pytest.mark.parametrize("how", ["remove", "trim"])
def test_a_removal_that_missed_a_pool_which_only_the_standby_reached_stays_removed(how):
    with World(num_hosts=3) as world:
        client = put_on(world, "host-2")
        put_on(world, "host-2", [7], "two")
        world.wait_for(world.are_standbys_warm)
        world.wires.cut([world.leader.host], ["host-2"])
        remover = world.client()
        assert remover.remove("one", KEYS) if how == "remove" else remover.trim("one")
        scans = fail_over(world)
        assert (client.match("one", KEYS), client.get("one", KEYS), client.get("two", [7])) == (0, 0, 1)
        assert not scans
        assert audit(world) == 1


def test_a_pool_that_does_not_answer_the_new_leader_brings_nothing_back_and_delays_nobody(slow_sweeps):
    with World(num_hosts=3) as world:
        put_on(world, "host-2")
        client = put_on(world, world.leader.host, [7])
        world.run_for(1.0)
        slow_sweeps(world)
        world.wires.cut([standby_of(world).host], ["host-2"])
        assert client.remove("one", KEYS)
        fail_over(world)
        assert (client.match("one", KEYS), client.get("one", [7])) == (0, 1)
        assert world.index.num_parts == 1 and world.roles[world.leader].term.membership.stale_numbers
        assert client.put("one", KEYS).num_stored == 3
        assert audit(world) == 4


def test_a_pool_that_has_long_been_silent_is_not_waited_for():
    with World(num_hosts=3) as world:
        client = put_on(world, world.leader.host)
        world.lose_host(2)
        world.run_for(3.0)
        fail_over(world)
        world.wait_for(lambda: not world.roles[world.leader].term.not_ready_reason(), timeout_s=0.1)
        assert client.get("one", KEYS) == 3


def test_a_pool_that_restarts_is_read_again_by_the_standby():
    with World() as world:
        host = other_host(world)
        client = put_on(world, host)
        world.run_for(1.0)
        world.processes[f"pool-{index_of(host)}"].kill()
        world.start_missing()
        world.run_for(2.0)
        scans = fail_over(world)
        assert client.get("one", KEYS) == 3
        assert not scans


def test_pins_and_max_blocks_hold_after_a_takeover():
    with World(max_blocks=16) as world:
        client = put_on(world, "host-0")
        assert client.pin("one", KEYS)
        world.wait_for(world.are_standbys_warm)
        for first in range(10, 110, 10):
            put_on(world, f"host-{first // 10 % 2}", [first, first + 1])
        scans = fail_over(world)
        assert client.get("one", [100, 101]) == 2
        for first in range(110, 210, 10):
            put_on(world, f"host-{first // 10 % 2}", [first, first + 1])
            assert world.index.num_parts <= 16
        assert client.get("one", KEYS) == 3
        assert not scans
        audit(world, may_evict=True)


@pytest.mark.parametrize("is_answering", [True, False])
def test_removed_blocks_that_fill_a_standbys_index_cost_no_others_at_the_takeover(is_answering, slow_sweeps):
    with World(num_hosts=3, max_blocks=16) as world:
        put_on(world, "host-2", range(10, 25))
        world.wait_for(world.are_standbys_warm)
        world.wires.cut([world.leader.host], ["host-2"])
        assert world.client().trim("one")
        client = put_on(world, world.leader.host)
        world.run_for(0.5)
        if not is_answering:
            slow_sweeps(world)
            world.wires.cut([standby_of(world).host], ["host-2"])
        fail_over(world)
        assert (client.get("one", KEYS), client.match("one", [10])) == (3, 0)
        assert audit(world) == 3


@pytest.mark.parametrize(("warming_s", "is_warm"), [(1.5, True), (60.0, False)])
def test_a_hand_over_waits_for_the_standby_to_get_warm_but_not_for_ever(warming_s, is_warm):
    with World(num_hosts=1) as world:
        client, old = put_on(world, "host-0"), world.leader
        standby_of(world).kill()
        world.at_next(Follow, lambda end: end.delay(warming_s))
        world.wires.taps.append(lambda end, message: type(message) is Follow and not is_warm and end.delay(warming_s))
        world.start_missing()
        scans = sent(world, m.Scan)
        (leader,) = world.wait_for(client.begin(client.admin.hand_over))
        assert leader.name != old.name
        assert bool(scans) != is_warm


def test_a_standby_dials_again_at_once_while_the_dying_leaders_port_still_takes_connections():
    with World() as world:
        world.wait_for(world.are_standbys_warm)
        standby, resets = standby_of(world), []

        def reset(end, message):
            if end.process is standby and type(message) is m.FindLeader and not world.leaders() and len(resets) < 3:
                resets.append(end)
                world.scheduler.call_later(0, lambda: end.reset(lose=True))

        world.wires.taps.append(reset)
        world.leader.kill()
        world.wait_for(world.is_whole, timeout_s=0.05)
        assert len(resets) == 3


def test_a_second_standby_finds_a_pool_whose_announcement_was_withdrawn():
    with World(num_managers=3) as world:
        world.wait_for(world.are_standbys_warm)
        standby_of(world).kill()
        # A leader that has just forgotten the pool does this, even if the pool has joined again by then.
        withdraw_pool(SimpleNamespace(delete=world.store.values.pop), world.hosts[0].pool_id)
        world.start_missing()
        world.run_for(1.0)
        world.wait_for(world.are_standbys_warm)
        audit(world)


def test_a_new_standby_lists_the_copies_in_an_index_that_is_full():
    with World(max_blocks=16) as world:
        put_on(world, "host-0", list(range(10, 23)))
        put_on(world, "host-0")
        reader = world.client("host-1")
        for _ in range(3):
            assert reader.get("one", KEYS) == 3
            world.run_for(0.1)
        assert (world.index.num_parts, world.index.table.totals["num_spare_parts"][0]) == (16, 3)
        standby_of(world).kill()
        assert audit(world) == 16
