"""Elections, recovery and retries, each as a script on the simulated world."""

import pytest

from kvcluster import GroupConfig
from kvcluster._core.announcements import Announcement, announce_manager
from kvcluster._protocol import messages as m
from tests.simulation.audit import audit
from tests.simulation.client import OK
from tests.simulation.fakes import STORE_HOST
from tests.simulation.scheduler import Process
from tests.simulation.scripting import (
    KEYS,
    await_new_leader,
    index_of,
    lose_reply,
    other_host,
    put_on,
    repeat_late,
    sent,
)
from tests.simulation.world import OUTSIDE, World

# What happens first after a pause, or in a race, depends on the seed.
SEEDS = range(5)


def standby_of(world):
    return next(process for process in world.running("manager") if process is not world.leader)


@pytest.mark.parametrize(("fault", "limit_s"), [("kill", 0.5), ("pause", 2.5), ("isolate", 2.5)])
def test_a_client_follows_the_leader_and_loses_no_write(fault, limit_s):
    with World(num_hosts=3) as world:
        client, leader = put_on(world, "host-2"), world.leader
        world.run_for(1.0)
        failed_at_s = world.scheduler.now_s
        world.isolate(leader.host) if fault == "isolate" else getattr(leader, fault)()
        assert client.get("one", KEYS) == 3
        assert world.scheduler.now_s - failed_at_s < limit_s


def test_the_registry_and_pins_survive_the_loss_of_both_managers():
    with World(num_hosts=1, memory_bytes=4096) as world:
        client = put_on(world, "host-0")
        assert client.pin("one", KEYS)
        for manager in world.running("manager"):
            manager.kill()
        world.start_missing()
        for key in range(100, 140):
            assert client.put("one", [key]).num_stored == 1
        assert client.get("one", KEYS) == 3


def test_an_open_write_fails_with_its_leader_and_can_be_written_again_at_once():
    with World() as world:
        client = world.client()
        client.open_cache("one")
        write_id, blocks = client.start_write("one", KEYS, timeout_s=600)
        is_filled = [client.fill(block) for block in blocks]
        world.leader.kill()
        assert client.finish_write("one", write_id, blocks, is_filled) is not OK
        assert client.put("one", KEYS).num_stored == 3
        assert audit(world) == 3


@pytest.mark.parametrize("seed", SEEDS)
def test_a_stalled_leader_does_not_blame_the_pools(seed):
    with World(seed, num_managers=1) as world:
        client, adoptions = put_on(world, "host-1"), sent(world, m.Adopt)
        (leader := world.leader).pause()
        world.run_for(10.0)
        leader.resume()
        assert client.get("one", KEYS) == 3
        world.run_for(3.0)
        assert adoptions == []


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("who", ["the standby", "every process"])
def test_a_stalled_standby_does_not_blame_the_leader(who, seed):
    with World(seed) as world:
        world.run_for(1.0)
        stalled, adoptions = [standby_of(world)] if who == "the standby" else world.running(""), sent(world, m.Adopt)
        for process in stalled:
            process.pause()
        world.run_for(10.0)
        for process in stalled:
            world.scheduler.call_later(0.5 * world.random.random(), process.resume)
        world.run_for(4.0)
        assert (world.state.epoch, adoptions) == (1, [])


@pytest.mark.parametrize("seed", SEEDS)
def test_a_stall_excuses_no_silence_that_comes_after_it(seed):
    with World(seed, num_hosts=1, num_managers=1) as world:
        leader, client = world.leader, world.client()
        world.at_next(m.PoolUsage, lambda end: (leader.pause(), end.process.pause()))
        world.run_for(30.0)
        leader.resume()
        world.run_for(3.0)
        assert client.status().pools[0].state == "absent"


def test_recovery_does_not_wait_for_a_silent_pool():
    with World() as world:
        client = put_on(world, "host-0")
        put_on(world, "host-1", [7])
        world.run_for(1.0)
        world.processes["pool-1"].pause()
        failed_at_s = world.scheduler.now_s
        world.leader.kill()
        assert client.get("one", KEYS) == 3
        assert world.scheduler.now_s - failed_at_s < 0.5
        assert client.match("one", [7]) == 0
        assert audit(world) == 4


def test_the_leader_keeps_serving_while_the_store_is_unreachable():
    with World() as world:
        client = put_on(world, "host-0")
        world.run_for(1.0)
        mend = world.isolate(STORE_HOST)
        for key in range(100, 130):
            world.run_for(1.0)
            assert client.put("one", [key]).num_stored == 1
            assert client.get("one", [*KEYS, key]) == 4
        assert client.remove("one", KEYS)
        assert client.caches["one"].counters.num_faults == 0
        mend()
        world.run_for(3.0)
        assert audit(world) == 30
        assert world.state.epoch == 1


def test_the_leader_finds_a_pool_again_while_the_store_is_unreachable():
    with World() as world:
        client = put_on(world, other_host(world))
        world.run_for(1.0)
        world.isolate(STORE_HOST)
        (pool := world.processes[f"pool-{index_of(other_host(world))}"]).pause()
        world.run_for(3.0)
        assert client.match("one", KEYS) == 0
        pool.resume()
        world.run_for(1.0)
        assert client.get("one", KEYS) == 3


def test_one_put_mends_a_prefix_with_many_holes():
    with World() as world:
        keys, kept, lost = list(range(1, 41)), world.leader.host, other_host(world)
        writers = {False: world.client(kept), True: world.client(lost)}
        for key in keys:
            assert writers[key % 3 == 1].put("one", keys[:key]).num_stored == 1
        world.lose_host(index_of(lost), keep_memory=False)
        world.run_for(3.0)
        client = writers[False]
        assert client.match("one", keys) == 0
        assert client.put("one", keys) == (14, 26, 0)
        assert client.get("one", keys) == 40


def test_a_retried_write_takes_effect_once():
    with World() as world:
        client = world.client()
        client.open_cache("one")
        starts, finishes = sent(world, m.StartWrite), sent(world, m.FinishWrite)
        lose_reply(world, m.StartWrite)
        lose_reply(world, m.FinishWrite)
        write_id, blocks = client.start_write("one", KEYS)
        assert client.finish_write("one", write_id, blocks, [client.fill(block) for block in blocks]) is OK
        assert (len(starts), len(finishes), client.status().used_bytes) == (2, 2, 3 * 256)
        assert audit(world) == 3


@pytest.mark.parametrize("is_elected_again", [False, True])
@pytest.mark.parametrize("kind", [m.Remove, m.Trim, m.RemoveInstance])
def test_a_late_copy_of_a_removal_spares_what_was_written_since(kind, is_elected_again):
    with World(num_hosts=3) as world:
        client, first = put_on(world, "host-2"), world.leader
        repeat_late(world, kind, delay_s=10.0)
        removers = {m.Remove: lambda name: client.remove(name, KEYS), m.Trim: client.trim}
        assert removers.get(kind, client.remove_instance)("one")
        assert client.put("one", KEYS).num_stored == 3
        if is_elected_again:
            first.pause()
            second = await_new_leader(world, first)
            first.resume()
            world.run_for(1.0)
            second.kill()
            assert await_new_leader(world, second) is first
        assert audit(world) == 3


def test_a_late_copy_of_a_pin_does_not_undo_the_unpin():
    with World() as world:
        client = put_on(world, other_host(world))
        repeat_late(world, m.Pin, delay_s=1.0)
        assert client.pin_briefly("one", KEYS, 60.0)
        assert client.pin_briefly("one", KEYS, 0)
        world.run_for(2.0)
        assert world.state.pins == {}


def test_a_late_copy_of_a_registration_does_not_undo_the_removal():
    with World() as world:
        client = world.client()
        repeat_late(world, m.Register, delay_s=1.0)
        client.open_cache("one")
        assert client.remove_instance("one")
        world.run_for(2.0)
        assert world.state.instances == {}


def test_a_late_copy_of_a_groups_settings_does_not_undo_newer_ones():
    with World() as world:
        client = world.client()
        repeat_late(world, m.SetGroup, delay_s=1.0)
        for quota_bytes in (1000, 2000):
            world.wait_for(client.begin(client.admin.set_group, "team", GroupConfig(quota_bytes=quota_bytes)))
        world.run_for(2.0)
        assert world.state.groups["team"].quota_bytes == 2000


def test_a_restarted_standby_does_not_renew_the_lease_of_the_leader_that_it_deposed():
    with World() as world:
        old, other = world.leader, other_host(world)
        insider = put_on(world, old.host)
        world.run_for(1.0)
        world.wires.cut([old.host], [STORE_HOST])
        mend = world.wires.cut([old.host], [other, OUTSIDE])
        new = await_new_leader(world, old)
        assert world.client().remove("one", KEYS)
        # Its next process knows of no epoch at all, since it loses the store before its first poll.
        new.kill()
        world.start_missing()
        world.wait_for(lambda: world.processes[new.name] in world.roles)
        world.wires.cut([other], [STORE_HOST])
        mend()
        for _ in range(10):
            world.run_for(0.5)
            assert insider.get("one", KEYS) == 0


def test_a_deposed_leader_does_not_acknowledge_a_change_that_its_own_state_already_has():
    with World(forget_pool_after_s=0.5) as world:
        old, outsider = world.leader, world.client(other_host(world))
        insider = put_on(world, old.host)
        assert insider.remove_instance("one")
        # With no pool to wait for, the successor serves well within the old leader's lease.
        world.processes[f"pool-{index_of(old.host)}"].kill()
        world.run_for(2.0)
        world.isolate(old.host)
        await_new_leader(world, old)
        assert outsider.put("one", KEYS).num_stored == 3
        assert not insider.remove_instance("one")


def test_a_pool_is_not_forgotten_while_the_old_leader_may_still_serve_from_it():
    with World(forget_pool_after_s=0.01) as world:
        old = world.leader
        insider, outsider = put_on(world, old.host), put_on(world, other_host(world), [7])
        world.run_for(1.0)
        world.isolate(old.host)
        await_new_leader(world, old)
        world.wait_for(lambda: len(world.state.members) == 1)
        assert outsider.remove("one", KEYS)
        assert insider.get("one", KEYS) == 0


def test_a_manager_announces_itself_again_after_a_late_announcement_of_its_predecessor():
    with World() as world:
        put_on(world, "host-0")
        for manager in world.running("manager"):
            stale = Announcement(manager.name, "host-0:999", "node-0", 1)
            Process(world.scheduler, "predecessor", "host-0").spawn(lambda a=stale: announce_manager(world.store, a))
        world.run_for(1.0)
        assert audit(world) == 3


def test_a_cache_can_be_made_while_its_instance_is_being_removed():
    with World(disk_bytes=1 << 20) as world:
        engine, operator = world.client(), world.client()
        assert engine.status()
        assert operator.status()
        world.processes["pool-0"].pause()
        opened = engine.begin(engine.open_cache, "one")
        world.wait_for(lambda: world.state.instances)
        operator.begin(operator.remove_instance, "one")
        world.wait_for(lambda: not world.state.instances)
        world.processes["pool-0"].resume()
        world.wait_for(opened)
        assert engine.put("one", KEYS).num_stored == 3


@pytest.mark.parametrize("slow", [m.ListPools, m.Describe])
def test_a_call_of_several_requests_has_one_deadline(slow):
    with World() as world:
        client, operator = world.client(timeout_s=1.0), world.client()
        operator.open_cache("one")
        if slow is m.Describe:
            assert client.locate("one", KEYS) == []
            assert operator.remove_instance("one")
            operator.open_cache("one")

        def hold_back(end):
            end.delay(0.8)
            world.at_next(m.StartWrite, lambda end: end.delay(5.0))

        world.at_next(slow, hold_back)
        started_s = world.scheduler.now_s
        assert client.start_write("one", KEYS) == ("", [])
        assert world.scheduler.now_s - started_s < 1.01


@pytest.mark.parametrize("does_return", [False, True])
def test_a_repeated_start_fails_cleanly_if_its_pool_has_left_meanwhile(does_return):
    with World(num_hosts=1) as world:
        client = world.client()
        client.open_cache("one")
        lose_reply(world, m.StartWrite)
        result = client.begin(client.start_write, "one", KEYS)
        world.wait_for(lambda: world.directory(0).free_bytes < world.directory(0).capacity_bytes)
        client.process.pause()
        world.processes["pool-0"].kill()
        if does_return:
            world.start_missing()
        world.run_for(1.0)
        client.process.resume()
        assert world.wait_for(result) == [("", [])]
        assert client.status().num_open_writes == 0
