"""Inspection, removal and trimming."""

import json
import time

import pytest

from kvcluster import CacheLocationStatus
from tests.client.support import OK, PREFIX, Instance, key_of, ok

T, F = True, False


@pytest.mark.parametrize("detail_level", [0, 1, 99])
def test_metas_show_every_state_and_a_missing_key_has_no_id(instance, detail_level):
    serving, writing = instance.write([1]), ok(instance.start_write_cache([3]))
    locations, texts = ok(instance.get_cache_meta([1, 2, 3], None, None, detail_level))
    assert locations == [serving.locations[0], [], writing.locations[0]]
    metas = [json.loads(text) for text in texts]
    assert [meta["status"] for meta in metas] == ["CLS_SERVING", "CLS_NOT_FOUND", "CLS_WRITING"]
    assert metas[1]["id"] == ""
    assert len({meta["id"] for meta in metas}) == 3


@pytest.mark.parametrize(("mask", "left"), [(None, [0, 1, 2]), (2, [2]), ([F, T], [0, 2]), (9, []), (-1, [])])
def test_inspection_leaves_out_selected_positions(instance, mask, left):
    keys = instance.fill("HHH")
    assert [key_of(each) for each in ok(instance.get_cache_meta(keys, None, mask)).locations] == left
    items = ok(instance.get_cache_meta_detail(keys, None, mask))
    assert [item.request_index for item in items] == [item.block_key for item in items] == left


def test_details_of_a_cached_and_a_missing_key(instance):
    before_us = int(time.time() * 1e6)
    write = instance.write([1])
    cached, missing = ok(instance.get_cache_meta_detail([1, 2]))
    (location,) = cached.locations
    assert (cached.error_code, cached.error_message, missing.error_code) == (OK, "", OK)
    assert (location.status, location.storage_type) == (CacheLocationStatus.CLS_SERVING, "kvcluster")
    assert (location.spec_size, location.location_specs) == (2, write.locations[0])
    assert before_us <= location.create_time <= time.time() * 1e6
    assert [each.status for each in missing.locations] == [CacheLocationStatus.CLS_NOT_FOUND]


def test_locations_are_sorted_by_id(stub, name):
    instance = Instance(stub, name, dict.fromkeys("abc", 64), {spec: [spec] for spec in "abc"})
    instance.write([1, 1, 1], groups=["c", "a", "b"])
    ids = [location.location_id for location in ok(instance.get_cache_meta_detail([1]))[0].locations]
    assert len(set(ids)) == 3
    assert ids == sorted(ids)


def test_the_previous_key_is_the_one_allocated_before(instance):
    instance.write([10, 30])
    instance.write([10, -20, 30, 0, 50])
    items = ok(instance.get_cache_meta_detail([10, -20, 30, 0, 50]))
    assert [item.prev_block_key for item in items] == ["", "", "10", "-20", "0"]
    assert all(item.properties == {"BP#prev_key": item.prev_block_key} for item in items)


def test_removal_takes_any_state_accepts_absent_keys_and_leaves_later_blocks(instance):
    instance.write([1, 2, 3])
    ok(instance.start_write_cache([4]))
    assert instance.remove_cache([2, 4, 99, 2]) is OK
    assert [bool(each) for each in ok(instance.get_cache_meta([1, 2, 3, 4])).locations] == [T, F, T, F]
    assert instance.write([1, 2, 3]).block_mask == [T, F, T]
    assert ok(instance.get_cache_location_len(PREFIX, [1, 2, 3])) == 3


@pytest.mark.parametrize(("mask", "left"), [(None, "..."), (1, "H.."), ([F, T], ".H."), (3, "HHH")])
def test_removal_keeps_what_its_mask_selects(instance, mask, left):
    instance.write([], range(12))
    assert instance.remove_cache([], range(12), mask) is OK
    assert instance.picture([], tokens=range(12)) == left


def test_trim_without_an_instance_removes_nothing_within_quota(stub, instance):
    keys = instance.fill("HH")
    assert stub.trim_cache() is True
    assert instance.picture(keys) == "HH"


def test_trim_empties_one_instance_which_stays_registered(stub, name, instance):
    other = Instance(stub, f"{name}-other")
    instance.write([1, 2])
    other.write([1])
    write = ok(instance.start_write_cache([3]))
    assert stub.trim_cache(instance_id=name) is True
    assert instance.finish_write_cache(write.write_session_id, 1) is OK
    assert (instance.picture([1, 2, 3]), other.picture([1])) == ("...", "H")


def test_trim_keeps_to_a_time_range(stub, name, instance):
    for key in range(4):
        instance.write([key])
    times_s = [item.locations[0].create_time / 1e6 for item in ok(instance.get_cache_meta_detail(range(4)))]
    assert stub.trim_cache(instance_id=name, begin_timestamp=times_s[1], end_timestamp=times_s[2])
    assert instance.picture(range(4)) == "H.HH"
    assert stub.trim_cache(instance_id=name, begin_timestamp=times_s[3], end_timestamp=float("inf"))
    assert instance.picture(range(4)) == "H.H."


def test_a_bad_trim_is_false_and_removes_nothing(stub, name, instance):
    instance.write([1])
    assert stub.trim_cache(instance_id="unknown") is False
    assert "unknown" in stub.last_error
    assert stub.trim_cache(begin_timestamp=0) is False
    for begin, end in ((2, 1), (-1, None), (float("nan"), None), (None, float("nan")), ("soon", None)):
        assert stub.trim_cache(instance_id=name, begin_timestamp=begin, end_timestamp=end) is False
    assert instance.picture([1]) == "H"
