"""Eviction policies, which the manager and the simulator share."""

from collections.abc import Callable

from kvcluster._contract.config import PolicyName
from kvcluster._contract.types import Records
from kvcluster._eviction.adaptive import AdaptivePolicy
from kvcluster._eviction.lru import LruPolicy
from kvcluster._eviction.policy import Policy

_POLICIES: dict[PolicyName, Callable[[Records], Policy]] = {"adaptive": AdaptivePolicy, "lru": LruPolicy}


def new_policy(name: PolicyName, blocks: Records) -> Policy:
    """The named policy, over a tree's `blocks`."""
    return _POLICIES[name](blocks)
