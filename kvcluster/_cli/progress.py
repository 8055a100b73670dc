"""A progress bar on stderr, for commands that take a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float | None], None]]:
    """Yield a function that takes what is going on and the finished fraction, if known. Only a terminal shows it."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = (SpinnerColumn(), BarColumn(24), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    progress = Progress(*columns, console=console, transient=True, refresh_per_second=4)
    task = progress.add_task("Loading", total=1.0)

    def show(text: str, fraction: float | None) -> None:
        # rich stops the clock of a task that is complete, and work can follow the last request.
        progress.update(task, description=text, completed=None if fraction is None else min(fraction, 0.999))

    # Older releases of rich print an empty line even for a bar that is disabled.
    with progress if console.is_terminal else nullcontext():
        yield show
