"""All that the policy keeps apart from its rows for blocks. One record, as each argument slows a compiled call."""

from typing import Any, TypeAlias

import numpy as np

from kvcluster._core.limits import MAX_GROUPS
from kvcluster._index.eviction.adaptive.kinds import NUM_KINDS

# One element of a structured array.
Row: TypeAlias = Any

# Ages fall in four bins for each doubling. The last bin, from about 2**24 writes, has no end.
NUM_BINS = 96
NUM_MARKS = 16

_QUEUE = np.dtype(
    [
        ("has_lanes", "i8"),
        ("num_blocks", "i8"),
        ("num_recent", "i8"),
        ("num_promised", "i8"),
        # The time is marked whenever 1 / NUM_MARKS of the queue has been added. The latest mark comes first.
        ("num_added_since_mark", "i8"),
        ("marks", "i8", (NUM_MARKS,)),
    ]
)
_BY_AGE_AND_KIND = (NUM_BINS, NUM_KINDS)
_FIELDS: list[Any] = [
    ("now", "i8"),
    ("num_blocks", "i8"),
    ("mean_chain_blocks", "f8"),
    # Requests that found a block which had not been used just before.
    ("num_returns", "i8"),
    # Whether `worth` is in use. Until then the policy is LRU.
    ("has_learned", "i8"),
    ("has_evicted", "i8"),
    # history
    ("num_buckets", "i8"),
    ("sample_stride", "i8"),
    # forecast
    ("next_step", "i8"),
    ("faded_at", "i8"),
    ("num_fitted_bins", "i8"),
    ("num_worth_bins", "i8"),
    ("hazard", "f4", _BY_AGE_AND_KIND),
    ("worth", "f4", _BY_AGE_AND_KIND),
    # waits
    ("waiting", "f8", _BY_AGE_AND_KIND),
    ("hits", "f8", _BY_AGE_AND_KIND),
    ("time_waited", "f8", _BY_AGE_AND_KIND),
    ("queues", _QUEUE, (MAX_GROUPS,)),
]
STATE = np.dtype(_FIELDS, align=True)
