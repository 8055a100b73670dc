"""The shared description of a KV cache, and views between numpy and torch."""

import ml_dtypes
import numpy as np
import pytest

from kvcluster.worker import KVShape, RnnShape
from kvcluster.worker._arrays import as_numpy, as_tensor

SMOL = {"num_layers": 30, "num_kv_heads": 3, "head_dim": 64}
RNN = {"num_layers": 2, "num_heads": 4, "head_dim": 8, "d_state": 16, "d_conv": 4, "num_groups": 1}


def test_block_sizes():
    assert KVShape(**SMOL, block_size=1).block_bytes == 23_040
    assert KVShape(**SMOL, dtype="float32", block_size=16).block_bytes == 16 * 46_080
    assert KVShape(num_layers=61, num_kv_heads=1, head_dim=576, attention="mla").block_shape == (61, 1, 1, 64, 576)


@pytest.mark.parametrize("dtype", ["bfloat16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16), "torch.bfloat16"])
def test_every_spelling_of_a_dtype_gives_the_same_shape(dtype):
    assert KVShape(**SMOL, dtype=dtype) == KVShape(**SMOL)
    assert RnnShape(**RNN, conv_dtype=dtype) == RnnShape(**RNN)


def test_numpy_counts_become_plain_integers():
    shape = KVShape(**SMOL, block_size=np.int16(256), rnn=RnnShape(**RNN | {"d_state": np.int64(16)}))
    assert (type(shape.block_size), type(shape.rnn.d_state)) == (int, int)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"num_layers": 0}, ValueError, "num_layers must be at least 1"),
        ({"head_dim": 64.0}, TypeError, "head_dim must be an integer"),
        ({"block_size": True}, TypeError, "block_size must be an integer"),
        ({"dtype": "bf17"}, ValueError, "unsupported dtype"),
        ({"attention": "gqa"}, ValueError, "attention must be"),
        ({"attention": "mla"}, ValueError, "one latent head"),
        ({"rnn": RNN}, TypeError, "rnn must be an RnnShape"),
    ],
)
def test_bad_shapes(settings, error, message):
    with pytest.raises(error, match=message):
        KVShape(**SMOL | settings)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float8_e4m3fn", "int8", "bool"])
def test_views_share_memory_and_strides(dtype):
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    tensor = torch.zeros(4, 6).to(getattr(torch, dtype))[:, ::2].T
    array = as_numpy(tensor, "tensor")
    array[2, 1] = 1
    assert (array.dtype.name, tensor.float()[2, 1]) == (dtype, 1)
    back = as_tensor(array)
    assert (back.dtype, back.stride(), back.data_ptr()) == (tensor.dtype, tensor.stride(), tensor.data_ptr())


def test_only_arrays_in_host_memory_have_views():
    torch = pytest.importorskip("torch", reason="needs the torch extra")
    with pytest.raises(TypeError, match="keys must be a numpy array or a torch tensor"):
        as_numpy([1.0], "keys")
    with pytest.raises(ValueError, match="keys must be in host memory"):
        as_numpy(torch.empty(1, device="meta"), "keys")
