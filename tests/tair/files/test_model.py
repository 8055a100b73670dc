"""Random calls, crashes at any point of the manifest's I/O, and outages, against a model of what was acknowledged."""

import os
import stat
from random import Random

import pytest

from kvcluster import KVClusterError
from kvcluster._tair.storage import log
from tests.tair.files.rig import Cluster, data_files, path_of, paths_of

KEYS = range(24)
NEVER = 3.2


class Crash(BaseException):
    pass


class Power:
    """Fails after some number of changes to the file system, and tears what was being written."""

    def __init__(self, monkeypatch, rng):
        self.num_changes_left, self._rng, self._synced_bytes = None, rng, 0
        for name in ("rename", "unlink", "utime"):
            monkeypatch.setattr(os, name, self._guarded(getattr(os, name)))
        monkeypatch.setattr(os, "fsync", self._sync)
        real_open = os.open

        def noting_size(*arguments, **options):
            descriptor = real_open(*arguments, **options)
            self._synced_bytes = os.fstat(descriptor).st_size
            return descriptor

        monkeypatch.setattr(os, "open", noting_size)

    def _fails(self):
        if self.num_changes_left is not None:
            self.num_changes_left = self.num_changes_left - 1 if self.num_changes_left else None
            return self.num_changes_left is None
        return False

    def _guarded(self, change):
        def guarded(*arguments, **options):
            if self._fails():
                raise Crash
            return change(*arguments, **options)

        return guarded

    def _sync(self, descriptor):
        if self._fails():
            if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                os.ftruncate(descriptor, self._rng.randint(self._synced_bytes, status.st_size))
            raise Crash


class Run:
    def __init__(self, tmp_path, file_system, monkeypatch, seed):
        self.rng, self.file_system, self.second = Random(seed), file_system, tmp_path / "second"
        self.power = Power(monkeypatch, self.rng)
        self.cluster = cluster = Cluster(tmp_path / "root")
        cluster.add_storage("second", self.second, self.rng.choice(["nfs", "dummy"]), 3)
        cluster.create_group("team", candidates=["second", "nfs_01"], max_keys=len(KEYS), watermark=NEVER)
        self.instances = [cluster.instance(), cluster.instance("split", "team", ("tp0", "tp1"))]
        # By (instance, key): the URIs that it must have. What is in `possible`, it may have.
        self.certain, self.possible = {}, {}
        self.open_writes, self.paths = [], set()

    def some_keys(self):
        return self.rng.sample(KEYS, self.rng.randint(1, 10))

    def start(self):
        instance, keys = self.rng.choice(self.instances), self.some_keys()
        write = instance.start(keys, timeout_s=self.rng.choice([1, 30]))
        assert self.paths.isdisjoint(paths_of(write.uris))
        self.paths |= paths_of(write.uris)
        self.open_writes.append((instance, instance.fill(write), set(write.uris)))

    def finish(self):
        if self.open_writes:
            instance, write, uncancelled = self.open_writes.pop(self.rng.randrange(len(self.open_writes)))
            success = bytes(self.rng.random() < 0.8 for _ in write.uris)
            written = {key for key, is_written in zip(write.uris, success, strict=True) if is_written} & uncancelled
            for key in written:
                self.possible.setdefault((instance, key), []).append(write.uris[key])
            instance.finish(write, success)
            self.certain |= {(instance, key): write.uris[key] for key in written}

    def remove(self):
        instance, is_trim = self.rng.choice(self.instances), self.rng.random() < 0.1
        keys = KEYS if is_trim else self.some_keys()[:4]
        for key in keys:
            self.certain.pop((instance, key), None)
        for owner, _, uncancelled in self.open_writes:
            uncancelled.difference_update(keys if owner is instance else ())
        instance.trim() if is_trim else instance.remove(keys)
        for key in keys:
            self.possible.pop((instance, key), None)

    def evict(self):
        self.certain = {place: uris for place, uris in self.certain.items() if place[0] is self.instances[0]}
        self.cluster.update_group("team", watermark=0.3)
        self.cluster.advance(0.2)
        assert len(self.instances[1].find(KEYS)) < 0.3 * len(KEYS) + sum(len(each[2]) for each in self.open_writes)
        self.cluster.update_group("team", watermark=NEVER)

    def wait(self):
        self.cluster.advance(self.rng.choice([0.2, 1.2]), step_s=0.2)

    def outage(self):
        faulty = self.rng.choice([self.file_system.hung, self.file_system.failing])
        faulty.add(self.second)
        for _ in range(4):
            self.attempt(self.rng.choice([self.start, self.finish, self.remove, self.remove, self.cluster.restart]))
        faulty.clear()
        self.cluster.advance(1.4, step_s=0.2)

    def cut_power_soon(self):
        self.power.num_changes_left = self.rng.randrange(12)

    def attempt(self, step):
        try:
            step()
        except KVClusterError as error:
            assert any(cause in str(error) for cause in ("unknown, finished", "'second'", "closed")), error
        except Crash:
            if self.rng.random() < 0.5:
                self.cut_power_soon()
            self.attempt(self.rng.choice([self.cluster.fail_over, self.cluster.restart]))
            self.attempt(lambda: self.cluster.update_group("team", watermark=NEVER))

    def check(self):
        assert set(self.cluster.problems().values()) == {""}
        for instance in self.instances:
            found = instance.find(KEYS)
            assert instance.read(KEYS) == list(found)
            for key in KEYS:
                assert key in found or (instance, key) not in self.certain
                assert key not in found or found[key] in self.possible[instance, key]


@pytest.mark.parametrize("seed", range(6))
def test_acknowledged_calls_hold_and_no_file_leaks(tmp_path, file_system, monkeypatch, seed):
    monkeypatch.setattr(log, "_SPARE_BYTES", 0)
    run = Run(tmp_path, file_system, monkeypatch, seed)
    cluster = run.cluster
    weights = {run.start: 8, run.finish: 8, run.remove: 4, run.wait: 3, run.cut_power_soon: 2, run.evict: 1}
    weights |= {run.outage: 0.5, cluster.fail_over: 0.5, cluster.restart: 0.5}
    for step in run.rng.choices(list(weights), list(weights.values()), k=120):
        run.attempt(step)
        run.attempt(run.check)

    run.power.num_changes_left = None
    cluster.fail_over()
    run.check()
    cluster.advance(3.4, step_s=0.2)
    served = {path_of(text) for each in run.instances for uris in each.find(KEYS).values() for text in uris.values()}
    assert served <= data_files(tmp_path)
    for instance in run.instances:
        instance.trim()
    cluster.advance(1.4, step_s=0.2)
    assert data_files(tmp_path) == set()
    assert cluster.group().used_bytes == cluster.group("team").used_bytes == 0
