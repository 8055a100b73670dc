"""`events`."""

import json
import os
import sys
from datetime import datetime
from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer

from kvcluster._cli import options as o
from kvcluster._cli.printing import printable

if TYPE_CHECKING:
    from kvcluster._core.events import Event


def events(
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new events.")] = False,
    recent: Annotated[
        int, typer.Option(min=0, max=10_000, metavar="N", help="Begin with this many earlier ones.")
    ] = 100,
    name: o.Name = None,
    config_file: o.ConfigFile = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines on a terminal too.")] = False,
) -> None:
    """Print a cluster's events: a short line each on a terminal, and otherwise JSON Lines."""
    as_line = _as_json if as_json or not sys.stdout.isatty() else _as_text
    with o.open_stub(name, config_file).subscribe(recent) as subscription:
        try:
            for event in subscription if follow else islice(subscription, subscription.num_recent):
                print(as_line(event), flush=True)
        except BrokenPipeError:
            # The reader has had enough, as `head` does. Python would complain again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _as_json(event: "Event") -> str:
    line = event.to_json()
    # JSON allows characters that a terminal would act on.
    return line if line.isascii() and "\x7f" not in line else json.dumps(json.loads(line), separators=(",", ":"))


def _as_text(event: "Event") -> str:
    """Keys are only counted, since one prompt's would fill the screen."""
    keys = event.block_keys if event.keys is None else event.keys
    details = {"keys": None if keys is None else len(keys), "hits": event.num_hits, "outcome": event.outcome}
    details |= {"leader": event.leader, "events": event.num_events}
    time = datetime.fromtimestamp(event.trigger_time_us / 1e6).time().isoformat(timespec="milliseconds")
    words = [time, event.type, event.source, *(f"{name}={each}" for name, each in details.items() if each is not None)]
    return printable(" ".join(filter(None, words)))
