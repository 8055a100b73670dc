"""Eviction policies, which the manager and the simulator share."""

from kvcluster._contract.config import PolicyName
from kvcluster._contract.types import Records
from kvcluster._eviction.lru import LruPolicy
from kvcluster._eviction.policy import Policy


def new_policy(name: PolicyName, blocks: Records) -> Policy:
    """The named policy, over a tree's `blocks`."""
    return {"lru": LruPolicy}[name](blocks)
