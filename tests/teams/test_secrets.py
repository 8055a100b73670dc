"""A group's secret through rotation, removal, failover and restarts."""

import pytest

from kvcluster import Config, GroupConfig, KVClusterError, Stub
from kvcluster._client.admin.admin import Admin
from kvcluster._core import limits
from kvcluster._core.group_secrets import group_secret, listed_id, read_secret
from kvcluster._manager.admin.registry import with_group
from kvcluster._manager.consensus.state import Group, State
from kvcluster._protocol import messages as m
from tests.harness import LocalCluster, wait_until
from tests.manager.rig import Client, Rig
from tests.net.support import ask, dial, soon
from tests.teams.support import Team


def works(cluster, secret):
    try:
        return bool(Admin(Stub(cluster.addresses, secret, timeout_s=20).shared_session).status())
    except KVClusterError as error:
        assert "has been rotated, or its group removed" in str(error)
        return False


def test_rotation_ends_the_old_secret_everywhere_and_keeps_the_blocks(cluster):
    team, bystander = Team(cluster), Team(cluster)
    team.put([1])
    old_secret, old_cache = team.secret, team.cache
    assert cluster.publisher.drain(60)
    with dial(cluster.publisher.address, old_secret) as subscription:
        assert type(ask(subscription, m.Subscribe(num_recent=0))) is m.Events
        team.use(cluster.admin.rotate_secret(team.group))
        assert team.num_readable([1]) == 1 and old_cache.match([1]) == 0 and not works(cluster, old_secret)
        with pytest.raises(ConnectionError):
            subscription.receive(soon())
    with dial(cluster.publisher.address, old_secret) as subscription:
        assert type(ask(subscription, m.Subscribe(num_recent=100))) is m.Failure
    assert works(cluster, bystander.secret)


def test_a_secret_ends_with_its_group_also_if_the_name_returns(cluster):
    team = Team(cluster)
    cluster.admin.set_group(team.group, GroupConfig(quota_bytes=1 << 20))
    assert works(cluster, team.secret)
    cluster.admin.remove_instance(team.listed_id)
    cluster.admin.remove_group(team.group)
    assert not works(cluster, team.secret)
    cluster.admin.set_group(team.group, GroupConfig())
    assert not works(cluster, team.secret) and works(cluster, cluster.admin.group_secret(team.group))


def test_secrets_survive_a_failover_and_a_pools_restart():
    with LocalCluster(num_managers=2) as cluster:
        team = Team(cluster)
        old_secret = team.secret
        team.use(cluster.admin.rotate_secret(team.group))
        team.put([1, 2])
        wait_until(lambda: len(cluster.status().managers) == 2)
        cluster.crash_leader()
        assert team.num_readable([1, 2]) == 2 and not works(cluster, old_secret)
        cluster.crash_pool(0)
        cluster.start_pool(0)
        wait_until(lambda: team.num_readable([1, 2]) == 2)


def test_with_a_fixed_admin_secret_the_configuration_brings_a_secret_back():
    with LocalCluster(secret="fixed" * 8, groups={"a": {}}) as cluster:
        first, second = cluster.admin.group_secret("a"), cluster.admin.rotate_secret("a")
    with LocalCluster(secret="fixed" * 8, groups={"a": {"secret_version": 1}}) as cluster:
        assert (works(cluster, first), works(cluster, second)) == (False, True)


def test_a_disk_tier_brings_back_a_rotation_and_the_teams_blocks(tmp_path):
    settings = {"secret": "fixed" * 8, "disk_path": str(tmp_path), "disk_bytes": 8 << 20}
    with LocalCluster(**settings) as cluster:
        team, name = Team(cluster), cluster.config.name
        old_secret = team.secret
        team.use(cluster.admin.rotate_secret(team.group))
        team.put([1, 2])
    with LocalCluster(name=name, groups={team.group: {}}, **settings) as team.cluster:
        team.use(team.secret)
        assert team.num_readable([1, 2]) == 2 and not works(team.cluster, old_secret)


def test_the_record_of_removed_groups_is_bounded_and_never_revives_a_secret():
    state = State(run_id="", groups={})
    for number in range(1100):
        state = with_group(state, str(number), Group()).without_group(str(number))
    assert len(state.secret_versions) == 1024
    assert with_group(state, "0", Group()).secret_versions["0"] > 0


def test_a_group_cannot_take_every_instance(cluster, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OWN_INSTANCES", 1)
    team = Team(cluster)
    assert team.stub.register_instance("", "default", "more", 4, {"kv": 8}, {"model_name": "m", "dtype": "d"})[0]
    assert "at its limit of 1 instances" in team.stub.last_error


def test_a_group_cannot_swell_the_registry(cluster, monkeypatch):
    monkeypatch.setattr(limits, "MAX_OWN_INSTANCES_BYTES", 30_000)
    stub, model = Team(cluster).stub, {"model_name": "m" * 20_000, "dtype": "d"}
    assert not stub.register_instance("", "default", "first", 4, {"kv": 8}, model)[0]
    assert stub.register_instance("", "default", "second", 4, {"kv": 8}, model)[0]
    assert "limited to 30000 bytes together" in stub.last_error


def test_raising_a_secrets_version_outlasts_the_last_leader_as_a_rotation_does():
    rig = Rig(Config(num_managers=1, policy="lru", max_blocks=64), [1 << 20])
    rig.manager._election.lease.old_lease_end_s = rig.now_s() + 1
    rig.manager.on_message(
        client := Client(),
        m.SetGroup(name="default", quota_bytes=None, key_hash="sha256", call_id=1, min_secret_version=1),
    )
    rig.advance(0.5)
    assert not client.replies
    rig.advance(0.75)
    assert type(client.replies.popleft()) is m.Done


@pytest.mark.parametrize("name", ["a", "a.b", "a/b", "a%2Fb", " \n'$(x)🙂"])
def test_any_name_gives_a_secret_of_one_word_and_ids_of_its_own(name):
    secret = group_secret("admin", name, 0)
    assert secret.isascii() and secret.split() == [secret] and read_secret(secret).group == name
    assert listed_id(name, "c").count("/") == 1 and (listed_id(name, "c") == listed_id("a/b", "c")) == (name == "a/b")
