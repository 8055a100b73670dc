"""`groups`, `instances`, `pins` and `hand-over`."""

import shlex
from typing import Annotated

import typer

from kvcluster._cli import options as o
from kvcluster._cli.commands.explain import explain
from kvcluster._cli.prefix_files import read_prefix
from kvcluster._cli.printing import print_groups, print_instances, print_json, print_pins, print_result
from kvcluster._cli.times import parse_time
from kvcluster._core.settings.durations import parse_duration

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
    print_result(as_json, leader, f"{leader.name} leads, in epoch {leader.epoch}.")


@_groups.command("list")
def _list_groups(name: o.Name = None, config_file: o.ConfigFile = None, as_json: o.AsJson = False) -> None:
    """List the groups, with their quotas and use."""
    groups = o.open_admin(name, config_file).status().groups
    print_json(groups) if as_json else print_groups(groups)


@_groups.command("set")
def _set_group(
    group: _Group,
    quota: Annotated[str | None, typer.Option("--quota-bytes", metavar="SIZE", help="Such as 8GiB, or `none`.")] = None,
    key_hash: Annotated[str | None, typer.Option(metavar="sha256|tair", help="How tokens become keys.")] = None,
    secret_version: Annotated[int, typer.Option(metavar="N", help="Raise the secret's version to this.")] = 0,
    name: o.Name = None,
    config_file: o.ConfigFile = None,
    as_json: o.AsJson = False,
) -> None:
    """Create a group, or change it. What is not given stays as it is."""
    quota_bytes = ... if quota is None else None if quota.strip().lower() == "none" else quota
    status = o.open_admin(name, config_file).change_group(group, quota_bytes, key_hash, secret_version)
    print_json(status) if as_json else print_groups([status])


@_groups.command("rotate")
def _rotate_secret(
    group: _Group, name: o.Name = None, config_file: o.ConfigFile = None, as_json: o.AsJson = False
) -> None:
    """End a group's secret at once. `env --group` prints the new one."""
    admin = o.open_admin(name, config_file)
    admin.rotate_secret(group)
    text = f"The old secret has ended; `kvcluster env --group {shlex.quote(group)}` prints the new one."
    print_result(as_json, admin.group(group), text)


@_groups.command("remove")
def _remove_group(
    group: _Group, name: o.Name = None, config_file: o.ConfigFile = None, as_json: o.AsJson = False
) -> None:
    """Remove a group that has no instances, and end its secret."""
    admin = o.open_admin(name, config_file)
    version = admin.group(group).secret_version + 1
    admin.remove_group(group)
    print_result(as_json, {"name": group, "removed": True, "secret_version": version}, f"Group {group} is removed.")


@_instances.command("list")
def _list_instances(
    group: _OnlyGroup = None, name: o.Name = None, config_file: o.ConfigFile = None, as_json: o.AsJson = False
) -> None:
    """List the instances."""
    instances = o.open_admin(name, config_file).instances(group)
    print_json(instances) if as_json else print_instances(instances)


@_instances.command("trim")
def _trim_instance(
    instance_id: o.InstanceId,
    begin: Annotated[str | None, typer.Option(metavar="TIME", help="Only blocks written from then on.")] = None,
    end: Annotated[str | None, typer.Option(metavar="TIME", help="Only blocks written before then.")] = None,
    name: o.Name = None,
    config_file: o.ConfigFile = None,
    as_json: o.AsJson = False,
) -> None:
    """Remove an instance's blocks, as after a weight update. TIME is like 2030-01-31T12:00Z, or 15m (ago)."""
    from kvcluster._tair.trim import trim_everywhere

    times_s = [None if text is None else parse_time(text) for text in (begin, end)]
    admin = o.open_admin(name, config_file)
    trim_everywhere(admin, instance_id, *times_s)
    num_left = sum(each.num_blocks for each in admin.instances() if each.instance_id == instance_id)
    result = {"instance_id": instance_id, "num_blocks": num_left}
    print_result(as_json, result, f"Instance {instance_id} is trimmed, and has {num_left} blocks.")


@_instances.command("remove")
def _remove_instance(
    instance_id: o.InstanceId, name: o.Name = None, config_file: o.ConfigFile = None, as_json: o.AsJson = False
) -> None:
    """Remove an instance, with its blocks and pins. A client that still runs registers it again."""
    o.open_admin(name, config_file).remove_instance(instance_id)
    print_result(as_json, {"instance_id": instance_id, "removed": True}, f"Instance {instance_id} is removed.")


@_pins.command("list")
def _list_pins(
    group: _OnlyGroup = None, name: o.Name = None, config_file: o.ConfigFile = None, as_json: o.AsJson = False
) -> None:
    """List the pins."""
    pins = o.open_admin(name, config_file).pins(group)
    print_json(pins) if as_json else print_pins(pins)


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
    ttl_s, prefix = parse_duration(ttl), read_prefix(tokens_file, keys_file)
    last_key = o.open_admin(name, config_file).pin(instance_id, ttl_s, *prefix, salt)
    print_result(as_json, {"instance_id": instance_id, "last_key": last_key}, f"Pinned, with the last key {last_key}.")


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
    ttl_s = parse_duration(ttl)
    count = o.open_admin(name, config_file).renew_pins(instance_id, ttl_s, last_key)
    print_result(as_json, {"instance_id": instance_id, "num_pins": count}, f"Pins renewed: {count}.")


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
    print_result(as_json, {"instance_id": instance_id, "num_pins": count}, f"Pins ended: {count}.")
