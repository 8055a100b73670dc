"""The state's numbered versions in the store. Only one writer can add the next number, which fences all others."""

import contextlib

from kvcluster._core.run import Store
from kvcluster._manager.consensus.state import State, decode_state, encode_state

_PREFIX = "state/"


def is_empty(store: Store) -> bool:
    """Whether no manager has been elected yet in this run. Blocks."""
    return not _numbers(store)


def read_newer(store: Store, known: State) -> State:
    """The newest state: `known`, unless the store has a later one. Blocks."""
    while True:
        numbers = _numbers(store)
        if max(numbers, default=0) <= known.number:
            return known
        # It is gone only if there is a newer one by now.
        if (data := store.get(_key(max(numbers)))) is not None:
            return decode_state(data)


def propose(store: Store, known: State, proposed: State) -> State:
    """Try to make `proposed` follow `known`, and return the newest state, which shows whether that worked. Blocks.

    A successful put proves nothing, because its number may have been used and deleted long ago.
    """
    store.put_if_absent(_key(proposed.number), encode_state(proposed))
    newest = read_newer(store, known)
    with contextlib.suppress(OSError):
        for number in _numbers(store):
            if number < newest.number:
                store.delete(_key(number))
    return newest


def _key(number: int) -> str:
    return f"{_PREFIX}{number}"


def _numbers(store: Store) -> list[int]:
    return [int(key.removeprefix(_PREFIX)) for key in store.keys(_PREFIX)]
