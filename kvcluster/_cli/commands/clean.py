"""`clean`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from kvcluster._cli.options import AsJson, ConfigFile, read_config
from kvcluster._cli.printing import print_json, printable
from kvcluster._core.settings.sizes import format_size


def clean(
    name: Annotated[str | None, typer.Option("--name", help="Only this cluster's arenas.", show_default="all")] = None,
    shm_path: Annotated[
        str | None, typer.Option("--shm-path", metavar="FOLDER", help="Where arenas are.", show_default="/dev/shm")
    ] = None,
    config_file: ConfigFile = None,
    force: Annotated[bool, typer.Option("--force", help="Also remove arenas whose pool may be restarting.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be removed.")] = False,
    as_json: AsJson = False,
) -> None:
    """Remove this machine's orphaned arenas. Needs no Ray, and never removes the arena of a running pool."""
    config = read_config(config_file, name=name, shm_path=shm_path)
    from kvcluster._pool.memory.orphans import remove_orphans

    folder = Path(config.shm_path).expanduser()
    only = config.name if "name" in config.model_fields_set else None
    found = remove_orphans(folder, only, force=force, dry_run=dry_run)
    if as_json:
        removed = [dataclasses.asdict(arena) for arena in found if not arena.kept_because]
        kept = [dataclasses.asdict(arena) for arena in found if arena.kept_because]
        print_json({"removed": removed, "kept": kept, "dry_run": dry_run})
        return
    for arena in found:
        action = "Kept" if arena.kept_because else "Would remove" if dry_run else "Removed"
        reason = arena.kept_because and f": {arena.kept_because}"
        print(printable(f"{action} {arena.path} ({format_size(arena.num_bytes)}){reason}"))
    if not found:
        print(printable(f"There is no arena{f' of cluster {only}' if only else ''} in {folder}."))
