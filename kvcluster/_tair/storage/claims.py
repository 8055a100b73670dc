"""How a cluster waits for its storages to be free, and frees them. Every call blocks, for a bounded time."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, wait
from typing import TypeVar

from kvcluster._core.errors import KVClusterError
from kvcluster._core.settings.config import Config
from kvcluster._core.settings.shared_files import Storage, preset_storage
from kvcluster._tair.storage.job_queue import HANG_TIMEOUT_S
from kvcluster._tair.storage.manifest import Manifest

# A clock that is off makes a live claim look old, so even an old one is watched for this long.
MIN_WATCH_S = 3.0
_POLL_S = 0.1

_Result = TypeVar("_Result")


class InUse(KVClusterError):
    """Another run of a cluster of this name is alive, and has the storage."""


def wait_until_free(storages: Iterable[Storage], cluster_name: str, run_id: str) -> None:
    """Return once other runs' claims have been released or have lapsed. Raises `InUse` if one is renewed meanwhile."""
    manifests = {storage: Manifest(storage, cluster_name, run_id, 0) for storage in storages}
    watched = {storage: _in_time(manifest.other_claims) for storage, manifest in manifests.items()}
    started_s = time.monotonic()
    while watched := {storage: claims for storage, claims in watched.items() if claims}:
        time.sleep(_POLL_S)
        for storage, before in watched.items():
            claims = watched[storage] = _in_time(manifests[storage].other_claims)
            if {claim.renewed_ns for claim in claims} - {claim.renewed_ns for claim in before}:
                raise InUse(
                    f"another cluster named {cluster_name!r} is running, and uses the storage {storage.name!r} at "
                    f"{storage.root_path}; run `down` on its Ray first, or choose another name or shared_files_path"
                )
            if time.monotonic() - started_s >= MIN_WATCH_S and not any(claim.is_current for claim in claims):
                watched[storage] = []


def wait_for_preset_storage(config: Config, run_id: str) -> None:
    """Raises only `InUse`: a cluster starts even if its storage is unavailable."""
    if config.gateway and config.shared_files_path is not None:
        with contextlib.suppress(OSError):
            wait_until_free([preset_storage(config.shared_files_path)], config.name, run_id)


def release_storages(config: Config, run_id: str, added: Iterable[Storage]) -> None:
    """For a run that is over, so that the next one need not wait for its claims to lapse."""
    if config.gateway and config.shared_files_path is not None:
        for storage in [preset_storage(config.shared_files_path), *added]:
            with contextlib.suppress(OSError):
                _in_time(Manifest(storage, config.name, run_id, 0).release)


def _in_time(job: Callable[[], _Result]) -> _Result:
    """A call to a file system that hangs cannot be interrupted, only left behind."""
    outcome: Future[_Result] = Future()

    def run() -> None:
        try:
            outcome.set_result(job())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="kvcluster-apart", daemon=True).start()
    if not wait([outcome], HANG_TIMEOUT_S).done:
        raise OSError(f"its file system has not answered for {HANG_TIMEOUT_S:g} s")
    return outcome.result()
