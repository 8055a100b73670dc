"""The leader against a model, under any order of writes, queries, removals, pins, quota changes and time."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from kvcluster import Config, GroupConfig, QueryType, Status
from kvcluster._client.instances import define_instance
from kvcluster._core.records import ROW
from kvcluster._protocol import messages as m
from tests.harness import MODEL
from tests.manager.model import Model, Part
from tests.manager.rig import Client, Rig

SPEC_BYTES = {"plain": [64], "hybrid": [64, 128], "limited": [64], "wide": [64, 64]}
GROUP_OF = {"plain": "default", "hybrid": "default", "limited": "one", "wide": "two"}
SPEC_GROUPS = {"first": [0], "last": [1], "both": [0, 1]}
LARGEST_BLOCK_BYTES = 192
MAX_PARTS = 16

INSTANCES = st.sampled_from(list(SPEC_BYTES))
# Runs, as prompts give, and any keys at all, which make repeats and would-be cycles.
KEYS = st.builds(lambda start, length: list(range(start, start + length)), st.integers(0, 20), st.integers(1, 9))
KEYS |= st.lists(st.integers(0, 7), min_size=1, max_size=6)
FLAGS = st.lists(st.booleans(), min_size=9, max_size=9)
LIFETIMES_S = st.sampled_from([1.5, 3.5, 1000.0])


@dataclass
class OpenWrite:
    write_id: str
    instance: str
    parts: list
    deadline_s: float
    owner: Client | None


class Machine(RuleBasedStateMachine):
    def __init__(self, policy):
        super().__init__()
        self.policy, self.model, self.ids = policy, Model(GROUP_OF), itertools.count(1)
        self.quotas, self.uids, self.writes, self.rig = {"default": None, "one": 384, "two": 512}, {}, [], None

    @initialize(pool_bytes=st.sampled_from([[768], [512, 640], [256, 448, 320], [4096]]))
    def start(self, pool_bytes):
        groups = {name: GroupConfig.model_construct(quota_bytes=quota) for name, quota in self.quotas.items()}
        self.rig = Rig(Config(num_managers=1, policy=self.policy, groups=groups, max_blocks=MAX_PARTS), pool_bytes)
        self.capacity_bytes = sum(pool_bytes)
        for instance in SPEC_BYTES:
            self.register(instance)

    def register(self, instance):
        specs = {str(spec): num_bytes for spec, num_bytes in enumerate(SPEC_BYTES[instance])}
        groups = {name: [*map(str, members)] for name, members in SPEC_GROUPS.items() if members[-1] < len(specs)}
        definition = define_instance(GROUP_OF[instance], instance, 1, specs, MODEL, groups)
        self.uids[instance] = self.rig.ask(m.Register(definition=definition)).uid

    def about(self, instance, keys):
        return {"uid": self.uids[instance], "keys": np.array(keys, np.int64).tobytes()}

    def do(self, request):
        assert type(self.rig.ask(request)) is m.Done

    def explain_evictions(self, writer=None, new_parts=()):
        """Take what the pools have lost out of the model, if the rules allow it. Returns the groups that lost any."""
        stored = {part[:2] for pool in self.rig.pools for part in pool.parts.values()}
        gone = {p.block for p in self.model.parts() if (self.uids[p.block[0]], p.block[1]) not in stored}
        gone -= {part.block for part in new_parts}
        for group, quota in self.quotas.items():
            floor_bytes = 0 if group == writer else quota if quota is not None else 0 if writer else float("inf")
            victims = gone.intersection(self.model.names_in(group))
            self.model.evict(group, victims, floor_bytes, is_lru=self.policy == "lru" and len(self.rig.pools) == 1)
        return {GROUP_OF[instance] for instance, _ in gone}

    def write(self, instance, keys, choose_specs, ttl_s, finish, **options):
        self.rig.time_s += 1 / 1024
        model, names, new_parts = self.model, [(instance, key) for key in keys], []
        for position, name in enumerate(names):
            location = object()
            for spec in choose_specs(position, model.parts(name)):
                new_parts.append(Part(name, position, spec, SPEC_BYTES[instance][spec], self.rig.time_s, location))
                model.add(new_parts[-1])
            if position:
                model.link(name, names[position - 1])
        model.touch(names)

        write_id, node, owner = str(next(self.ids)), str(keys[0] % 4), Client() if "specs" in options else None
        start = m.StartWrite if owner is None else m.StartPut
        request = start(**self.about(instance, keys), write_id=write_id, timeout_s=ttl_s, node_id=node, **options)
        reply = self.rig.ask(request, owner)
        group, quota = GROUP_OF[instance], self.quotas[GROUP_OF[instance]]
        is_over_quota = quota is not None and model.used_bytes(group) > quota
        is_within_limits = len(model.parts()) <= MAX_PARTS and not is_over_quota
        is_tight = self.is_tight(group, names, whole_bytes=sum(SPEC_BYTES[instance]) if owner else 0)
        is_index_full = len(model.parts()) > MAX_PARTS
        losers = self.explain_evictions(group, new_parts)
        if losers and is_within_limits:
            # Each pool may be left with a gap, and the last victim may have held each spec twice.
            free_bytes = self.capacity_bytes - sum(part.num_bytes for part in model.parts())
            # A rank also makes room for the other ranks' parts.
            free_bytes -= len(new_parts) * LARGEST_BLOCK_BYTES if owner else 0
            assert free_bytes < (len(self.rig.pools) + 2) * LARGEST_BLOCK_BYTES, "evicted more than it needed"
        rows = np.frombuffer(b"" if type(reply) is m.Failure else reply.rows, ROW)
        placed, unplaced = new_parts[: len(rows)], new_parts[len(rows) :]
        assert rows[["position", "spec"]].tolist() == [(part.position, part.spec) for part in placed]
        assert {part.position for part in placed}.isdisjoint(part.position for part in unplaced)
        assert (type(reply) is m.Failure) == bool(unplaced and owner is None)
        assert is_tight or is_index_full or not unplaced, "refused a write that eviction had room for"
        assert not losers or is_index_full or type(reply) is not m.Failure, "evicted for a write that it refused"
        if group in losers and quota is not None and not is_over_quota and len(self.rig.pools) == 1:
            for other, share in self.quotas.items():
                assert other == group or model.used_bytes(other) <= (share or 0) or not model.evictable(other)
        model.drop(unplaced)
        for part, generation in zip(placed, rows["generation"].tolist(), strict=True):
            part.generation = generation
        if placed:
            self.writes.append(OpenWrite(write_id, instance, placed, self.rig.time_s + ttl_s, owner))
            if finish:
                self.finish(-1, [True] * 9)

    def is_tight(self, group, names, whole_bytes):
        """Whether these blocks, beside all that must stay, exceed the quota or come within the pools' gaps."""
        model, kept = self.model, dict.fromkeys(self.quotas, 0)
        for name in model.held() | (model.blocks.keys() & set(names)):
            num_bytes = sum(part.num_bytes for part in model.parts(name))
            kept[GROUP_OF[name[0]]] += max(num_bytes, whole_bytes if name in names else 0)
        if self.quotas[group] is not None and kept[group] > self.quotas[group]:
            return True
        for other, quota in self.quotas.items():
            if other != group:
                kept[other] = max(kept[other], min(quota or 0, model.used_bytes(other)))
        gap_bytes = 0 if len(self.rig.pools) == 1 else len(self.rig.pools) * LARGEST_BLOCK_BYTES
        return sum(kept.values()) + gap_bytes > self.capacity_bytes

    @rule(instance=INSTANCES, keys=KEYS, ttl_s=LIFETIMES_S, finish=st.integers(0, 3))
    def write_as_a_stub(self, instance, keys, ttl_s, finish):
        self.write(instance, keys, lambda _, parts: [] if parts else range(len(SPEC_BYTES[instance])), ttl_s, finish)

    @rule(instance=INSTANCES, start=st.integers(0, 30), length=st.integers(2, 6))
    def write_a_prompt(self, instance, start, length):
        self.write_as_a_stub(instance, [100 * start + depth for depth in range(length)], 1000.0, True)

    @rule(keys=KEYS, groups=st.lists(st.sampled_from(list(SPEC_GROUPS)), min_size=9, max_size=9), finish=st.booleans())
    def write_spec_groups(self, keys, groups, finish):
        def choose_specs(position, parts):
            wanted = SPEC_GROUPS[groups[position]]
            locations = [{each.spec for each in parts if each.generation == part.generation} for part in parts]
            return [] if any(specs >= set(wanted) for specs in locations) else wanted

        self.write("hybrid", keys, choose_specs, 3.5, finish, spec_groups=groups[: len(keys)])

    @rule(
        instance=INSTANCES,
        keys=KEYS,
        offset=st.integers(0, 2),
        ranks=st.sampled_from(list(SPEC_GROUPS.values())),
        finish=st.integers(0, 3),
    )
    def write_as_a_cache(self, instance, keys, offset, ranks, finish):
        specs = ranks if len(SPEC_BYTES[instance]) > 1 else [0]

        def choose_specs(position, parts):
            return sorted(set(specs) - {part.spec for part in parts}) if position >= offset else []

        self.write(instance, keys, choose_specs, 3.5, finish, specs=specs, offset=offset)

    @precondition(lambda self: self.writes)
    @rule(which=st.integers(0, 9), success=FLAGS)
    def finish(self, which, success):
        write = self.writes.pop(which % len(self.writes))
        is_written = dict(zip(sorted({part.position for part in write.parts}), success, strict=False))
        finish = m.FinishWrite if write.owner is None else m.FinishPut
        self.do(
            finish(
                instance_id=write.instance,
                write_id=write.write_id,
                success=bytes(is_written.values()),
                call_id=next(self.ids),
            )
        )
        for part in write.parts:
            part.is_serving = True
        self.model.drop(part for part in write.parts if not is_written[part.position])

    @precondition(lambda self: any(write.owner is not None for write in self.writes))
    @rule()
    def lose_a_cache(self):
        write = next(write for write in self.writes if write.owner is not None)
        self.rig.manager.on_close(write.owner, False)
        self.rig.settle()
        self.writes.remove(write)
        self.model.drop(write.parts)

    @rule(
        instance=INSTANCES, keys=KEYS, kind=st.integers(1, 3), mask=FLAGS, size=st.integers(1, 3), whole=st.booleans()
    )
    def query(self, instance, keys, kind, mask, size, whole):
        specs, size = list(range(len(SPEC_BYTES[instance]))), min(size, len(keys))
        served = [self.model.serving_specs((instance, key)) for key in keys]
        used = hits = [at for at, found in enumerate(served) if (found == specs if whole else found)]
        if kind == QueryType.QT_PREFIX_MATCH:
            stop = next((at for at in range(len(keys)) if at not in hits and not mask[at]), len(keys))
            used = [at for at in hits if at < stop]
            hits = [at for at in used if not mask[at]]
        elif kind == QueryType.QT_REVERSE_ROLL_SW_MATCH:
            runs = [range(at, at + size) for at in hits if set(range(at, at + size)) <= set(hits)]
            used = hits = runs[-1] if runs else []
        reply = self.rig.ask(
            m.Query(
                **self.about(instance, keys),
                query_type=kind,
                mask=bytes(mask),
                window=size,
                needs_every_spec=whole,
                specs=specs,
            )
        )
        rows = np.frombuffer(reply.rows, ROW)
        assert reply.count == len(hits)
        assert rows[["position", "spec"]].tolist() == [(at, spec) for at in hits for spec in served[at]]
        ledgers = {pool.number: self.rig.dial(pool.address) for pool in reply.pools}
        for key, generation, _, slot, num_bytes, spec, pool in rows.tolist():
            assert ledgers[pool].parts[slot] == (self.uids[instance], key, spec, generation, num_bytes)
            assert any(p.is_serving and p.generation == generation for p in self.model.parts((instance, key)))
        self.model.touch([(instance, keys[at]) for at in used])

    @precondition(lambda self: self.model.blocks)
    @rule(which=st.integers(0, 15), kind=st.integers(1, 3), num_new=st.integers(0, 5), is_pinned=st.booleans())
    def reuse_a_prompt_and_write_another(self, which, kind, num_new, is_pinned):
        """Random keys seldom hit, and a look-up shows only in the evictions after it."""
        name, keys = list(self.model.blocks)[which % len(self.model.blocks)], []
        instance = name[0]
        while name in self.model.blocks and len(keys) < 9:
            keys.insert(0, name[1])
            name = self.model.blocks[name].parent
        self.query(instance, keys, kind, [False] * 9, 2, False)
        if is_pinned:
            self.pin(instance, keys[:1], 1.5)
        for _ in range(num_new):
            self.write_as_a_stub(instance, [-next(self.ids)], 1000.0, True)

    @rule(instance=INSTANCES, keys=KEYS, keep=FLAGS)
    def remove(self, instance, keys, keep):
        self.do(m.Remove(**self.about(instance, keys), mask=bytes(keep), call_id=next(self.ids)))
        self.model.drop(
            p for key, kept in zip(keys, keep, strict=False) if not kept for p in self.model.parts((instance, key))
        )

    @rule(instance=INSTANCES, age_s=st.sampled_from([0.0015, 0.0045, 2.5, 900]))
    def trim(self, instance, age_s):
        begin_s = self.rig.time_s - age_s
        self.do(m.Trim(instance_id=instance, begin_us=int(begin_s * 1e6), call_id=next(self.ids)))
        self.model.drop(part for part in self.model.parts() if part.block[0] == instance and part.created_s >= begin_s)

    @precondition(lambda self: self.model.parts())
    @rule(which=st.integers(0, 15), staleness=st.sampled_from([0, 1 << 40]))
    def report_a_failed_read(self, which, staleness):
        bad = (parts := self.model.parts())[which % len(parts)]
        rows = np.array([(bad.block[1], bad.generation - staleness, 0, 0, 0, 0, 0)] * 2, ROW)
        self.do(m.ReportBad(uid=self.uids[bad.block[0]], rows=rows.tobytes()))
        self.model.drop(part for part in parts if part.is_serving and part.generation == bad.generation - staleness)

    @rule(instance=INSTANCES, keys=KEYS, ttl_s=LIFETIMES_S | st.just(0.0))
    def pin(self, instance, keys, ttl_s):
        pins = {name: pin for name, pin in self.model.pins.items() if name != (instance, keys[-1])}
        if ttl_s:
            pins[instance, keys[-1]] = {(instance, key) for key in keys}, self.rig.time_s + ttl_s
        pinned, group = pinned_bytes(pins), GROUP_OF[instance]
        claims = [pinned[other] if quota is None else quota for other, quota in self.quotas.items() if other != group]
        room_bytes = self.capacity_bytes - sum(claims) if self.quotas[group] is None else self.quotas[group]
        fits = not ttl_s or pinned[group] <= min(room_bytes, self.capacity_bytes)
        assert type(self.rig.ask(m.Pin(**self.about(instance, keys), ttl_s=ttl_s))) is (m.Done if fits else m.Failure)
        if fits:
            self.model.pins = pins

    @rule(group=st.sampled_from(["one", "two"]), quota=st.sampled_from([None, 0, 200, 384, 640]))
    def set_quota(self, group, quota):
        self.quotas[group] = quota
        self.do(m.SetGroup(name=group, quota_bytes=quota, key_hash="sha256"))
        self.check_reclaimed()

    @rule(duration_s=st.sampled_from([1.0, 2.0]))
    def wait(self, duration_s):
        self.rig.advance(duration_s)
        now_s = self.rig.time_s
        self.model.pins = {name: pin for name, pin in self.model.pins.items() if pin[1] > now_s}
        for write in [write for write in self.writes if write.deadline_s <= now_s]:
            self.writes.remove(write)
            self.model.drop(write.parts)
        self.check_reclaimed()

    def check_reclaimed(self):
        self.explain_evictions()
        for group, quota in self.quotas.items():
            assert quota is None or self.model.used_bytes(group) <= quota or not self.model.evictable(group)

    @rule(instance=INSTANCES)
    def register_anew(self, instance):
        self.do(m.RemoveInstance(instance_id=instance, call_id=next(self.ids)))
        self.model.drop(part for part in self.model.parts() if part.block[0] == instance)
        self.model.pins = {name: pin for name, pin in self.model.pins.items() if name[0] != instance}
        for write in [write for write in self.writes if write.instance == instance and write.owner is not None]:
            self.rig.manager.on_close(write.owner, False)
        self.writes = [write for write in self.writes if write.instance != instance]
        self.register(instance)

    @invariant()
    def the_pools_and_totals_agree_with_the_model(self):
        parts = self.model.parts()
        expected = [(self.uids[p.block[0]], p.block[1], p.spec, p.generation, p.num_bytes) for p in parts]
        assert sorted(part for pool in self.rig.pools for part in pool.parts.values()) == sorted(expected)
        assert len(parts) <= MAX_PARTS
        status, pinned = Status.model_validate_json(self.rig.ask(m.GetStatus()).json), pinned_bytes(self.model.pins)
        for pool in status.pools:
            ledger = self.rig.dial(pool.address)
            assert (pool.used_bytes, pool.num_blocks) == (ledger.used_bytes, len(ledger.parts))
        for group in status.groups:
            assert (group.used_bytes, group.pinned_bytes) == (self.model.used_bytes(group.name), pinned[group.name])
        for instance in status.instances:
            own = [part for part in parts if part.block[0] == instance.instance_id]
            assert instance.num_blocks == len({part.block for part in own})
            assert instance.used_bytes == sum(part.num_bytes for part in own)

    def teardown(self):
        """In the end everything can be evicted, and leaves no row behind."""
        if self.rig is not None:
            self.rig.advance(2000)
            for group in self.quotas:
                self.do(m.SetGroup(name=group, quota_bytes=0, key_hash="sha256"))
            assert not any(pool.parts for pool in self.rig.pools)
            assert self.rig.manager.term.index.table.tree.totals["num_blocks"][0] == 0


def pinned_bytes(pins):
    totals = dict.fromkeys(GROUP_OF.values(), 0)
    for instance, _ in set().union(*(names for names, _ in pins.values())):
        totals[GROUP_OF[instance]] += sum(SPEC_BYTES[instance])
    return totals


@pytest.mark.parametrize(("policy", "num_examples"), [("lru", 80), ("adaptive", 30)])
def test_the_leader_keeps_to_the_model(policy, num_examples):
    # Shrinking a failure of this machine takes many minutes.
    quick = settings(
        phases=[Phase.generate], derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
    run_state_machine_as_test(
        lambda: Machine(policy), settings=settings(quick, max_examples=num_examples, stateful_step_count=50)
    )
