"""Which blocks of a write may be declined, and what is remembered of those that were.

A write's *new part* is what follows the last key that the tree knows, whether as a cached block, a part that another
rank writes, a pin or the parent of a cached block. It is taken or declined whole. Declined blocks count as evicted at
once, so the history follows them, and the policy learns what they would have earned.

One request is several writes, and only the first is judged. Of a write that was taken, the tree tells the others. Of
one that was declined, a small table keeps the first key for the other ranks, and the last for the next chunk.
"""

import numpy as np

from kvcluster._core.kernels import flag, i64, kernel, subroutine
from kvcluster._core.types import BoolArray, Int32Array, Int64Array
from kvcluster._index.eviction.history import claim, hash_key
from kvcluster._index.eviction.lanes import mark_time
from kvcluster._index.eviction.state import DECLINE_ENTRIES, JOURNAL_ENTRIES, NUM_SPEC_LANES, PolicyArrays, Row
from kvcluster._index.eviction.uses import is_being_extended, journal
from kvcluster._index.eviction.waits import tick
from kvcluster._index.tree import find, find_all

# What is known of a new part before it is listed: it is taken, its worth decides, it lies behind a declined chunk, or
# it has been declined for another rank.
TAKEN, UNDECIDED, BEHIND_DECLINED, DECLINED_BEFORE = range(4)
_BUCKET_ENTRIES = 8
_MAX_OWED = 255


@subroutine
def _slot_of(state: Row, hashed: np.uint64) -> int:
    """The key's slot, or else the oldest of its bucket."""
    chosen = first = i64(hashed >> np.uint64(32)) % (DECLINE_ENTRIES // _BUCKET_ENTRIES) * _BUCKET_ENTRIES
    for slot in range(first, first + _BUCKET_ENTRIES):
        if state.declines[slot].hash == hashed:
            return slot
        if state.declines[slot].number < state.declines[chosen].number:
            chosen = slot
    return chosen


@subroutine
def _is_listed(state: Row, hashed: np.uint64) -> bool:
    entry = state.declines[_slot_of(state, hashed)]
    return bool(entry.number > 0 and entry.hash == hashed)


@subroutine
def _is_owed(state: Row, hashed: np.uint64, specs: BoolArray) -> bool:
    """A request writes each spec once, so a spec that comes again belongs to a new request."""
    is_owed, num_owed = _is_listed(state, hashed), state.declines[_slot_of(state, hashed)].num_owed
    for spec in range(len(specs)):
        is_owed &= not specs[spec] or num_owed[spec % NUM_SPEC_LANES] > 0
    return is_owed


@kernel
def find_new_part(
    policy: PolicyArrays, instance: int, keys: Int64Array, start: int, stop: int, specs: BoolArray
) -> tuple[int, int]:
    """Where the new part of `keys[start:stop]` begins, and what is known of it. Call it before the keys are listed."""
    tree, state = policy.tree, policy.states[0]
    if not state.has_learned:
        return stop, TAKEN
    known, first = find_all(tree, instance, keys[start:stop]), stop
    while first > start and not known[first - 1 - start]:
        first -= 1
    if first == stop:
        return stop, TAKEN
    if _is_owed(state, hash_key(instance, keys[first]), specs):
        return first, DECLINED_BEFORE
    if not first:
        return first, UNDECIDED
    parent = find(tree, instance, keys[first - 1])
    if not parent and _is_listed(state, hash_key(instance, keys[first - 1])):
        return first, BEHIND_DECLINED
    return first, TAKEN if is_being_extended(policy, parent) else UNDECIDED


@subroutine
def is_worth_taking(missing_bytes: int, cheap_bytes: int) -> bool:
    """Whether at least half of what must be evicted for a new part is *cheap*: worth no more than that part is."""
    return 2 * cheap_bytes >= missing_bytes


@subroutine
def _list(state: Row, hashed: np.uint64) -> int:
    slot = _slot_of(state, hashed)
    entry = state.declines[slot]
    for lane in range(NUM_SPEC_LANES if entry.hash != hashed else 0):
        entry.num_owed[lane] = 0
    state.num_declines += 1
    entry.hash, entry.number = hashed, state.num_declines
    return int(slot)


@kernel
def note_decline(policy: PolicyArrays, instance: int, declined: Int64Array, specs: BoolArray) -> None:
    """A write of these specs of these keys was declined."""
    state, first = policy.states[0], hash_key(instance, declined[0])
    is_new_request = not _is_owed(state, first, specs)
    num_owed, is_own = state.declines[_list(state, first)].num_owed, np.zeros(NUM_SPEC_LANES, np.bool_)
    for spec in range(len(specs)):
        is_own[spec % NUM_SPEC_LANES] |= specs[spec]
    for lane in range(min(len(specs), NUM_SPEC_LANES)):
        num_owed[lane] = min(_MAX_OWED, i64(num_owed[lane]) + i64(is_new_request) - i64(is_own[lane]))
    _list(state, hash_key(instance, declined[-1]))


@subroutine
def note_taken(policy: PolicyArrays, instance: int, first_key: int) -> None:
    """Ranks that have yet to come for an earlier request will find the blocks, and so never settle what they owe."""
    state, hashed = policy.states[0], hash_key(instance, first_key)
    if _is_listed(state, hashed):
        entry = state.declines[_slot_of(state, hashed)]
        entry.hash = entry.number = 0


@kernel
def journal_decline(policy: PolicyArrays, kept: Int32Array, tail: int, num_declined: int) -> None:
    """Correct the journal's entry for the latest write, before its declined blocks are forgotten."""
    blocks, state = policy.tree.blocks, policy.states[0]
    state.num_journaled -= 1
    has_ticked = journal(blocks, state, kept, flag(True))
    use = state.journal[state.num_journaled % JOURNAL_ENTRIES]
    use.key, use.instance = blocks[tail].key, blocks[tail].instance
    use.num_blocks, use.is_write = num_declined, not has_ticked
    use.num_uses, use.gap_bin = policy.links[tail].num_uses, policy.links[tail].gap_bin
    state.num_journaled += 1


@subroutine
def replay_decline(policy: PolicyArrays, use: Row) -> None:
    """Keep a standby's clock in step, and let it know the past of a declined chain, should that be taken later.

    It has only the last key, so it counts no waits or hits for the chain.
    """
    state, history, hashed = policy.states[0], policy.history, hash_key(i64(use.instance), i64(use.key))
    if use.is_write:
        tick(state)
    mark_time(state, i64(use.queue), i64(use.num_blocks))
    entry = history[claim(history, state, hashed)]
    entry.weight, entry.stamp, entry.kind, entry.is_tail = 0, state.now, 0, 1
    entry.num_uses, entry.gap_bin = use.num_uses, use.gap_bin
