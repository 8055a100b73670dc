"""What engines count. Tallies add up, and take the same memory however long the run is."""

import math
from collections import Counter
from dataclasses import dataclass, field

_BUCKET_RATIO = 1.02


@dataclass
class Timings:
    """The durations of one kind of call, each to within 1%."""

    total_s: float = 0.0
    longest_s: float = 0.0
    buckets: Counter[int] = field(default_factory=Counter)

    def record(self, duration_s: float) -> None:
        self.total_s += duration_s
        self.longest_s = max(self.longest_s, duration_s)
        self.buckets[round(math.log(max(duration_s, 1e-9), _BUCKET_RATIO))] += 1

    def add(self, other: "Timings") -> None:
        self.total_s += other.total_s
        self.longest_s = max(self.longest_s, other.longest_s)
        self.buckets += other.buckets

    def quantile_s(self, fraction: float) -> float:
        remaining = fraction * self.buckets.total()
        for bucket, count in sorted(self.buckets.items()):
            remaining -= count
            if remaining <= 0:
                return min(_BUCKET_RATIO**bucket, self.longest_s)
        return 0.0


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    timings: dict[str, Timings] = field(default_factory=lambda: {call: Timings() for call in ("match", "get", "put")})

    def add(self, other: "Tally") -> None:
        self.counts += other.counts
        for call, timings in other.timings.items():
            self.timings[call].add(timings)

    @property
    def hit_rate(self) -> float:
        return self.counts["hit_tokens"] / max(1, self.counts["input_tokens"])

    @property
    def local_read_share(self) -> float:
        local_bytes = self.counts["local_read_bytes"]
        return local_bytes / max(1, local_bytes + self.counts["remote_read_bytes"])
