"""`Cache` and `kvcluster.worker` with tensors on a device."""

import secrets

import numpy as np
import pytest

from kvcluster.worker import Move, PrefixTree, Rope, TreeStorage
from kvcluster.worker._arrays import as_numpy, as_tensor
from kvcluster.worker._slots.loose import shift_array
from tests.worker.slots.reference import assert_same_bits, make_slots, random_tokens, turned
from tests.worker.tree.engine import SHAPE, content, tokens_of

torch = pytest.importorskip("torch", reason="needs the torch extra")


@pytest.mark.parametrize("form", ["rows", "layers first", "lists"])
def test_a_cache_takes_and_fills_tensors(cluster, device, form):
    cache = cluster.cache(secrets.token_hex(4), 3 * 1024)
    with torch.inference_mode():
        source = torch.randn(3, 5, 512, device=device).bfloat16()
        target = torch.zeros_like(source)
    if form == "rows":
        source, target = (tensor.transpose(0, 1).contiguous().transpose(0, 1) for tensor in (source, target))

    def blocks(tensor):
        return [list(block) for block in tensor.transpose(0, 1)] if form == "lists" else tensor.transpose(0, 1)

    assert cache.put(range(4), blocks(source[:, :4])).num_stored == 4
    assert cache.get(range(5), blocks(target)) == 4
    assert torch.equal(target[:, :4], source[:, :4]) and not target[:, 4].any()


def test_a_prefix_tree_hits_in_all_three_tiers(cluster, device):
    storage = TreeStorage(cluster.stub, secrets.token_hex(4))

    def make_tree():
        pools = [torch.zeros(6, 2, 2, 4, 8, dtype=getattr(torch, SHAPE.dtype), device=device) for _ in range(2)]
        return PrefixTree(SHAPE, pools, 6, storage, timeout_s=60)

    def serve(tree, letters):
        expected = content(tokens := tokens_of(letters))
        with tree.acquire(tokens, num_decode_tokens=0) as request:
            num_hits = request.num_hit_tokens
            assert as_numpy(request.read().cpu(), "hits").tobytes() == expected[..., :num_hits, :].tobytes()
            request.write(as_tensor(expected[..., num_hits:, :].copy()).to(device), num_hits)
            request.commit()
        return request.num_gpu_hit_tokens, request.num_cpu_hit_tokens, request.num_storage_hit_tokens

    with make_tree() as tree:
        serve(tree, "AB")
        assert tree.flush() and tree.evict(1) == 1
        with make_tree() as other:
            serve(other, "ABCDE")
        assert serve(tree, "ABCDEF") == (4, 4, 12)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_context_shift_gives_the_references_bits(device, dtype):
    array, _ = random_tokens(make_slots(dtype=dtype, layers=2, heads=3).shape, 12)
    rope = Rope(rotary_dim=8)
    expected = np.concatenate([array[:, :, :2], turned(array[:, :, 5:], rope, -3)], 2)
    result = shift_array(as_tensor(array).to(device), rope, Move(None, 2, 5, 7))
    assert_same_bits(as_numpy(result.cpu(), "result"), expected)
