"""`events`."""

import json
import os
import sys
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvcluster._cli.settings import read_flags
from kvcluster._contract.config import load_config

if TYPE_CHECKING:
    from kvcluster._client.subscription import Subscription


def events(
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new events.")] = False,
    recent: Annotated[
        int, typer.Option(min=0, max=10_000, metavar="N", help="Begin with this many earlier ones.")
    ] = 100,
    name: Annotated[str | None, typer.Option("--name", help="The cluster's name.", show_default="default")] = None,
    config_file: Annotated[
        Path | None, typer.Option("--config", metavar="FILE", help="A TOML file of settings.")
    ] = None,
) -> None:
    """Print a cluster's events as JSON Lines. With KVCLUSTER_ADDRESS it needs no Ray."""
    from kvcluster._connect import connect

    if name is not None or config_file is not None:
        name = load_config(config_file, **read_flags({"name": name})).name
    with connect(name).subscribe(recent) as subscription:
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
