"""Eviction policies, which the manager and the simulator share."""

from collections.abc import Callable

from kvcluster._core.settings.config import PolicyName
from kvcluster._core.types import Records
from kvcluster._index.eviction.adaptive import AdaptivePolicy
from kvcluster._index.eviction.lru import LruPolicy
from kvcluster._index.eviction.policy import Policy

_POLICIES: dict[PolicyName, Callable[[Records], Policy]] = {"adaptive": AdaptivePolicy, "lru": LruPolicy}


def new_policy(name: PolicyName, blocks: Records) -> Policy:
    """The named policy, over a tree's `blocks`."""
    return _POLICIES[name](blocks)
