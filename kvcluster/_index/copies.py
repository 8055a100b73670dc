"""Parts that are in several pools.

A copy has a new generation, so that a late report about the original does not drop it. It keeps the time of the write,
by which trims select, and by which it is known as the original's *twin*, also after a failover. Of twins, the newest
is the block's own and the others are *spare*. All are ordinary parts, so removals, trims, eviction and a pool's loss
need not know of copies.

So a move is only a copy whose original nobody reads. Each pool lists its spare parts by when its own node last read
them, and the idle ones are the first to go when it needs room.
"""

import numpy as np

from kvcluster._core.kernels import i64, subroutine
from kvcluster._core.records import NO_POOL
from kvcluster._index.table import MAX_SPARE_PARTS, Table, charge, next_mark, part_bytes, round_up
from kvcluster._index.tree import add_holds, set_home

# A block whose reader has changed this often is shared among nodes, and not one conversation's.
SHARED_READER_CHANGES = 4
# A copy is idle once this share of its pool has been written anew without a read. All may fill this share of the pool.
_IDLE_DIVISOR, _SHARE_DIVISOR = 4, 32
_NEVER_READ = -(1 << 62)


@subroutine
def _unlink(table: Table, part: int) -> None:
    link = table.copies[part]
    if link.warmer:
        table.copies[link.warmer].colder, table.copies[link.colder].warmer = link.colder, link.warmer
        link.warmer = 0


@subroutine
def list_copy(table: Table, part: int, is_read: bool) -> None:
    """Put a serving, spare part at the warm end of its pool's list, or at the cold end."""
    _unlink(table, part)
    link, pool = table.copies[part], i64(table.parts[part].pool)
    link.read_at_bytes = table.pools[pool].placed_bytes if is_read else _NEVER_READ
    link.colder = table.copies[-1 - pool].colder if is_read else -1 - pool
    link.warmer = table.copies[link.colder].warmer
    table.copies[link.colder].warmer = table.copies[link.warmer].colder = part


@subroutine
def expendable_copy(table: Table, pool: int, is_any: bool) -> int:
    """The pool's coldest copy if it is idle or over their share, or with `is_any` in any case. Else 0."""
    space, part = table.pools[pool], i64(table.copies[-1 - pool].warmer)
    if part < 0:
        return 0
    is_idle = (space.placed_bytes - table.copies[part].read_at_bytes) > space.limit_bytes // _IDLE_DIVISOR
    return part if is_any or is_idle or space.spare_bytes > space.limit_bytes // _SHARE_DIVISOR else 0


@subroutine
def set_spare(table: Table, block: int, part: int, is_spare: bool) -> None:
    """The part must have been placed."""
    listed, owner = table.parts[part], table.tree.blocks[block]
    change = int(is_spare) - int(listed.is_spare)
    listed.is_spare = is_spare
    num_bytes, space = part_bytes(table, i64(owner.instance), i64(listed.spec)), table.pools[listed.pool]
    charge(table, block, -change * num_bytes)
    space.spare_bytes += change * round_up(num_bytes, space.granule_bytes)
    space.num_spare_parts += change
    table.totals[0].num_spare_parts += change
    table.totals[0].num_parts -= change
    table.copies[part].block = block
    if not is_spare:
        _unlink(table, part)


@subroutine
def _has_newer_twin(table: Table, newest: int, part: int) -> bool:
    """`newest` is the first serving part of the same spec. Others lie between only if the spec was written twice."""
    listed = table.parts[part]
    while newest != part:
        other = table.parts[newest]
        is_same = other.spec == listed.spec and other.created_us == listed.created_us
        if is_same and other.is_serving and other.pool != listed.pool:
            return True
        newest = i64(other.next)
    return False


@subroutine
def settle(table: Table, block: int) -> None:
    """After a change of a block's parts, find how many specs it serves, which parts are spare, and its home."""
    owner, mark, num_specs, home = table.tree.blocks[block], next_mark(table), 0, int(np.int64(NO_POOL))
    part, is_copying = i64(owner.first_part), False
    while part:
        listed, is_spare = table.parts[part], False
        if listed.is_serving and table.marks[listed.spec] != mark:
            table.marks[listed.spec], table.marked_parts[listed.spec] = mark, part
            num_specs += 1
        elif listed.is_serving:
            has_room = listed.is_spare or table.totals[0].num_spare_parts < MAX_SPARE_PARTS
            is_spare = has_room and _has_newer_twin(table, i64(table.marked_parts[listed.spec]), part)
        else:
            is_spare = listed.is_spare
            is_copying |= is_spare
        if is_spare != listed.is_spare:
            set_spare(table, block, part, is_spare)
            if is_spare:
                list_copy(table, part, owner.num_reader_changes >= SHARED_READER_CHANGES)
        if home == NO_POOL and not is_spare:
            home = i64(listed.pool)
        part = i64(listed.next)
    owner.num_serving_specs = num_specs
    # A copy that is under way takes the place of an original that has gone, and then holds its block as a write does.
    part = i64(owner.first_part) if is_copying else 0
    while part:
        listed = table.parts[part]
        if listed.is_spare and not listed.is_serving and table.marks[listed.spec] != mark:
            set_spare(table, block, part, np.bool_(False))
            add_holds(table.tree, block, i64(1))
            home = i64(listed.pool) if home == NO_POOL else home
        part = i64(listed.next)
    if home != NO_POOL and home != owner.home:
        set_home(table.tree, block, home)
