"""The blocks that a write's rows belong to. Its events name those, since the rows may be 16 MiB."""

import numpy as np

from kvcluster._core.kernels import kernel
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
