"""Two-phase writes, spec groups, and bytes by URI."""

import re
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote, urlsplit

import pytest

from kvcluster import GroupConfig
from tests.client.support import BATCH, INTERNAL, INVALID, OK, PREFIX, Instance, assert_gets, key_of, ok, spec_names
from tests.harness import blocks_for, wait_until

T, F = True, False


@pytest.fixture
def hybrid(stub, name):
    groups = {"full": ["tp0", "tp1"], "mamba": ["state"], "full_and_mamba": ["tp1", "tp0", "state"]}
    return Instance(stub, name, {"tp0": 64, "tp1": 64, "state": 256}, groups)


@pytest.mark.parametrize(
    ("cached", "mask"), [("....", 0), ("HH..", 2), ("HHHH", 4), ("H.H.", [T, F, T, F]), ("..HH", [F, F, T, T])]
)
def test_the_reply_masks_cached_blocks_and_locates_the_others(instance, cached, mask):
    write = ok(instance.start_write_cache(instance.fill(cached)))
    assert re.fullmatch("[a-z0-9]{32}", write.write_session_id)
    assert write.block_mask == mask
    assert [key_of(each) for each in write.locations] == [key for key, sign in enumerate(cached) if sign == "."]
    assert all(spec_names(location) == ["tp0", "tp1"] for location in write.locations)


def test_a_block_being_written_is_skipped_and_not_served(instance):
    write = ok(instance.start_write_cache([1, 2]))
    assert instance.write([1, 2, 3]).block_mask == 2
    assert instance.picture([1, 2, 3]) == "..H"
    assert instance.finish_write_cache(write.write_session_id, [T, T], [[("ignored", "x")]]) is OK
    assert ok(instance.get_cache_location(PREFIX, [1, 2])) == write.locations


@pytest.mark.parametrize(
    ("success", "cached"), [(0, "H.H.."), (2, "HHHH."), (3, "HHHHH"), ([F, T, F], "H.HH."), ([T, F, T], "HHH.H")]
)
def test_success_counts_the_returned_locations_and_the_rest_can_be_written_again(instance, success, cached):
    keys = instance.fill("H.H..")
    assert instance.finish_write_cache(ok(instance.start_write_cache(keys)).write_session_id, success) is OK
    assert instance.picture(keys) == cached
    assert len(instance.write(keys).locations) == cached.count(".")


@pytest.mark.parametrize("success", [None, [], [T], [T, T, T], 3, -1, "yes", 1.5, True])
def test_a_wrong_success_mask_leaves_the_write_open(instance, success):
    write_id = ok(instance.start_write_cache([1, 2])).write_session_id
    assert instance.finish_write_cache(write_id, success) is INVALID
    assert instance.finish_write_cache(write_id, 2) is OK
    assert instance.picture([1, 2]) == "HH"


@pytest.mark.parametrize("success", [0, []])
def test_a_write_of_nothing_has_an_id_too(instance, success):
    write_id = ok(instance.start_write_cache(instance.fill("H"), write_timeout_seconds=0)).write_session_id
    assert [instance.finish_write_cache(write_id, mask) for mask in (1, None, success, success)] == [
        INVALID,
        INVALID,
        OK,
        INTERNAL,
    ]


def test_a_write_id_is_good_once_and_for_its_own_instance(cluster, stub, name, instance):
    write_id = ok(instance.start_write_cache([1])).write_session_id
    assert Instance(stub, f"{name}-other").finish_write_cache(write_id, 1) is INTERNAL
    assert cluster.connect().finish_write_cache("", name, write_id, 1) is OK
    assert instance.finish_write_cache(write_id, 1) is INTERNAL
    assert instance.finish_write_cache("unknown", 0) is INTERNAL
    assert instance.finish_write_cache("", 0) is INVALID


@pytest.mark.parametrize("timeout_s", [0, -5, 0.05])
def test_an_overdue_write_fails(instance, timeout_s):
    write = ok(instance.start_write_cache([1], write_timeout_seconds=timeout_s))
    wait_until(lambda: ok(instance.get_cache_meta([1])).locations == [[]])
    assert instance.finish_write_cache(write.write_session_id, 1) is INTERNAL
    assert instance.write([1]).block_mask == 0


def test_finishing_does_not_bring_back_a_removed_block(instance):
    first = ok(instance.start_write_cache([1, 2]))
    assert instance.remove_cache([1]) is OK
    second = ok(instance.start_write_cache([1]))
    assert instance.finish_write_cache(first.write_session_id, 2) is OK
    assert instance.picture([1, 2]) == ".H"
    assert instance.finish_write_cache(second.write_session_id, 1) is OK
    assert ok(instance.get_cache_location(BATCH, [1])) == second.locations


def test_a_key_is_allocated_once_however_it_is_repeated(instance):
    assert instance.write([1, 2, 1, 2, 3]).block_mask == [F, F, T, T, F]
    with ThreadPoolExecutor(4) as threads:
        writes = threads.map(lambda _: ok(instance.start_write_cache(range(10, 60))), range(8))
        assert sorted(key_of(each) for write in writes for each in write.locations) == list(range(10, 60))


def test_a_full_quota_evicts_and_a_write_beyond_it_is_rolled_back(cluster, stub, name):
    cluster.admin.set_group(name, GroupConfig.model_construct(quota_bytes=3 * 128))
    instance = Instance(stub, name, group=name)
    instance.write([1, 2, 3])
    instance.write([4, 5])
    assert instance.picture(range(1, 6)) == "H..HH"
    assert instance.start_write_cache([6, 7, 8, 9]) == (INTERNAL, ("", [], []))
    assert name in stub.last_error
    assert instance.picture(range(1, 10)) == "H..HH...."
    assert instance.write([6, 7, 8]).block_mask == 0


def test_each_block_gets_its_groups_specs_also_from_tokens(hybrid):
    write = hybrid.write([], range(17), ["full", "full", "full", "full_and_mamba"])
    assert [spec_names(each) for each in write.locations] == [["tp0", "tp1"]] * 3 + [["state", "tp0", "tp1"]]
    assert ok(hybrid.get_cache_location(PREFIX, [], range(17))) == write.locations
    states = ok(hybrid.get_cache_location(PREFIX, [], range(17), location_spec_names=["state"]))
    assert [len(location) for location in states] == [0, 0, 0, 1]


def test_queries_merge_locations_but_a_skip_needs_a_single_one(hybrid):
    (full,), (mamba,) = (hybrid.write([1], groups=[group]).locations for group in ("full", "mamba"))
    assert ok(hybrid.get_cache_location(BATCH, [1])) == [mamba + full]
    assert hybrid.write([1], groups=["full"]).block_mask == 1
    assert hybrid.write([1], groups=["full_and_mamba"]).block_mask == 0
    assert spec_names(ok(hybrid.get_cache_location(BATCH, [1]))[0]) == ["state", "tp0", "tp1"]
    assert [each.spec_size for each in ok(hybrid.get_cache_meta_detail([1]))[0].locations] == [2, 1, 3]


def test_a_larger_location_or_without_groups_any_causes_a_skip(hybrid):
    hybrid.write([1, 2], groups=["full_and_mamba", "mamba"])
    assert hybrid.write([1, 2], groups=["full", "full"]).block_mask == 1
    hybrid.write([3], groups=["mamba"])
    assert hybrid.write([3]).block_mask == 1


@pytest.mark.parametrize(
    ("groups", "code"),
    [(["full"], INTERNAL), (["full", ""], INTERNAL), (["full", "other"], INVALID), ("full", INVALID)],
)
def test_bad_group_names_allocate_nothing(hybrid, groups, code):
    assert hybrid.start_write_cache([1, 2], None, groups)[0] is code
    assert ok(hybrid.get_cache_meta([1, 2])).locations == [[], []]


def test_a_skipped_block_needs_no_group_name(hybrid):
    hybrid.write([1])
    assert hybrid.write([1, 2], groups=["", "full"]).block_mask == 1


@pytest.mark.parametrize("num_bytes", [100, 200_000])
def test_bytes_pass_between_uris_and_a_cache(cluster, stub, name, num_bytes):
    cache, instance = cluster.cache(name, num_bytes), Instance(stub, name, {"kv": num_bytes})
    blocks = blocks_for([1, 2], num_bytes)
    write = ok(instance.start_write_cache([1]))
    uri = write.locations[0][0].uri
    assert stub.write_uri(uri, b"short") is INVALID
    assert stub.write_uri(uri, [blocks[0, :7], blocks[0, 7:].tobytes()]) is OK
    assert stub.read_uri(uri) == (INTERNAL, b"")
    assert instance.finish_write_cache(write.write_session_id, 1) is OK
    assert stub.write_uri(uri, blocks[1]) is INTERNAL
    cache.put([1, 2], blocks)
    assert_gets(cache, [1, 2], num_bytes)
    locations = ok(instance.get_cache_location(PREFIX, [1, 2]))
    assert [ok(stub.read_uri(each[0].uri)) for each in locations] == [row.tobytes() for row in blocks]


def test_a_block_finished_without_its_bytes_reads_as_a_miss_and_can_be_written_again(stub, instance):
    uri = instance.write([1]).locations[0][1].uri
    assert stub.read_uri(uri) == (INTERNAL, b"")
    assert instance.write([1]).block_mask == 0


def test_a_stale_uri_gives_no_bytes_and_spares_the_new_copy(cluster, stub, name):
    cache, instance = cluster.cache(name), Instance(stub, name, {"kv": 4096})
    cache.put([1], blocks_for([9], 4096))
    stale = ok(instance.get_cache_location(BATCH, [1]))[0][0].uri
    instance.remove_cache([1])
    cache.put([1], blocks_for([1], 4096))
    assert stub.read_uri(stale) == (INTERNAL, b"")
    assert_gets(cache, [1])


@pytest.mark.parametrize("uri", ["", None, b"x", "file://a/b/1?size=1", "kvcluster://p/a/b/1?size=1", "//[", "\0"])
def test_a_malformed_uri_is_an_invalid_argument(stub, uri):
    assert (stub.read_uri(uri), stub.write_uri(uri, b"")) == ((INVALID, b""), INVALID)


@pytest.mark.parametrize("text", ["a/b", "..", ".", "?size=1#", "%2F &=", "模型 🙂", "line\r\n\t\0", "[b]'\"\\"])
def test_odd_names_stay_text_in_uris(stub, text):
    instance = Instance(stub, text, {text: 3})
    write = ok(instance.start_write_cache([-2]))
    ((spec_name, uri),) = write.locations[0]
    segments = urlsplit(uri).path.split("/")
    assert [spec_name, *map(unquote, segments)] == [text, "", text, text, "fffffffffffffffe"]
    assert uri.isascii()
    assert not {".", ".."} & set(segments)
    assert stub.write_uri(uri, b"abc") is OK
    assert instance.finish_write_cache(write.write_session_id, 1) is OK
    assert stub.read_uri(uri) == (OK, b"abc")
