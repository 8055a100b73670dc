import numpy as np
import pytest

from kvcluster._core.records import ROW
from kvcluster._index.rows import count_blocks, keys_of_blocks, split_rows


@pytest.mark.parametrize("seed", range(40))
def test_rows_are_counted_and_split_by_block(seed):
    random, num_blocks = np.random.default_rng(seed), seed % 6
    block_of_row = np.arange(num_blocks).repeat(random.integers(1, 4, num_blocks))
    rows, is_chosen = np.zeros(len(block_of_row), ROW), random.random(num_blocks) < 0.6
    rows["position"], rows["key"], rows["slot"] = 3 * block_of_row, 7 - block_of_row, range(len(rows))
    assert count_blocks(rows) == num_blocks
    assert keys_of_blocks(rows).tolist() == [7 - block for block in range(num_blocks)]
    chosen, others = split_rows(rows, is_chosen)
    assert chosen.tolist() == rows[is_chosen[block_of_row]].tolist()
    assert others.tolist() == rows[~is_chosen[block_of_row]].tolist()
