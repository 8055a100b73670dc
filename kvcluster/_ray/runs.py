"""The record in the GCS that says which run a cluster's name stands for. Imports no Ray."""

import json
import secrets
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvcluster._contract.config import Config
from kvcluster._contract.errors import KVClusterError
from kvcluster._contract.run import Run
from kvcluster._ray.gcs import Gcs


class RunRecord(BaseModel):
    """It is the first thing that `up` writes and the last that `down` deletes, so either can be resumed."""

    model_config = ConfigDict(frozen=True)

    version: Literal[1] = 1
    run_id: str = Field(default_factory=lambda: secrets.token_hex(6))
    config: Config
    secret: str = Field(default_factory=lambda: secrets.token_hex(32), repr=False)
    state: Literal["running", "stopping", "purging"] = "running"

    def as_run(self) -> Run:
        return Run(self.run_id, self.config, self.secret)

    def encode(self) -> bytes:
        # A path that is not valid UTF-8 survives the standard library's escapes, but not pydantic's writer.
        return json.dumps(self.model_dump()).encode()


def read_run(gcs: Gcs, name: str) -> RunRecord | None:
    data = gcs.get(name)
    try:
        return None if data is None else RunRecord.model_validate(json.loads(data))
    except ValidationError:
        raise KVClusterError(f"cluster {name!r} was started by another release of kvcluster; use that one") from None


def reread_run(gcs: Gcs, name: str, run_id: str) -> RunRecord | None:
    """The record as it is now, or None if that run has ended."""
    record = read_run(gcs, name)
    return record if record is not None and record.run_id == run_id else None


def list_runs(gcs: Gcs) -> list[RunRecord]:
    return [record for name in gcs.keys("") if (record := read_run(gcs, name))]


def find_managers(gcs: Gcs, name: str) -> tuple[list[str], str] | None:
    """The managers' addresses and the secret of the cluster of that name, if there is one."""
    from kvcluster._contract.directory import manager_addresses

    record = read_run(gcs, name)
    return None if record is None else (manager_addresses(gcs.of_run(record.run_id)), record.secret)
