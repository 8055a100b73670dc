"""numpy arrays and torch tensors, without importing torch."""

import sys
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

# torch has the same names for these.
_DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(getattr(ml_dtypes, name, name))
    for name in (
        *("float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"),
        *("int8", "uint8", "int16", "int32", "int64", "bool"),
    )
}


def dtype_name(dtype: Any) -> str:
    """The common name of a dtype that is given by name, or as numpy's or torch's."""
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise ValueError(f"unsupported dtype {dtype!r:.80}: use one of {', '.join(_DTYPES)}")
    return name


def numpy_dtype(dtype: Any) -> np.dtype[Any]:
    return _DTYPES[dtype_name(dtype)]


def bits_dtype(dtype: Any) -> np.dtype[Any]:
    return np.dtype(f"int{8 * numpy_dtype(dtype).itemsize}")


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def as_numpy(value: Any, name: str) -> NDArray[Any]:
    """A view, with the same strides, of an array or of a tensor in host memory."""
    if isinstance(value, np.ndarray):
        return value
    if not is_tensor(value):
        raise TypeError(f"{name} must be a numpy array or a torch tensor, got {type(value).__name__}")
    if value.device.type != "cpu":
        raise ValueError(f"{name} must be in host memory, but is on {value.device}")
    # numpy knows neither bf16 nor fp8 by torch's names, so the bits cross as integers.
    array: NDArray[Any] = _tensor_bits(value).numpy().view(numpy_dtype(value.dtype))
    return array


def as_tensor(array: NDArray[Any]) -> Any:
    """A torch view of an array. The caller has imported torch."""
    torch = sys.modules["torch"]
    return torch.from_numpy(array.view(f"int{8 * array.itemsize}")).view(getattr(torch, dtype_name(array.dtype)))


def as_bits(array: Any, name: str) -> Any:
    """A view as integers, whose copies are fast and keep NaNs' payloads: numpy's in host memory, or else torch's."""
    if is_tensor(array) and not _is_on_host(array):
        return _tensor_bits(array)
    host = as_numpy(array, name)
    return host.view(bits_dtype(host.dtype))


def check_fillable(arrays: Iterable[Any], name: str) -> None:
    """Refuse memory in which a write would fail, or would plainly overwrite another."""
    addresses = set()
    for array in arrays:
        if 0 in array.shape:
            continue
        is_numpy = isinstance(array, np.ndarray)
        if is_numpy and not array.flags.writeable:
            raise ValueError(f"{name} is read-only")
        strides, address = (array.strides, array.ctypes.data) if is_numpy else (array.stride(), array.data_ptr())
        if any(not stride and length > 1 for stride, length in zip(strides, array.shape, strict=True)):
            raise ValueError(f"{name} is broadcast, so its elements share memory")
        if address in addresses:
            raise ValueError(f"{name} is the same memory as another: each layer, rank and tier needs its own")
        addresses.add(address)


def _is_on_host(tensor: Any) -> bool:
    return bool(tensor.device.type == "cpu")


def _tensor_bits(tensor: Any) -> Any:
    return tensor.detach().view(getattr(sys.modules["torch"], f"int{8 * tensor.element_size()}"))
