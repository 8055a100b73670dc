"""Watching a model for the length of one call. KV that it computed while it was changed belongs to no instance."""

from typing import Any

from torch.utils.hooks import RemovableHandle
from transformers import LogitsProcessorList

from kvcluster.integrations._transformers.survey import Survey


class Watch:
    """A change counts even if it is undone before the call ends."""

    def __init__(self, model: Any) -> None:
        self._model = model
        # Every hook takes a number, so this also shows one that has come and gone within a step.
        self._next_hook_id = RemovableHandle.next_id
        self.survey = Survey(model)
        self._has_changed = False

    def has_seen_a_change(self) -> bool:
        """It reads no weights."""
        self._has_changed |= RemovableHandle.next_id != self._next_hook_id
        if not self._has_changed and not self.survey.is_intact():
            earlier, self.survey = self.survey, Survey(self._model)
            self._has_changed = not self.survey.agrees_with(earlier)
        return self._has_changed

    def arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Keywords for `generate` with which it looks after every step, before the caller's own callbacks run."""
        processors = LogitsProcessorList([self._look, *(arguments.get("logits_processor") or ())])
        return arguments | {"logits_processor": processors}

    def _look(self, input_ids: Any, scores: Any) -> Any:
        self.has_seen_a_change()
        return scores
