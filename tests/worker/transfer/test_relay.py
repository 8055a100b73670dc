import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from kvcluster import KVClusterError, Stub
from kvcluster.worker import ParallelLayout, RequestRelay
from tests.harness import LocalCluster, blocks_for, wait_until
from tests.worker.transfer.reference import DENSE, HYBRID, Engine, cut, random_layouts, whole_request


def held_bytes(cluster):
    status = cluster.status()
    return status.used_bytes + sum(group.pinned_bytes for group in status.groups)


def send(relay, ticket, whole, ranks=None):
    for rank in relay.prefill.ranks if ranks is None else ranks:
        relay.send(ticket, rank, cut(whole, relay.prefill, rank).view())


@pytest.mark.parametrize("seed", range(100, 115))
def test_a_request_with_a_partial_block_arrives_and_leaves_nothing(cluster, seed):
    rng = np.random.default_rng(seed)
    prefill, decode = random_layouts(rng)
    num_tokens = int(rng.integers(1, 6 * prefill.shape.block_size))
    whole = whole_request(prefill.shape, -(-num_tokens // prefill.shape.block_size), seed)
    relay = RequestRelay(cluster.stub, f"random-{seed}", prefill, staging_bytes=int(rng.choice([1, 1 << 20])))
    ticket = relay.reserve(num_tokens)
    for rank in rng.permutation(prefill.ranks):
        relay.send(ticket, rank, Engine(rng, cut(whole, prefill, rank)).view)
    for rank in decode.ranks:
        engine = Engine(rng, cut(whole, decode, rank).blank())
        with pickle.loads(pickle.dumps(relay)) as receiver:
            assert receiver.receive(ticket, decode, rank, engine.view) == []
        read_bytes = receiver.counters.mapped_bytes + receiver.counters.streamed_bytes
        assert read_bytes == sum(array.nbytes for array in engine.state().arrays())
        assert engine.state() == cut(whole, decode, rank)
    assert held_bytes(cluster) and relay.release(ticket) and relay.release(ticket)
    assert held_bytes(cluster) == 0


def test_a_receiver_waits_for_the_last_sender(cluster):
    relay, decode = RequestRelay(cluster.stub, "waits", ParallelLayout(HYBRID, tp=4)), ParallelLayout(HYBRID)
    whole, ticket = whole_request(HYBRID, 3), relay.reserve(9)
    target = whole.blank()
    with ThreadPoolExecutor(1) as thread:
        received = thread.submit(relay.receive, ticket, decode, 0, target.view())
        for ranks, cause in (([0], "lacks 3 of 3 blocks"), ([1, 2], "lacks the RNN state")):
            send(relay, ticket, whole, ranks)
            with pytest.raises(KVClusterError, match=cause):
                relay.receive(ticket, decode, 0, whole.blank().view(), timeout_s=0.05)
        assert not received.done()
        send(relay, ticket, whole, [3, 0])
        assert received.result() == [] and target == whole
    relay.release(ticket)
    with pytest.raises(KVClusterError, match="lacks 3 of 3 blocks"):
        relay.receive(ticket, decode, 0, target.view(), timeout_s=0.05)


def test_compatibility_is_checked_before_any_data_moves(cluster):
    relay, whole = RequestRelay(cluster.stub, "checked", ParallelLayout(HYBRID)), whole_request(HYBRID, 1)
    ticket, target = relay.reserve(1), whole.blank()
    with pytest.raises(ValueError, match="dtype differs"):
        relay.receive(ticket, ParallelLayout(replace(HYBRID, dtype="float16")), 0, target.view())
    with pytest.raises(ValueError, match="the ticket is for 'other'"):
        relay.send(replace(ticket, instance_id="other"), 0, whole.view())
    with pytest.raises(ValueError, match="timeout_s"):
        relay.send(ticket, 0, whole.view(), timeout_s=float("nan"))
    send(relay, ticket, whole)
    (warning,) = relay.receive(ticket, ParallelLayout(replace(HYBRID, rnn=None)), 0, target.view())
    assert "only the sender has RNN state" in warning and target == replace(whole.blank(), kv=whole.kv)
    relay.release(ticket)


def test_a_request_outlasts_eviction_and_failover_until_it_expires():
    layout, whole = ParallelLayout(HYBRID), whole_request(HYBRID, 4)
    with LocalCluster(memory_bytes=1 << 20, num_managers=2) as cluster:
        relay, traffic = RequestRelay(cluster.stub, "kept", layout), cluster.cache(block_bytes=1 << 16)
        with pytest.raises(KVClusterError, match="could not reserve"):
            relay.reserve(100_000)
        kept = relay.reserve(16, ttl_s=300)
        pinned_bytes = cluster.status().groups[0].pinned_bytes
        assert pinned_bytes == sum(array.nbytes for array in whole.arrays())
        forgotten = relay.reserve(16, ttl_s=0.05)
        send(relay, kept, whole)
        send(relay, forgotten, whole)
        cluster.crash_leader()
        cluster.wait_for_pools()
        wait_until(lambda: cluster.status().groups[0].pinned_bytes == pinned_bytes)

        def is_only_one_left():
            key = np.random.default_rng().integers(1 << 62, size=1)
            traffic.put(key, blocks_for(key, 1 << 16))
            instances = cluster.status().instances
            return sum(each.used_bytes for each in instances if each.instance_id.startswith("kept")) == pinned_bytes

        wait_until(is_only_one_left)
        target = whole.blank()
        assert relay.receive(kept, layout, 0, target.view()) == [] and target == whole


def test_an_outage_is_an_error(cluster):
    layout = ParallelLayout(DENSE)
    reachable, cut_off = RequestRelay(cluster.stub, "outage", layout), RequestRelay(Stub(), "outage", layout)
    ticket = reachable.reserve(4)
    with pytest.raises(KVClusterError, match="could not reserve"):
        cut_off.reserve(4)
    with pytest.raises(KVClusterError, match="could not send"):
        cut_off.send(ticket, 0, whole_request(DENSE, 1).view(), timeout_s=0.05)
    assert not cut_off.release(ticket) and reachable.release(ticket)
