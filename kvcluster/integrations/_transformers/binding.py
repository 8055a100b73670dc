"""A model and the tree that holds the blocks of its present state."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from kvcluster.integrations._transformers.identity import Stamp
from kvcluster.integrations._transformers.layers import Layers
from kvcluster.integrations._transformers.survey import Survey
from kvcluster.integrations._transformers.watch import Watch
from kvcluster.worker._tree import PrefixTree

# A model that changes in this many calls in a row does so by itself, and would take a new instance for each.
_MAX_CHANGING_CALLS = 3


class Bound(NamedTuple):
    layers: Layers
    instance_id: str
    tree: PrefixTree
    stamp: Stamp

    def has_computed(self, watch: Watch) -> bool:
        """Whether the model has been what the instance is named by, all through the call. Reads every weight."""
        return not watch.has_seen_a_change() and Stamp.of(watch.survey) == self.stamp and not watch.has_seen_a_change()


class Binding:
    """Makes a new tree, under a new instance, whenever the model has changed. It also replaces a torn one."""

    def __init__(self, model: Any, bind: Callable[[], Bound], has_named_weights: bool) -> None:
        self.model, self._bind, self._has_named_weights = model, bind, has_named_weights
        self._lock = threading.Lock()
        self._num_changing_calls = 0
        self.latest = bind()

    def bypass_reason(self, watch: Watch) -> str | None:
        """Why no instance can be named for the model as it is now."""
        is_restless = self._num_changing_calls >= _MAX_CHANGING_CALLS
        return watch.survey.bypass_reason or ("a model that changes during every call" if is_restless else None)

    def end_call(self, watch: Watch) -> None:
        self._num_changing_calls = self._num_changing_calls + 1 if watch.has_seen_a_change() else 0

    def current(self, survey: Survey) -> Bound:
        """Reads every weight."""
        stamp = Stamp.of(survey)
        with self._lock:
            if self._has_named_weights and not stamp.has_weights_of(self.latest.stamp):
                raise ValueError("the model's weights have changed: make a CachedModel with a new weights_version")
            if stamp != self.latest.stamp or self.latest.tree._is_torn:
                outdated, self.latest = self.latest, self._bind()
                outdated.tree.close()
            return self.latest
