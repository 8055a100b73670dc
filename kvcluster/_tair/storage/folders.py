"""Blocking operations on the folders under a storage's root. None follows a link below the root."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from kvcluster._core.types import BoolArray, Records
from kvcluster._tair.storage.paths import file_name
from kvcluster._tair.storage.records import Folders, owners

_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
_FOLDER = os.O_RDONLY | os.O_DIRECTORY


@contextlib.contextmanager
def opened_folder(root: str, names: Sequence[str], create: bool = False) -> Iterator[int]:
    """A descriptor of the folder. Whoever may write to the root may use the new ones."""
    folder = os.open(root, _FOLDER)
    try:
        for name in names:
            is_new = create and _make_folder(name, folder)
            parent, folder = folder, os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=folder)
            try:
                if is_new:
                    _copy_access(os.fstat(parent), folder)
                    os.fsync(parent)
            finally:
                os.close(parent)
        yield folder
    finally:
        os.close(folder)


def _make_folder(name: str, parent: int) -> bool:
    try:
        os.mkdir(name, dir_fd=parent)
    except FileExistsError:
        return False
    return True


def _copy_access(parent: os.stat_result, folder: int) -> None:
    """As far as this user may, and the file system has owners and modes."""
    with contextlib.suppress(OSError):
        os.fchown(folder, -1, parent.st_gid)
        os.fchown(folder, parent.st_uid, -1)
    with contextlib.suppress(PermissionError):
        os.fchmod(folder, stat.S_IMODE(parent.st_mode))


def make_folders(root: str, wanted: Folders, on_step: Callable[[], None]) -> dict[int, str]:
    """Returns why that failed, by uid."""
    problems = {}
    for (uid, _), names in wanted.items():
        try:
            with opened_folder(root, names, create=True):
                on_step()
        except OSError as error:
            cause = "it is a link or a file" if error.errno in (errno.ENOTDIR, errno.ELOOP) else error.strerror
            problems[uid] = f"cannot use the folder {os.path.join(root, *names)}: {cause}"
    return problems


def delete_files(root: str, parts: Records, folders: Folders, on_step: Callable[[], None]) -> BoolArray:
    """Returns which of the parts' files could not be deleted."""
    errors = _for_each_file(root, parts, folders, on_step, lambda name, folder: os.unlink(name, dir_fd=folder))
    return ~np.isin(errors, (0, *_NOT_THERE))


def missing_files(root: str, parts: Records, folders: Folders, on_step: Callable[[], None]) -> BoolArray:
    errors = _for_each_file(root, parts, folders, on_step, lambda name, folder: os.lstat(name, dir_fd=folder))
    return np.isin(errors, _NOT_THERE)


def _for_each_file(
    root: str, parts: Records, folders: Folders, on_step: Callable[[], None], action: Callable[[str, int], object]
) -> list[int]:
    """Returns each part's errno, or 0."""
    names = list(map(file_name, parts["file_key"].tolist(), parts["file_tag"].tolist()))
    errors, by_owner = [0] * len(parts), dict[tuple[int, int], list[int]]()
    for index, owner in enumerate(owners(parts)):
        by_owner.setdefault(owner, []).append(index)
    for owner, indices in by_owner.items():
        try:
            with opened_folder(root, folders[owner]) as folder:
                for index in indices:
                    try:
                        action(names[index], folder)
                    except OSError as error:
                        errors[index] = error.errno or errno.EIO
                    on_step()
        except OSError as error:
            for index in indices:
                errors[index] = error.errno or errno.EIO
    return errors
