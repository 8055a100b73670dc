"""The files that keep ended secrets ended when Ray's GCS has gone: one for each admin secret. Every call blocks."""

import contextlib
import fcntl
import hmac
import os
from pathlib import Path

import msgspec

from kvcluster._core.group_secrets import SecretVersions

FORMAT_VERSION = 1
_PATTERN = "secret-versions-*.json"
# Each run that makes its own admin secret has a file, in case a later run is given that secret.
_MAX_GENERATED = 64


class _Versioned(msgspec.Struct):
    version: int


class _VersionsFile(_Versioned):
    # Whether kvcluster made the admin secret, and no run has been given it.
    is_generated: bool
    secret_versions: SecretVersions


def file_name(admin_secret: str) -> str:
    """A group's secret does not depend on its cluster's name, so neither does the file."""
    return _PATTERN.replace("*", hmac.digest(admin_secret.encode(), b"secret versions", "sha256")[:16].hex())


def read_versions(path: Path) -> SecretVersions:
    """Raises `OSError` for a file that cannot be reached or understood, since ignoring it would revive secrets."""
    try:
        return _read(path).secret_versions
    except (FileNotFoundError, NotADirectoryError):
        return SecretVersions()


def raise_versions(path: Path, versions: SecretVersions, is_generated: bool) -> None:
    """Add these versions to the file, durably. Raises `OSError`."""
    folder = path.parent
    folder.mkdir(0o700, parents=True, exist_ok=True)
    with open(os.open(folder / "lock", os.O_RDWR | os.O_CREAT, 0o600), "r+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        known = _read(path) if path.exists() else _VersionsFile(FORMAT_VERSION, is_generated, SecretVersions())
        raised = known.secret_versions.raised_to(versions)
        _write(path, _VersionsFile(FORMAT_VERSION, is_generated and known.is_generated, raised))
        _forget_old_generated(folder)


def _read(path: Path) -> _VersionsFile:
    data = path.read_bytes()
    try:
        if (version := msgspec.json.decode(data, type=_Versioned).version) != FORMAT_VERSION:
            raise OSError(f"{path} has format version {version}; this release reads {FORMAT_VERSION}")
        return msgspec.json.decode(data, type=_VersionsFile)
    except ValueError as error:
        raise OSError(f"{path} is damaged: {error}") from None


def _write(path: Path, content: _VersionsFile) -> None:
    new_path = path.with_suffix(".new")
    with open(os.open(new_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600), "wb") as file:
        file.write(msgspec.json.encode(content))
        file.flush()
        os.fsync(file.fileno())
    new_path.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _forget_old_generated(folder: Path) -> None:
    generated = []
    for path in folder.glob(_PATTERN):
        with contextlib.suppress(OSError):
            if _read(path).is_generated:
                generated.append((path.stat().st_mtime_ns, path))
    for _, path in sorted(generated)[:-_MAX_GENERATED]:
        path.unlink()
