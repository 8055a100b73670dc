import threading
from types import SimpleNamespace

import numpy as np
import pytest

from kvcluster import KVClusterError
from kvcluster._client.admin.admin import Admin
from kvcluster._core.announcements import Announcement
from kvcluster._manager.consensus import handover
from kvcluster._manager.consensus.election import Election, Peer
from kvcluster._protocol.admin_messages import HandOver
from tests.harness import LocalCluster, blocks_for, wait_until


def test_a_standby_takes_over_and_busy_clients_lose_nothing(monkeypatch):
    monkeypatch.setattr(handover, "_WRITE_TIMEOUT_S", 10.0)  # A loaded machine must not fail this.
    with LocalCluster(num_managers=3, memory_bytes=16 << 20) as cluster:
        cache, is_done, results = cluster.cache(block_bytes=64), threading.Event(), []

        def write():
            while not is_done.wait(0.002):
                keys = np.arange(2) + 2 * len(results)
                results.append(cache.put(keys, blocks_for(keys, 64)))

        writer = threading.Thread(target=write)
        writer.start()
        try:
            for _ in range(3):
                before, num_written = cluster.status().leader, len(results)
                after = cluster.admin.hand_over()
                assert after.name != before.name and after.epoch == before.epoch + 1
                wait_until(lambda: len(results) > num_written + 2)  # noqa: B023
        finally:
            is_done.set()
            writer.join()
        assert sum(result.num_failed for result in results) == 0
        wait_until(lambda: cluster.status().instances[0].num_blocks == 2 * len(results))


def test_the_successor_can_be_named_and_a_standby_has_nothing_to_hand_over():
    with LocalCluster(num_managers=3) as cluster:
        first = cluster.status().leader
        last = wait_until(lambda: [each.name for each in cluster.status().managers if each.role == "standby"][1:])[0]
        assert cluster.admin.hand_over(away_from=last) == cluster.admin.hand_over(to=first.name) == first
        cluster.cache().match([1])  # A change of the state that the successor has not polled yet.
        assert cluster.admin.hand_over(to=last).name == last


def test_a_standby_on_a_draining_node_is_the_last_choice_and_a_warm_one_the_first():
    peers = [Peer(Announcement(name, "", f"node of {name}", 0)) for name in "ab"]
    store = SimpleNamespace(state=SimpleNamespace(drains={"node of a"}))
    election = SimpleNamespace(ready_standbys=lambda: peers, store=store)
    handing_over = handover.Handover(election, float, int, int, is_warm="a".__eq__)
    assert handing_over._standbys(HandOver(leader="", successor="", stay_out_s=0)) == peers[::-1]
    assert handing_over._standbys(HandOver(leader="", successor="a", stay_out_s=0)) == peers[:1]
    store.state.drains.clear()
    peers.reverse()
    assert handing_over._standbys(HandOver(leader="", successor="", stay_out_s=0)) == peers[::-1]


def test_the_old_leader_stays_out_for_as_long_as_asked():
    with LocalCluster(num_managers=2) as cluster:
        wait_until(lambda: len(cluster.status().managers) == 2)
        cluster.admin.hand_over(stay_out_s=600)
        cluster.crash_leader()
        with pytest.raises(KVClusterError, match="no leader"):
            Admin(cluster.connect(timeout_s=0.5).shared_session).status()


def test_the_leader_stays_and_takes_writes_again_if_the_standby_does_not_campaign(monkeypatch):
    monkeypatch.setattr(handover, "INVITATION_S", 0.1)
    monkeypatch.setattr(Election, "on_invitation", lambda *_: None)
    with LocalCluster(num_managers=2) as cluster:
        wait_until(lambda: [each for each in cluster.status().managers if each.role == "standby"])
        with pytest.raises(KVClusterError, match="did not take over"):
            cluster.admin.hand_over()
        assert cluster.cache().put([1], blocks_for([1], 4096)).num_stored == 1


def test_without_a_standby_the_leader_stays(monkeypatch):
    monkeypatch.setattr(handover, "_STANDBY_TIMEOUT_S", 0.0)
    with LocalCluster() as cluster:
        leader = cluster.status().leader
        with pytest.raises(KVClusterError, match="no standby can take over"):
            cluster.admin.hand_over()
        with pytest.raises(KVClusterError, match="'nobody' is not a standby"):
            cluster.admin.hand_over("nobody")
        with pytest.raises(KVClusterError, match="stay_out_s must be"):
            cluster.admin.hand_over(stay_out_s=float("nan"))
        assert cluster.status().leader == leader
