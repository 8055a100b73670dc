"""The real index and balancer over pools that hold no bytes. A copy takes as long as a few requests do."""

from collections import Counter
from types import SimpleNamespace

import numpy as np

from kvcluster._core.definition import InstanceDefinition
from kvcluster._core.limits import MAX_POOLS
from kvcluster._core.records import NO_POOL
from kvcluster._core.types import QueryType
from kvcluster._index.table import FIRST_QUEUE_USAGE
from kvcluster._index.write_rules import NEEDS_ANY_LOCATION, NEEDS_EACH_SPEC, NO_SPEC_SET
from kvcluster._manager.consensus.state import Group, Instance, State
from kvcluster._manager.index import Index, WriteRequest
from kvcluster._manager.placement.balancer import Balancer
from kvcluster._manager.pools.connections import Phase
from kvcluster._manager.serving.allocation import allocate
from kvcluster._manager.tasks import Tasks
from kvcluster._protocol.drain_messages import COPIED, Copied

PART_BYTES = 64
NOTHING_SKIPPED = np.zeros(0, np.bool_)


class Pool:
    phase, is_closed = Phase.SERVING, False

    def __init__(self, number):
        self.number, self.pool_id = number, str(number)


class Fleet:
    """There is an instance for each group in `quotas`, of the same name. Sizes are in blocks with every spec."""

    def __init__(
        self, pool_blocks, policy="lru", num_specs=1, quotas=None, copy_requests=4, windows=None, max_parts=1 << 21
    ):
        self.block_bytes, self.num_specs, self.copy_requests = num_specs * PART_BYTES, num_specs, copy_requests
        self.index = index = Index(policy, max_parts)
        self.counts, self.time_s = Counter(), 0.0
        index.begin_term(1, on_evicted=lambda _, keys: self.counts.update(evicted=len(keys)))
        specs, quotas = [(str(spec), PART_BYTES) for spec in range(num_specs)], quotas or {"": None}
        groups = {name: Group(quota_bytes=blocks and blocks * self.block_bytes) for name, blocks in quotas.items()}
        instances = {
            name: Instance(uid, InstanceDefinition(name, name, 1, specs, {}, [], 0, tuple((windows or {}).items())))
            for uid, name in enumerate(groups, 1)
        }
        index.catalog.update(State(run_id="", groups=groups, instances=instances))
        self.by_number = {number: Pool(number) for number in range(len(pool_blocks))}
        for number, num_blocks in enumerate(pool_blocks):
            index.open_pool(number, PART_BYTES)
            index.set_limit(number, int(num_blocks * self.block_bytes))
        self.tasks = Tasks(SimpleNamespace(now_s=lambda: self.time_s, wall_s=lambda: self.time_s))
        self.balancer = Balancer(index, self, SimpleNamespace(is_valid=lambda: True), self.tasks)

    # What the balancer asks of the pools.

    def flush(self, rows, entries):
        pass

    def copy(self, source, rows, target, copies):
        due = self.counts["requests"] + self.copy_requests
        yield lambda: self.counts["requests"] >= due
        return Copied(call_id=0, outcomes=bytearray([COPIED]) * len(rows), problem="")

    def commit(self, pools, rows):
        yield None
        return rows[:0]

    # What engines do.

    def find(self, keys, node=NO_POOL, group="", is_use=True):
        """The rows of the leading hits."""
        index, number = self.index, self.index.catalog.named(group).number
        keys, prefix_match = np.asarray(keys, np.int64), int(QueryType.QT_PREFIX_MATCH)
        chain, _ = index.match(number, keys, prefix_match, NOTHING_SKIPPED, self.num_specs)
        if is_use:
            index.note_uses(chain)
        return index.locate(chain, NOTHING_SKIPPED, np.arange(self.num_specs, dtype=np.int32), node)

    def pools_of(self, keys, node=NO_POOL, group=""):
        return self.find(keys, node, group, is_use=False)["pool"][:: self.num_specs].tolist()

    def begin(
        self, keys, node, offset=0, group="", specs=None, is_all_or_none=False, avoided=(), ends=(), may_decline=False
    ):
        spec_sets, set_of_key = np.zeros((1, self.num_specs), np.bool_), np.zeros(len(keys), np.int32)
        spec_sets[0, slice(None) if specs is None else specs], set_of_key[:offset] = True, NO_SPEC_SET
        rule = NEEDS_ANY_LOCATION if is_all_or_none else NEEDS_EACH_SPEC
        is_avoided = np.isin(np.arange(MAX_POOLS), avoided) if avoided else np.zeros(MAX_POOLS, np.bool_)
        keys = np.asarray(keys, np.int64)
        request = WriteRequest(
            keys,
            spec_sets,
            set_of_key,
            rule,
            node,
            not is_all_or_none,
            is_avoided,
            np.array(ends, np.int64),
            may_decline,
        )
        self.time_s += 1e-3
        task = allocate(self.index, self.index.catalog.named(group), request, self.time_s, self.flush, lambda: None)
        try:
            while True:
                next(task)
                self.counts["pauses"] += 1
        except StopIteration as done:
            return done.value

    def put(self, keys, node, offset=0, group="", **options):
        allocation = self.begin(keys, node, offset, group, **options)
        self.index.serve(self.index.catalog.named(group), allocation.rows)
        self.counts.update(written=len(allocation.rows) // self.num_specs, declined=allocation.last.num_declined)
        self.step()
        return allocation

    def serve(self, keys, node, group="", may_decline=True):
        """A request reads its hits, and writes the rest."""
        rows = self.find(keys, node, group)
        num_hits = len(rows) // self.num_specs
        self.counts.update(hits=num_hits, local=int((rows["pool"] == node).sum()) // self.num_specs)
        if num_hits < len(keys):
            self.put(keys, node, num_hits, group, may_decline=may_decline)
        else:
            self.step()
        return num_hits

    def step(self, num_requests=1):
        for _ in range(num_requests):
            self.counts["requests"] += 1
            self.balancer.work()
            while self.tasks.work():
                pass

    def lose(self, pool):
        self.by_number[pool].phase = Phase.CLOSED
        list(self.index.close_pool(pool))

    def check(self):
        """Recount from the lists of parts all that the table keeps running totals of."""
        table = self.index.table
        blocks, parts, tree_totals = table.tree.blocks, table.parts, table.tree.totals[0]
        used, spare, owned, held, held_at, held_children = (Counter() for _ in range(6))
        live = np.flatnonzero(blocks["instance"][: tree_totals["num_rows"]]).tolist()
        for block in live:
            row, listed = blocks[block], parts[list(self.index.parts_of(block))]
            own = listed[~listed["is_spare"]]
            assert row["num_bytes"] == len(own) * PART_BYTES
            assert len(set(own["spec"])) == len(own), "a spec has two parts that count"
            assert row["num_serving_specs"] == own["is_serving"].sum()
            assert len({*zip(listed["spec"], listed["pool"], strict=True)}) == len(listed), "twins share a pool"
            assert not len(own) or row["home"] in own["pool"]
            used.update(listed["pool"].tolist())
            spare.update(listed["pool"][listed["is_spare"]].tolist())
            owned[row["queue"]] += len(own)
            if row["num_holds"]:
                held[row["queue"]] += len(own)
                held_at[row["home"]] += len(own)
                held_children[row["parent"]] += 1
        assert all(blocks["num_holds"][block] >= count for block, count in held_children.items() if block)
        for pool in self.by_number:
            space = table.pools[pool]
            assert (space["used_bytes"], space["spare_bytes"]) == (used[pool] * PART_BYTES, spare[pool] * PART_BYTES)
            assert space["used_bytes"] <= space["limit_bytes"]
            assert tree_totals["held_bytes_by_home"][pool] == held_at[pool] * PART_BYTES
        for group in self.index.catalog.groups.values():
            assert table.usage["used_bytes"][FIRST_QUEUE_USAGE + group.queue] == owned[group.queue] * PART_BYTES
            assert tree_totals["held_bytes_by_queue"][group.queue] == held[group.queue] * PART_BYTES


def sticky(chains, fleet, num_engines, may_decline=True):
    """Serve each conversation on one node, and a new one on the least loaded. A turn continues an earlier one."""
    load, homes = np.zeros(num_engines), {}
    for keys in chains:
        node = homes[keys[-1]] = next((homes[key] for key in keys[::-1] if key in homes), int(load.argmin()))
        load *= 0.995
        load[node] += len(keys) - fleet.serve(keys, node, may_decline=may_decline)
    return homes
