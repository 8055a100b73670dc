"""`replay`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kvcluster._cli.options import AsJson, read_flag
from kvcluster._cli.progress import progress_bar
from kvcluster._core.errors import KVClusterError
from kvcluster._core.settings.config import Config
from kvcluster._core.settings.durations import parse_duration
from kvcluster._core.settings.sizes import parse_capacity, parse_size
from kvcluster._workloads.replay.options import (
    DEFAULT_CAPACITY_BLOCKS,
    DEFAULT_NUM_REQUESTS,
    Fault,
    ReplayOptions,
    Routing,
)

_PRIVATE = "Private cluster"


def _option(description: str, metavar: str, panel: str | None = None) -> Any:
    return typer.Option(
        help=description, metavar=metavar, rich_help_panel=panel, show_default=False, case_sensitive=False
    )


def replay(
    trace: Annotated[
        Path | None, typer.Argument(help="A trace. Without one, multi-turn chats are generated.", show_default=False)
    ] = None,
    block_bytes: Annotated[str, _option("The size of a block. Default: 4KiB.", "SIZE")] = "4KiB",
    workers: Annotated[int, _option("Worker actors. Default: 1, which keeps the trace's order.", "N")] = 1,
    ranks: Annotated[int, _option("Ranks of each engine, which share a block's bytes. Default: 1.", "N")] = 1,
    requests: Annotated[
        int | None, _option(f"Use only this many requests. Default: all, or {DEFAULT_NUM_REQUESTS} generated.", "N")
    ] = None,
    duration: Annotated[
        str | None, _option("Loop the workload, with new keys each lap: such as 600 or 10m.", "DURATION")
    ] = None,
    seed: Annotated[int, _option("Seeds the generated chats and the faults. Default: 0.", "N")] = 0,
    cluster: Annotated[str | None, _option("Use this running cluster instead of a private one.", "NAME")] = None,
    as_json: AsJson = False,
    capacity_blocks: Annotated[
        int | None, _option(f"Blocks in memory, in total. Default: {DEFAULT_CAPACITY_BLOCKS}.", "N", _PRIVATE)
    ] = None,
    policy: Annotated[str | None, _option(f"Eviction policy. Default: {Config().policy}.", "NAME", _PRIVATE)] = None,
    nodes: Annotated[int | None, _option("Local Ray nodes, with TCP between them. Default: 1.", "N", _PRIVATE)] = None,
    routing: Annotated[
        Routing | None,
        _option("Deal requests to an engine on each node: sticky, by conversation, or random.", "KIND", _PRIVATE),
    ] = None,
    disk_bytes: Annotated[str | None, _option("Give each pool a disk tier of this size.", "SIZE", _PRIVATE)] = None,
    disk_path: Annotated[Path | None, _option("Where to make the disk tier's folder.", "FOLDER", _PRIVATE)] = None,
    chaos: Annotated[
        bool, typer.Option("--chaos", help="Inject faults once each, or until --duration.", rich_help_panel=_PRIVATE)
    ] = False,
    fault: Annotated[
        list[Fault] | None, _option(f"Only this fault; repeatable. One of {', '.join(Fault)}.", "KIND", _PRIVATE)
    ] = None,
) -> None:
    """Run a trace through a real cluster, and verify every byte that is read."""
    options = ReplayOptions(
        trace=trace,
        cluster=cluster,
        block_bytes=read_flag("--block-bytes", parse_size, block_bytes),
        num_workers=workers,
        num_ranks=ranks,
        num_requests=requests,
        duration_s=None if duration is None else read_flag("--duration", parse_duration, duration),
        seed=seed,
        capacity_blocks=capacity_blocks,
        policy=policy,
        num_nodes=nodes,
        routing=routing,
        disk_path=disk_path,
        disk_bytes=None if disk_bytes is None else read_flag("--disk-bytes", parse_capacity, disk_bytes),
        chaos=chaos,
        only_faults=fault or [],
    )
    with progress_bar() as show_progress:
        from kvcluster._workloads.replay.run import run_replay

        report = run_replay(options, show_progress)
    print(report.model_dump_json(indent=2) if as_json else report.as_text())
    if broken := report.broken_promises():
        raise KVClusterError(f"the cluster broke a promise: {', '.join(broken)}")
