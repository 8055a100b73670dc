"""`optimize`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from kvcluster._cli.options import read_flag
from kvcluster._cli.printing import printable
from kvcluster._cli.progress import progress_bar
from kvcluster._core.settings.sizes import parse_capacity, parse_size

_BYTES, _OUTPUT = "Sizes in bytes", "Output"


def _option(name: str, description: str, metavar: str, panel: str | None = None, **bounds: Any) -> Any:
    return typer.Option(name, help=description, metavar=metavar, rich_help_panel=panel, show_default=False, **bounds)


def optimize(
    trace: Annotated[Path, typer.Argument(help="A trace, an event log or a folder of them.", show_default=False)],
    policies: Annotated[
        list[str] | None, _option("--policy", "lru, adaptive or belady; repeatable. Default: all.", "NAME")
    ] = None,
    capacities_blocks: Annotated[
        list[int] | None, _option("--capacity-blocks", "A capacity to try; repeatable.", "N", min=0, max=1 << 62)
    ] = None,
    num_points: Annotated[
        int, _option("--points", "How many capacities to try if none is given. Default: 8.", "N", min=1, max=10_000)
    ] = 8,
    block_size: Annotated[
        int | None, _option("--block-size", "Tokens in a block. Default: inferred.", "N", min=1, max=1 << 31)
    ] = None,
    instance_id: Annotated[str | None, _option("--instance", "Use only this instance's requests.", "ID")] = None,
    model_config: Annotated[Path | None, _option("--model-config", "A model's config.json.", "FILE", _BYTES)] = None,
    kv_dtype: Annotated[str | None, _option("--kv-dtype", "Such as fp8. Default: the model's.", "TYPE", _BYTES)] = None,
    token_size: Annotated[str | None, _option("--bytes-per-token", "In place of a model.", "SIZE", _BYTES)] = None,
    capacity_sizes: Annotated[
        list[str] | None, _option("--capacity-bytes", "A capacity to try; repeatable.", "SIZE", _BYTES)
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.", rich_help_panel=_OUTPUT)] = False,
    csv: Annotated[Path | None, _option("--csv", "Write the points as CSV; - prints it.", "FILE", _OUTPUT)] = None,
    plot: Annotated[Path | None, _option("--plot", "Write a .png, .svg or .pdf plot.", "FILE", _OUTPUT)] = None,
) -> None:
    """Find a trace's hit rate at each capacity, and how much memory is worth buying."""
    if model_config and token_size:
        raise ValueError("give --model-config or --bytes-per-token, not both")
    if kv_dtype and not model_config:
        raise ValueError("--kv-dtype needs --model-config")
    prints_csv = csv == Path("-")
    if prints_csv and as_json:
        raise ValueError("--csv - and --json would both print; choose one")
    with progress_bar() as show_progress:
        from kvcluster._optimizer import outputs
        from kvcluster._optimizer.model.footprint import Footprint
        from kvcluster._optimizer.model.size import read_footprint
        from kvcluster._optimizer.plan import POLICIES, Question, make_plan
        from kvcluster._optimizer.traces import TraceNotes

        if plot and plot.suffix.lower() not in outputs.PLOT_SUFFIXES:
            raise ValueError(f"--plot: {plot} must end in one of {', '.join(outputs.PLOT_SUFFIXES)}")
        _check_outputs([None if prints_csv else csv, plot], [trace, model_config])
        notes = TraceNotes()
        given = None if token_size is None else Footprint(read_flag("--bytes-per-token", parse_size, token_size))
        question = Question(
            trace=trace,
            policies=[policy.strip().lower() for policy in policies or ()] or POLICIES,
            capacities_blocks=capacities_blocks or (),
            capacities_bytes=[read_flag("--capacity-bytes", parse_capacity, size) for size in capacity_sizes or ()],
            num_points=num_points,
            footprint=read_footprint(model_config, kv_dtype, notes.warn) if model_config else given,
            block_size=block_size,
            instance_id=instance_id,
        )
        report, curve = make_plan(question, notes, show_progress)
    if prints_csv:
        print(outputs.as_csv(report), end="")
    else:
        print(report.model_dump_json(indent=2) if as_json else outputs.as_text(report))
    for warning in report.warnings:
        print("warning:", printable(warning), file=sys.stderr)
    if csv and not prints_csv:
        csv.write_text(outputs.as_csv(report), encoding="utf-8")
    if plot:
        outputs.write_plot(report, curve, plot)


def _check_outputs(written: list[Path | None], read: list[Path | None]) -> None:
    """Fail before the simulation, which can be long."""
    taken = [path.resolve() for path in read if path]
    for path in filter(None, written):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: {'it is a folder' if path.is_dir() else 'no such folder'}")
        if path.resolve() in taken:
            raise ValueError(f"{path} is already used by this command, and would be overwritten")
        taken.append(path.resolve())
