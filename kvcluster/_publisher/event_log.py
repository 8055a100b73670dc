"""The event log: JSON Lines in a folder, of which the oldest files are deleted."""

import contextlib
import os
import re
from datetime import UTC, datetime, timedelta
from io import FileIO
from pathlib import Path

from kvcluster._core.errors import KVClusterError
from kvcluster._core.events import Event
from kvcluster._publisher.feed import Gaps
from kvcluster.events._sink import Sink

_NUM_FILES = 16
_STAMP = "%Y%m%dT%H%M%S.%fZ"
_NAME = re.compile(r"events-(\d{8}T\d{6}\.\d{6}Z)\.jsonl")


def prepare_folder(folder: Path) -> None:
    """The log has every group's keys, so only this user may read it, including the files that are there already."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise KVClusterError(f"cannot make the events_path {folder}: {error.strerror}") from None
    if not os.access(folder, os.R_OK | os.W_OK | os.X_OK):
        raise KVClusterError(f"cannot write in the events_path {folder}")
    for path in _log_files(folder):
        # Another user's files are not this cluster's.
        with contextlib.suppress(OSError):
            if not path.is_symlink():
                path.chmod(0o600)


class EventLog(Sink):
    """Files hold whole lines, even after a full disk, and their names sort by age, even if the clock steps back."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder, self._max_bytes, self._max_file_bytes = folder, max_bytes, max_bytes // _NUM_FILES
        self._file: FileIO | None = None
        self._file_bytes = 0
        self._gaps = Gaps()

    def send(self, event: Event) -> None:
        gap = self._gaps.take()
        events = [event] if gap is None else [gap, event]
        try:
            self._write("".join(each.to_json() + "\n" for each in events).encode())
        except OSError:
            self._gaps.miss(events)
            raise

    def flush(self) -> None:
        # Someone may have cleared the folder to make room.
        if self._file is not None and not os.fstat(self._file.fileno()).st_nlink:
            self.stop()

    def stop(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def _write(self, lines: bytes) -> None:
        if self._file_bytes and self._file_bytes + len(lines) > self._max_file_bytes:
            self.stop()
        file = self._file = self._file or self._begin_file()
        try:
            num_written = 0
            while num_written < len(lines):
                num_written += file.write(lines[num_written:])
        except OSError:
            with contextlib.suppress(OSError):
                file.truncate(self._file_bytes)
            raise
        self._file_bytes += len(lines)

    def _begin_file(self) -> FileIO:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        paths = _log_files(self._folder)
        began = datetime.now(UTC).replace(tzinfo=None)
        if paths:
            with contextlib.suppress(ValueError, OverflowError):
                began = max(began, datetime.strptime(paths[-1].name, f"events-{_STAMP}.jsonl") + timedelta(0, 0, 1))
        room_bytes = self._max_bytes - self._max_file_bytes
        for path in reversed(paths):
            with contextlib.suppress(FileNotFoundError):
                room_bytes -= path.stat().st_size
                if room_bytes < 0:
                    path.unlink()
        self._file_bytes = 0
        return FileIO(self._folder / f"events-{began:{_STAMP}}.jsonl", "a", opener=_open_privately)


def _log_files(folder: Path) -> list[Path]:
    """Oldest first."""
    return sorted(path for path in folder.iterdir() if _NAME.fullmatch(path.name))


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)
