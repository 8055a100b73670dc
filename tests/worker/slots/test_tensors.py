"""torch tensors in and out, and arrays that no slot manager owns."""

import numpy as np
import pytest

from kvcluster.worker import Move, Rope
from kvcluster.worker._arrays import as_numpy, as_tensor
from kvcluster.worker._slots.loose import shift_array
from tests.worker.slots.reference import assert_same_bits, make_slots, random_tokens, turned

torch = pytest.importorskip("torch", reason="needs the torch extra")

DTYPES = ["bfloat16", "float16", "float32"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_engines_own_tensors_are_shifted_in_place(dtype):
    keys, values = (torch.randn(2, 2, 3, 16, 8).to(getattr(torch, dtype)) for _ in range(2))
    old_keys, old_values = as_numpy(keys.clone(), "keys"), values.clone()
    slots = make_slots(dtype=dtype, layers=2, heads=3, keys=keys, values=values)
    slots.allocate("a", 16)
    slots.make_room("a", num_keep=2)
    assert_same_bits(as_numpy(keys[:, 0, :, 2:9], "keys"), turned(old_keys[:, 0, :, 9:], Rope(rotary_dim=8), -7))
    assert torch.equal(slots.read("a", 2)[1], old_values[:, 0, :, 9:])
    assert slots.keys.data_ptr() == keys.data_ptr()


def test_strided_tensors_are_appended_and_converted():
    slots = make_slots(dtype="bfloat16", heads=3, value_dtype=torch.int8, as_torch=True)
    keys = torch.randn(1, 5, 3, 8, requires_grad=True).transpose(1, 2)
    slots.allocate(0)
    slots.append(0, keys, keys)
    assert torch.equal(slots.read(0)[0], keys.bfloat16())
    assert (slots.values.dtype, slots.value_scales.shape) == (torch.int8, (1, 2, 3, 16))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rope", [None, Rope(rotary_dim=8), Rope(rotary_dim=4, pairing="interleaved", channels="last")])
@pytest.mark.parametrize("is_torch", [False, True])
@pytest.mark.parametrize("is_strided", [False, True])
def test_a_loose_array_shifts_alike_on_every_path(dtype, rope, is_torch, is_strided):
    """A strided tensor takes the path of a tensor on an accelerator."""
    memory, _ = random_tokens(make_slots(dtype=dtype, layers=2, heads=3).shape, 14 if is_strided else 12)
    array = memory[:, :, :12]
    expected = np.concatenate([array[:, :, :2], turned(array[:, :, 5:], rope, -3)], 2)
    result = shift_array(as_tensor(array) if is_torch else array, rope, Move(None, 2, 5, 7))
    assert_same_bits(as_numpy(result, "result"), expected)
    assert_same_bits(array[:, :, :9], expected)


def test_a_loose_array_is_checked():
    with pytest.raises(ValueError, match="reads up to 13"):
        shift_array(torch.zeros(2, 12, 8), None, Move(None, 2, 5, 8))
    with pytest.raises(ValueError, match="cannot shift: int8 keys"):
        shift_array(torch.zeros(2, 12, 8, dtype=torch.int8), Rope(rotary_dim=8), Move(None, 2, 5, 7))
