"""`connect`: a `Stub` for a cluster, by address or by name."""

import os

from kvcluster._client.stub.stub import Stub
from kvcluster._core.settings.config import cluster_name
from kvcluster._core.settings.secret import secret_from_environment
from kvcluster._net.sockets import split_address
from kvcluster._ray.discovery import ByName


def connect(
    name: str | None = None, *, address: str | None = None, secret: str | None = None, timeout_s: float = 5.0
) -> Stub:
    """Return a `Stub`, without waiting for the cluster or needing it to be up.

    `address` is the `host:port` of a manager, a pool or the publisher, or several with commas between; a host may be a
    DNS name whose records change. Ray is then never imported, and the secret is `secret`, `KVCLUSTER_SECRET` or the
    content of the file `KVCLUSTER_SECRET_FILE`. With `name`, the cluster is found through Ray.
    With neither, `KVCLUSTER_ADDRESS` is used if it is set, and otherwise `KVCLUSTER_NAME` or "default".
    """
    if address is None and name is None:
        address = os.environ.get("KVCLUSTER_ADDRESS", "").strip() or None
    elif address is not None and name is not None:
        raise ValueError("give a cluster's name or its address, not both")
    if address is not None:
        return Stub(_split_addresses(address), _find_secret(secret), timeout_s=timeout_s)
    if secret is not None:
        raise ValueError("a secret goes with an address; a cluster that is found by name supplies its own")
    discover = ByName(cluster_name(name))
    discover.load_ray_if_needed()
    return Stub(discover=discover, timeout_s=timeout_s)


def _split_addresses(text: str) -> list[str]:
    addresses = text.replace(",", " ").split()
    for address in addresses or [text]:
        split_address(address)
    return addresses


def _find_secret(secret: str | None) -> str:
    secret = secret_from_environment() if secret is None else secret
    if not secret.strip():
        raise ValueError("an address needs the cluster's secret: set KVCLUSTER_SECRET or KVCLUSTER_SECRET_FILE")
    return secret.strip()
