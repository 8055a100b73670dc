"""An ended secret across runs that share nothing but the admin secret and the record of versions."""

import dataclasses
import stat
from functools import partial

import pytest

from kvcluster import GroupConfig, KVClusterError
from kvcluster._core.group_secrets import SecretVersions, group_secret
from kvcluster._ray.actors.placement import NODE_GROUP_LABEL, RayNode
from kvcluster._ray.lifecycle import ended_secrets
from kvcluster._ray.lifecycle.secret_versions import file_name, raise_versions, read_versions
from tests.harness import LocalCluster, wait_until
from tests.teams.test_secrets import works

ADMIN = "fixed" * 8


class RecordingCluster(LocalCluster):
    def __init__(self, path, is_generated=False, **settings):
        self.path, self.is_generated = path, is_generated
        super().__init__(secret=ADMIN, **settings)

    def start_manager(self, index):
        record = partial(raise_versions, self.path, is_generated=self.is_generated)
        self.run = dataclasses.replace(
            self.run,
            secret_versions=read_versions(self.path),
            record_secret_versions=record,
            is_secret_generated=self.is_generated,
        )
        super().start_manager(index)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state" / file_name(ADMIN)


def test_every_way_of_ending_a_secret_lasts_and_the_other_secrets_survive(path):
    configured = {"rotated": {}, "raised": {}, "removed": {}, "untouched": {}}
    with RecordingCluster(path, groups=configured) as cluster:
        for name in ("made and removed", "made"):
            cluster.admin.set_group(name, GroupConfig())
        old = {group.name: cluster.admin.group_secret(group.name) for group in cluster.status().groups}
        new = [cluster.admin.rotate_secret(name) for name in ("rotated", "default")]
        cluster.admin.set_group("raised", GroupConfig(secret_version=7))
        for name in ("removed", "made and removed"):
            cluster.admin.remove_group(name)
    with RecordingCluster(path, groups=configured) as cluster:
        for name in ("made and removed", "made"):
            cluster.admin.set_group(name, GroupConfig())
        assert {name for name, secret in old.items() if works(cluster, secret)} == {"untouched", "made"}
        assert all(works(cluster, secret) for secret in [*new, group_secret(ADMIN, "raised", 7)])
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path.parent, path)] == [0o700, 0o600]


def test_versions_that_only_a_disk_tier_knew_are_recorded(path, tmp_path):
    disk = {"disk_path": str(tmp_path / "disk"), "disk_bytes": 8 << 20, "groups": {"a": {}}}
    with LocalCluster(secret=ADMIN, **disk) as cluster:
        cluster.admin.rotate_secret("a")
    with RecordingCluster(path, name=cluster.config.name, **disk):
        wait_until(lambda: read_versions(path).of("a") == 1)


def test_under_a_new_admin_secret_nothing_is_written_until_a_secret_ends(path):
    with RecordingCluster(path, is_generated=True, groups={"a": {"secret_version": 1}}) as cluster:
        cluster.admin.set_group("a", GroupConfig(quota_bytes=1 << 30, secret_version=1), is_configured=True)
        assert not path.parent.exists()
        cluster.admin.set_group("a", GroupConfig(secret_version=2), is_configured=True)
        assert read_versions(path).of("a") == 2


def test_an_end_that_cannot_be_recorded_is_refused_unless_the_configuration_has_it(path):
    path.parent.touch()
    with RecordingCluster(path, groups={"a": {}}) as cluster:
        admin, secret, raised = cluster.admin, cluster.admin.group_secret("a"), GroupConfig(secret_version=1)
        for end in (admin.rotate_secret, admin.remove_group, partial(admin.set_group, group=raised)):
            with pytest.raises(KVClusterError, match=r"would work again .*state_path.*secret_version = 1 "):
                end("a")
        assert works(cluster, secret)
        admin.set_group("a", raised, is_configured=True)
        assert not works(cluster, secret)


@pytest.mark.parametrize(("file_system", "labels"), [("overlay", {}), ("ext4", {NODE_GROUP_LABEL: "headgroup"})])
def test_a_head_that_takes_its_files_with_it_needs_a_state_path(path, monkeypatch, file_system, labels):
    monkeypatch.setattr(ended_secrets, "live_nodes", lambda: [RayNode("head", True, labels)])
    monkeypatch.setattr(ended_secrets, "file_system_of", lambda _: file_system)
    with pytest.raises(OSError, match="does not outlast"):
        ended_secrets._write(None, path.name, SecretVersions({"a": 1}), False)
    ended_secrets._write(str(path.parent), path.name, SecretVersions({"a": 1}), False)
    assert ended_secrets._read(str(path.parent), path.name).of("a") == 1


@pytest.mark.parametrize(("content", "cause"), [(b"", "damaged"), (b'{"version": 2}', "format version 2")])
def test_a_record_that_cannot_be_read_is_not_taken_for_an_empty_one(path, content, cause):
    path.parent.mkdir()
    path.write_bytes(content)
    with pytest.raises(OSError, match=cause):
        read_versions(path)


def test_a_state_path_that_cannot_be_entered_is_not_taken_for_an_empty_one(path):
    # Unlike a folder's mode, this stops root too.
    path.parent.symlink_to(path.parent)
    with pytest.raises(OSError, match=path.name):
        ended_secrets._read(str(path.parent), path.name)


def test_the_record_is_bounded_and_forgets_no_end(path):
    for batch in range(3):
        removed = {f"{batch}-{number}": 1 for number in range(1000)}
        raise_versions(path, SecretVersions({"untouched": 0} | removed), is_generated=False)
    versions = read_versions(path)
    assert (len(versions.by_group), versions.of("0-0"), versions.of("untouched")) == (2048, 1, 0)
    for number in range(66):
        raise_versions(path.with_name(file_name(str(number))), SecretVersions({"a": 1}), is_generated=True)
    assert len(list(path.parent.glob("*.json"))) == 1 + 64 and read_versions(path) == versions
