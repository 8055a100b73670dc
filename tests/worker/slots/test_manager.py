"""The slot manager's operations, modes and refusals."""

from unittest import mock

import numpy as np
import pytest

from kvcluster import KVClusterError
from kvcluster.worker import KVShape, Move, RnnShape, Rope, ShiftMode, SlotManager
from kvcluster.worker._slots.moves import plan_moves
from tests.worker.slots.reference import add_sequence, assert_same_bits, bits, make_slots, random_tokens, turned


def test_the_slot_that_has_been_free_longest_is_taken():
    slots = make_slots(num_slots=3)
    assert [slots.allocate(name) for name in "ab"] == [0, 1]
    slots.free("b")
    slots.free("a")
    assert (slots.can_allocate(3), slots.can_allocate(4)) == (True, False)
    assert [slots.allocate(name) for name in "cde"] == [2, 1, 0]
    assert (slots.can_allocate(0), slots.can_allocate(), slots.slot_of("d")) == (True, False, 1)


def test_a_refused_allocation_takes_no_slot():
    slots = make_slots()
    slots.allocate("a", 16)
    with pytest.raises(ValueError, match="already has a slot"):
        slots.allocate("a")
    with pytest.raises(ValueError, match="17 tokens, but a slot holds 16"):
        slots.allocate("b", 17)
    assert slots.allocate("b") == 1
    with pytest.raises(KVClusterError, match="all 2 slots are taken"):
        slots.allocate("c")
    assert not slots.exists("c")


def test_lengths_and_positions():
    slots = make_slots()
    slots.allocate(7)
    assert [(slots.pos_min(each), slots.pos_max(each)) for each in (7, 8)] == [(-1, -1), (-1, -1)]
    assert [slots.apply(7, 16), slots.apply(7, 17), slots.apply(8, 1)] == [True, False, False]
    slots.remove_tokens_at_end(7, 6)
    with pytest.raises(ValueError, match="has 10 tokens: cannot remove 11"):
        slots.remove_tokens_at_end(7, 11)
    assert (slots.seq_len(7), slots.pos_min(7), slots.pos_max(7)) == (10, 0, 9)
    for call in (slots.seq_len, slots.free, slots.read, slots.prefix_len, slots.make_room):
        with pytest.raises(KeyError, match="8 has no slot"):
            call(8)


def test_removing_tokens_moves_no_data():
    slots = make_slots()
    add_sequence(slots, 0, 10)
    before = slots.keys.copy()
    slots.remove_tokens_at_end(0, 4)
    assert_same_bits(slots.keys, before)


@pytest.mark.parametrize("tile_width", [None, 2])
def test_a_later_owner_finds_nothing_of_the_last(tile_width):
    slots = make_slots(num_slots=16, tile_width=tile_width, value_dtype="int8")
    for seq_id in range(16):
        add_sequence(slots, seq_id, 16, seed=seq_id)
    neighbour = slots.read(4)
    slots.remove_tokens_at_end(3, 10)
    slots.free(3)
    slots.allocate("next", 16)
    assert not np.any(slots.read("next"))
    assert np.array_equal(slots.read(4), neighbour)
    slots.clear()
    assert slots.can_allocate(16)
    assert not any(bits(array).any() for array in (slots.keys, slots.values, slots.value_scales))


def test_a_full_slot_drops_half_of_what_is_not_kept():
    slots = make_slots(max_seq_len=256)
    _, values = add_sequence(slots, "a", 256)
    assert slots.make_room("a", num_keep=4) == Move("a", dst_pos=4, src_pos=130, len=126)
    assert (slots.seq_len("a"), slots.prefix_len("a")) == (130, 4)
    assert_same_bits(slots.read("a")[1], np.delete(values, slice(4, 130), axis=2))


def test_making_room_always_makes_some():
    slots = make_slots()
    slots.allocate("a", 5)
    assert slots.make_room("a", num_keep=4) == Move("a", 4, 5, 0)
    with pytest.raises(ValueError, match="cannot keep 4 and drop 1"):
        slots.make_room("a", num_keep=4)


def test_a_move_of_no_distance_keeps_every_bit():
    slots = make_slots(dtype="bfloat16", rounding="truncated")
    slots.allocate(0, 16)
    # A turn by 0 would still spread a NaN to its partner.
    slots.keys.view(np.uint16)[..., :3] = [0x7F81, 0x8000, 0x7F80]
    before = slots.keys.copy()
    slots.shift(ShiftMode.ONLY_VALID, [(0, 2, 2, 9)])
    assert_same_bits(slots.keys, before)
    assert (slots.seq_len(0), slots.prefix_len(0)) == (11, 11)


@pytest.mark.parametrize(
    ("mode", "moves", "error", "message"),
    [
        (0, [("a", 0, 2, 4), ("b", 3, 2, 1)], ValueError, "dst_pos 3 is after src_pos 2"),
        (0, [("a", 0, 2, 4), ("b", 0, 2, 5)], ValueError, "'b' has 6 tokens, but the move reads up to 7"),
        (0, [("a", 0, 2, 4), ("b", -1, 2, 1)], ValueError, "dst_pos must be at least 0"),
        (0, [("a", 0, 2, 4), ("b", 0, 2, -1)], ValueError, "len must be at least 0"),
        (0, [("a", 0, 2, 4), ("b", 0, 2.0, 1)], TypeError, "src_pos must be an integer"),
        (2, [("a", 0, 2, 4), ("a", 0, 1, 1)], ValueError, "more than one move"),
        (2, [("a", 0, 2, 4), ("c", 0, 1, 1)], KeyError, "'c' has no slot"),
        (1, [("a", 0, 2, 8)], ValueError, "'b' has 6 tokens"),
        (0, ("a", 0, 2, 4), TypeError, "a move must be"),
        (3, [("a", 0, 2, 4)], ValueError, "not a valid ShiftMode"),
    ],
)
def test_one_bad_move_stops_them_all(mode, moves, error, message):
    slots = make_slots()
    tokens = add_sequence(slots, "a", 10)
    add_sequence(slots, "b", 6)
    with pytest.raises(error, match=message):
        slots.shift(mode, moves)
    assert np.array_equal(slots.read("a"), tokens)
    assert (slots.prefix_len("a"), slots.seq_len("b")) == (10, 6)


def test_all_applies_only_the_first_move_and_to_unlisted_slots_too():
    slots = make_slots()
    add_sequence(slots, "a", 10)
    keys, _ = add_sequence(slots, "b", 12, seed=1)
    slots.shift(ShiftMode.ALL, [])
    slots.shift(ShiftMode.ALL, [("a", 1, 4, 6), ("never read", 9, 0, -1)])
    assert (slots.seq_len("a"), slots.seq_len("b")) == (7, 7)
    assert_same_bits(slots.read("b", 1)[0], turned(keys[:, :, 4:10], Rope(rotary_dim=8), -3))


@pytest.mark.parametrize(
    ("num_live", "sources", "covers_all"),
    [(5, [4] * 5, True), (4, [4] * 4, False), (6, [4] * 5, False), (5, [4, 4, 4, 4, 5], False)],
)
def test_auto_takes_all_only_for_five_equal_moves_that_cover_every_sequence(num_live, sources, covers_all):
    moves = [(seq_id, 1, src, 3) for seq_id, src in enumerate(sources)]
    assert plan_moves(ShiftMode.AUTO, moves, dict.fromkeys(range(num_live), 10)) == (moves, covers_all)


def test_the_prefix_ends_at_the_earliest_shift_until_the_slot_is_freed():
    slots = make_slots()
    add_sequence(slots, 0, 16)
    slots.make_room(0, num_keep=6, num_discard=2)
    slots.make_room(0, num_keep=8, num_discard=2)
    slots.apply(0, 16)
    assert slots.prefix_len(0) == 6
    slots.remove_tokens_at_end(0, 9)
    slots.apply(0, 12)
    assert slots.prefix_len(0) == 6
    slots.remove_tokens_at_end(0, 8)
    assert slots.prefix_len(0) == 4
    slots.apply(0, 12)
    assert slots.prefix_len(0) == 6
    slots.free(0)
    slots.allocate(0, 12)
    assert slots.prefix_len(0) == 12


RNN = RnnShape(num_layers=1, num_heads=1, head_dim=4, d_state=4, d_conv=4, num_groups=1)


@pytest.mark.parametrize(
    ("settings", "scaling", "reason"),
    [
        ({"dtype": "int8"}, {}, "int8 keys cannot be turned"),
        ({"dtype": "float8_e4m3fn"}, {}, "float8_e4m3fn keys cannot be turned"),
        ({"rnn": RNN}, {}, "recurrent state"),
        ({}, None, "learned absolute positions"),
        ({}, {"rope_type": "dynamic", "factor": 2}, "depend on the sequence's length"),
        ({}, {"type": "longrope"}, "depend on the sequence's length"),
        ({}, {"rope_type": "default", "mrope_section": [2, 1, 1]}, "multi-axis"),
        ({}, {"rope_type": "novel"}, "'novel' is unknown"),
    ],
)
def test_slots_that_cannot_shift_say_why_and_still_hold_tokens(settings, scaling, reason):
    shape = KVShape(num_layers=2, num_kv_heads=1, head_dim=8, **settings)
    rope = None if scaling is None else [Rope(rotary_dim=8), Rope(rotary_dim=8, scaling=scaling)]
    slots = SlotManager(shape, num_slots=1, max_seq_len=8, rope=rope)
    keys, _ = add_sequence(slots, 0, 8)
    assert not slots.can_shift()
    assert reason in slots.shift_refusal
    with pytest.raises(ValueError, match=f"cannot shift: .*{reason}"):
        slots.make_room(0)
    assert_same_bits(slots.read(0)[0], keys)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_slots": 0}, ValueError, "num_slots must be at least 1"),
        ({"rope": Rope(rotary_dim=10)}, ValueError, "exceeds head_dim 8"),
        ({"rope": [None, None]}, ValueError, "2 entries for 1 layers"),
        ({"rope": 10_000}, TypeError, "rope must be a Rope"),
        ({"rounding": "up"}, ValueError, "rounding must be one of"),
        ({"rounding": "truncated"}, ValueError, "for bfloat16 keys"),
        ({"value_dtype": "float16"}, ValueError, "cannot have float16 values"),
        ({"tile_width": 8, "num_slots": 1}, ValueError, "even multiple of tile_width 8"),
        ({"tile_width": 4}, ValueError, "1 or a multiple of 16"),
        ({"tile_width": 4, "num_slots": 1, "max_seq_len": 20}, ValueError, "max_seq_len must be a multiple of 16"),
        ({"keys": np.zeros((1, 2, 16, 1, 8), np.float32)}, ValueError, r"must be \[layer, slot, head"),
        ({"keys": np.zeros((1, 2, 1, 16, 8))}, ValueError, "keys must be float32"),
        ({"values": np.zeros((1, 2, 1, 16, 16), np.float32)[..., ::2]}, ValueError, "contiguous and writable"),
        ({"keys": np.zeros(9, np.float32), "tile_width": 4, "num_slots": 1}, ValueError, "must have 128 elements"),
        (dict.fromkeys(("keys", "values"), np.zeros((1, 2, 1, 16, 8), np.float32)), ValueError, "share memory"),
    ],
)
def test_bad_settings(options, error, message):
    with pytest.raises(error, match=message):
        make_slots(**options)


def test_a_refused_append_changes_nothing():
    slots = make_slots(value_dtype="int8")
    add_sequence(slots, 0, 10)
    keys, values = random_tokens(slots.shape, 4)
    before = slots.keys.copy()
    for arguments, message in [
        (random_tokens(slots.shape, 7), "would have 17 tokens"),
        ((keys[0], values[0]), r"keys must be \[1, 1, tokens, 8\]"),
        ((keys, values[:, :, :3]), "keys have 4 tokens, but values have 3"),
        ((keys, values.astype(np.int8)), "values are int8"),
        ((keys, values * np.inf), "NaN or infinity"),
    ]:
        with pytest.raises(ValueError, match=message):
            slots.append(0, *arguments)
    with pytest.raises(ValueError, match="cannot read up to 11"):
        slots.read(0, 0, 11)
    assert_same_bits(slots.keys, before)


def test_an_interrupted_shift_keeps_only_the_tokens_that_were_not_to_move():
    slots = make_slots()
    slots.allocate("a", 12)
    with mock.patch.object(slots._key_mover, "move", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        slots.make_room("a", num_keep=3)
    assert slots.seq_len("a") == 3
