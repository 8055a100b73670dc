"""Which blocks go."""

import math

import numpy as np
from numpy.typing import NDArray

from kvcluster._core.kernels import i64, kernel, subroutine
from kvcluster._core.types import Int32Array, Records
from kvcluster._index.eviction.adaptive.history import expect, fit_history, hash_of, remember
from kvcluster._index.eviction.adaptive.kinds import NUM_KINDS
from kvcluster._index.eviction.adaptive.lanes import (
    BY_KIND,
    PARKED,
    PROMISED_LANE,
    RECENT,
    RECENT_LANE,
    UNKNOWN,
    detach,
    head_of,
    insert,
)
from kvcluster._index.eviction.adaptive.state import Row
from kvcluster._index.eviction.adaptive.waits import age_of, bin_of, end_wait
from kvcluster._index.tree import is_evictable, leave_parent

# Bounds on one call's work, once it has a victim to return.
_MAX_SEARCHES = 64
_MAX_WALK_BLOCKS = 4096
# Above any worth, and still exact after an age is subtracted.
_PROTECTED_WORTH = 2.0**50


@subroutine
def _worth_of(state: Row, link: Row) -> float:
    age_bin = min(bin_of(state.now, age_of(state, link.stamp)), state.num_worth_bins - 1)
    return float(state.worth[age_bin, link.kind])


@kernel
def next_victim(links: Records, states: Records, queue: int) -> tuple[int, float]:
    """The block to evict from, towards the warm end, and its worth. The block is 0 if the lanes are empty."""
    state = states[0]
    chosen, least, oldest, is_warmest = 0, math.inf, -1, False
    if not state.queues[queue].has_lanes:
        return chosen, least
    # Worth rises with age and then falls, so a lane's least is at one of its ends.
    for lane in range(NUM_KINDS if state.has_learned else 0):
        head = links[head_of(queue, lane)]
        if head.warmer > 0:
            worth, age = _worth_of(state, links[head.warmer]), age_of(state, links[head.warmer].stamp)
            if worth < least or (worth == least and age > oldest):
                chosen, least, oldest, is_warmest = i64(head.warmer), worth, age, False
            worth = _worth_of(state, links[head.colder])
            if worth < least:
                chosen, least, oldest, is_warmest = i64(head.colder), worth, -1, True
    # The warmest block is the front of its chain, and a chain goes from its end.
    for _ in range(_MAX_WALK_BLOCKS if is_warmest else 0):
        colder = i64(links[chosen].colder)
        if colder < 0 or links[colder].stamp != links[chosen].stamp:
            break
        chosen = colder
    for lane in range(RECENT_LANE, RECENT_LANE if chosen else PROMISED_LANE + 1):
        block = i64(links[head_of(queue, lane)].warmer)
        if block > 0 and _PROTECTED_WORTH - age_of(state, links[block].stamp) < least:
            chosen, least = block, _PROTECTED_WORTH - age_of(state, links[block].stamp)
    return chosen, least


@kernel
def heat(links: Records, states: Records, chosen: Int32Array) -> NDArray[np.float64]:
    state, worths = states[0], np.empty(len(chosen), np.float64)
    for index in range(len(chosen)):
        link = links[chosen[index]]
        is_protected = link.place >= RECENT or not state.has_learned
        worths[index] = _PROTECTED_WORTH - age_of(state, link.stamp) if is_protected else _worth_of(state, link)
    return worths


@subroutine
def _depart(blocks: Records, links: Records, state: Row, block: int) -> None:
    queue = i64(blocks[block].queue)
    if links[block].place != UNKNOWN:
        detach(links, state.queues[queue], block)
        links[block].place = UNKNOWN
        state.queues[queue].num_blocks -= 1
        state.num_blocks -= 1
    parent = leave_parent(blocks, block)
    if links[parent].place == PARKED and is_evictable(blocks, parent):
        insert(links, state, queue, parent, BY_KIND, np.bool_(False))


@kernel
def evict(
    blocks: Records,
    links: Records,
    states: Records,
    history: Records,
    queue: int,
    num_bytes: int,
    num_blocks: int,
    victims: Int32Array,
) -> int:
    state = states[0]
    state.has_evicted = 1
    fit_history(state)
    num_victims = num_searches = block = stamp = 0
    while (num_bytes > 0 or num_victims < num_blocks) and num_victims < len(victims):
        if not state.has_learned:
            block = i64(links[head_of(queue, np.int64(RECENT_LANE))].warmer)
        elif block <= 0 or links[block].stamp != stamp:
            # What one request left in a lane is all worth the same, and needs one search.
            num_searches += 1
            block = 0 if num_victims and num_searches > _MAX_SEARCHES else next_victim(links, states, queue)[0]
            stamp = i64(links[block].stamp)
        if block <= 0:
            break
        following = i64(links[block].warmer)
        if is_evictable(blocks, block):
            victims[num_victims] = block
            num_victims += 1
            num_bytes -= blocks[block].num_bytes
            expect(history, state, hash_of(blocks[block]))
            _depart(blocks, links, state, block)
        else:
            detach(links, state.queues[queue], block)
            links[block].place = PARKED
        block = following
    for position in range(num_victims):
        remember(history, state, hash_of(blocks[victims[position]]), links[victims[position]])
    return num_victims


@kernel
def release(blocks: Records, links: Records, states: Records, released: Int32Array) -> None:
    state = states[0]
    for block in released:
        if links[block].place == PARKED and is_evictable(blocks, i64(block)):
            # It may have been passed over while it was still being written, and its writer expects to find it.
            insert(links, state, i64(blocks[block].queue), i64(block), RECENT, state.has_learned != 0)


@kernel
def forget(blocks: Records, links: Records, states: Records, departing: Int32Array) -> None:
    state = states[0]
    for block in departing:
        if links[block].place != UNKNOWN:
            end_wait(state, links[block].stamp, links[block].kind, np.int64(1), np.bool_(False))
        _depart(blocks, links, state, i64(block))
