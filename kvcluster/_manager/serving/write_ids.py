"""What the compiled step knows of the ids of writes. Both tables go by an id's CRC-32, which Python has at hand too."""

import zlib
from typing import NamedTuple

import numpy as np

from kvcluster._core.kernels import i64, reserve, subroutine
from kvcluster._core.types import Int32Array, Records
from kvcluster._net.step_sockets import Bytes

MAX_ID_CHARS = 64
_NUM_COUNTS = 1 << 20
_NUM_PUTS = 1 << 12
# An open put that the step has started, and so can finish. A later one may take its place, and Python then finishes it.
_PUT = np.dtype(
    [
        # 0 for a free place.
        ("num_id_chars", "i8"),
        ("uid", "i8"),
        ("deadline_s", "f8"),
        # Its rows in the step's ring.
        ("first_row", "i8"),
        ("num_rows", "i8"),
        ("write_id", "u1", (MAX_ID_CHARS,)),
    ]
)


class WriteIdArrays(NamedTuple):
    # How many writes that are open or remembered have such an id. The step starts a put only if there is none.
    counts: Int32Array
    puts: Records


class WriteIds:
    def __init__(self) -> None:
        self.arrays = WriteIdArrays(reserve(_NUM_COUNTS, np.int32), reserve(_NUM_PUTS, _PUT))
        self._counts, self._num_id_chars = self.arrays.counts.data, self.arrays.puts["num_id_chars"]

    def count(self, write_id: str, change: int) -> None:
        self._counts[zlib.crc32(write_id.encode()) % _NUM_COUNTS] += change

    def end(self, write_id: str) -> None:
        self._num_id_chars[zlib.crc32(write_id.encode()) % _NUM_PUTS] = 0


@subroutine
def places_of(write_id: Bytes) -> tuple[int, int]:
    """In `counts` and in `puts`."""
    crc = i64(0xFFFFFFFF)
    for byte in write_id:
        crc ^= i64(byte)
        for _ in range(8):
            crc = crc >> 1 ^ 0xEDB88320 & -(crc & 1)
    crc ^= 0xFFFFFFFF
    return crc % _NUM_COUNTS, crc % _NUM_PUTS
