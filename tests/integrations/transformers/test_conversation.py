import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")
transformers = pytest.importorskip("transformers", reason="needs the transformers extra")

from kvcluster.integrations.transformers import CachedModel  # noqa: E402
from tests.integrations.transformers.rig import (  # noqa: E402
    BLOCK_SIZE,
    GREEDY,
    WITH_LOGITS,
    assert_same_output,
    before_each_step,
    computed,
    make_model,
    prompt,
)

WINDOW, NUM_KEEP = 16, 2


def wrap(model):
    return CachedModel(model, block_size=BLOCK_SIZE, device_tokens=256)


def start(cached):
    return cached.conversation(WINDOW, num_keep=NUM_KEEP)


def exactly(num_tokens):
    return WITH_LOGITS | {"max_new_tokens": num_tokens, "min_new_tokens": num_tokens}


@pytest.mark.parametrize("family", ["llama", "gptj", "deepseek_v3", "mistral", "phi3"])
def test_one_layer_answers_as_if_the_shortened_text_were_computed_again(family):
    """Nothing but positions carries over in a model of one layer, so there a shift is exact."""
    settings = {"mistral": {"sliding_window": 6}, "phi3": {"original_max_position_embeddings": WINDOW}}
    model = make_model(family, num_hidden_layers=1, **settings.get(family, {}))
    chat, seen = start(wrap(model)), []

    def append(token):
        if len(seen) == WINDOW:
            del seen[NUM_KEEP : NUM_KEEP + (WINDOW - NUM_KEEP) // 2]
        seen.append(token)

    for seed, (num_new, num_answered) in enumerate([(9, 4), (2, 20), (0, 3), (40, 3)]):
        output = chat.generate(prompt(num_new, seed), **exactly(num_answered))
        assert output.sequences.shape == (1, num_answered)
        for token in prompt(num_new, seed)[0].tolist():
            append(token)
        for token, logits in zip(output.sequences[0].tolist(), output.logits, strict=True):
            torch.testing.assert_close(logits, model(torch.tensor([seen])).logits[:, -1], atol=2e-4, rtol=0)
            append(token)
    assert chat.tokens == seen and chat.num_shifts == 10


def test_within_its_window_a_conversation_is_plain_generation():
    model = make_model()
    chat = wrap(model).conversation()
    first = chat.generate(prompt(9)[0].tolist(), **GREEDY)
    with computed(model) as lengths:
        second = chat.generate(prompt(5, seed=1), attention_mask=torch.ones(1, 5), **WITH_LOGITS)
    expected = model.generate(torch.cat([prompt(9), first, prompt(5, seed=1)], dim=1), **WITH_LOGITS)
    expected.sequences = expected.sequences[:, 20:]
    assert_same_output(second, expected)
    assert lengths[0] == 6 and chat.window == 256 and "prepare_inputs_for_generation" not in vars(model)


@pytest.mark.parametrize("num_tokens", [10, 30])
def test_only_what_precedes_the_first_shift_is_published(num_tokens):
    cached = wrap(make_model())
    chat, warm_chat = start(cached), start(cached)
    output = chat.generate(prompt(num_tokens), **exactly(30))
    chat.generate(prompt(5, seed=1), **GREEDY)
    whole = torch.cat([prompt(num_tokens), output.sequences], dim=1)
    assert chat.num_shifts > 1 and len(cached.tree.peek(whole[0])) == WINDOW // BLOCK_SIZE
    assert cached.tree.evict(1000) == WINDOW // BLOCK_SIZE
    start(cached).generate(prompt(num_tokens), **exactly(30))
    cached.tree.stats(reset=True)
    assert_same_output(warm_chat.generate(prompt(num_tokens), **exactly(30)), output)
    assert cached.tree.stats().num_gpu_hit_tokens == (8 if num_tokens == 10 else 12)
    assert_same_output(cached.generate(whole, **WITH_LOGITS), cached.model.generate(whole, **WITH_LOGITS))


def test_a_streamer_gets_one_unbroken_answer_across_shifts():
    class Streamer(list):
        put = list.append

        def end(self):
            self.append("end")

    streamer = Streamer()
    answer = start(wrap(make_model())).generate(prompt(9), streamer=streamer, **exactly(20)).sequences
    assert [int(token) for token in streamer[1:-1]] == answer[0].tolist() and streamer[-1] == "end"


def test_an_interrupted_turn_is_undone():
    model = make_model()
    cached = wrap(model)
    chat, undisturbed = start(cached), start(cached)
    for each in (chat, undisturbed):
        each.generate(prompt(6), **GREEDY)

    def interrupt(*_):
        if chat.num_shifts:
            raise KeyboardInterrupt

    with before_each_step(model, interrupt), pytest.raises(KeyboardInterrupt):
        chat.generate(prompt(2, seed=1), **GREEDY)
    assert (chat.tokens, chat.num_shifts) == (undisturbed.tokens, 0)
    assert cached.tree.num_available_blocks == cached.tree.num_device_blocks
    assert_same_output(*(each.generate(prompt(3, seed=2), **WITH_LOGITS) for each in (chat, undisturbed)))


def test_new_weights_compute_the_conversation_again():
    model = make_model()
    chat = wrap(model).conversation()
    chat.generate(prompt(9), **GREEDY)
    with torch.no_grad():
        model.model.layers[0].self_attn.v_proj.weight.neg_()
    expected = model.generate(torch.tensor([chat.tokens]), **WITH_LOGITS)
    expected.sequences = expected.sequences[:, 15:]
    assert_same_output(chat.generate(**WITH_LOGITS), expected)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="gpt2 cannot be shifted: its learned absolute positions"):
        wrap(make_model("gpt2")).conversation()
    cached = wrap(make_model())
    chat = start(cached)
    for mistake, message in [
        (lambda: cached.conversation(257), "at most the model's 256"),
        (lambda: cached.conversation(5), "with num_keep=4, must be at least 6"),
        (lambda: chat.generate(**GREEDY), "first turn needs input_ids"),
        (lambda: chat.generate([3]), "pass max_new_tokens"),
        (lambda: chat.generate([[3], [4]], **GREEDY), "flat sequence"),
        (lambda: chat.generate("Hello", **GREEDY), "integers, got str"),
        (lambda: chat.generate([3], num_beams=2, **GREEDY), "no beams"),
        (lambda: chat.generate([0, 3], attention_mask=[0, 1], **GREEDY), "no padding"),
        (lambda: chat.generate([3], use_cache=False, **GREEDY), "use_cache=False"),
    ]:
        with pytest.raises(ValueError, match=message):
            mistake()
    assert chat.tokens == []


def test_the_cache_stays_the_conversations_own():
    output = start(wrap(make_model())).generate(prompt(5), **exactly(2))
    assert set(output) == {"sequences", "logits"} and output.cache is None
