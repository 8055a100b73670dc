"""The processes of compare_fleet.py that run another commit's code, which is first on their `PYTHONPATH`.

The cluster is driven through the API that 0.1.0 documents. Only the private Ray and the blocks' contents come from the
commit's own `replay`.
"""

import os
import sys
from collections import Counter
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection

import numpy as np

import kvcluster
from kvcluster._workloads.content import Content


def host(pipe):
    from kvcluster._workloads.replay.private import LocalRay

    with LocalRay() as ray, ExitStack() as running:
        while True:
            command, *arguments = pipe.recv()
            reply = None
            if command == "start":
                num_nodes, memory_bytes = arguments
                for _ in range(num_nodes - len(ray.node_ids)):
                    ray.add_node()
                config = kvcluster.Config(name=f"bench-{os.urandom(4).hex()}", memory_bytes=memory_bytes)
                cluster = running.enter_context(kvcluster.start(config))
            elif command == "down":
                running.close()
            elif command == "client_env":
                reply = cluster.client_env()
            else:
                reply = cluster.status().model_dump_json()
            pipe.send(reply)


class PerRankEngine:
    """The calls of 0.1.0's vLLM connector: the scheduler's `match`, and on each rank a `get` and a `put` per save."""

    def __init__(self, stub, node_id, instance_id, block_size, num_ranks, part_bytes):
        specs = {f"tp{rank}": part_bytes for rank in range(num_ranks)}
        model = kvcluster.ModelDeployment(model_name="kvcluster-workload", dtype="uint8")
        self.scheduler, *caches = (
            kvcluster.Cache(stub, instance_id, block_size, specs, model, node_id=node_id) for _ in range(1 + num_ranks)
        )
        self._ranks = dict(zip(specs, caches, strict=True))
        self._block_size, self._content = block_size, Content(num_ranks * part_bytes)

    def serve(self, keys, num_tokens, output_keys, counts):
        num_hits = self.scheduler.match(keys, num_tokens=num_tokens)
        if num_hits:
            num_hits = self._load(keys[:num_hits], counts)
        counts.update(input_tokens=num_tokens, hit_tokens=num_hits * self._block_size, read_blocks=num_hits)
        self._save(keys, num_hits, counts)
        if output_keys is not None:
            self._save(output_keys, len(keys), counts)

    def _load(self, keys, counts):
        out, num_read = self._content.blank(len(keys)), len(keys)
        for cache, parts in self._by_rank(out):
            mapped_bytes, streamed_bytes = cache.counters.mapped_bytes, cache.counters.streamed_bytes
            num_read = min(num_read, cache.get(keys, parts, is_repeat=True))
            counts["local_read_bytes"] += cache.counters.mapped_bytes - mapped_bytes
            counts["remote_read_bytes"] += cache.counters.streamed_bytes - streamed_bytes
        counts["wrong_blocks"] += self._content.count_wrong(keys[:num_read], out[:num_read])
        return num_read

    def _save(self, keys, offset, counts):
        if offset < len(keys):
            results = [
                cache.put(keys, parts, offset) for cache, parts in self._by_rank(self._content.of(keys[offset:]))
            ]
            counts["stored_blocks"] += max(result.num_stored for result in results)
            counts["unstored_blocks"] += max(result.num_failed for result in results)

    def _by_rank(self, blocks):
        for (spec, cache), parts in zip(self._ranks.items(), np.hsplit(blocks, len(self._ranks)), strict=True):
            yield cache, {spec: parts}


def engines(pipe, env, shape):
    """Answer as `run_engines` does. A commit that has that function knows its own connector's calls."""
    with suppress(ImportError):
        from kvcluster._workloads.bench.fleet import run_engines

        run_engines(pipe, env, shape)
    stub = kvcluster.connect(address=env["KVCLUSTER_ADDRESS"], secret=env["KVCLUSTER_SECRET"])
    by_node = {}
    while True:
        command, jobs = pipe.recv()
        counts = Counter()
        for node_id, keys, num_tokens, output_keys in jobs:
            if node_id not in by_node:
                by_node[node_id] = PerRankEngine(stub, node_id, **shape)
            if command == "match":
                counts["matched_blocks"] += by_node[node_id].scheduler.match(keys, is_repeat=True)
            else:
                by_node[node_id].serve(keys, num_tokens, output_keys, counts)
        pipe.send(dict(counts))


if __name__ == "__main__":
    assert kvcluster.__file__.startswith(os.getcwd()), f"{kvcluster.__file__} is not the commit's package"
    os.set_inheritable(int(sys.argv[2]), False)
    connection = Connection(int(sys.argv[2]))
    with suppress(EOFError, BrokenPipeError):
        {"host": host, "engines": engines}[sys.argv[1]](connection, *connection.recv())
