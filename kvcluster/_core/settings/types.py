"""The types of settings. Each reads what people type, and refuses what cannot have been meant."""

import re
from datetime import timedelta
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from kvcluster._core.settings.durations import parse_duration
from kvcluster._core.settings.sizes import parse_capacity, parse_size

_MIN_SIZE_BYTES = 1000
# With at most two zeros after the point, since 100.000 is a hundred thousand in much of the world.
_WHOLE_NUMBER = re.compile(r"[-+]?\d{1,20}(?:_\d+)*(?:\.00?)?", re.ASCII)
_WITH_EXPONENT = re.compile(r"\d{1,20}(?:_\d+)*(?:\.\d+)?[eE]\+?\d{1,2}", re.ASCII)
# Quotes and variables that no shell has seen, and URIs. Each would become a folder of that very name.
_NOT_A_PATH = re.compile(r"""["'$]|\w+://""")


def _read_size(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"{value!r} is not a size")
    return parse_capacity(value) if isinstance(value, str) else value


def _read_small_size(value: Any) -> Any:
    return parse_size(value) if isinstance(value, str) else value


def _check_size(num_bytes: int) -> int:
    if 0 < num_bytes < _MIN_SIZE_BYTES:
        raise ValueError(f"{num_bytes} bytes is too small to be of use; add a unit, as in {num_bytes}GiB")
    return num_bytes


def _read_count(value: Any) -> Any:
    # pydantic would read `metrics_port = true` as port 1.
    if isinstance(value, bool):
        raise ValueError(f"{value!r} is not a number")
    if isinstance(value, str) and _WITH_EXPONENT.fullmatch(value.strip()):
        return float(value)
    # By the time that Python's 100.000 arrives here, it is 100.0.
    is_suspect_float = isinstance(value, float) and 0 < value < 1000
    if is_suspect_float or (isinstance(value, str) and not _WHOLE_NUMBER.fullmatch(value.strip())):
        raise ValueError(f"{value!r:.80} is not clearly a whole number; write only its digits, as in 100000")
    return value


def _read_seconds(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"{value!r} is not a number")
    if isinstance(value, timedelta):
        return value.total_seconds()
    return parse_duration(value) if isinstance(value, str) else value


def _check_path(path: str) -> str:
    if _NOT_A_PATH.match(path):
        raise ValueError(f"{path!r:.80} is not a local path; quotes, variables and URIs are not understood here")
    return path


def _in_lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


ANY_CASE = BeforeValidator(_in_lower_case)
Count = Annotated[int, BeforeValidator(_read_count)]
Port = Annotated[Count, Field(ge=0, le=65535)]
Seconds = Annotated[float, BeforeValidator(_read_seconds)]
Size = Annotated[int, BeforeValidator(_read_size), Field(ge=0, le=1 << 50), AfterValidator(_check_size)]
# For a setting that is of use below 1 MiB, where a number without a unit may well be meant.
SmallSize = Annotated[Size, BeforeValidator(_read_small_size)]
LocalPath = Annotated[str, Field(min_length=1), AfterValidator(_check_path)]
