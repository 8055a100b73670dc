"""Hit rates by policy and capacity, and the capacities worth buying."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast, get_args

import numpy as np
from pydantic import BaseModel

from kvcluster._core.settings.config import Config, PolicyName
from kvcluster._core.settings.sizes import format_size
from kvcluster._index.eviction.policy import Policy
from kvcluster._optimizer.belady import belady_hit_rate
from kvcluster._optimizer.fleet import ROUTINGS, Fleet, Outcome, simulate_fleet
from kvcluster._optimizer.lru_curve import LruCurve, lru_curve
from kvcluster._optimizer.model.footprint import TOKENS, Footprint
from kvcluster._optimizer.simulate import cache_for, simulated_hit_rate
from kvcluster._optimizer.simulated_curve import SimulatedCurve
from kvcluster._optimizer.traces import Request, TraceNotes, read_trace
from kvcluster._optimizer.workload import Workload, pack

POLICIES = ("lru", *(name for name in get_args(PolicyName) if name != "lru"), "belady")
_DEFAULT_POLICY: PolicyName = Config.model_fields["policy"].default
_TARGET_PERCENTS = (90, 95, 99)
# Chosen capacities start at this fraction of the one that reaches the ceiling.
_SMALLEST_SHARE = 1 / 128
_REQUESTS_PER_PROGRESS = 4096
_Curve = LruCurve | SimulatedCurve


@dataclass(frozen=True)
class Question:
    trace: Path
    policies: Sequence[str] = POLICIES
    capacities_blocks: Sequence[int] = ()
    capacities_bytes: Sequence[int] = ()
    # How many capacities to choose if none is given.
    num_points: int = 8
    footprint: Footprint | None = None
    block_size: int | None = None
    instance_id: str | None = None
    fleet: Fleet | None = None
    routings: Sequence[str] = ROUTINGS


class Point(BaseModel):
    policy: str
    capacity_blocks: int
    capacity_bytes: int | None
    hit_rate: float


class Target(Point):
    percent_of_ceiling: int


class FleetPoint(Outcome):
    routing: str
    # A capacity of 0 stands for the engines alone.
    capacity_blocks: int
    capacity_bytes: int | None


class Report(BaseModel):
    version: Literal[1] = 1
    format: str
    requests: int
    input_tokens: int
    instances: int
    block_size: int
    block_bytes: int | None
    # The most that windows and recurrent state add where a prefix can be resumed.
    end_bytes: int
    distinct_blocks: int
    # The hit rate with unlimited capacity.
    ceiling: float
    # Set if there is just one point.
    hit_rate: float | None
    points: list[Point]
    targets: list[Target]
    fleet: list[FleetPoint]
    unknown_lengths: int
    dropped_events: int
    warnings: list[str]


def make_plan(
    question: Question, notes: TraceNotes, show_progress: Callable[[str, float | None], None]
) -> tuple[Report, _Curve]:
    """Raises `ValueError` for a bad question or trace."""
    _check(question)
    workload = pack(_requests(question, notes, show_progress))
    footprint = question.footprint or TOKENS
    layout = footprint.layout(workload.block_size)
    block_bytes = question.footprint and layout.block_bytes
    for size in question.capacities_bytes:
        if block_bytes and 0 < size < block_bytes:
            raise ValueError(f"a capacity of {format_size(size)} is less than one block, of {format_size(block_bytes)}")
    if question.fleet:
        _check_fleet(question.fleet, workload)

    show_progress("Finding the ceiling", None)
    curve = SimulatedCurve(workload, footprint) if footprint.has_ends else lru_curve(workload)
    curves: dict[str, _Curve] = {"lru": curve}
    # Advice is for the policy that a cluster has by default, unless the question leaves that one out.
    advised = _DEFAULT_POLICY if _DEFAULT_POLICY in question.policies else "lru"
    if advised not in curves:
        curves[advised] = SimulatedCurve(workload, footprint, advised)

    def point(policy: str, capacity_blocks: int, hit_rate: float) -> Point:
        capacity_bytes = block_bytes and capacity_blocks * block_bytes
        return Point(policy=policy, capacity_blocks=capacity_blocks, capacity_bytes=capacity_bytes, hit_rate=hit_rate)

    capacities = {*question.capacities_blocks, *(size // (block_bytes or 1) for size in question.capacities_bytes)}
    capacities = capacities or _spread(curve.capacity_for(100), question.num_points)
    wanted = [(policy, capacity) for capacity in sorted(capacities) for policy in dict.fromkeys(question.policies)]
    points: list[Point] = []
    for policy, capacity in wanted:
        show_progress(f"Simulating {policy} at {capacity:,} blocks", len(points) / len(wanted))
        points.append(point(policy, capacity, _hit_rate(workload, footprint, curves, policy, capacity)))
    show_progress("Finding the targets", None)
    needed = {percent: curves[advised].capacity_for(percent) for percent in _TARGET_PERCENTS}
    report = Report(
        format=notes.format,
        requests=workload.num_queries,
        input_tokens=workload.num_tokens,
        instances=len(workload.instance_ids),
        block_size=workload.block_size,
        block_bytes=block_bytes,
        end_bytes=layout.end_bytes,
        distinct_blocks=workload.num_ids,
        ceiling=curve.ceiling,
        hit_rate=points[0].hit_rate if len(points) == 1 else None,
        points=points,
        targets=[
            Target(percent_of_ceiling=percent, **dict(point(advised, capacity, curves[advised].hit_rate(capacity))))
            for percent, capacity in needed.items()
        ],
        fleet=list(_fleet_points(question, workload, advised, capacities, show_progress)),
        unknown_lengths=notes.num_unknown_lengths,
        dropped_events=notes.num_dropped_events,
        warnings=[*notes.warnings, *_biases(workload, curves[advised], notes)],
    )
    return report, curve


def _check(question: Question) -> None:
    for policy in question.policies:
        if policy not in POLICIES:
            raise ValueError(f"unknown policy {policy!r:.40}; choose from {', '.join(POLICIES)}")
    for routing in question.routings:
        if routing not in ROUTINGS:
            raise ValueError(f"unknown routing {routing!r:.40}; choose from {', '.join(ROUTINGS)}")
    if question.capacities_bytes and not question.footprint:
        raise ValueError("a capacity in bytes needs a model's config.json or the bytes per token")
    if question.footprint and not question.footprint.has_ends and question.footprint.bytes_per_token < 1:
        raise ValueError("the bytes per token must be at least 1")


def _check_fleet(fleet: Fleet, workload: Workload) -> None:
    if len(workload.instance_ids) > 1:
        raise ValueError(f"replicas serve one instance; choose with --instance from {workload.instance_ids!r:.200}")
    if (workload.steps["block_size"] != workload.block_size).any():
        raise ValueError("replicas have one block size, and the instance's changes within the trace")
    if 0 < fleet.own_cache_tokens < workload.block_size:
        raise ValueError(
            f"a replica's cache of {fleet.own_cache_tokens} tokens is less than a block, {workload.block_size}"
        )


def _requests(
    question: Question, notes: TraceNotes, show_progress: Callable[[str, float | None], None]
) -> Iterator[Request]:
    others: set[str] = set()
    is_found = False
    for number, request in enumerate(read_trace(question.trace, question.block_size, notes)):
        if number % _REQUESTS_PER_PROGRESS == 0:
            show_progress(f"Reading: {number:,} records", None)
        if question.instance_id in (None, request.instance_id):
            is_found = True
            yield request
        else:
            others.add(request.instance_id)
    if not is_found:
        raise ValueError(f"the trace has no instance {question.instance_id!r}, only {sorted(others)!r:.200}")


def _fleet_points(
    question: Question,
    workload: Workload,
    policy: PolicyName,
    capacities: set[int],
    show_progress: Callable[[str, float | None], None],
) -> Iterator[FleetPoint]:
    if question.fleet is None:
        return
    block_bytes = question.footprint and question.footprint.layout(workload.block_size).block_bytes
    runs = list(itertools.product(sorted({0, *capacities}), dict.fromkeys(question.routings)))
    for number, (capacity, routing) in enumerate(runs):
        show_progress(f"Simulating {routing} routing at {capacity:,} blocks", number / len(runs))
        cluster = cache_for(workload, functools.partial(Policy, policy), capacity, question.footprint or TOKENS)
        outcome = simulate_fleet(workload, question.fleet, routing, cluster)
        capacity_bytes = block_bytes and capacity * block_bytes
        yield FleetPoint(routing=routing, capacity_blocks=capacity, capacity_bytes=capacity_bytes, **dict(outcome))


def _spread(largest: int, num_points: int) -> set[int]:
    """Capacities in equal ratios, rounded up to two digits."""
    spaced = np.geomspace(max(1, largest), max(1, largest * _SMALLEST_SHARE), num_points)
    steps = 10 ** np.maximum(0, np.floor(np.log10(spaced)) - 1)
    return set((np.ceil(spaced / steps) * steps).astype(np.int64).tolist())


def _hit_rate(
    workload: Workload, footprint: Footprint, curves: dict[str, _Curve], policy: str, capacity_blocks: int
) -> float:
    curve = curves.get(policy, curves["lru"])
    # Nothing is ever evicted from a cache that holds every block.
    if (policy in curves and curve.is_exact) or capacity_blocks >= curve.max_blocks:
        return curve.hit_rate(capacity_blocks)
    if policy != "belady":
        make_policy = functools.partial(Policy, cast(PolicyName, policy))
        return simulated_hit_rate(workload, make_policy, capacity_blocks, footprint)
    if not footprint.has_ends:
        return belady_hit_rate(workload, capacity_blocks)
    # It is still a bound if windows and state take no room.
    return min(curve.ceiling, belady_hit_rate(workload, capacity_blocks if footprint.bytes_per_token else 1 << 62))


def _biases(workload: Workload, curve: _Curve, notes: TraceNotes) -> Iterator[str]:
    if notes.num_unknown_lengths:
        yield (
            f"{notes.num_unknown_lengths:,} of the trace's queries have an unknown length and count as whole blocks, "
            "which overstates the hit rate"
        )
    if notes.num_dropped_events:
        yield (
            f"{notes.num_dropped_events:,} events were dropped, so some reuse and some competition for space "
            "are missing, and the hit rate is biased"
        )
    if not curve.is_exact:
        yield "the targets assume that engines write again what they miss, which this trace does not always show"
    if (workload.steps["block_size"] != workload.block_size).any():
        yield (
            f"the instances differ in block size, so capacities count blocks of {workload.block_size} tokens, "
            "and belady is close to the bound but not exact"
        )
