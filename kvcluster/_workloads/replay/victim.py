"""A client that does little but write, so that it can be caught in the middle of a write."""

import json
import os
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from kvcluster import Stub
from kvcluster._workloads.content import Content, numbered_keys
from kvcluster._workloads.processes import RECOVERY_TIMEOUT_S, stopped
from kvcluster._workloads.replay.load import start_actor
from kvcluster._workloads.testbed import open_cache

# Shorter than most stops, so that the victim often wakes up as a late writer.
_WRITE_TIMEOUT_S = 1.0
_MAX_WRITE_BLOCKS = 64
# Long enough for a message that was on its way to be handled.
_SETTLE_S = 0.02


class _Writer:
    def pid(self) -> int:
        return os.getpid()

    def write_for_ever(
        self, stub: Stub, instance_id: str, block_bytes: int, num_blocks: int, node_id: str, shared_memory: bool
    ) -> None:
        cache = open_cache(
            stub, instance_id, block_bytes, node_id=node_id, shared_memory=shared_memory, timeout_s=_WRITE_TIMEOUT_S
        )
        keys = numbered_keys(0, num_blocks)
        blocks = Content(block_bytes).of(keys)
        while True:
            stub.remove_cache("", instance_id, keys, [], 0)
            cache.put(keys, blocks)


@contextmanager
def writer_stopped_in_mid_write(
    stub: Stub,
    instance_id: str,
    block_bytes: int,
    *,
    max_blocks: int,
    node_id: str,
    host_node_id: str,
    shared_memory: bool,
) -> Iterator[int]:
    """Yield the pid of a stopped client that has an open write. Afterwards it runs on for a moment, and is ended."""
    writer = start_actor(_Writer, host_node_id=host_node_id)
    try:
        pid = ray.get(writer.pid.remote(), timeout=RECOVERY_TIMEOUT_S)
        num_blocks = max(1, min(max_blocks, _MAX_WRITE_BLOCKS))
        writer.write_for_ever.remote(stub, instance_id, block_bytes, num_blocks, node_id, shared_memory)
        deadline_s = time.monotonic() + RECOVERY_TIMEOUT_S
        while time.monotonic() < deadline_s:
            time.sleep(random.uniform(0, 2 * _SETTLE_S))
            with stopped(pid):
                time.sleep(_SETTLE_S)
                if _is_writing(stub, instance_id):
                    yield pid
                    break
        else:
            raise TimeoutError(f"no client could be caught in mid-write within {RECOVERY_TIMEOUT_S:g} s")
        time.sleep(10 * _SETTLE_S)
    finally:
        ray.kill(writer)


def _is_writing(stub: Stub, instance_id: str) -> bool:
    code, found = stub.get_cache_meta("", instance_id, numbered_keys(0, 1), [], 0, 0)
    return not code and found is not None and json.loads(found.metas[0])["status"] == "CLS_WRITING"
