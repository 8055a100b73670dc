"""The tree with real memory and threads, but no cluster."""

import gc
import random
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from prometheus_client import REGISTRY

from kvcluster._core.keys import block_keys
from kvcluster.worker import KVShape, RnnShape, _arrays
from kvcluster.worker._tree import AuxSpec, CacheStatus, OutOfBlocksError, PrefixTree, TreeStats, mover, pools
from tests.worker.tree.engine import AUX, SHAPE, content, serve, tokens_of

GPU, SWAP2CPU, CPU = CacheStatus.GPU, CacheStatus.SWAP2CPU, CacheStatus.CPU


@pytest.fixture
def gate(monkeypatch):
    """Copies between tiers wait while it is closed."""
    gate = threading.Event()
    gate.set()
    monkeypatch.setattr(mover, "copy_block", lambda *blocks: (gate.wait(60), pools.copy_block(*blocks)))
    yield gate
    gate.set()


def test_worked_example_totals_reach_prometheus():
    name = 'a "tree"\n'
    with PrefixTree(SHAPE, 5, 3, name=name) as tree:
        hits = [serve(tree, tokens_of("ABC")), serve(tree, [*tokens_of("AD"), 1, 2])]
        assert tree.evict(3) == 3
        assert tree.pin(tokens_of("AB")) == 8
        tree.unpin(tokens_of("AB"))
        hits += [serve(tree, tokens_of(letters)) for letters in ("AB", "EF", "ABC", "GH", "IJ")]
        assert [hit[:2] for hit in hits] == [(0, 0), (4, 0), (8, 0), (0, 0), (8, 4), (0, 0), (0, 0)]
        stats = tree.stats(reset=True)
        assert (stats.hit_req_ratio, stats.gpu_hit_token_ratio, stats.cpu_hit_token_ratio) == (3 / 7, 20 / 66, 4 / 66)
        assert stats.hit_token_ratio == pytest.approx(24 / 66)
        assert tree.stats() == TreeStats() and tree.stats().hit_req_ratio == tree.stats().hit_token_ratio == 0

        def sample(metric, **labels):
            return REGISTRY.get_sample_value(f"kvcluster_tree_{metric}", {"tree": name, **labels})

        assert [sample("hit_tokens_total", tier=tier) for tier in ("gpu", "cpu", "storage")] == [20, 4, 0]
        assert [sample(f"{metric}_total") for metric in ("requests", "hit_requests", "input_tokens")] == [7, 3, 66]
        assert sample("copied_blocks_total", direction="swap2gpu", outcome="done") == 2
        assert (sample("blocks", tier="gpu", state="cached"), sample("blocks", tier="cpu", state="free")) == (5, 0)


def test_reserved_blocks_are_private_and_come_back():
    tree = PrefixTree(KVShape(num_layers=1, num_kv_heads=1, head_dim=2), 8)
    with tree.acquire(range(130)) as request:
        assert request.block_ids == (0, 1, 2, 3, 4)
        request.commit()
        assert tree.peek(range(320)) == [GPU, GPU] and tree.num_available_blocks == 3
    with tree.acquire(range(1000, 1384), num_decode_tokens=0) as request:
        assert request.block_ids == (2, 3, 4, 5, 6, 7)


@pytest.mark.parametrize("policy", ["write_back", "write_through", "write_through_selective"])
@pytest.mark.parametrize("form", ["array", "strided", "per_layer", "torch", "torch_as_accelerator"])
def test_kv_and_aux_data_come_back_from_the_host(form, policy, monkeypatch):
    layers_first = np.zeros((SHAPE.num_layers, 3, *SHAPE.block_shape[1:]), pools.numpy_dtype(SHAPE.dtype))
    if form.startswith("torch"):
        torch = pytest.importorskip("torch")
        with torch.inference_mode():
            # Tokens before heads, as FlashAttention has them.
            device = [torch.zeros(2, 3, 4, 2, 8, dtype=torch.bfloat16).permute(1, 0, 3, 2, 4) for _ in range(2)]
        if form == "torch_as_accelerator":
            monkeypatch.setattr(_arrays, "_is_on_host", lambda tensor: False)
    else:
        device = {"array": 3, "strided": layers_first.swapaxes(0, 1), "per_layer": list(layers_first)}[form]
    host_routing = np.zeros((8, 3, 4, 2), np.int32)
    aux = [AuxSpec("routing", 3, 2, dtype="int32", swap_buffer=host_routing), AuxSpec("off", 1, enabled=False)]
    with PrefixTree(SHAPE, device, 8, write_policy=policy, aux=aux) as tree:
        for letters in ("ABC", "ABC", "XYZ"):
            serve(tree, tokens_of(letters), aux=["routing"])
            assert tree.flush()
        assert tree.peek(tokens_of("ABC")) == [CPU] * 3 and host_routing.any()
        assert serve(tree, tokens_of("ABC"), aux=["routing"]) == (0, 12, 0)
        assert form == "array" or tree.device_pool() is device


def test_a_request_grows_while_it_decodes_and_its_answer_becomes_a_prefix():
    tree, tokens, extra_keys = PrefixTree(SHAPE, 4, 4), list(range(16)), {2: b"image"}
    serve(tree, tokens_of("WXYZ"))
    with tree.acquire(tokens[:3], "salt", extra_keys, num_decode_tokens=2) as request:
        assert len(request.block_ids) == 2
        for token in tokens[3:]:
            request.extend([token])
        with pytest.raises(OutOfBlocksError):
            request.extend([99])
        assert request.tokens.tolist() == tokens and len(request.block_ids) == 4
        assert request._prompt.keys == block_keys(np.arange(16), 4, salt="salt", extra_keys=extra_keys).tolist()
        request.commit(9)
        assert len(tree.peek(tokens, "salt", extra_keys)) == 2
        request.commit()
    assert [len(tree.peek(tokens, *more)) for more in (("salt", extra_keys), ("salt",), ())] == [4, 2, 0]


def test_remembered_stretches_give_the_keys_of_the_recipe():
    tree, generator = PrefixTree(SHAPE, 128), random.Random(0)
    for _ in range(100):
        tokens = [token for _ in range(3) for token in [generator.randrange(2)] * 128][: generator.randrange(385)]
        salt, extra_keys = generator.choice([None, "a"]), generator.choice([None, None, {40: b"image"}])
        with tree.acquire(tokens, salt, extra_keys) as request:
            request.extend([7] * 6)
            expected = block_keys(request.tokens, 4, salt=salt, extra_keys=extra_keys)
            assert request._prompt.keys == expected.tolist()
    memory = tree._hasher._recall.cache_info()
    assert memory.hits and memory.currsize == 8


def test_nothing_is_cached_without_a_commit():
    tree = PrefixTree(SHAPE, 4)
    with pytest.raises(ZeroDivisionError), tree.acquire(tokens_of("AB")):
        raise ZeroDivisionError
    assert tree.peek(tokens_of("AB")) == [] and tree.num_available_blocks == 4


def test_a_limit_on_hits_leaves_the_last_block_to_compute():
    tree = PrefixTree(SHAPE, 4)
    serve(tree, tokens_of("AB"))
    assert serve(tree, tokens_of("AB"), max_hit_tokens=7) == (4, 0, 0)
    assert tree.num_available_blocks == 4


def test_a_match_does_not_wait_for_a_swap_out(gate):
    tree = PrefixTree(SHAPE, 2, 2, timeout_s=0.05)
    serve(tree, tokens_of("AB"))
    gate.clear()
    assert tree.evict(2) == 0 and not tree.flush()
    assert tree.peek(tokens_of("AB")) == [SWAP2CPU] * 2
    assert serve(tree, tokens_of("AB")) == (8, 0, 0)


def test_a_swap_in_that_hangs_is_a_miss_and_its_late_write_harms_nobody(gate):
    tree = PrefixTree(SHAPE, 4, 2)
    serve(tree, tokens_of("AB"))
    assert tree.evict(1) == 1
    gate.clear()
    tree._timeout_s = 0.05
    assert serve(tree, tokens_of("AB")) == (4, 0, 0)
    assert serve(tree, tokens_of("AX")) == (4, 0, 0)
    tree._timeout_s = 30
    gate.set()
    assert tree.flush() and tree.num_available_blocks == 4
    assert serve(tree, tokens_of("AB")) == serve(tree, tokens_of("AX")) == (8, 0, 0)


def test_a_copy_that_raises_is_a_miss(monkeypatch):
    tree = PrefixTree(SHAPE, 2, 2)
    serve(tree, tokens_of("AB"))
    assert tree.evict(5) == 2
    monkeypatch.setattr(mover, "copy_block", lambda *_: 1 / 0)
    assert serve(tree, tokens_of("AB")) == (0, 0, 0)
    assert serve(tree, tokens_of("XY")) == (0, 0, 0)


@pytest.mark.parametrize("policy", ["write_back", "write_through"])
def test_threads_always_read_the_right_bytes(policy):
    tree = PrefixTree(SHAPE, 16, 12, write_policy=policy, aux=[AUX], num_ranks=2, timeout_s=60)

    def work(seed):
        generator = random.Random(seed)
        for _ in range(60):
            serve(tree, tokens_of(generator.choices("ABC", k=generator.randint(1, 4))), aux=["routing"])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert tree.flush() and tree.num_available_blocks == 16
    assert tree.stats().num_requests == 240 and tree.stats().num_gpu_hit_tokens


def test_a_forgotten_tree_frees_its_memory_and_its_threads():
    before = set(threading.enumerate())
    tree = PrefixTree(SHAPE, 2, 2)
    serve(tree, tokens_of("AB"))
    tree.evict(2)
    threads, memory = set(threading.enumerate()) - before, weakref.ref(tree.device_pool())
    assert tree.flush() and threads
    del tree
    for thread in threads:
        gc.collect()
        thread.join(30)
    assert memory() is None and not any(thread.is_alive() for thread in threads)


def pool(*shape, dtype="bfloat16"):
    return np.zeros(shape, pools.numpy_dtype(dtype))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"device": 0}, "device blocks must be at least 1"),
        ({"device": 2.0}, "must be an integer"),
        ({"device": pool(2, 2, 2, 2, 4, 9)}, r"must have the shape \('blocks', 2, 2, 2, 4, 8\)"),
        ({"host": pool(2, 2, 2, 2, 4, 8, dtype="float16")}, "host pool of 'kv' must be bfloat16"),
        ({"device": [pool(2, 2, 2, 4, 8)]}, "arrays for 1 layers"),
        ({"device": [pool(2, 2, 2, 4, 8), pool(3, 2, 2, 4, 8)]}, "differ in their numbers of blocks"),
        ({"device": np.broadcast_to(pool(2, 2, 2, 4, 8), (2, 2, 2, 2, 4, 8))}, "read-only"),
        ({"device": pool(2, 2, 2, 2, 4, 8), "num_ranks": 2}, "mapping from rank"),
        ({"device": {0: 2, 1: 3}, "num_ranks": 2}, "has 3 blocks on rank 1, not 2"),
        ({"device": [pool(2, 2, 2, 4, 8)] * 2}, "same memory as another"),
        (dict.fromkeys(["device", "host"], pool(2, 2, 2, 2, 4, 8)), "same memory as another"),
        ({"device": dict.fromkeys([0, 1], pool(2, 2, 2, 2, 4, 8)), "num_ranks": 2}, "same memory"),
        ({"timeout_s": None}, "timeout_s must be a number"),
        ({"ranks": [1]}, "below num_ranks"),
        ({"aux": [AUX, AUX]}, "different names"),
        ({"aux": [AuxSpec("a", 1, 1, swap_buffer=np.zeros((5, 1, 4, 1), np.uint8))]}, "has 5 blocks"),
        ({"write_policy": "lazy"}, "write_policy must be one of"),
        ({"timeout_s": float("nan")}, "timeout_s must be above 0"),
        ({"storage": "llama"}, "must be a TreeStorage"),
    ],
)
def test_bad_settings_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PrefixTree(SHAPE, **{"device": 2} | arguments)


def test_mistakes_are_named_and_lose_nothing():
    for name in ("key", "value", "key_scale", "value_scale", "kv"):
        with pytest.raises(ValueError, match="cannot be named"):
            AuxSpec(name, 1, 1)
    rnn = RnnShape(num_layers=1, num_heads=1, head_dim=1, d_state=1, d_conv=2, num_groups=1)
    with pytest.raises(ValueError, match="recurrent state"):
        PrefixTree(KVShape(num_layers=1, num_kv_heads=1, head_dim=2, rnn=rnn), 2)
    tree, kv = PrefixTree(SHAPE, 3), content(range(4))
    serve(tree, tokens_of("A"))
    request = tree.acquire(tokens_of("AB"), num_decode_tokens=0)
    for mistake, message in [
        (lambda: request.write(kv, 3), "first 4 tokens are shared"),
        (lambda: request.write(kv, 5), "hold 8 tokens"),
        (lambda: request.write(kv[:1], 4), "must have the shape"),
        (lambda: request.write(kv.astype(np.float32), 4), "must be bfloat16"),
        (lambda: request.read(aux="routing"), "no enabled aux spec"),
        (lambda: request.read(rank=1), r"has the ranks \[0\]"),
        (lambda: request.commit(9), "has 8"),
        (lambda: request.extend([0.5]), "must be integers"),
        (lambda: tree.acquire([[1]]), "flat sequence"),
        (lambda: tree.acquire([], num_decode_tokens=0, agree=lambda _: -1), "result of agree"),
    ]:
        with pytest.raises(ValueError, match=message):
            mistake()
    with pytest.raises(OutOfBlocksError, match="needs 4 blocks, but the device has 3"):
        tree.acquire(tokens_of("AB"))
    tree.close()
    request.release()
    for mistake in (request.release, request.commit, request.read, lambda: tree.acquire([1])):
        with pytest.raises(ValueError, match=r"released|closed"):
            mistake()
    assert tree.peek(tokens_of("AB")) == [GPU] and tree.num_available_blocks == 3
