"""What must be true of the table of a leader that is at rest. All is counted anew from the blocks' lists of parts."""

from collections import Counter, defaultdict, namedtuple

import numpy as np

from kvcluster._core.limits import MAX_SPECS
from kvcluster._index.eviction.lanes import PARKED, shard_of
from kvcluster._index.table import FIRST_QUEUE_USAGE, PART
from kvcluster._index.tree import BLOCK

_Block, _Part = namedtuple("_Block", BLOCK.names), namedtuple("_Part", PART.names)


def _blocks_and_parts(table):
    rows = table.tree.blocks[: table.tree.totals["num_rows"][0]].tolist()
    for number, block in enumerate(map(_Block._make, rows)):
        parts, part = {}, block.first_part
        while part:
            parts[part] = _Part._make(table.parts[part].item())
            part = parts[part].next
        if block.instance:
            yield number, block, parts


def table_problems(index, pins):
    """`pins` are those of the cluster's state that are in force."""
    table, listed = index.table, list(_blocks_and_parts(index.table))
    instances = index.catalog.by_uid
    pins = [pin for pin in pins if pin.uid in instances]
    num_pins = Counter((instances[pin.uid].number, int(key)) for pin in pins for key in np.frombuffer(pin.keys, "<i8"))
    held_children = Counter(block.parent for _, block, _ in listed if block.num_holds)
    sums, spare_in = Counter(), defaultdict(set)
    for number, block, parts in listed:
        if block.num_holds != num_pins[block.instance, block.key] + held_children[number]:
            yield f"key {block.key} has {block.num_holds} holds, which pins do not explain"
        yield from (f"key {block.key} {problem}" for problem in _block_problems(index, number, block, parts.values()))
        own_bytes = 0
        for part_id, part in parts.items():
            num_bytes = int(table.spec_bytes[block.instance * MAX_SPECS + part.spec])
            granule_bytes = int(table.pools["granule_bytes"][part.pool])
            pool_bytes = -(-num_bytes // granule_bytes) * granule_bytes
            sums["used_bytes", part.pool] += pool_bytes
            sums["num_parts", part.pool] += 1
            sums["spare_bytes", part.pool] += part.is_spare * pool_bytes
            sums["num_spare_parts", part.pool] += part.is_spare
            sums["num_spare_parts" if part.is_spare else "num_parts"] += 1
            own_bytes += 0 if part.is_spare else num_bytes
            if part.is_spare:
                spare_in[part.pool].add((part_id, number))
        if block.num_bytes != own_bytes:
            yield f"key {block.key} counts {block.num_bytes} bytes, and has {own_bytes}"
        num_own = sum(not part.is_spare for part in parts.values())
        if table.tree.num_parts[number] != num_own:
            yield f"key {block.key} counts {table.tree.num_parts[number]} parts, and has {num_own}"
        sums["own_parts", block.instance] += num_own
        sums["own_parts", FIRST_QUEUE_USAGE + block.queue] += num_own
        sums["held_parts_by_queue", block.queue] += num_own * bool(block.num_holds)
        sums["usage", block.instance] += own_bytes
        sums["usage", FIRST_QUEUE_USAGE + block.queue] += own_bytes
        sums["held_bytes_by_queue", block.queue] += own_bytes * bool(block.num_holds)
        sums["held_bytes_by_home", block.home] += own_bytes * bool(block.num_holds)
    for pool in range(table.totals["num_pools"][0]):
        if _listed_copies(table, pool) != spare_in[pool]:
            yield f"the list of pool {pool} has the copies {_listed_copies(table, pool)}, not {spare_in[pool]}"
    if +sums != (totals := _running_totals(table)):
        yield f"the running totals are {dict(totals)}, not {dict(+sums)}"


def _block_problems(index, number, block, parts):
    if not all(part.is_serving for part in parts):
        yield "has a part that is being written or copied"
    twins = defaultdict(list)
    for part in parts:
        twins[part.spec, part.created_us].append(part)
    for each in twins.values():
        if [part.is_spare for part in each] != [False] + [True] * (len(each) - 1):
            yield f"has twins of which not just the newest counts: {each}"
        if len({part.pool for part in each}) < len(each):
            yield f"has twins in one pool: {each}"
    if block.num_serving_specs != len({part.spec for part in parts}):
        yield f"counts {block.num_serving_specs} specs"
    if parts:
        link = index.policy.links[number]
        if block.home not in {part.pool for part in parts if not part.is_spare}:
            yield f"has no part of its own in its home, pool {block.home}"
        if link["shard"] != shard_of.py_func(block.queue, block.home):
            yield "would be evicted for room in another pool than its home"
        if link["place"] == PARKED and not block.num_holds and not block.num_children:
            yield "can never be evicted"


def _listed_copies(table, pool):
    found, part = set(), int(table.copies["warmer"][-1 - pool])
    while part > 0 and (entry := (part, int(table.copies["block"][part]))) not in found:
        found.add(entry)
        part = int(table.copies["warmer"][part])
    return found


def _running_totals(table):
    columns = {name: table.pools[name] for name in ("used_bytes", "num_parts", "spare_bytes", "num_spare_parts")}
    columns |= {name: table.tree.totals[name][0] for name in table.tree.totals.dtype.names if name.startswith("held_")}
    columns |= {"usage": table.usage["used_bytes"], "own_parts": table.usage["num_parts"]}
    totals = {(name, int(at)): int(column[at]) for name, column in columns.items() for at in np.flatnonzero(column)}
    return Counter(
        totals | {name: count for name in ("num_parts", "num_spare_parts") if (count := int(table.totals[name][0]))}
    )


def served_specs(index):
    """Each write of each spec that can be read, however many pools have it."""
    listed = _blocks_and_parts(index.table)
    return {
        (block.instance, block.key, part.spec, part.created_us) for _, block, parts in listed for part in parts.values()
    }
