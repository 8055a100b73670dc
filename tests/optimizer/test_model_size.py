import json

import pytest

from kvcluster._optimizer.model.footprint import Footprint
from kvcluster._optimizer.model.size import read_footprint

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


def footprint_of(folder, config, kv_dtype=None, warn=lambda message: None):
    (folder / "config.json").write_text(config if isinstance(config, str) else json.dumps(config), "utf-8-sig")
    return read_footprint(folder, kv_dtype, warn)


def size_of(*arguments, **options):
    return footprint_of(*arguments, **options).bytes_per_token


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
        5 * 4 * 512 * 2,
    ),
    "Gemma 3n": (LLAMA | {"num_kv_shared_layers": 15}, 17 * LAYER),
    "Gemma 4": (
        GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 4},
        2 * 4 * 1024 * 2,
    ),
    "Gemma 4, saved again": (
        GEMMA_4 | {"num_kv_shared_layers": 6, "per_layer_config": {"05": {"head_dim": 512, "num_key_value_heads": 2}}},
        2 * 1024 * 2,
    ),
    "gpt-oss": (LLAMA | {"layer_types": ["sliding_attention", "full_attention"] * 16}, 32 * LAYER),
    "Llama 4": ({"text_config": LLAMA | {"attention_chunk_size": 8192, "no_rope_layers": [1, 0] * 16}}, 16 * LAYER),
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


QWEN_3_NEXT = {"model_type": "qwen3_next", "num_hidden_layers": 48, "num_attention_heads": 16, "num_key_value_heads": 2}
QWEN_3_NEXT |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
QWEN_3_NEXT |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
MAMBA_2 = {"mamba_n_heads": 128, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_n_groups": 1, "mamba_d_conv": 4}
MAMBA_2_BYTES = (8192 + 256) * 3 * 2 + 8192 * 128 * 2
WITH_ENDS = {
    "gpt-oss": (
        LLAMA | {"layer_types": ["sliding_attention", "full_attention"] * 16, "sliding_window": 128},
        Footprint(16 * LAYER, ((128, 16 * LAYER),)),
    ),
    "Gemma 4": (GEMMA_4 | {"sliding_window": 1024}, Footprint(2 * 16 * 2048, ((1024, 10 * 16 * 1024),))),
    "Llama 4": (LLAMA | {"attention_chunk_size": 8192}, Footprint(8 * LAYER, ((8192, 24 * LAYER),))),
    "Mistral": (LLAMA | {"sliding_window": 4096}, Footprint(0, ((4096, 32 * LAYER),))),
    "a window that is not in use": (
        LLAMA | {"sliding_window": 4096, "use_sliding_window": False},
        Footprint(32 * LAYER),
    ),
    "a window beyond the context": (
        LLAMA | {"sliding_window": 99, "max_position_embeddings": 99},
        Footprint(32 * LAYER),
    ),
    "DeepSeek V4": (COMPRESSED | {"compress_ratios": [0, 4] * 3}, Footprint(3 * 179, ((128, 6 * 584),))),
    "Qwen3-Next": (QWEN_3_NEXT, Footprint(12 * 2048, (), 36 * (8192 * 3 * 2 + 32 * 128 * 128 * 2))),
    "Qwen3.5": (
        QWEN_3_NEXT | {"mamba_ssm_dtype": "float32"},
        Footprint(12 * 2048, (), 36 * (8192 * 3 * 2 + 32 * 128 * 128 * 4)),
    ),
    "Kimi Linear": (
        MLA | {"linear_attn_config": {"full_attn_layers": [4], "num_heads": 32, "head_dim": 128}},
        Footprint(1152, (), 60 * (3 * 4096 * 3 * 2 + 32 * 128 * 128 * 4)),
    ),
    "Bamba": (LLAMA | MAMBA_2 | {"attn_layer_indices": [9, 18]}, Footprint(2 * LAYER, (), 30 * MAMBA_2_BYTES)),
    "Falcon-H1": (LLAMA | MAMBA_2, Footprint(32 * LAYER, (), 32 * MAMBA_2_BYTES)),
    "Mamba": (
        {"model_type": "mamba", "num_hidden_layers": 2, "hidden_size": 768, "expand": 2, "state_size": 16},
        Footprint(0, (), 2 * 1536 * (3 + 16) * 2),
    ),
    "a state of unknown size": (LLAMA | {"full_attention_interval": 4}, Footprint(8 * LAYER, (), 1)),
}


@pytest.mark.parametrize("family", WITH_ENDS)
def test_windows_and_state_are_sized_apart(tmp_path, family):
    (config, expected), warnings = WITH_ENDS[family], []
    assert footprint_of(tmp_path, config, warn=warnings.append) == expected
    assert "not understood" not in str(warnings)


@pytest.mark.parametrize(
    ("window", "num_blocks", "stored_tokens"), [(1024, 4, 256), (1025, 4, 256), (1026, 5, 256), (100, 1, 112)]
)
def test_an_end_stores_what_the_next_token_attends_to(window, num_blocks, stored_tokens):
    layout = Footprint(3, ((window, 10),), 7).layout(256)
    assert (layout.block_bytes, layout.end_bytes) == (3 * 256, 7 + num_blocks * stored_tokens * 10)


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
        ({"full_attention_interval": 4}, "24 of the model's 32 layers are recurrent, and the size of their state"),
        ({"sliding_window_pattern": 4}, "24 of the model's 32 layers attend to a window of unknown size"),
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
