"""Keys, masks and the three query types."""

import itertools
import pickle

import numpy as np
import pytest

from kvcluster import QueryType
from tests.client.support import BATCH, INTERNAL, INVALID, OK, PREFIX, WINDOW, Instance, key_of, ok, spec_names

T, F = True, False
TAIR_VECTORS = [
    ([1, 2, 3], 1, [-7046029254386353130, -8366447769517741626, 8024479182958521834]),
    (range(1, 10), 4, [455111481605203084, 6902853672176602142]),
    (range(512), 256, [-6105154041267326306, 2242593720836841542]),
    ([-1, 2**63 - 1, -(2**63), 151643], 2, [856924267337042393, 455084946039325774]),
]


def keys_of(instance, tokens):
    return [item.block_key for item in ok(instance.get_cache_meta_detail(None, tokens))]


@pytest.mark.parametrize(("tokens", "block_size", "keys"), TAIR_VECTORS)
def test_a_tair_group_has_upstreams_keys(stub, name, tokens, block_size, keys):
    instance = Instance(stub, name, group="tair", block_size=block_size)
    assert keys_of(instance, tokens) == keys
    instance.write([], tokens)
    assert ok(instance.get_cache_location_len(PREFIX, keys)) == len(keys)


def test_prompts_that_collide_upstream_do_not_by_default(stub, name, instance):
    prompts = [101, 2023, 4373, 45595], [101, 2023, 4369, 29207]
    tair = Instance(stub, f"{name}-tair", group="tair")
    assert keys_of(tair, prompts[0]) == keys_of(tair, prompts[1])
    assert keys_of(instance, prompts[0]) != keys_of(instance, prompts[1])


def test_keys_win_over_tokens(instance):
    instance.write([7], range(8))
    assert ok(instance.get_cache_location_len(PREFIX, [7], range(8))) == 1
    assert ok(instance.get_cache_location_len(PREFIX, [], range(8))) == 0


def test_less_than_a_block_of_tokens_is_zero_keys(instance):
    assert ok(instance.get_cache_location(BATCH, [], [1, 2, 3])) == []
    assert ok(instance.get_cache_location_len(PREFIX, [], [1, 2, 3])) == 0
    assert ok(instance.get_cache_meta([], [1])) == ([], [])
    assert instance.write([], [1, 2, 3])[1:] == (0, [])
    assert instance.remove_cache([], [1]) is OK


def test_keys_span_64_bits_and_unsigned_ones_wrap(instance):
    write = instance.write([-(2**63), -1, 0, 2**63 - 1])
    unsigned = [2**63, 2**64 - 1, 0, 2**63 - 1]
    assert [key_of(location) for location in write.locations] == unsigned
    assert instance.picture(unsigned) == instance.picture(np.array(unsigned, np.uint64)) == "HHHH"


def test_instances_share_no_block(stub, name, instance):
    instance.write([1])
    assert Instance(stub, f"{name}-other").picture([1]) == "."


@pytest.mark.parametrize(
    ("cached", "size", "returned"),
    [("HHHHH", 3, "..HHH"), ("HHHH.H", 3, ".HHH.."), ("HH.HH", 3, "....."), ("HHH", 3, "HHH"), ("H..", 1, "H..")],
)
def test_the_window_is_the_rightmost_run(instance, cached, size, returned):
    keys = instance.fill(cached)
    assert instance.picture(keys, WINDOW, sw_size=size) == returned
    assert ok(instance.get_cache_location_len(WINDOW, keys, sw_size=size)) == returned.count("H")


@pytest.mark.parametrize(
    ("mask", "returned"),
    [
        (None, []),
        ([], []),
        (0, []),
        (1, [1, 2]),
        (np.int32(2), [2]),
        ([T, F, F, T, F], [1, 2, 4]),
        (np.array([T, F, F, T, F]), [1, 2, 4]),
        ([T], [1, 2]),
        ([T, T, F, T, F, T, T], [2, 4]),
        (5, []),
        (2**70, []),
        (-1, []),
    ],
)
def test_a_prefix_match_passes_over_selected_positions(instance, mask, returned):
    locations = ok(instance.get_cache_location(PREFIX, instance.fill(".HH.H"), None, mask))
    assert [key_of(location) for location in locations] == returned


def test_every_cache_of_five_keys_gives_the_answers_by_definition(instance):
    instance.write(range(5))
    for signs in itertools.product("H.", repeat=5):
        cached = "".join(signs)
        keys = [key if sign == "H" else 100 + key for key, sign in enumerate(cached)]
        assert instance.picture(keys) == cached
        assert instance.picture(keys, PREFIX) == cached.partition(".")[0]
        assert ok(instance.get_cache_location_len(BATCH, keys)) == cached.count("H")
        assert ok(instance.get_cache_location_len(PREFIX, keys)) == len(cached.partition(".")[0])
        for size in range(1, 6):
            before, run, after = cached.rpartition("H" * size)
            assert instance.picture(keys, WINDOW, sw_size=size) == "." * len(before) + run + "." * len(after)


@pytest.mark.parametrize("mask", [2, [T, F, T]])
def test_batch_and_window_ignore_the_mask(instance, mask):
    keys = instance.fill("HH.")
    assert instance.picture(keys, BATCH, block_mask=mask) == "HH."
    assert instance.picture(keys, WINDOW, block_mask=mask, sw_size=2) == "HH."


def test_a_miss_has_every_spec_name_and_no_uri(instance):
    assert ok(instance.get_cache_location(BATCH, [1])) == [[("tp0", ""), ("tp1", "")]]


@pytest.mark.parametrize(
    ("wanted", "names"),
    [
        ([], ["tp0", "tp1"]),
        (["tp1"], ["tp1"]),
        (["tp1", "other", "tp0", "tp1"], ["tp0", "tp1"]),
        (np.array(["tp1", "tp0"]), ["tp0", "tp1"]),
        (["other"], []),
    ],
)
def test_spec_names_trim_entries_and_never_make_a_miss(instance, wanted, names):
    keys = instance.fill("HH.")
    for query_type, length in ((PREFIX, 2), (BATCH, 3)):
        locations = ok(instance.get_cache_location(query_type, keys, location_spec_names=wanted))
        assert [spec_names(location) for location in locations] == [names] * length


def test_unspecified_means_the_instances_default(stub, name):
    for default, picture in ((BATCH, "H.H"), (PREFIX, "H"), (WINDOW, "..H")):
        instance = Instance(stub, f"{name}-{default}", default_type=default)
        keys = instance.fill("H.H")
        assert instance.picture(keys, QueryType.QT_UNSPECIFIED, sw_size=1) == picture
        assert ok(instance.get_cache_location_len(QueryType.QT_UNSPECIFIED, keys, sw_size=1)) == picture.count("H")


@pytest.mark.parametrize("query_type", [QueryType.QT_UNSPECIFIED, QueryType.QT_PREFIX_MATCH_WITH_MAMBA, 99, -1])
def test_other_query_types_are_internal_errors(instance, query_type):
    assert instance.get_cache_location(query_type, [1]) == (INTERNAL, [])
    assert instance.get_cache_location_len(query_type, [1]) == (INTERNAL, 0)


@pytest.mark.parametrize("size", [-1, 0, 3])
def test_a_window_must_fit_the_keys(stub, instance, size):
    assert instance.get_cache_location(WINDOW, [1, 2], sw_size=size) == (INVALID, [])
    assert instance.get_cache_location_len(WINDOW, [1, 2], sw_size=size) == (INVALID, 0)
    assert "sw_size" in stub.last_error


def test_locations_act_as_a_list(instance):
    locations = ok(instance.get_cache_location(BATCH, instance.fill("H.H")))
    as_list = list(locations)
    assert (len(locations), locations[-1], locations[::-2]) == (3, as_list[-1], as_list[::-2])
    assert pickle.loads(pickle.dumps(locations)) == as_list == locations
    with pytest.raises(IndexError):
        locations[3]
