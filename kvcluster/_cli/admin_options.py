"""What the commands that talk to a running cluster share."""

import json
import math
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import BaseModel

from kvcluster._cli.settings import read_flags
from kvcluster._contract.config import load_config

if TYPE_CHECKING:
    from kvcluster._client.admin import Admin
    from kvcluster._client.stub import Stub

Name = Annotated[str | None, typer.Option("--name", help="The cluster's name.", show_default="default")]
ConfigFile = Annotated[Path | None, typer.Option("--config", metavar="FILE", help="A TOML file of settings.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
InstanceId = Annotated[str, typer.Argument(metavar="INSTANCE", help="An id that `instances list` prints.")]
TokensFile = Annotated[str | None, typer.Option("--tokens", metavar="FILE", help="Token ids; - is standard input.")]
KeysFile = Annotated[str | None, typer.Option("--keys", metavar="FILE", help="Block keys, in place of tokens.")]
Salt = Annotated[str | None, typer.Option("--salt", help="The salt that goes with the tokens.")]

# Removals wait for pools, and a hand-over for a whole index to be rebuilt.
_TIMEOUT_S = 30.0
_SECONDS_BY_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def open_stub(name: str | None, config_file: Path | None) -> "Stub":
    """By `KVCLUSTER_ADDRESS` if that is set and no cluster is named, and otherwise through Ray."""
    from kvcluster._connect import connect

    if name is not None or config_file is not None:
        name = load_config(config_file, **read_flags({"name": name})).name
    return connect(name)


def open_admin(name: str | None, config_file: Path | None) -> "Admin":
    from kvcluster._client.admin import Admin

    stub = open_stub(name, config_file)
    admin = Admin(stub)
    admin.status()  # A cluster that is not there is reported soon.
    stub.timeout_s = _TIMEOUT_S
    return admin


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2, default=BaseModel.model_dump))


def parse_duration(text: str) -> float:
    """In seconds."""
    parts = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([smhd]?)\s*", text, re.ASCII)
    if parts is None or not math.isfinite(float(parts[1])):
        raise ValueError(f"{text!r:.80} is not a duration; write it as 90s, 15m, 2h or 7d")
    return float(parts[1]) * _SECONDS_BY_UNIT[parts[2]]
