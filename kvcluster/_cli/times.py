"""Points in time, as people type them."""

import time
from datetime import datetime

from kvcluster._core.settings.durations import parse_duration


def parse_time(text: str) -> float:
    """In seconds since 1970. A time without a zone is local."""
    try:
        if "-" in text:
            return datetime.fromisoformat(text.strip()).timestamp()
        if text.strip()[-1:].isalpha():  # A bare number could be seconds since 1970, seconds ago, or a date.
            return max(0.0, time.time() - parse_duration(text))
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"{text!r:.80} is not a time; write it as 2030-01-31T12:00Z, or as 15m for so long ago")


def format_time(time_s: float) -> str:
    return datetime.fromtimestamp(time_s).astimezone().isoformat(timespec="seconds")
