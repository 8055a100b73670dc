"""vLLM's scheduler on several numbers of ranks. The rig's model fails a test as soon as a rank has a wrong head."""

import logging
from collections import Counter
from unittest import mock

import pytest

from kvcluster import Cache
from tests.integrations.vllm.engines import prompt, require_vllm

require_vllm()

import torch  # noqa: E402
from vllm.model_executor.layers.mamba import mamba_utils  # noqa: E402

from kvcluster.integrations._vllm.mover import Mover  # noqa: E402
from kvcluster.integrations._vllm.shards import cut_into_shards  # noqa: E402
from tests.integrations.vllm import stored_bytes  # noqa: E402
from tests.integrations.vllm.ranks import Attention, Ranks, State  # noqa: E402

MLA = Attention(1, 576, kind="mla", back_end="FlashMLABackend", has_projection=False)
LAYERS = {
    "heads": [Attention(4)] * 2,
    "more heads than shards": [Attention(16, head_size=16)],
    "fewer heads than ranks": [Attention(2)] * 2,
    "fp8": [Attention(4, kind="fp8")] * 2,
    "mla": [MLA] * 2,
    "a drafter with other heads": [Attention(8), Attention(2), MLA],
    "window": [Attention(8, window=40), Attention(4, head_size=64)],
    "mamba": [State(), State(), Attention(4)],
    "mamba with one group": [State(num_groups=1), State(num_groups=1), Attention(4)],
    "gated delta net": [State("GatedDeltaNetAttention"), Attention(4)],
}


@pytest.fixture
def start(cluster, model):
    rigs = []

    def start(*arguments, **options):
        rigs.append(Ranks(cluster, model, *arguments, **options))
        return rigs[-1]

    yield start
    for rig in rigs:
        rig.close()


def check_exchange(first, second):
    for seed, (saver, loader) in enumerate([(first, second), (second, first)]):
        tokens = prompt(seed, 5 * saver.block_size + 2)
        assert saver.run(tokens, 1)["saved_tokens"] == loader.run(tokens, 1)["loaded_tokens"] == 5 * saver.block_size


@pytest.mark.parametrize("kind", LAYERS)
def test_engines_of_two_tensor_sizes_share_both_ways_and_store_each_byte_once(cluster, start, kind):
    one, four = start(LAYERS[kind], 1), start(LAYERS[kind], 4)
    check_exchange(one, four)
    (instance,) = cluster.status().instances
    assert instance.used_bytes == 2 * one.least_bytes(5 * one.block_size)


@pytest.mark.parametrize("layout", ["LBHNC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_heads_are_found_in_every_layout_and_on_the_route_of_a_device(start, layout, monkeypatch):
    two = start(LAYERS["more heads than shards"] * 2, 2, layout=layout)
    monkeypatch.setattr(Mover.__init__, "__defaults__", (True,))
    check_exchange(two, start(LAYERS["more heads than shards"] * 2, 4, layout=layout))


@pytest.mark.parametrize("is_dim_first", [False, True])
def test_a_state_is_cut_in_either_order_of_its_axes_on_the_route_of_a_device(start, is_dim_first, monkeypatch):
    monkeypatch.setattr(mamba_utils, "get_conv_state_layout", lambda: "DS" if is_dim_first else "SD")
    assert mamba_utils.is_conv_state_dim_first() == is_dim_first
    two = start(LAYERS["mamba with one group"], 2)
    monkeypatch.setattr(Mover.__init__, "__defaults__", (True,))
    check_exchange(two, start(LAYERS["mamba with one group"], 1))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)], ids=["HNC", "NHC"])
def test_a_head_is_found_in_each_of_the_kernels_blocks_that_make_up_a_page(start, order):
    """Here a kernel sees a page of 16 tokens as two of 8."""
    whole, name = torch.arange(6 * 4 * 8 * 64, dtype=torch.int16).view(6, 4, 8, 64), "model.layers.0.attn"
    found = []
    for rig in (start([Attention(4)], 1), start([Attention(4)], 2)):
        worker, second_pages = rig.workers[-1], []
        for heads in whole.chunk(len(rig.workers), dim=1):
            tensors = {name: heads.permute(order).contiguous().permute(order)}
            shards, _ = cut_into_shards(worker._vllm_config, rig._groups, tensors, worker._models, 8)
            second_pages += [pages.stacks[0][1].flatten().view(torch.int16).tolist() for pages in shards.values()]
        found.append(second_pages)
    assert found == [[whole[2:4, head].flatten().tolist() for head in range(4)]] * 2


def test_ranks_with_the_same_bytes_take_turns_and_write_each_block_once(start):
    rig, write, writers = start([MLA], 4), Cache.write, Counter()

    def note(cache, *arguments):
        receipt = write(cache, *arguments)
        writers[id(cache)] += receipt.num_written
        return receipt

    with mock.patch.object(Cache, "write", note):
        assert rig.run(prompt(0, 250), 1)["saved_tokens"] == 240
    assert len(writers) == 4 and writers.total() == 240 // rig.block_size


def test_ranks_that_make_their_own_puts_store_a_replicated_block_once(cluster, start, monkeypatch):
    monkeypatch.setattr("kvcluster.integrations.vllm._steps_while_idle", lambda: False)
    check_exchange(start([Attention(2)], 4), start([Attention(2)], 2))


def test_no_block_is_served_from_one_rank_when_anothers_pass_has_failed(cluster, start):
    rig, tokens = start([MLA], 2), prompt(0, 50)
    # The first save is the turn of the other rank.
    rig.workers[1]._mover.num_good_passes = -2
    assert rig.run(tokens, 1)["saved_tokens"] == 0
    assert [instance.num_blocks for instance in cluster.status().instances] == [0]


@pytest.mark.parametrize(
    ("layer", "options", "reason", "num_copies"),
    [
        (Attention(2, back_end="RocmAttentionBackend"), {}, "where RocmAttentionBackend keeps each head", 1),
        (Attention(2, has_projection=False), {}, "which heads layer model.layers.0.attn has", 2),
        (Attention(2, kind="fp8", has_scale_per_head=True), {}, "scales of its own", 2),
        (State("ShortConv"), {}, "how the state of layer model.layers.0.attn is dealt out", None),
        (Attention(2), {"changes": {"load_config.load_format": "sharded_state"}}, "'sharded_state' gives each", 1),
        (Attention(2), {"changes": {"model_config.quantization": "fp8"}}, "quantises its own slice", 2),
    ],
)
def test_what_cannot_be_shown_is_shared_only_within_a_tensor_size(
    cluster, start, caplog, layer, options, reason, num_copies
):
    layers = [layer, Attention(4)] if isinstance(layer, State) else [layer]
    with mock.patch.object(logging.getLogger("vllm"), "propagate", True), caplog.at_level(logging.INFO, "vllm"):
        one = start(layers, 1, **options)
    assert "another tensor size share no blocks" in caplog.text and reason in caplog.text
    four, tokens = start(layers, 4, **options), prompt(0, 82)
    assert [rig.run(tokens, 1)["loaded_tokens"] for rig in (one, four, four)] == [0, 0, 80]
    if num_copies is not None:
        assert sum(each.used_bytes for each in cluster.status().instances) == (1 + num_copies) * one.least_bytes(80)


def test_the_setting_says_which_tensor_sizes_share(start):
    def identity(num_ranks, **settings):
        return start([Attention(6)], num_ranks, settings=settings).identity

    assert list(identity(1).specs) == list(identity(2).specs) == ["pp0.g0.0of2", "pp0.g0.1of2"]
    assert "does not divide shared_tensor_size, which is 8" in identity(3).why_size_is_fixed
    assert list(identity(1, shared_tensor_size=1).specs) == ["pp0.g0.0of1"]
    check_exchange(*(start([Attention(6)], size, settings={"shared_tensor_size": 6}) for size in (2, 3)))


def test_with_context_parallelism_every_rank_has_other_tokens_and_so_a_spec_of_its_own(start):
    identity = start([MLA], 2, changes={"parallel_config.decode_context_parallel_size": 2}).identity
    assert len(identity.specs) == 2 and "context parallelism" in identity.why_size_is_fixed


@pytest.mark.parametrize("name", stored_bytes.MODELS)
def test_a_long_prompt_takes_little_more_than_the_least_that_can_restore_it(model, name):
    result = stored_bytes.measure(model, name, scale=64)
    assert result.least_bytes <= result.stored_bytes <= 1.1 * result.least_bytes
