"""What a Hugging Face config says about a model's KV cache, and whether that cache can be shared and shifted."""

from dataclasses import dataclass
from typing import Any

from kvcluster.worker._shape import KVShape
from kvcluster.worker._slots.rope import Pairing, Rope, scaling_type

# A config does not say how channels are paired: that is in each family's code. A wrong pairing gives fluent nonsense,
# so a family is listed only if the tests compare it with that code.
_HALF_SPLIT = (
    *("apertus", "arcee", "deepseek_v3", "exaone4", "falcon", "gemma", "gemma2", "gemma3_text", "glm4_moe"),
    *("gpt_neox", "gpt_oss", "granite", "granitemoe", "llama", "ministral", "ministral3", "mistral", "mixtral"),
    *("nemotron", "olmo", "olmo2", "olmo3", "olmoe", "persimmon", "phi", "phi3", "qwen2", "qwen2_moe", "qwen3"),
    *("qwen3_moe", "seed_oss", "smollm3", "stablelm", "starcoder2"),
)
_INTERLEAVED = (
    *("codegen", "cohere", "cohere2", "deepseek_v2", "ernie4_5"),
    *("glm", "glm4", "gptj", "helium", "llama4_text"),
)
PAIRINGS: dict[str, Pairing] = {
    **dict.fromkeys(_HALF_SPLIT, "half_split"),
    **dict.fromkeys(_INTERLEAVED, "interleaved"),
}
# The other families turn the whole head, whatever `partial_rotary_factor` says.
_PARTIAL_ROTARY = ("glm", "glm4", "glm4_moe", "gpt_neox", "nemotron", "persimmon", "phi", "phi3", "stablelm")
_LEARNED_POSITIONS = ("biogpt", "gpt2", "gpt_bigcode", "gpt_neo", "opt")
_ATTENTION_LAYERS = ("full_attention", "sliding_attention", "chunked_attention", "attention")
# These are causal only when `is_decoder` is set.
_ENCODERS = (
    *("bert", "bert-generation", "big_bird", "camembert", "data2vec-text", "electra", "ernie", "megatron-bert"),
    *("modernbert", "rembert", "roberta", "roberta-prelayernorm", "roc_bert", "roformer", "xlm-roberta"),
    *("xlm-roberta-xl", "xmod"),
)
_OWN_CACHES = ("cpmant", "openai-gpt", "reformer", "xlm", "xlnet")


class _Refusal(Exception):
    """The text says why."""


@dataclass(frozen=True, kw_only=True)
class ModelKV:
    shape: KVShape
    # A `Rope` or None per layer. The whole is None where `shift_refusal` says why the model cannot be shifted.
    rope: tuple[Rope | None, ...] | None
    shift_refusal: str | None
    max_positions: int | None
    # Under dynamic and longrope scaling, all keys of a longer sequence than this depend on its length.
    stable_tokens: int | None
    # transformers caches an MLA key in two pieces: this many channels as `keys`, and the rotary ones as `values`.
    mla_latent_dim: int | None


def describe_model(config: Any, *, dtype: Any, block_size: int = 16) -> ModelKV:
    """Raises `ValueError` for a model whose blocks cannot be cached."""
    if not hasattr(config, "get_text_config"):
        raise TypeError(f"config must be a transformers config, such as model.config, got {type(config).__name__}")
    text = config.get_text_config(decoder=True)
    try:
        _check_causal(config, text)
        layers = _attention_layers(text)
        num_kv_heads, head_dim, latent_dim = _common_head_shape(layers)
    except _Refusal as reason:
        raise cannot_cache(config, str(reason)) from None
    shape = KVShape(
        num_layers=len(layers),
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        dtype=dtype,
        block_size=block_size,
        attention="default" if latent_dim is None else "mla",
    )
    rope, shift_refusal = None, None
    try:
        rope = tuple(_rope(layer, number, shape) for number, layer in enumerate(layers))
    except _Refusal as reason:
        shift_refusal = f"{_name(config)} cannot be shifted: {reason}"
    return ModelKV(
        shape=shape,
        rope=rope,
        shift_refusal=shift_refusal,
        max_positions=_setting(text, "max_position_embeddings") or _setting(text, "max_seq_len"),
        stable_tokens=min(filter(None, map(_stable_tokens, layers, range(len(layers)))), default=None),
        mla_latent_dim=latent_dim,
    )


def cannot_cache(config: Any, reason: str) -> ValueError:
    return ValueError(f"{_name(config)} cannot be cached: {reason}")


def _name(config: Any) -> str:
    return str(config.model_type or type(config).__name__)


def _setting(config: Any, name: str) -> Any:
    return getattr(config, name, None)


def _check_causal(config: Any, text: Any) -> None:
    if _setting(config, "is_encoder_decoder") or any(
        _setting(text, name) for name in ("add_cross_attention", "cross_attention_layers")
    ):
        raise _Refusal("it attends to an encoder's output, which the tokens do not name")
    if (
        _setting(text, "use_bidirectional_attention") in (True, "all")
        or _setting(text, "is_causal") is False
        or (text.model_type in _ENCODERS and not _setting(text, "is_decoder"))
    ):
        raise _Refusal("its attention is bidirectional, so a prefix's keys depend on what follows")


def _attention_layers(text: Any) -> list[Any]:
    """Each layer's own config."""
    if text.model_type in _OWN_CACHES:
        raise _Refusal("it does not keep a key and value per token in the usual cache")
    kinds = _setting(text, "layer_types") or _setting(text, "layers_block_type") or ()
    if others := sorted(set(kinds).difference(_ATTENTION_LAYERS)):
        raise _Refusal(f"its {', '.join(others)} layers keep recurrent or other state than a key and value per token")
    if _setting(text, "num_kv_shared_layers") or "reuse" in (_setting(text, "kv_sharing_modes") or ()):
        raise _Refusal("some of its layers use another layer's keys and values")
    if not _setting(text, "num_hidden_layers"):
        raise _Refusal("its config has no num_hidden_layers")
    return list(text.per_layer_config) if _setting(text, "is_heterogeneous") else [text] * text.num_hidden_layers


def _common_head_shape(layers: list[Any]) -> tuple[int, int, int | None]:
    shapes = set(map(_head_shape, layers))
    if len(shapes) > 1:
        raise _Refusal("its layers differ in the number or size of their KV heads")
    return shapes.pop()


def _head_shape(layer: Any) -> tuple[int, int, int | None]:
    """The number of KV heads, their channels, and how many of those are an MLA latent."""
    num_heads = _setting(layer, "num_attention_heads")
    if not num_heads:
        raise _Refusal("it has no attention heads, and recurrent state is not cached")
    if latent_dim := _setting(layer, "kv_lora_rank"):
        return 1, latent_dim + layer.qk_rope_head_dim, latent_dim
    head_dim = _setting(layer, "head_dim") or layer.hidden_size // num_heads
    if _setting(layer, "v_head_dim") not in (None, head_dim):
        raise _Refusal("its keys and values differ in size")
    if _setting(layer, "multi_query") and not _setting(layer, "new_decoder_architecture"):
        return 1, head_dim, None
    return _setting(layer, "num_kv_heads") or _setting(layer, "num_key_value_heads") or num_heads, head_dim, None


def _layer_type(layer: Any, number: int) -> str | None:
    kinds = _setting(layer, "layer_types")
    return kinds[number] if kinds else None


def _rope_parameters(layer: Any, number: int) -> dict[str, Any]:
    parameters = _setting(layer, "rope_parameters") or {}
    return dict(parameters.get(_layer_type(layer, number), parameters) or {})


def _stable_tokens(layer: Any, number: int) -> int | None:
    parameters = _rope_parameters(layer, number)
    kind = scaling_type(parameters)
    if kind == "longrope":
        return int(parameters["original_max_position_embeddings"])
    # The model keeps the frequencies of its longest sequence until it sees one that is strictly below its limit.
    return int(layer.max_position_embeddings) - 1 if "dynamic" in kind else None


def _rope(layer: Any, number: int, shape: KVShape) -> Rope | None:
    family, parameters = layer.model_type, _rope_parameters(layer, number)
    if family in _LEARNED_POSITIONS:
        raise _Refusal("its learned absolute positions cannot be taken out of its keys and values")
    if parameters.get("mrope_section"):
        raise _Refusal("multi-axis RoPE has no single position to shift")
    if family not in PAIRINGS:
        raise _Refusal(f"it is not known how the family {family!r} puts positions into its keys")
    if _setting(layer, "alibi"):
        raise _Refusal("it uses ALiBi instead of RoPE")
    if not _has_rope(layer, number):
        return None
    if scaling_type(parameters) == "yarn":
        if parameters.get("factor") is None:
            parameters["factor"] = layer.max_position_embeddings / parameters["original_max_position_embeddings"]
        # transformers reads this one from the top level even where the others are given per kind of layer.
        parameters["truncate"] = layer.rope_parameters.get("truncate", True)
    try:
        rope = Rope(
            rotary_dim=_rotary_dim(layer, parameters, shape),
            base=parameters.get("rope_theta", 10_000.0),
            pairing=PAIRINGS[family],
            channels="last" if shape.attention == "mla" else "first",
            scaling=parameters,
        )
    except (TypeError, ValueError) as error:
        raise _Refusal(f"its RoPE settings are not understood: {error}") from None
    if rope.shift_refusal is not None:
        raise _Refusal(rope.shift_refusal)
    return rope


def _has_rope(layer: Any, number: int) -> bool:
    if layer.model_type in ("smollm3", "llama4_text"):
        return bool(layer.no_rope_layers[number])  # Despite its name, 1 means that the layer has RoPE.
    if layer.model_type == "cohere2":
        return _layer_type(layer, number) == "sliding_attention" and layer.sliding_window is not None
    if layer.model_type == "exaone4":
        return layer.sliding_window is None or _layer_type(layer, number) == "sliding_attention"
    return True


def _rotary_dim(layer: Any, parameters: dict[str, Any], shape: KVShape) -> int:
    if shape.attention == "mla":
        return int(layer.qk_rope_head_dim)
    if layer.model_type in ("gptj", "codegen"):
        return int(layer.rotary_dim or shape.head_dim)
    share = parameters.get("partial_rotary_factor", 1.0) if layer.model_type in _PARTIAL_ROTARY else 1.0
    return int(shape.head_dim * share)
