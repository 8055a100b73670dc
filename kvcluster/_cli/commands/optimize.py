"""`optimize`."""

import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from kvcluster._cli.options import read_flag
from kvcluster._cli.printing import printable
from kvcluster._cli.progress import progress_bar
from kvcluster._core.settings.sizes import parse_capacity, parse_size

_BYTES, _FLEET, _OUTPUT = "Sizes in bytes", "A fleet", "Output"
_REQUESTS_PER_REPLICA = 2
# People copy this number from vLLM's log, which groups its digits.
_TOKENS = re.compile(r"\d{1,15}|[1-9]\d{0,2}(?:[,_]\d{3}){1,4}", re.ASCII)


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
    num_replicas: Annotated[
        int | None,
        _option("--replicas", "Also simulate so many engines behind a router.", "N", _FLEET, min=1, max=1024),
    ] = None,
    own_cache_tokens: Annotated[
        str | None, _option("--own-cache-tokens", "The size of each one's own cache.", "N", _FLEET)
    ] = None,
    routings: Annotated[
        list[str] | None,
        _option("--routing", "round-robin, sticky or kvcluster; repeatable. Default: all.", "NAME", _FLEET),
    ] = None,
    concurrency: Annotated[
        int | None,
        _option(
            "--concurrency", "Requests that wait for a first token. Default: 2 for each replica.", "N", _FLEET, min=1
        ),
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
    if num_replicas is None and (own_cache_tokens is not None or routings or concurrency):
        raise ValueError("--own-cache-tokens, --routing and --concurrency need --replicas")
    if num_replicas and own_cache_tokens is None:
        raise ValueError("--replicas needs --own-cache-tokens, which vLLM logs at its start as the KV cache size")
    prints_csv = csv == Path("-")
    if prints_csv and as_json:
        raise ValueError("--csv - and --json would both print; choose one")
    if prints_csv and num_replicas:
        raise ValueError("--csv - would print nothing of the replicas; use --json, or give --csv a file")
    with progress_bar() as show_progress:
        from kvcluster._optimizer import outputs
        from kvcluster._optimizer.fleet import ROUTINGS, Fleet
        from kvcluster._optimizer.model.footprint import Footprint
        from kvcluster._optimizer.model.size import read_footprint
        from kvcluster._optimizer.plan import POLICIES, Question, make_plan
        from kvcluster._optimizer.traces import TraceNotes

        if plot and plot.suffix.lower() not in outputs.PLOT_SUFFIXES:
            raise ValueError(f"--plot: {plot} must end in one of {', '.join(outputs.PLOT_SUFFIXES)}")
        _check_outputs([None if prints_csv else csv, plot], [trace, model_config])
        notes = TraceNotes()
        given = None if token_size is None else Footprint(read_flag("--bytes-per-token", parse_size, token_size))
        fleet = None
        if num_replicas and own_cache_tokens is not None:
            num_tokens = read_flag("--own-cache-tokens", _parse_tokens, own_cache_tokens)
            fleet = Fleet(num_replicas, num_tokens, concurrency or _REQUESTS_PER_REPLICA * num_replicas)
        question = Question(
            trace=trace,
            policies=[policy.strip().lower() for policy in policies or ()] or POLICIES,
            capacities_blocks=capacities_blocks or (),
            capacities_bytes=[read_flag("--capacity-bytes", parse_capacity, size) for size in capacity_sizes or ()],
            num_points=num_points,
            footprint=read_footprint(model_config, kv_dtype, notes.warn) if model_config else given,
            block_size=block_size,
            instance_id=instance_id,
            fleet=fleet,
            routings=[routing.strip().lower() for routing in routings or ()] or ROUTINGS,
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


def _parse_tokens(text: str) -> int:
    if not _TOKENS.fullmatch(text.strip()):
        raise ValueError(f"{text!r:.80} is not a number of tokens, such as 400000 or 400,000")
    return int(text.replace(",", "_"))


def _check_outputs(written: list[Path | None], read: list[Path | None]) -> None:
    """Fail before the simulation, which can be long."""
    taken = [path.resolve() for path in read if path]
    for path in filter(None, written):
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: {'it is a folder' if path.is_dir() else 'no such folder'}")
        if path.resolve() in taken:
            raise ValueError(f"{path} is already used by this command, and would be overwritten")
        taken.append(path.resolve())
