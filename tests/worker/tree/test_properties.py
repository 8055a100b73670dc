"""Random histories of the core, with copies that end late, out of order, in failure or never."""

import random
from collections import Counter

import pytest

from kvcluster.worker._tree import OutOfBlocksError
from kvcluster.worker._tree.nodes import CPU, GPU, SWAP2CPU, SWAP2GPU, TRANSITIONS
from kvcluster.worker._tree.tiers import Tiers
from tests.worker.tree.machine import Machine, keys_of

NUM_SEEDS = 120
NUM_STEPS = 250


class History(Machine):
    def __init__(self, seed, policy, seen):
        self.random = random.Random(seed)
        super().__init__(self.random.randint(3, 12), self.random.randint(0, 10), policy, self.random.randint(2, 3))
        self.seen = seen
        self.running, self.storing, self.pinned, self.hung = {}, [], [], set()

    def letters(self):
        return "".join(self.random.choices("ab", [3, 1], k=self.random.randint(0, 5)))

    def some(self, items):
        items = list(items)
        return [self.random.choice(items)] if items else []

    def ready(self):
        return self.some(claim for claim in self.running if claim.is_ready)

    def waiting(self):
        return self.some(claim for claim in self.running if not claim.is_ready)

    def state(self):
        fields = ("status", "ref_count", "hit_count", "last_used", "device_block", "host_block", "copy")
        return self.free(), {node.id: [getattr(node, name) for name in fields] for node in self.nodes()}

    def step_admit(self):
        letters, before = self.letters(), self.state()
        cached = {node.key: node.status for node in self.nodes()}
        found = [cached[key] for key in keys_of(letters) if key in cached]
        try:
            claim = self.admit(letters, self.random.randint(0, 1))
        except OutOfBlocksError:
            self.seen["refusal"] += 1
            assert self.state() == before
        else:
            assert len(claim.path) == len(found)
            assert len(claim.host_depths) == found.count(CPU) + found.count(SWAP2GPU)
            self.running[claim] = letters

    def step_compute(self):
        for claim in self.ready():
            self.compute(claim, self.running[claim][: self.random.randint(2, 7)])
            self.seen["duplicate"] += len(claim.duplicates)

    def step_grow(self):
        for claim in self.ready():
            if self.core.num_available:
                self.core.resize(claim, claim.num_blocks + 1)
                self.running[claim] += "a"

    def step_shorten(self):
        for claim in self.ready():
            if not claim.duplicates:
                self.core.shorten(claim, self.random.randint(0, len(claim.path)))

    def step_release(self):
        for claim in self.ready():
            if self.random.random() < 0.7:
                self.compute(claim, self.running[claim])
            del self.running[claim]
            self.core.release(claim, keeps_path=(is_stored := self.random.random() < 0.2))
            self.storing += [claim] * is_stored

    def step_stored(self):
        for claim in self.some(self.storing):
            self.storing.remove(claim)
            self.core.drop_path(claim)

    def step_time_out(self):
        for claim in self.waiting():
            self.core.stop_waiting(claim)
            self.seen["timeout"] += 1

    def step_abort(self):
        for claim in self.waiting():
            del self.running[claim]
            self.core.abort(claim)

    def step_pin(self):
        for claim in self.ready():
            self.pinned.append(keys_of(self.running[claim]))
            self.core.pin(self.pinned[-1], claim)

    def step_unpin(self):
        for keys in self.some(self.pinned):
            self.pinned.remove(keys)
            self.core.unpin(keys)

    def step_evict(self):
        """The victim is the first of all candidates, as a search of the whole tree finds them."""
        candidates = [
            node
            for node in self.nodes()
            if node.status is GPU
            and not (node.ref_count or node.pin_count or any(child.status is GPU for child in node.children.values()))
        ]
        expected = sorted(candidates, key=lambda node: (node.last_used, -node.depth, node.id))[:1]
        assert self.core.evict(1) == expected
        self.core.evict(self.random.randint(0, 3))

    def step_start(self):
        for copy in self.tiers.take_copies(self.random.choice([SWAP2CPU, SWAP2GPU]), self.random.randint(1, 4)):
            if self.random.random() < 0.04:
                self.hung.add(copy)

    def step_end(self):
        for copy in self.some(copy for copy in self.tiers.running.values() if copy not in self.hung):
            self.seen["stale" if copy.node.copy is not copy else "current"] += 1
            self.end(copy, has_succeeded=self.random.random() > 0.07)

    def run(self):
        weights = {"admit": 8, "compute": 3, "grow": 1, "shorten": 1, "release": 8, "stored": 3, "time_out": 1}
        weights |= {"abort": 0.5, "pin": 0.5, "unpin": 2, "evict": 3, "start": 8, "end": self.random.choice([4, 16])}
        for name in self.random.choices(list(weights), list(weights.values()), k=NUM_STEPS):
            getattr(self, f"step_{name}")()
            for copy in self.tiers.running.values():
                self.memories(copy)[0][copy.target] = "torn"
            self.check()
        self.wind_down()

    def wind_down(self):
        """Nothing has leaked: once all is over, one request can have the whole device."""
        for claim in list(self.running):
            self.core.release(claim)
        for claim in self.storing:
            self.core.drop_path(claim)
        for keys in self.pinned:
            self.core.unpin(keys)
        self.end_all()
        assert self.serve("x" * len(self.device)) == (0, 0)


@pytest.mark.parametrize("policy", ["write_back", "write_through", "write_through_selective"])
def test_invariants_hold_in_any_history(policy, monkeypatch):
    seen, move = Counter(), Tiers._move

    def counted_move(tiers, node, status):
        seen[node.status, status] += 1
        move(tiers, node, status)

    monkeypatch.setattr(Tiers, "_move", counted_move)
    for seed in range(NUM_SEEDS):
        try:
            History(seed, policy, seen).run()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    by_swap_out = {step for step in TRANSITIONS if SWAP2CPU in step}
    expected = TRANSITIONS - ({(GPU, CPU)} if policy == "write_back" else by_swap_out)
    assert set(+seen) == expected | {"refusal", "duplicate", "timeout", "stale", "current"}


@pytest.mark.parametrize("policy", ["write_back", "write_through"])
def test_every_admitted_request_gets_its_blocks_once_the_copies_end(policy):
    for seed in range(NUM_SEEDS):
        history = History(seed, policy, Counter())
        for _ in range(10):
            for _ in range(4):
                history.step_admit()
                history.step_start()
            while history.start_copies() or history.tiers.running:
                history.end(history.random.choice(list(history.tiers.running.values())))
            assert all(claim.is_ready for claim in history.running), f"seed {seed}"
            while history.running:
                history.step_release()
            while history.storing:
                history.step_stored()
