import numpy as np
import pytest

from kvcluster._core.records import NO_POOL, ROW, split_by_pool


@pytest.mark.parametrize("pools", [[], [3, 3], [5, NO_POOL, 0, 5, 0, 5]])
def test_each_pool_gets_its_rows_in_their_order(pools):
    rows = np.zeros(len(pools), ROW)
    rows["pool"], rows["key"] = pools, range(len(pools))
    expected = {pool: [key for key, own in enumerate(pools) if own == pool] for pool in pools}
    assert {pool: share["key"].tolist() for pool, share in split_by_pool(rows).items()} == expected
    assert {pool: share.tolist() for pool, share in split_by_pool(rows, rows["key"]).items()} == expected
