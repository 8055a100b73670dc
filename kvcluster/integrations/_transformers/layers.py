"""Between transformers' cache, with `[batch, head, token, channel]` per layer, and the worker's blocks."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache

from kvcluster.integrations._transformers.config import cannot_cache, describe_model
from kvcluster.integrations._transformers.trial import try_out
from kvcluster.worker._slots.loose import shift_array
from kvcluster.worker._slots.moves import Move


def new_cache() -> Any:
    """Given a config, it would drop what lies outside a sliding window, and blocks need every token."""
    return DynamicCache()


class Layers:
    """A model's KV. Making one runs the model on a few tokens, and raises unless it caches what its config says."""

    def __init__(self, model: Any, block_size: int) -> None:
        self.model = model
        self.kv = describe_model(model.config, dtype=model.dtype, block_size=block_size)
        self._arguments = inspect.signature(model.forward).parameters
        self._takes_positions = "position_ids" in self._arguments
        # Llama 4 scales its queries by their column in the batch, whatever their position.
        scales_by_column = getattr(model.config.get_text_config(decoder=True), "attn_temperature_tuning", False)
        self.ignores_padding = self._takes_positions and not scales_by_column
        if not {"cache", "attention_mask"} <= self._arguments.keys():
            raise cannot_cache(model.config, "its forward takes no cache or no attention_mask")
        self._devices = try_out(model, self.kv, self._first_cache)

    def inputs(self, cache: Any, mask: Any) -> dict[str, Any]:
        """The keywords with which `generate` goes on from a cache."""
        inputs = {"cache": cache, "attention_mask": mask}
        # Left to itself, a model with multi-axis RoPE would add the offsets of the last images that it saw.
        if self._takes_positions:
            inputs["position_ids"] = (mask.long().cumsum(-1) - 1).clamp(min=0)
        return inputs

    def feed(self, cache: Any, tokens: Sequence[int]) -> None:
        """Run the model on tokens that follow those in the cache, at the positions that `generate` gives them."""
        input_ids, start = torch.tensor([tokens], device=self.model.device), cache.get_seq_length()
        positions = torch.arange(start, start + len(tokens), device=input_ids.device)[None]
        options = {"position_ids": positions, "logits_to_keep": 1}
        known = {name: value for name, value in options.items() if name in self._arguments}
        with torch.no_grad():
            self.model(input_ids=input_ids, cache=cache, use_cache=True, **known)

    def make_cache(self, rows: Sequence[Any], paddings: Sequence[int]) -> Any:
        """A cache of rows `[layer, kv_factor, head, token, head_dim]`, each behind that many masked positions."""
        cache, latent_dim = new_cache(), self.kv.mla_latent_dim
        for number, device in enumerate(self._devices):
            padded = [torch.nn.functional.pad(row[number], (0, 0, n, 0)) for row, n in zip(rows, paddings, strict=True)]
            layer = torch.stack(padded, dim=1).to(device)
            keys, values = layer if latent_dim is None else layer[0].tensor_split([latent_dim], dim=-1)
            cache.update(keys, values, number)
        return cache

    def cut(self, cache: Any, row: int, start: int, stop: int) -> Any:
        """A copy of a row's tokens, as `[layer, kv_factor, head, token, head_dim]`."""
        pairs = [[side[row, :, start:stop] for side in (layer.keys, layer.values)] for layer in cache.layers]
        is_mla = self.kv.mla_latent_dim is not None
        layers = [torch.cat(pair, dim=-1)[None] if is_mla else torch.stack(pair) for pair in pairs]
        return torch.stack([layer.to(self.model.device) for layer in layers])

    def shift(self, cache: Any, move: Move) -> None:
        assert self.kv.rope is not None
        with torch.inference_mode():
            for layer, rope in zip(cache.layers, self.kv.rope, strict=True):
                # Of an MLA key, the rotary channels are what transformers keeps as values.
                key_rope, value_rope = (rope, None) if self.kv.mla_latent_dim is None else (None, rope)
                layer.keys = shift_array(layer.keys, key_rope, move)
                layer.values = shift_array(layer.values, value_rope, move)

    def _first_cache(self, tokens: Sequence[int]) -> Any:
        cache = new_cache()
        self.feed(cache, tokens)
        return cache
