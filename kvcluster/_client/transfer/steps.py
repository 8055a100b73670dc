"""Cutting a transfer into steps. Rows are in the order of their blocks, so a late transfer has whole leading blocks."""

from kvcluster._core.kernels import i64, kernel
from kvcluster._core.types import Records

MAX_STEP_BYTES = 32 << 20
# This many rows take a pool well under a millisecond.
MAX_STEP_ROWS = 1 << 14
FIRST_STEP_BYTES = 1 << 20
_GROWTH = 4
# A step is planned to take at most this share of the time that is left.
_SHARE_OF_TIME_LEFT = 0.25


@kernel
def leading(rows: Records, max_bytes: int) -> tuple[int, int]:
    """The number and the bytes of the leading rows that make one step. That is at least one, if there is one."""
    count = num_bytes = 0
    while count < min(len(rows), MAX_STEP_ROWS) and (not count or num_bytes + i64(rows[count].num_bytes) <= max_bytes):
        num_bytes += i64(rows[count].num_bytes)
        count += 1
    return count, num_bytes


def next_step_bytes(last_bytes: int, last_s: float, left_s: float) -> int:
    """A step of a write counts only as a whole, so steps grow while they are quick, and shrink towards the deadline."""
    in_time_bytes = last_bytes * _SHARE_OF_TIME_LEFT * left_s / max(last_s, 1e-6)
    return int(min(_GROWTH * last_bytes, in_time_bytes, MAX_STEP_BYTES))


def total_bytes(rows: Records) -> int:
    return int(rows["num_bytes"].sum(dtype="i8"))
