"""A plan as text, CSV or a plot."""

import csv
import io
from pathlib import Path

import numpy as np

from kvcluster._core.settings.sizes import format_size
from kvcluster._optimizer.lru_curve import LruCurve
from kvcluster._optimizer.plan import FleetPoint, Point, Report
from kvcluster._optimizer.simulated_curve import SimulatedCurve

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_NUM_CURVE_POINTS = 400
_FLEET_HEADER = ("ROUTING", "OWN", "CLUSTER", "COMPUTED", "PEAK LOAD", "MEAN TTFT", "P99 TTFT")


def as_text(report: Report) -> str:
    policies = list(dict.fromkeys(point.policy for point in report.points))
    capacity_header = ["BLOCKS", "SIZE"] if report.block_bytes else ["BLOCKS"]
    rates = [[*capacity_header, *map(str.upper, policies)]]
    for start in range(0, len(report.points), len(policies)):
        points = report.points[start : start + len(policies)]
        rates.append([*_capacity_cells(points[0]), *(f"{point.hit_rate:.4f}" for point in points)])
    targets = [["OF CEILING", *capacity_header, report.targets[0].policy.upper()]]
    targets += [[f"{t.percent_of_ceiling}%", *_capacity_cells(t), f"{t.hit_rate:.4f}"] for t in report.targets]
    block = f"{report.block_size} tokens" + (f", {format_size(report.block_bytes)}" if report.block_bytes else "")
    ends = f"Ends     up to {format_size(report.end_bytes)} each, for windows and state\n" if report.end_bytes else ""
    summary = (
        f"Trace    {report.format}, {report.requests:,} requests, {report.input_tokens:,} tokens\n"
        f"Blocks   {report.distinct_blocks:,} distinct, each {block}\n{ends}"
        f"Ceiling  {report.ceiling:.4f}, the token hit rate with unlimited capacity"
    )
    fleet = [[*capacity_header, *_FLEET_HEADER], *map(_fleet_cells, report.fleet)]
    return "\n\n".join((summary, _table(rates), _table(targets), *([_table(fleet)] if report.fleet else [])))


def _fleet_cells(point: FleetPoint) -> list[str]:
    shares = (f"{share:.4f}" for share in (point.own_hit_rate, point.cluster_hit_rate, point.computed_share))
    times = (f"{time_s:.2f} s" for time_s in (point.mean_first_token_s, point.p99_first_token_s))
    return [
        *_capacity_cells(point),
        point.routing,
        *shares,
        f"{max(point.peak_computed, point.peak_requests):.2f}x",
        *times,
    ]


def _capacity_cells(point: Point | FleetPoint) -> list[str]:
    blocks = f"{point.capacity_blocks:,}"
    return [blocks] if point.capacity_bytes is None else [blocks, format_size(point.capacity_bytes)]


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def as_csv(report: Report) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(Point.model_fields), lineterminator="\n")
    writer.writeheader()
    writer.writerows(map(dict, report.points))
    return text.getvalue()


def write_plot(report: Report, curve: LruCurve | SimulatedCurve, path: Path) -> None:
    # A bare Figure needs no display, whatever backend the user has configured.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5), layout="constrained")
    axes = figure.subplots()
    capacities = [max(1, point.capacity_blocks) for point in (*report.points, *report.targets)]
    scale = report.block_bytes or 1
    for policy in dict.fromkeys(point.policy for point in report.points):
        points = [point for point in report.points if point.policy == policy]
        # A simulated curve would take a pass over the trace for each of its points.
        has_curve = policy == "lru" and isinstance(curve, LruCurve) and curve.is_exact
        sizes, rates = [float(max(1, p.capacity_blocks) * scale) for p in points], [p.hit_rate for p in points]
        (line,) = axes.plot(sizes, rates, "o" if has_curve else "o-", label=policy)
        if has_curve:
            dense = np.geomspace(float(min(capacities)), float(max(capacities)), _NUM_CURVE_POINTS).round()
            axes.plot(dense * scale, [curve.hit_rate(int(blocks)) for blocks in dense], color=line.get_color())
    axes.axhline(report.ceiling, color="grey", linestyle="--", label="ceiling")
    for target in report.targets:
        position = (float(max(1, target.capacity_blocks) * scale), target.hit_rate)
        axes.plot(*position, "k|")
        axes.annotate(f"{target.percent_of_ceiling}%", position, xytext=(0, -16), textcoords="offset points")
    axes.set_xscale("log", base=2 if report.block_bytes else 10)
    axes.xaxis.set_major_formatter(lambda size, _: format_size(size) if report.block_bytes else f"{size:,.0f}")
    axes.set_xlabel("Capacity" if report.block_bytes else f"Capacity, in blocks of {report.block_size} tokens")
    axes.set_ylabel("Token hit rate")
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path)
