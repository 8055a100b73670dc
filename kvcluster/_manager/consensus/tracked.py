"""Dicts that are never changed in place, and that know by which keys they differ from their recent ancestors.

Comparing two large dicts, or walking one, at each change of the state would cost as much as the registry is large.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import TypeVar

_Value = TypeVar("_Value")
_MAX_ANCESTORS = 32


class _Tracked(dict[str, _Value]):
    __slots__ = ("ancestry", "token")
    # Newest first: each ancestor's token, and the keys that changed after it. A token keeps no dict alive.
    ancestry: tuple[tuple[object, list[str]], ...]
    token: object


def updated(old: dict[str, _Value], put: Mapping[str, _Value], dropped: Iterable[str] = ()) -> dict[str, _Value]:
    """`old` without the dropped keys, and then with `put`. It copies pointers, and runs no Python for other keys."""
    dropped = [key for key in dropped if key in old]
    if not put and not dropped:
        return old
    new = _Tracked(old)
    for key in dropped:
        new.pop(key, None)
    new.update(put)
    earlier = old.ancestry[: _MAX_ANCESTORS - 1] if isinstance(old, _Tracked) else ()
    new.token, new.ancestry = object(), ((_token_of(old), [*dropped, *put]), *earlier)
    return new


def changed_keys(old: Mapping[str, _Value], new: Mapping[str, _Value]) -> list[str]:
    """The keys that only one of the two has, or whose values differ."""
    if old is new:
        return []
    candidates = _keys_since(old, new)
    if candidates is None:
        candidates = {**old, **new}
    return [key for key in candidates if (was := old.get(key)) is not (now := new.get(key)) and was != now]


def _keys_since(old: Mapping[str, _Value], new: Mapping[str, _Value]) -> Collection[str] | None:
    """The keys that have been touched on the way from `old` to `new`, if that way is known."""
    token, keys = _token_of(old), list[str]()
    for ancestor, changed in new.ancestry if isinstance(new, _Tracked) else ():
        keys[:0] = changed
        if ancestor is token:
            return dict.fromkeys(keys)
    return None


def _token_of(mapping: Mapping[str, _Value]) -> object:
    return mapping.token if isinstance(mapping, _Tracked) else mapping
