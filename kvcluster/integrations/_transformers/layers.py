"""Between transformers' cache, with `[batch, head, token, channel]` per layer, and the worker's blocks."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer

from kvcluster.integrations._transformers.config import describe_model
from kvcluster.worker._slots.loose import shift_array
from kvcluster.worker._slots.moves import Move

_TRIAL_TOKENS = 3


def new_cache() -> Any:
    """Given a config, it would drop what lies outside a sliding window, and blocks need every token."""
    return DynamicCache()


class Layers:
    """A model's KV. Making one runs the model on a few tokens, and raises unless it caches what its config says."""

    def __init__(self, model: Any, block_size: int) -> None:
        self.model = model
        self.kv = describe_model(model.config, dtype=model.dtype, block_size=block_size)
        self._arguments = inspect.signature(model.forward).parameters
        self.takes_positions = "position_ids" in self._arguments
        self._devices = self._try_out()

    def feed(self, cache: Any, tokens: Sequence[int]) -> None:
        """Run the model on tokens that follow those in the cache."""
        options = {"logits_to_keep": 1} if "logits_to_keep" in self._arguments else {}
        with torch.no_grad():
            self.model(
                input_ids=torch.tensor([tokens], device=self.model.device), cache=cache, use_cache=True, **options
            )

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

    def _try_out(self) -> list[Any]:
        shape, latent_dim, cache = self.kv.shape, self.kv.mla_latent_dim, new_cache()
        refusal = f"{self.model.config.model_type} cannot be cached"
        if not {"cache", "attention_mask"} <= self._arguments.keys():
            raise ValueError(f"{refusal}: its forward takes no cache or no attention_mask")
        try:
            with torch.autocast(self.model.device.type, enabled=False):
                self.feed(cache, [0] * _TRIAL_TOKENS)
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{refusal}: it does not run with a plain DynamicCache ({error!r})") from error
        widths = [shape.head_dim] * 2 if latent_dim is None else [latent_dim, shape.head_dim - latent_dim]
        expected = [((1, shape.num_kv_heads, _TRIAL_TOKENS, width), self.model.dtype) for width in widths]
        if len(cache.layers) != shape.num_layers:
            raise ValueError(f"{refusal}: it caches {len(cache.layers)} layers, but its config has {shape.num_layers}")
        for number, layer in enumerate(cache.layers):
            is_plain = type(layer) is DynamicLayer and layer.is_initialized
            found = [(tuple(side.shape), side.dtype) for side in (layer.keys, layer.values)] if is_plain else layer
            if found != expected:
                raise ValueError(f"{refusal}: layer {number} caches {found}, but its config says {expected}")
        return [layer.keys.device for layer in cache.layers]
