"""A flag for each field of `Config`, so that a new setting needs no change here."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, TypeVar

import typer

from kvcluster._core.settings.config import Config, setting_from_text
from kvcluster._core.settings.sizes import format_size

_Command = TypeVar("_Command", bound=Callable[..., None])
_FIELDS = {name: field for name, field in Config.model_fields.items() if name != "version"}
_METAVARS = {
    "bytes": "SIZE",
    "path": "FOLDER",
    "file": "FILE",
    "host": "ADDRESS",
    "port": "PORT",
    "s": "DURATION",
    "selector": "KEY=VALUE,...",
    "groups": "JSON",
    "sinks": "JSON",
}


def with_setting_flags(command: _Command) -> _Command:
    """Show typer a flag per setting in place of the command's `**flags`."""
    own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
    flags = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_annotation(name))
        for name in _FIELDS
    ]
    setattr(command, "__signature__", inspect.Signature([*own, *flags]))  # noqa: B010
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *flags)}
    return command


def read_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that were given."""
    return {name: setting_from_text(name, text, _flag(name)) for name, text in flags.items() if text is not None}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _annotation(name: str) -> Any:
    default, description = _FIELDS[name].default, _FIELDS[name].description
    option = partial(typer.Option, show_default=False, rich_help_panel="Settings")
    if isinstance(default, bool):
        return Annotated[bool | None, option(f"{_flag(name)}/{_flag(f'no_{name}')}", help=description)]
    metavar = _METAVARS.get(name.rpartition("_")[2], "N" if isinstance(default, int) else "TEXT")
    if default:
        description = f"{description} Default: {format_size(default) if metavar == 'SIZE' else default}."
    return Annotated[str | None, option(_flag(name), metavar=metavar, help=description)]
