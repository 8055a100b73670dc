"""Which code a process runs. Imports no Ray."""

import hashlib
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict

# These say how Ray prepares an environment, and not what is in it.
_INCIDENTAL_FIELDS = ("config", "excludes")
# Ray sets the first kind anew for each job, and settings are compared by themselves.
_INCIDENTAL_VARIABLES = ("RAY_", "KVCLUSTER_")


class Release(BaseModel):
    model_config = ConfigDict(frozen=True)

    version: str = ""
    digest: str = ""
    # A digest of each field of the runtime_env, whose values may be secret.
    environment: dict[str, str] = {}

    def __str__(self) -> str:
        return f"{self.version} ({self.digest})"


def this_release(environment: Mapping[str, str]) -> Release:
    """The package's source as it is on disk now, which is what a new actor would load."""
    package, digest = Path(__file__).parents[2], hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        # An editor's lock file, such as `.#arena.py`, is no module.
        if path.stem.isidentifier():
            digest.update(f"{path.relative_to(package)}\0".encode() + path.read_bytes() + b"\0")
    version = sys.modules[package.name].__version__
    return Release(version=version, digest=digest.hexdigest()[:12], environment=dict(environment))


def describe_environment(runtime_env: Mapping[str, Any]) -> dict[str, str]:
    fields = {name: value for name, value in runtime_env.items() if name[0] != "_" and name not in _INCIDENTAL_FIELDS}
    variables = fields.get("env_vars") or {}
    fields["env_vars"] = {name: text for name, text in variables.items() if not name.startswith(_INCIDENTAL_VARIABLES)}
    return {name: digest_of(value) for name, value in fields.items() if value}


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:12]


def format_versions() -> dict[str, int]:
    """What old and new actors must agree on while they run side by side. This loads numba."""
    from kvcluster._arena import arena
    from kvcluster._manager.consensus import state
    from kvcluster._pool.disk import folder as disk_folder
    from kvcluster._protocol.messages import PROTOCOL_VERSION
    from kvcluster._tair.storage import records as manifest_records

    return {
        "wire protocol": PROTOCOL_VERSION,
        "state": state.FORMAT_VERSION,
        "arena": arena.FORMAT_VERSION,
        "disk tier": disk_folder.FORMAT_VERSION,
        "manifest of shared files": manifest_records.FORMAT_VERSION,
    }
