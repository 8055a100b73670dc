"""The instance that a model's blocks belong to. It is named by the weights in memory, wherever they came from."""

import functools
import json
from collections.abc import Iterator
from typing import Any

import torch
import xxhash
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from kvcluster.integrations._hf_config import without_local_fields
from kvcluster.worker._shape import KVShape

# The version of this recipe.
_FORMAT = 1
_READ_BYTES = 64 << 20
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
# What PEFT's layers can switch without touching a weight.
_ADAPTER_SETTINGS = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")


def instance_id(model: Any, shape: KVShape, group: str, weights_version: str | None) -> str:
    config = without_local_fields(json.loads(model.config.to_json_string(use_diff=False)))
    # RoPE's frequencies are such a buffer. Their last bits may differ by machine, but `model.half()` rounds them.
    buffers = [(name, str(buffer.dtype), _roundings(buffer)) for name, buffer in model.named_buffers()]
    weights = ["version", weights_version] if weights_version else ["content", _fingerprint(model)]
    traits = [_FORMAT, group, shape.dtype, shape.block_shape, type(model).__name__, config, buffers]
    digest = xxhash.xxh3_128(json.dumps([*traits, weights, _adapters(model)], sort_keys=True).encode())
    return f"transformers-{model.config.model_type[:64]}-{digest.hexdigest()}"


def stamp(model: Any) -> list[Any]:
    """Differs once torch has changed or replaced a weight, or an adapter is switched. It reads no weights."""
    # An offloaded weight is a placeholder that each step replaces.
    return [[_weight_stamp(weight) for weight in _weights(model) if not weight.is_meta], _adapters(model)]


def _roundings(buffer: Any) -> list[bool]:
    """Whether it could have passed through each 16-bit type, as it has after `model.half().float()`."""
    if type(buffer) not in _PLAIN_TENSORS or buffer.is_meta or buffer.dtype != torch.float32:
        return []
    return [torch.equal(buffer, buffer.to(dtype).float()) for dtype in (torch.float16, torch.bfloat16)]


@functools.cache
def _optimizer_steps() -> dict[int, int]:
    """A count for each weight that has been stamped. A fused optimizer changes weights without raising their versions.

    It goes by id, since torch cannot move a model whose tensors it has to swap if they have weak references.
    """
    counts: dict[int, int] = {}

    def count(optimizer: Any, *_: object) -> None:
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if id(weight) in counts and weight.grad is not None:
                    counts[id(weight)] += 1

    # Before too, for a call that ends in the middle of a step.
    register_optimizer_step_pre_hook(count)
    register_optimizer_step_post_hook(count)
    return counts


def _weights(model: Any) -> Iterator[Any]:
    """What `state_dict` holds, without running its hooks. Quantized models keep weights and scales as buffers."""
    for module in model.modules():
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield tensor


def _weight_stamp(weight: Any) -> tuple[Any, ...]:
    address = weight.data_ptr() if type(weight) in _PLAIN_TENSORS else 0
    version = 0 if weight.is_inference() else weight._version
    return id(weight), address, weight.dtype, version, _optimizer_steps().setdefault(id(weight), 0)


def _fingerprint(model: Any) -> str:
    digest = xxhash.xxh3_128()
    for name, tensor in sorted(model.state_dict().items()):
        if type(tensor) not in _PLAIN_TENSORS or tensor.is_meta or tensor.is_quantized:
            raise ValueError(
                f"the weight {name} is offloaded or in a packed format, so it cannot be fingerprinted: "
                "name the weights with weights_version"
            )
        digest.update(json.dumps([name, str(tensor.dtype), tensor.shape]).encode())
        for piece in tensor.reshape(-1).view(torch.uint8).split(_READ_BYTES):
            digest.update(piece.cpu().numpy().data)
    return digest.hexdigest()


def _adapters(model: Any) -> list[list[str]]:
    layers = (module for module in model.modules() if hasattr(type(module), "adapter_layer_names"))
    return [[repr(getattr(layer, name, None)) for name in _ADAPTER_SETTINGS] for layer in layers]
