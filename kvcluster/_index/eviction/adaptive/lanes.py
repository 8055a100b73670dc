"""Each queue's blocks, in circular lists that run from cold to warm.

A block that is used enters the RECENT lane, or after a look-up the PROMISED lane, and both are evicted from last.
From there it moves on to the lane of its kind, in which age alone decides worth. Until the policy has learned, all
blocks stay in RECENT, which is then plain LRU. As in LRU, a block that may not go yet is parked outside the lanes.
"""

import numpy as np

from kvcluster._core.kernels import i64, reserve, subroutine
from kvcluster._core.limits import MAX_GROUPS
from kvcluster._core.types import Records
from kvcluster._index.eviction.adaptive.kinds import NUM_KINDS
from kvcluster._index.eviction.adaptive.state import NUM_MARKS, Row
from kvcluster._index.eviction.adaptive.waits import age_of

# Where a block is. DETACHED lasts only within a call.
UNKNOWN, DETACHED, PARKED, BY_KIND, RECENT, PROMISED = (np.int64(place) for place in range(6))
RECENT_LANE, PROMISED_LANE = NUM_KINDS, NUM_KINDS + 1
_NUM_LANES = NUM_KINDS + 2

# Row `block` is a block's link, and the negative rows head the lanes.
_LINK = np.dtype(
    [
        ("warmer", "i4"),
        ("colder", "i4"),
        ("stamp", "u4"),
        ("kind", "u2"),
        ("place", "u1"),
        ("num_uses", "u1"),
        # A running mean of the age at which it was used again.
        ("gap_bin", "u1"),
        # How far the request that last used it has come: see `uses`.
        ("phase", "u1"),
        # Whether that request was the first to name it, and whether the request's chain ended with it.
        ("is_fresh", "u1"),
        ("is_tail", "u1"),
    ],
    align=True,
)
# RECENT keeps the latest write, or up to this share of the queue.
_RECENT_DIVISOR = 32
# A promise holds until the second mark after it, and up to the twelfth while promises are this small a share.
_FIRST_PROMISE_MARK, _LAST_PROMISE_MARK = 1, 11
_PROMISED_DIVISOR = 8


def new_links(num_rows: int) -> Records:
    return reserve(num_rows + MAX_GROUPS * _NUM_LANES, _LINK)


@subroutine
def head_of(queue: int, lane: int) -> int:
    return -1 - queue * _NUM_LANES - lane


@subroutine
def admit(links: Records, state: Row, queue: int, block: int) -> None:
    """Start to track a block, with no past and in no lane."""
    counts = state.queues[queue]
    if not counts.has_lanes:
        counts.has_lanes = 1
        for lane in range(_NUM_LANES):
            head = head_of(queue, lane)
            links[head].warmer = links[head].colder = head
    counts.num_blocks += 1
    state.num_blocks += 1
    link = links[block]
    link.place = DETACHED
    link.num_uses = link.gap_bin = link.phase = link.is_fresh = link.is_tail = 0


@subroutine
def detach(links: Records, counts: Row, block: int) -> None:
    link = links[block]
    if link.place >= BY_KIND:
        links[link.warmer].colder = link.colder
        links[link.colder].warmer = link.warmer
        counts.num_recent -= link.place == RECENT
        counts.num_promised -= link.place == PROMISED
    link.place = DETACHED


@subroutine
def insert(links: Records, state: Row, queue: int, block: int, place: np.int64, is_warmest: bool) -> None:
    """Put a block that is in no lane at one end of one."""
    link, counts = links[block], state.queues[queue]
    link.place = place if state.has_learned else RECENT
    counts.num_recent += link.place == RECENT
    counts.num_promised += link.place == PROMISED
    head = head_of(queue, i64(link.kind) if link.place == BY_KIND else RECENT_LANE + link.place - RECENT)
    link.colder = links[head].colder if is_warmest else head
    link.warmer = links[link.colder].warmer
    links[link.colder].warmer = links[link.warmer].colder = block


@subroutine
def mark_time(state: Row, queue: int, num_added: int) -> None:
    counts = state.queues[queue]
    counts.num_added_since_mark += num_added
    interval = max(1, counts.num_blocks // NUM_MARKS)
    num_new_marks = counts.num_added_since_mark // interval
    counts.num_added_since_mark %= interval
    for mark in range(NUM_MARKS - 1, -1, -1):
        counts.marks[mark] = counts.marks[mark - num_new_marks] if mark >= num_new_marks else state.now


@subroutine
def end_protection(links: Records, state: Row, queue: int, max_blocks: int) -> None:
    """Move up to `max_blocks` blocks from each of RECENT and PROMISED to the lanes of their kinds."""
    counts = state.queues[queue]
    for lane in range(RECENT_LANE, PROMISED_LANE + 1):
        for _ in range(max_blocks):
            block = i64(links[head_of(queue, lane)].warmer)
            if block < 0:
                break
            used_at = state.now - age_of(state, links[block].stamp)
            if lane == RECENT_LANE:
                is_protected = used_at == state.now or counts.num_recent * _RECENT_DIVISOR <= counts.num_blocks
            else:
                are_few = counts.num_promised * _PROMISED_DIVISOR <= counts.num_blocks
                is_protected = used_at >= counts.marks[_LAST_PROMISE_MARK if are_few else _FIRST_PROMISE_MARK]
            if is_protected:
                break
            detach(links, counts, block)
            insert(links, state, queue, block, BY_KIND, np.bool_(True))
