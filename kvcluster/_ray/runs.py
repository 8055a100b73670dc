"""The record in the GCS that says which run a cluster's name stands for. Imports no Ray."""

import json
import secrets
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvcluster._core.announcements import manager_addresses
from kvcluster._core.errors import KVClusterError
from kvcluster._core.group_secrets import SecretVersions
from kvcluster._core.run import Run
from kvcluster._core.settings.config import Config, GroupConfig
from kvcluster._ray.gcs import Gcs
from kvcluster._ray.upgrade.release import Release


class RunRecord(BaseModel):
    """It is the first thing that `up` writes and the last that `down` deletes, so either can be resumed."""

    model_config = ConfigDict(frozen=True)

    version: Literal[1] = 1
    run_id: str = Field(default_factory=lambda: secrets.token_hex(6))
    config: Config
    secret: str = Field(default_factory=lambda: secrets.token_hex(32), repr=False)
    state: Literal["running", "stopping", "purging"] = "running"
    release: Release = Release()
    # The settings that a file last decided.
    from_file: list[str] = []
    # Whether kvcluster made the secret, so that no earlier run has had it.
    is_secret_generated: bool = False
    # What earlier runs with this secret had recorded when this one began.
    secret_versions: SecretVersions = SecretVersions()

    def as_run(self) -> Run:
        return Run(
            self.run_id, self.config, self.secret, self.secret_versions, is_secret_generated=self.is_secret_generated
        )

    def encode(self) -> bytes:
        # A path that is not valid UTF-8 survives the standard library's escapes, but not pydantic's writer.
        return json.dumps(self.model_dump()).encode()


def read_run(gcs: Gcs, name: str) -> RunRecord | None:
    if (data := gcs.get(name)) is None:
        return None
    try:
        fields = json.loads(data)
        # During `up --apply`, the old actors read a record that may have settings which they do not know.
        config = _known(fields["config"], Config)
        config["groups"] = {group: _known(each, GroupConfig) for group, each in config.get("groups", {}).items()}
        return RunRecord.model_validate(fields | {"config": config})
    except (ValidationError, KeyError):
        raise KVClusterError(f"cluster {name!r} was started by another release of kvcluster; use that one") from None


def _known(values: dict[str, Any], model: type[BaseModel]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key in model.model_fields}


def reread_run(gcs: Gcs, name: str, run_id: str) -> RunRecord | None:
    """The record as it is now, or None if that run has ended."""
    record = read_run(gcs, name)
    return record if record is not None and record.run_id == run_id else None


def list_runs(gcs: Gcs) -> list[RunRecord]:
    return [record for name in gcs.keys("") if (record := read_run(gcs, name))]


def find_managers(gcs: Gcs, name: str) -> tuple[list[str], str] | None:
    """The managers' addresses and the secret of the cluster of that name, if there is one."""
    if (data := gcs.get(name)) is None:
        return None
    # Only the fields that never change, so that a client finds a later release's cluster, whatever its settings.
    fields = json.loads(data)
    return manager_addresses(gcs.of_run(fields["run_id"])), fields["secret"]
