"""Filling a slot from the prefix tree, and publishing only what no shift has touched."""

from dataclasses import replace

import numpy as np
import pytest

from kvcluster.worker import KVShape, PrefixTree, Rope, SlotManager
from tests.worker.slots.reference import add_sequence, assert_same_bits, random_tokens

SHAPE = KVShape(num_layers=2, num_kv_heads=2, head_dim=8, block_size=4)
TEXT = list(range(100, 122))


def slots_of(shape=SHAPE, max_seq_len=32, **options):
    return SlotManager(shape, num_slots=1, max_seq_len=max_seq_len, rope=Rope(rotary_dim=4), **options)


def publish_text(tree, text=TEXT):
    slots = slots_of(tree.shape, len(text))
    tokens = add_sequence(slots, "writer", len(text))
    with tree.acquire(text) as request:
        assert slots.publish("writer", request) == len(text) // 4 * 4
    return tokens


@pytest.fixture
def tree():
    with PrefixTree(SHAPE, device=32) as tree:
        yield tree


@pytest.mark.parametrize("tile_width", [None, 2])
@pytest.mark.parametrize("shape", [SHAPE, replace(SHAPE, num_kv_heads=1, attention="mla")], ids=["default", "mla"])
def test_what_one_slot_publishes_fills_another(shape, tile_width):
    text, slots = list(range(602)), slots_of(shape, 608, tile_width=tile_width)
    with PrefixTree(shape, device=160) as tree:
        written = publish_text(tree, text)
        slots.allocate("reader")
        with tree.acquire(text) as request:
            assert slots.fill("reader", request) == slots.prefix_len("reader") == 600
    for side in range(shape.kv_factor):
        assert_same_bits(slots.read("reader")[side], written[side][:, :, :600])


def test_a_shift_leaves_the_shared_blocks_alone(tree):
    keys, _ = publish_text(tree)
    slots = slots_of()
    slots.allocate(0)
    with tree.acquire(TEXT) as request:
        slots.fill(0, request)
        slots.make_room(0, num_keep=2)
        assert slots.publish(0, request) == 0
        assert_same_bits(request.read()[:, 0], keys[:, :, :20])


def test_shifted_blocks_are_published_under_neither_text(tree):
    slots = slots_of()
    add_sequence(slots, 0, len(TEXT))
    move = slots.make_room(0, num_keep=6, num_discard=4)
    slots.append(0, *random_tokens(SHAPE, 8))
    shortened = TEXT[: move.dst_pos] + TEXT[move.src_pos :] + list(range(8))
    for text in (shortened, TEXT):
        with tree.acquire(text) as request:
            assert slots.publish(0, request) == 4
        assert len(tree.peek(text)) == 1


def test_what_follows_a_shift_that_moved_nothing_is_not_published_as_the_dropped_text(tree):
    slots = slots_of()
    add_sequence(slots, 0, len(TEXT))
    with tree.acquire(TEXT) as request:
        slots.make_room(0, num_keep=4, num_discard=len(TEXT) - 4)
        slots.append(0, *random_tokens(SHAPE, 12, seed=1))
        assert slots.publish(0, request) == 4
        slots.remove_tokens_at_end(0, 16)
        assert slots.fill(0, request) == 0
    with tree.acquire(TEXT) as request:
        assert slots.fill(0, request) == 4
        slots.append(0, *random_tokens(SHAPE, 12, seed=2))
        assert slots.publish(0, request) == 16
    with pytest.raises(TypeError, match="request must be a TreeRequest, got PrefixTree"):
        slots.publish(0, tree)


def test_a_growing_sequence_publishes_again(tree):
    slots = slots_of()
    add_sequence(slots, 0, 10)
    with tree.acquire(TEXT[:10]) as request:
        assert slots.publish(0, request) == 8
        slots.append(0, *random_tokens(SHAPE, 12, seed=1))
        assert slots.publish(0, request) == 8
        request.extend(TEXT[10:])
        assert slots.publish(0, request) == 20
    with tree.acquire(TEXT) as request:
        assert_same_bits(request.read(), np.stack(slots.read(0, 0, 20), 1))


def test_int8_values_can_be_filled_but_not_published(tree):
    _, values = publish_text(tree)
    slots = slots_of(value_dtype="int8")
    slots.allocate(0)
    with tree.acquire(TEXT) as request:
        slots.fill(0, request)
        with pytest.raises(ValueError, match="lost precision"):
            slots.publish(0, request)
    np.testing.assert_allclose(slots.read(0)[1].astype(float), values[:, :, :20].astype(float), atol=0.03)


@pytest.mark.parametrize(
    ("options", "seq_len", "message"),
    [
        ({"shape": replace(SHAPE, dtype="float16")}, 0, "the tree holds"),
        ({"max_seq_len": 19}, 0, "would have 20 tokens"),
        ({}, 3, "only an empty slot"),
    ],
)
def test_a_refused_fill_changes_nothing(tree, options, seq_len, message):
    publish_text(tree)
    slots = slots_of(**options)
    slots.allocate(0, seq_len)
    with tree.acquire(TEXT) as request, pytest.raises(ValueError, match=message):
        slots.fill(0, request)
    assert slots.seq_len(0) == seq_len
    assert not slots.keys.any()
