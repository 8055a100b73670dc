import json

import pytest

from kvcluster._optimizer.model_size import bytes_per_token

LLAMA = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096}


def size_of(folder, config, kv_dtype=None):
    (folder / "config.json").write_text(config if isinstance(config, str) else json.dumps(config), "utf-8-sig")
    return bytes_per_token(folder, kv_dtype, warn=lambda message: None)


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
        ({"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}, 61 * 576 * 2),
        ({"n_layer": 12, "n_head": 12, "n_embd": 768}, 12 * 2 * 768 * 2),
    ],
)
def test_sizes(tmp_path, config, expected):
    assert size_of(tmp_path, config) == expected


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
    ],
)
def test_a_bad_config_is_named_with_its_cause(tmp_path, config, cause):
    with pytest.raises(ValueError, match=cause):
        size_of(tmp_path, config)
