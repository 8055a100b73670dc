"""Running a model on a few tokens, to see whether it caches what its config says."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from transformers import DynamicLayer

from kvcluster.integrations._transformers.config import ModelKV, cannot_cache

_TEXT, _OTHER_ENDING = (3, 4, 5), (3, 6, 7)
# Experts that get other tokens beside the first may round it differently, by about 1% in bf16.
_MAX_ROUNDING_SHARE = 0.05


def try_out(model: Any, kv: ModelKV, compute: Callable[[Sequence[int]], Any]) -> list[Any]:
    """Each layer's device. `compute` gives the cache of some tokens. Raises `ValueError` if it cannot be shared."""
    try:
        with _evaluating(model), torch.autocast(model.device.type, enabled=False):
            cache, other = compute(_TEXT), compute(_OTHER_ENDING)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise cannot_cache(model.config, f"it does not run with a plain DynamicCache ({error!r})") from error
    if problem := _shape_problem(cache, kv, model.dtype) or _causality_problem(cache, other):
        raise cannot_cache(model.config, problem)
    return [layer.keys.device for layer in cache.layers]


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Without dropout, which would look like a dependence on later tokens."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def _shape_problem(cache: Any, kv: ModelKV, dtype: Any) -> str | None:
    shape, latent_dim = kv.shape, kv.mla_latent_dim
    widths = [shape.head_dim] * 2 if latent_dim is None else [latent_dim, shape.head_dim - latent_dim]
    expected = [((1, shape.num_kv_heads, len(_TEXT), width), dtype) for width in widths]
    if len(cache.layers) != shape.num_layers:
        return f"it caches {len(cache.layers)} layers, but its config has {shape.num_layers}"
    for number, layer in enumerate(cache.layers):
        is_plain = type(layer) is DynamicLayer and layer.is_initialized
        found = [(tuple(side.shape), side.dtype) for side in (layer.keys, layer.values)] if is_plain else layer
        if found != expected:
            return f"layer {number} caches {found}, but its config says {expected}"
    return None


def _causality_problem(cache: Any, other: Any) -> str | None:
    """The second layer is the first that attention has reached. Further up, rounding adds up and changes routes."""
    for one_layer, other_layer in zip(cache.layers[:2], other.layers[:2], strict=True):
        for side in ("keys", "values"):
            first, again = (getattr(layer, side)[:, :, 0].float() for layer in (one_layer, other_layer))
            if (first - again).norm() > _MAX_ROUNDING_SHARE * first.norm():
                return "its attention is bidirectional: the first token's KV changed with the tokens behind it"
    return None
