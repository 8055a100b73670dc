"""The messages between the gateway and the leader, about blocks in shared files.

Instances are the same as for pools, so `Register`, `Describe`, `RemoveInstance` and `RemoveGroup` serve both.
"""

import msgspec
import numpy as np

from kvcluster._core.definition import InstanceDefinition
from kvcluster._core.settings.shared_files import GroupPolicy, Storage
from kvcluster._protocol import codec
from kvcluster._protocol import messages as m
from kvcluster._protocol.messages import Blob, Message

# Where one spec of a block is. `position` is the block's place in the request, and `storage` a place in `storages`.
# `_tair/storage/paths.py` makes a URI of it.
PLACE = np.dtype(
    [
        ("file_key", "<u8"),
        ("file_tag", "<u8"),
        ("position", "<i4"),
        ("blkid", "<u2"),
        ("spec", "<u2"),
        ("storage", "<u2"),
    ],
    align=True,
)


class InFiles(Message, kw_only=True):
    """A request that means what it does for pools, but about the blocks in shared files.

    The reply is `Placed` where pools give `Located`, `InspectedFiles` for `Inspect`, and otherwise the same.
    """

    request: m.Query | m.StartWrite | m.FinishWrite | m.Inspect | m.Remove | m.Trim
    # For `StartWrite`: a block is skipped only if it has this many locations.
    min_replicas: int = 1


class Placed(Message, kw_only=True):
    """`places` are sorted by position and then by spec. `storages` is None if the `pools_version` sent is current."""

    count: int
    places: Blob
    storages_version: int
    storages: list[Storage] | None
    # For a query but a prefix match: a bool for each position.
    hits: Blob = m.NO_BYTES


class InspectedFiles(m.Inspected, kw_only=True):
    """In its blocks, the second number of a part is its index in `places`."""

    places: Blob
    storages: list[Storage]


class AddStorage(Message, kw_only=True):
    storage: Storage
    call_id: int


class ListStorages(Message):
    pass


class StorageStatus(msgspec.Struct, frozen=True):
    storage: Storage
    # Why it cannot be used at the moment, if it cannot.
    problem: str


class StorageList(Message, kw_only=True):
    storages: list[StorageStatus]


class KeepInstance(Message, kw_only=True):
    """Sent after `Register`, for a client that will not register again. The instance then never expires."""

    uid: int


class InstanceSettings(Message, kw_only=True):
    """`storages` are all that the instance's locations can be on: its group's candidates, and the former ones."""

    storages: list[StorageStatus]
    policy: GroupPolicy


class CreateFileGroup(Message, kw_only=True):
    name: str
    policy: GroupPolicy
    key_hash: str
    call_id: int


class UpdateFileGroup(Message, kw_only=True):
    name: str
    policy: GroupPolicy
    current_version: int
    call_id: int


class GetFileGroup(Message, kw_only=True):
    name: str


class FileGroup(Message, kw_only=True):
    """`used_bytes` includes blocks that are being written or deleted."""

    policy: GroupPolicy
    used_bytes: int


class ListGroupInstances(Message, kw_only=True):
    group: str


class GroupInstances(Message, kw_only=True):
    definitions: list[InstanceDefinition]


# This must come after the last message.
codec.register_messages()
