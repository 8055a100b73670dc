"""When a standby campaigns, on a clock that the test moves and with peers that never answer a ping."""

from unittest.mock import Mock

from kvcluster import Config
from kvcluster._core.announcements import Announcement, announce_manager
from kvcluster._core.run import Run
from kvcluster._manager.consensus.election import LEADER_SILENCE_S, Election
from tests.harness import DictStore


class Managers:
    """A leader and a standby, and their reactor."""

    def __init__(self):
        self.time_s, self.jobs, gcs = 0.0, [], DictStore()
        names = [Announcement(f"manager-{number}", "", "", 0) for number in range(2)]
        for name in names:
            announce_manager(gcs, name)
        self.leader, self.standby = (
            Election(Run("run", Config(), ""), name, token, gcs, self, lambda: None)
            for token, name in enumerate(names, 1)
        )
        self.poll(self.leader)
        self.poll(self.standby)
        assert self.leader.leads

    def now_s(self):
        return self.time_s

    def dial(self, _):
        return Mock()

    def offload(self, job, done, failed):
        self.jobs.append(lambda: done(job()))

    def settle(self):
        while self.jobs:
            self.jobs.pop(0)()

    def poll(self, election):
        election.on_poll(election.begin_poll(sends_heartbeat=True)())
        self.tick(election)

    def tick(self, election):
        election.on_tick()
        self.settle()


def test_a_slow_poll_does_not_depose_a_leader_that_sends_heartbeats_but_a_silent_one_is_deposed():
    managers = Managers()
    leader, standby = managers.leader, managers.standby
    for _ in range(3):
        slow_poll = standby.begin_poll(sends_heartbeat=True)()
        managers.time_s += LEADER_SILENCE_S + 0.1
        managers.poll(leader)
        managers.tick(standby)
        standby.on_poll(slow_poll)
        managers.tick(standby)
        assert standby.is_poll_due() and not standby.leads
        managers.poll(standby)
    managers.time_s += LEADER_SILENCE_S + 0.1
    managers.poll(standby)
    assert standby.leads


def test_a_standby_that_has_missed_changes_takes_over_without_waiting_for_its_next_poll():
    managers = Managers()
    leader, standby = managers.leader, managers.standby
    for _ in range(3):
        leader.store.propose(leader.store.state)
        managers.settle()
    standby.on_close(standby.peers["manager-0"].channel, was_refused=True)
    managers.settle()
    assert standby.leads and standby.store.state.number == leader.store.state.number + 1
