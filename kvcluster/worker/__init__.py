"""An engine's own side of the cache: a prefix tree with tiers, transfer between layouts, and sequence slots."""

from kvcluster.worker._shape import KVShape, RnnShape
from kvcluster.worker._slots import Move, Rope, ShiftMode, SlotManager
from kvcluster.worker._transfer import ParallelLayout, RequestRelay, Resharder, ShardCache, ShardView, Ticket
from kvcluster.worker._tree import (
    AuxSpec,
    CacheStatus,
    OutOfBlocksError,
    PrefixTree,
    TreeRequest,
    TreeStats,
    TreeStorage,
)

__all__ = [
    "AuxSpec",
    "CacheStatus",
    "KVShape",
    "Move",
    "OutOfBlocksError",
    "ParallelLayout",
    "PrefixTree",
    "RequestRelay",
    "Resharder",
    "RnnShape",
    "Rope",
    "ShardCache",
    "ShardView",
    "ShiftMode",
    "SlotManager",
    "Ticket",
    "TreeRequest",
    "TreeStats",
    "TreeStorage",
]
