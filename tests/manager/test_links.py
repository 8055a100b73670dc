from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from kvcluster import KVClusterError
from kvcluster._core.announcements import Announcement
from kvcluster._core.records import ROW
from kvcluster._manager.pools.links import Link, Links, Phase
from kvcluster._protocol import messages as m


@pytest.mark.parametrize("lost", range(3))
def test_a_commit_that_loses_a_pool_leaves_no_answer_of_the_others_behind(lost):
    links = Links(SimpleNamespace(), SimpleNamespace(now_s=lambda: 0.0), epoch=1, first_version=1)
    pools = {number: Link(Announcement(f"pool-{number}", "", "", 0), Mock(), 0.0) for number in range(3)}
    rows = np.zeros(3, ROW)
    rows["pool"] = range(3)
    commit = links.commit(pools, rows)
    is_answered = next(commit)
    pools[lost].phase = Phase.CLOSED
    for link in pools.values():
        if not link.is_closed:
            links.on_message(
                link, m.Committed(epoch=1, call_id=link.channel.send.call_args.args[0].call_id, stored=b"\1")
            )
    assert is_answered()
    with pytest.raises(KVClusterError, match=f"pool-{lost} was lost"):
        next(commit)
    assert not any(link.commits for link in pools.values())


def test_a_pool_is_sent_each_state_once():
    links = Links(SimpleNamespace(), SimpleNamespace(now_s=lambda: 0.0), epoch=1, first_version=1)
    first, second = (Link(Announcement(name, "", "", 0), Mock(), 0.0, Phase.SERVING) for name in "ab")
    for state, serving in [("one", [first]), ("one", [first, second]), ("", [first, second]), ("two", [first, second])]:
        links.by_number = dict(enumerate(serving))
        next(links.sync(state.encode()))
    sent = [[call.args[0].state for call in link.channel.send.call_args_list] for link in (first, second)]
    assert sent == [[b"one", b"", b"", b"two"], [b"one", b"", b"two"]]
