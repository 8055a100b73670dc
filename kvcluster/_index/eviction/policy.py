"""What the owner of a block tree asks of the eviction policy."""

from kvcluster._core.kernels import bind, reserve
from kvcluster._core.settings.config import PolicyName
from kvcluster._core.types import Int32Array
from kvcluster._index.eviction import declines, forecast, uses, victims
from kvcluster._index.eviction.history import MIN_ENTRIES, new_history
from kvcluster._index.eviction.lanes import new_links
from kvcluster._index.eviction.state import STATE, PolicyArrays
from kvcluster._index.tree import Tree


class Policy:
    """Orders the live blocks of each queue in each pool. docs/eviction.md says how.

    Calls take arrays of block ids, in which 0 stands for a position without a live block. The policy reads the tree's
    rows, and changes them only through `leave_parent`. It never evicts a block that `is_evictable` refuses, and it
    evicts a block that was just looked up last, so that a promised hit can still be loaded. Time is the number of
    writes so far, so a trace gives the same result at any speed. Each call is a kernel, which has its description.
    """

    def __init__(self, name: PolicyName, tree: Tree, min_history: int = MIN_ENTRIES) -> None:
        self.links, self.state = new_links(len(tree.blocks)), reserve(1, STATE)
        self.state["is_adaptive"] = name == "adaptive"
        history = new_history(self.state, len(tree.blocks), min_history)
        self.arrays = arrays = PolicyArrays(tree, self.links, self.state, history)
        self.on_lookup, self.on_load = bind(uses.look_up, arrays), bind(uses.load, arrays)
        self.on_release, self.forget = bind(victims.release, arrays), bind(victims.forget, arrays)
        self.evict, self.heat = bind(victims.evict, arrays), bind(victims.heat, arrays)
        self.find_new_part, self._write = bind(declines.find_new_part, arrays), bind(uses.write, arrays)

    def on_write(self, chain: Int32Array) -> None:
        self._write(chain)
        # Also when there is nothing to learn yet, so that a first write leaves nothing to compile later.
        forecast.advance(self.state)
