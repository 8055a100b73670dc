"""The tree's records: a block's node, its status, and a copy between tiers."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

WritePolicy = Literal["write_back", "write_through", "write_through_selective"]
NO_BLOCK = -1


class CacheStatus(IntEnum):
    """The first four are states of a node, and the two swaps also label copies. The rest label only tasks."""

    GPU = 0
    SWAP2CPU = 1
    SWAP2GPU = 2
    CPU = 3
    GPU2STORAGE = 4
    STORAGE2GPU = 5
    CTRL = -1


GPU, SWAP2CPU, SWAP2GPU, CPU = CacheStatus.GPU, CacheStatus.SWAP2CPU, CacheStatus.SWAP2GPU, CacheStatus.CPU

# Besides these, a node in any state can be removed. CPU to GPU is the adoption of a block that was computed again.
TRANSITIONS = frozenset(
    [(GPU, SWAP2CPU), (SWAP2CPU, CPU), (SWAP2CPU, GPU), (CPU, SWAP2GPU), (SWAP2GPU, GPU), (GPU, CPU), (CPU, GPU)]
)


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """One full block. A block id stands for that row of the KV pool and of every aux pool, on every rank.

    The parent of a `GPU` node is `GPU`, but copies end in any order. So a node whose data is on the device already
    keeps its swap status, with no `copy`, until its parent has arrived too.
    """

    id: int
    key: int
    # The root, and a node that has been removed, are their own parents.
    parent: "Node" = field(init=False)
    depth: int = 0
    device_block: int = NO_BLOCK
    last_used: int = 0
    status: CacheStatus = GPU
    # With the status `GPU`, this is a backup.
    host_block: int = NO_BLOCK
    copy: "Copy | None" = None
    children: dict[int, "Node"] = field(default_factory=dict)
    num_gpu_children: int = 0
    request_ids: set[int] = field(default_factory=set)
    hit_count: int = 1
    pin_count: int = 0

    @property
    def ref_count(self) -> int:
        return len(self.request_ids)

    @property
    def is_held(self) -> bool:
        return bool(self.request_ids or self.pin_count)


@dataclass(slots=True, eq=False, repr=False)
class Copy:
    """It owns its target block until it ends. One that is no longer its node's `copy` then only frees that block.

    Its source is not protected: once that can change, nobody wants the result.
    """

    transfer_id: int
    direction: CacheStatus
    source: int
    target: int
    node: Node
