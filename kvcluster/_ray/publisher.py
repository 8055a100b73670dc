"""Where the publisher runs, and at what priority."""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence

import psutil

from kvcluster._ray.placement import RayNode

_NICENESS = 15


def place_publisher(nodes: Sequence[RayNode]) -> str:
    """The head: it is the one node whose address Prometheus can be told once and for all."""
    return min(nodes, key=lambda node: (not node.is_head, node.node_id)).node_id


def lower_priority_after(wait: Callable[[], None]) -> None:
    """On a busy node, starting up at a low priority would take minutes."""

    def lower() -> None:
        wait()
        # On Linux each thread has its own niceness, and passes it on to those that it starts.
        for thread in psutil.Process().threads():
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, thread.id, _NICENESS)

    threading.Thread(target=lower, name="kvcluster-renice", daemon=True).start()
