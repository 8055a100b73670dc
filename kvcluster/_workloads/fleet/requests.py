"""The requests of a trace, or generated ones."""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from xxhash import xxh3_64_intdigest

from kvcluster._core import limits
from kvcluster._optimizer.traces import Request, read_trace


def read_requests(trace: Path, max_requests: int | None = None) -> list[Request]:
    requests = list(itertools.islice(read_trace(trace), max_requests))
    max_blocks = limits.MAX_KEYS_PER_CALL
    for number, request in enumerate(requests, 1):
        if len(request.keys) > max_blocks:
            raise ValueError(f"{trace}: request {number} has {len(request.keys)} blocks, and the limit is {max_blocks}")
    return requests


def laps(requests: Sequence[Request], *, forever: bool) -> Iterator[Request]:
    """Give each of the trace's instances, in each lap, keys of its own. Every lap is then as cold as the first."""
    for lap in itertools.count() if forever else range(1):
        for request in requests:
            salt = xxh3_64_intdigest(request.instance_id.encode(errors="surrogatepass"), lap) >> 1
            yield request._replace(keys=request.keys ^ salt)
