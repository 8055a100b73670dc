"""Why blocks missed, from a bounded history of what last happened to each key."""

import numpy as np
from numpy.typing import NDArray

from kvcluster._core import events as e
from kvcluster._core import masks
from kvcluster._core.events import Event
from kvcluster._core.kernels import kernel, reserve, subroutine
from kvcluster._core.types import BoolArray, Int64Array
from kvcluster._metrics.definitions import HISTORY_CAUSES, MISS_TOKENS
from kvcluster._publisher.live_curve import mix_key, salt_of
from kvcluster._publisher.metrics.totals import Totals
from kvcluster.events._sink import Sink

# A key that was written, and misses though nothing was seen to take it, has the cause "other".
_NEVER_STORED, _EVICTED, _REMOVED, _SAVE_DROPPED, _WRITTEN, _PARTIAL_BLOCK = range(len(HISTORY_CAUSES))
_CAUSE_BITS = 3
_NO_KEYS = np.frombuffer(b"", np.int64)
_NO_MASK = np.zeros(0, np.bool_)


class MissCauses(Sink):
    """Each key has one place in the history, with a fingerprint and a cause. A later key there makes it unknown."""

    event_types = frozenset((e.QUERY, e.START_WRITE, e.FINISH_WRITE, e.RECLAIM, e.REMOVE))

    def __init__(self, totals: Totals, num_places: int = 1 << 23) -> None:
        self._totals = totals
        self._history = reserve(num_places, np.uint32)
        # For the instances of the current chunk of events: a salt for the keys, and tokens by cause.
        self._instances: dict[str, tuple[int, NDArray[np.float64]]] = {}
        _mark(self._history, 0, _NO_KEYS, _WRITTEN)
        _count(self._history, 0, _NO_KEYS, _NO_MASK, 0, True, 1, 0, np.zeros(len(HISTORY_CAUSES)))

    def send(self, event: Event) -> None:
        if event.source not in self._instances:
            self._instances[event.source] = salt_of(event.source), np.zeros(len(HISTORY_CAUSES))
        salt, tokens = self._instances[event.source]
        if event.type == e.QUERY:
            if not event.is_repeat and event.keys is not None:
                self._explain(event, event.keys, salt, tokens)
            return
        if event.keys is not None:
            _mark(self._history, salt, event.keys, _WRITTEN)
        if event.dropped_keys is not None:
            _mark(self._history, salt, event.dropped_keys, _SAVE_DROPPED)
        if event.block_keys is not None:
            _mark(self._history, salt, event.block_keys, _EVICTED if event.type == e.RECLAIM else _REMOVED)

    def recall(self, instance_id: str, key: int) -> str:
        """The cause that a miss of this block would have. Any thread may ask."""
        tokens, keys = np.zeros(len(HISTORY_CAUSES)), np.frombuffer(np.int64(key).tobytes(), np.int64)
        _count(self._history, salt_of(instance_id), keys, _NO_MASK, 0, True, 1, 0, tokens)
        return HISTORY_CAUSES[int(tokens.argmax())]

    def flush(self) -> None:
        instances, self._instances = self._instances, {}
        self._totals.add(
            (MISS_TOKENS, name, cause, num_tokens)
            for name, (_, tokens) in instances.items()
            for cause, num_tokens in zip(HISTORY_CAUSES, tokens.tolist(), strict=True)
            if num_tokens
        )

    def _explain(self, query: Event, keys: Int64Array, salt: int, tokens: NDArray[np.float64]) -> None:
        is_prefix_match = query.query_type == "prefix_match"
        masked = _NO_MASK
        if query.block_mask and is_prefix_match:
            masked = masks.selected(masks.pack_mask(query.block_mask), len(keys))
        sizes = query.block_size or 1, query.num_tokens or 0
        _count(self._history, salt, keys, masked, query.num_hits or 0, is_prefix_match, *sizes, tokens)


@subroutine
def _place_of(history: NDArray[np.uint32], salt: int, key: int) -> tuple[int, int]:
    mixed = mix_key(key, salt)
    place = (mixed >> np.uint64(32)) * np.uint64(len(history)) >> np.uint64(32)
    return int(np.int64(place)), int(np.int64(mixed & np.uint64(0xFFFFFFFF))) >> _CAUSE_BITS


@kernel
def _mark(history: NDArray[np.uint32], salt: int, keys: Int64Array, cause: int) -> None:
    for key in keys:
        place, fingerprint = _place_of(history, salt, key)
        history[place] = fingerprint << _CAUSE_BITS | cause


@kernel
def _count(
    history: NDArray[np.uint32],
    salt: int,
    keys: Int64Array,
    masked: BoolArray,
    num_hits: int,
    is_prefix_match: bool,
    block_size: int,
    num_tokens: int,
    tokens: NDArray[np.float64],
) -> None:
    """Add every token of a query that is neither masked nor a hit to its cause."""
    tokens[_PARTIAL_BLOCK] += max(0, num_tokens - len(keys) * block_size)
    num_blocks = np.zeros(len(tokens), np.int64)
    first_cause = -1
    for position in range(len(keys)):
        if position < len(masked) and masked[position]:
            continue
        if is_prefix_match and num_hits:
            num_hits -= 1
            continue
        place, fingerprint = _place_of(history, salt, keys[position])
        entry = int(np.int64(history[place]))
        cause = entry & ((1 << _CAUSE_BITS) - 1) if entry >> _CAUSE_BITS == fingerprint else _NEVER_STORED
        if first_cause < 0:
            first_cause = cause
        # A block that is there, but behind a miss, is lost for that miss's cause.
        num_blocks[first_cause if is_prefix_match and cause == _WRITTEN else cause] += 1
    # Other queries do not say which keys hit. Those that were written are the likeliest, and then the unknown ones.
    for cause in (_WRITTEN, _NEVER_STORED, _SAVE_DROPPED, _EVICTED, _REMOVED):
        num_taken = min(num_hits, num_blocks[cause])
        num_hits -= num_taken
        tokens[cause] += (num_blocks[cause] - num_taken) * block_size
