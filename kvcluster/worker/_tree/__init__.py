"""A prefix tree over three tiers.

`tiers` and `core` are the state machine, with copies as data. `mover` runs those copies on `pools` and `storage`.
"""

from kvcluster.worker._tree.core import OutOfBlocksError
from kvcluster.worker._tree.nodes import CacheStatus
from kvcluster.worker._tree.parts import AuxSpec
from kvcluster.worker._tree.request import TreeRequest
from kvcluster.worker._tree.stats import TreeStats
from kvcluster.worker._tree.storage import TreeStorage
from kvcluster.worker._tree.tree import PrefixTree

__all__ = ["AuxSpec", "CacheStatus", "OutOfBlocksError", "PrefixTree", "TreeRequest", "TreeStats", "TreeStorage"]
