"""The records and frames of a shared-file storage's manifest. docs/formats.md describes them."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
import numpy as np
import xxhash

from kvcluster._core.records import ENTRY, FREE
from kvcluster._core.types import Records
from kvcluster._tair.storage.paths import is_folder_name

FORMAT_VERSION = 1
# The newest record of a generation and spec replaces the earlier ones.
FILE_PART = np.dtype([("entry", ENTRY), ("file_key", "<u8"), ("file_tag", "<u8"), ("blkid", "<u8")])
# `entry.state` is FREE, GRANTED, STORED, or one of these for the last part of a file that is to be deleted.
DOOMED = 16
# Its write never finished, so its writer may yet create the file.
ABANDONED = 17

# The instance's folder and the spec's, by the instance's uid and the spec's number.
Folders = dict[tuple[int, int], tuple[str, str]]

_MAGIC = b"kvcf"
_FRAME_HEAD = struct.Struct("<4sIQ")


class Change(msgspec.Struct, array_like=True):
    """Each change names the folders of its own parts, so it can be understood whatever else is lost."""

    folders: list[tuple[int, int, str, str]]
    parts: bytes


class Frames(NamedTuple):
    payloads: list[memoryview]
    # How far the frames reach without a gap, and whether there are more beyond that.
    num_sound_bytes: int
    has_gap: bool


def frame(payload: bytes) -> bytes:
    return _FRAME_HEAD.pack(_MAGIC, len(payload), xxhash.xxh3_64_intdigest(payload)) + payload


def parse_frames(data: bytes) -> Frames:
    payloads: list[memoryview] = []
    start, num_sound_bytes, has_gap = 0, 0, False
    while 0 <= start <= len(data) - _FRAME_HEAD.size:
        magic, length, checksum = _FRAME_HEAD.unpack_from(data, start)
        payload = memoryview(data)[start + _FRAME_HEAD.size :][:length]
        if magic != _MAGIC or len(payload) < length or xxhash.xxh3_64_intdigest(payload) != checksum:
            start = data.find(_MAGIC, start + 1)
            continue
        payloads.append(payload)
        has_gap |= start != num_sound_bytes
        start += _FRAME_HEAD.size + length
        num_sound_bytes = num_sound_bytes if has_gap else start
    return Frames(payloads, num_sound_bytes, has_gap)


def owners(parts: Records) -> Iterator[tuple[int, int]]:
    """The (uid, spec) of each part."""
    return zip(parts["entry"]["instance_uid"].tolist(), parts["entry"]["spec"].tolist(), strict=True)


def encode_change(parts: Records, folders: Folders) -> bytes:
    named = [(*owner, *folders[owner]) for owner in sorted(set(owners(parts)))]
    return frame(msgspec.msgpack.encode(Change(named, parts.tobytes())))


def replay(payloads: list[memoryview]) -> tuple[Records, Folders]:
    """The parts that these changes leave, oldest first, and their folders."""
    decoder, folders, pieces = msgspec.msgpack.Decoder(Change), Folders(), [np.empty(0, np.uint8)]
    for payload in payloads:
        change = decoder.decode(payload)
        folders.update(((uid, spec), (outer, inner)) for uid, spec, outer, inner in change.folders)
        pieces.append(np.frombuffer(change.parts, np.uint8))
    if not all(is_folder_name(name) for names in folders.values() for name in names):
        raise ValueError("it names a folder that kvcluster would not make")
    parts = np.concatenate(pieces).view(FILE_PART)
    generations, specs = parts["entry"]["generation"], parts["entry"]["spec"]
    order = np.lexsort((specs, generations))
    is_newest = np.ones(len(order), np.bool_)
    is_newest[:-1] = (np.diff(generations[order]) != 0) | (np.diff(specs[order]) != 0)
    order = order[is_newest]
    return parts.take(order[parts["entry"]["state"][order] != FREE]), folders
