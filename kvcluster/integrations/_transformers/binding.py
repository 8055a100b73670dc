"""A model and the tree that holds the blocks of its present weights."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from kvcluster.integrations._transformers import identity
from kvcluster.integrations._transformers.layers import Layers
from kvcluster.worker._tree import PrefixTree


class Bound(NamedTuple):
    layers: Layers
    instance_id: str
    tree: PrefixTree
    stamp: list[Any]

    def is_current(self) -> bool:
        """Whether the model still has the weights that the instance is named by."""
        return identity.stamp(self.layers.model) == self.stamp


class Binding:
    """Makes a new tree, under a new instance, whenever the weights have changed. It also replaces a torn one."""

    def __init__(self, bind: Callable[[], Bound], has_named_weights: bool) -> None:
        self._bind, self._has_named_weights = bind, has_named_weights
        self._lock = threading.Lock()
        self.latest = bind()

    def current(self) -> Bound:
        with self._lock:
            has_changed = not self.latest.is_current()
            if has_changed and self._has_named_weights:
                raise ValueError("the model's weights have changed: make a CachedModel with a new weights_version")
            if has_changed or self.latest.tree._is_torn:
                outdated, self.latest = self.latest, self._bind()
                outdated.tree.close()
            return self.latest
