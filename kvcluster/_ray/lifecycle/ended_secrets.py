"""Keeps the versions of groups' secrets on Ray's head node, where the cluster's next run finds them."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import ray

from kvcluster._core.errors import KVClusterError
from kvcluster._core.group_secrets import SecretVersions
from kvcluster._pool.memory.mounts import MEMORY_FILE_SYSTEMS, file_system_of
from kvcluster._ray.actors.placement import head_node_id, may_autoscale
from kvcluster._ray.actors.roster import describe_error, live_nodes, run_on
from kvcluster._ray.gcs import Gcs
from kvcluster._ray.lifecycle.secret_versions import file_name, raise_versions, read_versions
from kvcluster._ray.runs import RunRecord

# This covers installing a runtime_env on the head.
_READ_TIMEOUT_S = 600.0
_WRITE_TIMEOUT_S = 30.0
# A container's own files are on an overlay, and go with it.
_EPHEMERAL_FILE_SYSTEMS = ("overlay", *MEMORY_FILE_SYSTEMS)

_Result = TypeVar("_Result")
_log = logging.getLogger(__name__)


def with_recorded_versions(proposal: RunRecord) -> RunRecord:
    """A new run's record, with what earlier runs of its admin secret have ended."""
    if proposal.is_secret_generated:
        return proposal
    try:
        versions = _on_head(_READ_TIMEOUT_S, _read, proposal.config.state_path, file_name(proposal.secret))
    except OSError as error:
        raise KVClusterError(f"cannot tell which groups' secrets have ended: {error}") from None
    return proposal.model_copy(update={"secret_versions": versions})


def record_versions(record: RunRecord, versions: SecretVersions) -> None:
    """Raises `OSError` if a later run could have this admin secret, and not find the versions."""
    place = record.config.state_path, file_name(record.secret)
    try:
        _on_head(_WRITE_TIMEOUT_S, _write, *place, versions, record.is_secret_generated)
    except OSError as error:
        if not record.is_secret_generated:
            raise
        _log.info("the versions of groups' secrets were not recorded: %s", error)


def _on_head(timeout_s: float, function: Callable[..., _Result], *arguments: Any) -> _Result:
    # This call has a deadline and Ray's own have none, so it goes first.
    Gcs.of_this_process(timeout_s).keys("")
    node_id = head_node_id(live_nodes())
    if node_id == ray.get_runtime_context().get_node_id():
        return function(*arguments)
    try:
        result: _Result = ray.get(run_on(node_id, function, *arguments), timeout=timeout_s)
    except ray.exceptions.RayError as error:
        raise OSError(describe_error(error).removeprefix("OSError: ")) from None
    return result


def _read(state_path: str | None, name: str) -> SecretVersions:
    # A cluster may have ended secrets before it was given a state_path.
    default = _default_folder() / name
    # In a container, the home folder may be one that the user cannot enter.
    versions = read_versions(default) if os.path.exists(default) else SecretVersions()
    return versions if state_path is None else versions.raised_to(read_versions(Path(state_path, name)))


def _write(state_path: str | None, name: str, versions: SecretVersions, is_generated: bool) -> None:
    folder = Path(state_path or _default_folder())
    # KubeRay and Ray's cluster launcher replace a head, with all its files.
    if state_path is None and (may_autoscale(live_nodes()) or file_system_of(folder) in _EPHEMERAL_FILE_SYSTEMS):
        raise OSError(f"its end would be recorded in {folder}, which does not outlast Ray's head node")
    try:
        raise_versions(folder / name, versions, is_generated)
    except OSError as error:
        raise OSError(f"its end cannot be recorded in {folder} on Ray's head node ({error})") from None


def _default_folder() -> Path:
    home = os.environ.get("XDG_STATE_HOME", "")
    return Path(home if os.path.isabs(home) else os.path.expanduser("~/.local/state"), "kvcluster")
