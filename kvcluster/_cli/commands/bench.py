"""`bench`."""

from pathlib import Path
from typing import Annotated

import typer

from kvcluster._cli.options import AsJson
from kvcluster._cli.progress import progress_bar
from kvcluster._core.errors import KVClusterError
from kvcluster._workloads.bench.options import BenchOptions, Section


def bench(
    only: Annotated[
        list[Section] | None,
        typer.Option(
            metavar="SECTION", help=f"Only this section; repeatable. One of {', '.join(Section)}.", case_sensitive=False
        ),
    ] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Small sizes, to see that everything runs.")] = False,
    cluster: Annotated[
        str | None, typer.Option(metavar="NAME", help="Measure this running cluster, with the rows that do it no harm.")
    ] = None,
    disk_path: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="A folder on the disk to measure. Default: the temporary one.")
    ] = None,
    allow_open_ports: Annotated[
        bool,
        typer.Option("--allow-open-ports", help="Run Mooncake even where its ports cannot be hidden from the network."),
    ] = False,
    trace: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="A trace for the section fleet; repeatable. Default: generated chats."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure kvcluster beside Mooncake, Redis and the machine's limits, and print a Markdown table."""
    options = BenchOptions(only or [], quick, cluster, disk_path, allow_open_ports, trace or [])
    with progress_bar() as show_progress:
        from kvcluster._workloads.bench.run import run_bench

        results = run_bench(options, show_progress)
    print(results.model_dump_json(indent=2) if as_json else results.as_markdown())
    if failed := [row for row in results.rows if row.verdict == "failed"]:
        raise KVClusterError(f"section {failed[0].section} failed: {failed[0].note}")
