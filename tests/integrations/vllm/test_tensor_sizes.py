"""Real engines on one rank and on two, which load each other's prefixes."""

import numpy as np
import pytest

from tests.harness import LocalCluster
from tests.integrations.vllm.engines import Engine, let_mla_begin_mid_prompt, prompt, require_vllm, write_tiny_model

require_vllm()

NUM_LOADED = 96


@pytest.fixture
def cluster():
    with LocalCluster(memory_bytes=64 << 20) as cluster:
        yield cluster


def loaded_pages(engine, block_size):
    """For each rank, an array `[layer, page, head, ...]`."""
    return [np.stack([pages[: NUM_LOADED // block_size] for pages in layers.values()]) for layers in engine.pages()]


def exchange(one, two, block_size):
    """Each computes a prompt that the other then loads. Yields the pages of the one rank, and of the two."""
    for seed, (saver, loader) in enumerate([(one, two), (two, one)]):
        tokens = prompt(seed, NUM_LOADED + 4)
        cold, warm = saver.generate(tokens), loader.generate(tokens)
        assert cold.counts == {"lookups": 1, "saved_tokens": NUM_LOADED}
        assert warm.counts == {"lookups": 1, "loaded_tokens": NUM_LOADED}
        assert warm.equals(cold)
        (whole,), parts = loaded_pages(one, block_size), loaded_pages(two, block_size)
        assert whole.any()
        yield whole, parts
        # The comparison would notice other KV.
        assert not loader.generate(prompt(f"other {seed}", NUM_LOADED) + tokens[NUM_LOADED:]).equals(cold)


def stored_bytes(cluster):
    (instance,) = cluster.status().instances
    return instance.used_bytes


def test_two_ranks_each_load_their_heads_from_one_rank_and_give_them_back(cluster, tmp_path):
    model = write_tiny_model(tmp_path, num_attention_heads=8, num_key_value_heads=4)
    with Engine(cluster, model) as one, Engine(cluster, model, tensor_parallel_size=2) as two:
        for whole, parts in exchange(one, two, 32):
            assert np.array_equal(whole, np.concatenate(parts, axis=2))
    assert stored_bytes(cluster) == 4 * whole.nbytes


def test_mla_is_stored_once_and_every_rank_loads_it(cluster, tmp_path):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32, "q_lora_rank": None}
    model = write_tiny_model(tmp_path, kind="deepseek_v2", num_key_value_heads=4, first_k_dense_replace=2, **sizes)
    options = {"attention_backend": "CPU_MLA", "block_size": 16, "prepare": let_mla_begin_mid_prompt}
    # With this build's rotary kernel, even a cold run of MLA disagrees with transformers. With torch's it agrees.
    options["compilation_config"] = {"custom_ops": ["all", "-rotary_embedding"]}
    with Engine(cluster, model, **options) as one, Engine(cluster, model, tensor_parallel_size=2, **options) as two:
        for whole, parts in exchange(one, two, 16):
            assert all(np.array_equal(whole, part) for part in parts)
    assert stored_bytes(cluster) == 4 * whole.nbytes
