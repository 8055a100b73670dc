"""A client that writes through a fault, to learn how long the outage was and whether any finished write was lost."""

import itertools
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np

from kvcluster import Cache, ClientErrorCode, GroupConfig, Stub
from kvcluster._workloads.content import Content, numbered_keys
from kvcluster._workloads.processes import wait_for
from kvcluster._workloads.testbed import open_cache, unique_name

GROUP = "witness"
_BLOCK_BYTES = 64
_MAX_BLOCKS = 8192
# Twice what is ever stored. A group within its quota is not evicted, so eviction explains no missing block.
QUOTA_BYTES = 2 * _MAX_BLOCKS * _BLOCK_BYTES
GROUPS = {GROUP: GroupConfig(quota_bytes=QUOTA_BYTES)}
_PAUSE_S = 0.005
_KEEP_EVERY = 8


class Witness:
    """Writes one small block after another, each read back at once, and remembers those that were acknowledged."""

    def __init__(self, stub: Stub, *, also_needs: Callable[[], bool] = lambda: True, grace_s: float = 10.0) -> None:
        """A probe succeeds only if `also_needs` does. A block counts as lost after `grace_s` of misses."""
        self.instance_id = unique_name("witness")
        self.num_checked = self.num_lost = self.num_wrong = self.num_revived = 0
        self.longest_gap_s = 0.0
        self._stub = stub
        self._also_needs = also_needs
        self._grace_s = grace_s
        self._content = Content(_BLOCK_BYTES)
        self._numbers = itertools.count()
        self._caches: list[Cache] = []
        # The node of each acknowledged block, or None if a fault came between the write and the question.
        self._nodes_by_key: dict[int, str | None] = {}
        self._removed_keys: list[int] = []
        self._success_began_s = 0.0

    def write_to(self, node_ids: Sequence[str]) -> None:
        """From now on, write to the pools of these nodes in turn."""
        self.close()
        self._caches = [
            open_cache(self._stub, self.instance_id, _BLOCK_BYTES, group=GROUP, node_id=node_id) for node_id in node_ids
        ]

    def close(self) -> None:
        while self._caches:
            self._caches.pop().close()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Probe from before the body until service is back after it. `longest_gap_s` then holds the outage."""
        stop = threading.Event()
        with ThreadPoolExecutor(1, "witness") as executor:
            self._probing = executor.submit(self._probe_until, stop)
            try:
                self.wait_for_service()
                yield
                self.wait_for_service()
            finally:
                stop.set()
            self.longest_gap_s = self._probing.result()

    def wait_for_service(self) -> None:
        """While watching, wait for the success of a probe that begins after now."""
        now_s = time.monotonic()
        wait_for(lambda: self._success_began_s > now_s or self._probing.done(), "a write and a read to succeed")

    def locate_again(self) -> None:
        """Blocks move between pools, so ask where they are now."""
        for key in list(self._nodes_by_key):
            self._nodes_by_key[key] = self._node_of(key)

    def audit(self, emptied_node_ids: Collection[str] = ()) -> int:
        """Return how many acknowledged blocks are gone, apart from those that the emptied nodes may have held.

        Call it on a whole cluster. Most blocks are then removed, and the next audit checks that they stay so.
        """
        excused_nodes = {*emptied_node_ids, None} if emptied_node_ids else set()
        missing = {key for key in self._nodes_by_key if not self._read(self._caches[0], key)}
        excused = {key for key in missing if self._nodes_by_key[key] in excused_nodes}
        lost = self._still_missing(missing - excused)
        self.num_checked += len(self._nodes_by_key) - len(excused)
        self.num_lost += len(lost)
        self.num_revived += sum(self._caches[0].match([key]) for key in self._removed_keys)

        kept = [key for key in self._nodes_by_key if key not in missing][::_KEEP_EVERY]
        self._removed_keys = list(self._nodes_by_key.keys() - kept)
        if self._removed_keys:
            wait_for(lambda: self._remove(self._removed_keys), "a removal to be acknowledged")
        self._nodes_by_key = {key: self._node_of(key) for key in kept}
        return len(lost)

    def _probe_until(self, stop: threading.Event) -> float:
        longest_gap_s = 0.0
        last_success_s = None
        caches = itertools.cycle(self._caches)
        while not stop.wait(_PAUSE_S):
            began_s = time.monotonic()
            if self._probe(next(caches)) and self._also_needs():
                now_s = time.monotonic()
                longest_gap_s = max(longest_gap_s, now_s - (last_success_s or now_s))
                last_success_s, self._success_began_s = now_s, began_s
        return longest_gap_s

    def _probe(self, cache: Cache) -> bool:
        keys = numbered_keys(next(self._numbers), 1)
        key = int(keys[0])
        if not cache.put(keys, self._content.of(keys)).num_stored:
            return False
        is_readable = self._read(cache, key)
        if len(self._nodes_by_key) < _MAX_BLOCKS:
            self._nodes_by_key[key] = self._node_of(key)
        else:
            self._remove([key])
        return is_readable

    def _read(self, cache: Cache, key: int) -> bool:
        keys, out = np.array([key], np.int64), self._content.blank(1)
        if not cache.get(keys, out):
            return False
        self.num_wrong += self._content.count_wrong(keys, out)
        return True

    def _still_missing(self, keys: set[int]) -> set[int]:
        def all_found() -> bool:
            keys.difference_update([key for key in keys if self._read(self._caches[0], key)])
            return not keys

        with suppress(TimeoutError):
            wait_for(all_found, "blocks to come back", self._grace_s)
        return keys

    def _node_of(self, key: int) -> str | None:
        return next((node_id for node_id, num_hits in self._caches[0].locate([key]).items() if num_hits), None)

    def _remove(self, keys: list[int]) -> bool:
        return self._stub.remove_cache("", self.instance_id, keys, [], 0) == ClientErrorCode.ER_OK
