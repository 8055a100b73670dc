"""SmolLM2-135M-Instruct in float32."""

import pytest
import ray

import kvcluster
from kvcluster._ray.private_ray.local import LocalRay
from tests.ray.support import shm_folder

QUESTION = "The password of the garden gate is violet walrus. What is the password of the garden gate?"
GREEDY = {"do_sample": False, "max_new_tokens": 12}


@pytest.fixture
def asked(smollm):
    model, tokenizer = smollm
    messages = [{"role": "user", "content": QUESTION}]
    return model, tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]


def test_one_actor_prefills_and_another_generates_the_same_tokens(asked):
    model, input_ids = asked

    @ray.remote(num_cpus=0)
    class Engine:
        def __init__(self, name):
            import torch
            from transformers import AutoModelForCausalLM

            from kvcluster.integrations.transformers import CachedModel

            self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, local_files_only=True)
            self.cached = CachedModel(self.model, kvcluster.connect(timeout_s=60), device_tokens=256)

        def prefill(self, input_ids):
            return self.cached.prefill(input_ids)

        def generate(self, input_ids, options):
            return self.cached.generate(input_ids, **options).tolist(), self.cached.tree.stats()

    with LocalRay(), shm_folder() as shm, kvcluster.start(memory_bytes=16 << 20, num_managers=1, shm_path=str(shm)):
        prefiller, decoder = Engine.remote(model.name_or_path), Engine.remote(model.name_or_path)
        assert ray.get(prefiller.prefill.remote(input_ids))
        ray.kill(prefiller)
        tokens, stats = ray.get(decoder.generate.remote(input_ids, GREEDY))
    assert tokens == model.generate(input_ids, **GREEDY).tolist()
    num_hits = (input_ids.shape[1] - 1) // 16 * 16
    assert stats.num_storage_hit_tokens == num_hits >= 32


def test_after_a_shift_the_first_layers_keys_equal_a_recompute(asked):
    import torch

    from kvcluster.integrations.transformers import CachedModel

    model, input_ids = asked
    cached = CachedModel(model, device_tokens=256)
    chat = cached.conversation(window=input_ids.shape[1] + 4)
    chat.generate(input_ids, min_new_tokens=12, **GREEDY)
    shifted = chat._cache
    assert chat.num_shifts == 1
    with torch.no_grad():
        fresh = model(torch.tensor([chat.tokens[:-1]]), use_cache=True, logits_to_keep=1).cache
    errors = [(a.keys - b.keys).norm() / b.keys.norm() for a, b in zip(shifted.layers, fresh.layers, strict=True)]
    assert errors[0] < 1e-5
    # The deeper layers remember the dropped tokens, which is why these blocks must not be published.
    assert errors[-1] > 1e-2 and cached.tree.peek(chat.tokens) == []
