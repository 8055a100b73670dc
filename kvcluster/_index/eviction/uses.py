"""What look-ups, writes and loads tell of blocks.

One request is several calls: look-ups, then writes by each rank or in chunks. Calls carry no request id, so a block's
`phase` and age tell a repeat from a new use. A look-up that comes right after a write may be either, and counts as a
use only if the next write adds to the chain.
"""

import numpy as np

from kvcluster._core.kernels import i64, kernel, prefetch, subroutine
from kvcluster._core.types import Int32Array, Records
from kvcluster._index.eviction.history import expect, hash_of, recall
from kvcluster._index.eviction.kinds import LOOKED_UP, MAX_USES, kind_of, size_step
from kvcluster._index.eviction.lanes import (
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
from kvcluster._index.eviction.state import JOURNAL_ENTRIES, PolicyArrays, Row
from kvcluster._index.eviction.waits import age_of, end_wait, tick

_WRITTEN, _ASKED_AT_ONCE, _COUNTED = range(3)
_MIN_REPEAT_TICKS = 8
_GAP_MEMORY_USES = 4
_CHAIN_MEMORY_WRITES = 500
# A block with this many uses that was not the end of its chain is a shared prompt, not one conversation's.
_SHARED_USES = 8
_EXTRA_MOVES_PER_WRITE = 1024


@subroutine
def _repeat_ticks(state: Row, queue: int) -> int:
    """The age up to which a call may belong to the block's last request: more writes overlap in a larger cluster."""
    return max(_MIN_REPEAT_TICKS, int(state.now - state.queues[queue].marks[1]))


@subroutine
def is_being_extended(policy: PolicyArrays, block: int) -> bool:
    """Whether a write behind this block is the next chunk of the request that wrote it."""
    link, row, state = policy.links[block], policy.tree.blocks[block], policy.states[0]
    if link.place == UNKNOWN or link.phase != _WRITTEN or row.num_children:
        return False
    return bool(age_of(state, link.stamp) <= _repeat_ticks(state, i64(row.queue)))


@subroutine
def _note_gap(link: Row, age_bin: int) -> None:
    weight = min(_GAP_MEMORY_USES, i64(link.num_uses)) if link.gap_bin else 1
    link.gap_bin = (link.gap_bin * (weight - 1) + age_bin + weight // 2) // weight


@subroutine
def _count_use(link: Row) -> None:
    link.num_uses = min(MAX_USES, link.num_uses + 1)
    link.is_fresh = 0


@subroutine
def _begin_wait(links: Records, state: Row, block: int, size: int, place: np.int64) -> None:
    link = links[block]
    link.stamp = state.now
    link.kind = kind_of(i64(link.num_uses), i64(link.gap_bin), size, link.is_fresh != 0)
    state.waiting[0, link.kind] += 1
    insert(links, state, block, place, np.bool_(True))


@subroutine
def journal(blocks: Records, state: Row, chain: Int32Array, is_write: bool) -> bool:
    """Returns whether the chain has a block, and so got an entry."""
    deepest = num_blocks = 0
    for block in chain:
        if block:
            deepest, num_blocks = i64(block), num_blocks + 1
    if deepest:
        use = state.journal[state.num_journaled % JOURNAL_ENTRIES]
        use.key, use.instance = blocks[deepest].key, blocks[deepest].instance
        use.num_blocks, use.is_write, use.num_uses = num_blocks, is_write, 0
        state.num_journaled += 1
    return deepest != 0


@kernel
def load(policy: PolicyArrays, loaded: Int32Array) -> None:
    """These blocks were found in a pool, oldest first. Nothing is known of their use."""
    blocks, links, state, size = policy.tree.blocks, policy.links, policy.states[0], size_step(np.int64(0))
    for block in loaded:
        if block and links[block].place == UNKNOWN:
            admit(links, state, blocks[block], i64(block))
            links[block].num_uses = 1
            _begin_wait(links, state, i64(block), size, RECENT)


@kernel
def look_up(policy: PolicyArrays, chain: Int32Array) -> None:
    """A query hit these blocks, in request order."""
    blocks, links, state, size = policy.tree.blocks, policy.links, policy.states[0], size_step(np.int64(LOOKED_UP))
    journal(blocks, state, chain, np.bool_(False))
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
        detach(links, state, block)
        _begin_wait(links, state, block, size, PROMISED)
    state.num_returns += is_return


@kernel
def write(policy: PolicyArrays, chain: Int32Array) -> None:
    """A write named these blocks of one queue, in request order. Some may be new to the policy."""
    blocks, links, state, history = policy.tree.blocks, policy.links, policy.states[0], policy.history
    journal(blocks, state, chain, np.bool_(True))
    # With a literal for the queue, every callee would be compiled twice.
    queue, deepest, num_added = int(np.int64(-1)), 0, 0
    for block in chain:
        if block:
            queue, deepest = i64(blocks[block].queue), i64(block)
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
            _begin_wait(links, state, block, size, RECENT)
    mark_time(state, queue, num_added)
    end_protection(links, state, i64(links[deepest].shard), 2 * len(chain) + _EXTRA_MOVES_PER_WRITE)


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
            admit(links, state, blocks[block], block)
            age_bin = recall(history, state, hash_of(blocks[block]), link)
            is_hit = age_bin >= 0
            if not is_hit and next_known:
                # The history's sample missed it, but it was there whenever the blocks after it were.
                link.num_uses, link.gap_bin = links[next_known].num_uses, links[next_known].gap_bin
            link.is_fresh = link.num_uses == 0
        else:
            is_hit = link.phase == _WRITTEN and age_of(state, link.stamp) > repeat_ticks
            age_bin = end_wait(state, link.stamp, link.kind, np.int64(1), is_hit)
            detach(links, state, block)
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
