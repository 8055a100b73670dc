"""Prefix-aware LRU.

Each queue is a circular list, coldest first. A request's blocks are touched last to first, so deeper blocks go first
and parents normally outlive their children. A block that reaches the cold end but may not go is *parked* off the
list, and returns to the cold end when its last child or hold has gone. So every operation is O(1) per block.
"""

import math

import numpy as np
from numpy.typing import NDArray

from kvcluster._core.kernels import i64, kernel, prefetch, reserve, subroutine
from kvcluster._core.limits import MAX_GROUPS
from kvcluster._core.types import Int32Array, Records
from kvcluster._index.tree import is_evictable, leave_parent

# Row `block` is a block's link, and row `-1 - queue` heads a queue. `warmer` is 0 for an unknown block.
_LINK = np.dtype([("warmer", "i4"), ("colder", "i4"), ("used_at", "i8")], align=True)
_PARKED = -(1 << 31)
_MAX_VICTIMS = 4096


class LruPolicy:
    def __init__(self, blocks: Records) -> None:
        self._blocks = blocks
        self.links = reserve(len(blocks) + MAX_GROUPS, _LINK)
        heads = np.arange(-MAX_GROUPS, 0)
        self.links["warmer"][heads] = self.links["colder"][heads] = heads
        self._victims = np.empty(_MAX_VICTIMS, np.int32)
        self._num_touches = 0

    def on_lookup(self, chain: Int32Array) -> None:
        self._num_touches += 1
        _touch(self._blocks, self.links, chain, self._num_touches)

    on_write = on_lookup

    def on_load(self, blocks: Int32Array) -> None:
        self.on_lookup(blocks[::-1].copy())

    def on_release(self, blocks: Int32Array) -> None:
        _release(self._blocks, self.links, blocks)

    def forget(self, blocks: Int32Array) -> None:
        _forget(self._blocks, self.links, blocks)

    def evict(self, queue: int, num_bytes: int, num_blocks: int) -> Int32Array:
        num_victims = _evict(self._blocks, self.links, queue, num_bytes, num_blocks, self._victims)
        return self._victims[:num_victims].copy()

    def heat(self, blocks: Int32Array) -> NDArray[np.float64]:
        return self.links["used_at"][blocks].astype(np.float64)

    def worth(self, queue: int) -> float:
        coldest = self.links["warmer"][-1 - queue]
        return float(self.links["used_at"][coldest]) if coldest > 0 else math.inf


@subroutine
def _unlink(links: Records, block: int) -> None:
    link = links[block]
    if link.warmer != 0 and link.warmer != _PARKED:
        links[link.warmer].colder = link.colder
        links[link.colder].warmer = link.warmer
    link.warmer = 0


@subroutine
def _insert(links: Records, block: int, colder: int) -> None:
    warmer = links[colder].warmer
    links[block].warmer, links[block].colder = warmer, colder
    links[colder].warmer = links[warmer].colder = block


@subroutine
def _unpark(blocks: Records, links: Records, block: int) -> None:
    if links[block].warmer == _PARKED and is_evictable(blocks, block):
        _insert(links, block, -1 - blocks[block].queue)


@kernel
def _touch(blocks: Records, links: Records, chain: Int32Array, used_at: int) -> None:
    for block in chain:
        prefetch(links, block)
    for position in range(len(chain) - 1, -1, -1):
        block = i64(chain[position])
        if block:
            _unlink(links, block)
            _insert(links, block, i64(links[-1 - blocks[block].queue].colder))
            links[block].used_at = used_at


@kernel
def _release(blocks: Records, links: Records, released: Int32Array) -> None:
    for block in released:
        _unpark(blocks, links, i64(block))


@kernel
def _forget(blocks: Records, links: Records, departing: Int32Array) -> None:
    for block in departing:
        _unlink(links, i64(block))
        _unpark(blocks, links, leave_parent(blocks, i64(block)))


@kernel
def _evict(blocks: Records, links: Records, queue: int, num_bytes: int, num_blocks: int, victims: Int32Array) -> int:
    num_victims = 0
    while (num_bytes > 0 or num_victims < num_blocks) and num_victims < len(victims):
        block = i64(links[-1 - queue].warmer)
        if block < 0:
            break
        _unlink(links, block)
        if is_evictable(blocks, block):
            victims[num_victims] = block
            num_victims += 1
            num_bytes -= blocks[block].num_bytes
            _unpark(blocks, links, leave_parent(blocks, block))
        else:
            links[block].warmer = _PARKED
    return num_victims
