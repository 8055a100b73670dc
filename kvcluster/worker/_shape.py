"""The one description of a model's KV cache that the tree, the transfer and the slots share."""

import math
from dataclasses import dataclass
from typing import Literal

from kvcluster.worker._arrays import dtype_name, numpy_dtype
from kvcluster.worker._checks import check_choice, store_count


@dataclass(frozen=True, kw_only=True)
class RnnShape:
    """The recurrent state of a hybrid model, with whole-model values. `d_conv` is the kernel's width."""

    num_layers: int
    num_heads: int
    head_dim: int
    d_state: int
    d_conv: int
    num_groups: int
    sections: Literal["xbc", "qkv"] = "xbc"
    conv_dtype: str = "bfloat16"
    ssm_dtype: str = "float32"

    def __post_init__(self) -> None:
        for name in ("num_layers", "num_heads", "head_dim", "d_state", "d_conv", "num_groups"):
            store_count(self, name)
        check_choice(self.sections, ("xbc", "qkv"), "sections")
        for name in ("conv_dtype", "ssm_dtype"):
            object.__setattr__(self, name, dtype_name(getattr(self, name)))


@dataclass(frozen=True, kw_only=True)
class KVShape:
    """A model's KV cache. `num_layers` counts attention layers, and `dtype` may be a name or a numpy or torch dtype.

    A block is a C-order array `[layer, kv_factor, head, token, head_dim]`. MLA has one latent head and no separate V.
    """

    num_layers: int
    num_kv_heads: int
    head_dim: int
    dtype: str = "bfloat16"
    block_size: int = 64
    attention: Literal["default", "mla"] = "default"
    rnn: RnnShape | None = None

    def __post_init__(self) -> None:
        for name in ("num_layers", "num_kv_heads", "head_dim", "block_size"):
            store_count(self, name)
        check_choice(self.attention, ("default", "mla"), "attention")
        if self.attention == "mla" and self.num_kv_heads != 1:
            raise ValueError(f"MLA has one latent head, but num_kv_heads is {self.num_kv_heads}")
        if not isinstance(self.rnn, RnnShape | None):
            raise TypeError(f"rnn must be an RnnShape or None, got {self.rnn!r:.80}")
        object.__setattr__(self, "dtype", dtype_name(self.dtype))

    @property
    def kv_factor(self) -> int:
        return 1 if self.attention == "mla" else 2

    @property
    def block_shape(self) -> tuple[int, int, int, int, int]:
        return self.num_layers, self.kv_factor, self.num_kv_heads, self.block_size, self.head_dim

    @property
    def block_bytes(self) -> int:
        return math.prod(self.block_shape) * numpy_dtype(self.dtype).itemsize
