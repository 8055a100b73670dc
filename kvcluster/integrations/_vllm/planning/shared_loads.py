"""Requests that would load the same prefix. vLLM shares a load's pages only once it has ended, so they take turns."""

from typing import Any, NamedTuple

from kvcluster._core.types import Int64Array


class _Load(NamedTuple):
    request: Any
    # Another request has enough in common with it if it has this key.
    position: int
    key: int

    @property
    def is_under_way(self) -> bool:
        """vLLM puts the pages into its own cache as it changes the status."""
        return bool(self.request.status.name == "WAITING_FOR_REMOTE_KVS")


class SharedLoads:
    """It has an entry or two for each request at most."""

    def __init__(self, is_of_use_in_part: bool) -> None:
        """With windows, vLLM can share a loaded prefix only whole."""
        self._is_of_use_in_part = is_of_use_in_part
        self._loads: dict[str, _Load] = {}
        # The load that a request has last waited for, and the blocks that vLLM had for it at that time.
        self._waits: dict[str, tuple[_Load, int]] = {}

    def add(self, request: Any, keys: Int64Array, start: int) -> None:
        # Nobody should wait for a long load of which it needs only the beginning.
        position = (start + len(keys)) // 2 if self._is_of_use_in_part else len(keys) - 1
        self._loads[request.request_id] = _Load(request, position, int(keys[position]))

    def should_wait(self, request_id: str, keys: Int64Array, start: int) -> bool:
        """Whether another request is loading much of `keys[start:]`."""
        if (wait := self._waits.get(request_id)) is not None:
            if wait[0].is_under_way:
                return True
            if start <= wait[1]:
                # That load gave it nothing. Failing loads would otherwise time out one after the other.
                return False
        for load in self._loads.values():
            if start <= load.position < len(keys) and keys[load.position] == load.key and load.is_under_way:
                self._waits[request_id] = load, start
                return True
        return False

    def forget(self, request_id: str) -> None:
        self._loads.pop(request_id, None)
        self._waits.pop(request_id, None)
