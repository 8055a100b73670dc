"""Durations and points in time, as people type them."""

import math
import re
import time
from datetime import datetime

_SECONDS_BY_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_duration(text: str) -> float:
    """In seconds."""
    parts = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([smhd]?)\s*", text, re.ASCII)
    duration_s = math.inf if parts is None else float(parts[1]) * _SECONDS_BY_UNIT[parts[2]]
    if not math.isfinite(duration_s):
        raise ValueError(f"{text!r:.80} is not a duration; write it as 90s, 15m, 2h or 7d")
    return duration_s


def parse_time(text: str) -> float:
    """In seconds since 1970. A time without a zone is local."""
    try:
        if text.strip()[-1:] in ("s", "m", "h", "d"):
            return max(0.0, time.time() - parse_duration(text))
        if "-" in text:  # A bare number could be seconds since 1970, seconds ago, or a date.
            return datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"{text!r:.80} is not a time; write it as 2030-01-31T12:00Z, or as 15m for so long ago")


def format_time(time_s: float) -> str:
    return datetime.fromtimestamp(time_s).astimezone().isoformat(timespec="seconds")
