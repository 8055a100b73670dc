"""Work that spans several events, written as generators so that it reads top to bottom.

A task yields a condition to wait for, or None to let requests in before it goes on. Tasks run only on the handler's
thread, so nothing changes between two yields.
"""

from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

_Result = TypeVar("_Result")
Task: TypeAlias = Generator[Callable[[], object] | None, None, _Result]


class Tasks:
    def __init__(self) -> None:
        self._waiting: dict[Task[None], Callable[[], object] | None] = {}

    def __len__(self) -> int:
        return len(self._waiting)

    def start(self, task: Task[None]) -> None:
        """Run a task up to its first yield."""
        try:
            self._waiting[task] = next(task)
        except StopIteration:
            self._waiting.pop(task, None)

    def work(self) -> bool:
        """Advance one task that can go on, taking them in turn. Returns whether there was one."""
        for task, condition in self._waiting.items():
            if condition is None or condition():
                del self._waiting[task]
                self.start(task)
                return True
        return False

    def cancel_all(self) -> None:
        self._waiting.clear()


class Chore:
    """A task that is started again every `interval_s`, unless it is still running."""

    def __init__(self, tasks: Tasks, begin: Callable[[], Task[None]], interval_s: float, due_s: float = 0.0) -> None:
        self._tasks, self._begin, self._interval_s, self._due_s = tasks, begin, interval_s, due_s
        self._is_running = False

    def start_if_due(self, now_s: float) -> None:
        if now_s >= self._due_s and not self._is_running:
            self._due_s = now_s + self._interval_s
            self._tasks.start(self._run())

    def _run(self) -> Task[None]:
        self._is_running = True
        yield from self._begin()
        self._is_running = False
