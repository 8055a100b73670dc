"""The language model's fields in a Hugging Face `config.json`, and which of them have not been understood."""

import json
import re
from collections import ChainMap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvcluster._core.settings.text import read_text_file

_NESTED_MODELS = ("thinker_config", "text_config", "llm_config", "language_config")
# What a multimodal model says once for all its parts.
_INHERITED = ("dtype", "torch_dtype", "quantization_config")
# Published files leave out what equals the default of transformers' class. These defaults follow from no other field.
_GEMMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
_DEFAULTS_BY_MODEL_TYPE: dict[str, dict[str, int]] = {
    "gemma": {"head_dim": 256},
    "gemma2": _GEMMA | {"sliding_window_pattern": 2, "sliding_window": 4096},
    "gemma3": _GEMMA | {"sliding_window_pattern": 6, "sliding_window": 4096},
    "gemma3n": _GEMMA
    | {"sliding_window_pattern": 5, "sliding_window": 512, "num_key_value_heads": 2, "num_kv_shared_layers": 15},
    "gemma4": _GEMMA | {"sliding_window_pattern": 6, "sliding_window": 512, "global_head_dim": 512},
    "mistral": {"num_key_value_heads": 8},
    "qwen3": {"head_dim": 128},
    "qwen3_next": {"full_attention_interval": 4, "head_dim": 256},
    "qwen3_5": {"full_attention_interval": 4, "head_dim": 256},
    "qwen3_5_moe": {"full_attention_interval": 4, "head_dim": 256},
}
# New families bring new fields, but name them with the same few words.
_ABOUT_THE_CACHE = re.compile(
    r"""kv|key_value|cach|latent|compress|yoco|hybrid|loop|recurr|cycles|ut_steps|repeat|sharing
    |(^|_)(cla|mla|mqa|gqa|swa|nsa|dsa|index|indexer)_|_(cla|mla|mqa|gqa)$
    |head_?(dim|size)|(dim|d|per)_head$|heads($|_)|query_group|^mb_per_layer$
    |(attn|attention)_(\w+_)?(layers?|idxs?|indices|types?|period|interval|freq|pattern|groups|setting|config)
    |(sparse|shared?|cross|linear)_(attn|attention|config)|share\w*_layer|layer_shar
    |(layers?|block|mixer)_(\w+_)?(types?|pattern|configs?)""",
    re.VERBOSE,
)
# These have such words, but do not change what a token adds: they are about queries, scores, other kinds of layers,
# the model's other parts, or the layers for speculative decoding.
_HARMLESS = re.compile(
    r"""^(_|(mtp|mlp|moe|ffn|mamba|ssm|linear|conv|kda|vision|audio|rope|no_rope)_)(?!attn_(layers|idx))
    |mamba|mtp|(^|_)(bias|norm|layernorm|eps|dropout|scale|theta|rope_interleave|clip|sink)(_|$)
    |^(use_cache|cache_implementation|cla_share_factor|hybrid_block_size|qk_head_dim|qk_nope_head_dim)$
    |^(index_n_heads|index_topk|num_attention_heads(_per_layer)?|num_sliding_attention_heads)$
    |^(heads_per_ngram|mla_use_nope|mla_use_output_gate)$|^swa_(qk_nope_head_dim|q_lora_rank)$|sliding_window""",
    re.VERBOSE,
)


class ModelFields:
    """Remembers which fields have been asked for, so that the others can be reported."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._names = set(values)
        self._understood: set[str] = set()

    def with_overrides(self, overrides: Mapping[str, Any]) -> "ModelFields":
        """The fields as one layer sees them. It shares this object's record of what is understood."""
        layer = ModelFields({})
        layer._values = ChainMap(dict(overrides), self._values)  # type: ignore[arg-type]
        layer._names, layer._understood = self._names, self._understood
        self._names.update(name for name, value in overrides.items() if value)
        return layer

    def get(self, *names: str) -> Any:
        """The first of these fields that is set. All of them count as understood."""
        self._understood.update(names)
        return next((value for name in names if (value := self._values.get(name)) is not None), None)

    def count(self, *names: str) -> int:
        """0 if none of the fields is set."""
        value = self.get(*names)
        return 0 if value is None else as_count(value, next(name for name in names if self.get(name) is not None))

    def required_count(self, *names: str) -> int:
        if count := self.count(*names):
            return count
        raise ValueError(f"`{names[0]}` is missing or 0")

    def flag(self, name: str) -> bool:
        return str(self.get(name)).strip().lower() in ("true", "1")

    def sequence(self, *names: str) -> list[Any]:
        """A list, or a pattern with a letter for each layer. It is empty if none of the fields is set."""
        value = self.get(*names)
        if not isinstance(value, list | str | None):
            raise ValueError(f"`{names[0]}` must be a list, got {value!r:.40}")
        return list(value.strip() if isinstance(value, str) else value or ())

    def counts(self, *names: str) -> list[int]:
        return [as_count(value, names[0]) for value in self.sequence(*names)]

    def table(self, name: str) -> dict[str, Any]:
        return as_table(self.get(name) or {}, name)

    def names_like(self, pattern: str) -> list[str]:
        return sorted(name for name, value in self._values.items() if value and re.search(pattern, name))

    def not_understood(self) -> list[str]:
        """The fields that are set, seem to be about the cache, and were never asked for."""
        names = (name for name in self._names - self._understood if self._values.get(name, True))
        return sorted(name for name in names if _ABOUT_THE_CACHE.search(name) and not _HARMLESS.search(name))


def as_count(value: Any, name: str) -> int:
    digits = str(value).strip().removesuffix(".0")
    if not digits.isdecimal() or len(digits) > 9:
        raise ValueError(f"`{name}` must be a whole number, got {value!r:.40}")
    return int(digits)


def as_table(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"`{name}` must hold JSON objects, got {value!r:.40}")
    return value


def read_model_fields(path: Path) -> ModelFields:
    try:
        config = json.loads(read_text_file(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    for name in _NESTED_MODELS:
        if isinstance(nested := config.get(name), dict):
            inherited = {key: config.get(key) for key in (*_INHERITED, "model_type") if not nested.get(key)}
            # The part's own dtype wins under either of its names.
            own_dtype = nested.get("dtype") or nested.get("torch_dtype")
            config = nested | inherited | ({"dtype": own_dtype} if own_dtype else {})
    if isinstance(config.get("attn_config"), dict):  # MPT and DBRX.
        config |= config.pop("attn_config")
    family = str(config.get("model_type")).strip().removesuffix("_text")
    return ModelFields(_DEFAULTS_BY_MODEL_TYPE.get(family, {}) | config)
