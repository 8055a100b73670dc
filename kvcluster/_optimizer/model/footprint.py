"""What a model's prefix takes in the cache: something for every token, and more where the prefix can be resumed."""

from typing import NamedTuple

import numpy as np

from kvcluster._core.types import Int64Array

# A window that is shorter than a block is stored in vLLM's pages, which have at least so many tokens.
_PAGE_TOKENS = 16


class Layout(NamedTuple):
    """The specs for one block size. Spec i is stored for the last `windows[i]` blocks before an end."""

    dense_bytes: int
    windows: Int64Array
    window_bytes: Int64Array

    @property
    def block_bytes(self) -> int:
        """What a capacity in blocks counts: the part that every block has, or if there is none, a block at an end."""
        return self.dense_bytes or int(self.window_bytes.sum())

    @property
    def end_bytes(self) -> int:
        """The most that an end adds."""
        return int(self.windows @ self.window_bytes)


class Footprint(NamedTuple):
    bytes_per_token: int = 1
    # For each size of window: its tokens, and the bytes of one token in all such layers.
    windows: tuple[tuple[int, int], ...] = ()
    state_bytes: int = 0

    @property
    def has_ends(self) -> bool:
        """Whether a prefix can be resumed only where a request has ended, or parted from others."""
        return bool(self.windows or self.state_bytes)

    def layout(self, block_size: int) -> Layout:
        specs = [(1, self.state_bytes)] if self.state_bytes else []
        for num_tokens, bytes_per_token in self.windows:
            reach = max(1, num_tokens - 1)  # The window includes the token that is being computed.
            stored_tokens = min(block_size, -(-reach // _PAGE_TOKENS) * _PAGE_TOKENS)
            specs.append((-(-reach // block_size), stored_tokens * bytes_per_token))
        windows, window_bytes = np.array(specs, np.int64).reshape(-1, 2).T.copy()
        return Layout(self.bytes_per_token * block_size, windows, window_bytes)


# For a trace alone, sizes are in tokens.
TOKENS = Footprint()
