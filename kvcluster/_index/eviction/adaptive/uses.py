"""What look-ups, writes and loads tell of blocks.

One request is several calls: look-ups, then writes by each rank or in chunks. Calls carry no request id, so a block's
`phase` and age tell a repeat from a new use. A look-up that comes right after a write may be either, and counts as a
use only if the next write adds to the chain.
"""

import numpy as np

from kvcluster._core.kernels import i64, kernel, prefetch, subroutine
from kvcluster._core.types import Int32Array, Records
from kvcluster._index.eviction.adaptive.history import expect, hash_of, recall
from kvcluster._index.eviction.adaptive.kinds import LOOKED_UP, MAX_USES, kind_of, size_step
from kvcluster._index.eviction.adaptive.lanes import (
    DETACHED,
    PROMISED,
    RECENT,
    UNKNOWN,
    admit,
    detach,
    end_protection,
    insert,
    mark_time,
)
from kvcluster._index.eviction.adaptive.state import Row
from kvcluster._index.eviction.adaptive.waits import age_of, end_wait, tick

_WRITTEN, _ASKED_AT_ONCE, _COUNTED = range(3)
_MIN_REPEAT_TICKS = 8
_GAP_MEMORY_USES = 2
_CHAIN_MEMORY_WRITES = 500
# A block with this many uses that was not the end of its chain is a shared prompt, not one conversation's.
_SHARED_USES = 8
_EXTRA_MOVES_PER_WRITE = 1024


@subroutine
def _repeat_ticks(state: Row, queue: int) -> int:
    """The age up to which a call may belong to the block's last request: more writes overlap in a larger cluster."""
    return max(_MIN_REPEAT_TICKS, int(state.now - state.queues[queue].marks[1]))


@subroutine
def _note_gap(link: Row, age_bin: int) -> None:
    weight = min(_GAP_MEMORY_USES, i64(link.num_uses)) if link.gap_bin else 1
    link.gap_bin = (link.gap_bin * (weight - 1) + age_bin + weight // 2) // weight


@subroutine
def _count_use(link: Row) -> None:
    link.num_uses = min(MAX_USES, link.num_uses + 1)
    link.is_fresh = 0


@subroutine
def _begin_wait(links: Records, state: Row, queue: int, block: int, size: int, place: np.int64) -> None:
    link = links[block]
    link.stamp = state.now
    link.kind = kind_of(i64(link.num_uses), i64(link.gap_bin), size)
    state.waiting[0, link.kind] += 1
    insert(links, state, queue, block, place, np.bool_(True))


@kernel
def load(blocks: Records, links: Records, states: Records, loaded: Int32Array) -> None:
    state, size = states[0], size_step(np.int64(0))
    for block in loaded:
        if block and links[block].place == UNKNOWN:
            admit(links, state, i64(blocks[block].queue), i64(block))
            links[block].num_uses = 1
            _begin_wait(links, state, i64(blocks[block].queue), i64(block), size, RECENT)


@kernel
def look_up(blocks: Records, links: Records, states: Records, chain: Int32Array) -> None:
    state, size = states[0], size_step(np.int64(LOOKED_UP))
    for block in chain:
        prefetch(links, block)
    is_return = False
    for position in range(len(chain) - 1, -1, -1):
        block = i64(chain[position])
        link, queue = links[block], i64(blocks[block].queue)
        if link.place == UNKNOWN:
            continue
        is_late = age_of(state, link.stamp) > _repeat_ticks(state, queue)
        is_hit = is_late or link.phase == _WRITTEN
        age_bin = end_wait(state, link.stamp, link.kind, np.int64(1), is_hit)
        if is_hit:
            _note_gap(link, age_bin)
            link.phase = _COUNTED if is_late else _ASKED_AT_ONCE
        if is_late:
            _count_use(link)
            is_return = True
        detach(links, state.queues[queue], block)
        _begin_wait(links, state, queue, block, size, PROMISED)
    state.num_returns += is_return


@kernel
def write(blocks: Records, links: Records, states: Records, history: Records, chain: Int32Array) -> None:
    """The blocks of a chain are all of one queue."""
    state = states[0]
    # With a literal for the queue, every callee would be compiled twice.
    queue, num_added = int(np.int64(-1)), 0
    for block in chain:
        if block:
            queue = i64(blocks[block].queue)
            if links[block].place == UNKNOWN:
                num_added += 1
                expect(history, state, hash_of(blocks[block]))
    if queue < 0:
        return
    tick(state)
    state.mean_chain_blocks += (len(chain) - state.mean_chain_blocks) / min(state.now, _CHAIN_MEMORY_WRITES)
    deepest_known, num_fresh = _end_waits(blocks, links, state, history, chain, queue, num_added > 0)
    # The new part of a conversation has the future of the rest, so it takes on the past of the rest.
    past = links[deepest_known]
    is_continued = deepest_known != 0 and (past.is_tail != 0 or past.num_uses < _SHARED_USES)
    size = size_step(num_fresh)
    for position in range(len(chain) - 1, -1, -1):
        block = i64(chain[position])
        link = links[block]
        if link.place == DETACHED:
            if link.num_uses == 0:
                link.num_uses = past.num_uses if is_continued else 1
                link.gap_bin = past.gap_bin if is_continued else 0
            link.phase, link.is_tail = _WRITTEN, blocks[block].num_children == 0
            _begin_wait(links, state, queue, block, size, RECENT)
    mark_time(state, queue, num_added)
    if state.has_learned:
        end_protection(links, state, queue, 2 * len(chain) + _EXTRA_MOVES_PER_WRITE)


@subroutine
def _end_waits(
    blocks: Records, links: Records, state: Row, history: Records, chain: Int32Array, queue: int, is_growing: bool
) -> tuple[int, int]:
    """Detach a write's blocks and count their uses. Returns the deepest with a past, and how many are fresh."""
    repeat_ticks = _repeat_ticks(state, queue)
    deepest_known = next_known = num_fresh = 0
    is_return = False
    for position in range(len(chain) - 1, -1, -1):
        block = i64(chain[position])
        link = links[block]
        if block == 0 or link.place == DETACHED:
            continue
        if link.place == UNKNOWN:
            admit(links, state, queue, block)
            age_bin = recall(history, state, hash_of(blocks[block]), link)
            is_hit = age_bin >= 0
            if not is_hit and next_known:
                # The history's sample missed it, but it was there whenever the blocks after it were.
                link.num_uses, link.gap_bin = links[next_known].num_uses, links[next_known].gap_bin
            link.is_fresh = link.num_uses == 0
        else:
            is_hit = link.phase == _WRITTEN and age_of(state, link.stamp) > repeat_ticks
            age_bin = end_wait(state, link.stamp, link.kind, np.int64(1), is_hit)
            detach(links, state.queues[queue], block)
        if is_hit:
            _note_gap(link, age_bin)
            is_return = True
        if is_hit or (is_growing and link.phase == _ASKED_AT_ONCE):
            _count_use(link)
        if link.num_uses:
            next_known = block
            deepest_known = deepest_known or block
        num_fresh += link.is_fresh
    state.num_returns += is_return
    return deepest_known, num_fresh
