import math

import numpy as np
import pytest

from kvcluster._optimizer.lru_curve import lru_curve
from kvcluster._publisher.live_curve import LiveCurve
from tests.eviction import workloads


def feed(curve, chains, instance_id="model", block_bytes=1000):
    for chain in chains:
        curve.add(instance_id, np.array(chain, np.int64), 0, workloads.BLOCK_SIZE, block_bytes)
    return curve


def test_the_worked_example_is_exact():
    curve = LiveCurve()
    for keys, num_tokens in (([1, 2, 3], 50), ([1, 4], 32), ([1, 2, 3], 48), ([1, 4], 40), ([], 0)):
        curve.add("model", np.array(keys, np.int64), num_tokens, 16, 1000)
    rates = curve.hit_rates([0, 1000, 2000, 3000, 4000, math.inf])
    assert rates == pytest.approx([tokens / 170 for tokens in (0, 48, 48, 64, 96, 96)])


def test_an_empty_curve_is_zero():
    assert LiveCurve().hit_rates([0, 1 << 30]) == [0, 0]


@pytest.mark.parametrize("shape", ["chats", "documents", "recency"])
def test_samples_estimate_capacities_beyond_what_is_kept(shape):
    chains, capacities = workloads.SHAPES[shape](6000), [10, 300, 1000, 3000, 10_000, 100_000]
    exact = lru_curve(workloads.packed(chains))
    rates = feed(LiveCurve(keys_per_level=2048), chains).hit_rates([1000 * capacity for capacity in capacities])
    assert rates == pytest.approx([exact.hit_rate(capacity) for capacity in capacities], abs=0.02)
    assert rates == sorted(rates)


def test_instances_share_the_bytes_but_no_keys():
    curve = LiveCurve()
    for _ in range(10):
        feed(curve, [[1, 2]], "small", block_bytes=100)
        feed(curve, [[1, 2]], "large \udc80", block_bytes=900)
    assert curve.hit_rates([1000, 2000]) == pytest.approx([0, 0.9])


def test_old_traffic_fades():
    curve = feed(LiveCurve(half_life_queries=100), [[1, 2]] * 3000)
    assert curve.hit_rates([math.inf])[0] > 0.99
    feed(curve, [[key, key + 1] for key in range(10, 210, 2)])
    assert curve.hit_rates([math.inf])[0] == pytest.approx(0.5, abs=0.03)


def test_sizes_must_be_positive():
    with pytest.raises(ValueError, match="block_bytes"):
        LiveCurve().add("model", np.array([1]), 16, 16, 0)
