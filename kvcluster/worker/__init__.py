"""An engine's own side of the cache: a prefix tree with tiers, transfer between layouts, and sequence slots."""

from kvcluster.worker._shape import KVShape, RnnShape

__all__ = ["KVShape", "RnnShape"]
