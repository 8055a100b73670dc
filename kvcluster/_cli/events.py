"""`events`."""

import json
import os
import sys
from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer

from kvcluster._cli import options as o

if TYPE_CHECKING:
    from kvcluster._client.subscription import Subscription


def events(
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new events.")] = False,
    recent: Annotated[
        int, typer.Option(min=0, max=10_000, metavar="N", help="Begin with this many earlier ones.")
    ] = 100,
    name: o.Name = None,
    config_file: o.ConfigFile = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON Lines, as it does anyway.")] = False,
) -> None:
    """Print a cluster's events as JSON Lines. With KVCLUSTER_ADDRESS it needs no Ray."""
    with o.open_stub(name, config_file).subscribe(recent) as subscription:
        try:
            _print(subscription, follow)
        except BrokenPipeError:
            # The reader has had enough, as `head` does. Python would complain again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _print(subscription: "Subscription", follow: bool) -> None:
    for event in subscription if follow else islice(subscription, subscription.num_recent):
        line = event.to_json()
        # JSON allows characters that a terminal would act on.
        sys.stdout.write((line if line.isascii() and "\x7f" not in line else _escaped(line)) + "\n")
        sys.stdout.flush()


def _escaped(line: str) -> str:
    return json.dumps(json.loads(line), separators=(",", ":"))
