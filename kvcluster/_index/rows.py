"""The blocks that a write's rows belong to. The rows may be 16 MiB, over which numpy would take 30 ms."""

import numpy as np

from kvcluster._core.kernels import kernel
from kvcluster._core.records import ROW
from kvcluster._core.types import BoolArray, Int64Array, Records


@kernel
def count_blocks(rows: Records) -> int:
    num_blocks = min(1, len(rows))
    for number in range(1, len(rows)):
        num_blocks += rows[number - 1].position != rows[number].position
    return num_blocks


@kernel
def mark_positions(rows: Records, is_written: BoolArray) -> None:
    for row in rows:
        is_written[row.position] = True


@kernel
def keys_of_blocks(rows: Records) -> Int64Array:
    keys, num_blocks = np.empty(count_blocks(rows), np.int64), 0
    for number in range(len(rows)):
        if not number or rows[number - 1].position != rows[number].position:
            keys[num_blocks] = rows[number].key
            num_blocks += 1
    return keys


@kernel
def split_rows(rows: Records, is_chosen: BoolArray) -> tuple[Records, Records]:
    """The rows of the chosen blocks, and the others. They are copied only if the chosen ones are not the first."""
    num_chosen, block, are_first = 0, -1, True
    for number in range(len(rows)):
        block += not number or rows[number - 1].position != rows[number].position
        are_first &= not is_chosen[block] or num_chosen == number
        num_chosen += is_chosen[block]
    if are_first:
        return rows[:num_chosen], rows[num_chosen:]
    parted, next_chosen, block = np.empty_like(rows), 0, -1
    for number in range(len(rows)):
        block += not number or rows[number - 1].position != rows[number].position
        parted[next_chosen if is_chosen[block] else num_chosen + number - next_chosen] = rows[number]
        next_chosen += is_chosen[block]
    return parted[:num_chosen], parted[num_chosen:]


def compile_rows() -> None:
    rows, nothing = np.zeros(0, ROW), np.zeros(0, np.bool_)
    count_blocks(rows)
    keys_of_blocks(rows)
    mark_positions(rows, nothing)
    split_rows(rows, nothing)
