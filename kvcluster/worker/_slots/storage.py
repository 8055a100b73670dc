"""The keys, values and scales of all slots, addressed by slot number."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcluster.worker._arrays import as_numpy, dtype_name, numpy_dtype
from kvcluster.worker._shape import KVShape
from kvcluster.worker._slots.layouts import Extents, PlainPlane, Plane, TiledPlane

_FLOATS = ("bfloat16", "float16", "float32", "float64")
_INT8_MAX = 127


class Storage:
    def __init__(
        self, shape: KVShape, extents: Extents, value_dtype: Any, tile_width: int | None, keys: Any, values: Any
    ) -> None:
        value_dtype = shape.dtype if value_dtype is None else dtype_name(value_dtype)
        is_quantized = value_dtype != shape.dtype
        if shape.attention == "mla" and (is_quantized or values is not None):
            raise ValueError("MLA has no separate V, so it takes neither values nor value_dtype")
        if is_quantized and (value_dtype != "int8" or shape.dtype not in _FLOATS):
            raise ValueError(f"{shape.dtype} keys cannot have {value_dtype} values: V is like K, or int8 beside floats")

        def plane(dtype: str, given: Any, name: str, tiles_slots: bool) -> Plane:
            if tile_width is None:
                return PlainPlane(extents, numpy_dtype(dtype), given, name)
            return TiledPlane(extents, numpy_dtype(dtype), given, name, tile_width, tiles_slots)

        self._shape = shape
        self.keys = plane(shape.dtype, keys, "keys", False)
        self.values = None if shape.attention == "mla" else plane(value_dtype, values, "values", extents.slots > 1)
        self.scales = PlainPlane(extents._replace(channels=1), np.dtype(np.float32)) if is_quantized else None
        if self.values is not None and np.may_share_memory(self.keys.array, self.values.array):
            raise ValueError("keys and values must not share memory")
        # What a shift copies unchanged.
        self.unturned = [each for each in (self.values, self.scales) if each is not None]

    def encode(self, keys: Any, values: Any) -> list[NDArray[Any]]:
        """Check a caller's tokens, and convert them to one array per plane."""
        key_array = self._checked(keys, "keys")
        encoded = [key_array.astype(self.keys.array.dtype, copy=False)]
        if self.values is None:
            if values is not None:
                raise ValueError("MLA has no separate V, so values must be None")
            return encoded
        value_array = self._checked(values, "values")
        if value_array.shape != key_array.shape:
            raise ValueError(f"keys have {key_array.shape[2]} tokens, but values have {value_array.shape[2]}")
        if self.scales is not None:
            return [*encoded, *quantize(value_array)]
        return [*encoded, value_array.astype(self.values.array.dtype, copy=False)]

    def write(self, slot: int, start: int, encoded: list[NDArray[Any]]) -> None:
        for plane, array in zip([self.keys, *self.unturned], encoded, strict=True):
            plane.write(slot, start, array)

    def read(self, slot: int, start: int, stop: int) -> tuple[NDArray[Any], NDArray[Any] | None]:
        keys = self.keys.read(slot, start, stop)
        if self.values is None:
            return keys, None
        values = self.values.read(slot, start, stop)
        if self.scales is not None:
            values = (values * self.scales.read(slot, start, stop)).astype(keys.dtype, copy=False)
        return keys, values

    def erase(self, slot: int) -> None:
        for plane in (self.keys, *self.unturned):
            plane.erase(slot)

    def _checked(self, given: Any, name: str) -> NDArray[Any]:
        array, shape = as_numpy(given, name), self._shape
        layers, heads, channels = shape.num_layers, shape.num_kv_heads, shape.head_dim
        if array.ndim != 4 or (*array.shape[:2], array.shape[3]) != (layers, heads, channels):
            raise ValueError(f"{name} must be [{layers}, {heads}, tokens, {channels}], got {list(array.shape)}")
        if array.dtype.name != shape.dtype and not (array.dtype.name in _FLOATS and shape.dtype in _FLOATS):
            raise ValueError(f"{name} are {array.dtype}, which cannot be stored as {shape.dtype}")
        return array


def quantize(values: NDArray[Any]) -> tuple[NDArray[np.int8], NDArray[np.float32]]:
    """Each vector along the last axis as int8, and the scale that restores it."""
    floats = values.astype(np.float32, copy=False)
    scales = np.abs(floats).max(axis=-1, keepdims=True) / np.float32(_INT8_MAX)
    if not np.isfinite(scales).all():
        raise ValueError("values contain NaN or infinity, which int8 cannot hold")
    scales[scales == 0] = 1
    # A subnormal scale is so coarse that a quotient can pass the limit.
    return np.rint(floats / scales).clip(-_INT8_MAX, _INT8_MAX).astype(np.int8), scales
