"""Rotation, scaled frequencies and number formats, on worked examples."""

import numpy as np
import pytest

from kvcluster.worker import Rope
from kvcluster.worker._slots.kernels import turn_tokens
from kvcluster.worker._slots.rotation import MAX_TABLES, tables
from kvcluster.worker._slots.storage import quantize
from tests.worker.slots.reference import BF16, assert_same_bits, bits, make_slots, shifted_keys, turned

LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
LLAMA3 |= {"original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize(
    ("rope", "stored", "expected"),
    [
        (Rope(rotary_dim=4), [3.160435, 1.797584, -0.107938, 4.094959], [-3.144039, 1.919605, -0.339143, 4.039197]),
        (
            Rope(rotary_dim=4, pairing="interleaved"),
            [2.201511, -0.391600, 2.796334, 4.144939],
            [-2.234742, 0.077004, 2.919405, 4.059196],
        ),
        (Rope(rotary_dim=2), [2.201511, -0.391600, 3, 4], [-2.234742, 0.077004, 3, 4]),
        (Rope(rotary_dim=2, channels="last"), [3, 4, 2.201511, -0.391600], [3, 4, -2.234742, 0.077004]),
    ],
)
def test_a_key_moves_from_position_5_to_2(rope, stored, expected):
    assert shifted_keys(np.array([stored], np.float32), rope, -3)[0] == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize(
    ("base", "scaling", "expected"),
    [
        (5e5, LLAMA3, [0.8146172, 5.248462e-4, 3.068926e-7]),
        (1e6, YARN, [0.8058422, 6.029412e-4, 3.102344e-7]),
        (1e4, {"type": "linear", "factor": 4}, [0.8659643 / 4, 0.01 / 4, 1.154782e-4 / 4]),
    ],
)
def test_scaled_frequencies(base, scaling, expected):
    frequencies = Rope(rotary_dim=128, base=base, scaling=scaling).frequencies
    assert [frequencies[pair] for pair in (1, 32, 63)] == pytest.approx(expected, rel=1e-6)


def test_yarn_ramps_from_pair_23_to_40():
    plain, scaled = (np.array(Rope(rotary_dim=128, base=1e6, scaling=each).frequencies) for each in (None, YARN))
    assert np.flatnonzero(scaled == plain).max() == 23
    assert np.flatnonzero(scaled == plain / 4).min() == 40


def test_llama3_with_equal_bounds_is_a_step():
    plain, scaled = (Rope(rotary_dim=128, scaling=each) for each in (None, LLAMA3 | {"high_freq_factor": 1}))
    assert set(np.divide(plain.frequencies, scaled.frequencies)) == {1, 8}


def test_a_shift_does_not_apply_the_attention_factor_again():
    rope = Rope(rotary_dim=128, base=1e6, scaling=YARN | {"attention_factor": 1.138629})
    raw = np.random.default_rng(0).standard_normal((4, 128)) * 1.138629
    stored = turned(raw, rope, 900).astype(np.float32)
    np.testing.assert_allclose(shifted_keys(stored, rope, -100, times=8), turned(raw, rope, 100), atol=1e-5)


def test_angles_stay_exact_over_a_long_distance():
    rope, raw = Rope(rotary_dim=8, base=7777), np.ones((1, 8))
    stored = turned(raw, rope, 100_000).astype(np.float32)
    np.testing.assert_allclose(shifted_keys(stored, rope, -100_000), raw, atol=1e-6)


@pytest.mark.parametrize(
    ("value", "truncated", "rounded"),
    [
        (np.cos(0.01), 0x3F7F, 0x3F80),
        (-0.1, 0xBDCC, 0xBDCD),
        (1.00390625, 0x3F80, 0x3F80),
        (1.01171875, 0x3F81, 0x3F82),
    ],
)
def test_bf16_truncation_and_rounding(value, truncated, rounded):
    for truncate, expected in ((True, truncated), (False, rounded)):
        # The pair (1, 0) turns into the table's own cosine.
        data, zero = bits(np.array([1, 0], BF16)), np.zeros(1, np.int64)
        spans, runs = np.empty((0, 2), np.int64), np.array([[0, 1, 0, 1]])
        turn_tokens(data, zero, zero, zero, spans, runs, np.float32([value]), np.float32([0]), truncate)
        assert data[0] == expected


def test_truncated_tables():
    # The second pair turns by 0.01 a position.
    assert bits(tables(Rope(rotary_dim=4), -1, True))[0, 1] == 0x3F7F0000


@pytest.mark.parametrize("pairing", ["half_split", "interleaved"])
@pytest.mark.parametrize(("dtype", "rounding"), [(BF16, "nearest"), (BF16, "truncated"), (np.float16, "nearest")])
def test_every_16_bit_value_turns_as_in_numpy(dtype, rounding, pairing):
    """NaNs, infinities, subnormals and overflow included. Partners are alike in size, then shuffled."""
    every = np.arange(1 << 16, dtype=np.uint16)
    keys = np.concatenate([every, np.random.default_rng(0).permutation(every)]).view(dtype).reshape(-1, 64)
    rope = Rope(rotary_dim=64, pairing=pairing)
    with np.errstate(all="ignore"):
        actual, expected = shifted_keys(keys, rope, -7, rounding=rounding), turned(keys, rope, -7, rounding)
        is_nan = np.isnan(expected)
        assert is_nan.any()
        assert np.array_equal(np.isnan(actual), is_nan)
    assert_same_bits(actual[~is_nan], expected[~is_nan])


def drift(dtype, delta, times, rounding="nearest"):
    rope = Rope(rotary_dim=128)
    keys = np.random.default_rng(0).standard_normal((256, 128)).astype(BF16).astype(dtype)
    exact = turned(keys.astype(np.float64), rope, delta * times)
    moved = shifted_keys(keys, rope, delta, times, rounding=rounding).astype(np.float64)
    return np.linalg.norm(moved - exact) / np.linalg.norm(exact), np.linalg.norm(moved) / np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("dtype", "rounding", "errors"),
    [
        (BF16, "truncated", [0.006, 0.057, 0.43, 0.99]),
        (BF16, "truncated_tables", [0.0039, 0.036, 0.28, 0.90]),
        (BF16, "nearest", [0.0014, 0.0082, 0.056, 0.52]),
        (np.float32, "nearest", [4e-8, 2.5e-7, 2e-6, 2e-5]),
    ],
)
def test_error_after_repeated_shifts(dtype, rounding, errors):
    measured = [drift(dtype, -1, times, rounding)[0] for times in (1, 10, 100, 1000)]
    assert measured == pytest.approx(errors, rel=0.15 if dtype == np.float32 else 0.05)


def test_one_long_shift_does_not_drift():
    measured = [drift(BF16, -distance, 1)[0] for distance in (1, 10, 100, 1000)]
    assert measured == pytest.approx([0.0014, 0.0016, 0.0016, 0.0017], rel=0.05)


def test_truncation_shrinks_keys():
    assert drift(BF16, -1, 100, "truncated")[1] == pytest.approx(0.6, abs=0.03)


def test_the_table_cache_is_bounded():
    slots = make_slots(max_seq_len=MAX_TABLES + 20)
    slots.allocate(0)
    for src in range(1, slots.max_seq_len):
        slots.apply(0, slots.max_seq_len)
        slots.shift(0, [(0, 0, src, 1)])
    assert tables.cache_info().currsize == MAX_TABLES


def test_int8_scales():
    quantized, scales = quantize(np.float32([[0.5, -1.27, 0.004, 1], [0, 0, 0, 0], [2.5e-43, 0, 0, 0]]))
    assert quantized.tolist() == [[50, -127, 0, 100], [0, 0, 0, 0], [127, 0, 0, 0]]
    assert scales[:2, 0] == pytest.approx([0.01, 1])


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"rotary_dim": 7}, ValueError, "must be even"),
        ({"rotary_dim": 0}, ValueError, "at least 2"),
        ({"base": 1}, ValueError, "base must be finite and above 1"),
        ({"base": float("nan")}, ValueError, "base must be finite"),
        ({"base": "1e4"}, TypeError, "base must be a number"),
        ({"pairing": "neox"}, ValueError, "pairing must be"),
        ({"channels": "middle"}, ValueError, "channels must be"),
        ({"scaling": "yarn"}, TypeError, "must be a mapping"),
        ({"scaling": {"factor": 2}}, ValueError, "no rope_type"),
        ({"scaling": {"rope_type": "linear"}}, ValueError, "linear scaling needs factor"),
        ({"scaling": YARN | {"factor": 0}}, ValueError, "factor must be finite and above 0"),
        ({"scaling": LLAMA3 | {"low_freq_factor": 9}}, ValueError, "below low_freq_factor"),
    ],
)
def test_bad_settings(settings, error, message):
    with pytest.raises(error, match=message):
        Rope(**{"rotary_dim": 8} | settings)
