"""A Fenwick tree of weights by moment of use, which tells how much has been used since. Moments count from 1."""

from kvcluster._core.kernels import subroutine
from kvcluster._core.types import Int64Array


@subroutine
def add_weight(sums: Int64Array, moment: int, weight: int) -> None:
    while moment < len(sums):
        sums[moment] += weight
        moment += moment & -moment


@subroutine
def weight_before(sums: Int64Array, moment: int) -> int:
    total = 0
    moment -= 1
    while moment > 0:
        total += sums[moment]
        moment &= moment - 1
    return total
