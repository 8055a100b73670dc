"""One replay, from starting or finding the cluster to the report."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from typing import Any

import kvcluster
from kvcluster import Cluster, KVClusterError, Status
from kvcluster._optimizer.traces import Request
from kvcluster._ray.private_ray.loopback import show_ray_messages
from kvcluster._routing.baselines import Baseline, RandomRouter, StickyRouter
from kvcluster._workloads import network
from kvcluster._workloads.fleet.chat import generate_chats
from kvcluster._workloads.fleet.engine import Shape
from kvcluster._workloads.fleet.requests import laps, read_requests
from kvcluster._workloads.fleet.tally import Tally
from kvcluster._workloads.processes import interruptible
from kvcluster._workloads.replay.chaos import Chaos, plan
from kvcluster._workloads.replay.leaks import count_leaked_bytes
from kvcluster._workloads.replay.load import Load
from kvcluster._workloads.replay.memory import MemoryLog
from kvcluster._workloads.replay.options import DEFAULT_NUM_REQUESTS, ReplayOptions, Routing
from kvcluster._workloads.replay.private import PrivateCluster, private_cluster
from kvcluster._workloads.replay.report import Latency, Report
from kvcluster._workloads.testbed import connect, extent_bytes, serving_pools, temporary_instance, transfers_per_write

# Takes what is going on, and the finished fraction if that is known.
OnProgress = Callable[[str, float | None], None]


def run_replay(options: ReplayOptions, on_progress: OnProgress) -> Report:
    """Call it from the main thread. Whatever it starts or stores is gone when it returns or raises."""
    with ExitStack() as stack:
        stack.enter_context(interruptible())
        if any(fault.is_partition for fault in options.faults):
            network.move_to_own_network()
            network.check_can_partition()
        on_progress("Reading the workload", None)
        requests = _read_workload(options)
        on_progress("Starting the cluster" if options.cluster is None else "Finding the cluster", None)
        private = None
        if options.cluster is None:
            private = stack.enter_context(private_cluster(options))
            cluster = private.cluster
        else:
            show_ray_messages(False)
            cluster = kvcluster.attach(options.cluster)
            stack.enter_context(interruptible())
        stack.callback(on_progress, "Cleaning up", None)
        return Replay(options, cluster, private, on_progress).run(requests)


def _read_workload(options: ReplayOptions) -> list[Request]:
    if options.trace is None:
        return generate_chats(options.num_requests or DEFAULT_NUM_REQUESTS, options.seed)
    return read_requests(options.trace, options.num_requests)


class Replay:
    """A second thread deals out the requests, while the calling one injects faults and takes Ctrl-C."""

    def __init__(
        self, options: ReplayOptions, cluster: Cluster, private: PrivateCluster | None, on_progress: OnProgress
    ) -> None:
        self._options = options
        self._cluster = cluster
        self._private = private
        self._on_progress = on_progress
        self._stub = connect(cluster)
        self._first_status = cluster.status()
        self._chaos = Chaos(private, self._stub, options.part_bytes) if private and options.chaos else None
        self._memory = MemoryLog()

    def run(self, requests: Sequence[Request]) -> Report:
        with ExitStack() as stack:
            instance_id = "replay"
            if self._private is None:
                instance_id = stack.enter_context(temporary_instance(self._cluster, "replay"))
            load = stack.enter_context(closing(self._start_workers(instance_id, requests[0].block_size)))
            load.wait_until_ready()
            duration_s = self._drive(load, requests)
        status = self._cluster.status()
        if self._private:
            self._memory.sample(status)
        report = self._report(load.tally, duration_s, status)
        if self._chaos and self._private:
            self._add_faults(report, self._chaos, self._private)
        return report

    def _start_workers(self, instance_id: str, block_size: int) -> Load:
        options, private = self._options, self._private
        shape = Shape(instance_id, block_size, options.num_ranks, options.part_bytes)
        if private is None:
            return Load(self._stub, shape, options.num_workers, [None], None, None)
        router: Baseline | None = None
        if options.routing is Routing.STICKY:
            router = StickyRouter(len(private.node_ids))
        elif options.routing is Routing.RANDOM:
            router = RandomRouter(len(private.node_ids), options.seed)
        # Local nodes share one machine, so all workers can live on the head, where no fault reaches them.
        return Load(self._stub, shape, options.num_workers, private.node_ids, router, private.head_node_id)

    def _drive(self, load: Load, requests: Sequence[Request]) -> float:
        options = self._options
        start_s = time.monotonic()
        end_s = start_s + (options.duration_s or math.inf)
        stop = threading.Event()

        def tick() -> None:
            self._show_progress(load, len(requests), time.monotonic() - start_s)
            if self._private and self._memory.is_due():
                with suppress(KVClusterError):
                    self._memory.sample(self._cluster.status())
            if time.monotonic() >= end_s and not self._chaos:
                stop.set()

        with ThreadPoolExecutor(1, "load") as executor:
            workload = laps(requests, forever=bool(options.duration_s or self._chaos))
            serving = executor.submit(load.run, workload, stop, tick)
            try:
                if self._chaos:
                    for step in plan(options.faults, options.seed, forever=bool(options.duration_s)):
                        if time.monotonic() >= end_s or serving.done():
                            break
                        self._chaos.inject(step)
                    stop.set()
                serving.result()
                return time.monotonic() - start_s
            finally:
                stop.set()
                load.close()

    def _show_progress(self, load: Load, num_steps: int, elapsed_s: float) -> None:
        counts = load.tally.counts
        text = f"{counts['requests']:,} requests, hit rate {load.tally.hit_rate:.1%}"
        fraction = counts["steps"] / num_steps
        if self._chaos:
            text += f", {len(self._chaos.history)} faults"
            fraction = len(self._chaos.history) / len(self._options.faults)
        self._on_progress(text, elapsed_s / self._options.duration_s if self._options.duration_s else fraction)

    def _report(self, tally: Tally, duration_s: float, status: Status) -> Report:
        counts, timings, options = tally.counts, tally.timings, self._options
        block_bytes = options.num_ranks * options.part_bytes
        sizes = [pool.memory_bytes for pool in serving_pools(self._first_status)]
        copied = ("requests", "wrong_blocks", "read_blocks", "stored_blocks", "declined_blocks", "unstored_blocks")
        same_counts: dict[str, Any] = {name: counts[name] for name in (*copied, "mapped_bytes", "streamed_bytes")}
        moves, copies = transfers_per_write(self._first_status, status, counts["stored_blocks"])
        return Report(
            **same_counts,
            hit_rate=round(tally.hit_rate, 6),
            local_read_share=round(tally.local_read_share, 6),
            moves_per_write=moves,
            copies_per_write=copies,
            failed_reads=counts["num_failed_reads"],
            client_faults=counts["num_faults"],
            duration_s=round(duration_s, 3),
            requests_per_s=round(counts["requests"] / duration_s, 1),
            latency_us={
                call: Latency(
                    calls=each.buckets.total(),
                    p50=round(each.quantile_s(0.5) * 1e6, 1),
                    p99=round(each.quantile_s(0.99) * 1e6, 1),
                    max=round(each.longest_s * 1e6, 1),
                )
                for call, each in timings.items()
            },
            bandwidth_gb_per_s={
                call: round(counts[blocks] * block_bytes / (timings[call].total_s or math.inf) / 1e9, 3)
                for call, blocks in (("get", "read_blocks"), ("put", "stored_blocks"))
            },
            policy=status.policy,
            capacity_blocks=sum(size // extent_bytes(options.part_bytes, size) // options.num_ranks for size in sizes),
            block_bytes=block_bytes,
            nodes=len(sizes),
            workers=options.num_workers,
            ranks=options.num_ranks,
            routing=options.routing,
            seed=options.seed,
            elections=status.leader.epoch - self._first_status.leader.epoch,
            memory=self._memory.samples,
        )

    def _add_faults(self, report: Report, chaos: Chaos, private: PrivateCluster) -> None:
        self._on_progress("Looking for leaked capacity", None)
        chaos.witness.close()
        report.faults = chaos.history
        report.longest_outage_s = max((fault.outage_s for fault in chaos.history), default=0.0)
        report.wrong_blocks += chaos.witness.num_wrong
        report.witness_blocks = chaos.witness.num_checked
        report.lost_blocks = chaos.witness.num_lost
        report.revived_blocks = chaos.witness.num_revived
        report.leaked_bytes = count_leaked_bytes(private, self._stub, self._options.part_bytes)
