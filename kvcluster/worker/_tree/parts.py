"""What a block consists of: for each rank, its KV and each kind of aux data, with a device and a host pool each."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from kvcluster.worker._arrays import check_fillable, dtype_name
from kvcluster.worker._checks import check_count
from kvcluster.worker._shape import KVShape
from kvcluster.worker._tree.pools import Pool

KV = "kv"
_RESERVED_NAMES = (KV, "key", "value", "key_scale", "value_scale")


@dataclass(frozen=True, eq=False)
class AuxSpec:
    """Per-token data that follows its block through every tier. A block of it is `[layer, token, per_token_size]`.

    A `block_size` of 0 is the tree's. `device_buffer` and `swap_buffer` are its device and host pools, in the forms
    that the tree takes for KV. The tree allocates any that is left out.
    """

    name: str
    num_layers: int
    per_token_size: int = 0
    _: KW_ONLY
    block_size: int = 0
    dtype: Any = "uint8"
    swap_buffer: Any = None
    enabled: bool = True
    device_buffer: Any = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"an aux spec's name must be text, got {type(self.name).__name__}")
        if not self.name or self.name in _RESERVED_NAMES:
            raise ValueError(f"an aux spec cannot be named {self.name!r}: {', '.join(_RESERVED_NAMES)} are the KV's")
        for name, minimum in (("num_layers", 1), ("per_token_size", int(bool(self.enabled))), ("block_size", 0)):
            check_count(getattr(self, name), f"{name} of aux spec {self.name!r}", minimum)
        object.__setattr__(self, "dtype", dtype_name(self.dtype))


class Part(NamedTuple):
    """One rank's KV, or one kind of its aux data."""

    device: Pool
    host: Pool


def make_parts(
    shape: KVShape, device: Any, host: Any, aux: Sequence[AuxSpec], ranks: Sequence[int]
) -> dict[tuple[int, str], Part]:
    """By rank and name. All device pools have the same number of blocks, and so have all host pools."""
    if not all(isinstance(spec, AuxSpec) for spec in aux):
        raise TypeError("aux must be a sequence of AuxSpec")
    enabled = [spec for spec in aux if spec.enabled]
    if len({spec.name for spec in enabled}) < len(enabled):
        raise ValueError(f"aux specs must have different names, got {[spec.name for spec in enabled]}")
    parts: dict[tuple[int, str], Part] = {}

    def add(name: str, block_shape: tuple[int, ...], dtype: str, on_device: Any, on_host: Any) -> None:
        device_name, host_name = f"the device pool of {name!r}", f"the host pool of {name!r}"
        by_rank = zip(_by_rank(on_device, ranks, device_name), _by_rank(on_host, ranks, host_name), strict=True)
        for rank, (own_device, own_host) in zip(ranks, by_rank, strict=True):
            device_pool = Pool(own_device, block_shape, dtype, device_name, is_locked=False)
            part = parts[rank, name] = Part(
                device_pool, Pool(own_host, block_shape, dtype, host_name, device_pool.is_cuda)
            )
            for pool, first, what in zip(part, parts[ranks[0], KV], (device_name, host_name), strict=True):
                if pool.num_blocks != first.num_blocks:
                    raise ValueError(f"{what} has {pool.num_blocks} blocks on rank {rank}, not {first.num_blocks}")

    add(KV, shape.block_shape, shape.dtype, device, host)
    kv = parts[ranks[0], KV]
    check_count(kv.device.num_blocks, "the number of device blocks")
    for spec in enabled:
        add(
            spec.name,
            (spec.num_layers, spec.block_size or shape.block_size, spec.per_token_size),
            spec.dtype,
            kv.device.num_blocks if spec.device_buffer is None else spec.device_buffer,
            kv.host.num_blocks if spec.swap_buffer is None else spec.swap_buffer,
        )
    check_fillable([array for part in parts.values() for pool in part for array in pool.arrays], "a pool")
    return parts


def _by_rank(given: Any, ranks: Sequence[int], what: str) -> list[Any]:
    if isinstance(given, Mapping):
        if set(given) != set(ranks):
            raise ValueError(f"{what} is given for the ranks {list(given)}, but this tree has {list(ranks)}")
        return [given[rank] for rank in ranks]
    if len(ranks) > 1 and not isinstance(given, int | np.integer):
        raise TypeError(f"with several ranks, {what} is a number of blocks or a mapping from rank to pool")
    return [given] * len(ranks)
