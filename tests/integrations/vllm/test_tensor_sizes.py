"""Real engines on one rank and on two, which load each other's prefixes."""

import numpy as np
import pytest

from tests.harness import LocalCluster
from tests.integrations.vllm.engines import Engine, let_mla_begin_mid_prompt, prompt, require_vllm, write_tiny_model

require_vllm()

NUM_LOADED = 128
LAYERS = ("model.layers.0.self_attn.attn", "model.layers.1.self_attn.attn")


@pytest.fixture
def cluster():
    with LocalCluster(memory_bytes=64 << 20) as cluster:
        yield cluster


def loaded_pages(engine, layers, block_size):
    """For each rank, an array `[layer, page, head, ...]`."""
    return [np.stack([pages[name][: NUM_LOADED // block_size] for name in layers]) for pages in engine.pages()]


def exchange(cluster, model, layers=LAYERS, **options):
    """Each engine computes a prompt that the other then loads. Yields the pages of the one rank, and of the two."""
    with Engine(cluster, model, **options) as one, Engine(cluster, model, tensor_parallel_size=2, **options) as two:
        for seed, (saver, loader) in enumerate([(one, two), (two, one)]):
            tokens = prompt(seed, NUM_LOADED + 4)
            cold, warm = saver.generate(tokens), loader.generate(tokens)
            assert cold.counts == {"lookups": 1, "saved_tokens": NUM_LOADED}
            assert warm.counts == {"lookups": 1, "loaded_tokens": NUM_LOADED}
            assert warm.equals(cold)
            (whole,), parts = (loaded_pages(engine, layers, options["block_size"]) for engine in (one, two))
            assert whole.any()
            yield whole, parts
            # The comparison would notice other KV.
            assert not loader.generate(prompt(f"other {seed}", NUM_LOADED) + tokens[NUM_LOADED:]).equals(cold)


def stored_bytes(cluster):
    (instance,) = cluster.status().instances
    return instance.used_bytes


def test_two_ranks_each_load_their_heads_from_one_rank_and_give_them_back(cluster, tmp_path):
    model = write_tiny_model(tmp_path, num_attention_heads=8, num_key_value_heads=4)
    for whole, parts in exchange(cluster, model, block_size=32):
        assert np.array_equal(whole, np.concatenate(parts, axis=2))
    assert stored_bytes(cluster) == 4 * whole.nbytes


def test_mla_is_stored_once_and_every_rank_loads_it(cluster, tmp_path):
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 32, "v_head_dim": 32, "q_lora_rank": None}
    model = write_tiny_model(tmp_path, kind="deepseek_v2", num_key_value_heads=4, first_k_dense_replace=2, **sizes)
    options = {"attention_backend": "CPU_MLA", "block_size": 16, "prepare": let_mla_begin_mid_prompt}
    # With this build's rotary kernel, even a cold run of MLA disagrees with transformers. With torch's it agrees.
    options["compilation_config"] = {"custom_ops": ["all", "-rotary_embedding"]}
    for whole, parts in exchange(cluster, model, **options):
        assert all(np.array_equal(whole, part) for part in parts)
    assert stored_bytes(cluster) == 4 * whole.nbytes


def test_a_recurrent_state_is_dealt_out_to_two_ranks_and_gathered_from_them(cluster, tmp_path):
    sizes = {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope", "shared_intermediate_size": 128}
    sizes |= {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_n_groups": 1, "mamba_chunk_size": 32}
    model = write_tiny_model(tmp_path, kind="granitemoehybrid", num_local_experts=0, num_experts_per_tok=0, **sizes)
    options = {"block_size": 128, "max_num_batched_tokens": 128, "enable_prefix_caching": True}
    # The next pass overwrites a loaded state, so only the tokens and their probabilities show that it was right.
    for whole, parts in exchange(cluster, model, LAYERS[1:], **options):
        assert np.array_equal(whole, np.concatenate(parts, axis=2))
