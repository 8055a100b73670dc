"""Deleting what a cluster that is down has left in shared files."""

import contextlib
import secrets
import time

from kvcluster._core.errors import KVClusterError
from kvcluster._core.settings.config import Config
from kvcluster._core.settings.shared_files import Storage, preset_storage
from kvcluster._manager.consensus.changes import at_once, decode_saved
from kvcluster._tair.storage.claims import wait_until_free
from kvcluster._tair.storage.folders import delete_files
from kvcluster._tair.storage.manifest import RENEW_INTERVAL_S, Manifest
from kvcluster._tair.storage.records import DOOMED


def purge_shared_files(config: Config, ended_run_id: str = "") -> None:
    """Delete the files that the cluster allocated, its manifests and its registry. It can be repeated.

    Raises `InUse`, before it deletes anything, if a run other than the one that has ended is alive.
    """
    if config.shared_files_path is None:
        return
    storage = preset = preset_storage(config.shared_files_path)
    try:
        wait_until_free([preset], config.name, ended_run_id)
        manifest = Manifest(preset, config.name, ended_run_id, 0)
        state = manifest.prepare().state if manifest.exists() else b""
        added = list(at_once(decode_saved(state)).files.storages.values()) if state else []
        wait_until_free(added, config.name, ended_run_id)
        # The preset storage lists the others, so it goes last.
        for storage in [*added, preset]:
            _purge(storage, config.name, ended_run_id)
    except (OSError, ValueError) as error:
        raise KVClusterError(f"cannot purge the storage {storage.name!r} at {storage.root_path}: {error}") from None


def _purge(storage: Storage, cluster_name: str, ended_run_id: str) -> None:
    ended = Manifest(storage, cluster_name, ended_run_id, 0)
    if not ended.exists():
        return
    ended.release()
    manifest = Manifest(storage, cluster_name, secrets.token_hex(8), ended.prepare().epoch + 1)
    try:
        _delete_all(storage, manifest)
    finally:
        with contextlib.suppress(OSError):
            manifest.release()


def _delete_all(storage: Storage, manifest: Manifest) -> None:
    parts, folders = manifest.open()
    # So that a purge that is cut short leaves no block without its file.
    parts["entry"]["state"] = DOOMED
    manifest.append(parts, folders)
    renewed_s = time.monotonic()

    def renew_claim() -> None:
        """Keeps a new cluster out for as long as the purge takes."""
        nonlocal renewed_s
        if time.monotonic() - renewed_s >= RENEW_INTERVAL_S:
            manifest.append(parts[:0], folders)
            renewed_s = time.monotonic()

    if delete_files(storage.root_path, parts, folders, renew_claim).any():
        raise OSError("some of its files cannot be deleted")
    manifest.delete()
