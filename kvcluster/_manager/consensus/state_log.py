"""The state in Ray's GCS: numbered records, and snapshots that let old ones go. Every function here blocks.

A record is a whole state, or a change that has the digest of the record before it. The record with the highest number
is never deleted, so it is genuine. Any other may have been put by a deposed leader after its number was deleted. So a
reader goes back from the highest, and trusts only the records that the digests vouch for.
"""

import contextlib
from collections import Counter
from typing import NamedTuple

import xxhash

from kvcluster._core.run import Store
from kvcluster._manager.consensus import changes
from kvcluster._manager.consensus.changes import Change, apply_change, at_once, decode_record, decode_saved
from kvcluster._manager.consensus.state import State, encode_state

_RECORDS = "state/"
_SNAPSHOTS = "snapshot/"
# Ray copies a value while it holds the GIL.
_CHUNK_BYTES = 1 << 20
_MAX_RECENT_CHANGES = 1024
_MAX_RECENT_BYTES = 8 << 20
# A read fails only if a snapshot, or a whole state, has replaced what it was reading.
_MAX_READS = 8


class Head(NamedTuple):
    """A state that was the newest at some time, and what is known of how it is stored."""

    state: State
    digest: int = 0
    # The state's record, if that is whole.
    whole: bytes = b""
    # The latest changes, oldest first. The last one made this state.
    recent: tuple[bytes, ...] = ()
    # About how large the state is at most, when encoded.
    max_bytes: int = 0
    # How many records the GCS had.
    num_records: int = 0

    def changes_since(self, number: int) -> tuple[bytes, ...] | None:
        """The changes from the state of that number to this one, if they are all at hand."""
        start = len(self.recent) - (self.state.number - number)
        return self.recent[start:] if 0 <= start <= len(self.recent) else None


def is_empty(gcs: Store) -> bool:
    """Whether no manager has been elected yet in this run."""
    return not _numbers(gcs)


def read_newer(gcs: Store, known: Head) -> Head:
    """The newest state: `known`, unless the GCS has a later one."""
    for _ in range(_MAX_READS):
        numbers = _numbers(gcs)
        if max(numbers, default=0) <= known.state.number:
            return known
        if newest := _read(gcs, known, max(numbers)):
            return newest._replace(num_records=len(numbers))
    raise OSError("the cluster's state in the GCS changes faster than it can be read, or has lost a record")


def append(gcs: Store, known: Head, proposed: State) -> tuple[Head, bool]:
    """Try to make `proposed` follow `known`. Returns the newest state, and whether that is the proposed one."""
    record = changes.encode_change(known.state, proposed, known.digest)
    # Managers may differ in the state that they begin with, so the first record is whole.
    if not known.state.number or known.max_bytes + len(record) <= changes.MAX_WHOLE_BYTES:
        own = _whole(proposed, record := encode_state(proposed))
    else:
        own = _after(known, proposed, record)
    was_put, numbers = gcs.put_if_absent(_key(proposed.number), record), _numbers(gcs)
    # A successful put proves nothing by itself, because its number may have been used and deleted long ago.
    if not was_put or max(numbers, default=0) != proposed.number:
        newest = read_newer(gcs, known)
        return newest, newest.digest == own.digest
    if own.whole:
        with contextlib.suppress(OSError):
            _delete_records(gcs, numbers, proposed.number)
            if known.recent:
                _delete_snapshots(gcs, proposed.number)
    return own._replace(num_records=1 if own.whole else len(numbers)), True


def write_snapshot(gcs: Store, number: int, pieces: list[bytes], first_kept: int) -> None:
    """Store the snapshot of a state, and then delete the earlier ones and the records before `first_kept`."""
    chunks = in_chunks(pieces, _CHUNK_BYTES)
    for index, chunk in enumerate(chunks):
        gcs.put(_chunk_key(number, len(chunks), index), b"".join(chunk))
    _delete_records(gcs, _numbers(gcs), first_kept)
    _delete_snapshots(gcs, number)


def in_chunks(pieces: list[bytes], chunk_bytes: int) -> list[list[bytes]]:
    """The pieces in order, in runs that end once they have this size."""
    chunks: list[list[bytes]] = []
    num_bytes = chunk_bytes
    for piece in pieces:
        if num_bytes >= chunk_bytes:
            chunks.append([])
            num_bytes = 0
        chunks[-1].append(piece)
        num_bytes += len(piece)
    return chunks


def _read(gcs: Store, known: Head, newest: int) -> Head | None:
    """Returns None if what it needs has been deleted meanwhile."""
    head: Head | None = known
    # Newest first.
    later: list[tuple[bytes, Change]] = []
    for number in range(newest, known.state.number, -1):
        data = gcs.get(_key(number))
        if data is None or (later and _digest(data) != later[-1][1].previous):
            head = _read_snapshot(gcs, number, newest) if later else None
            break
        if isinstance(record := decode_record(data), State):
            head = _whole(record, data)
            break
        later.append((data, record))
    if head is None:
        return None
    unapplied = later[: newest - head.state.number]
    if len(unapplied) < len(later):
        # A pool that lags needs the changes that the snapshot includes too.
        included = [data for data, _ in reversed(later[len(unapplied) :])]
        head = head._replace(digest=_digest(included[-1]), recent=tuple(included))
    for data, change in reversed(unapplied):
        head = _after(head, apply_change(head.state, change), data)
    return head


def _read_snapshot(gcs: Store, lowest: int, highest: int) -> Head | None:
    found = Counter(_snapshot_of(key) for key in gcs.keys(_SNAPSHOTS))
    complete = [(number, size) for (number, size), count in found.items() if count == size]
    number, num_chunks = max((each for each in complete if lowest <= each[0] <= highest), default=(0, 0))
    chunks = [gcs.get(_chunk_key(number, num_chunks, index)) or b"" for index in range(num_chunks)]
    if not chunks or not all(chunks):
        return None
    data = b"".join(chunks)
    return Head(at_once(decode_saved(data)), max_bytes=len(data))


def _whole(state: State, record: bytes) -> Head:
    return Head(state, _digest(record), whole=record, max_bytes=len(record))


def _after(head: Head, state: State, change: bytes) -> Head:
    recent = (*head.recent[1 - _MAX_RECENT_CHANGES :], change)
    start, num_bytes = 0, sum(map(len, recent))
    while num_bytes > _MAX_RECENT_BYTES and start < len(recent) - 1:
        start, num_bytes = start + 1, num_bytes - len(recent[start])
    return Head(state, _digest(change), recent=recent[start:], max_bytes=head.max_bytes + len(change))


def _delete_records(gcs: Store, numbers: list[int], first_kept: int) -> None:
    for number in sorted(numbers):
        if number < first_kept:
            gcs.delete(_key(number))


def _delete_snapshots(gcs: Store, first_kept: int) -> None:
    for key in gcs.keys(_SNAPSHOTS):
        if _snapshot_of(key)[0] < first_kept:
            gcs.delete(key)


def _digest(record: bytes) -> int:
    return xxhash.xxh3_64_intdigest(record)


def _key(number: int) -> str:
    return f"{_RECORDS}{number}"


def _numbers(gcs: Store) -> list[int]:
    return [int(key[len(_RECORDS) :]) for key in gcs.keys(_RECORDS)]


def _chunk_key(number: int, num_chunks: int, index: int) -> str:
    return f"{_SNAPSHOTS}{number}/{num_chunks}/{index}"


def _snapshot_of(key: str) -> tuple[int, int]:
    """The number of a chunk's state, and how many chunks its snapshot has."""
    _, number, num_chunks, _ = key.split("/")
    return int(number), int(num_chunks)
