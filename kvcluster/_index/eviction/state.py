"""All that the policy keeps apart from its rows for blocks. One record, as each argument slows a compiled call."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from kvcluster._core.limits import MAX_GROUPS, MAX_POOLS
from kvcluster._core.types import Records
from kvcluster._index.eviction.kinds import NUM_KINDS
from kvcluster._index.tree import Tree

# One element of a structured array.
Row: TypeAlias = Any

# Ages fall in four bins for each doubling. The last bin, from about 2**24 writes, has no end.
NUM_BINS = 96
NUM_MARKS = 16
NUM_LANES = NUM_KINDS + 2
JOURNAL_ENTRIES = 1 << 16
DECLINE_ENTRIES = 1 << 13

# The row of `queues` that keeps the time of all queues together. Its count of blocks is the state's own.
WHOLE_CACHE = MAX_GROUPS
_QUEUE = np.dtype(
    [
        ("num_blocks", "i8"),
        # The time is marked whenever 1 / NUM_MARKS of the queue has been added. The latest mark comes first.
        ("num_added_since_mark", "i8"),
        ("marks", "i8", (NUM_MARKS,)),
    ]
)
_SHARD = np.dtype(
    [
        ("num_blocks", "i8"),
        ("num_recent", "i8"),
        ("num_promised", "i8"),
        # When `end_protection` last ran.
        ("sorted_at", "i8"),
        # What its next victim was found to be worth, and the time before which that is taken to hold.
        ("worth", "f8"),
        ("worth_until", "i8"),
        # A bit for each lane that may have blocks.
        ("used_lanes", "i8", (-(-NUM_LANES // 64),)),
    ]
)
# One look-up or write: the deepest block that it used, and how many it used.
USE = np.dtype(
    [
        ("key", "<i8"),
        ("num_blocks", "<i4"),
        ("instance", "<u2"),
        ("is_write", "?"),
        # The rest is set only for declined blocks, which no pool will tell of.
        ("num_uses", "u1"),
        ("gap_bin", "u1"),
        # The standby fills this in, since it numbers the queues in its own way.
        ("queue", "<u2"),
    ],
    align=True,
)
# The first or the last block of a declined write. For the first, `num_owed` counts by spec the declined requests whose
# write of that spec has yet to come. Specs beyond the lanes share them.
NUM_SPEC_LANES = 127
_DECLINE = np.dtype([("hash", "u8"), ("number", "i8"), ("num_owed", "u1", (NUM_SPEC_LANES,))], align=True)
_BY_AGE_AND_KIND = (NUM_BINS, NUM_KINDS)
_FIELDS: list[Any] = [
    ("is_adaptive", "i8"),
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
    ("queues", _QUEUE, (WHOLE_CACHE + 1,)),
    ("shards", _SHARD, (MAX_GROUPS * MAX_POOLS,)),
    # declines
    ("num_declines", "i8"),
    ("declines", _DECLINE, (DECLINE_ENTRIES,)),
    # A ring of the latest uses, from which a standby's policy follows this one.
    ("num_journaled", "i8"),
    ("journal", USE, (JOURNAL_ENTRIES,)),
]
STATE = np.dtype(_FIELDS, align=True)


class PolicyArrays(NamedTuple):
    tree: Tree
    links: Records
    states: Records
    history: Records
