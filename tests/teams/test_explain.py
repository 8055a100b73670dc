import numpy as np
import pytest

from kvcluster import GroupConfig, KVClusterError, ModelDeployment
from kvcluster._client.admin.identity import identity_note
from kvcluster._metrics import definitions as metric
from tests.events.support import put
from tests.harness import MODEL, LocalCluster, blocks_for, wait_until
from tests.teams.support import BLOCK_BYTES, Team

TOKENS = list(range(16))


def explain(team, instance_id="llama", **prefix):
    assert team.cluster.publisher.drain(60)
    found = team.admin.explain(instance_id, **prefix)
    return found.num_hits, found.cause


def test_it_tells_where_the_prefix_stops_and_why(cluster):
    team = Team(cluster)
    keys = team.cache.block_keys(TOKENS, salt="s")
    team.put(keys)
    assert explain(team, tokens=TOKENS, salt="s") == (4, "none")
    assert explain(team, tokens=[*TOKENS, 1], salt="s") == (4, "partial_block")
    assert explain(team, tokens=[*TOKENS[:9], -1, *TOKENS[10:]], salt="s") == (2, "never_stored")

    team.stub.remove_cache("", "llama", keys[1:2])
    assert explain(team, keys=keys) == (1, "removed")
    found = cluster.admin.explain(team.listed_id, keys)
    assert (found.first_miss_key, found.num_cached_later) == (keys[1], 2)
    write = team.stub.start_write_cache("", "llama", keys)[1]
    assert explain(team, keys=keys) == (1, "being_written")
    team.stub.finish_write_cache("", "llama", write.write_session_id, 0)
    assert explain(team, keys=keys) == (1, "save_dropped")
    team.admin.trim_instance("llama")
    assert explain(team, keys=keys) == (0, "trimmed")


def test_it_names_the_specs_that_are_missing(cluster):
    team = Team(cluster, specs={"tp0": 64, "tp1": 64})
    team.cache.put([1], {"tp0": blocks_for([1], 64)})
    found = team.admin.explain("llama", [1])
    assert (found.cause, found.reason) == ("incomplete", "it lacks 1 of its 2 specs: tp1")


def test_it_changes_neither_recency_nor_hit_figures(cluster):
    team = Team(cluster)
    cluster.admin.set_group(team.group, GroupConfig(quota_bytes=2 * BLOCK_BYTES))
    team.put([1])
    team.put([2])
    assert explain(team, keys=[1]) == (1, "none")
    team.put([3])
    assert explain(team, keys=[1]) == (0, "evicted")
    assert team.cache.match([2]) == 1
    cluster.wait_for_metric(1, metric.QUERIES, instance_id=team.listed_id)


def test_it_names_other_instances_with_the_block_but_not_another_groups(cluster):
    team, stranger = Team(cluster, "first"), Team(cluster)
    for each in (team, stranger):
        each.put([777])
    team.use(team.secret, "second")
    assert team.admin.explain("second", [777]).other_instances == ["first"]
    assert set(cluster.admin.explain(team.listed_id, [777]).other_instances) == {
        f"{team.group}/first",
        stranger.listed_id,
    }


def test_without_a_publisher_it_still_tells_where():
    with LocalCluster() as cluster:
        put(cluster.cache(), [1])
        found = cluster.admin.explain("instance", [1, 2])
        assert (found.num_hits, found.cause) == (1, "unknown")
        for arguments in ({}, {"keys": [1], "tokens": [1]}, {"keys": []}, {"keys": [1], "salt": "s"}):
            with pytest.raises(ValueError):
                cluster.admin.explain("instance", **arguments)
        with pytest.raises(KVClusterError, match="'other' is not registered"):
            cluster.admin.explain("other", [1])


def test_it_blames_an_absent_pool(cluster):
    team = Team(cluster)
    team.put(np.array([1]))
    cluster.crash_pool(0)
    try:
        wait_until(lambda: team.cache.match([1]) == 0)
        assert explain(team, keys=[1]) == (0, "pool_absent")
    finally:
        cluster.start_pool(0)
        cluster.wait_for_pools()


def test_two_instances_are_told_apart_by_their_fields(cluster):
    def engine(name, **parts):
        note = identity_note({"weights": "w", "config": {"layers": 2, "long": "x" * 100}} | parts)
        cluster.cache(name, model=MODEL.model_copy(update={"extra": name, "user_data": note}))

    def compare(*names):
        return {each.field: (each.first, each.second) for each in cluster.admin.compare_instances(*names)}

    cluster.cache("plain")
    cluster.cache("twin", model=MODEL.model_copy(update={"user_data": "[not a note"}))
    cluster.cache("fp8", 64, block_size=8, model=ModelDeployment(model_name="model", dtype="fp8"))
    assert compare("plain", "twin") == {}
    assert compare("plain", "fp8") == {
        "block_size": ("4", "8"),
        "specs.kv": ("4096", "64"),
        "model.dtype": ("bf16", "fp8"),
    }
    engine("one")
    engine("two", config={"layers": 3, "long": "x" * 99 + "y"})
    assert compare("one", "two").keys() == {"engine.config.layers", "engine.config.long"}
    assert compare("one", "plain").keys() == {"model.extra"}
