"""The leader at its bounds, and calls that arrive twice."""

import numpy as np
import pytest

from kvcluster import Config, GroupConfig, QueryType
from kvcluster._client.instances import define_instance
from kvcluster._core import limits
from kvcluster._index import removal
from kvcluster._manager.index import Index
from kvcluster._protocol import messages as m
from tests.harness import MODEL
from tests.manager.rig import Client, Rig, over_the_wire


class Leader(Rig):
    """Each group has one instance, of its own name, with blocks of 64 bytes."""

    def __init__(self, max_blocks=1000, **quotas):
        groups = {name: GroupConfig(quota_bytes=quota) for name, quota in quotas.items()}
        super().__init__(Config(num_managers=1, policy="lru", groups=groups, max_blocks=max_blocks), [1 << 20])
        self.uids = {name: self.register(name, name).uid for name in ("default", *groups)}

    def register(self, instance, group="default"):
        return self.ask(m.Register(definition=define_instance(group, instance, 1, {"kv": 64}, MODEL)))

    def about(self, keys, instance="default"):
        return {"uid": self.uids[instance], "keys": np.array(keys, np.int64).tobytes()}

    def start(self, write_id, keys, instance="default", timeout_s=30.0):
        return self.ask(m.StartWrite(**self.about(keys, instance), write_id=write_id, timeout_s=timeout_s))

    def finish(self, write_id, instance="default", call_id=None):
        return self.ask(m.FinishWrite(instance_id=instance, write_id=write_id, call_id=call_id or int(write_id) + 1000))

    def write(self, keys, instance="default"):
        self.start(str(keys[0]), keys, instance)
        assert type(self.finish(str(keys[0]), instance)) is m.Done

    def count(self, keys, instance="default"):
        return self.ask(
            m.Query(**self.about(keys, instance), query_type=QueryType.QT_BATCH_GET, needs_every_spec=False)
        ).count


def test_a_full_index_takes_a_group_no_lower_than_its_quota():
    leader = Leader(max_blocks=16, shrunk=1 << 20)
    leader.write(range(10), "shrunk")
    leader.write(range(100, 106))
    # The pin holds the group above its new quota, and the write comes before the next reclaim pass.
    leader.ask(m.Pin(**leader.about(range(10), "shrunk"), ttl_s=60.0))
    leader.ask(m.SetGroup(name="shrunk", quota_bytes=8 * 64, key_hash="sha256"))
    leader.ask(m.Pin(**leader.about(range(10), "shrunk"), ttl_s=0.0))
    leader.write(range(200, 206))
    assert [leader.count(range(10), "shrunk"), leader.count(range(100, 106))] == [8, 2]


@pytest.mark.parametrize(
    ("keys", "timeout_s", "lifetime_s"), [([1], 30.0, 30), ([1], 1e9, 1800), ([0], 1e9, 10), ([0], 0.0, 10)]
)
def test_a_write_lives_its_timeout_up_to_the_cap_and_an_empty_one_ten_seconds(keys, timeout_s, lifetime_s):
    leader = Leader()
    leader.write([0])
    leader.start("1", keys, timeout_s=timeout_s)
    leader.start("2", [2 * key for key in keys], timeout_s=timeout_s)
    leader.advance(lifetime_s - 0.5)
    assert type(leader.finish("1")) is m.Done
    leader.advance(1)
    assert "expired" in leader.finish("2").text


def test_a_repeated_call_takes_effect_once():
    leader = Leader()
    assert leader.start("1", [1, 2]) == leader.start("1", [1, 2])
    assert leader.finish("1") == leader.finish("1") == m.Done(epoch=1)
    removal = m.Remove(**leader.about([2]), call_id=7)
    leader.ask(removal)
    assert type(leader.start("1", [1, 2])) is m.Failure
    leader.write([2])
    assert leader.ask(removal) == m.Done(epoch=1)
    assert leader.count([1, 2]) == 2


@pytest.mark.parametrize(
    ("limit", "call"),
    [
        ("MAX_OPEN_WRITES", lambda leader, number: leader.start(str(number), [number])),
        ("MAX_PINS", lambda leader, number: leader.ask(m.Pin(**leader.about([number]), ttl_s=60.0))),
        ("MAX_PINNED_KEYS", lambda leader, number: leader.ask(m.Pin(**leader.about([number]), ttl_s=60.0))),
        ("MAX_KEYS_PER_CALL", lambda leader, number: leader.ask(m.Inspect(**leader.about(range(number + 1))))),
        ("MAX_INSTANCES", lambda leader, number: leader.register(str(number) if number else "default")),
        (
            "MAX_GROUPS",
            lambda leader, number: leader.ask(
                m.SetGroup(name=f"{number or 'default'}", quota_bytes=None, key_hash="sha256")
            ),
        ),
    ],
)
def test_the_call_past_a_limit_is_refused(monkeypatch, limit, call):
    leader = Leader()
    monkeypatch.setattr(limits, limit, 3)
    replies = [call(leader, number) for number in range(4)]
    assert [type(reply) is m.Failure for reply in replies] == [False, False, False, True]
    assert "limit" in replies[-1].text


def test_a_long_prefix_with_every_other_block_missing_is_mended_and_stays_evictable():
    leader, keys = Leader(max_blocks=1 << 14), range(1 << 13)
    leader.write(keys)
    leader.ask(m.Remove(**leader.about(keys[::2]), call_id=7))
    leader.start("1", [*keys, *keys[:1]])
    leader.finish("1")
    assert leader.count(keys) == len(keys)
    leader.write(range(1 << 20, (1 << 20) + (1 << 14) - 5))
    assert leader.count(keys) == leader.count(keys[:5]) == 5


def test_a_large_removal_lets_other_calls_in_and_is_answered_when_all_is_gone():
    leader, keys, remover = Leader(max_blocks=1 << 14), range(1 << 14), Client()
    leader.write(keys)
    leader.manager.on_message(remover, over_the_wire(m.Remove(**leader.about(keys), call_id=7)))
    assert not remover.replies
    assert 0 < leader.count(keys[::8]) < len(keys[::8])
    assert list(remover.replies) == [m.Done(epoch=1)]
    assert leader.count(keys) == leader.pools[0].used_bytes == 0


def test_definitions_are_bounded_together(monkeypatch):
    leader = Leader()
    monkeypatch.setattr(limits, "MAX_INSTANCES_BYTES", 2000)
    replies = [leader.register(f"{number:0300}") for number in range(8)]
    assert type(replies[0]) is m.Registration and "2000 bytes together" in replies[-1].text
    assert type(leader.register("default")) is m.Registration


def test_no_free_slot_is_forgotten_when_every_pool_has_been_the_full_one():
    index = Index("lru", max_parts=(num_slots := 1 << 20))
    index.begin_term(first_generation=1)
    for pool in range(6):
        index.open_pool(pool, 64)
        list(index.offer_slots(pool, np.ones(num_slots, np.bool_)))
    assert not removal.discard_slots(index.table, 5, num_slots - 1)
