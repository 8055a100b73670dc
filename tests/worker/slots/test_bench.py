from dataclasses import replace
from types import SimpleNamespace

from kvcluster._workloads.bench.options import QUICK_SIZES
from kvcluster._workloads.bench.suite.shift import measure_shift


def test_the_section_compares_shifts_that_agree():
    rig = SimpleNamespace(sizes=replace(QUICK_SIZES, working_set_bytes=4 << 20), announce=lambda _: None)
    rows = list(measure_shift(rig))
    assert [(row.reference.name, row.target) for row in rows] == [
        ("memory copy", "at least 0.3x"),
        ("plain numpy", "at least 5x"),
        ("memory copy", "at least 0.3x"),
    ]
    assert all(row.ratio > 0 for row in rows)
