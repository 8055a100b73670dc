"""What a change of the state costs beside a small registry and a large one, counted in bytes and in lines run."""

import gc
import sys
from collections import Counter

import numpy as np
import pytest
from msgspec.structs import astuple

from kvcluster import Config
from kvcluster._client.instances import define_instance
from kvcluster._manager.consensus import state_log, state_store
from kvcluster._manager.consensus.changes import at_once, decode_saved
from kvcluster._manager.consensus.state import State
from kvcluster._manager.pools import state_copies
from kvcluster._manager.serving import pins
from kvcluster._pool.disk.state_copy import SavedCopy
from kvcluster._protocol import admin_messages as a
from kvcluster._protocol import messages as m
from tests.harness import MODEL, DictStore
from tests.manager.rig import Client, Ledger, Rig, over_the_wire


@pytest.fixture
def work(monkeypatch):
    """Counts the bytes that go to the GCS and to pools, and gives each pool a real copy of the state."""
    counts, put, obey = Counter(), DictStore.put_if_absent, Ledger._obey

    def counted_put(store, key, value):
        counts["bytes"] += len(value)
        return put(store, key, value)

    def counted_obey(pool, order):
        if type(order) is m.SaveState:
            counts["bytes"] += len(order.data)
            counts["snapshots"] += order.is_first
            vars(pool).setdefault("copy", SavedCopy(b"")).on_order(order)
        elif type(order) is a.Access:
            counts["bytes"] += 8 * sum(map(len, order.uids_by_claim.values()))
        reply = obey(pool, order)
        if type(reply) is m.PoolInfo and hasattr(pool, "copy"):
            reply.saved_state = pool.copy.describe()
        return reply

    monkeypatch.setattr(DictStore, "put_if_absent", counted_put)
    monkeypatch.setattr(Ledger, "_obey", counted_obey)
    monkeypatch.setattr(Ledger, "close", lambda _: None)
    return counts


class Leader(Rig):
    def __init__(self):
        disk = {"disk_path": "/unused", "disk_bytes": 1 << 30, "cold_start_wait_s": 0.1}
        super().__init__(Config(num_managers=1, policy="lru", max_blocks=1 << 16, **disk), [1 << 24])
        self.store = self.manager._election.store

    def add(self, name, keys=(1, 2, 3)):
        uid = self.ask(m.Register(definition=define_instance("default", name, 1, {"kv": 64}, MODEL))).uid
        assert type(self.pin(uid, keys)) is m.Done
        return uid

    def pin(self, uid, keys, ttl_s=600.0):
        return self.ask(m.Pin(uid=uid, keys=np.array(keys, np.int64).tobytes(), ttl_s=ttl_s))

    def fill(self, count):
        for number in range(len(self.manager.state.instances), count):
            self.add(f"{number:04}")
            if not number % 10:
                self.advance(0.2)

    def saved_state(self):
        return at_once(decode_saved(b"".join(self.pools[0].copy._pieces)))


def cost_of(work, action):
    def trace(*_):
        work["lines"] += 1
        return trace

    work.clear()
    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(earlier)
    return work.copy()


def test_a_registration_and_a_pin_cost_no_more_beside_many(work, monkeypatch):
    monkeypatch.setattr(state_store, "MAX_RECORDS", 8)
    leader, costs = Leader(), []
    for count in (100, 300):
        leader.fill(count)
        leader.advance(0.2)
        costs.append(cost_of(work, lambda count=count: leader.add(f"beside {count}")))
    assert costs[1]["bytes"] < 1.05 * costs[0]["bytes"] < 2000
    assert costs[1]["lines"] < 1.05 * costs[0]["lines"]


def test_a_full_collection_does_not_walk_an_instances_specs(work):
    leader, specs = Leader(), {f"{spec:03}": 64 for spec in range(100)}
    definition = define_instance("default", "wide", 1, specs, MODEL, {spec: [spec] for spec in specs})
    uid = leader.ask(m.Register(definition=definition)).uid
    assert type(leader.ask(m.Query(uid=uid, keys=bytes(8), query_type=2, specs=[0]))) is m.Located
    # A collection lets go of one level of nested tuples.
    for _ in range(3):
        gc.collect()
    listed = leader.manager.term.index.catalog.by_uid[uid]
    walked = filter(gc.is_tracked, (*vars(listed).values(), *astuple(listed.definition)))
    assert [each for each in walked if len(gc.get_referents(each)) >= len(specs)] == []


def test_an_election_stores_and_sends_only_itself(work):
    leader = Leader()
    leader.fill(200)
    work.clear()
    epoch, election = leader.manager.state.epoch, leader.manager._election
    election.learn_of_epoch(epoch + 1)
    for _ in range(60):
        leader.advance(0.05)
    assert leader.saved_state() == leader.manager.state and leader.saved_state().epoch > epoch
    assert work["bytes"] - 8 * 200 < 500 and not work["snapshots"]


def test_snapshots_bound_the_log_and_the_journals(work, monkeypatch):
    monkeypatch.setattr(state_store, "MAX_RECORDS", 16)
    monkeypatch.setattr(state_copies, "MIN_BUDGET_BYTES", 0)
    monkeypatch.setattr(state_copies, "_CHUNK_BYTES", 1000)
    leader = Leader()
    leader.fill(60)
    uid, gcs = leader.add("busy"), leader.store._gcs
    work.clear()
    for step in range(400):
        leader.pin(uid, range(step, step + 50), ttl_s=1.0)
        leader.advance(0.1)
        assert len(gcs.keys("state/")) <= 2 * 16 or step < 10
    state = leader.manager.state
    assert leader.saved_state() == state == state_log.read_newer(gcs, state_log.Head(State(run_id="", groups={}))).state
    assert 1 < work["snapshots"] < 20 and sum(map(len, leader.pools[0].copy._pieces)) < 100_000
    assert len(state.pins) < 60 + 15


def test_many_pinned_keys_are_held_and_let_go_in_slices(work, monkeypatch):
    monkeypatch.setattr(pins, "_SLICE_KEYS", 64)
    leader = Leader()
    uid, holds, client = leader.add("one", [-1]), leader.manager.term.index.table.tree.blocks["num_holds"], Client()

    def steps_of_holds():
        steps = [int(holds[:2000].sum())]
        while leader.pending or leader.manager.work():
            if leader.pending:
                leader.pending.popleft()()
            steps.append(int(holds[:2000].sum()))
        return np.diff(steps)

    leader.manager.on_message(client, over_the_wire(m.Pin(uid=uid, keys=np.arange(1000).tobytes(), ttl_s=0.5)))
    steps = steps_of_holds()
    assert (steps.sum(), steps.max(), list(client.replies)) == (1000, 64, [m.Done(epoch=1)])
    leader.time_s += 0.5
    leader.manager.on_tick()
    assert steps_of_holds().min() == -64 and holds[:2000].sum() == 1
