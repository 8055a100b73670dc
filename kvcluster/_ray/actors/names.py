"""What a run's actors are called."""

from typing import Literal

MANAGER_PREFIX = "manager-"
POOL_PREFIX = "pool-"
PUBLISHER = "publisher"
GATEWAY = "gateway"
# It exists while an upgrade is under way, and ends with the process that runs that.
UPGRADE_LOCK = "upgrade"

Role = Literal["manager", "pool", "publisher", "gateway"]


def role_of(name: str) -> Role:
    if name.startswith(MANAGER_PREFIX):
        return "manager"
    return "pool" if name.startswith(POOL_PREFIX) else "publisher" if name == PUBLISHER else "gateway"


def manager_index(name: str) -> int:
    return int(name.removeprefix(MANAGER_PREFIX))


def shortened(name: str) -> str:
    """A pool's name, with as much of its node's id as `status` shows."""
    return name[: len(POOL_PREFIX) + 12]
