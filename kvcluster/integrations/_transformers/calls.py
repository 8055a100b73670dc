"""What the arguments of a call to `generate` mean for the cache."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, GenerationMixin

from kvcluster.worker._checks import as_tokens

_KNOWN_ARGUMENTS = frozenset(
    [*vars(GenerationConfig()), *inspect.signature(GenerationMixin.generate).parameters, "attention_mask", "tokenizer"]
)
# These replace the decoding loop or its cache, change the prompt, or ask for what only a whole prefill computes.
_UNCACHEABLE_SETTINGS = (
    *("assistant_model", "assistant_early_exit", "prompt_lookup_num_tokens", "use_mtp", "custom_generate"),
    *("penalty_alpha", "dola_layers", "constraints", "force_words_ids"),
    *("token_healing", "output_attentions", "output_hidden_states"),
)
# `resize_token_embeddings` leaves new ones of these in training mode.
_SAME_IN_TRAINING = (torch.nn.Linear, torch.nn.Embedding)


class Call:
    """A setting comes from the keywords, or else from their `generation_config`, or else from the model's."""

    def __init__(self, model: Any, arguments: Mapping[str, Any]) -> None:
        self._model, self._arguments = model, arguments

    def setting(self, name: str) -> Any:
        if name in self._arguments:
            return self._arguments[name]
        configs = (self._arguments.get("generation_config"), self._model.generation_config)
        return next((value for config in configs if (value := getattr(config, name, None)) is not None), None)

    @property
    def num_copies(self) -> int:
        """How many rows of the cache each prompt gets."""
        return max(self.setting("num_beams") or 1, self.setting("num_return_sequences") or 1)

    @property
    def bypass_reason(self) -> str | None:
        """Why this call's KV is not that of its tokens alone, or cannot be put in or taken out."""
        for name, value in self._arguments.items():
            if name not in _KNOWN_ARGUMENTS and value is not None:
                return f"the argument {name}"
        for name in _UNCACHEABLE_SETTINGS:
            if self.setting(name):
                return f"the setting {name}"
        # Gemma's checkpoints ask for "hybrid", which `generate` ignores.
        if self.setting("cache_implementation") not in (None, "hybrid"):
            return "the setting cache_implementation"
        if self.setting("use_cache") is False:
            return "use_cache=False"
        if (self.setting("num_beam_groups") or 1) > 1:
            return "the setting num_beam_groups"
        return self.model_bypass_reason

    @property
    def model_bypass_reason(self) -> str | None:
        for name, module in self._model.named_modules():
            if module.training and type(module) not in _SAME_IN_TRAINING:
                return f"{name or 'a model'} in training mode (call `model.eval()`)"
        return "autocast" if torch.is_autocast_enabled(self._model.device.type) else None

    def attention_mask(self, input_ids: Any) -> Any:
        """The given one, or the one that `generate` would infer."""
        if (mask := self._arguments.get("attention_mask")) is not None:
            return mask
        pad, ends = self.setting("pad_token_id"), self.setting("eos_token_id")
        if pad is None or (ends is not None and int(pad) in torch.as_tensor(ends).reshape(-1).tolist()):
            return torch.ones_like(input_ids)
        return input_ids.ne(int(pad)).long()


def left_paddings(input_ids: Any, mask: Any) -> list[int] | None:
    """How many masked positions each row begins with. None if others are masked too, or a whole row is."""
    if mask.shape != input_ids.shape:
        return None
    length = mask.shape[1]
    paddings = (mask == 0).sum(dim=1)
    is_left_padded = (mask == (torch.arange(length, device=mask.device) >= paddings[:, None])).all()
    return paddings.tolist() if is_left_padded and paddings.max() < length else None


def one_sequence(input_ids: Any) -> list[int]:
    """The tokens of a flat sequence, or of a batch of one."""
    is_batch_of_one = np.ndim(input_ids) == 2 and len(input_ids) == 1
    return list(as_tokens(input_ids[0] if is_batch_of_one else input_ids, "input_ids").tolist())
