"""`dashboards`."""

from pathlib import Path
from typing import Annotated

import typer

from kvcluster._cli.options import AsJson
from kvcluster._cli.printing import print_json, printable

# A wheel has the files beside this module. A checkout has them at its root.
_SOURCES = (Path(__file__).parents[1] / "dashboard_files", Path(__file__).parents[3] / "dashboards")


def dashboards(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="Where to write them.", show_default=False)],
    force: Annotated[bool, typer.Option("--force", help="Replace files that differ.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write the Grafana dashboards, their provisioning files, and Prometheus's configuration and alert rules."""
    source = next((each for each in _SOURCES if each.is_dir()), None)
    if source is None:
        raise ValueError("this copy of kvcluster has no dashboards; install it from its wheel")
    paths = (path for path in sorted(source.rglob("*")) if path.is_file())
    files = {folder.expanduser() / path.relative_to(source): path.read_bytes() for path in paths}
    try:
        changed = [path for path, content in files.items() if path.exists() and path.read_bytes() != content]
        if changed and not force:
            raise ValueError(f"{changed[0]} exists and differs, so nothing was written; --force replaces it")
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    except OSError as error:
        raise ValueError(f"cannot write {error.filename or folder}: {error.strerror}") from None
    names = [str(path) for path in files]
    print_json({"files": names}) if as_json else print("\n".join(map(printable, names)))
