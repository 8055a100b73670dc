"""What each of a model's layers keeps for a token. Every family has its own way to say so."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from kvcluster._optimizer.model.config import ModelFields, as_count, as_table

_MAX_LAYERS = 4096


class Kind(Enum):
    FULL = auto()
    # Attends to a sliding window or to a chunk.
    WINDOW = auto()
    # DeepSeek V4's layers keep an entry for every few tokens. The sparse kind also has an indexer.
    COMPRESSED_SPARSE = auto()
    COMPRESSED_HEAVILY = auto()
    # Mamba, linear attention and convolutions have a state of fixed size.
    RECURRENT = auto()
    # Has no attention, or reads the keys and values of another layer.
    NO_CACHE = auto()


class Layer(NamedTuple):
    kind: Kind
    fields: ModelFields
    # Whether a sparse-attention model's layer picks tokens itself, rather than reusing an earlier layer's choice.
    has_own_indexer: bool


_KIND_BY_NAME = {
    **dict.fromkeys(("full_attention", "attention", "hybrid", "*"), Kind.FULL),
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention"), Kind.FULL),
    **dict.fromkeys(("sliding_attention", "chunked_attention", "hybrid_sliding"), Kind.WINDOW),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "recurrent", "m"), Kind.RECURRENT),
    **dict.fromkeys(("mlp", "moe", "-", "e"), Kind.NO_CACHE),
    "compressed_sparse_attention": Kind.COMPRESSED_SPARSE,
    "heavily_compressed_attention": Kind.COMPRESSED_HEAVILY,
}
_KIND_BY_COMPRESS_RATIO = {0: Kind.WINDOW, 4: Kind.COMPRESSED_SPARSE, 128: Kind.COMPRESSED_HEAVILY}
# What a window layer may have of its own, under the same name after `swa_`.
_WINDOW_FIELDS = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim", "kv_lora_rank")


def read_layers(fields: ModelFields) -> list[Layer]:
    if fields.flag("is_encoder_decoder"):
        raise ValueError("an encoder-decoder model has no cache of prefixes")
    # Nemotron-H lists its layers and need not count them.
    listed = fields.sequence("layers_block_type", "hybrid_override_pattern")
    num_layers = len(listed) or fields.required_count("num_hidden_layers", "n_layer", "num_layers", "n_layers")
    if fields.get("zero_expert_num") is not None and fields.count("num_layers"):
        num_layers = 2 * fields.count("num_layers")  # Each of LongCat's layers has two attention blocks.
    if num_layers > _MAX_LAYERS:
        raise ValueError(f"a model may have up to {_MAX_LAYERS} layers, got {num_layers}")
    kinds, without_cache = _kinds(fields, num_layers), _layers_without_cache(fields, num_layers)
    blocks = _per_layer(fields.sequence("block_configs"), "block_configs", num_layers)
    overrides = {as_count(key, "per_layer_config"): each for key, each in fields.table("per_layer_config").items()}
    indexers = _own_indexers(fields, num_layers)
    layers = []
    for number, kind in enumerate(kinds):
        block = as_table(blocks[number], "block_configs") if blocks else {}
        own = _overrides_of_kind(fields, kind) | as_table(block.get("attention") or block, "block_configs")
        layer = fields.with_overrides(own | as_table(overrides.get(number, {}), "per_layer_config"))
        if block_type := layer.get("block_type"):
            kind = _kind_named(block_type)
        if number in without_cache or layer.flag("no_op") or layer.flag("replace_with_linear"):
            kind = Kind.NO_CACHE
        layers.append(Layer(kind, layer, indexers[number]))
    return layers


def _kinds(fields: ModelFields, num_layers: int) -> list[Kind]:
    """The first layout that the file has. All are read, since a file may give the same one in several ways."""

    def marked(is_full: Callable[[int], bool], other: Kind) -> list[Kind]:
        return [Kind.FULL if is_full(number) else other for number in range(num_layers)]

    layouts = []
    if names := fields.sequence("layer_types", "layers_block_type", "hybrid_override_pattern"):
        layouts.append([_kind_named(name) for name in _per_layer(names, "layer_types", num_layers)])
    if cycle := fields.sequence("block_types"):  # RecurrentGemma.
        layouts.append([_kind_named(cycle[number % len(cycle)]) for number in range(num_layers)])
    if ratios := _per_layer(fields.counts("compress_ratios"), "compress_ratios", num_layers):
        if unknown := set(ratios) - _KIND_BY_COMPRESS_RATIO.keys():
            raise ValueError(f"layers with the `compress_ratios` {min(unknown)} are not understood")
        layouts.append([_KIND_BY_COMPRESS_RATIO[ratio] for ratio in ratios])
    linear = ModelFields(fields.table("linear_attn_config"))
    if kimi := set(linear.counts("full_attn_layers")):
        first = 0 if 0 in {*kimi, *linear.counts("kda_layers")} else 1
        layouts.append(marked(lambda number: number + first in kimi, Kind.RECURRENT))
    if minimax := _per_layer(fields.counts("attn_type_list"), "attn_type_list", num_layers):
        layouts.append(marked(lambda number: minimax[number] == 1, Kind.RECURRENT))
    if numbers := set(fields.counts("attn_layer_indices", "full_attn_idxs", "hybrid_layer_ids")):
        layouts.append(marked(numbers.__contains__, Kind.RECURRENT))
    offset = fields.count("attn_layer_offset")
    if period := fields.count("attn_layer_period"):  # Jamba.
        layouts.append(marked(lambda number: number % period == offset, Kind.RECURRENT))
    if interval := fields.count("full_attention_interval", "layer_group_size"):
        layouts.append(marked(lambda number: (number + 1) % interval == 0, Kind.RECURRENT))
    if mimo := _per_layer(fields.counts("hybrid_layer_pattern"), "hybrid_layer_pattern", num_layers):
        layouts.append(marked(lambda number: mimo[number] == 0, Kind.WINDOW))
    if local := set(fields.counts("local_layer_ids")):
        layouts.append(marked(lambda number: number not in local, Kind.WINDOW))
    # EXAONE spells this pattern in letters, and has `layer_types` too.
    every = str(fields.get("sliding_window_pattern", "global_attn_every_n_layers", "global_attention_every_n_layers"))
    if every.isdecimal() and int(every):
        layouts.append(marked(lambda number: (number + 1) % int(every) == 0, Kind.WINDOW))
    if fields.count("attention_chunk_size"):  # Llama 4.
        step = fields.count("no_rope_layer_interval") or 4
        has_rope = fields.counts("no_rope_layers") or [(number + 1) % step for number in range(num_layers)]
        has_rope = _per_layer(has_rope, "no_rope_layers", num_layers)
        layouts.append(marked(lambda number: not has_rope[number], Kind.WINDOW))
    if fields.get("model_type") in ("mamba", "mamba2", "falcon_mamba"):
        layouts.append([Kind.RECURRENT] * num_layers)
    # Qwen's files give a window that is not in use.
    if window_tokens(fields) and (fields.get("use_sliding_window") is None or fields.flag("use_sliding_window")):
        layouts.append(marked(lambda number: number < fields.count("max_window_layers"), Kind.WINDOW))
    return layouts[0] if layouts else [Kind.FULL] * num_layers


def window_tokens(fields: ModelFields) -> int:
    """How far back a layer with a window or chunks looks, or 0 if the file gives no one number."""
    tokens = str(fields.get("sliding_window", "sliding_window_size", "attention_chunk_size", "attention_window_size"))
    return as_count(tokens, "sliding_window") if tokens.removesuffix(".0").isdecimal() else 0


def _kind_named(name: Any) -> Kind:
    if (kind := _KIND_BY_NAME.get(str(name).strip().lower())) is None:
        raise ValueError(f"layers of the type {name!r:.40} are not understood")
    return kind


def _per_layer(values: list[Any], name: str, num_layers: int) -> list[Any]:
    """Entries beyond the last layer are for speculative decoding."""
    if 0 < len(values) < num_layers:
        raise ValueError(f"`{name}` has {len(values)} entries for {num_layers} layers")
    return values[:num_layers]


def _layers_without_cache(fields: ModelFields, num_layers: int) -> set[int]:
    """Those that read an earlier layer's keys and values, or an image's."""
    return {
        *range(max(0, num_layers - fields.count("num_kv_shared_layers")), num_layers),
        *(number for number, source in enumerate(fields.counts("kv_source_layers")) if source != number),
        *(number for number, mode in enumerate(fields.sequence("kv_sharing_modes")) if mode == "reuse"),
        *fields.counts("cross_attention_layers"),
    }


def _own_indexers(fields: ModelFields, num_layers: int) -> list[bool]:
    period = max(1, fields.count("index_topk_freq"))
    offset = 2 if fields.get("index_skip_topk_offset") is None else fields.count("index_skip_topk_offset")
    if types := _per_layer(fields.sequence("indexer_types", "index_topk_pattern"), "indexer_types", num_layers):
        return [name not in ("shared", "S") for name in types]
    return [max(number - offset + 1, 0) % period == 0 for number in range(num_layers)]


def _overrides_of_kind(fields: ModelFields, kind: Kind) -> dict[str, Any]:
    if kind is Kind.WINDOW:
        own = {name: fields.get(f"swa_{name}") for name in _WINDOW_FIELDS}
        if fields.get("model_type") == "mimo_v2_flash" and not own["num_key_value_heads"]:
            own["num_key_value_heads"] = 2 * fields.count("num_key_value_heads")  # transformers implies this.
    else:
        # Gemma 4's full layers have wider heads, and in the larger models fewer.
        num_heads = fields.get("num_global_key_value_heads")
        own = {
            "head_dim": fields.get("global_head_dim"),
            "num_key_value_heads": num_heads if fields.flag("attention_k_eq_v") else None,
        }
    return {name: value for name, value in own.items() if value}
