"""What the manager's index should hold, in plain objects. A block's name is (instance, key)."""

import itertools
from dataclasses import dataclass, field

# The rank of a block that eviction has had to pass over. Such blocks go first once they can, in any order.
PASSED_OVER = -1


@dataclass(eq=False)
class Part:
    block: tuple[str, int]
    position: int
    spec: int
    num_bytes: int
    created_s: float
    generation: object
    is_serving: bool = False


@dataclass
class Block:
    parts: list[Part] = field(default_factory=list)
    parent: tuple[str, int] | None = None
    rank: int = 0


class Model:
    def __init__(self, group_of):
        self.blocks, self.pins, self.group_of = {}, {}, group_of
        self._ranks = itertools.count()

    def parts(self, name=None):
        if name is None:
            return [part for block in self.blocks.values() for part in block.parts]
        return self.blocks[name].parts if name in self.blocks else []

    def names_in(self, group):
        return [name for name in self.blocks if self.group_of[name[0]] == group]

    def used_bytes(self, group):
        return sum(part.num_bytes for name in self.names_in(group) for part in self.parts(name))

    def serving_specs(self, name):
        return sorted({part.spec for part in self.parts(name) if part.is_serving})

    def evictable(self, group):
        kept = {block.parent for block in self.blocks.values()}
        kept.update(name for names, _ in self.pins.values() for name in names)
        kept.update(part.block for part in self.parts() if not part.is_serving)
        return [name for name in self.names_in(group) if name not in kept]

    def held(self):
        """The blocks that no eviction can reach: those that are pinned or being written, and their ancestors."""
        names = {name for names, _ in self.pins.values() for name in names}
        names.update(part.block for part in self.parts() if not part.is_serving)
        while more := {self.blocks[name].parent for name in names if name in self.blocks} - names:
            names |= more
        return names & self.blocks.keys()

    def add(self, part):
        self.blocks.setdefault(part.block, Block()).parts.append(part)

    def link(self, name, parent):
        """A block keeps its first parent, and never becomes its own ancestor."""
        ancestor = parent
        while ancestor != name and ancestor in self.blocks:
            ancestor = self.blocks[ancestor].parent
        if name in self.blocks and ancestor != name:
            self.blocks[name].parent = self.blocks[name].parent or parent

    def touch(self, names):
        for name in reversed(names):
            if name in self.blocks:
                self.blocks[name].rank = next(self._ranks)

    def drop(self, parts):
        for part in list(parts):
            if part in (listed := self.parts(part.block)):
                listed.remove(part)
                if not listed:
                    del self.blocks[part.block]

    def evict(self, group, victims, floor_bytes, is_lru):
        """Check that these blocks could go, one by one, while the group held more than `floor_bytes`."""
        while victims:
            candidates = self.evictable(group)
            if is_lru:
                coldest = min((self.blocks[name].rank for name in candidates), default=None)
                candidates = [name for name in candidates if self.blocks[name].rank == coldest]
            allowed = victims.intersection(candidates)
            assert allowed, f"evicted {victims}, but only {candidates} may go"
            victim = min(allowed, key=lambda name: (sum(part.num_bytes for part in self.parts(name)), name))
            # Where the order is open, so is which victim was the last.
            is_order_known = is_lru and len(allowed) == 1
            spared_bytes = 0 if is_order_known else max(sum(p.num_bytes for p in self.parts(n)) for n in victims)
            assert self.used_bytes(group) + spared_bytes > floor_bytes, f"group {group} was within its quota"
            self._pass_over(group, self.blocks[victim].rank)
            victims.remove(victim)
            del self.blocks[victim]
        if not self.evictable(group):
            self._pass_over(group, float("inf"))

    def _pass_over(self, group, rank):
        for name in self.names_in(group):
            if self.blocks[name].rank < rank:
                self.blocks[name].rank = PASSED_OVER
