"""A model's KV bytes per token, from its Hugging Face `config.json`."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvcluster._contract.text import read_text_file

_BYTES_BY_DTYPE = {
    **dict.fromkeys(("float32", "fp32", "float"), 4),
    **dict.fromkeys(("float16", "fp16", "half", "bfloat16", "bf16"), 2),
    **dict.fromkeys(("float8", "fp8", "fp8_e4m3", "fp8_e5m2", "float8_e4m3fn", "float8_e5m2", "int8"), 1),
}
_NESTED_MODELS = ("thinker_config", "text_config", "llm_config", "language_config")


def bytes_per_token(path: Path, kv_dtype: str | None, warn: Callable[[str], None]) -> int:
    """For one copy of keys and values, over all layers and ranks. `path` is the file or its folder."""
    path = path / "config.json" if path.is_dir() else path
    try:
        config = json.loads(read_text_file(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    dtype = config.get("dtype") or config.get("torch_dtype")
    for name in _NESTED_MODELS:
        if isinstance(config.get(name), dict):
            config = config[name]
            dtype = config.get("dtype") or config.get("torch_dtype") or dtype
    if not (kv_dtype or dtype):
        warn(f"{path} names no dtype, so 2 bytes a value are assumed")
    value_bytes = _value_bytes(str(kv_dtype or dtype or "bf16"))
    try:
        return _num_attention_layers(config, warn) * _values_per_layer(config) * value_bytes
    except ValueError as error:
        raise ValueError(f"{path}: {error}; give the bytes per token instead") from None


def _value_bytes(dtype: str) -> int:
    name = dtype.strip().lower().removeprefix("torch.")
    if name not in _BYTES_BY_DTYPE:
        raise ValueError(f"unknown KV dtype {dtype!r:.40}; use fp32, bf16, fp16, fp8 or int8")
    return _BYTES_BY_DTYPE[name]


def _optional(config: dict[str, Any], *names: str) -> int:
    """The first of these counts that is set, or 0."""
    for name in names:
        if (value := config.get(name)) is not None:
            digits = str(value).strip().removesuffix(".0")
            if not digits.isdecimal() or len(digits) > 9:
                raise ValueError(f"`{name}` must be a whole number, got {value!r:.40}")
            return int(digits)
    return 0


def _required(config: dict[str, Any], *names: str) -> int:
    if count := _optional(config, *names):
        return count
    raise ValueError(f"`{names[0]}` is missing or 0")


def _num_attention_layers(config: dict[str, Any], warn: Callable[[str], None]) -> int:
    num_layers = _required(config, "num_hidden_layers", "n_layer", "num_layers", "n_layers")
    layer_types = config.get("layer_types") or config.get("layers_block_type")
    if isinstance(layer_types, list):
        num_attending = sum(name in ("hybrid", "attention") or _has_keys(str(name)) for name in layer_types)
    elif isinstance(pattern := config.get("hybrid_override_pattern"), str):
        num_attending = pattern.count("*")
    else:
        num_attending = num_layers // (_optional(config, "full_attention_interval", "attn_layer_period") or 1)
    if num_attending == 0:
        raise ValueError("no layer has attention")
    if num_attending < num_layers:
        warn(f"only {num_attending} of the model's {num_layers} layers have keys and values; other state is left out")
    return num_attending


def _has_keys(layer_type: str) -> bool:
    return layer_type.endswith("_attention") and layer_type != "linear_attention"


def _values_per_layer(config: dict[str, Any]) -> int:
    if latent := _optional(config, "kv_lora_rank"):
        # Multi-head latent attention keeps one vector for all heads, in place of both keys and values.
        return latent + _optional(config, "qk_rope_head_dim")
    num_heads = _required(config, "num_attention_heads", "n_head", "n_heads")
    num_kv_heads = _optional(config, "num_key_value_heads", "num_kv_heads", "multi_query_group_num") or num_heads
    if config.get("multi_query") is True and not config.get("new_decoder_architecture"):
        num_kv_heads = 1
    head_dim = _optional(config, "head_dim", "kv_channels")
    head_dim = head_dim or max(1, _required(config, "hidden_size", "n_embd", "d_model") // num_heads)
    return num_kv_heads * (head_dim + (_optional(config, "v_head_dim") or head_dim))
