"""Groups' secrets, and the names of the instances that are registered with them.

A group's secret follows from the admin secret, the group's name and a version, so no server stores one. Its holder
presents a *claim* in the clear, and proves that it has the *key* that the admin secret gives for that claim.
"""

import hmac
import re
from typing import NamedTuple
from urllib.parse import quote, unquote

CLAIM_BYTES = 16
ADMIN_CLAIM = bytes(CLAIM_BYTES)
_PREFIX = "kvgroup1."
_SECRET = re.compile(re.escape(_PREFIX) + r"(\S+)\.([0-9a-f]{32})([0-9a-f]{64})")


class Credentials(NamedTuple):
    claim: bytes
    key: bytes
    # None for the admin secret.
    group: str | None


def claim_of(admin_secret: str, group: str, version: int) -> bytes:
    """Only an admin can compute it, so a claim does not tell which groups exist."""
    return hmac.digest(admin_secret.encode(), f"claim {version} {group}".encode(), "sha256")[:CLAIM_BYTES]


def key_for(admin_secret: str, claim: bytes) -> bytes:
    key = admin_secret.encode()
    return key if claim == ADMIN_CLAIM else hmac.digest(key, b"key " + claim, "sha256")


def group_secret(admin_secret: str, group: str, version: int) -> str:
    claim = claim_of(admin_secret, group, version)
    return f"{_PREFIX}{quote(group, safe='')}.{claim.hex()}{key_for(admin_secret, claim).hex()}"


def read_secret(secret: str) -> Credentials:
    """The group that a secret names only informs its holder. Servers go by the claim."""
    if parts := _SECRET.fullmatch(secret):
        return Credentials(bytes.fromhex(parts[2]), bytes.fromhex(parts[3]), unquote(parts[1]))
    return Credentials(ADMIN_CLAIM, secret.encode(), None)


def listed_id(group: str, own_id: str) -> str:
    """The id under which the cluster lists an instance that a group's secret has registered as `own_id`."""
    return f"{group.replace('%', '%25').replace('/', '%2F')}/{own_id}"
