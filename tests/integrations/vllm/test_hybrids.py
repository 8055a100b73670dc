"""Windows, recurrent states and drafters under vLLM's scheduler. The rig's model checks every page that it reads."""

import functools
import random
from unittest import mock

import pytest

from tests.harness import wait_until
from tests.integrations.vllm.engines import prompt, require_vllm

require_vllm()

from vllm.v1.request import RequestStatus  # noqa: E402

from tests.integrations.vllm.layers import HAS_LAYER_CONFIGS, MODELS, Layer  # noqa: E402
from tests.integrations.vllm.rig import leader_calls, remove_block  # noqa: E402

HYBRIDS = {
    "window": [Layer(window=40), Layer()],
    "short window": [Layer(window=6, head_size=128), Layer()],
    "window of a block and a half": [Layer(window=22, head_size=64), Layer()],
    "chunked": [Layer(window=64, is_chunked=True), Layer()],
    "state": [Layer("mamba"), Layer("mamba"), Layer()],
    "state and window": [Layer("mamba"), Layer(window=40), Layer()],
}
each_hybrid = pytest.mark.parametrize("layers", HYBRIDS.values(), ids=HYBRIDS)
both_kinds = pytest.mark.parametrize("layers", [HYBRIDS["window"], HYBRIDS["state"]], ids=["window", "state"])


def converse(rig, tokens, num_tokens):
    """The prompt with its answer."""
    assert rig.scheduler.reset_prefix_cache()
    request = rig.add(tokens, num_tokens)
    rig.drain()
    return list(request.all_token_ids)


@each_hybrid
@pytest.mark.parametrize("is_async", [False, True])
def test_the_same_prompt_the_next_turn_and_the_third_question_hit(start, layers, is_async):
    first, second = (start(layers=layers, num_ranks=2, is_async=is_async) for _ in range(2))
    tokens = prompt(0, 144)
    turn = converse(first, tokens, 60)
    # One token is left to compute.
    assert second.run(tokens)["loaded_tokens"] == 128
    assert second.run(turn + prompt(1, 10))["loaded_tokens"] == 192
    questions = [tokens[:70] + prompt(seed, 60) for seed in (2, 3)]
    assert first.run(questions[0])["loaded_tokens"] == 0
    assert second.run(questions[1])["loaded_tokens"] == 64


@pytest.mark.skipif(not HAS_LAYER_CONFIGS, reason="the models are described as in vLLM 0.36")
@pytest.mark.parametrize("cluster", [{"memory_bytes": 256 << 20}], indirect=True)
@pytest.mark.parametrize("name", MODELS)
def test_the_layers_of_a_model_are_stored_once_and_hit(start, cluster, name):
    options = {"layout": "BLHNC", "num_pages": 1200} if "DeepSeek" in name else {"num_pages": 40}
    first, second = (start(layers=MODELS[name], **options) for _ in range(2))
    size, tokens = first.block_size, prompt(name, 5 * first.block_size - 3)
    first.run(tokens, 1)
    assert cluster.status().used_bytes == pytest.approx(first.least_bytes(4 * size), rel=0.01)
    turn = converse(first, tokens, 6)
    assert second.run(tokens, 1)["loaded_tokens"] == 4 * size
    assert second.run(turn + prompt(1, 9), 1)["loaded_tokens"] == 5 * size
    questions = [tokens[: 2 * size + 9] + prompt(seed, size) for seed in (2, 3)]
    # With a replay no window is stored, so any block is an end.
    assert first.run(questions[0], 1)["loaded_tokens"] == (2 * size if "replay" in name else 0)
    assert second.run(questions[1], 1)["loaded_tokens"] == 2 * size


@pytest.mark.parametrize("name", ["window", "short window", "state", "state and window"])
def test_a_prompt_stores_only_what_restores_it(start, cluster, name):
    rig = start(layers=HYBRIDS[name])
    rig.run(prompt(0, 250), 1)
    assert cluster.status().used_bytes == rig.least_bytes(240)


@both_kinds
@pytest.mark.parametrize("is_async", [False, True])
def test_a_long_prompt_with_a_long_answer_calls_the_leader_six_times(start, layers, is_async):
    rig, tokens = start(layers=layers, num_ranks=2, is_async=is_async), prompt(0, 150)
    rig.run(tokens[:20])
    with leader_calls(rig) as calls:
        assert rig.run(tokens, 100)["saved_tokens"] == 224
    assert sorted(calls) == sorted(["Query", "StartPut", "FinishPut"] * 2)


@pytest.mark.parametrize("layers", [[Layer(window=40)], [Layer("mamba")]], ids=["window", "state"])
def test_a_model_without_full_attention_stores_only_its_ends(start, cluster, layers):
    rig, tokens = start(layers=layers), prompt(0, 130)
    turn = converse(rig, tokens, 100)
    assert cluster.status().used_bytes == 2 * rig.least_bytes(128)
    assert [rig.run(each)["loaded_tokens"] for each in (tokens, turn)] == [128, 224]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("name", ["full", "window", "state"])
def test_a_drafters_blocks_hit_only_before_the_token_that_they_were_computed_with(start, name, is_async):
    drafter = Layer(window=None if name == "full" else 40, num_lookahead_tokens=1)
    rig, tokens = start(layers=[*HYBRIDS.get(name, [Layer()]), drafter], is_async=is_async), prompt(0, 97)
    turn = converse(rig, tokens, 40)
    assert [rig.run(each)["loaded_tokens"] for each in (tokens, turn)] == [96, 128]
    assert rig.run(tokens[:96] + prompt(1, 20))["loaded_tokens"] <= 80
    assert rig.run(tokens[:96] + prompt(2, 20))["loaded_tokens"] == 80


def test_a_fork_that_only_vllm_has_seen_becomes_an_end(start):
    """The two questions run together, so neither finds the other in the cluster."""
    rig, other = (start(layers=HYBRIDS["state"]) for _ in range(2))
    for seed in (1, 2):
        rig.add(prompt(0, 50) + prompt(seed, 100))
    rig.drain()
    assert other.run(prompt(0, 50) + prompt(3, 20))["loaded_tokens"] == 48


@pytest.mark.parametrize("first_chunk_tokens", [32, 16])
def test_a_fork_gets_its_state_wherever_the_chunk_before_it_begins(start, first_chunk_tokens):
    state = Layer("mamba", block_size=32, page_bytes=8192, has_checkpoints=True)
    rig, system = start(layers=[state, Layer(block_size=32)]), prompt(0, 40)
    rig.run(system + prompt(1, 60))
    assert rig.scheduler.reset_prefix_cache()
    request = rig.add(system + prompt(2, 60))
    with mock.patch.object(rig.scheduler, "max_num_scheduled_tokens", first_chunk_tokens):
        while not request.num_computed_tokens:
            rig.step()
    rig.drain()
    assert rig.run(system + prompt(3, 60))["loaded_tokens"] == 32


@pytest.mark.skipif(HAS_LAYER_CONFIGS, reason="only vLLM 0.32 mislabels states")
def test_an_engine_whose_states_may_be_mislabelled_saves_nothing(start):
    state = Layer("mamba", block_size=32, page_bytes=8192, has_checkpoints=True)
    rig = start(layers=[state, Layer(block_size=16, head_size=128)])
    assert rig.scheduler.kv_cache_manager.block_pool.hash_block_size == 16
    assert "saved_tokens" not in rig.run(prompt(0, 100))


def test_an_engine_whose_states_lag_behind_its_answer_saves_only_the_prompts(start):
    rig = start(layers=HYBRIDS["state"])
    # As with a drafter on several pipeline stages.
    rig.connector._plans._states._trusts_answers = False
    assert rig.run(converse(rig, prompt(0, 50), 60))["loaded_tokens"] == 48


def test_a_producer_saves_a_state_at_a_fork(start):
    producer, consumer = (start(layers=HYBRIDS["state"], kv_role=role) for role in ("kv_producer", "kv_consumer"))
    for seed in (1, 2):
        producer.run(prompt(0, 70) + prompt(seed, 60))
    assert consumer.run(prompt(0, 70) + prompt(3, 20))["loaded_tokens"] == 64


def test_the_states_of_an_answer_do_not_fill_vllms_own_cache(start):
    rig = start(layers=HYBRIDS["state"])
    converse(rig, prompt(0, 20), 200)
    # The attention blocks, and two groups' states at the ends of the prompt and of the answer.
    assert sum(page.block_hash is not None for page in rig.scheduler.kv_cache_manager.block_pool.blocks) <= 13 + 4


@both_kinds
def test_a_hit_in_vllms_own_cache_mends_a_lost_end(start, cluster, layers):
    rig, tokens = start(layers=layers), prompt(0, 100)
    rig.run(tokens)
    remove_block(cluster, rig, tokens, 5)
    wait_until(lambda: rig.run(tokens, keep_own_cache=True)["saved_tokens"] == 16)
    assert rig.run(tokens)["loaded_tokens"] == 96


@pytest.mark.parametrize("has_checkpoints", [False, True])
def test_a_state_of_earlier_weights_is_not_saved_and_neither_is_what_builds_on_it(start, has_checkpoints):
    rig, tokens = start(layers=[Layer("mamba", has_checkpoints=has_checkpoints)]), prompt(0, 50)
    rig.run(tokens)
    assert rig.run(tokens + prompt(1, 30), keep_own_cache=True)["saved_tokens"]
    rig.connector._plans.change_weights("a test")
    assert rig.run(tokens + prompt(2, 30), keep_own_cache=True) == {"lookups": 1, "computed_tokens": 33}


@both_kinds
def test_an_engine_that_stops_with_its_last_token_has_saved_its_last_end(start, monkeypatch, layers):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    rig, other = start(layers=layers, num_ranks=2), start(layers=layers, num_ranks=2, kv_role="kv_consumer")
    request = rig.add(prompt(0, 100), 40)
    while not request.is_finished():
        rig.step()
    wait_until(lambda: other.run(request.all_token_ids)["loaded_tokens"] == 128)


@both_kinds
@pytest.mark.parametrize("is_async", [False, True])
def test_a_preempted_request_resumes_where_it_was(start, layers, is_async):
    rig = start(layers=layers, num_pages=30, is_async=is_async)
    _, last = (rig.add(prompt(seed, 103 + seed), 150) for seed in range(2))
    while not last.num_preemptions:
        num_computed = last.num_computed_tokens - last.num_in_flight_tokens - 1
        rig.step()
        rig.wait_for_transfers()
    tokens = list(last.all_token_ids)
    rig.scheduler.finish_requests(None, RequestStatus.FINISHED_ABORTED)
    rig.drain()
    assert rig.run(tokens, 1)["loaded_tokens"] >= num_computed // 16 * 16 > 96


def test_held_ends_make_way_for_a_request_that_needs_all_of_the_cache(start):
    """It needs 16 pages at most. Its ends also have pages of the chunk before."""
    rig = start(layers=HYBRIDS["chunked"], num_pages=25)
    pool = rig.scheduler.kv_cache_manager.block_pool
    request = rig.add(prompt(0, 180), 44)
    while not request.num_output_tokens or rig.connector.has_pending_push_work():
        rig.step()
        rig.wait_for_transfers()
    # vLLM admits a request only with room to spare. The null page and 16 others are left.
    taken = pool.get_new_blocks(8)
    for _ in range(100):
        rig.step()
    assert request.is_finished() and not request.num_preemptions
    pool.free_blocks(taken)
    rig.drain()


@both_kinds
def test_held_ends_do_not_stop_a_reset_of_running_requests(start, layers):
    rig = start(layers=layers)
    request = rig.add(prompt(0, 20), 100)
    while request.num_output_tokens < 70 or rig.connector.has_pending_push_work():
        rig.step()
        rig.wait_for_transfers()
    assert rig.scheduler.reset_prefix_cache(reset_running_requests=True)
    rig.drain()
    assert rig.run(request.all_token_ids)["loaded_tokens"] == 112


@each_hybrid
def test_a_crowd_of_conversations_with_preemptions_aborts_and_lost_blocks(start, cluster, layers):
    chance = random.Random(0)
    rig = start(layers=layers, num_pages=(80 if layers[0].head_size > 32 else 36), is_async=True)
    texts = [converse(rig, prompt(seed, 60), 20) for seed in range(3)]
    for _ in range(3):
        assert rig.scheduler.reset_prefix_cache()
        requests = [
            rig.add(text[: chance.choice([40, 150])] + prompt(chance.random(), 9), chance.randrange(20, 70))
            for text in chance.choices(texts, k=6)
        ]
        victim = requests[chance.randrange(6)]
        rig.before_load = functools.partial(remove_block, cluster, rig, chance.choice(texts), chance.randrange(2))
        while rig.scheduler.has_requests():
            rig.step()
            rig.wait_for_transfers()
            if victim.num_output_tokens > 10:
                rig.scheduler.finish_requests(victim.request_id, RequestStatus.FINISHED_ABORTED)
        rig.drain()
        rig.before_load = None
        texts = [list(request.all_token_ids) for request in requests if request is not victim]
    assert sum(rig.run(text, 1)["loaded_tokens"] for text in texts)
    wait_until(lambda: not cluster.status().num_open_writes)


@pytest.mark.parametrize("name", ["full", "window", "state"])
@pytest.mark.parametrize("num_own_tokens", [0, 40])
def test_requests_that_come_together_load_their_shared_prefix_once(start, name, num_own_tokens):
    rig, tokens = start(layers=HYBRIDS.get(name, [Layer()])), prompt(0, 130)
    rig.run(tokens)
    assert rig.scheduler.reset_prefix_cache()
    rig.counts.clear()
    for seed in range(4):
        rig.add(tokens + prompt(seed + 1, num_own_tokens), 20)
    rig.drain()
    assert (rig.counts["loaded_tokens"], rig.counts["computed_tokens"]) == (128, 4 * (21 + num_own_tokens))
