"""`CachedModel`: a Hugging Face model's `generate`, with the shared prefix cache."""

import logging
import threading
from contextlib import ExitStack, closing, nullcontext
from typing import Any

import torch
from transformers import PreTrainedModel

from kvcluster._client.instances import check_text
from kvcluster._client.stub.stub import Stub
from kvcluster._core.closing import Closing
from kvcluster._core.settings.config import DEFAULT_GROUP
from kvcluster.integrations._transformers import identity
from kvcluster.integrations._transformers.binding import Binding, Bound
from kvcluster.integrations._transformers.calls import Call, left_paddings, one_sequence
from kvcluster.integrations._transformers.conversation import Conversation
from kvcluster.integrations._transformers.layers import Layers, new_cache
from kvcluster.integrations._transformers.prefixes import SharedPrefix
from kvcluster.integrations._transformers.survey import Survey
from kvcluster.integrations._transformers.watch import Watch
from kvcluster.worker._checks import check_count
from kvcluster.worker._tree import PrefixTree, TreeStorage
from kvcluster.worker._tree.nodes import WritePolicy
from kvcluster.worker._tree.prompts import Salt

_log = logging.getLogger("kvcluster")


class CachedModel(Closing):
    """Wraps a causal language model, which it leaves as it is. Without a `stub`, blocks stay in this process.

    Raises `ValueError`, with the reason, for a model whose KV cannot be cached. It can be shared between threads.
    """

    def __init__(
        self,
        model: Any,
        stub: Stub | None = None,
        *,
        device_tokens: int = 8192,
        host_tokens: int = 0,
        block_size: int = 16,
        write_policy: WritePolicy = "write_back",
        group: str = DEFAULT_GROUP,
        weights_version: str | None = None,
    ) -> None:
        if not isinstance(model, PreTrainedModel) or not model.can_generate():
            raise TypeError(f"model must be a transformers model that can generate, got {type(model).__name__}")
        check_count(block_size, "block_size")
        check_count(device_tokens, "device_tokens", minimum=block_size)
        check_count(host_tokens, "host_tokens", minimum=0)
        if weights_version is not None and not check_text(weights_version, "weights_version"):
            raise ValueError("weights_version must not be empty")
        group = check_text(group, "group")

        def bind() -> Bound:
            layers = Layers(model, block_size)
            shape, stamp = layers.kv.shape, identity.Stamp.of(Survey(model))
            instance_id = identity.instance_id(model, shape, group, weights_version)
            pool = torch.empty(
                (device_tokens // block_size, *shape.block_shape), dtype=model.dtype, device=model.device
            )
            storage = None if stub is None else TreeStorage(stub, instance_id, group=group)
            tree = PrefixTree(
                shape, pool, host_tokens // block_size, storage, write_policy=write_policy, name=model.config.model_type
            )
            return Bound(layers, instance_id, tree, stamp)

        self.model = model
        self._binding = Binding(model, bind, has_named_weights=weights_version is not None)
        self._warnings: set[str] = set()
        # A long call to such a model swaps its RoPE frequencies, under the other threads' feet.
        self._turn = nullcontext() if self._binding.latest.layers.kv.stable_tokens is None else threading.RLock()

    @property
    def tree(self) -> PrefixTree:
        """For statistics and pins. It is replaced when the model changes, so asking for it reads every weight."""
        return self._binding.current(Survey(self.model)).tree

    @property
    def instance_id(self) -> str:
        return self._binding.current(Survey(self.model)).instance_id

    def generate(self, input_ids: Any = None, *, salt: Salt = None, **arguments: Any) -> Any:
        """Takes and returns what `model.generate` does. A call that cannot use the cache runs without it."""
        with self._turn:
            input_ids, watch = arguments.pop("inputs", None) if input_ids is None else input_ids, Watch(self.model)
            output = self._generate(input_ids, salt, arguments, watch)
            self._binding.end_call(watch)
            return output

    def _generate(self, input_ids: Any, salt: Salt, arguments: dict[str, Any], watch: Watch) -> Any:
        call = Call(self.model, arguments)
        if reason := call.bypass_reason or self._binding.bypass_reason(watch):
            return self._generate_uncached(reason, input_ids, arguments)
        if not torch.is_tensor(input_ids) or input_ids.ndim != 2 or not input_ids.numel():
            return self._generate_uncached("a prompt that is not a batch of token ids", input_ids, arguments)
        bound, mask = self._binding.current(watch.survey), call.attention_mask(input_ids)
        paddings = left_paddings(input_ids, mask)
        if paddings is None or (any(paddings) and not bound.layers.ignores_padding):
            return self._generate_uncached("this attention mask", input_ids, arguments)
        if reason := _length_bypass_reason(bound, input_ids.shape[1]):
            return self._generate_uncached(reason, input_ids, arguments)

        prompts = [row[padding:] for row, padding in zip(input_ids.tolist(), paddings, strict=True)]
        with ExitStack() as stack:
            prefixes = [
                stack.enter_context(closing(self._share(bound, prompt, salt, len(prompts)))) for prompt in prompts
            ]
            cache = _load(bound.layers, prefixes, paddings)
            if call.num_copies > 1:
                cache.batch_repeat_interleave(call.num_copies)
            output = self.model.generate(input_ids, **watch.arguments(arguments) | bound.layers.inputs(cache, mask))
            sequences = output if torch.is_tensor(output) else output.sequences
            if len(prompts) == call.num_copies == 1:
                # The answer is the start of the next prompt. The last token has not been through the model.
                prompts = [sequences[0, paddings[0] : cache.get_seq_length()].tolist()]
            has_news = any(prefix.lacks_blocks_of(tokens) for prefix, tokens in zip(prefixes, prompts, strict=True))
            if has_news and not _length_bypass_reason(bound, cache.get_seq_length()) and bound.has_computed(watch):
                for row, (prefix, tokens, padding) in enumerate(zip(prefixes, prompts, paddings, strict=True)):
                    prefix.publish(cache, tokens, row * call.num_copies, padding)
        return output

    def prefill(self, input_ids: Any, *, salt: Salt = None) -> bool:
        """Compute one prompt's blocks, and wait for their write to the cluster. False if that is still running."""
        tokens = one_sequence(input_ids)
        with self._turn:
            watch = Watch(self.model)
            unshareable = self._binding.bypass_reason(watch)
            bound = self._binding.latest if unshareable else self._binding.current(watch.survey)
            if reason := Call(self.model, {}).model_bypass_reason or _length_bypass_reason(bound, len(tokens)):
                raise ValueError(f"blocks cannot be cached with {reason}")
            if unshareable:
                self._warn_once(f"prefill stored nothing, because of {unshareable}")
            elif tokens:
                # Another process is about to ask for these blocks, so they must be taken.
                prefix = self._share(bound, tokens, salt, 1)
                try:
                    cache = _load(bound.layers, [prefix], [0])
                    bound.layers.feed(cache, tokens[prefix.num_hit_tokens :])
                    if prefix.lacks_blocks_of(tokens) and bound.has_computed(watch):
                        prefix.publish(cache, tokens, may_decline=False)
                finally:
                    prefix.close(may_decline=False)
            self._binding.end_call(watch)
        return bound.tree.flush()

    def conversation(self, window: int | None = None, *, num_keep: int = 4, salt: Salt = None) -> Conversation:
        """A sequence that can outgrow `window`, which is the model's by default. Its first `num_keep` tokens stay."""
        return Conversation(self._binding, window, num_keep, salt, self._warn_once)

    def close(self) -> None:
        """Wait for the writes to the cluster, and end the tree's threads."""
        self._binding.latest.tree.close()

    def _share(self, bound: Bound, tokens: list[int], salt: Salt, batch_size: int) -> SharedPrefix:
        max_blocks = bound.tree.num_device_blocks // batch_size
        if len(tokens) // bound.tree.shape.block_size > max_blocks:
            self._warn_once("prompts exceed device_tokens, so only their start is cached")
        return SharedPrefix(bound.tree, bound.layers, tokens, salt, max_blocks)

    def _generate_uncached(self, reason: str, input_ids: Any, arguments: dict[str, Any]) -> Any:
        output = self.model.generate(input_ids, **arguments)
        self._warn_once(f"generate ran without the prefix cache, because of {reason}")
        return output

    def _warn_once(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            _log.warning(text)


def _load(layers: Layers, prefixes: list[SharedPrefix], paddings: list[int]) -> Any:
    """All rows of a cache have one length, so the row whose hits end first decides."""
    length = min(padding + prefix.num_hit_tokens for prefix, padding in zip(prefixes, paddings, strict=True))
    if not length:
        return new_cache()
    masked = [min(padding, length) for padding in paddings]
    return layers.make_cache([prefix.read(length - n) for prefix, n in zip(prefixes, masked, strict=True)], masked)


def _length_bypass_reason(bound: Bound, num_tokens: int) -> str | None:
    limit = bound.layers.kv.stable_tokens
    if limit is None or num_tokens <= limit:
        return None
    return f"a sequence of over {limit} tokens, whose keys depend on its length in this model"
