"""All layers of some specs as one tensor, whose rows are the units that every page is made of."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from kvcluster._core.types import Int64Array
from kvcluster.integrations._vllm.pages import Pages

# Many fit in the buffer that pages pass through on a device.
_MAX_UNIT_BYTES = 64 << 10


class Units:
    """On CUDA each layer has an allocation of its own, and indexing them one by one takes a launch for each.

    So `memory` spans them all, with whatever lies between them. Only the rows that `list_rows` gives may be touched.
    """

    def __init__(self, specs: Sequence[Pages]) -> None:
        stacks = [stack for pages in specs for stack in pages.stacks]
        word, device = min((stack.dtype for stack in stacks), key=lambda dtype: dtype.itemsize), stacks[0].device
        self._address = min(stack.data_ptr() for stack in stacks)
        self.unit_bytes: int = math.gcd(
            _MAX_UNIT_BYTES,
            *(stack.data_ptr() - self._address for stack in stacks),
            *(words * stack.itemsize for stack in stacks for words in (*stack.stride()[:-1], stack.shape[-1])),
        )
        # For each spec: the rows of page 0, and how far each of them moves from one page to the next.
        self._rows = {pages: np.concatenate([self._rows_of(each) for each in pages.stacks], axis=1) for pages in specs}
        self._num_pages = {pages: min(map(len, pages.stacks)) for pages in specs}
        num_rows = 1 + max(
            int((first + (self._num_pages[pages] - 1) * strides).max())
            for pages, (first, strides) in self._rows.items()
        )
        # torch has no public way to make a tensor from an address on any device.
        storage = torch._C._construct_storage_from_data_pointer(self._address, device, num_rows * self.unit_bytes)
        self.memory = torch.empty(0, dtype=word, device=device).set_(storage).view(num_rows, -1)

    def list_rows(self, pages: Pages, numbers: Int64Array, out: Int64Array) -> None:
        """Fill `out` with the rows of these pages, in the order of their bytes."""
        if not 0 <= numbers.min() <= numbers.max() < (num_pages := self._num_pages[pages]):
            raise IndexError(f"pages {numbers.min()} to {numbers.max()} are not all among the {num_pages}")
        (first, strides), by_page = self._rows[pages], out.reshape(len(numbers), -1)
        np.multiply(numbers[:, None], strides, out=by_page)
        by_page += first

    def _rows_of(self, stack: Any) -> Int64Array:
        size, offsets = stack.itemsize, np.array(stack.data_ptr() - self._address)
        for length, stride in zip(stack.shape[1:-1], stack.stride()[1:-1], strict=True):
            offsets = np.add.outer(offsets, np.arange(length) * stride * size)
        rows = np.add.outer(offsets, np.arange(0, stack.shape[-1] * size, self.unit_bytes)).ravel() // self.unit_bytes
        return np.stack([rows, np.full_like(rows, stack.stride(0) * size // self.unit_bytes)])
