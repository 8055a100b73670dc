from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from kvcluster import KVClusterError
from kvcluster._core.announcements import Announcement
from kvcluster._core.records import ROW
from kvcluster._manager.pools.connections import Phase, PoolConnection, PoolConnections
from kvcluster._protocol import messages as m


def new_connections():
    store, reactor = SimpleNamespace(state=SimpleNamespace(epoch=1)), SimpleNamespace(now_s=lambda: 0.0)
    return PoolConnections(SimpleNamespace(), [], store, reactor, first_version=1, has_disks=True)


@pytest.mark.parametrize("lost", range(3))
def test_a_commit_that_loses_a_pool_leaves_no_answer_of_the_others_behind(lost):
    connections = new_connections()
    pools = {
        number: PoolConnection(Announcement(f"pool-{number}", "", "", 0), Mock(), 0.0, Mock()) for number in range(3)
    }
    rows = np.zeros(3, ROW)
    rows["pool"] = range(3)
    commit = connections.commit(pools, rows)
    is_answered = next(commit)
    pools[lost].phase = Phase.CLOSED
    for pool in pools.values():
        if not pool.is_closed:
            connections.on_message(
                pool, m.Committed(epoch=1, call_id=pool.channel.send.call_args.args[0].call_id, stored=b"\1")
            )
    assert is_answered()
    with pytest.raises(KVClusterError, match=f"pool-{lost} was lost"):
        next(commit)
    assert not any(pool.commits for pool in pools.values())
