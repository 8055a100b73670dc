"""`Conversation`: one sequence that keeps its KV between turns, and shifts it when the window is full."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationMixin

from kvcluster.integrations._transformers.binding import Binding
from kvcluster.integrations._transformers.calls import Call, one_sequence
from kvcluster.integrations._transformers.layers import new_cache
from kvcluster.integrations._transformers.prefixes import SharedPrefix
from kvcluster.integrations._transformers.watch import Watch
from kvcluster.worker._checks import check_count
from kvcluster.worker._slots.moves import discarding_move
from kvcluster.worker._tree.prompts import Salt


class Conversation:
    """What `CachedModel.conversation` returns. One thread at a time may use it.

    A shift happens exactly when a token is due and the window is full, so the result does not depend on how the text
    was divided into turns, or on what was cached. Nothing is published from the first shift on.
    """

    def __init__(
        self, binding: Binding, window: int | None, num_keep: int, salt: Salt, warn: Callable[[str], None]
    ) -> None:
        self._binding, self._bound, self._salt, self._warn = binding, binding.latest, salt, warn
        # Only during a turn.
        self._watch: Watch | None = None
        kv = self._bound.layers.kv
        if kv.shift_refusal is not None:
            raise ValueError(kv.shift_refusal)
        window = kv.max_positions if window is None else window
        if window is None:
            raise ValueError("the model's config does not give its window, so pass window")
        check_count(num_keep, "num_keep", minimum=0)
        check_count(window, f"window, with num_keep={num_keep},", minimum=num_keep + 2)
        if window > (kv.max_positions or window):
            raise ValueError(f"window must be at most the model's {kv.max_positions} positions, got {window}")
        self.window, self.num_keep, self.num_shifts = window, num_keep, 0
        self._prefix: SharedPrefix | None = None
        # Whether the cache may differ from what the model would compute in the next turn.
        self._is_stale = False
        self._start_over([])

    @property
    def tokens(self) -> list[int]:
        """What the model still sees, to the end of its last answer."""
        return self._cached + self._pending

    def generate(self, input_ids: Any = (), **arguments: Any) -> Any:
        """Append the tokens that are new in this turn, and return only the answer, as `[1, token]`.

        It takes the keywords of `model.generate`, for one greedy or sampled answer. If it raises, the turn is undone.
        """
        new_tokens, before, num_shifts = one_sequence(input_ids), self.tokens, self.num_shifts
        watch = Watch(self._binding.model)
        self._check(arguments, has_tokens=bool(before or new_tokens))
        reason = self._binding.bypass_reason(watch)
        bound = self._binding.latest if reason else self._binding.current(watch.survey)
        if reason or self._is_stale or bound is not self._bound:
            self._bound = bound
            self._start_over(before)
        if reason:
            self._warn(f"a conversation computes all its text in every turn, because of {reason}")
            self._is_private = self._is_stale = True
        try:
            self._watch = watch
            self._pending += new_tokens
            self._load_prefix()
            self._feed_overflow()
            answer = self._answer(watch.arguments(arguments))
            self._is_stale |= watch.has_seen_a_change()
            self._binding.end_call(watch)
            return answer
        except BaseException:
            # Some layers may have taken a step that others have not, and a shift cannot be reversed.
            self._start_over(before)
            self.num_shifts = num_shifts
            raise
        finally:
            self._watch = None
            if self._prefix is not None:
                self._prefix.close()
                self._prefix = None

    def _start_over(self, tokens: list[int]) -> None:
        # A private cache is not what the text alone gives, so it is neither published nor replaced by hits.
        self._cache, self._is_private = new_cache(), False
        self._is_stale = False
        # The tokens that the cache holds, and those that have not been through the model yet.
        self._cached: list[int] = []
        self._pending: list[int] = list(tokens)

    def _check(self, arguments: dict[str, Any], has_tokens: bool) -> None:
        call, mask = Call(self._bound.layers.model, arguments), arguments.get("attention_mask")
        if reason := call.bypass_reason:
            raise ValueError(f"a conversation cannot run with {reason}")
        if call.num_copies > 1 or call.setting("guidance_scale") not in (None, 1):
            raise ValueError(
                "a conversation is one sequence: it takes no beams, num_return_sequences or guidance_scale"
            )
        if mask is not None and not torch.as_tensor(mask).all():
            raise ValueError("a conversation takes no padding")
        if call.setting("max_new_tokens") is None:
            raise ValueError("a conversation has no length limit, so pass max_new_tokens")
        if not has_tokens:
            raise ValueError("the first turn needs input_ids")

    def _load_prefix(self) -> None:
        if self._is_private:
            return
        tokens, layers, tree = self.tokens, self._bound.layers, self._bound.tree
        self._prefix = SharedPrefix(tree, layers, tokens[: self.window], self._salt, tree.num_device_blocks)
        if (num_hits := self._prefix.num_hit_tokens) > len(self._cached):
            self._cache = layers.make_cache([self._prefix.read(num_hits)], [0])
            self._cached, self._pending = tokens[:num_hits], tokens[num_hits:]

    def _feed_overflow(self) -> None:
        while len(self._pending) > (room := self.window - len(self._cached)):
            if room:
                self._bound.layers.feed(self._cache, self._pending[:room])
                self._cached += self._pending[:room]
                del self._pending[:room]
            self._shift()

    def _answer(self, arguments: dict[str, Any]) -> Any:
        # A shallow copy shares the weights, and keeps other threads' steps out of `_next_inputs`. Unlike several calls
        # to `generate`, shifting from within it leaves streamers and stopping criteria with one unbroken answer.
        model = copy.copy(self._bound.layers.model)
        model.prepare_inputs_for_generation = self._next_inputs
        input_ids = torch.tensor([self.tokens], device=model.device)
        own = self._bound.layers.inputs(self._cache, torch.ones_like(input_ids))
        output = model.generate(input_ids, **arguments | own)
        answer = (output if torch.is_tensor(output) else output.sequences)[:, input_ids.shape[1] :]
        # On some devices `generate` runs a step too far and takes it back.
        del self._cached[self._cache.get_seq_length() :]
        self._pending = answer[0, -1:].tolist()
        self._publish()
        if torch.is_tensor(output):
            return answer
        # Whoever went on from the cache would put tokens into it that this conversation knows nothing of.
        fields = {name: value for name, value in output.items() if value is not self._cache}
        return type(output)(**fields | {"sequences": answer})

    def _next_inputs(self, *positional: Any, **kwargs: Any) -> Any:
        """A model's own version may go by the length of all text so far: Phi-3's drops the cache at its window."""
        inputs = GenerationMixin.prepare_inputs_for_generation(self._bound.layers.model, *positional, **kwargs)
        if len(self._cached) == self.window:
            self._shift()
        input_ids, start = inputs["input_ids"], len(self._cached)
        self._cached += input_ids[0].tolist()
        positions = torch.arange(start, len(self._cached), device=input_ids.device)[None]
        return inputs | {"position_ids": positions, "attention_mask": None}

    def _shift(self) -> None:
        self._publish()
        move = discarding_move(None, len(self._cached), self.num_keep, None)
        self._is_private = True
        self._bound.layers.shift(self._cache, move)
        del self._cached[move.dst_pos : move.src_pos]
        self.num_shifts += 1

    def _publish(self) -> None:
        if self._prefix is None or self._watch is None or self._is_private:
            return
        if not self._prefix.lacks_blocks_of(self._cached):
            return
        if self._bound.has_computed(self._watch):
            self._prefix.publish(self._cache, self._cached)
        else:
            self._is_private = self._is_stale = True
