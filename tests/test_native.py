from typing import NamedTuple

import numba
import numpy as np
import pytest

from kvcluster._core.kernels import _CacheFiles, bind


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


@pytest.mark.parametrize("step", ["_save_data", "_save_index"])
def test_compiled_code_is_never_taken_for_that_of_another_source_or_signature(tmp_path, step):
    """In the middle of one process's save, a second one looks, and saves something else."""
    _CacheFiles(tmp_path, "kernel", b"old").save("ints", "old code")
    first, second = (_CacheFiles(tmp_path, "kernel", b"new") for _ in range(2))
    take_step = getattr(first, step)

    def interrupted(*arguments):
        assert second.load("ints") is None
        second.save("floats", "code for floats")
        take_step(*arguments)

    setattr(first, step, interrupted)
    first.save("ints", "code for ints")
    assert second.load("ints") == "code for ints" and second.load("floats") in (None, "code for floats")
    assert len(list(tmp_path.glob("*.nbc"))) == 2
