"""This process's connection to Ray, where kvcluster had to make it."""

import threading
from typing import Literal

import ray

from kvcluster._core.errors import KVClusterError
from kvcluster._ray import discovery
from kvcluster._ray.actors.roster import describe_error
from kvcluster._ray.gcs import Gcs
from kvcluster._ray.private_ray import control, loopback
from kvcluster._ray.private_ray.local import LocalRay

# What to do when no Ray is running: nothing, or start one that ends with this process, or one that lasts.
Fallback = Literal["none", "private", "lasting"]

_lock = threading.RLock()
_local: LocalRay | None = None


def connect(fallback: Fallback) -> bool:
    """Make sure that this process is connected to a Ray. Returns whether it is."""
    global _local
    with _lock:
        if ray.is_initialized():
            return True
        if _local is not None and control.connected_folder != control.lasting_folder():
            _local.stop()  # The user has disconnected from it with `ray.shutdown()`.
        _local = control.connected_folder = None
        address = discovery.configured_ray_address() or discovery.enclosing_ray_address()
        is_lasting = address is None and discovery.has_lasting_ray()
        if not is_lasting and (address := address or discovery.started_ray_address()):
            try:
                loopback.become_driver(address)
            except Exception as error:  # Ray raises several unrelated types, which vary by release.
                raise KVClusterError(f"cannot join the Ray at {address}: {describe_error(error)}") from error
        elif is_lasting or fallback != "none":
            _local = LocalRay(lasting=is_lasting or fallback == "lasting", quiet=False).start()
        return bool(ray.is_initialized())


def stop_ray_if_unused(gcs: Gcs) -> None:
    """Stop a Ray that was started only to hold clusters, once it holds none."""
    global _local
    with _lock:
        if _local is None or not ray.is_initialized():
            return
        if ray.get_runtime_context().gcs_address == _local.address and not gcs.keys(""):
            local, _local = _local, None
            local.stop()
