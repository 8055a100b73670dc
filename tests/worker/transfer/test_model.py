"""A real model's KV goes from TP 3, PP 1 to TP 1, PP 2."""

import pytest

from kvcluster.worker import KVShape, ParallelLayout, RequestRelay, ShardView

pytestmark = pytest.mark.model

BLOCK_SIZE = 6


def test_generation_goes_on_from_kv_that_changed_layout(cluster, smollm):
    import torch
    from transformers import DynamicCache

    (model, tokenizer), text = smollm, "The password is violet walrus. Remember it well. Once more, the password is"
    prompt, config = tokenizer(text, return_tensors="pt").input_ids, model.config
    num_tokens = prompt.shape[1] - 1
    assert num_tokens > BLOCK_SIZE and num_tokens % BLOCK_SIZE, "the last block is to be partial"

    def generate(layers=()):
        cache = DynamicCache(config=config)
        for index, (keys, values) in enumerate(layers):
            cache.update(keys, values, index)
        options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 6, "do_sample": False}
        return model.generate(prompt, cache=cache, **options)[0].tolist(), cache

    expected, computed = generate()
    shape = KVShape(
        num_layers=config.num_hidden_layers,
        num_kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        dtype=model.dtype,
        block_size=BLOCK_SIZE,
    )
    prefill, decode = ParallelLayout(shape, tp=3), ParallelLayout(shape, pp=2)
    relay = RequestRelay(cluster.stub, "smollm", prefill)
    ticket, num_blocks = relay.reserve(num_tokens), -(-num_tokens // BLOCK_SIZE)

    def in_blocks(states, head):
        padded = torch.nn.functional.pad(states[0, head, :num_tokens], (0, 0, 0, -num_tokens % BLOCK_SIZE))
        return padded.view(num_blocks, BLOCK_SIZE, -1)

    for rank in prefill.ranks:
        pools = [(in_blocks(layer.keys, rank), in_blocks(layer.values, rank)) for layer in computed.layers]
        relay.send(ticket, rank, ShardView(pools, axes="block token dim"))
    stages = []
    for rank in decode.ranks:
        num_layers = len(decode.shard(rank).layers)
        pool = torch.zeros(num_layers, 2, num_blocks, BLOCK_SIZE, shape.num_kv_heads, shape.head_dim)
        relay.receive(ticket, decode, rank, ShardView(pool, axes="layer kv block token head dim"))
        stages.append(pool.flatten(2, 3)[:, :, None, :num_tokens].transpose(3, 4))
    layers = torch.cat(stages)

    for arrived, layer in zip(layers, computed.layers, strict=True):
        assert torch.equal(arrived, torch.stack([layer.keys, layer.values])[..., :num_tokens, :])
    assert generate(layers)[0] == expected
    assert generate(layers.roll(1, dims=3))[0] != expected, "the tokens do not depend on the cache"
