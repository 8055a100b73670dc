from typing import NamedTuple

import numba
import numpy as np
import pytest

from kvcluster._native import bind


class State(NamedTuple):
    weights: np.ndarray


@numba.njit
def weigh(state, values, offset):
    total = offset
    for index in range(len(values)):
        total += state.weights[index] * values[index]
    return total


def test_a_bound_kernel_is_compiled_anew_for_each_type_and_layout():
    state, values = State(np.array([1, 10, 100])), np.arange(6)
    bound = bind(weigh, state)
    for _ in range(2):
        for some, offset in ((values[:3], 0), (values[::2], 0), (values[3:].astype(np.float64), 0.5)):
            assert bound(some, offset) == offset + state.weights @ some
    state.weights[0] = 1000
    assert bound(values[1:4], 0) == 1320


@pytest.mark.parametrize("function", [weigh, weigh.py_func])
def test_binding_does_without_numbas_private_key(monkeypatch, function):
    monkeypatch.delattr(numba._dispatcher, "compute_fingerprint")
    assert bind(function, State(np.array([1, 10, 100])))(np.arange(3), 1) == 211
