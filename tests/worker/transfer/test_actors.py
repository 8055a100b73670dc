"""Prefill actors on one Ray node and decode actors on another."""

import pytest
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import kvcluster
from kvcluster._ray.private_ray.local import LocalRay
from kvcluster.worker import ParallelLayout, RequestRelay, ShardCache, ShardView
from tests.ray.support import MEMORY_BYTES, shm_folder
from tests.worker.transfer.reference import DENSE, HYBRID, State, cut, whole_request

pytestmark = pytest.mark.ray


@pytest.fixture(scope="module")
def nodes():
    with (
        LocalRay(num_nodes=2) as local,
        shm_folder() as shm,
        kvcluster.start(memory_bytes=MEMORY_BYTES, shm_path=str(shm), num_managers=1),
    ):
        yield local.node_ids


def test_requests_and_prefixes_cross_two_nodes(nodes):
    @ray.remote(num_cpus=0)
    class Worker:
        def __init__(self, stub, rank):
            self.stub, self.rank, self.node_id = stub, rank, ray.get_runtime_context().get_node_id()

        @staticmethod
        def _view(arrays):
            return ShardView(arrays[0], **dict(zip(("ssm", "conv"), arrays[1:], strict=False)))

        def prefill(self, name, layout, ticket, keys, arrays):
            view = self._view(arrays)
            RequestRelay(self.stub, name, layout, node_id=self.node_id).send(ticket, self.rank, view)
            return ShardCache(self.stub, f"{name}-prefixes", layout, self.rank, node_id=self.node_id).put(keys, view)

        def decode(self, name, prefill, layout, ticket, blank):
            arrays = [array.copy() for array in blank]
            relay = RequestRelay(self.stub, name, prefill, node_id=self.node_id)
            relay.receive(ticket, layout, self.rank, self._view(arrays), timeout_s=120)
            return arrays

        def load(self, name, layout, keys, blank):
            arrays = [array.copy() for array in blank]
            cache = ShardCache(self.stub, f"{name}-prefixes", layout, self.rank, node_id=self.node_id)
            return cache.get(keys, self._view(arrays)), cache.counters, arrays

    stub, keys = kvcluster.connect(timeout_s=60), [1, 2, 3]
    senders, receivers = (
        [Worker.options(scheduling_strategy=on_node).remote(stub, rank) for rank in range(2)]
        for on_node in (NodeAffinitySchedulingStrategy(node_id, soft=False) for node_id in nodes)
    )
    pairs = {
        "hybrid": (ParallelLayout(HYBRID, tp=2), ParallelLayout(HYBRID, pp=2, rnn_layers_per_pp=[2, 5])),
        "dense": (ParallelLayout(DENSE, pp=2, layers_per_pp=[1, 4]), ParallelLayout(DENSE, cp=2)),
    }
    for name, (prefill, decode) in pairs.items():
        whole, relay = whole_request(prefill.shape, 3), RequestRelay(stub, name, prefill)
        ticket, shards = relay.reserve(num_tokens=10, ttl_s=300), [cut(whole, decode, rank) for rank in range(2)]
        received = [
            actor.decode.remote(name, prefill, decode, ticket, shard.blank().arrays())
            for actor, shard in zip(receivers, shards, strict=True)
        ]
        stored = [
            actor.prefill.remote(name, prefill, ticket, keys, cut(whole, prefill, rank).arrays())
            for rank, actor in enumerate(senders)
        ]
        assert ray.get(stored) == [(3, 0, 0)] * 2
        assert [State(*arrays) for arrays in ray.get(received)] == shards
        assert relay.release(ticket)
        for actor, shard in zip(receivers, shards, strict=True):
            num_ready, counters, arrays = ray.get(actor.load.remote(name, decode, keys, shard.blank().arrays()))
            assert (num_ready, State(*arrays)) == (3, shard)
            assert (counters.mapped_bytes, counters.streamed_bytes) == (0, sum(array.nbytes for array in arrays))
    status = kvcluster.attach().status()
    assert not any(each.used_bytes for each in status.instances if "prefixes" not in each.instance_id)
