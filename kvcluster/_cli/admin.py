"""`groups`, `instances`, `pins` and `hand-over`."""

import shlex
import time
from datetime import datetime
from typing import Annotated

import typer

from kvcluster._cli import admin_options as o
from kvcluster._cli.admin_input import read_prefix
from kvcluster._cli.explain import explain
from kvcluster._cli.printing import print_groups, print_instances, print_table, printable
from kvcluster._contract.sizes import format_size

_Group = Annotated[str, typer.Argument(metavar="GROUP", help="The group's name.")]
_OnlyGroup = Annotated[str | None, typer.Option("--group", help="Only this group's.")]
_Ttl = Annotated[str, typer.Option("--ttl", metavar="DURATION", help="How long from now, such as 15m or 2h.")]
_LastKey = Annotated[int | None, typer.Option("--last-key", help="Only the pin with this last key.")]

_groups = typer.Typer(help="List and change instance groups, their quotas and their secrets.")
_instances = typer.Typer(help="List, trim and remove instances.")
_pins = typer.Typer(help="List and change the prefixes that are kept from eviction.")


def add_admin_commands(app: typer.Typer) -> None:
    for name, commands in (("groups", _groups), ("instances", _instances), ("pins", _pins)):
        app.add_typer(commands, name=name)
    app.command()(hand_over)
    app.command()(explain)


def hand_over(
    to: Annotated[str | None, typer.Option(metavar="MANAGER", help="The standby that is to lead.")] = None,
    name: o.Name = None,
    config_file: o.ConfigFile = None,
    as_json: o.AsJson = False,
) -> None:
    """Have a standby take over from the leader."""
    leader = o.open_admin(name, config_file).hand_over(to)
    _report(as_json, leader, f"{leader.name} leads, in epoch {leader.epoch}.")


@_groups.command("list")
def _list_groups(name: o.Name = None, config_file: o.ConfigFile = None, as_json: o.AsJson = False) -> None:
    """List the groups, with their quotas and use."""
    groups = o.open_admin(name, config_file).status().groups
    o.print_json(groups) if as_json else print_groups(groups)


@_groups.command("set")
def _set_group(
    group: _Group,
    quota: Annotated[str | None, typer.Option(metavar="SIZE", help="Such as 8GiB, or `none`.")] = None,
    key_hash: Annotated[str | None, typer.Option(metavar="sha256|tair", help="How tokens become keys.")] = None,
    secret_version: Annotated[int, typer.Option(metavar="N", help="Raise the secret's version to this.")] = 0,
    name: o.Name = None,
    config_file: o.ConfigFile = None,
    as_json: o.AsJson = False,
) -> None:
    """Create a group, or change it. What is not given stays as it is."""
    quota_bytes = ... if quota is None else None if quota.strip().lower() == "none" else quota
    status = o.open_admin(name, config_file).change_group(group, quota_bytes, key_hash, secret_version)
    o.print_json(status) if as_json else print_groups([status])


@_groups.command("rotate")
def _rotate_secret(
    group: _Group, name: o.Name = None, config_file: o.ConfigFile = None, as_json: o.AsJson = False
) -> None:
    """End a group's secret at once. `env --group` prints the new one."""
    admin = o.open_admin(name, config_file)
    admin.rotate_secret(group)
    status = admin.group(group)
    _report(
        as_json,
        status,
        f"The old secret has ended; `kvcluster env --group {shlex.quote(group)}` prints the new one. "
        f"Set the group's secret_version = {status.secret_version} in the configuration, so that this outlasts `down`.",
    )


@_groups.command("remove")
def _remove_group(
    group: _Group, name: o.Name = None, config_file: o.ConfigFile = None, as_json: o.AsJson = False
) -> None:
    """Remove a group that has no instances, and end its secret."""
    admin = o.open_admin(name, config_file)
    version = admin.group(group).secret_version + 1
    admin.remove_group(group)
    _report(
        as_json,
        {"name": group, "removed": True, "secret_version": version},
        f"Group {group} is removed. If you make it again after `down`, give it secret_version = {version}.",
    )


@_instances.command("list")
def _list_instances(
    group: _OnlyGroup = None, name: o.Name = None, config_file: o.ConfigFile = None, as_json: o.AsJson = False
) -> None:
    """List the instances."""
    instances = o.open_admin(name, config_file).instances(group)
    o.print_json(instances) if as_json else print_instances(instances)


@_instances.command("trim")
def _trim_instance(
    instance_id: o.InstanceId,
    since: Annotated[str | None, typer.Option(metavar="TIME", help="Only blocks written from then on.")] = None,
    before: Annotated[str | None, typer.Option(metavar="TIME", help="Only blocks written before then.")] = None,
    name: o.Name = None,
    config_file: o.ConfigFile = None,
    as_json: o.AsJson = False,
) -> None:
    """Remove an instance's blocks, as after a weight update. TIME is like 2030-01-31T12:00Z, or 15m (ago)."""
    times_s = [None if text is None else _parse_time(text) for text in (since, before)]
    admin = o.open_admin(name, config_file)
    admin.trim_instance(instance_id, *times_s)
    num_left = sum(each.num_blocks for each in admin.instances() if each.instance_id == instance_id)
    result = {"instance_id": instance_id, "num_blocks": num_left}
    _report(as_json, result, f"Instance {instance_id} is trimmed, and has {num_left} blocks.")


@_instances.command("remove")
def _remove_instance(
    instance_id: o.InstanceId, name: o.Name = None, config_file: o.ConfigFile = None, as_json: o.AsJson = False
) -> None:
    """Remove an instance, with its blocks and pins. A client that still runs registers it again."""
    o.open_admin(name, config_file).remove_instance(instance_id)
    _report(as_json, {"instance_id": instance_id, "removed": True}, f"Instance {instance_id} is removed.")


@_pins.command("list")
def _list_pins(
    group: _OnlyGroup = None, name: o.Name = None, config_file: o.ConfigFile = None, as_json: o.AsJson = False
) -> None:
    """List the pins."""
    pins = o.open_admin(name, config_file).pins(group)
    rows = (
        (
            p.instance_id,
            p.group,
            p.last_key,
            p.num_blocks,
            p.num_cached_blocks,
            format_size(p.pinned_bytes),
            _format_time(p.until_s),
        )
        for p in pins
    )
    header = ("INSTANCE", "GROUP", "LAST KEY", "BLOCKS", "CACHED", "SIZE", "UNTIL")
    o.print_json(pins) if as_json else print_table(header, rows)


@_pins.command("add")
def _add_pin(
    instance_id: o.InstanceId,
    ttl: _Ttl,
    tokens_file: o.TokensFile = None,
    keys_file: o.KeysFile = None,
    salt: o.Salt = None,
    name: o.Name = None,
    config_file: o.ConfigFile = None,
    as_json: o.AsJson = False,
) -> None:
    """Keep a prefix from eviction, whether it is cached now or later."""
    ttl_s, prefix = o.parse_duration(ttl), read_prefix(tokens_file, keys_file)
    last_key = o.open_admin(name, config_file).pin(instance_id, ttl_s, *prefix, salt)
    _report(as_json, {"instance_id": instance_id, "last_key": last_key}, f"Pinned, with the last key {last_key}.")


@_pins.command("renew")
def _renew_pins(
    instance_id: o.InstanceId,
    ttl: _Ttl,
    last_key: _LastKey = None,
    name: o.Name = None,
    config_file: o.ConfigFile = None,
    as_json: o.AsJson = False,
) -> None:
    """Give an instance's pins a new time limit."""
    count = o.open_admin(name, config_file).renew_pins(instance_id, o.parse_duration(ttl), last_key)
    _report(as_json, {"instance_id": instance_id, "num_pins": count}, f"Pins renewed: {count}.")


@_pins.command("remove")
def _remove_pins(
    instance_id: o.InstanceId,
    last_key: _LastKey = None,
    name: o.Name = None,
    config_file: o.ConfigFile = None,
    as_json: o.AsJson = False,
) -> None:
    """End an instance's pins. Their blocks stay until they are evicted."""
    count = o.open_admin(name, config_file).change_pins(instance_id, last_key, 0)
    _report(as_json, {"instance_id": instance_id, "num_pins": count}, f"Pins ended: {count}.")


def _report(as_json: bool, result: object, text: str) -> None:
    o.print_json(result) if as_json else print(printable(text))


def _parse_time(text: str) -> float:
    """Seconds since 1970. A time without a zone is local."""
    try:
        if text.strip()[-1:] in ("s", "m", "h", "d"):
            return max(0.0, time.time() - o.parse_duration(text))
        if "-" in text:  # A bare number could be seconds since 1970, seconds ago, or a date.
            return datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError):
        pass
    raise ValueError(f"{text!r:.80} is not a time; write it as 2030-01-31T12:00Z, or as 15m for so long ago")


def _format_time(time_s: float) -> str:
    return datetime.fromtimestamp(time_s).astimezone().isoformat(timespec="seconds")
