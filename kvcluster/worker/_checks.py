"""Checks of the callers' arguments."""

from numbers import Real
from typing import Any

import numpy as np

from kvcluster._core.keys import as_int64
from kvcluster._core.limits import MAX_WRITE_TIMEOUT_S
from kvcluster._core.types import Int64Array, Integers


def check_count(value: Any, name: str, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, got {value!r:.80}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}")


def store_count(record: object, name: str, minimum: int = 1) -> None:
    """Check a frozen record's field. A numpy integer would overflow in products, and could not be sent or saved."""
    check_count(getattr(record, name), name, minimum)
    object.__setattr__(record, name, int(getattr(record, name)))


def check_type(value: Any, kind: type, name: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")


def check_choice(value: Any, choices: tuple[str, ...], name: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r:.80}")


def check_timeout(timeout_s: Any) -> None:
    if not isinstance(timeout_s, Real):
        raise TypeError(f"timeout_s must be a number, got {timeout_s!r:.80}")
    if not 0 < float(timeout_s) <= MAX_WRITE_TIMEOUT_S:
        raise ValueError(f"timeout_s must be above 0 and at most {MAX_WRITE_TIMEOUT_S:g}, got {timeout_s}")


def as_tokens(tokens: Integers, name: str = "tokens") -> Int64Array:
    if tokens is None:
        raise TypeError(f"{name} must be a flat sequence of integers, got None")
    return as_int64(tokens, name)
