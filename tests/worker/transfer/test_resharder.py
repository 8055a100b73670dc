from dataclasses import replace

import numpy as np
import pytest

from kvcluster.worker import KVShape, ParallelLayout, Resharder, RnnShape, ShardView, _arrays
from kvcluster.worker._transfer import strided
from tests.worker.transfer.reference import DENSE, HYBRID, RNN, Engine, State, cut, random_layouts, whole_request


@pytest.mark.parametrize("memory", ["numpy", "torch", "device"])
def test_random_pairs_of_layouts_arrive_bit_for_bit(memory, monkeypatch):
    if memory != "numpy":
        pytest.importorskip("torch")
    if memory == "device":
        monkeypatch.setattr(_arrays, "_is_on_host", lambda tensor: False)
    for seed in range(100) if memory == "numpy" else range(200, 230):
        monkeypatch.setattr(strided, "_BYPASS_CACHE_BYTES", seed % 2 << 24)
        rng = np.random.default_rng(seed)
        sender, receiver = random_layouts(rng)
        resharder, num_blocks = Resharder(sender, receiver), int(rng.integers(0, 7))
        whole, inboxes = whole_request(sender.shape, num_blocks, seed), {rank: {} for rank in receiver.ranks}
        for rank in sender.ranks:
            pieces = resharder.format(rank, Engine(rng, cut(whole, sender, rank), memory != "numpy").view)
            assert {peer: len(piece) for peer, piece in pieces.items()} == resharder.outgoing_bytes(rank, num_blocks)
            for peer, piece in pieces.items():
                inboxes[peer][rank] = piece.tobytes()
        for rank, inbox in inboxes.items():
            expected = cut(whole, receiver, rank)
            engine = Engine(rng, expected.blank(), memory != "numpy")
            resharder.unformat(rank, inbox, engine.view)
            assert engine.state() == expected, (seed, rank)
            assert {peer: len(piece) for peer, piece in inbox.items()} == resharder.incoming_bytes(rank, num_blocks)
            assert sum(map(len, inbox.values())) == sum(array.nbytes for array in expected.arrays())


def test_a_piece_is_kv_in_c_order_then_ssm_then_conv():
    whole, receiver = whole_request(HYBRID, 3), ParallelLayout(HYBRID, tp=2, pp=2)
    for rank, piece in Resharder(ParallelLayout(HYBRID), receiver).format(0, whole.view()).items():
        assert piece.tobytes() == b"".join(array.tobytes() for array in cut(whole, receiver, rank).arrays())


@pytest.mark.parametrize(
    ("sections", "channels"),
    [
        ("xbc", [[0, 1, 2, 3, 8, 9, 12, 13], [4, 5, 6, 7, 10, 11, 14, 15]]),
        ("qkv", [[0, 1, 4, 5, 8, 9, 10, 11], [2, 3, 6, 7, 12, 13, 14, 15]]),
    ],
)
def test_conv_state_is_split_by_section(sections, channels):
    rnn = RnnShape(
        num_layers=1, num_heads=4, head_dim=2, d_state=2, d_conv=2, num_groups=2, sections=sections, conv_dtype="uint8"
    )
    shape = replace(HYBRID, rnn=rnn)
    whole = replace(whole_request(shape, 1), conv=np.arange(16, dtype=np.uint8).reshape(1, 16, 1))
    pieces = Resharder(ParallelLayout(shape), ParallelLayout(shape, tp=2)).format(0, whole.view())
    assert [pieces[rank][-8:].tolist() for rank in (0, 1)] == channels


def test_ranks_that_repeat_a_head_share_a_piece_in_the_callers_buffer():
    shape = KVShape(num_layers=2, num_kv_heads=1, head_dim=32, block_size=4, attention="mla")
    latents = whole_request(shape, 3).kv
    view, out = ShardView(list(latents[:, :, 0, 0].swapaxes(0, 1)), axes="block token dim"), bytearray(latents.nbytes)
    resharder = Resharder(ParallelLayout(shape), ParallelLayout(shape, tp=4))
    pieces = resharder.format(0, view, out)
    assert list(pieces) == [0, 1, 2, 3] and pieces[0] is pieces[3] and out == latents.tobytes()
    for unfit in (out[:-1], bytes(out)):
        with pytest.raises(ValueError, match=f"out must have {len(out)} writable bytes"):
            resharder.format(0, view, unfit)


def test_a_missing_or_wrong_piece_writes_nothing():
    sender, whole = ParallelLayout(HYBRID, tp=2), whole_request(HYBRID, 2)
    resharder, target = Resharder(sender, ParallelLayout(HYBRID)), whole.blank()
    first, second = (resharder.format(rank, cut(whole, sender, rank).view())[0] for rank in (0, 1))
    for pieces, cause in [
        ({0: first}, r"from the ranks \[0, 1\]"),
        ({0: first, 1: second, 2: second}, r"from the ranks \[0, 1\]"),
        ({0: first, 1: second[:-1]}, "the piece from rank 1 has"),
    ]:
        with pytest.raises(ValueError, match=cause):
            resharder.unformat(0, pieces, target.view())
    assert target == whole.blank()


@pytest.mark.parametrize("side", ["sender", "receiver"])
def test_rnn_state_on_one_side_is_skipped_with_a_warning(side):
    shapes = [HYBRID, replace(HYBRID, rnn=None)][:: 1 if side == "sender" else -1]
    resharder, whole = Resharder(*map(ParallelLayout, shapes)), whole_request(HYBRID, 2)
    target = whole.blank()
    resharder.unformat(0, {0: resharder.format(0, whole.view())[0]}, target.view())
    assert resharder.warnings == [f"only the {side} has RNN state, so it is not transferred"]
    assert target == replace(whole.blank(), kv=whole.kv)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *{"dtype": "float16", "head_dim": 8, "block_size": 8, "num_layers": 4, "num_kv_heads": 4}.items(),
        *{"rnn.conv_dtype": "float32", "rnn.ssm_dtype": "float16", "rnn.d_state": 4, "rnn.d_conv": 3}.items(),
        *{
            "rnn.head_dim": 8,
            "rnn.num_groups": 2,
            "rnn.num_layers": 2,
            "rnn.num_heads": 4,
            "rnn.sections": "qkv",
        }.items(),
    ],
)
def test_a_differing_field_is_named(field, value):
    change = {"rnn": replace(RNN, **{field[4:]: value})} if field.startswith("rnn.") else {field: value}
    with pytest.raises(ValueError, match=f"^{field} differs"):
        Resharder(ParallelLayout(HYBRID), ParallelLayout(replace(HYBRID, **change)))


ONE_HEAD = replace(DENSE, num_kv_heads=1)


@pytest.mark.parametrize(
    ("shape", "sender", "receiver", "cause"),
    [
        (DENSE, {"pp": 2, "layers_per_pp": [5]}, {}, "layers_per_pp must have pp"),
        (DENSE, {"pp": 2, "layers_per_pp": [2, 2]}, {}, "add up to 5"),
        (DENSE, {"pp": 2, "layers_per_pp": [6, -1]}, {}, "at least 0"),
        (DENSE, {"tp": 4, "dp_size": 3}, {}, "dp_size .* must divide tp"),
        (DENSE, {"tp": 4, "dp_size": 2, "dp_rank": 2}, {}, "dp_rank"),
        (DENSE, {}, {"cp": 3}, "power of two"),
        (DENSE, {"cp": 2}, {}, "must have cp 1"),
        (DENSE, {"tp": 3}, {}, "num_kv_heads"),
        (DENSE, {"rnn_layers_per_pp": [1]}, {}, "no RNN state"),
        (ONE_HEAD, {"tp": 2}, {"tp": 3}, "must divide the other's"),
        (ONE_HEAD, {}, {"shape": replace(ONE_HEAD, attention="mla")}, "attention differs"),
        (HYBRID, {}, {"cp": 2}, "RNN state needs cp 1"),
        (HYBRID, {"tp": 8}, {}, "num_groups"),
    ],
)
def test_impossible_layouts_are_refused(shape, sender, receiver, cause):
    with pytest.raises(ValueError, match=cause):
        Resharder(ParallelLayout(shape, **sender), ParallelLayout(**{"shape": shape} | receiver))


def test_memory_that_does_not_fit_the_shard_is_refused():
    layout, whole = ParallelLayout(HYBRID), whole_request(HYBRID, 3)
    resharder, (kv, ssm, conv) = Resharder(layout, layout), whole.arrays()
    pieces = resharder.format(0, whole.view())
    for change, cause in [
        ({"kv": kv.swapaxes(3, 4)}, "is `axes` right"),
        ({"kv": kv[0]}, "does not have the axes"),
        ({"kv": kv[:, :2]}, "have 2 layers, but this rank holds 3"),
        ({"kv": kv[:, :, :1]}, "kv_factor is 2"),
        ({"kv": [kv[:, 0], kv[:, 1], kv[:, 2, :, :1]]}, r"\(1, 4, 16\), but this rank holds \(2, 4, 16\)"),
        ({"kv": kv.view(np.float16)}, "dtype float16"),
        ({"kv": np.broadcast_to(kv, kv.shape)}, "read-only"),
        ({"kv": np.lib.stride_tricks.as_strided(kv.view(np.int16), strides=[0] * 6).view(kv.dtype)}, "broadcast"),
        ({"kv": [kv[:, 0]] * 3}, "same memory as another"),
        ({"ssm": [ssm[0]] * len(ssm)}, "same memory as another"),
        ({"axes": "block layer kv heads token dim"}, "axes must name"),
        ({"block_ids": [0, 1, 3]}, "block_ids has 3"),
        ({"block_ids": [0, 1, -1]}, "block_ids has -1"),
        ({"block_ids": [0, 1, 1]}, "twice"),
        ({"block_ids": [0, 1]}, "a view of 2 blocks"),
        ({"ssm": ()}, "ssm has 0 layers"),
        ({"conv": conv.swapaxes(1, 2)}, "a layer of conv"),
    ]:
        with pytest.raises(ValueError, match=cause):
            resharder.unformat(0, pieces, ShardView(**{"kv": kv, "ssm": ssm, "conv": conv} | change))


def test_a_rank_outside_the_requests_group_is_refused():
    resharder = Resharder(ParallelLayout(DENSE), ParallelLayout(DENSE, tp=2, dp_size=2, dp_rank=1))
    with pytest.raises(ValueError, match="not in the DP group"):
        resharder.unformat(0, {}, State(whole_request(DENSE, 1).kv).view())
    with pytest.raises(ValueError, match="rank must be below"):
        resharder.incoming_bytes(2, 1)


@pytest.mark.parametrize("run_bytes", [48, 64, 80, 256, 1001])
def test_a_streamed_copy_is_exact_at_every_alignment(run_bytes, monkeypatch):
    monkeypatch.setattr(strided, "_BYPASS_CACHE_BYTES", 0)
    pool, block_ids = np.random.default_rng(0).integers(1, 256, (5, 16, 3, run_bytes), np.uint8), np.array([4, 0, 2])
    expected = pool.swapaxes(1, 2)[block_ids]
    for offset in range(64):
        memory = np.zeros(expected.size + 64, np.uint8)
        rows = memory[offset : offset + expected.size].reshape(expected.shape)
        strided.copy_all([(pool.swapaxes(1, 2), block_ids, rows)], into_pool=False)
        assert np.array_equal(rows, expected) and np.count_nonzero(memory) == expected.size
