"""An imitation of an engine, whose KV at a position depends on all tokens up to it."""

import numpy as np

from kvcluster.worker import KVShape
from kvcluster.worker._arrays import as_numpy, numpy_dtype
from kvcluster.worker._tree import AuxSpec

SHAPE = KVShape(num_layers=2, num_kv_heads=2, head_dim=8, block_size=4)
AUX = AuxSpec("routing", num_layers=3, per_token_size=2, dtype="int32")


def tokens_of(letters):
    return [ord(letter) for letter in letters for _ in range(SHAPE.block_size)]


def content(tokens, rank=0, aux=None):
    outer, width, dtype = ((3,), 2, "int32") if aux else ((2, 2, 2), 8, SHAPE.dtype)
    seeds = np.array([hash((rank, *tokens[: end + 1])) % 30011 for end in range(len(tokens))], np.int64)
    values = seeds[:, None] + np.arange(np.prod(outer) * width).reshape(*outer, 1, width)
    return values.astype(f"int{8 * numpy_dtype(dtype).itemsize}").view(numpy_dtype(dtype))


def serve(tree, tokens, aux=(), **options):
    """Check the hits and compute the rest. Returns the hit tokens by tier."""
    with tree.acquire(tokens, num_decode_tokens=0, **options) as request:
        num_hits = request.num_hit_tokens
        for rank in tree.ranks:
            for name in (None, *aux):
                expected = content(tokens, rank, name)
                found = as_numpy(request.read(aux=name, rank=rank), "hits")
                assert found.tobytes() == expected[..., :num_hits, :].tobytes()
                request.write(expected[..., num_hits:, :], num_hits, aux=name, rank=rank)
        request.commit()
    return request.num_gpu_hit_tokens, request.num_cpu_hit_tokens, request.num_storage_hit_tokens
