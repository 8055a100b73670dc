"""A failover with directories so large that reading them takes seconds, on the simulated world."""

from kvcluster._pool.feed import Feeds
from kvcluster._protocol import messages as m
from tests.simulation.audit import audit
from tests.simulation.scripting import KEYS, put_on, sent
from tests.simulation.world import World


def test_a_manager_that_cannot_hear_the_new_leader_lets_it_finish_reading(monkeypatch):
    answer, held_until_s = Feeds._answer_if_due, [0.0]
    monkeypatch.setattr(
        Feeds,
        "_answer_if_due",
        lambda feeds, *feed: feeds._reactor.now_s() >= held_until_s[-1] and answer(feeds, *feed),
    )
    with World(num_hosts=3) as world:
        client, scheduler = put_on(world, "host-2"), world.scheduler
        world.run_for(1.0)
        world.wires.taps.append(lambda _, message: type(message) is m.Scan and held_until_s.append(scheduler.now_s + 3))
        world.wires.cut(["host-0"], ["host-1"])
        world.leader.kill()
        world.start_missing()
        world.run_for(8.0)
        adoptions = sent(world, m.Adopt)
        world.run_for(8.0)
        assert len({adoption.epoch for adoption in adoptions}) == 1
        assert client.get("one", KEYS) == 3
        assert audit(world) == 3
