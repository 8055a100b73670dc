"""The manifest of a shared-file storage, under its root. Every call blocks, and raises `OSError`.

A leader owns the manifest while its *claim* file exists. A successor deletes that file before it reads anything,
and a change counts only once its author has touched its claim afterwards. So a successor sees every change that
counted. It then notes how long each segment was, so that it never sees one that did not.

Between runs a claim is also a lease: no other run may take the manifest until its claim has been released, or has gone
untouched for `CLAIM_LEASE_S`.
"""

import contextlib
import logging
import os
import re
import secrets
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import msgspec

from kvcluster._core.settings.shared_files import Storage
from kvcluster._core.types import Records
from kvcluster._tair.storage.folders import opened_folder
from kvcluster._tair.storage.paths import folder_name
from kvcluster._tair.storage.records import (
    ABANDONED,
    FORMAT_VERSION,
    Folders,
    encode_change,
    frame,
    parse_frames,
    replay,
)

RENEW_INTERVAL_S = 1.0
# Longer than Ray takes to restart a cluster's only manager.
CLAIM_LEASE_S = 20.0
# The time of modification that marks a released claim.
_RELEASED_NS = 0
_OWN_FILE = re.compile(r"([0-9]{20})-[\w.~-]+\.(claim|log|state|new)")
_MAX_EARLIER_RUNS = 64
_log = logging.getLogger(__name__)


class OutrankedError(OSError):
    """The manifest has been claimed in this epoch, which is not below the caller's."""

    def __init__(self, epoch: int) -> None:
        super().__init__(f"its manifest has been claimed in epoch {epoch}")
        self.epoch = epoch


class _Versioned(msgspec.Struct):
    version: int


class _Claim(_Versioned):
    run_id: str
    # The runs that this one has taken the manifest from.
    earlier_runs: list[str]


class _Header(_Versioned):
    directory_id: str
    # The segments that come before this one, each with the number of its bytes that count.
    earlier: list[tuple[str, int]]


class _SavedState(_Versioned):
    state: bytes
    # How many frames were written with this one. They, and any that have been added, continue `state`.
    num_further_frames: int = 0


class Inheritance(NamedTuple):
    epoch: int
    state: bytes


class OtherClaim(NamedTuple):
    """A claim that another run has not released. The time is by the file system's clock."""

    renewed_ns: int
    is_current: bool


_Struct = TypeVar("_Struct", bound=_Versioned)


class Manifest:
    """For one thread at a time. It keeps nothing open between calls, so it can be dropped while one hangs."""

    def __init__(self, storage: Storage, cluster_name: str, run_id: str, epoch: int) -> None:
        self._root, self._names = storage.root_path, (".kvcluster", folder_name(cluster_name), storage.name)
        self._run_id, self._epoch = run_id, epoch
        self._stem = f"{epoch:020}-{folder_name(run_id)}"
        # Names and lengths. The last one takes the appends.
        self.segments: list[tuple[str, int]] = []
        # Random for a new manifest, and then handed on from segment to segment.
        self.id = secrets.token_hex(8)

    def prepare(self) -> Inheritance:
        """Make the manifest if need be, and look at what earlier leaders have left, without claiming it."""
        os.makedirs(self._root, 0o700, exist_ok=True)
        with opened_folder(self._root, self._names[:-1], create=True) as parent, contextlib.suppress(FileExistsError):
            os.mkdir(self._names[-1], 0o700, dir_fd=parent)
            os.fsync(parent)
        if any(claim.is_current for claim in self.other_claims()):
            raise OSError(f"another cluster of the same name has used it within the last {CLAIM_LEASE_S:g} s")
        with self._folder() as folder:
            epoch = max(map(_epoch_of, _listing(folder, "claim")), default=0)
            for name in _listing(folder, "state")[-1:]:
                if state := _saved_state(_read(folder, name)):
                    return Inheritance(epoch, state)
                _log.warning("the registry under %s is damaged, so the blocks of earlier runs are lost", self._root)
        return Inheritance(epoch, b"")

    def open(self, expected_id: str | None = None) -> tuple[Records, Folders]:
        """Take the manifest over, and return the parts that it lists. They are abandoned if it may lack a removal."""
        self.prepare()
        with self._folder() as folder:
            self._claim(folder)
            payloads, is_intact = self._read_segments(folder)
            try:
                parts, folders = replay(payloads)
            except ValueError as error:
                raise OSError(f"its manifest cannot be read: {error}") from None
            if is_intact and expected_id in (None, self.id):
                self._begin_segment(folder, self.segments)
            else:
                cause = "not the one last used (is it mounted on every manager's node?)" if is_intact else "damaged"
                _log.warning("the manifest under %s is %s, so its blocks are discarded", self._root, cause)
                parts["entry"]["state"] = ABANDONED
                self._begin_segment(folder, [], encode_change(parts, folders))
        return parts, folders

    def append(self, parts: Records, folders: Folders) -> None:
        """Add the parts, if there are any, and make sure that the manifest is still ours."""
        with self._folder() as folder:
            if len(parts):
                name, length = self.segments[-1]
                data = encode_change(parts, folders)
                _write(folder, name, os.O_APPEND, data)
                self.segments = [*self.segments[:-1], (name, length + len(data))]
            self._confirm(folder)

    def begin_segment(self, keep_all: bool) -> None:
        """Unless told to `keep_all`, only the segment that ends now is kept."""
        with self._folder() as folder:
            self._begin_segment(folder, self.segments if keep_all else self.segments[-1:])

    def save_state(self, pieces: list[bytes]) -> None:
        frames = [_framed(_SavedState(FORMAT_VERSION, pieces[0], len(pieces) - 1)), *map(frame, pieces[1:])]
        with self._folder() as folder:
            self._confirm(folder)
            name = f"{self._stem}.state"
            self._replace(folder, name, b"".join(frames))
            self._confirm(folder)
            _delete(folder, [other for other in _listing(folder, "state") if other < name])

    def extend_state(self, data: bytes) -> None:
        """Add to the state that this object last saved. After a failure, that must be saved anew."""
        with self._folder() as folder:
            self._confirm(folder)
            _write(folder, f"{self._stem}.state", os.O_APPEND, frame(data))
            self._confirm(folder)

    def other_claims(self) -> list[OtherClaim]:
        if not self.exists():
            return []
        with self._folder() as folder:
            try:
                renewals = self._other_renewals_ns(folder)
            except FileNotFoundError:  # A successor has just replaced a claim by its own.
                renewals = self._other_renewals_ns(folder)
            if not renewals:
                return []
            # The claims' times are an NFS server's, so this machine's clock would not do.
            os.utime(folder)
            now_ns = os.fstat(folder).st_mtime_ns
        # A time that lies far ahead is from before a step of the clock.
        return [OtherClaim(each_ns, abs(now_ns - each_ns) < CLAIM_LEASE_S * 1e9) for each_ns in renewals]

    def release(self) -> None:
        """Let another run have the manifest at once, unless a leader of this one touches its claim again."""
        with self._folder() as folder:
            for name in filter(self._is_own, _listing(folder, "claim")):
                with contextlib.suppress(FileNotFoundError):
                    os.utime(name, ns=(_RELEASED_NS, _RELEASED_NS), dir_fd=folder, follow_symlinks=False)

    def delete(self) -> None:
        with self._folder() as folder:
            self._confirm(folder)
            for kind in ("state", "log", "new", "claim"):
                _delete(folder, _listing(folder, kind))
        # The folders above may have other users.
        with contextlib.suppress(OSError):
            for depth in reversed(range(len(self._names))):
                with opened_folder(self._root, self._names[:depth]) as parent:
                    os.rmdir(self._names[depth], dir_fd=parent)

    def exists(self) -> bool:
        return os.path.lexists(os.path.join(self._root, *self._names))

    def _folder(self) -> contextlib.AbstractContextManager[int]:
        return opened_folder(self._root, self._names)

    def _other_renewals_ns(self, folder: int) -> list[int]:
        times_ns = (_modified_ns(folder, name) for name in _listing(folder, "claim") if not self._is_own(name))
        return [time_ns for time_ns in times_ns if time_ns != _RELEASED_NS]

    def _is_own(self, claim_name: str) -> bool:
        """Whether it is of this run, in any epoch."""
        return claim_name.partition("-")[2] == f"{folder_name(self._run_id)}.claim"

    def _claim(self, folder: int) -> None:
        name, runs = f"{self._stem}.claim", dict[str, None]()
        for _, claim in self._check_claims(folder):
            runs |= dict.fromkeys([*claim.earlier_runs, claim.run_id] if claim else [])
        earlier_runs = [run_id for run_id in runs if run_id != self._run_id][-_MAX_EARLIER_RUNS:]
        self._replace(folder, name, _framed(_Claim(FORMAT_VERSION, self._run_id, earlier_runs)))
        # Of two leaders that claim at once, at least one now sees the other.
        _delete(folder, [other for other, _ in self._check_claims(folder) if other != name])

    def _check_claims(self, folder: int) -> Iterator[tuple[str, _Claim | None]]:
        for name in _listing(folder, "claim"):
            claim = _first_frame(_read(folder, name), _Claim)
            if claim and self._run_id in claim.earlier_runs:
                raise OSError("a cluster of the same name that was started later has taken it over")
            if _epoch_of(name) >= self._epoch and name != f"{self._stem}.claim":
                raise OutrankedError(_epoch_of(name))
            yield name, claim

    def _confirm(self, folder: int) -> None:
        try:
            # Unlike a look-up, a change always reaches an NFS server.
            os.utime(f"{self._stem}.claim", dir_fd=folder, follow_symlinks=False)
        except FileNotFoundError:
            raise OSError("its manifest has been taken over or deleted") from None

    def _read_segments(self, folder: int) -> tuple[list[memoryview], bool]:
        """Returns the changes that can be read, and whether those are all that ever counted."""
        names = _listing(folder, "log")
        if not names:
            return [], True
        data = _read(folder, names[-1])
        header, newest = _first_frame(data, _Header), parse_frames(data)
        is_intact = header is not None and not newest.has_gap
        self.id = header.directory_id if header else self.id
        earlier = header.earlier if header else [(name, -1) for name in names[:-1]]
        payloads: list[memoryview] = []
        for name, length in earlier:
            data = _read(folder, name) if name in names else b""
            frames = parse_frames(data if length < 0 else data[:length])
            is_intact &= frames.num_sound_bytes == length
            payloads += frames.payloads[bool(frames.num_sound_bytes) :]
        # An append that was cut short never counted.
        self.segments = [*earlier, (names[-1], newest.num_sound_bytes)]
        return payloads + newest.payloads[bool(newest.num_sound_bytes) :], is_intact

    def _begin_segment(self, folder: int, earlier: list[tuple[str, int]], first_change: bytes = b"") -> None:
        self._confirm(folder)
        names = _listing(folder, "log")
        serial = max((int(name[21:-4]) + 1 for name in names if _epoch_of(name) == self._epoch), default=0)
        name = f"{self._epoch:020}-{serial:012}.log"
        data = _framed(_Header(FORMAT_VERSION, self.id, earlier)) + first_change
        self._replace(folder, name, data)
        self._confirm(folder)
        self.segments = [*earlier, (name, len(data))]
        unused = (set(names) - dict(earlier).keys()) | set(_listing(folder, "new"))
        _delete(folder, [other for other in unused if _epoch_of(other) <= self._epoch])

    def _replace(self, folder: int, name: str, data: bytes) -> None:
        _write(folder, f"{self._stem}.new", os.O_CREAT | os.O_TRUNC, data)
        os.rename(f"{self._stem}.new", name, src_dir_fd=folder, dst_dir_fd=folder)
        os.fsync(folder)


def _read(folder: int, name: str) -> bytes:
    with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder), "rb") as file:
        return file.read()


def _modified_ns(folder: int, name: str) -> int:
    """An NFS client answers a look-up from its cache, but asks the server when a file is opened."""
    with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder), "rb") as file:
        return os.fstat(file.fileno()).st_mtime_ns


def _listing(folder: int, kind: str) -> list[str]:
    """The manifest's own files of this kind, oldest first."""
    return sorted(name for name in os.listdir(folder) if (match := _OWN_FILE.fullmatch(name)) and match[2] == kind)


def _epoch_of(name: str) -> int:
    return int(name[:20])


def _framed(content: _Versioned) -> bytes:
    return frame(msgspec.msgpack.encode(content))


def _first_frame(data: bytes, kind: type[_Struct]) -> _Struct | None:
    """None if it is damaged."""
    frames = parse_frames(data)
    if not frames.num_sound_bytes:
        return None
    version = msgspec.msgpack.decode(frames.payloads[0], type=_Versioned).version
    if version != FORMAT_VERSION:
        raise OSError(f"its manifest has format version {version}; this release reads {FORMAT_VERSION}")
    return msgspec.msgpack.decode(frames.payloads[0], type=kind)


def _saved_state(data: bytes) -> bytes:
    """Nothing if it is damaged. An addition that was cut short never counted."""
    saved, frames = _first_frame(data, _SavedState), parse_frames(data)
    if saved is None or frames.has_gap or len(frames.payloads) <= saved.num_further_frames:
        return b""
    return b"".join([saved.state, *frames.payloads[1:]])


def _write(folder: int, name: str, flags: int, data: bytes) -> None:
    with open(os.open(name, os.O_WRONLY | os.O_NOFOLLOW | flags, 0o600, dir_fd=folder), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def _delete(folder: int, names: list[str]) -> None:
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)
