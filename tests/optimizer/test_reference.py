"""Published figures for three public traces, which are not part of the repository."""

import functools
from pathlib import Path

import numpy as np
import pytest

from kvcluster._optimizer.belady import belady_hit_rate
from kvcluster._optimizer.lru_curve import lru_curve
from kvcluster._optimizer.simulate import simulated_hit_rate
from kvcluster._optimizer.traces import read_trace
from kvcluster._optimizer.workload import pack
from kvcluster._publisher.live_curve import LiveCurve
from tests.eviction.policies import adaptive

TRACES = Path(__file__).resolve().parents[3] / "shared" / "traces"
CAPACITIES = (1000, 3000, 10_000, 30_000)
LRU = {
    "conversation": [0.0459, 0.0686, 0.2193, 0.3371],
    "synthetic": [0.0868, 0.1986, 0.4430, 0.6388],
    "agent": [0.0282, 0.2646, 0.8177, 0.9325],
}
BELADY = {
    "conversation": [0.1944, 0.3001, 0.3734, 0.3734],
    "synthetic": [0.2819, 0.4550, 0.6287, 0.6504],
    "agent": [0.3174, 0.6287, 0.8961, 0.9345],
}

pytestmark = pytest.mark.skipif(not TRACES.is_dir(), reason="needs the traces in ../shared/traces")


@functools.cache
def workload_of(name):
    return pack(read_trace(TRACES / f"{name}.jsonl"))


@pytest.mark.parametrize("name", LRU)
def test_lru_and_belady_match_to_four_decimals(name):
    curve = lru_curve(workload_of(name))
    assert [round(curve.hit_rate(capacity), 4) for capacity in CAPACITIES] == LRU[name]
    assert [round(belady_hit_rate(workload_of(name), capacity), 4) for capacity in CAPACITIES] == BELADY[name]


def test_adaptive_closes_27_percent_of_the_distance_to_belady_and_never_falls_behind_lru():
    rates = np.array([[simulated_hit_rate(workload_of(name), adaptive, c) for c in CAPACITIES] for name in LRU])
    lru, belady = np.array(list(LRU.values())), np.array(list(BELADY.values()))
    assert (rates - lru).min() > -0.005
    assert ((rates - lru) / (belady - lru))[:, :3].mean() > 0.27


@pytest.mark.parametrize("name", LRU)
def test_the_live_curve_is_close_to_the_exact_one(name):
    live, exact = LiveCurve(), lru_curve(workload_of(name))
    for request in read_trace(TRACES / f"{name}.jsonl"):
        live.add(name, request.keys, request.num_tokens, request.block_size, block_bytes=5000)
    capacities = np.geomspace(1, 1e6, 200).astype(int)
    assert live.hit_rates(5000 * capacities) == pytest.approx([exact.hit_rate(c) for c in capacities], abs=0.01)
