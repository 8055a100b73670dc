"""Restarts of Ray at which pools are late, so that the others' blocks are held back."""

import pytest

from kvcluster._manager.consensus import state
from kvcluster._manager.consensus.state import decode_state, encode_state
from tests.simulation.audit import audit
from tests.simulation.scenario import limit_missed_keys
from tests.simulation.scripting import KEYS, await_new_leader, put_on
from tests.simulation.world import World

DISK = {"disk_bytes": 1 << 20, "cold_start_wait_s": 1.0}
# Longer than the wait for late pools and a leader's lease together.
SETTLE_S = 4.0


def stop_pool(world, index):
    """Once it has saved its blocks. Returns a function that starts it again."""
    world.run_for(1.0)
    start = world.delay_pool(index)
    world.processes[f"pool-{index}"].kill()
    return start


def restart(world, *late):
    """Only the pools that are not late start. Returns a function for each of the others that starts it."""
    world.run_for(1.0)
    world.end_ray()
    for host in world.hosts:
        host.is_pool_late = False
    starts = [world.delay_pool(index) for index in late]
    world.start_missing()
    world.run_for(SETTLE_S)
    return starts


def fail_over(world):
    (old := world.leader).kill()
    world.start_missing()
    await_new_leader(world, old)
    world.run_for(SETTLE_S)


def hits(client, keys, instance_id="one"):
    return [client.get(instance_id, [key]) for key in keys]


@pytest.mark.parametrize("num_failovers", [0, 3])
@pytest.mark.parametrize(
    "meanwhile", [None, fail_over, lambda world: restart(world, 1)], ids=["", "failover", "restart"]
)
def test_both_sides_removals_hold_and_both_sides_writes_survive(num_failovers, meanwhile):
    with World(**DISK) as world:
        first = put_on(world, "host-0", [1, 2, 3, 4])
        stop_pool(world, 0)
        # These take the late pool's epochs beyond those with which the next run begins.
        for _ in range(num_failovers):
            fail_over(world)
        put_on(world, "host-1", [11, 12, 13])
        assert first.remove("one", [1, 2])
        restart(world, 1)

        assert hits(first, [1, 2, 3, 4, 11]) == [0] * 5 and first.match("one", [3]) == 0
        held_back = first.status().held_back
        assert (held_back.awaited_pools, held_back.awaited_nodes) == ([world.hosts[1].pool_id], ["node-1"])
        assert first.remove("one", [3, 11])
        put_on(world, "host-0", [2, 5])
        assert hits(first, [2, 5]) == [1, 1]
        if meanwhile:
            meanwhile(world)
            assert hits(first, [1, 3, 4]) == [0, 0, 0]

        audit(world)
        assert hits(first, [1, 3, 4, 5, 11, 12, 13]) == [0, 0, 1, 1, 0, 1, 1]
        # After a second restart, nothing says whether the late pool's removal came before the write.
        assert first.get("one", [2]) == 1 or meanwhile not in (None, fail_over)


def test_blocks_stay_held_back_until_the_last_of_several_pools_reports():
    with World(num_hosts=3, **DISK) as world:
        for index in range(3):
            client = put_on(world, f"host-{index}", [index, 10 + index])
        stop_pool(world, 0), stop_pool(world, 1)
        assert client.remove("one", [0, 1])
        start_second, _ = restart(world, 1, 2)
        start_second()
        world.run_for(SETTLE_S)
        assert hits(client, [0, 1, 10, 11]) == [0] * 4
        assert client.status().held_back.awaited_pools == [world.hosts[2].pool_id]
        audit(world)
        assert hits(client, [0, 1, 2, 10, 11, 12]) == [0, 0, 1, 1, 1, 1]


def test_two_pools_that_each_ran_alone_keep_each_others_removals():
    with World(**DISK) as world:
        put_on(world, "host-0", [1, 2])
        client = put_on(world, "host-1", [11, 12])
        put_on(world, "host-1", [21], "two")
        restart(world, 1)
        assert client.remove("one", [11]) and client.remove_instance("two")
        put_on(world, "host-0", [3])
        restart(world, 0)
        assert client.remove("one", [1])
        put_on(world, "host-1", [13])
        restart(world)
        assert hits(client, [1, 2, 3, 11, 12, 13]) == [0, 1, 1, 0, 1, 1]
        assert list(world.state.instances) == ["one"]
        audit(world)


@pytest.mark.parametrize("is_written_meanwhile", [False, True])
def test_an_instance_that_only_the_late_pool_saw_removed_keeps_nothing_but_new_writes(is_written_meanwhile):
    with World(**DISK) as world:
        client = put_on(world, "host-0")
        stop_pool(world, 0)
        assert client.remove_instance("one")
        put_on(world, "host-1", [7], "two")
        (start,) = restart(world, 1)
        if is_written_meanwhile:
            put_on(world, "host-0", [9])
        start()
        world.run_for(SETTLE_S)
        assert ("one" in world.state.instances) == is_written_meanwhile
        assert hits(client, [*KEYS, 9]) == [0, 0, 0, is_written_meanwhile] and client.get("two", [7]) == 1
        audit(world)


def test_a_record_that_overflows_when_the_late_pool_reports_spares_the_others_new_writes(monkeypatch):
    monkeypatch.setattr(state, "MAX_MISSED_KEYS", 3)
    with World(**DISK) as world:
        client = put_on(world, "host-0")
        stop_pool(world, 0)
        assert client.remove("one", [1, 2])
        (start,) = restart(world, 1)
        assert client.remove("one", [11, 12])
        put_on(world, "host-0", [9])
        start()
        world.run_for(SETTLE_S)
        assert hits(client, [1, 2, 9]) == [0, 0, 1]


def test_a_forgotten_pool_takes_what_was_held_back_but_no_later_write():
    with World(forget_pool_after_s=8.0, **DISK) as world:
        client = put_on(world, "host-0")
        stop_pool(world, 0)
        assert client.remove("one", KEYS[:1])
        (start,) = restart(world, 1)
        put_on(world, "host-0", [9])
        world.wait_for(lambda: not world.state.is_holding_back)
        for step in (lambda: None, start, lambda: restart(world)):
            step()
            world.run_for(SETTLE_S)
            assert hits(client, [*KEYS, 9]) == [0, 0, 0, 1]
            assert [instance.num_blocks for instance in client.status().instances] == [1]
        audit(world)


def join_while_the_first_is_away(world):
    """Pool 1 is new to pool 0, has block 7, and is the only one to know that pool 0's first block is removed."""
    stop_pool(world, 1)
    world.wait_for(lambda: len(world.state.members) == 1)
    client = put_on(world, "host-0")
    stop_pool(world, 0)
    world.hosts[1].is_pool_late = False
    world.start_missing()
    world.wait_for(lambda: len(world.state.members) == 2)
    put_on(world, "host-1", [7])
    assert client.remove("one", KEYS[:1])
    return client


def test_a_live_node_is_waited_for_although_no_disk_knows_of_its_pool():
    with World(forget_pool_after_s=10.0, **DISK) as world:
        client = join_while_the_first_is_away(world)
        (start,) = restart(world, 1)
        held_back = client.status().held_back
        assert (held_back.awaited_pools, held_back.awaited_nodes) == ([], ["node-1"])
        assert hits(client, KEYS) == [0, 0, 0]
        assert client.remove("one", KEYS[1:2])
        start()
        world.run_for(SETTLE_S)
        assert hits(client, [*KEYS, 7]) == [0, 0, 1, 1]


def test_a_live_node_whose_pool_never_starts_is_given_up_on():
    with World(forget_pool_after_s=6.0, **DISK) as world:
        stop_pool(world, 1)
        world.wait_for(lambda: len(world.state.members) == 1)
        client = put_on(world, "host-0")
        restart(world, 1)
        assert client.get("one", KEYS) == 0
        world.run_for(6.0)
        assert client.get("one", KEYS) == 3


def test_a_release_that_would_serve_held_back_blocks_cannot_read_the_state():
    with World(**DISK) as world:
        put_on(world, "host-0")
        restart(world, 1)
        assert (
            b"\xa7version\x02" in encode_state(world.state) and decode_state(encode_state(world.state)) == world.state
        )
        audit(world)
        assert b"\xa7version\x01" in encode_state(world.state)


@pytest.mark.parametrize("is_written_meanwhile", [False, True])
def test_an_id_registered_anew_stays_after_a_second_restart(is_written_meanwhile):
    with World(**DISK) as world:
        put_on(world, "host-0", [9], "two")
        stop_pool(world, 0)
        put_on(world, "host-1", [1, 2])  # Only pool 1 knows of this registration.
        restart(world, 1)
        assert put_on(world, "host-0", [5]).remove("one", [1])
        (start,) = restart(world, 0)
        if is_written_meanwhile:
            put_on(world, "host-1", [7])
        start()
        world.run_for(2 * SETTLE_S)
        assert hits(world.client("host-0"), [1, 5, 7]) == ([0, 0, 1] if is_written_meanwhile else [0, 1, 0])


def register_anew_after_a_removal(world):
    """Only pool 1 knows of the second registration of "one", which has blocks 1 and 2."""
    client = put_on(world, "host-0", [9])
    stop_pool(world, 0)
    assert client.remove_instance("one")
    return put_on(world, "host-1", [1, 2])


def register_anew_before_any_pool_reports(world):
    put_on(world, "host-0", [9])
    _, start = restart(world, 0, 1)
    world.client().open_cache("one")
    start()
    world.run_for(SETTLE_S)
    return put_on(world, "host-1", [1, 2])


REGISTER_ANEW = [register_anew_after_a_removal, register_anew_before_any_pool_reports]


@pytest.mark.parametrize("first", [None, 0, 1], ids=["same run", "pool 0 first", "pool 1 first"])
@pytest.mark.parametrize("register_anew", REGISTER_ANEW)
def test_a_removal_holds_for_the_later_registration_that_a_late_pool_brings(register_anew, first):
    with World(**DISK) as world:
        client = register_anew(world)
        (start,) = restart(world, 1)
        client.open_cache("one")
        assert client.remove("one", [1])
        if first is not None:
            (start,) = restart(world, 1 - first)
        start()
        world.run_for(2 * SETTLE_S)
        assert hits(client, [1, 2, 9]) == [0, 1, 0]
        audit(world)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("is_written_meanwhile", [False, True])
@pytest.mark.parametrize("register_anew", REGISTER_ANEW)
def test_of_two_earlier_registrations_that_took_writes_the_later_stays(register_anew, first, is_written_meanwhile):
    with World(**DISK) as world:
        client = register_anew(world)
        restart(world, 1)
        put_on(world, "host-0", [5])
        (start,) = restart(world, 1 - first)
        if is_written_meanwhile:
            put_on(world, f"host-{first}", [7])
        start()
        world.run_for(2 * SETTLE_S)
        is_later_kept = first == 1 or not is_written_meanwhile
        assert hits(client, [1, 5, 7, 9]) == [is_later_kept, 0, is_written_meanwhile, 0]
        audit(world)


def test_an_id_registered_after_its_removal_stays_registered_when_a_late_pool_tells_of_that():
    with World(**DISK) as world:
        client = put_on(world, "host-0")
        stop_pool(world, 0)
        assert client.remove_instance("one")
        restart(world, 1)
        assert client.remove_instance("one")
        put_on(world, "host-0", [5])
        uid = world.state.instances["one"].uid
        restart(world, 1)
        audit(world)
        assert world.state.instances["one"].uid == uid


def test_a_late_pools_record_that_has_overflowed_takes_the_writes_before_a_second_restart(monkeypatch):
    with World(**DISK) as world:
        limit_missed_keys(monkeypatch, world.history, 2)
        client = put_on(world, "host-0")
        stop_pool(world, 0)
        fail_over(world), fail_over(world)
        assert client.remove("one", [11, 12, 13])
        restart(world, 1)
        put_on(world, "host-0", [5])
        restart(world, 1)
        put_on(world, "host-0", [6])
        audit(world)
        assert hits(client, [*KEYS, 5, 6]) == [0, 0, 0, 0, 1]
