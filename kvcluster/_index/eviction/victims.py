"""Which blocks go."""

import math

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from kvcluster._core.kernels import i64, kernel, subroutine
from kvcluster._core.types import Int32Array, Records
from kvcluster._index.eviction.history import expect, fit_history, hash_of, remember
from kvcluster._index.eviction.kinds import NUM_KINDS
from kvcluster._index.eviction.lanes import (
    BY_KIND,
    PARKED,
    PROMISED_LANE,
    RECENT,
    RECENT_LANE,
    UNKNOWN,
    detach,
    end_protection,
    head_of,
    insert,
    lane_for,
    shard_of,
)
from kvcluster._index.eviction.state import PolicyArrays, Row
from kvcluster._index.eviction.waits import BIN_ENDS, age_of, bin_of, end_wait
from kvcluster._index.tree import Tree, is_evictable, leave_parent

# Bounds on one call's work.
_MAX_VICTIMS = 4096
_MAX_SEARCHES = 64
_MAX_WALK_BLOCKS = 4096
_MAX_UNPROTECTED_BLOCKS = 1024
# Divided by any age, this is still above any learned worth.
_PROTECTED_WORTH = 2.0**50


@subroutine
def _learned_worth(state: Row, link: Row) -> float:
    age_bin = min(bin_of(state.now, age_of(state, link.stamp)), state.num_worth_bins - 1)
    return float(state.worth[age_bin, link.kind])


@subroutine
def _protected_worth(state: Row, link: Row) -> float:
    """Like a learned worth, it is in proportion to the hits that are expected per tick. For LRU that is 1 / age."""
    return _PROTECTED_WORTH / (age_of(state, link.stamp) + 1)


@kernel
def _next_victim(links: Records, states: Records, shard: int) -> tuple[int, float]:
    """The block to evict from, towards the warm end, and its worth. The block is 0 if the lanes are empty."""
    state = states[0]
    end_protection(links, state, shard, np.int64(_MAX_UNPROTECTED_BLOCKS))
    chosen, least, oldest, is_warmest = 0, math.inf, -1, False
    used_lanes = state.shards[shard].used_lanes
    for word in range(len(used_lanes)):
        bits = used_lanes[word]
        while bits:
            bit = bits & -bits
            bits, lane = bits ^ bit, 64 * word + i64(trailing_zeros(bit))
            head = links[head_of(shard, lane)]
            if head.warmer < 0:
                used_lanes[word] ^= bit
            elif lane < NUM_KINDS:
                # Worth rises with age and then falls, so a lane's least is at one of its ends.
                worth, age = _learned_worth(state, links[head.warmer]), age_of(state, links[head.warmer].stamp)
                if worth < least or (worth == least and age > oldest):
                    chosen, least, oldest, is_warmest = i64(head.warmer), worth, age, False
                worth = _learned_worth(state, links[head.colder])
                if worth < least:
                    chosen, least, oldest, is_warmest = i64(head.colder), worth, -1, True
    # The warmest block is the front of its chain, and a chain goes from its end.
    for _ in range(_MAX_WALK_BLOCKS if is_warmest else 0):
        colder = i64(links[chosen].colder)
        if colder < 0 or links[colder].stamp != links[chosen].stamp:
            break
        chosen = colder
    for lane in range(RECENT_LANE, RECENT_LANE if chosen else PROMISED_LANE + 1):
        block = i64(links[head_of(shard, lane)].warmer)
        if block > 0 and _protected_worth(state, links[block]) < least:
            chosen, least = block, _protected_worth(state, links[block])
    return chosen, least


@subroutine
def worth_in(policy: PolicyArrays, queue: int, pool: int, num_ticks: int) -> float:
    """What the shard's next victim is worth, or infinity. The answer may be used again for so many ticks."""
    state, shard = policy.states[0], shard_of(queue, pool)
    counts = state.shards[shard]
    if not counts.num_blocks:
        return math.inf
    if state.now >= counts.worth_until:
        counts.worth = _next_victim(policy.links, policy.states, shard)[1]
        counts.worth_until = state.now + num_ticks if state.has_learned else 0
    return float(counts.worth)


@kernel
def bytes_worth_less(policy: PolicyArrays, queue: int, pool: int, block: int, max_bytes: int, num_ticks: int) -> int:
    """How much of a shard is worth no more than this block, up to about `max_bytes`. Protected blocks do not count."""
    links, state, shard = policy.links, policy.states[0], shard_of(queue, pool)
    max_worth = _learned_worth(state, links[block])
    if max_bytes <= 0 or worth_in(policy, queue, pool, num_ticks) > max_worth:
        return 0
    used_lanes, num_bytes, num_blocks = state.shards[shard].used_lanes, 0, 0
    for word in range(len(used_lanes)):
        bits = used_lanes[word]
        while bits:
            bit = bits & -bits
            bits, lane = bits ^ bit, 64 * word + i64(trailing_zeros(bit))
            head = links[head_of(shard, lane)]
            # From the cold end, and unless that has covered the lane, from the warm one.
            for is_from_warm_end in range(2 * (lane < NUM_KINDS)):
                other = i64(head.colder if is_from_warm_end else head.warmer)
                while other > 0 and _learned_worth(state, links[other]) <= max_worth:
                    num_bytes, num_blocks = num_bytes + policy.tree.blocks[other].num_bytes, num_blocks + 1
                    if num_bytes >= max_bytes or num_blocks == _MAX_WALK_BLOCKS:
                        return max_bytes
                    other = i64(links[other].colder if is_from_warm_end else links[other].warmer)
                if other < 0:
                    break
    return num_bytes


@kernel
def prospect(policy: PolicyArrays, block: int) -> float:
    """What a block that was just used will be worth once it is no longer protected. LRU goes by its usual gap."""
    state, link = policy.states[0], policy.links[block]
    if state.has_learned:
        return _learned_worth(state, link)
    return _PROTECTED_WORTH / float(BIN_ENDS[link.gap_bin])


@kernel
def heat(policy: PolicyArrays, chosen: Int32Array) -> NDArray[np.float64]:
    """How much each of these live blocks is worth keeping."""
    state, worths = policy.states[0], np.empty(len(chosen), np.float64)
    for index in range(len(chosen)):
        link = policy.links[chosen[index]]
        is_protected = link.place >= RECENT or not state.has_learned
        worths[index] = _protected_worth(state, link) if is_protected else _learned_worth(state, link)
    return worths


@subroutine
def _depart(tree: Tree, links: Records, state: Row, block: int) -> None:
    if links[block].place != UNKNOWN:
        detach(links, state, block)
        links[block].place = UNKNOWN
        state.shards[links[block].shard].num_blocks -= 1
        state.queues[tree.blocks[block].queue].num_blocks -= 1
        state.num_blocks -= 1
    parent = leave_parent(tree, block)
    if links[parent].place == PARKED and is_evictable(tree.blocks, parent):
        insert(links, state, parent, BY_KIND, np.bool_(False))


@kernel
def evict(
    policy: PolicyArrays, queue: int, pool: int, num_bytes: int, num_blocks: int, max_worth: float, is_move: bool
) -> Int32Array:
    """Choose a shard's victims until both amounts are reached, and call `leave_parent` for each.

    It stops early at a block that is worth more than `max_worth`, and to bound its time. With `is_move`, the victims
    are to leave only the pool, so they may have children, and they fit in `num_bytes`. They are parked until `release`.
    """
    tree, links, state, history = policy.tree, policy.links, policy.states[0], policy.history
    blocks, shard, victims = tree.blocks, shard_of(queue, pool), np.empty(_MAX_VICTIMS, np.int32)
    state.has_evicted |= not is_move
    state.shards[shard].worth_until = 0
    fit_history(state)
    num_victims = num_searches = block = stamp = 0
    while (num_bytes > 0 or num_victims < num_blocks) and num_victims < len(victims):
        # What one request left in a lane is all worth the same, and needs one search.
        if block <= 0 or links[block].stamp != stamp or not state.has_learned:
            num_searches += state.has_learned
            block, worth = _next_victim(links, policy.states, shard)
            if not block or worth > max_worth or (num_victims and num_searches > _MAX_SEARCHES):
                break
            stamp = i64(links[block].stamp)
        if is_move and blocks[block].num_bytes > num_bytes:
            break
        following = i64(links[block].warmer)
        is_victim = blocks[block].num_holds == 0 and (is_move or blocks[block].num_children == 0)
        if is_victim:
            victims[num_victims] = block
            num_victims += 1
            num_bytes -= blocks[block].num_bytes
        if is_victim and not is_move:
            expect(history, state, hash_of(blocks[block]))
            _depart(tree, links, state, block)
        else:
            detach(links, state, block)
            links[block].place = PARKED
        block = following
    for position in range(0 if is_move else num_victims):
        _end_stay(policy, i64(victims[position]), np.bool_(True))
    return victims[:num_victims]


@subroutine
def _end_stay(policy: PolicyArrays, block: int, is_evicted: bool) -> None:
    state, link = policy.states[0], policy.links[block]
    if is_evicted and state.is_adaptive:
        remember(policy.history, state, hash_of(policy.tree.blocks[block]), link)
    else:
        end_wait(state, link.stamp, link.kind, np.int64(1), np.bool_(False))


@kernel
def release(policy: PolicyArrays, released: Int32Array) -> None:
    """These blocks may have become evictable, or have another home. They come in request order."""
    blocks, links, state = policy.tree.blocks, policy.links, policy.states[0]
    for position in range(len(released) - 1, -1, -1):
        block = i64(released[position])
        link, shard = links[block], shard_of(i64(blocks[block].queue), i64(blocks[block].home))
        if link.place != UNKNOWN and link.shard != shard:
            place = max(BY_KIND, np.int64(link.place))
            detach(links, state, block)
            state.shards[link.shard].num_blocks -= 1
            state.shards[shard].num_blocks += 1
            link.shard = shard
            # Its true place in the lane would take a search, so it goes to the end that is nearer in age.
            head, age = links[head_of(shard, lane_for(state, link, place))], age_of(state, link.stamp)
            ends = age_of(state, links[head.warmer].stamp) + age_of(state, links[head.colder].stamp)
            insert(links, state, block, place, 2 * age <= ends)
        elif link.place == PARKED and is_evictable(blocks, block):
            # It may have been passed over while it was still being written, and its writer expects to find it.
            insert(links, state, block, RECENT, state.has_learned != 0)


@kernel
def forget(policy: PolicyArrays, departing: Int32Array, are_evicted: bool) -> None:
    """These distinct blocks are going, though this policy did not choose them. Calls `leave_parent` for each."""
    state = policy.states[0]
    if are_evicted and len(departing):
        state.has_evicted = 1
        fit_history(state)
    for block in departing:
        if policy.links[block].place != UNKNOWN:
            _end_stay(policy, i64(block), are_evicted)
        _depart(policy.tree, policy.links, state, i64(block))
