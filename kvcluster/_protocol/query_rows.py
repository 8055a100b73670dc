"""How answered queries travel to the publisher: as rows, so that neither side makes an object for each."""

import numpy as np

# A query's keys lie in one array with the others', from `first_key` on. So do its extras from `first_extra` on: the
# bytes of its mask, its specs as little-endian 16-bit numbers, and its trace id.
QUERY_ROW = np.dtype(
    [
        ("wall_s", "<f8"),
        ("uid", "<i8"),
        ("block_size", "<i8"),
        # 0 if the caller gave only keys.
        ("num_tokens", "<i8"),
        # The number of its instance among those of the rows.
        ("source", "<i4"),
        ("first_key", "<i4"),
        ("num_keys", "<i4"),
        ("first_extra", "<i4"),
        ("num_mask_bytes", "<i4"),
        # 0 if it names all specs or none.
        ("num_specs", "<i4"),
        ("num_trace_bytes", "<i4"),
        # Its mask, unless that has bytes, and how many positions a prefix match has passed over for either.
        ("offset", "<i4"),
        ("num_masked", "<i4"),
        ("window", "<i4"),
        ("num_hits", "<i4"),
        ("query_type", "u1"),
        ("is_repeat", "?"),
    ],
    align=True,
)
