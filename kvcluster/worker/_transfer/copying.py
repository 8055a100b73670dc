"""Copying chosen blocks between a pool, in host memory or on a device, and a host array.

Everything here moves bits and never values, so NaNs keep their payloads and any dtype will do.
"""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcluster._contract.types import Int64Array
from kvcluster.worker._arrays import as_tensor
from kvcluster.worker._transfer.strided import Copy, copy_all

# A pool from `as_bits`, ids of its blocks that have been checked, and a host array with a row for each id.
BlockRows = tuple[Any, Int64Array, NDArray[Any]]


def gather(pairings: Iterable[BlockRows]) -> None:
    """`rows[:] = pool[block_ids]` for each."""
    copies = []
    for pool, block_ids, rows in pairings:
        if isinstance(pool, np.ndarray):
            copies.append(Copy(rows, np.arange(len(rows)), pool, block_ids))
        elif rows.size:
            as_tensor(rows).copy_(pool[_ids_on(pool, block_ids)])
    copy_all(copies, in_target_order=False)


def scatter(pairings: Iterable[BlockRows]) -> None:
    """`pool[block_ids] = rows` for each."""
    copies = []
    for pool, block_ids, rows in pairings:
        if isinstance(pool, np.ndarray):
            copies.append(Copy(pool, block_ids, rows, np.arange(len(rows))))
        elif rows.size:
            # torch takes only writable, aligned memory, and changes an engine's tensors only in inference mode.
            source = as_tensor(np.require(rows, requirements=["ALIGNED", "WRITEABLE"]))
            with sys.modules["torch"].inference_mode():
                pool[_ids_on(pool, block_ids)] = source.to(pool.device)
    copy_all(copies, in_target_order=True)


def _ids_on(pool: Any, block_ids: Int64Array) -> Any:
    return as_tensor(block_ids.copy()).to(pool.device)
