"""Real faults, one at a time, each followed by a wait for recovery and an audit."""

import logging
import random
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from kvcluster import Status, Stub
from kvcluster._core.status import PoolStatus
from kvcluster._workloads.network import cut_off
from kvcluster._workloads.processes import kill, stopped
from kvcluster._workloads.replay.options import Fault
from kvcluster._workloads.replay.private import PrivateCluster
from kvcluster._workloads.replay.report import InjectedFault
from kvcluster._workloads.replay.victim import writer_stopped_in_mid_write
from kvcluster._workloads.testbed import serving_pools, unique_name
from kvcluster._workloads.witness import Witness

# From too short to be noticed to longer than every lease.
_STOP_RANGE_S = (0.2, 5.0)
_CALM_RANGE_S = (0.2, 1.0)


@dataclass(frozen=True)
class Step:
    """Everything that is random about one fault. It is drawn in advance, so that timing cannot change it."""

    fault: Fault
    calm_s: float
    stop_s: float
    pick: int


def plan(faults: Sequence[Fault], seed: int, *, forever: bool) -> Iterator[Step]:
    """Rounds in which each of the faults comes once, in a seeded order."""
    rng = random.Random(seed)
    while True:
        for fault in rng.sample(faults, len(faults)):
            yield Step(fault, rng.uniform(*_CALM_RANGE_S), rng.uniform(*_STOP_RANGE_S), rng.getrandbits(30))
        if not forever:
            return


class Chaos:
    """Signals go only to processes that the private cluster has just reported as its own."""

    def __init__(self, private: PrivateCluster, stub: Stub, block_bytes: int) -> None:
        # Faults are expected and reported here, so the witness's warnings about them need not reach the terminal.
        logging.getLogger("kvcluster").addHandler(logging.NullHandler())
        self.witness = Witness(stub)
        self.history: list[InjectedFault] = []
        self._private = private
        self._stub = stub
        self._block_bytes = block_bytes
        self._victim_id = unique_name("victim")
        self._emptied_node_ids: list[str] = []
        self._start_s = time.monotonic()
        self._injectors: dict[Fault, Callable[[Step, Status], str]] = {
            Fault.KILL_LEADER: lambda step, status: _kill(status.leader.pid),
            Fault.STOP_LEADER: lambda step, status: _stop(step, status.leader.pid),
            Fault.KILL_MANAGERS: lambda step, status: _kill(*(manager.pid for manager in status.managers)),
            Fault.STOP_MANAGERS: lambda step, status: _stop(step, *(manager.pid for manager in status.managers)),
            Fault.KILL_POOL: lambda step, status: _kill(_pick(step, serving_pools(status)).pid),
            Fault.STOP_POOL: lambda step, status: _stop(step, _pick(step, serving_pools(status)).pid),
            Fault.KILL_CLIENT: self._disturb_client,
            Fault.STOP_CLIENT: self._disturb_client,
            Fault.RESTART_NODE: self._lose_node,
            Fault.REPLACE_NODE: self._lose_node,
            Fault.DRAIN_NODE: self._lose_node,
            Fault.PARTITION_LEADER: lambda step, status: _partition(step, status.leader.pid),
            Fault.PARTITION_POOL: lambda step, status: _partition(step, _pick(step, serving_pools(status)).pid),
        }

    def inject(self, step: Step) -> None:
        self._emptied_node_ids = []
        self.witness.write_to([pool.node_id for pool in serving_pools(self._private.wait_until_whole())])
        try:
            with self.witness.watching():
                time.sleep(step.calm_s)
                time_s = time.monotonic() - self._start_s
                detail = self._injectors[step.fault](step, self._private.wait_until_whole())
                self._private.wait_until_whole()
            num_lost = self.witness.audit(self._emptied_node_ids)
        except TimeoutError as error:
            raise TimeoutError(f"no recovery from fault {len(self.history) + 1}, {step.fault}: {error}") from error
        self.history.append(
            InjectedFault(
                time_s=round(time_s, 1),
                kind=step.fault,
                detail=detail,
                outage_s=round(self.witness.longest_gap_s, 3),
                lost_blocks=num_lost,
            )
        )

    def _disturb_client(self, step: Step, status: Status) -> str:
        pool, shared_memory = _pick(step, serving_pools(status)), step.pick % 4 > 0
        with writer_stopped_in_mid_write(
            self._stub,
            self._victim_id,
            self._block_bytes,
            max_blocks=pool.memory_bytes // self._block_bytes // 8,
            node_id=pool.node_id,
            host_node_id=self._private.head_node_id,
            shared_memory=shared_memory,
        ) as pid:
            detail = _kill(pid) if step.fault == Fault.KILL_CLIENT else _stop(step, pid)
        return f"{detail} in mid-write by {'shared memory' if shared_memory else 'TCP'}"

    def _lose_node(self, step: Step, status: Status) -> str:
        """Local nodes share their folders, so the next node adopts the lost one's data unless that is deleted."""
        pool = _pick(step, [each for each in serving_pools(status) if each.node_id != self._private.head_node_id])
        data_paths = [] if step.fault == Fault.RESTART_NODE else self._data_paths(pool)
        drained = self._private.cluster.drain(pool.node_id) if step.fault == Fault.DRAIN_NODE else None
        with ExitStack() as stack:
            if step.fault == Fault.REPLACE_NODE:
                # No block can move to a stopped pool, so the witness learns of all that go with the node.
                stack.enter_context(stopped(pool.pid))
                self.witness.locate_again()
            self._private.ray.kill_node(pool.node_id)
        for path in data_paths:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        self._emptied_node_ids = [pool.node_id] if step.fault == Fault.REPLACE_NODE else []
        time.sleep(step.stop_s)
        node_ids = self._private.node_ids
        node_ids[node_ids.index(pool.node_id)] = self._private.ray.add_node()
        fate = f"{drained.num_moved} blocks moved" if drained else "data deleted" if data_paths else "data kept"
        return f"node {pool.node_id[:8]} away for {step.stop_s:.1f} s, {fate}"

    def _data_paths(self, pool: PoolStatus) -> list[Path]:
        """The pool's arena, and its disk tier's folder."""
        config = self._private.cluster.config
        folders = [Path(folder) for folder in (config.shm_path, config.disk_path) if folder]
        paths = [path for folder in folders for path in folder.glob(f"kvcluster-*{config.name}-{pool.pool_id}*")]
        if len(paths) < len(folders):
            raise FileNotFoundError(f"the data of pool {pool.pool_id} is not where it should be")
        return paths


def _pick(step: Step, pools: Sequence[PoolStatus]) -> PoolStatus:
    return pools[step.pick % len(pools)]


def _kill(*pids: int) -> str:
    kill(*pids)
    return f"pid {', '.join(map(str, pids))}"


def _partition(step: Step, pid: int) -> str:
    with cut_off(pid):
        time.sleep(step.stop_s)
    return f"pid {pid} for {step.stop_s:.1f} s"


def _stop(step: Step, *pids: int) -> str:
    with stopped(*pids):
        time.sleep(step.stop_s)
    return f"pid {', '.join(map(str, pids))} for {step.stop_s:.1f} s"
