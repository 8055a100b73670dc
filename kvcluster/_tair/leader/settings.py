"""What the cluster's state says about shared files."""

import msgspec

from kvcluster._core.settings.shared_files import GroupPolicy, Storage

_PRESET_POLICY = GroupPolicy()


class FileSettings(msgspec.Struct, frozen=True):
    # This run, once it has taken over the registry that the preset storage keeps.
    restored_in: str = ""
    # All but the preset one, which the configuration names.
    storages: dict[str, Storage] = {}
    # By storage. Another manifest at the same path, such as on a node without the mount, has missed removals.
    directory_ids: dict[str, str] = {}
    # A group without an entry has the preset policy.
    policies: dict[str, GroupPolicy] = {}
    # By group: storages that are no longer candidates, but may still have its blocks.
    former_candidates: dict[str, list[str]] = {}
    # The instances that the gateway has registered. Its clients do that only once, so these never expire.
    kept_uids: frozenset[int] = frozenset()

    def policy_of(self, group: str) -> GroupPolicy:
        return self.policies.get(group, _PRESET_POLICY)

    def storages_of(self, group: str) -> list[str]:
        """The names of all storages that may have the group's blocks. Some may not exist."""
        return self.policy_of(group).candidates + self.former_candidates.get(group, [])
