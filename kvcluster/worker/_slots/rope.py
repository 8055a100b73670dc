"""How a layer's keys carry their position."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from kvcluster.worker._checks import check_count

Pairing = Literal["half_split", "interleaved"]
_Frequencies = NDArray[np.float64]


@dataclass(frozen=True, kw_only=True)
class Rope:
    """One layer's rotary embedding, which turns the `rotary_dim` first or last channels of each head.

    `half_split` pairs channel `i` with `i + rotary_dim / 2`, and `interleaved` pairs `2i` with `2i + 1`. `scaling` is a
    Hugging Face `rope_scaling` mapping. Its attention factor is ignored, because stored keys already contain it.
    `frequencies` are in radians per position. They are empty where `shift_refusal` says why no shift is possible.
    """

    rotary_dim: int
    base: float = 10_000.0
    pairing: Pairing = "half_split"
    channels: Literal["first", "last"] = "first"
    scaling: Mapping[str, Any] | None = field(default=None, compare=False)
    frequencies: tuple[float, ...] = field(init=False, repr=False, default=())
    shift_refusal: str | None = field(init=False, repr=False, default=None)

    def __post_init__(self) -> None:
        check_count(self.rotary_dim, "rotary_dim", 2)
        if self.rotary_dim % 2:
            raise ValueError(f"rotary_dim must be even, got {self.rotary_dim}")
        _check_above(self.base, "base", 1)
        if self.pairing not in ("half_split", "interleaved"):
            raise ValueError(f"pairing must be 'half_split' or 'interleaved', got {self.pairing!r:.80}")
        if self.channels not in ("first", "last"):
            raise ValueError(f"channels must be 'first' or 'last', got {self.channels!r:.80}")
        if not isinstance(self.scaling, Mapping | None):
            raise TypeError(f"scaling must be a mapping or None, got {self.scaling!r:.80}")
        scaling = self.scaling or {}
        object.__setattr__(self, "shift_refusal", _refusal(scaling))
        if self.shift_refusal is None:
            object.__setattr__(self, "frequencies", tuple(_frequencies(self.rotary_dim, self.base, scaling).tolist()))


def paired_channels(rope: Rope, head_dim: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The first and the second channel of each pair."""
    start = 0 if rope.channels == "first" else head_dim - rope.rotary_dim
    rotary = np.arange(start, start + rope.rotary_dim)
    half = rope.rotary_dim // 2
    return (rotary[:half], rotary[half:]) if rope.pairing == "half_split" else (rotary[::2], rotary[1::2])


def scaling_type(scaling: Mapping[str, Any]) -> str:
    name = scaling.get("rope_type") or scaling.get("type")
    if name is None and "factor" in scaling:
        raise ValueError("scaling has a factor but no rope_type")
    return str(name or "default")


def _refusal(scaling: Mapping[str, Any]) -> str | None:
    name = scaling_type(scaling)
    if name in ("mrope", "axial") or scaling.get("mrope_section"):
        return "multi-axis RoPE has no single position to shift"
    if name in ("dynamic", "longrope"):
        return f"the frequencies of {name} RoPE depend on the sequence's length"
    if name not in ("default", "linear", "llama3", "yarn"):
        return f"the RoPE scaling {name!r:.80} is unknown: only linear, llama3 and yarn can be shifted"
    return None


def _frequencies(rotary_dim: int, base: float, scaling: Mapping[str, Any]) -> _Frequencies:
    plain: _Frequencies = float(base) ** (-np.arange(0, rotary_dim, 2) / rotary_dim)
    name = scaling_type(scaling)
    if name == "default":
        return plain
    # Each variant slows a share of every frequency by the factor.
    slowed = np.ones_like(plain)
    if name == "llama3":
        slowed = _llama3_shares(plain, scaling)
    elif name == "yarn":
        slowed = _yarn_shares(rotary_dim, base, scaling)
    return plain * (1 - slowed + slowed / _setting(scaling, "factor"))


def _llama3_shares(plain: _Frequencies, scaling: Mapping[str, Any]) -> _Frequencies:
    low, high = _setting(scaling, "low_freq_factor"), _setting(scaling, "high_freq_factor")
    if high < low:
        raise ValueError(f"high_freq_factor {high:g} is below low_freq_factor {low:g}")
    turns = _setting(scaling, "original_max_position_embeddings") * plain / (2 * math.pi)
    return 1 - _ramp(turns, low, high)


def _yarn_shares(rotary_dim: int, base: float, scaling: Mapping[str, Any]) -> _Frequencies:
    context = _setting(scaling, "original_max_position_embeddings")
    low, high = (
        rotary_dim * math.log(context / (2 * math.pi * turns)) / (2 * math.log(base))
        for turns in (_setting(scaling, "beta_fast", 32), _setting(scaling, "beta_slow", 1))
    )
    if scaling.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    return _ramp(np.arange(rotary_dim // 2, dtype=np.float64), max(low, 0), min(high, rotary_dim - 1))


def _ramp(values: _Frequencies, low: float, high: float) -> _Frequencies:
    """0 up to `low`, and 1 from `high`. Some models set the two alike, which makes it a step."""
    if low == high:
        return (values > low).astype(np.float64)
    return np.clip((values - low) / (high - low), 0, 1)


def _setting(scaling: Mapping[str, Any], name: str, default: float | None = None) -> float:
    value = scaling.get(name) if default is None else scaling.get(name) or default
    if value is None:
        raise ValueError(f"{scaling_type(scaling)} scaling needs {name}")
    _check_above(value, name, 0)
    return float(value)


def _check_above(value: Any, name: str, bound: float) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r:.80}")
    if not bound < float(value) < math.inf:
        raise ValueError(f"{name} must be finite and above {bound}, got {value}")
