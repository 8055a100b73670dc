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
    verdicts = remove_orphans(folder, only, force=force, dry_run=dry_run)
    if as_json:
        arenas = [dataclasses.asdict(verdict) for verdict in verdicts]
        removed, kept = (
            [each for each in arenas if bool(each["kept_because"]) == is_kept] for is_kept in (False, True)
        )
        print_json({"removed": removed, "kept": kept, "dry_run": dry_run})
        return
    for verdict in verdicts:
        action = "Kept" if verdict.kept_because else "Would remove" if dry_run else "Removed"
        reason = verdict.kept_because and f": {verdict.kept_because}"
        print(printable(f"{action} {verdict.path} ({format_size(verdict.num_bytes)}){reason}"))
    if not verdicts:
        print(printable(f"There is no arena{f' of cluster {only}' if only else ''} in {folder}."))
