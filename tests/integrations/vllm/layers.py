"""Layers as vLLM 0.32 and 0.36 describe them to the scheduler, and the layers of some models."""

import math
from typing import NamedTuple

import torch
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers

BLOCK_SIZE = 16
HAS_LAYER_CONFIGS = hasattr(specs, "KVCacheLayerConfig")


class Layer(NamedTuple):
    kind: str = "gqa"
    window: int | None = None
    head_size: int = 32
    num_heads: int = 2
    block_size: int = BLOCK_SIZE
    dtype: torch.dtype = torch.bfloat16
    tokens_per_state: int = 1
    # The window begins anew at each multiple of its length.
    is_chunked: bool = False
    # vLLM's option by which it does not cache the layer, and computes a window's tokens again after a hit.
    replay: str = ""
    # Its spec says that every tensor rank has the same bytes.
    is_replicated: bool = False
    # A drafter's KV depends on so many of the following tokens.
    num_lookahead_tokens: int = 0
    # For a recurrent layer: its states, the size of its padded page, and whether a kernel can keep a state in passing.
    shapes: tuple[tuple[int, ...], ...] = ((64,),)
    page_bytes: int = 4096
    has_checkpoints: bool = False

    def first_token_read(self, position):
        if self.window is None:
            return 0
        return position - position % self.window if self.is_chunked else max(0, position - self.window + 1)

    def describe(self, caches_prefixes=True):
        if self.kind == "mamba":
            return self._describe_state(caches_prefixes)
        fields = {"block_size": self.block_size, "num_kv_heads": self.num_heads, "head_size": self.head_size}
        fields |= {"dtype": self.dtype, "max_tp_shards": 1 if self.is_replicated else None}
        if self.kind == "fp8":
            fields |= {"dtype": torch.float8_e4m3fn, "kv_quant_mode": specs.KVQuantMode.FP8_PER_TENSOR}
        if self.kind == "mla":
            fields |= {"num_kv_heads": 1, "tokens_per_state": self.tokens_per_state}
        if not HAS_LAYER_CONFIGS:
            if self.is_chunked:
                return specs.ChunkedLocalAttentionSpec(**fields, attention_chunk_size=self.window)
            if self.window:
                kind = specs.SlidingWindowMLASpec if self.kind == "mla" else specs.SlidingWindowSpec
                return kind(**fields, sliding_window=self.window)
            return (specs.MLAAttentionSpec if self.kind == "mla" else specs.FullAttentionSpec)(**fields)
        spec = (specs.MLAAttentionSpec if self.kind == "mla" else specs.AttentionSpec)(**fields)
        if self.is_chunked:
            return managers.ChunkedLocalAttentionManager.layer_config(spec, attention_chunk_size=self.window)
        if self.window:
            options = {"sliding_window": self.window, **({self.replay: True} if self.replay else {})}
            return managers.SlidingWindowManager.layer_config(spec, **options)
        return managers.FullAttentionManager.layer_config(spec)

    def _describe_state(self, caches_prefixes):
        fields = {"block_size": self.block_size, "shapes": self.shapes, "page_size_padded": self.page_bytes}
        fields["dtypes"] = (self.dtype,) * len(self.shapes)
        options = (
            {"num_prefill_checkpoint_blocks": 1, "prefill_checkpoint_alignment": 16} if self.has_checkpoints else {}
        )
        if not HAS_LAYER_CONFIGS:
            return specs.MambaSpec(**fields, **options, mamba_cache_mode="align" if caches_prefixes else "none")
        spec = specs.MambaSpec(**fields)
        return managers.MambaManager.layer_config(spec, **options, enable_prefix_caching=caches_prefixes)


def _hybrid(attention, state, num_recurrent):
    """As in vLLM, the block grows until an attention page holds a state."""
    token_bytes = attention.head_size * (1 if attention.kind == "mla" else 2 * attention.num_heads) * 2
    block_size = 16 * math.ceil(2 * sum(map(math.prod, state.shapes)) / (16 * token_bytes))
    state = state._replace(block_size=block_size, page_bytes=block_size * token_bytes)
    return [state] * num_recurrent + [attention._replace(block_size=block_size)]


def _deepseek_v4(is_replayed):
    """A layer that compresses 4 tokens into a row, with its indexer, and one that compresses 128."""
    rows, state = Layer("mla", head_size=512, block_size=256), Layer("mla", dtype=torch.float32)
    state = state._replace(replay="rebuilt_by_replay" * is_replayed)
    return [
        *[Layer("mla", 128, 512, block_size=64, replay="bounded_replay" * is_replayed)] * 2,
        rows._replace(tokens_per_state=4),
        rows._replace(tokens_per_state=4, head_size=128),
        rows._replace(tokens_per_state=128),
        state._replace(window=8, head_size=2048, block_size=4),
        state._replace(window=8, head_size=512, block_size=4),
        state._replace(window=128, head_size=1024, block_size=8),
    ]


# One period of each model's pattern of layers, with the shapes that one of eight ranks has.
MODELS = {
    "Qwen3.5": _hybrid(Layer(head_size=256, num_heads=1), Layer("mamba", shapes=((3, 1536), (8, 128, 128))), 3),
    "Qwen3-Next": _hybrid(Layer(head_size=256, num_heads=1), Layer("mamba", shapes=((3, 1024), (4, 128, 128))), 3),
    "Nemotron-H": _hybrid(Layer(head_size=128, num_heads=1), Layer("mamba", shapes=((3, 1280), (16, 64, 128))), 6),
    "Kimi K3": _hybrid(
        Layer("mla", head_size=576), Layer("mamba", shapes=((3, 4608), (12, 128, 128)), has_checkpoints=True), 3
    ),
    "DeepSeek V4": _deepseek_v4(is_replayed=False),
    "DeepSeek V4 with replay": _deepseek_v4(is_replayed=True),
}
