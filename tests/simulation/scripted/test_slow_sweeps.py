"""Dropping millions of blocks takes the leader longer than a call's usual deadline."""

import pytest

from kvcluster import GroupConfig, KVClusterError
from kvcluster._client.admin import admin
from kvcluster._manager.serving.replies import Replies
from tests.simulation.scripting import put_on
from tests.simulation.world import World

SWEEP_S = 12.0
CALLS = {
    "remove_instance": ["one"],
    "trim_instance": ["one"],
    "set_group": ["default", GroupConfig.model_construct(quota_bytes=1)],
}


@pytest.mark.parametrize("method", CALLS)
@pytest.mark.parametrize(("timeout_per_part_s", "is_done"), [(SWEEP_S, True), (1e-6, False)])
def test_an_admin_waits_in_proportion_to_the_parts(monkeypatch, method, timeout_per_part_s, is_done):
    def slowly(task):
        done_at_s = world.scheduler.now_s + SWEEP_S
        yield lambda: world.scheduler.now_s >= done_at_s
        return (yield from task)

    def send_after_a_sweep(replies, call_id, channel, task):
        # The admin first asks for the status, which sweeps nothing.
        send_after(replies, call_id, channel, task if task.__name__ == "_report" else slowly(task))

    def call():
        try:
            getattr(client.admin, method)(*CALLS[method])
        except KVClusterError:
            return False
        return True

    with World() as world:
        client, send_after = put_on(world, world.leader.host), Replies.send_after
        monkeypatch.setattr(admin, "_TIMEOUT_PER_PART_S", timeout_per_part_s)
        monkeypatch.setattr(Replies, "send_after", send_after_a_sweep)
        assert world.wait_for(client.begin(call)) == [is_done]
