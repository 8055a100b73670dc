"""Moving a cache between deployments whose parallel layouts differ."""

from kvcluster.worker._transfer.layout import ParallelLayout
from kvcluster.worker._transfer.relay import RequestRelay, Ticket
from kvcluster.worker._transfer.resharder import Resharder
from kvcluster.worker._transfer.shard_cache import ShardCache
from kvcluster.worker._transfer.view import ShardView

__all__ = ["ParallelLayout", "RequestRelay", "Resharder", "ShardCache", "ShardView", "Ticket"]
