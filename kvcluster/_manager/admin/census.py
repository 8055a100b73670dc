"""What a registration must know of all other instances, kept up to date so that it need not walk them."""

from collections import Counter

from msgspec import msgpack

from kvcluster._core.definition import InstanceDefinition
from kvcluster._manager.consensus.state import Instance, State
from kvcluster._manager.consensus.tracked import changed_keys
from kvcluster._manager.tasks import Task

_SLICE_BYTES = 64 << 10
_SLICE_INSTANCES = 128


def encoded_bytes(definition: InstanceDefinition) -> int:
    return len(msgpack.encode(definition))


class Census:
    """It is taken when a term first needs it, so an election does not wait for it."""

    def __init__(self) -> None:
        self.by_name_in_group: dict[tuple[str, str], Instance] = {}
        # By group: how many instances it has, and the size of their definitions.
        self.num_instances: Counter[str] = Counter()
        self.num_bytes: Counter[str] = Counter()
        self.total_bytes = 0
        self._instances: dict[str, Instance] = {}
        self._has_begun = self._is_taken = False

    def take(self, state: State) -> Task[None]:
        """Count all instances a slice at a time, unless that has been done. Call it before `follow`."""
        if self._has_begun:
            if not self._is_taken:
                yield lambda: self._is_taken
            return
        self._has_begun, self._instances, pause_at_bytes = True, state.instances, _SLICE_BYTES
        for count, instance in enumerate(state.instances.values(), 1):
            self._count(instance, 1)
            if self.total_bytes >= pause_at_bytes or not count % _SLICE_INSTANCES:
                pause_at_bytes = self.total_bytes + _SLICE_BYTES
                yield None
        self._is_taken = True

    def follow(self, state: State) -> None:
        if not self._is_taken:
            return
        old, self._instances = self._instances, state.instances
        names = changed_keys(old, state.instances)
        for instances, sign in ((old, -1), (state.instances, 1)):
            for name in names:
                if name in instances:
                    self._count(instances[name], sign)

    def _count(self, instance: Instance, sign: int) -> None:
        group, num_bytes = instance.definition.group, encoded_bytes(instance.definition)
        self.num_instances[group] += sign
        self.num_bytes[group] += sign * num_bytes
        self.total_bytes += sign * num_bytes
        if sign > 0:
            self.by_name_in_group[instance.name_in_group] = instance
        else:
            self.by_name_in_group.pop(instance.name_in_group, None)
        if not self.num_instances[group]:
            del self.num_instances[group], self.num_bytes[group]
