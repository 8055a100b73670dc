"""What only a standby's index does: it drops what the pools have freed, and its policy follows the leader's."""

import numpy as np

from kvcluster._core.kernels import i64, kernel, reserve
from kvcluster._core.records import CHANGE
from kvcluster._core.types import Int32Array, Records
from kvcluster._index.eviction.declines import replay_decline
from kvcluster._index.eviction.forecast import advance
from kvcluster._index.eviction.state import JOURNAL_ENTRIES, STATE, USE, PolicyArrays
from kvcluster._index.eviction.uses import look_up, write
from kvcluster._index.eviction.waits import bin_of
from kvcluster._index.table import Table
from kvcluster._index.tree import find

_TABLES = ["mean_chain_blocks", "num_returns", "has_learned", "has_evicted", "num_worth_bins"]
_TABLES += ["worth", "hits", "time_waited"]
LEARNED = np.dtype([(name, STATE[name]) for name in ("now", *_TABLES)], align=True)
# A write's share of the learning costs about as much as so many blocks.
_BLOCKS_PER_WRITE = 256


def uses_since(states: Records, number: int) -> tuple[Records, int]:
    """The uses that the journal still has from that number on, up to the ring's end, and the number after them."""
    num_journaled = int(states["num_journaled"][0])
    number = min(max(number, num_journaled - JOURNAL_ENTRIES, 0), num_journaled)
    uses = states["journal"][0, number % JOURNAL_ENTRIES :][: num_journaled - number]
    return uses, number + len(uses)


@kernel
def mark_freed(table: Table, pool: int, changes: Records, instances: Int32Array) -> Int32Array:
    """Give the parts that a pool has freed a generation of -1, by which `drop` can select them. Returns their blocks.

    Other parts of the same write may still be in the pool.
    """
    blocks = np.empty(len(changes), np.int32)
    for index in range(len(changes)):
        change = changes[index]
        blocks[index] = find(table.tree, i64(instances[index]), change.key)
        part = i64(table.tree.blocks[blocks[index]].first_part)
        while part:
            listed = table.parts[part]
            if listed.generation == change.generation and listed.pool == pool and listed.slot == change.slot:
                listed.generation = -1
            part = i64(listed.next)
    return blocks


@kernel
def replay(policy: PolicyArrays, uses: Records, start: int, chain: Int32Array, max_blocks: int) -> int:
    """Apply the uses from `start` on whose deepest block is live, and set their `num_blocks` to 0.

    It stops after about `max_blocks`, and returns where to go on. `chain` is scratch space for the longest use.
    """
    blocks = policy.tree.blocks
    for index in range(start, len(uses)):
        if max_blocks <= 0:
            return index
        use, first = uses[index], len(chain)
        if use.num_uses and use.num_blocks:
            replay_decline(policy, use)
            advance(policy.states)
            use.num_blocks, max_blocks = 0, max_blocks - _BLOCKS_PER_WRITE
        block = find(policy.tree, i64(use.instance), use.key)
        while blocks[block].num_bytes and first > max(0, len(chain) - use.num_blocks):
            first -= 1
            chain[first], block = block, i64(blocks[block].parent)
        max_blocks -= 1 + len(chain) - first
        if first == len(chain):
            continue
        use.num_blocks = 0
        if use.is_write:
            write(policy, chain[first:])
            advance(policy.states)
            max_blocks -= _BLOCKS_PER_WRITE
        else:
            look_up(policy, chain[first:])
    return len(uses)


def learned_by(states: Records) -> Records:
    """One `LEARNED`, or none if the policy has nothing to tell."""
    learned = np.zeros(int(bool(states["is_adaptive"][0] and states["now"][0])), LEARNED)
    for name in ("now", *_TABLES):
        learned[name] = states[name]
    return learned


def take_over_learned(states: Records, learned: Records) -> None:
    if not len(learned) or not states["is_adaptive"][0]:
        return
    for name in _TABLES:
        states[name] = learned[name]
    if not states["now"][0]:
        # The tables reach as far as the clock has run. Blocks that have been loaded already are taken to be that old.
        _set_clock(states, int(learned["now"][0]))
    states["next_step"], states["faded_at"] = 0, states["now"]


@kernel
def _set_clock(states: Records, now: int) -> None:
    state = states[0]
    state.now, oldest_bin = now, bin_of(now, now)
    for kind in range(state.waiting.shape[1]):
        num_waiting = state.waiting[0, kind]
        state.waiting[0, kind] = 0
        state.waiting[oldest_bin, kind] = num_waiting
    for queue in range(len(state.queues)):
        for mark in range(len(state.queues[queue].marks)):
            state.queues[queue].marks[mark] = now


def compile_following(table: Table, policy: PolicyArrays) -> None:
    """Compiling on first use would stall heartbeats for seconds."""
    no_blocks = np.zeros(0, np.int32)
    mark_freed(table, 0, np.zeros(0, CHANGE), no_blocks)
    replay(policy, np.zeros(0, USE), 0, no_blocks, 0)
    _set_clock(reserve(1, STATE), 0)
