"""Copying chosen blocks between a pool, in host memory or on a device, and a host array.

Everything here moves bits and never values, so NaNs keep their payloads and any dtype will do.
"""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from kvcluster._core.types import Int64Array
from kvcluster.worker._arrays import as_tensor
from kvcluster.worker._transfer.strided import BlockRows, copy_all


def gather(copies: Iterable[BlockRows]) -> None:
    """`rows[:] = pool[block_ids]` for each."""
    on_host = []
    for pool, block_ids, rows in copies:
        if isinstance(pool, np.ndarray):
            on_host.append((pool, block_ids, rows))
        elif rows.size:
            as_tensor(rows).copy_(pool[_ids_on(pool, block_ids)])
    copy_all(on_host, into_pool=False)


def scatter(copies: Iterable[BlockRows]) -> None:
    """`pool[block_ids] = rows` for each."""
    on_host = []
    for pool, block_ids, rows in copies:
        if isinstance(pool, np.ndarray):
            on_host.append((pool, block_ids, rows))
        elif rows.size:
            # torch takes only writable, aligned memory, and changes an engine's tensors only in inference mode.
            source = as_tensor(np.require(rows, requirements=["ALIGNED", "WRITEABLE"]))
            with sys.modules["torch"].inference_mode():
                pool[_ids_on(pool, block_ids)] = source.to(pool.device)
    copy_all(on_host, into_pool=True)


def _ids_on(pool: Any, block_ids: Int64Array) -> Any:
    return as_tensor(block_ids.copy()).to(pool.device)
