"""The settings of shared-file storages, and of the groups that use them."""

import os
import re

import msgspec

from kvcluster._core.errors import ClientErrorCode, KVClusterError, invalid_argument

PRESET_STORAGE = "nfs_01"
MAX_STORAGES = 64
MAX_KEYS_PER_FILE = 1 << 16
MAX_ROOT_BYTES = 2048
MAX_POLICY_BYTES = 16 << 10
# By kind of storage.
URI_SCHEMES = {"nfs": "file", "dummy": "dummy"}


class Storage(msgspec.Struct, frozen=True):
    name: str
    kind: str
    root_path: str
    keys_per_file: int


def preset_storage(root_path: str) -> Storage:
    return Storage(PRESET_STORAGE, "nfs", os.path.join(os.path.abspath(root_path), ""), keys_per_file=8)


class GroupPolicy(msgspec.Struct, frozen=True):
    """How an instance group uses shared files. The defaults are tair-kvcache's for the group `default`."""

    version: int = 1
    candidates: list[str] = msgspec.field(default_factory=lambda: [PRESET_STORAGE])
    capacity_bytes: int = 30 * 10**9
    # A kind that is not listed has no quota of its own.
    capacity_bytes_by_kind: dict[str, int] = msgspec.field(default_factory=lambda: {"nfs": 10 * 10**9})
    # Per instance.
    max_keys: int = 1_000_000
    # Writes go to the first usable candidate of this kind, or else, unless it is required, to the first usable one.
    preferred_kind: str = "3fs"
    is_kind_required: bool = False
    watermark: float = 0.8
    delete_delay_ms: int = 1000
    # The settings as their author sent them. They are only given back.
    as_given: bytes = b""


def check_fits_a_uri(root_path: str) -> None:
    """Some clients decode URIs and others do not, and tair-kvcache's take all before an `@` for a user's name."""
    if re.search(r"[?#%@\x00-\x1f\x7f]", root_path) or len(root_path.encode()) > MAX_ROOT_BYTES:
        raise ValueError(
            f"it goes into URIs, so it must be at most {MAX_ROOT_BYTES} bytes, without '?', '#', '%', '@' or control "
            f"characters; got {root_path!r:.200}"
        )


def checked_storage(storage: Storage) -> Storage:
    """The storage with its settings in their normal form, in which the root ends with a slash."""
    name, root_path = storage.name, storage.root_path
    if storage.kind not in URI_SCHEMES:
        raise _unsupported(storage.kind)
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}", name):
        raise invalid_argument(f"a storage's name must be 1 to 128 letters, digits, '_', '.' or '-', got {name!r:.200}")
    if not os.path.isabs(root_path):
        raise invalid_argument(f"root_path must be an absolute path, got {root_path!r:.200}")
    try:
        check_fits_a_uri(root_path)
    except ValueError as error:
        raise invalid_argument(f"root_path: {error}") from None
    if not 0 <= storage.keys_per_file <= MAX_KEYS_PER_FILE:
        raise invalid_argument(f"key_count_per_file must be 0 to {MAX_KEYS_PER_FILE}, got {storage.keys_per_file}")
    root_path = os.path.join(os.path.normpath("/" + root_path.lstrip("/")), "")
    return Storage(name, storage.kind, root_path, max(1, storage.keys_per_file))


def check_policy(policy: GroupPolicy) -> None:
    if policy.is_kind_required and policy.preferred_kind not in URI_SCHEMES:
        raise _unsupported(policy.preferred_kind)
    if not policy.candidates or not all(policy.candidates):
        raise invalid_argument("storage_candidates must name at least one storage")
    amounts = {
        "quota.capacity": policy.capacity_bytes,
        "a capacity in quota_config": min(policy.capacity_bytes_by_kind.values(), default=0),
        "max_key_count": policy.max_keys,
        "used_percentage": policy.watermark,
        "delay_before_delete_ms": policy.delete_delay_ms,
    }
    for name, amount in amounts.items():
        if not 0 <= amount < 1 << 63:
            raise invalid_argument(f"{name} must be a finite number, 0 or more, got {amount}")
    if len(msgspec.msgpack.encode(policy)) > MAX_POLICY_BYTES:
        raise invalid_argument(f"an instance group's settings are limited to {MAX_POLICY_BYTES} bytes")


def _unsupported(kind: str) -> KVClusterError:
    return KVClusterError(
        f"the storage type {kind!r:.80} is not supported; use 'nfs' or 'dummy'", ClientErrorCode.ER_SERVICE_UNSUPPORTED
    )
