"""A term's file storages, which take the place of pools. Each is mounted, used until it fails, and mounted again."""

import logging
from collections.abc import Callable, Iterator

import numpy as np
from msgspec.structs import replace

from kvcluster._core.errors import KVClusterError
from kvcluster._core.records import split_by_pool
from kvcluster._core.settings.shared_files import Storage
from kvcluster._core.types import Records
from kvcluster._manager.consensus.state_store import StateStore
from kvcluster._manager.index import Index
from kvcluster._manager.tasks import Task, Tasks
from kvcluster._protocol.messages import NO_BYTES, Blob
from kvcluster._tair.messages import PLACE, Placed
from kvcluster._tair.storage.job_queue import HANG_TIMEOUT_S
from kvcluster._tair.storage.manifest import OutrankedError
from kvcluster._tair.storage.mount import Mount

_REMOUNT_INTERVAL_S = 1.0
_OPENING = "its manifest has not been read yet"
_log = logging.getLogger(__name__)


class Storages:
    """A storage's number, in the index and in replies, is its place in `listed`.

    `new_mount` makes a mount from a storage and its number, and `load` reads that mount's parts into the index.
    """

    def __init__(
        self,
        index: Index,
        store: StateStore,
        tasks: Tasks,
        first_version: int,
        new_mount: Callable[[Storage, int], Mount],
        load: Callable[[Mount], Task[None]],
    ) -> None:
        self.listed: list[Storage] = []
        self.version = first_version
        self.by_number: dict[int, Mount] = {}
        self.by_name: dict[str, Mount] = {}
        # The storages whose blocks count as hits only if their files exist.
        self.checked: list[str] = []
        self._index, self._store, self._tasks, self._now_s = index, store, tasks, tasks.now_s
        self._new_mount, self._load = new_mount, load
        self._problems: dict[str, str] = {}
        # Requests wait for a storage's first mount, but not beyond these times.
        self._awaited: dict[str, float] = {}

    def add(self, storage: Storage) -> None:
        self.listed = [*self.listed, storage]
        self.version += 1
        self._problems[storage.name], self._awaited[storage.name] = _OPENING, self._now_s() + HANG_TIMEOUT_S
        if storage.kind == "dummy":
            self.checked.append(storage.name)
        self._tasks.start(self._mount(storage, len(self.listed) - 1))

    def _mount(self, storage: Storage, number: int) -> Task[None]:
        mount = self.by_name[storage.name] = self._new_mount(storage, number)
        self.by_number = self.by_number | {number: mount}
        try:
            yield from self._load(mount)
        except OutrankedError as error:
            # Either this leader has been deposed, and now finds out, or an earlier run had counted further.
            epoch = error.epoch + 1
            yield from self._store.try_change(lambda state: replace(state, epoch=epoch))
            mount.close(error)
        except (OSError, KVClusterError) as error:
            mount.close(error if isinstance(error, OSError) else OSError(str(error)))
        else:
            self._problems[storage.name] = ""
        self._awaited.pop(storage.name, None)
        if not mount.is_serving:
            yield from self._remount(mount)

    def _remount(self, mount: Mount) -> Task[None]:
        storage, problem, due_s = mount.storage, str(mount.error), self._now_s() + _REMOUNT_INTERVAL_S
        if problem != self._problems[storage.name]:
            _log.warning("the storage %s at %s is unavailable: %s", storage.name, storage.root_path, problem)
        self._problems[storage.name] = problem
        mount.close(OSError(problem))
        yield from self._index.close_pool(mount.number)
        # A job that hangs would otherwise change the manifest under the next mount, and threads would pile up.
        yield lambda: self._now_s() >= due_s and not mount.has_jobs
        self._tasks.start(self._mount(storage, mount.number))

    def on_tick(self) -> None:
        self._awaited = {name: until_s for name, until_s in self._awaited.items() if until_s > self._now_s()}
        for name, mount in list(self.by_name.items()):
            mount.on_tick()
            if mount.is_closed and not self._problems[name]:
                self._tasks.start(self._remount(mount))

    def end(self) -> None:
        for mount in self.by_name.values():
            mount.close(OSError("the term is over"))

    def problem(self, name: str) -> str:
        """Why the storage cannot be used, if it cannot."""
        mount = self.by_name.get(name)
        return "it has not been added" if mount is None else self._problems[name] or str(mount.error or "")

    def is_awaited(self, names: list[str]) -> bool:
        return bool(self._awaited) and not self._awaited.keys().isdisjoint(names)

    def wait_for(self, names: list[str]) -> Task[None]:
        if self.is_awaited(names):
            yield lambda: not self.is_awaited(names)

    def serving(self) -> list[Mount]:
        return [mount for name, mount in self.by_name.items() if not self.problem(name)]

    def serving_ids(self) -> set[str]:
        return {mount.pool_id for mount in self.serving()}

    def with_id(self, pool_id: str) -> Mount:
        return next(mount for mount in self.by_name.values() if mount.pool_id == pool_id)

    def used_bytes(self, group: str, kind: str | None = None) -> int:
        return sum(mount.used_bytes[group] for mount in self._open(kind))

    def live_bytes(self, group: str, kind: str | None) -> int:
        return sum(mount.used_bytes[group] - mount.leaving_bytes[group] for mount in self._open(kind))

    def _open(self, kind: str | None) -> Iterator[Mount]:
        return (mount for mount in self.by_name.values() if kind in (None, mount.storage.kind) and not mount.is_closed)

    def places(self, rows: Records) -> Records:
        numbers, slots = rows["pool"], rows["slot"]
        if not len(rows):
            return np.empty(0, PLACE)
        places = self.by_number[int(numbers[0])].ledger.places.take(slots, mode="clip")
        if len(self.by_number) > 1 and (numbers != numbers[0]).any():
            for number in np.unique(numbers).tolist():
                places[numbers == number] = self.by_number[number].ledger.places[slots[numbers == number]]
        places["position"] = rows["position"]
        return places

    def placed(self, known_version: int, count: int, places: Blob, hits: Blob = NO_BYTES) -> Placed:
        listed = None if known_version == self.version else self.listed
        return Placed(count=count, places=places, storages_version=self.version, storages=listed, hits=hits)

    def free(self, rows: Records) -> None:
        for number, share in split_by_pool(rows).items():
            self.by_number[number].free(share)

    def commit(self, mounts: dict[int, Mount], rows: Records) -> Task[Records]:
        mount = mounts[int(rows["pool"][0])]
        is_listed = mount.ledger.has(rows)
        batch = mount.log.add(mount.ledger.store(rows["slot"][is_listed]))
        if mount.is_closed or not (yield from mount.log.wait_for(batch)):
            raise KVClusterError(f"the storage {mount.storage.name!r} was lost during the write: {mount.error}")
        return rows[~is_listed]

    def sync(self, names: list[str] | None = None) -> Task[set[str]]:
        batches = {mount: mount.log.add() for mount in self.serving() if names is None or mount.storage.name in names}
        for mount, batch in batches.items():
            yield from mount.log.wait_for(batch)
        return {mount.pool_id for mount, batch in batches.items() if batch.is_durable}
