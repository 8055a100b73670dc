"""`drain`."""

from typing import TYPE_CHECKING, Annotated

import typer

from kvcluster._cli.options import AsJson, ConfigFile, Name, open_admin
from kvcluster._cli.printing import print_json, print_result, printable
from kvcluster._cli.progress import progress_bar
from kvcluster._core.settings.durations import parse_duration
from kvcluster._core.settings.sizes import format_size
from kvcluster._metrics.definitions import NODE_ID_CHARS

if TYPE_CHECKING:
    from kvcluster._client.admin.drains import DrainReport
    from kvcluster._protocol.drain_messages import DrainProgress

_Node = Annotated[str | None, typer.Argument(metavar="NODE", help="A Ray node id, a prefix of one, or its address.")]


def drain(
    node: _Node = None,
    is_self: Annotated[bool, typer.Option("--self", help="The node on this machine, or in this pod.")] = False,
    timeout: Annotated[str, typer.Option("--timeout", metavar="DURATION", help="How long blocks may move.")] = "300s",
    undo: Annotated[bool, typer.Option("--undo", help="Place blocks on the node again.")] = False,
    name: Name = None,
    config_file: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Move a node's blocks to the other pools, hottest first, and place no more there. Fails if any are left."""
    if is_self == (node is not None):
        raise typer.BadParameter("give either NODE or --self")
    timeout_s = parse_duration(timeout)
    from kvcluster._client.admin import drains

    admin = open_admin(name, config_file)
    node = drains.own_node(admin.status()) if node is None else node
    if node is None:
        print_result(as_json, None, "No pool or manager runs on this machine, so there is nothing to drain.")
    elif undo:
        node_id = drains.undrain(admin, node)
        print_result(as_json, {"node_id": node_id}, f"Node {node_id[:NODE_ID_CHARS]} takes blocks again.")
    else:
        with progress_bar() as show:
            report = drains.drain(admin, node, timeout_s, lambda progress: show(*_describe(progress)))
        (print_json if as_json else _print_report)(report)
        raise typer.Exit(1 if report.problems else 0)


def _describe(progress: "DrainProgress") -> tuple[str, float]:
    fraction = progress.num_moved / max(1, progress.num_moved + progress.num_left)
    return f"Moved {format_size(progress.moved_bytes)}, {format_size(progress.left_bytes)} left", fraction


def _print_report(report: "DrainReport") -> None:
    state = "is not clear yet" if report.problems else "is drained"
    print(f"Node {printable(report.node_id[:NODE_ID_CHARS])} {state}.")
    print(f"  moved    {report.num_moved:,} blocks, {format_size(report.moved_bytes)}")
    print(f"  left     {report.num_left:,} blocks, {format_size(report.left_bytes)}")
    if report.num_evicted:
        print(f"  evicted  {report.num_evicted:,} of the cluster's coldest blocks, to make room")
    if report.num_damaged:
        print(f"  dropped  {report.num_damaged:,} blocks that could not be read intact")
    if report.new_leader:
        print(f"  leader   {printable(report.new_leader)} took over")
    for problem in report.problems:
        print(f"  problem  {printable(problem)}")
