"""Counting switches of PEFT's layers. Another thread can turn one off and on again within a single forward pass."""

import functools
import threading
import weakref
from typing import Any

# These change a layer's dicts and lists in place. All other switches assign an attribute.
_SWITCHING_METHODS = ("set_scale", "scale_layer", "unscale_layer", "merge", "unmerge")
_counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_counted_classes: weakref.WeakSet[type] = weakref.WeakSet()
_lock = threading.Lock()


def is_adapter_class(cls: type) -> bool:
    return hasattr(cls, "adapter_layer_names")


def num_switches(layer: Any) -> int:
    """Rises with every switch from the first call on. PEFT has no hook for that, so its class's methods are wrapped."""
    if layer not in _counts:
        with _lock:
            if type(layer) not in _counted_classes:
                _count_switches(type(layer))
                _counted_classes.add(type(layer))
            _counts.setdefault(layer, 0)
    return _counts[layer]


def _count_switches(cls: Any) -> None:
    assign = cls.__setattr__

    def count_assignment(layer: Any, name: str, value: Any) -> None:
        if layer in _counts and vars(layer).get(name, _counts) is not value:
            _counts[layer] += 1
        assign(layer, name, value)

    cls.__setattr__ = count_assignment
    for name in _SWITCHING_METHODS:
        if hasattr(cls, name):
            setattr(cls, name, _counting(getattr(cls, name)))


def _counting(method: Any) -> Any:
    @functools.wraps(method)
    def count_call(layer: Any, *arguments: Any, **keywords: Any) -> Any:
        if layer in _counts:
            _counts[layer] += 1
        return method(layer, *arguments, **keywords)

    return count_call
