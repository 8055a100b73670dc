"""Where the tiled layouts put each element."""

import numpy as np
import pytest

from tests.worker.slots.reference import make_slots


def numbered_slots(num_slots):
    """Slots of 2 layers, 2 heads, 48 positions and 8 channels, whose elements hold their own offsets."""
    keys, values = np.tile(np.arange(2 * 2 * num_slots * 48 * 8, dtype=np.float32), (2, 1))
    slots = make_slots(layers=2, heads=2, num_slots=num_slots, max_seq_len=48, tile_width=4, keys=keys, values=values)
    for slot in range(num_slots):
        slots.allocate(slot, 48)
    return slots


@pytest.mark.parametrize(
    ("index", "offsets"),
    [
        ((0, 0, 0, 1, 0), [4, 256]),
        ((0, 0, 1, 0, 0), [384, 4]),
        ((0, 0, 0, 0, 4), [64, 64]),
        ((1, 0, 19, 21, 6), [32086, 30158]),
    ],
)
def test_example_offsets(index, offsets):
    layer, head, slot, position, channel = index
    assert [side[layer, head, position, channel] for side in numbered_slots(32).read(slot)] == offsets


@pytest.mark.parametrize("num_slots", [1, 16, 32])
def test_every_element_follows_the_formulas(num_slots):
    slots = numbered_slots(num_slots)
    layer, h, t, c = np.indices((2, 2, 48, 8))
    for b in range(num_slots):
        key = (((((layer * 2 + h) * num_slots + b) * 3 + t // 16) * 2 + c // 4) * 16 + t % 16) * 4 + c % 4
        value = (((((layer * 2 + h) * 48 + t) * (num_slots // 16) + b // 16) * 2 + c // 4) * 16 + b % 16) * 4 + c % 4
        assert np.array_equal(slots.read(b), (key, key if num_slots == 1 else value))
