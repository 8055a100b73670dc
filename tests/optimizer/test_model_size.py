import json

import pytest

from kvcluster._optimizer.model_size import bytes_per_token

LLAMA = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096}


MLA = {"num_hidden_layers": 61, "num_attention_heads": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
SPARSE_MLA = MLA | {"index_head_dim": 128, "index_n_heads": 64, "index_topk": 2048}
COMPRESSED = {"num_hidden_layers": 6, "num_key_value_heads": 1, "head_dim": 512, "index_head_dim": 128}
GEMMA_4 = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 12,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 2,
}
# One of LLAMA's layers in 16 bits.
LAYER = 4096


def size_of(folder, config, kv_dtype=None, warn=lambda message: None):
    (folder / "config.json").write_text(config if isinstance(config, str) else json.dumps(config), "utf-8-sig")
    return bytes_per_token(folder, kv_dtype, warn)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (LLAMA | {"torch_dtype": "bfloat16"}, 128 << 10),
        (LLAMA | {"dtype": "float32", "head_dim": "64"}, 128 << 10),
        (LLAMA | {"num_key_value_heads": None, "head_dim": None}, 512 << 10),
        ({"text_config": LLAMA, "torch_dtype": "float32"}, 256 << 10),
        (LLAMA | {"layer_types": ["linear_attention", "mamba", "sliding_attention", "full_attention"] * 8}, 64 << 10),
        (LLAMA | {"full_attention_interval": 4}, 32 << 10),
        (LLAMA | {"multi_query": True}, 16 << 10),
        (LLAMA | {"dim_head": 64}, 64 << 10),
        ({"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}, 61 * 576 * 2),
        ({"n_layer": 12, "n_head": 12, "n_embd": 768}, 12 * 2 * 768 * 2),
    ],
)
def test_sizes(tmp_path, config, expected):
    assert size_of(tmp_path, config) == expected


def attention(**fields):
    return {"attention": {"no_op": False, "replace_with_linear": False, "n_heads_in_group": None} | fields}


NAS_BLOCKS = [attention(n_heads_in_group=8), attention(n_heads_in_group=32), attention(no_op=True)]
FAMILIES = {
    "DeepSeek V3.2": (SPARSE_MLA, 61 * (1152 + 132)),
    "GLM 5, with shared indexers": (SPARSE_MLA | {"index_topk_freq": 4}, 61 * 1152 + 16 * 132),
    "indexers by name": (SPARSE_MLA | {"indexer_types": ["full"] + ["shared"] * 60}, 61 * 1152 + 132),
    "DeepSeek V4": (COMPRESSED | {"compress_ratios": [0, 0, 4, 128, 4, 128, 0]}, 2 * 179 + 10),
    "DeepSeek V4, saved again": (
        COMPRESSED | {"layer_types": ["compressed_sparse_attention"] * 6, "compress_rates": {}},
        6 * 179,
    ),
    "Kimi Linear": (MLA | {"linear_attn_config": {"full_attn_layers": [4, 8, 61], "kda_layers": [1]}}, 3 * 1152),
    "LongCat": (MLA | {"num_hidden_layers": None, "num_layers": 28, "zero_expert_num": 256}, 56 * 1152),
    "Nemotron-H": (LLAMA | {"hybrid_override_pattern": "M-M*E" * 6 + "M*", "mamba_head_dim": 64}, 7 * LAYER),
    "Nemotron-H, saved again": (
        LLAMA | {"num_hidden_layers": None, "layers_block_type": ["mamba", "moe", "attention", "mlp"]},
        LAYER,
    ),
    "Nemotron NAS": (
        LLAMA | {"num_hidden_layers": 4, "block_configs": [*NAS_BLOCKS, attention(replace_with_linear=True)]},
        (4 + 1) * 512,
    ),
    "Qwen3.5": ({"text_config": LLAMA | {"model_type": "qwen3_5_text", "linear_key_head_dim": 128}}, 8 * 2 * LAYER),
    "Granite 4": (LLAMA | {"layer_types": (["mamba"] * 7 + ["attention"]) * 4}, 4 * LAYER),
    "Jamba": (LLAMA | {"num_hidden_layers": 28, "attn_layer_period": 8, "attn_layer_offset": 3}, 4 * LAYER),
    "Bamba": (LLAMA | {"attn_layer_indices": [9, 18, 27]}, 3 * LAYER),
    "MiniMax M1": (LLAMA | {"attn_type_list": [0, 0, 0, 1] * 8}, 8 * LAYER),
    "Gemma 3, with defaults left out": (
        {"model_type": "gemma3", "text_config": {"hidden_size": 2560, "num_hidden_layers": 34}},
        34 * 4 * 512 * 2,
    ),
    "Gemma 3n": (LLAMA | {"num_kv_shared_layers": 15}, 17 * LAYER),
    "Gemma 4": (
        GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 4},
        (10 * 16 * 512 + 2 * 4 * 1024) * 2,
    ),
    "Gemma 4, saved again": (
        GEMMA_4 | {"num_kv_shared_layers": 6, "per_layer_config": {"05": {"head_dim": 512, "num_key_value_heads": 2}}},
        (5 * 16 * 512 + 2 * 1024) * 2,
    ),
    "gpt-oss": (LLAMA | {"layer_types": ["sliding_attention", "full_attention"] * 16}, 32 * LAYER),
    "Llama 4": ({"text_config": LLAMA | {"attention_chunk_size": 8192, "no_rope_layers": [1, 0] * 16}}, 32 * LAYER),
    "Llama 3.2 Vision": ({"text_config": LLAMA | {"cross_attention_layers": [3, 8]}}, 30 * LAYER),
    "MiMo V2": (LLAMA | {"hybrid_layer_pattern": [0, 1] * 16, "swa_num_key_value_heads": 16}, 48 * LAYER),
    "DBRX": ({"n_layers": 2, "n_heads": 32, "d_model": 4096, "attn_config": {"kv_n_heads": 8}}, 2 * LAYER),
    "layers that read another's cache": (MLA | {"kv_source_layers": [0] * 60 + [60]}, 2 * 1152),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_families(tmp_path, family):
    (config, expected), warnings = FAMILIES[family], []
    assert size_of(tmp_path, config, warn=warnings.append) == expected
    assert "not understood" not in str(warnings)


def test_sparse_attention_has_its_own_fp8_layout(tmp_path):
    assert (size_of(tmp_path, SPARSE_MLA, "fp8"), size_of(tmp_path, MLA, "FP8")) == (61 * (656 + 132), 61 * 576)


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"sliding_window": 4096, "use_cache": True, "use_cla": False, "num_nextn_predict_layers": 1}, None),
        ({"kv_reuse_factor": 2}, "not understood (kv_reuse_factor)"),
        ({"use_cla": True}, "not understood (use_cla)"),
        ({"total_ut_steps": 4}, "not understood (total_ut_steps)"),
        ({"index_head_dim": 128}, "not understood (index_head_dim)"),
        ({"sparse_attention_config": {"a": 1}}, "not understood (sparse_attention_config)"),
        ({"per_layer_config": {"3": {"kv_groups": 2}}}, "not understood (kv_groups)"),
        ({"mamba_d_state": 16}, "all count as attention"),
        ({"full_attention_interval": 4}, "24 of the model's 32 layers are recurrent"),
        ({"sliding_window_pattern": 4}, "the others alone take 32 KiB"),
        ({"quantization_config": {"kv_cache_scheme": {"num_bits": 8}}}, "the checkpoint quantizes it"),
    ],
)
def test_what_may_make_the_size_wrong_is_said(tmp_path, fields, warning):
    warnings = []
    size_of(tmp_path, LLAMA | {"dtype": "bfloat16"} | fields, warn=warnings.append)
    assert [warning in each for each in warnings] == ([True] if warning else [])


def test_the_caches_dtype_may_differ_from_the_models(tmp_path):
    assert size_of(tmp_path, LLAMA | {"torch_dtype": "bfloat16"}, "fp8") == 64 << 10


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "JSON object"),
        ({}, "num_hidden_layers"),
        (LLAMA | {"hidden_size": -1}, "hidden_size"),
        (LLAMA | {"dtype": "int3"}, "int3"),
        (LLAMA | {"layer_types": ["novel_attention"] * 32}, "'novel_attention' are not understood"),
        (LLAMA | {"layer_types": ["full_attention"]}, "1 entries for 32 layers"),
        (LLAMA | {"block_configs": [1] * 32}, "must hold JSON objects"),
        (LLAMA | {"num_hidden_layers": 10**8}, "up to 4096 layers"),
        (COMPRESSED | {"compress_ratios": [2] * 6}, "`compress_ratios` 2 are not understood"),
    ],
)
def test_a_bad_config_is_named_with_its_cause(tmp_path, config, cause):
    with pytest.raises(ValueError, match=cause):
        size_of(tmp_path, config)
