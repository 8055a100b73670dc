"""The blocking I/O that a disk tier is given, and real files that provide it. Every method may raise `OSError`."""

import contextlib
import errno
import os
from pathlib import Path
from typing import Protocol

import numba
import numpy as np

from kvcluster._core.kernels import i64, nogil_kernel
from kvcluster._core.types import BoolArray, Int64Array

# An (n, 3) array: an address in this process, a length, and an offset in a file.
Stretches = Int64Array

_DIRECT_ALIGNMENT = 4096
# Smaller reads gain more from the kernel's read-ahead than they lose to its copy.
_MIN_DIRECT_BYTES = 256 << 10
# A file stops growing while the file system still has room for the table, the state and other programs.
_MAX_SPARED_BYTES = 256 << 20
_TRANSFER = numba.int64(numba.int32, numba.int64, numba.int64, numba.int64)
_pread = numba.types.ExternalFunction("pread64", _TRANSFER)
_pwrite = numba.types.ExternalFunction("pwrite64", _TRANSFER)
_errno_location = numba.types.ExternalFunction("__errno_location", numba.types.CPointer(numba.int32)())


class File(Protocol):
    def size(self) -> int: ...

    def resize(self, num_bytes: int) -> None:
        """Cut the file, or lengthen it with space set aside."""

    def room_bytes(self) -> int:
        """How much the file may grow."""

    def read(self, stretches: Stretches) -> None:
        """Memory that lies beyond the file's end is left as it was."""

    def write(self, stretches: Stretches) -> None: ...

    def sync(self) -> None:
        """Make all earlier changes survive a power cut."""


class Disk(Protocol):
    """One pool's files."""

    @property
    def pool_id(self) -> str: ...

    @property
    def data(self) -> File: ...

    @property
    def table(self) -> File: ...

    def load_state(self) -> bytes:
        """What was last saved, or nothing if that is missing or damaged."""

    def save_state(self, state: bytes) -> None:
        """Replace the state, atomically and durably."""

    def extend_state(self, data: bytes) -> None:
        """Add to the end of the state that was last saved, atomically and durably. After a failure, replace it."""


def pair_up(spans: Int64Array, places: Int64Array) -> Stretches:
    """Match spans of memory with as many bytes of (offset, length) in a file, in the fewest stretches."""
    spans, places = _joined(spans), _joined(places)
    span_ends, place_ends = spans[:, 1].cumsum(), places[:, 1].cumsum()
    ends = np.union1d(span_ends, place_ends)
    lengths = np.diff(ends, prepend=0)
    span, place = span_ends.searchsorted(ends), place_ends.searchsorted(ends)
    addresses = spans[span].sum(axis=1) - span_ends[span] + ends - lengths
    offsets = places[place].sum(axis=1) - place_ends[place] + ends - lengths
    return np.column_stack((addresses, lengths, offsets))


def _joined(spans: Int64Array) -> Int64Array:
    if len(spans) < 2:
        return spans
    is_first: BoolArray = np.append(True, spans[1:, 0] != spans[:-1].sum(axis=1))
    return np.column_stack((spans[is_first, 0], np.add.reduceat(spans[:, 1], np.flatnonzero(is_first))))


class LocalFile:
    """The real `File`. Its methods may run on several threads at once."""

    def __init__(self, path: Path) -> None:
        self._descriptor = self._direct = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        with contextlib.suppress(OSError):
            self._direct = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_DIRECT)

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def resize(self, num_bytes: int) -> None:
        size = self.size()
        if num_bytes < size:
            os.ftruncate(self._descriptor, num_bytes)
        elif num_bytes > size:
            os.posix_fallocate(self._descriptor, size, num_bytes - size)

    def room_bytes(self) -> int:
        usage = os.fstatvfs(self._descriptor)
        spared_bytes = min(_MAX_SPARED_BYTES, usage.f_blocks * usage.f_frsize // 16)
        return max(0, usage.f_bavail * usage.f_frsize - spared_bytes)

    def read(self, stretches: Stretches) -> None:
        _check(_move(self._descriptor, self._direct, stretches, False))

    def write(self, stretches: Stretches) -> None:
        _check(_move(self._descriptor, self._descriptor, stretches, True))

    def sync(self) -> None:
        os.fdatasync(self._descriptor)

    def close(self) -> None:
        for descriptor in {self._descriptor, self._direct}:
            os.close(descriptor)
        self._descriptor = self._direct = -1


def _check(error: int) -> None:
    if error:
        raise OSError(error, os.strerror(error))


@nogil_kernel
def _move(descriptor: int, direct: int, stretches: Stretches, is_write: bool) -> int:
    """Returns an errno, or 0. A loop in Python would take the GIL from the event loop after every call."""
    for index in range(len(stretches)):
        address, left, offset = stretches[index, 0], stretches[index, 1], stretches[index, 2]
        is_direct = left >= _MIN_DIRECT_BYTES and (address | left | offset) % _DIRECT_ALIGNMENT == 0
        while left:
            chosen = np.int32(direct if is_direct else descriptor)
            moved = _pwrite(chosen, address, left, offset) if is_write else _pread(chosen, address, left, offset)
            if moved > 0:
                address, left, offset = address + moved, left - moved, offset + moved
            elif moved == 0:
                if is_write:
                    return errno.EIO
                break
            elif not is_direct and _errno_location()[0] != errno.EINTR:
                return int(i64(_errno_location()[0]))
            is_direct = False
    return 0
