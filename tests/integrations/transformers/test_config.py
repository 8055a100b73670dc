"""Settings read from a config, against what transformers' own models put into their caches."""

import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")
transformers = pytest.importorskip("transformers", reason="needs the transformers extra")

from kvcluster.integrations._transformers.config import PAIRINGS, describe_model  # noqa: E402
from kvcluster.worker import SlotManager  # noqa: E402

NUM_TOKENS, DISTANCE = 6, 37
TINY = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Each is set only in families that have it.
TINY_IF_KNOWN = {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rotary_dim": 8,
    "num_local_experts": 2,
    "num_experts": 2,
    "n_routed_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
    "intermediate_size_mlp": 8,
}
MIXED_LAYERS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
MLA = {"kv_lora_rank": 24, "q_lora_rank": 8, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 8}
MLA |= {"num_key_value_heads": 4, "first_k_dense_replace": 2}
FAMILY_SETTINGS = {
    **dict.fromkeys(("cohere2", "exaone4", "gemma2", "gemma3_text", "olmo3"), MIXED_LAYERS),
    **dict.fromkeys(("deepseek_v2", "deepseek_v3"), MLA),
    **dict.fromkeys(("smollm3", "llama4_text"), {"no_rope_layers": [1, 0]}),  # noqa: RUF024
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 4.0}


def tiny_config(family, **settings):
    defaults = transformers.AutoConfig.for_model(family)
    known = {name: value for name, value in TINY_IF_KNOWN.items() if name in vars(defaults)}
    return transformers.AutoConfig.for_model(family, **TINY | known | FAMILY_SETTINGS.get(family, {}) | settings)


def tiny_model(config):
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def cached(model, first_position=0, num_tokens=NUM_TOKENS):
    """The model's keys and values, as [layer, head, token, channel]."""
    cache, numbers = transformers.DynamicCache(), torch.arange(num_tokens)[None]
    with torch.no_grad():
        model(numbers % 29 + 3, position_ids=numbers + first_position, cache=cache, use_cache=True)
    keys, values = (torch.cat([getattr(layer, side) for layer in cache.layers]) for side in ("keys", "values"))
    return (torch.cat([keys, values], -1), None) if hasattr(model.config, "kv_lora_rank") else (keys, values)


def assert_shifts_like_the_model(config):
    """Attention sees only distances, so the same text further on differs by the turn of its keys, in every layer."""
    model = tiny_model(config)
    described = describe_model(config, dtype=model.dtype)
    assert described.shift_refusal is None
    (near, _), far = cached(model), cached(model, DISTANCE)
    slots = SlotManager(described.shape, num_slots=1, max_seq_len=64, rope=described.rope, as_torch=True)
    slots.allocate("text", DISTANCE)
    slots.append("text", *far)
    slots.make_room("text", num_keep=0, num_discard=DISTANCE)
    assert (far[0] - near).norm() > 0.01 * near.norm()
    assert (slots.read("text")[0] - near).norm() < 2e-5 * near.norm()


@pytest.mark.parametrize("family", PAIRINGS)
def test_every_listed_family_shifts_like_its_own_code(family):
    assert_shifts_like_the_model(tiny_config(family))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0}}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 3.0}, "rope_theta": 500.0}),
        ("llama", {"rope_parameters": LLAMA3}),
        ("llama", {"partial_rotary_factor": 0.5}),
        ("llama", {"head_dim": 32}),
        ("qwen2", {"rope_parameters": YARN}),
        ("qwen2", {"rope_parameters": YARN | {"factor": None}}),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 4.0, "beta_slow": 0.5, "truncate": False}}),
        ("phi3", {"partial_rotary_factor": 0.75}),
        ("phi", {"rope_parameters": YARN, "partial_rotary_factor": 0.5}),
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("olmo3", {"rope_scaling": YARN | {"truncate": False}}),
        ("exaone4", {"sliding_window": None, "layer_types": ["full_attention"] * 2}),
        ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
        ("falcon", {"multi_query": False}),
        ("deepseek_v3", {"rope_interleave": False, "rope_parameters": YARN}),
    ],
    ids=str,
)
def test_variants_shift_like_the_model(family, settings):
    # transformers completes the mappings in place.
    copied = {name: dict(value) if isinstance(value, dict) else value for name, value in settings.items()}
    assert_shifts_like_the_model(tiny_config(family, **copied))


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("gpt2", {}, "learned absolute positions"),
        ("gpt_bigcode", {}, "learned absolute positions"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("phimoe", {}, "not known how the family 'phimoe'"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic RoPE depend on"),
        ("llama", {"rope_parameters": dict(LONGROPE)}, "longrope RoPE depend on"),
        ("llama", {"rope_parameters": {"rope_type": "proportional"}}, "'proportional' is unknown"),
    ],
    ids=str,
)
def test_models_that_can_be_cached_but_not_shifted(family, settings, reason):
    config = tiny_config(family, **settings)
    described = describe_model(config, dtype="float32", block_size=NUM_TOKENS)
    assert described.rope is None
    assert described.shift_refusal.startswith(f"{family} cannot be shifted: ")
    assert reason in described.shift_refusal
    assert torch.stack(cached(tiny_model(config)), 1).shape == described.shape.block_shape


def test_a_multimodal_model_is_described_by_its_text_part():
    text = {"rope_parameters": {"rope_type": "default", "mrope_section": [16, 24, 24]}, "num_hidden_layers": 3}
    described = describe_model(transformers.AutoConfig.for_model("qwen2_vl", text_config=text), dtype=torch.bfloat16)
    assert (described.shape.num_layers, described.shape.dtype) == (3, "bfloat16")
    assert "multi-axis" in described.shift_refusal


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("t5", {}, "encoder's output"),
        ("whisper", {}, "encoder's output"),
        ("mllama", {}, "encoder's output"),
        ("bert", {}, "bidirectional"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("megatron-bert", {}, "bidirectional"),
        ("xlnet", {}, "usual cache"),
        ("mamba", {}, "recurrent"),
        ("mamba2", {}, "recurrent"),
        ("rwkv", {}, "recurrent"),
        ("jamba", {}, "recurrent"),
        ("falcon_h1", {}, "recurrent"),
        ("qwen3_next", {}, "recurrent"),
        ("recurrent_gemma", {}, "recurrent"),
        ("gemma3n_text", {}, "another layer's keys"),
        ("llama", {"per_layer_config": {1: {"num_key_value_heads": 4}}}, "layers differ"),
    ],
    ids=str,
)
def test_models_that_cannot_be_cached(family, settings, reason):
    with pytest.raises(ValueError, match=f"^{family} cannot be cached: .*{reason}"):
        describe_model(transformers.AutoConfig.for_model(family, **settings), dtype="float32")


@pytest.mark.parametrize(
    "settings",
    [
        {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 16},
        {"rope_parameters": LONGROPE | {"original_max_position_embeddings": 16}, "max_position_embeddings": 64},
    ],
    ids=["dynamic", "longrope"],
)
def test_keys_do_not_depend_on_the_length_up_to_stable_tokens(settings):
    config = tiny_config("llama", **settings)
    model, limit = tiny_model(config), describe_model(config, dtype="float32").stable_tokens
    short, beyond, at_limit = (cached(model, 0, length)[0][:, :, :4] for length in (4, limit + 2, limit))
    assert torch.allclose(at_limit, short, atol=1e-6)
    assert not torch.allclose(beyond, short, atol=1e-4)


def test_windows_and_latents():
    llama, deepseek = (describe_model(tiny_config(family), dtype="float32") for family in ("llama", "deepseek_v3"))
    assert (llama.max_positions, llama.stable_tokens) == (256, None)
    assert (deepseek.mla_latent_dim, deepseek.shape.head_dim, llama.mla_latent_dim) == (24, 40, None)


def test_a_plain_mapping_is_not_a_config():
    with pytest.raises(TypeError, match="transformers config"):
        describe_model({"model_type": "llama"}, dtype="float32")
