"""Groups' secrets, and the names of the instances that are registered with them.

A group's secret follows from the admin secret, the group's name and a version, so no server stores one. Its holder
presents a *claim* in the clear, and proves that it has the *key* that the admin secret gives for that claim.
"""

import hmac
import re
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import quote, unquote

CLAIM_BYTES = 16
ADMIN_CLAIM = bytes(CLAIM_BYTES)
_PREFIX = "kvgroup1."
# More than a cluster's state names: its groups, and those that it has removed.
_MAX_NAMED_GROUPS = 2048
_SECRET = re.compile(re.escape(_PREFIX) + r"(\S+)\.([0-9a-f]{32})([0-9a-f]{64})")


class Credentials(NamedTuple):
    claim: bytes
    key: bytes
    # None for the admin secret.
    group: str | None


@dataclass(frozen=True)
class SecretVersions:
    """The lowest version of each group's secret that has not ended."""

    by_group: dict[str, int] = field(default_factory=dict)
    # It covers the groups whose names have had to be forgotten.
    of_other_groups: int = 0

    def of(self, group: str) -> int:
        return self.by_group.get(group, self.of_other_groups)

    def raised_to(self, newer: "SecretVersions") -> "SecretVersions":
        """No version falls. If there are too many names, those that `newer` lacks are forgotten first."""
        versions = {name: version for name, version in self.by_group.items() if name not in newer.by_group}
        versions |= {name: max(version, self.by_group.get(name, 0)) for name, version in newer.by_group.items()}
        forgotten = [versions.pop(name) for name in list(versions)[:-_MAX_NAMED_GROUPS]]
        return SecretVersions(versions, max(self.of_other_groups, newer.of_other_groups, *forgotten))


def claim_of(admin_secret: str, group: str, version: int) -> bytes:
    """Only an admin can compute it, so a claim does not tell which groups exist."""
    return hmac.digest(admin_secret.encode(), f"claim {version} {group}".encode(), "sha256")[:CLAIM_BYTES]


def key_for(admin_secret: str, claim: bytes) -> bytes:
    key = admin_secret.encode()
    return key if claim == ADMIN_CLAIM else hmac.digest(key, b"key " + claim, "sha256")


def group_secret(admin_secret: str, group: str, version: int) -> str:
    claim = claim_of(admin_secret, group, version)
    return f"{_PREFIX}{quote(group, safe='')}.{claim.hex()}{key_for(admin_secret, claim).hex()}"


def metrics_token(admin_secret: str) -> str:
    """A scraper sends it in the clear, so it opens nothing but the names in the metrics."""
    return hmac.digest(admin_secret.encode(), b"metrics token", "sha256").hex()


def alias_of(admin_secret: str, name: str) -> str:
    """What stands for a group or an instance in the metrics, for a scraper without the token."""
    digest = hmac.digest(admin_secret.encode(), b"alias " + name.encode("utf-8", "surrogatepass"), "sha256")
    return f"hidden-{digest[:8].hex()}"


def read_secret(secret: str) -> Credentials:
    """The group that a secret names only informs its holder. Servers go by the claim."""
    if parts := _SECRET.fullmatch(secret):
        return Credentials(bytes.fromhex(parts[2]), bytes.fromhex(parts[3]), unquote(parts[1]))
    return Credentials(ADMIN_CLAIM, secret.encode(), None)


def listed_id(group: str, own_id: str) -> str:
    """The id under which the cluster lists an instance that a group's secret has registered as `own_id`."""
    return f"{group.replace('%', '%25').replace('/', '%2F')}/{own_id}"
