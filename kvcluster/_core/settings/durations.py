"""Lengths of time as people write them."""

import math
import re

_SECONDS_BY_UNIT = {
    **dict.fromkeys(("ms", "msec"), 1e-3),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
    **dict.fromkeys(("w", "week", "weeks"), 7 * 86400),
}
_NUMBER = r"(?:\d+(?:_\d+)*(?:\.\d+)?|\.\d+)"
_SECONDS = re.compile(rf"{_NUMBER}(?:[eE][-+]?\d+)?", re.ASCII)
_TERM = re.compile(rf"({_NUMBER}) ?([A-Za-z]+) ?", re.ASCII)
_WITH_UNITS = re.compile(rf"(?:{_TERM.pattern})+", re.ASCII)
# 3.600 is an hour in German, and 3.6 seconds in English.
_DOTTED_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}", re.ASCII)


def parse_duration(text: str) -> float:
    """Read `90`, `250ms`, `1.5h` or `1h30m` as seconds."""
    words = " ".join(text.split())
    if _DOTTED_THOUSANDS.fullmatch(words):
        whole = words.replace(".", "")
        raise ValueError(f"{words!r} may be {whole} or {float(words):g} seconds; write {whole} or {float(words):g}s")
    duration_s = math.nan
    if _SECONDS.fullmatch(words):
        duration_s = float(words)
    elif _WITH_UNITS.fullmatch(words):
        duration_s = sum(float(number) * _unit_s(unit) for number, unit in _TERM.findall(words))
    if not math.isfinite(duration_s):
        raise ValueError(f"{text!r:.80} is not a duration; write it as 250ms, 90s, 15m, 1h30m or 7d")
    return duration_s


def _unit_s(unit: str) -> float:
    # A capital M stands for months as often as for minutes.
    return math.nan if unit == "M" else _SECONDS_BY_UNIT.get(unit.lower(), math.nan)
