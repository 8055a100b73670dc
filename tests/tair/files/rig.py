"""Real leaders and real files, on a clock that the test moves. Blocking jobs run on the test's thread."""

import errno
import itertools
import os
import time
from collections import deque
from pathlib import Path
from random import Random
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

import numpy as np

from kvcluster import Config, KVClusterError
from kvcluster._core.announcements import Announcement
from kvcluster._core.definition import InstanceDefinition
from kvcluster._core.run import Run
from kvcluster._core.settings.shared_files import GroupPolicy, Storage
from kvcluster._manager.manager import Manager
from kvcluster._net.interfaces import TICK_S
from kvcluster._protocol import messages as m
from kvcluster._tair import messages as f
from kvcluster._tair.leader.plugin import shared_files
from kvcluster._tair.storage.manifest import CLAIM_LEASE_S
from kvcluster._tair.storage.paths import uri, uri_prefixes
from tests.harness import DictStore
from tests.manager.rig import Client, over_the_wire

BATCH, PREFIX, WINDOW = 1, 2, 3
SPEC_BYTES = 16
_numbers = itertools.count(1)


class Hang(BaseException):
    pass


class FileSystem:
    """Makes the roots in `hung` and `failing` do so. Every job begins by opening its root."""

    def __init__(self, monkeypatch):
        self.hung, self.failing, real_open = set(), set(), os.open

        def open_root(path, *arguments, **options):
            if str(path).rstrip("/") in map(str, self.hung):
                raise Hang
            if str(path).rstrip("/") in map(str, self.failing):
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return real_open(path, *arguments, **options)

        monkeypatch.setattr(os, "open", open_root)
        monkeypatch.setattr(os, "fsync", lambda descriptor: None)


class Caller(Client):
    def close(self):
        self.replies.append(m.Failure(code=56, text="the connection closed"))


class Leader:
    """One manager's process, and its reactor."""

    def __init__(self, cluster):
        self.cluster, self.jobs, self.hung_jobs = cluster, deque(), []
        me = Announcement("manager-0", "", "", 0)
        self.manager = Manager(cluster.run, me, cluster.store, self, Random(next(_numbers)), shared_files)

    def now_s(self):
        return self.cluster.time_s

    wall_s = now_s

    def offload(self, *job):
        self.jobs.append(job)

    offload_apart = offload

    def settle(self):
        while self.manager.work() or self.jobs:
            while self.jobs:
                job, done, failed = entry = self.jobs.popleft()
                try:
                    result = job()
                except Hang:
                    self.hung_jobs.append(entry)
                except OSError as error:
                    failed(error)
                else:
                    done(result)

    def tick(self):
        self.jobs += self.hung_jobs
        self.hung_jobs = []
        self.manager.on_tick()
        self.settle()

    def send(self, request):
        caller = Caller()
        self.manager.on_message(caller, over_the_wire(request))
        self.settle()
        return caller.replies


class Cluster:
    def __init__(self, root, **settings):
        self.root, self.time_s = root, 1000.0
        self.config = Config(gateway=True, shared_files_path=str(root), num_managers=1, policy="lru", **settings)
        self.restart()

    def restart(self):
        """Ray and all that ran on it have gone, for long enough that their claims have lapsed."""
        if hasattr(self, "run"):
            let_claims_lapse(self.root.parent)
        self.run, self.store = Run(f"run{next(_numbers)}", self.config, "secret"), DictStore()
        self.fail_over()

    def fail_over(self):
        self.leader = Leader(self)
        self.ask(m.Describe(instance_id=""), may_fail=True)

    def advance(self, duration_s, step_s=TICK_S):
        for _ in range(round(duration_s / step_s)):
            self.time_s += step_s
            self.leader.tick()

    def ask(self, request, may_fail=False):
        replies = self.leader.send(request)
        for _ in range(1000):
            if replies and not isinstance(reply := replies.popleft(), m.LeaderInfo):
                if isinstance(reply, m.Failure) and not may_fail:
                    raise KVClusterError(reply.text, reply.code)
                return reply
            is_turned_away = self.leader.manager.term is None or self.leader.manager.term.not_ready_reason()
            self.advance(TICK_S)
            if is_turned_away:
                replies = self.leader.send(request)
        raise AssertionError(f"no answer to {request}")

    def add_storage(self, name, root, kind="nfs", keys_per_file=1):
        self.ask(f.AddStorage(storage=Storage(name, kind, str(root), keys_per_file), call_id=next(_numbers)))

    def problems(self):
        return {each.storage.name: each.problem for each in self.ask(f.ListStorages()).storages}

    def create_group(self, name, **policy):
        self.ask(f.CreateFileGroup(name=name, policy=GroupPolicy(**policy), key_hash="tair", call_id=next(_numbers)))

    def update_group(self, name, **changes):
        old = self.group(name).policy
        policy = {field: getattr(old, field) for field in old.__struct_fields__} | {"version": old.version + 1}
        self.ask(
            f.UpdateFileGroup(
                name=name, policy=GroupPolicy(**policy | changes), current_version=old.version, call_id=next(_numbers)
            )
        )

    def group(self, name="default"):
        return self.ask(f.GetFileGroup(name=name))

    def remove_instance(self, instance_id):
        self.ask(m.RemoveInstance(instance_id=instance_id, call_id=next(_numbers)))

    def instance(self, instance_id="model", group="default", specs=("tp0",), spec_groups=()):
        model, sizes = {"model_name": "model", "dtype": "bf16"}, [(name, SPEC_BYTES) for name in specs]
        definition = InstanceDefinition(instance_id, group, 4, sizes, model, list(spec_groups), 0)
        return Instance(self.ask, self.ask(m.Register(definition=definition)))


class Write(NamedTuple):
    write_id: str
    # By key, and then by spec.
    uris: dict


class Instance:
    """A client that keeps blocks in plain files."""

    def __init__(self, ask, registration):
        self._ask, self.uid, self.definition = ask, registration.uid, registration.definition

    def call(self, request, min_replicas=1):
        return self._ask(f.InFiles(request=request, min_replicas=min_replicas))

    def about(self, keys):
        return {"trace_id": "trace", "uid": self.uid, "keys": np.array(keys, np.int64).tobytes()}

    def uris(self, places, storages):
        prefixes = [uri_prefixes(storage, self.definition) for storage in storages]
        return [
            (position, spec, uri(prefixes[storage][spec], file_key, file_tag, blkid, SPEC_BYTES))
            for file_key, file_tag, position, blkid, spec, storage in np.frombuffer(places, f.PLACE).tolist()
        ]

    def by_key(self, keys, placed):
        found = {}
        for position, spec, text in self.uris(placed.places, placed.storages):
            found.setdefault(keys[position], {})[spec] = text
        return found

    def query(self, keys, query_type=BATCH, mask=0, window=0):
        specs = list(range(len(self.definition.specs)))
        return m.Query(
            **self.about(keys), query_type=query_type, mask=mask, window=window, needs_every_spec=False, specs=specs
        )

    def find(self, keys, **options):
        return self.by_key(keys, self.call(self.query(keys, **options)))

    def read(self, keys, **options):
        """The keys that hit, after checking their bytes."""
        found = self.find(keys, **options)
        for key, uris in found.items():
            for spec, text in uris.items():
                with path_of(text).open("rb") as file:
                    file.seek(offset_of(text))
                    assert file.read(SPEC_BYTES) == self._content(key, spec)
        return list(found)

    def start(self, keys, spec_groups=(), timeout_s=30.0, min_replicas=1, write_id=None):
        write_id = write_id or f"write-{next(_numbers)}"
        request = m.StartWrite(
            **self.about(keys), write_id=write_id, timeout_s=timeout_s, spec_groups=list(spec_groups)
        )
        return Write(write_id, self.by_key(keys, self.call(request, min_replicas)))

    def fill(self, write):
        for key, uris in write.uris.items():
            for spec, text in uris.items():
                descriptor = os.open(path_of(text), os.O_WRONLY | os.O_CREAT)
                os.pwrite(descriptor, self._content(key, spec), offset_of(text))
                os.close(descriptor)
        return write

    def finishing(self, write, success=None):
        return m.FinishWrite(
            trace_id="trace",
            instance_id=self.definition.instance_id,
            write_id=write.write_id,
            success=success,
            call_id=next(_numbers),
        )

    def finish(self, write, success=None):
        self.call(self.finishing(write, success))
        return write

    def put(self, keys, **options):
        return self.finish(self.fill(self.start(keys, **options))).uris

    def removing(self, keys):
        return m.Remove(**self.about(keys), call_id=next(_numbers))

    def remove(self, keys):
        self.call(self.removing(keys))

    def trim(self):
        self.call(m.Trim(instance_id=self.definition.instance_id, call_id=next(_numbers)))

    def _content(self, key, spec):
        return np.array([key, self.uid ^ spec], np.int64).tobytes()


def path_of(text):
    return Path(urlsplit(text).path)


def offset_of(text):
    return int(parse_qs(urlsplit(text).query)["blkid"][0]) * SPEC_BYTES


def paths_of(uris):
    return {path_of(text) for by_spec in uris.values() for text in by_spec.values()}


def data_files(root):
    return {path for path in root.rglob("*") if path.is_file() and ".kvcluster" not in path.parts}


def let_claims_lapse(folder):
    """Claims go by the file system's clock, which a test cannot move."""
    for path in folder.rglob("*.claim"):
        os.utime(path, (time.time() - 2 * CLAIM_LEASE_S,) * 2)


def segments(root, storage="nfs_01"):
    return sorted(root.glob(f".kvcluster/*/{storage}/*.log"))
