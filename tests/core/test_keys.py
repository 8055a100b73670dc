import struct
from hashlib import sha256

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvcluster._core.keys import as_int64, block_keys

TOKENS = st.lists(st.integers(-(2**63), 2**63 - 1), max_size=20)
QUICK = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def keys_of(tokens, *arguments, **keywords):
    return block_keys(as_int64(tokens, "tokens"), *arguments, **keywords).tolist()


def by_the_recipe(tokens, block_size, salt, extra_keys):
    state, keys = sha256(b"kvcluster/keys/1" + struct.pack("<QQ", block_size, len(salt)) + salt).digest(), []
    while len(tokens) >= block_size:
        message = state + struct.pack(f"<{block_size}q", *tokens[:block_size])
        if (extra := extra_keys.get(len(keys))) is not None:
            message += struct.pack("<Q", len(extra)) + extra
        state, tokens = sha256(message).digest(), tokens[block_size:]
        keys.append(int.from_bytes(state[:8], "little", signed=True))
    return keys


def test_keys_never_change():
    """These were computed from the recipe with perl and sha256sum."""
    assert keys_of(range(1, 10), 4) == [-4430657507016284907, -6125291362086667300]
    assert keys_of([-1, 151643, 0, 7], 2, salt="é", extra_keys={1: b"image"}) == [
        -6635314868344239860,
        -2572352782088388548,
    ]


@QUICK
@given(TOKENS, st.integers(1, 6), st.binary(max_size=9), st.dictionaries(st.integers(0, 6), st.binary(max_size=9)))
def test_keys_follow_the_recipe(tokens, block_size, salt, extra_keys):
    expected = by_the_recipe(tokens, block_size, salt, extra_keys)
    assert keys_of(tokens, block_size, salt=salt, extra_keys=extra_keys) == expected


@QUICK
@given(TOKENS, st.integers(1, 6))
def test_tair_keys_follow_upstreams_formula(tokens, block_size):
    states = [0]
    for token in tokens:
        mixed = states[-1] ^ (token + 0x9E3779B97F4A7C15 + states[-1] * 4096 + states[-1] // 2**32)
        states.append((mixed + 2**63) % 2**64 - 2**63)
    assert keys_of(tokens, block_size, "tair") == states[block_size::block_size]


def test_bytes_cannot_move_between_salt_tokens_and_extra_keys():
    variants = [
        {},
        {"salt": b"\0"},
        {"salt": "ab"},
        {"salt": "\udc80"},
        {"salt": "a", "extra_keys": {0: b"b"}},
        {"extra_keys": {0: b""}},
        {"extra_keys": {0: b"ab"}},
        {"extra_keys": {1: b"ab"}},
        {"extra_keys": {0: b"a", 1: b"b"}},
    ]
    assert len({keys_of([0, 0], 1, **variant)[-1] for variant in variants}) == len(variants)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"salt": 5}, "salt"),
        ({"extra_keys": {-1: b""}}, "negative"),
        ({"extra_keys": {0: 5}}, "extra key"),
        ({"extra_keys": [b"x"]}, "extra_keys"),
        ({"key_hash": "blake3"}, "later release"),
        ({"key_hash": "tair", "salt": "x"}, "no salt"),
        ({"key_hash": "tair", "extra_keys": {0: b"x"}}, "no salt"),
    ],
)
def test_bad_options_name_the_cause(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        keys_of([1], 1, **options)


@pytest.mark.parametrize(
    "values",
    [(-1, 5), [2**64 - 1, 5], np.array([-1, 0, 5])[::2], np.array([-1, 5], ">i4"), np.array([-1, 5], object)],
)
def test_any_flat_integers_become_contiguous_int64(values):
    result = as_int64(values, "keys")
    assert (result.tolist(), result.dtype, result.flags.c_contiguous) == ([-1, 5], np.int64, True)


def test_large_integers_beside_negative_ones_keep_every_bit():
    assert as_int64([-1, 2**63 + 1], "keys").tolist() == [-1, -(2**63) + 1]


@pytest.mark.parametrize("values", [[1.0], [True], [-(2**63) - 1], np.zeros((1, 2), int), b"ab", iter([1]), {1}])
def test_anything_else_is_refused(values):
    with pytest.raises(ValueError, match="keys must"):
        as_int64(values, "keys")
