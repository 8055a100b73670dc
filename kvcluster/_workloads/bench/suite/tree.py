"""Matching a long prompt in the prefix tree, against one copy of the blocks that the match finds."""

from collections.abc import Iterator

import numpy as np

from kvcluster._core.settings.sizes import format_size
from kvcluster._workloads.bench.rig import Rig
from kvcluster._workloads.bench.rows import Row, compared, median_time
from kvcluster._workloads.bench.timing import interleave, require, timed
from kvcluster.worker import KVShape, PrefixTree

_TARGET = 10.0
_NUM_TOKENS = 32_768
_VOCABULARY_SIZE = 151_936
# Qwen2.5-0.5B in bf16. Larger models have more to copy for the same match, so they make the target easier.
_MODEL = "Qwen2.5-0.5B"
_NUM_LAYERS, _NUM_KV_HEADS, _HEAD_DIM = 24, 2, 64


def measure_tree(rig: Rig) -> Iterator[Row]:
    rig.announce("Timing matches in the prefix tree")
    for block_size in (64, 16):
        yield _measure(rig, block_size)


def _measure(rig: Rig, block_size: int) -> Row:
    shape = KVShape(num_layers=_NUM_LAYERS, num_kv_heads=_NUM_KV_HEADS, head_dim=_HEAD_DIM, block_size=block_size)
    num_tokens = _NUM_TOKENS // rig.sizes.thinning
    # A list, as a tokenizer gives it. Turning that into an array is part of the match.
    tokens = np.random.default_rng(0).integers(0, _VOCABULARY_SIZE, num_tokens).tolist()
    with PrefixTree(shape, device=num_tokens // block_size + 2, name="bench") as tree:
        with tree.acquire(tokens) as request:
            request.commit()
        source = tree.device_pool()[: num_tokens // block_size].view(np.uint8)
        source.fill(1)
        target = source.copy()

        def match() -> float:
            duration_s, request = timed(tree.acquire, tokens)
            require(request.num_gpu_hit_tokens == num_tokens, "the tree's match")
            return duration_s + timed(request.release)[0]

        trials = {"match": match, "copy": lambda: timed(np.copyto, target, source)[0]}
        durations_s = interleave(trials, rig.sizes.num_rounds, calls_per_round=2)
    return compared(
        f"Prefix tree: match and release {num_tokens:,} tokens of {_MODEL}, {block_size} to a block",
        median_time("kvcluster", durations_s["match"], "ms"),
        median_time(f"copying its {format_size(source.nbytes)}", durations_s["copy"], "ms"),
        _TARGET,
    )
