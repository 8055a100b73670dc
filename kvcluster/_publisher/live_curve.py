"""The token hit rate that LRU would have at other capacities, estimated from a stream of queries in about 11 MB.

Each *level* follows the recency order of a sample of the keys, and forgets all but the most recent. The first takes
every key and is exact for small caches; each further one takes an eighth as many and reaches eight times as far.
Levels count misses rather than hits, so it hardly matters whether a sample has the few hottest keys.
"""

import math
import threading
from collections.abc import Sequence

import numpy as np
import xxhash
from numpy.typing import NDArray

from kvcluster._core.kernels import i64, kernel, prefetch, subroutine
from kvcluster._core.types import Int64Array, Records
from kvcluster._protocol import telemetry as t
from kvcluster._protocol.query_rows import QUERY_ROW
from kvcluster._publisher.published import RecordSink

_NUM_LEVELS = 5
_SAMPLE_BITS_PER_LEVEL = 3
_BINS_PER_DOUBLING = 64
# The last bin is for keys that a level does not know.
_NUM_BINS = 62 * _BINS_PER_DOUBLING + 1
_FADES_PER_HALF_LIFE = 16
_GROUP_MOMENTS = 64
_TOTALS = np.dtype(
    [
        ("num_queries", "i8"),
        ("input_tokens", "f8"),
        ("block_tokens", "f8"),
        ("fade_interval", "i8"),
        ("kept_by_fade", "f8"),
    ]
)


def _level_dtype(num_keys: int) -> np.dtype[np.void]:
    # A use of a key takes the next *moment*. Its earlier moment is left with no bytes.
    num_moments = 2 * num_keys + 1
    return np.dtype(
        [
            ("now", "i8"),
            ("total_bytes", "i8"),
            # What the level's keys took when it last forgot some; 0 if it never has.
            ("reach_bytes", "i8"),
            ("hashes", "u8", (num_moments,)),
            ("sizes", "i8", (num_moments,)),
            # Of each group of moments. A prefix's moments are neighbours, so this costs less than a Fenwick tree.
            ("sums", "i8", (num_moments // _GROUP_MOMENTS + 1,)),
            # Moments by hash, with open addressing.
            ("slots", "i4", (4 * num_keys,)),
            ("tokens_by_distance", "f8", (_NUM_BINS,)),
        ],
        align=True,
    )


class LiveOptimizer(RecordSink):
    """The sink that keeps the live curve."""

    def __init__(self) -> None:
        self._curve = LiveCurve()
        self._lock = threading.Lock()
        # Compiling under the lock would keep `hit_rates` waiting.
        LiveCurve().add("", np.zeros(0, np.int64), 1, 1, 1)

    def take(self, record: t.AnyRecord) -> bool:
        if type(record) is not t.Queries:
            return False
        sources = [
            (salt_of(each.instance_id), each.block_bytes, each.window_bytes, each.end_bytes) for each in record.sources
        ]
        with self._lock:
            self._curve.add_rows(record.rows, record.keys, sources)
        return True

    def hit_rates(self, capacities_bytes: Sequence[float]) -> list[float]:
        """Any thread may ask. There are none before the first query."""
        with self._lock:
            return self._curve.hit_rates(capacities_bytes) if self._curve.num_queries else []


class LiveCurve:
    """Each query is taken to store what it missed. Not thread-safe.

    A query's weight halves with every `half_life_queries` later ones. Each level keeps `keys_per_level` keys, so the
    curve reaches 4,096 times as many blocks, and is flat beyond.
    """

    def __init__(self, half_life_queries: int = 1_000_000, keys_per_level: int = 1 << 15) -> None:
        if half_life_queries < 1 or keys_per_level < 1:
            raise ValueError("half_life_queries and keys_per_level must be positive")
        self._levels = np.zeros(_NUM_LEVELS, _level_dtype(keys_per_level))
        fade_interval = max(1, half_life_queries // _FADES_PER_HALF_LIFE)
        self._totals = np.array([(0, 0, 0, fade_interval, 0.5 ** (fade_interval / half_life_queries))], _TOTALS)

    @property
    def num_queries(self) -> int:
        return int(self._totals["num_queries"][0])

    def add(self, instance_id: str, keys: Int64Array, num_tokens: int, block_size: int, block_bytes: int) -> None:
        """Count a request, once: its repeated look-ups would pass for hits. `num_tokens` is 0 if unknown."""
        if block_size < 1 or block_bytes < 1:
            raise ValueError(f"block_size and block_bytes must be positive, got {block_size} and {block_bytes}")
        row = np.zeros(1, QUERY_ROW)
        row["num_keys"], row["num_tokens"], row["block_size"] = len(keys), num_tokens, block_size
        self.add_rows(row.tobytes(), np.asarray(keys, np.int64).tobytes(), [(salt_of(instance_id), block_bytes, 0, 0)])

    def add_rows(self, rows: bytes, keys: bytes, sources: list[tuple[int, int, int, int]]) -> None:
        """Count the `QUERY_ROW`s that are not repeats. Each source is a salt and a `Source`'s three sizes."""
        arrays = np.frombuffer(rows, QUERY_ROW), np.frombuffer(keys, np.int64), np.array(sources, np.int64)
        _add_rows(self._levels, self._totals, *arrays)

    def hit_rates(self, capacities_bytes: Sequence[float]) -> list[float]:
        """The estimate for each capacity, which may be infinite. All are 0 before the first query."""
        capacities = np.clip(np.asarray(capacities_bytes, np.float64), 1, 2.0**62)
        bins = np.minimum(np.ceil(np.log2(capacities) * _BINS_PER_DOUBLING), _NUM_BINS - 2).astype(np.int64)
        rates: list[float] = (self._hit_tokens()[bins] / (self._totals["input_tokens"][0] or 1)).tolist()
        return rates

    def _hit_tokens(self) -> NDArray[np.float64]:
        """By bin of capacity, each from the finest level that reaches it."""
        bin_bytes = 2.0 ** (np.arange(_NUM_BINS - 1) / _BINS_PER_DOUBLING)
        hit_tokens = np.zeros(_NUM_BINS - 1)
        for number in reversed(range(_NUM_LEVELS)):
            level, scale = self._levels[number], 1 << (_SAMPLE_BITS_PER_LEVEL * number)
            missed_tokens = scale * np.cumsum(level["tokens_by_distance"][::-1])[::-1][1:]
            is_last = number == _NUM_LEVELS - 1 or not level["reach_bytes"]
            reached = bin_bytes <= (math.inf if is_last else float(level["reach_bytes"]) * scale)
            hit_tokens[reached] = self._totals["block_tokens"][0] - missed_tokens[reached]
        # Where two levels meet, their estimates differ a little.
        return np.maximum.accumulate(np.maximum(hit_tokens, 0))


def salt_of(instance_id: str) -> int:
    return xxhash.xxh3_64_intdigest(instance_id.encode(errors="surrogatepass")) >> 1


@subroutine
def mix_key(key: int, salt: int) -> np.uint64:
    """SplitMix64's two rounds. A caller's own keys may be consecutive numbers."""
    mixed = np.uint64(key) + np.uint64(salt)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    return (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)


@subroutine
def _first_slot(level: Records, hashed: np.uint64) -> int:
    return int(np.int64((hashed >> np.uint64(32)) * np.uint64(len(level["slots"])) >> np.uint64(32)))


@subroutine
def _slot_of(level: Records, hashed: np.uint64) -> int:
    slots, hashes, slot = level["slots"], level["hashes"], _first_slot(level, hashed)
    while slots[slot] and hashes[slots[slot]] != hashed:
        slot = slot + 1 if slot + 1 < len(slots) else 0
    return slot


@subroutine
def _append(level: Records, slot: int, hashed: np.uint64, num_bytes: int) -> None:
    level["now"] += 1
    level["total_bytes"] += num_bytes
    level["slots"][slot] = level["now"]
    level["hashes"][level["now"]], level["sizes"][level["now"]] = hashed, num_bytes
    level["sums"][level["now"] // _GROUP_MOMENTS] += num_bytes


@subroutine
def _bytes_between(level: Records, start: int, stop: int) -> int:
    first_group, end_group, num_bytes = -(-start // _GROUP_MOMENTS), stop // _GROUP_MOMENTS, 0
    if first_group < end_group:
        for size in level["sizes"][end_group * _GROUP_MOMENTS : stop]:
            num_bytes += size
        for size in level["sums"][first_group:end_group]:
            num_bytes += size
        stop = first_group * _GROUP_MOMENTS
    for size in level["sizes"][start:stop]:
        num_bytes += size
    return num_bytes


@subroutine
def _compact(level: Records) -> None:
    """Renumber the moments of the most recent keys, and forget the other keys."""
    sizes, last = level["sizes"], level["now"]
    first, num_kept = last + 1, 0
    while first > 1 and num_kept < last // 2:
        first -= 1
        num_kept += sizes[first] > 0
    bytes_before = level["total_bytes"]
    level["now"] = level["total_bytes"] = 0
    for slot in range(len(level["slots"])):
        level["slots"][slot] = 0
    for group in range(len(level["sums"])):
        level["sums"][group] = 0
    for moment in range(first, last + 1):
        if sizes[moment]:
            hashed = level["hashes"][moment]
            _append(level, _slot_of(level, hashed), hashed, sizes[moment])
    if level["total_bytes"] < bytes_before:
        level["reach_bytes"] = level["total_bytes"]


@kernel
def _add(levels: Records, keys: Int64Array, salt: int, block_size: int, block_bytes: int) -> None:
    hashes = np.empty(len(keys), np.uint64)
    for position in range(len(keys)):
        mixed = mix_key(keys[position], salt)
        hashes[position] = mixed ^ (mixed >> np.uint64(31))
    for number in range(len(levels)):
        level, scale = levels[number], 1 << (_SAMPLE_BITS_PER_LEVEL * number)
        num_sampled = 0
        for hashed in hashes:
            if hashed & np.uint64(scale - 1) == 0:
                hashes[num_sampled] = hashed
                num_sampled += 1
                prefetch(level["slots"], _first_slot(level, hashed))
        hashes = hashes[:num_sampled]
        for hashed in hashes:
            prefetch(level["hashes"], i64(level["slots"][_first_slot(level, hashed)]))
        # A block needs those before it, so its distance is at least theirs.
        distance_bin, num_bytes, oldest = 0, 0, level["now"] + 1
        for hashed in hashes:
            moment = i64(level["slots"][_slot_of(level, hashed)])
            if not moment:
                distance_bin = _NUM_BINS - 1
            elif moment < oldest and distance_bin < _NUM_BINS - 1:
                num_bytes, oldest = num_bytes + _bytes_between(level, moment, oldest), moment
                distance_bin = min(math.ceil(math.log2(float(num_bytes) * scale) * _BINS_PER_DOUBLING), _NUM_BINS - 1)
            level["tokens_by_distance"][distance_bin] += block_size
        for position in range(num_sampled - 1, -1, -1):
            if level["now"] + 1 == len(level["sizes"]):
                _compact(level)
            slot = _slot_of(level, hashes[position])
            moment = i64(level["slots"][slot])
            if moment:
                level["sums"][moment // _GROUP_MOMENTS] -= level["sizes"][moment]
                level["total_bytes"] -= level["sizes"][moment]
                level["sizes"][moment] = 0
            _append(level, slot, hashes[position], block_bytes)


@kernel
def _add_rows(levels: Records, totals: Records, rows: Records, keys: Int64Array, sources: Int64Array) -> None:
    total = totals[0]
    for row in rows:
        if row.is_repeat:
            continue
        if total.num_queries % total.fade_interval == 0:
            total.input_tokens *= total.kept_by_fade
            total.block_tokens *= total.kept_by_fade
            for level in levels:
                for distance_bin in range(_NUM_BINS):
                    level["tokens_by_distance"][distance_bin] *= total.kept_by_fade
        block_tokens = float(row.num_keys) * row.block_size
        total.num_queries += 1
        total.block_tokens += block_tokens
        total.input_tokens += max(float(row.num_tokens), block_tokens)
        own_keys = keys[row.first_key : row.first_key + row.num_keys]
        source = sources[row.source]
        # The blocks share the windows of one end.
        block_bytes = source[1] - max(0, source[2] - 1 - source[3] // max(1, len(own_keys)))
        _add(levels, own_keys, source[0], row.block_size, block_bytes)
