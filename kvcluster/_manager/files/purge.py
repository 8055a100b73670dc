"""Deleting what a cluster that is down has left in shared files."""

import secrets

from kvcluster._contract.config import Config
from kvcluster._contract.errors import KVClusterError
from kvcluster._contract.shared_files import Storage, preset_storage
from kvcluster._manager.state import decode_state
from kvcluster._storage.shared_directory import Directory
from kvcluster._storage.shared_log import DOOMED
from kvcluster._storage.shared_tree import delete_files


def purge_shared_files(config: Config) -> None:
    """Delete the files that the cluster allocated, its directories and its registry. It can be repeated."""
    if config.shared_files_path is None:
        return
    storage = preset = preset_storage(config.shared_files_path)
    try:
        directory = Directory(preset, config.name, "", 0)
        state = directory.prepare().state if directory.exists() else b""
        # The preset storage lists the others, so it goes last.
        for storage in [*(decode_state(state).files.storages.values() if state else ()), preset]:
            _purge(storage, config.name)
    except (OSError, ValueError) as error:
        raise KVClusterError(f"cannot purge the storage {storage.name!r} at {storage.root_path}: {error}") from None


def _purge(storage: Storage, cluster_name: str) -> None:
    unclaimed = Directory(storage, cluster_name, "", 0)
    if unclaimed.exists():
        directory = Directory(storage, cluster_name, secrets.token_hex(8), unclaimed.prepare().epoch + 1)
        parts, folders = directory.open()
        # So that a purge that is cut short leaves no block without its file.
        parts["entry"]["state"] = DOOMED
        directory.append(parts, folders)
        if delete_files(storage.root_path, parts, folders, lambda: None).any():
            raise OSError("some of its files cannot be deleted")
        directory.delete()
