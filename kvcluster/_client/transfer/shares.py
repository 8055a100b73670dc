"""Sharing a verified copy among threads."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcluster._client.transfer.steps import total_bytes
from kvcluster._core.types import Records
from kvcluster._net.interfaces import Spans

# A smaller share is not given to another thread, because copying it takes less time than waking that thread.
MIN_BYTES_PER_THREAD = 4 << 20


def count_threads(rows: Records, max_threads: int) -> int:
    return 1 if max_threads == 1 else max(1, min(max_threads, total_bytes(rows) // MIN_BYTES_PER_THREAD, len(rows)))


def cut_copy(rows: Records, source: Spans, target: Spans, max_shares: int) -> list[tuple[Records, Spans, Spans]]:
    """Shares of whole parts, and of nearly equal size. No span may reach over the end of its part."""
    ends = np.cumsum(rows["num_bytes"], dtype=np.int64)
    # A share ends with the part that reaches its due. Of unequal parts, one may reach several.
    lasts = np.unique(ends.searchsorted(ends[-1] * np.arange(1, max_shares + 1) // max_shares))
    sources, targets = (_cut(spans, spans[:, 1].cumsum().searchsorted(ends[lasts])) for spans in (source, target))
    return list(zip(_cut(rows, lasts), sources, targets, strict=True))


def _cut(array: NDArray[Any], lasts: NDArray[Any]) -> list[NDArray[Any]]:
    return [array[before + 1 : last + 1] for before, last in itertools.pairwise([-1, *lasts.tolist()])]
