"""All layers of some `Pages` as one tensor, whose rows are the units that every page is made of."""

import math
from typing import Any

import numpy as np
import torch

from kvcluster._core.types import Int64Array

# Many fit in the buffer that pages pass through on a device.
_MAX_UNIT_BYTES = 64 << 10


class Units:
    """On CUDA each layer has an allocation of its own, and indexing them one by one takes a launch for each.

    So `memory` spans them all, with whatever lies between them. Only the rows that `list_rows` gives may be touched.
    """

    def __init__(self, stacks: list[Any]) -> None:
        word, device = stacks[0].dtype, stacks[0].device
        first = min(stack.data_ptr() for stack in stacks)
        starts = [(stack.data_ptr() - first) // word.itemsize for stack in stacks]
        strides = (stride for stack in stacks for stride in stack.stride()[:-1])
        unit_words = math.gcd(
            _MAX_UNIT_BYTES // word.itemsize, *starts, *strides, *(stack.shape[-1] for stack in stacks)
        )
        first_rows, page_strides, num_rows = [], [], 0
        for start, stack in zip(starts, stacks, strict=True):
            offsets = np.array(start)
            for length, stride in zip(stack.shape[1:-1], stack.stride()[1:-1], strict=True):
                offsets = np.add.outer(offsets, np.arange(length) * stride)
            rows = np.add.outer(offsets // unit_words, np.arange(stack.shape[-1] // unit_words)).ravel()
            first_rows.append(rows)
            page_strides.append(np.full_like(rows, stack.stride(0) // unit_words))
            num_rows = max(num_rows, int(rows.max() + (len(stack) - 1) * page_strides[-1][0]) + 1)
        self._first_rows, self._page_strides = np.concatenate(first_rows), np.concatenate(page_strides)
        self._num_pages = min(len(stack) for stack in stacks)
        self.rows_per_page = len(self._first_rows)
        self.unit_bytes: int = unit_words * word.itemsize
        # torch has no public way to make a tensor from an address on any device.
        storage = torch._C._construct_storage_from_data_pointer(first, device, num_rows * self.unit_bytes)
        self.memory = torch.empty(0, dtype=word, device=device).set_(storage).view(num_rows, unit_words)

    def list_rows(self, numbers: Int64Array, out: Int64Array) -> None:
        """Fill a line of `out` for each page with its rows, in the order of their bytes."""
        if not 0 <= numbers.min() <= numbers.max() < self._num_pages:
            raise IndexError(f"pages {numbers.min()} to {numbers.max()} are not all among the {self._num_pages}")
        np.multiply(numbers[:, None], self._page_strides, out=out)
        out += self._first_rows
