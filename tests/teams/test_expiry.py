"""Instances that stay empty and idle."""

import numpy as np

from kvcluster import Config
from kvcluster._core.definition import InstanceDefinition
from kvcluster._protocol import messages as m
from kvcluster._publisher.metrics import totals
from tests.events.support import PublishedCluster, put
from tests.harness import wait_until
from tests.manager.rig import Rig

KEYS = m.blob(np.array([1]))


class Registry:
    """A leader on a clock that the test moves. Instances expire after 4 s."""

    def __init__(self, *names):
        self.rig = Rig(Config(forget_instance_after_s=4, num_managers=1, policy="lru", max_blocks=64), [1 << 20] * 2)
        model = {"model_name": "m", "dtype": "d"}
        definitions = (InstanceDefinition(name, "default", 4, [("kv", 64)], model, [], 0) for name in names)
        self.uids = {each.instance_id: self.rig.ask(m.Register(definition=each)).uid for each in definitions}

    def left_after(self, duration_s, meanwhile=lambda: None):
        for _ in range(4 * duration_s):
            meanwhile()
            self.rig.advance(0.25)
        return set(self.rig.manager.state.instances)


def test_only_an_instance_with_no_blocks_pins_or_calls_expires():
    registry = Registry("idle", "asked", "filled", "pinned", "in files")
    ask, uids = registry.rig.ask, registry.uids
    ask(m.StartWrite(uid=uids["filled"], keys=KEYS, write_id="write", timeout_s=60))
    ask(m.FinishWrite(instance_id="filled", write_id="write", call_id=1))
    ask(m.Pin(uid=uids["pinned"], keys=KEYS, ttl_s=10.0))
    registry.rig.manager.term.plugin.may_have_blocks = lambda uid: uid == uids["in files"]

    def query():
        assert ask(m.Query(uid=uids["asked"], keys=KEYS, query_type=2)).count == 0

    assert registry.left_after(3, query) == set(uids)
    assert registry.left_after(5, query) == {"asked", "filled", "pinned", "in files"}
    assert registry.left_after(10) == {"filled", "in files"}


def test_an_instance_waits_for_an_absent_pool_that_may_have_its_blocks():
    registry = Registry("empty all along", "on the pool")
    rig = registry.rig
    rig.ask(m.StartWrite(uid=registry.uids["on the pool"], keys=KEYS, write_id="write", timeout_s=60, node_id="0"))
    rig.ask(m.FinishWrite(instance_id="on the pool", write_id="write", call_id=1))
    registry.left_after(3)
    rig.pools[0].send = rig.pools[0].close = lambda *_: None
    rig.manager.on_close(rig.pools[0], False)
    assert registry.left_after(12) == {"on the pool"}


def test_its_series_go_with_it_and_a_live_cache_registers_again(monkeypatch):
    monkeypatch.setattr(totals, "FORGET_AFTER_S", 0.2)
    with PublishedCluster(forget_instance_after_s=0.2) as cluster:
        cache = cluster.cache("brief")
        assert put(cache, [1]).num_stored == 1
        wait_until(lambda: 'instance_id="brief"' in cluster.scrape())
        cluster.admin.trim_instance("brief")
        wait_until(lambda: not cluster.status().instances and 'instance_id="brief"' not in cluster.scrape())
        assert put(cache, [1]).num_stored == 1 and cache.match([1]) == 1 and cache.counters.num_faults == 0
