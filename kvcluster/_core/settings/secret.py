"""Secrets that users keep in files or in the environment. No message here holds one."""

import os
from pathlib import Path

from kvcluster._core.group_secrets import read_secret
from kvcluster._core.settings.text import read_text_file

_MIN_ADMIN_SECRET_CHARS = 16


def secret_from_environment() -> str:
    """`KVCLUSTER_SECRET`, or the content of the file `KVCLUSTER_SECRET_FILE`, or nothing."""
    secret, path = _variable("KVCLUSTER_SECRET"), _variable("KVCLUSTER_SECRET_FILE")
    return secret if secret or not path else _read_file(path)


def given_secret(secret_file: str | None) -> str:
    """What `up` is told that the secret is: the content of the file, or `KVCLUSTER_SECRET`, or nothing."""
    secret = _variable("KVCLUSTER_SECRET")
    in_file = secret if secret_file is None else _read_file(secret_file)
    if secret and secret != in_file:
        raise ValueError(f"KVCLUSTER_SECRET and {secret_file} hold different secrets: give only one")
    return in_file


def check_admin_secret(secret: str) -> None:
    if (group := read_secret(secret).group) is not None:
        raise ValueError(f"the given secret is that of group {group!r}, and cannot become a cluster's admin secret")
    if len(secret) < _MIN_ADMIN_SECRET_CHARS or not (secret.isascii() and secret.isprintable()) or " " in secret:
        raise ValueError(
            f"a cluster's secret takes at least {_MIN_ADMIN_SECRET_CHARS} printable ASCII characters and no space; "
            "`openssl rand -hex 32` makes one"
        )


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _read_file(path: str) -> str:
    words = read_text_file(Path(path).expanduser()).split()
    if len(words) != 1:
        raise ValueError(f"{path} must hold the cluster's secret and nothing else")
    return words[0]
