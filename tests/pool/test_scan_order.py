import numpy as np
import pytest

from kvcluster._core.records import GENERATION_EPOCH_SHIFT
from kvcluster._pool.scan_order import oldest_first


@pytest.mark.parametrize("run_length", [1, 100])
@pytest.mark.parametrize("num_parts", [0, 100, 5000])
def test_slots_come_by_generation_and_then_by_number(num_parts, run_length):
    rng, num_runs = np.random.default_rng(0), num_parts // run_length
    firsts = (rng.integers(7, 30, num_runs) << GENERATION_EPOCH_SHIFT) + rng.integers(0, 50, num_runs)
    generations = (firsts[:, None] + np.arange(run_length)).ravel()
    slots = 3 * np.arange(num_parts, dtype=np.int32)
    ordered = oldest_first(slots, generations)
    assert ordered.dtype == np.int32
    assert ordered.tolist() == [slot for _, slot in sorted(zip(generations, slots, strict=True))]


def test_the_widest_generations_and_slots_lose_only_the_finest_order():
    rng = np.random.default_rng(0)
    generations, slots = rng.permutation(1024) << 52, np.arange(1024, dtype=np.int32) << 19
    generations += rng.integers(0, 1 << GENERATION_EPOCH_SHIFT, 1024)
    assert np.array_equal(oldest_first(slots, generations), slots[generations.argsort()])
