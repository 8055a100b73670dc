"""Work that spans several events, written as generators so that it reads top to bottom.

A task yields a condition to wait for, or None to let requests in before it goes on. Tasks run only on the handler's
thread, so nothing changes between two yields.
"""

from collections.abc import Callable, Generator
from typing import Any, TypeAlias, TypeVar

from kvcluster._net.interfaces import Reactor

_Result = TypeVar("_Result")
Task: TypeAlias = Generator[Callable[[], object] | None, None, _Result]


class Tasks:
    """Runs a term's tasks, and gives them the time and the threads of its reactor."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor, self.now_s, self.wall_s = reactor, reactor.now_s, reactor.wall_s
        self._waiting: dict[Task[Any], Callable[[], object] | None] = {}
        self._running_calls: set[tuple[object, ...]] = set()
        # For each periodic task: its interval, and when it is next due.
        self._periodic: dict[Callable[[], Task[Any]], tuple[float, float]] = {}

    def start(self, task: Task[Any]) -> None:
        """Run a task up to its first yield."""
        try:
            self._waiting[task] = next(task)
        except StopIteration:
            self._waiting.pop(task, None)

    def start_unless_running(self, function: Callable[..., Task[Any]], *arguments: object) -> None:
        """Start `function(*arguments)`, unless an earlier start of the same call has yet to end."""

        def run() -> Task[None]:
            yield from function(*arguments)
            self._running_calls.remove(call)

        if (call := (function, *arguments)) not in self._running_calls:
            self._running_calls.add(call)
            self.start(run())

    def repeat(self, function: Callable[[], Task[Any]], interval_s: float, delay_s: float = 0.0) -> None:
        """Start a periodic task after `delay_s`, and then every `interval_s` unless it is still running."""
        self._periodic[function] = interval_s, self.now_s() + delay_s

    def on_tick(self) -> None:
        for function, (interval_s, due_s) in self._periodic.items():
            if self.now_s() >= due_s and (function,) not in self._running_calls:
                self.repeat(function, interval_s, delay_s=interval_s)
                self.start_unless_running(function)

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

    def wait_until(self, condition: Callable[[], object], timeout_s: float) -> Task[None]:
        """Wait until the condition holds or the time is up."""
        deadline_s = self.now_s() + timeout_s
        yield lambda: condition() or self.now_s() > deadline_s

    def offload(self, job: Callable[[], _Result], may_hang: bool = False) -> Task[_Result]:
        """Run a blocking job on another thread. Returns its result, or raises its `OSError`."""
        outcome: list[_Result | OSError] = []
        (self._reactor.offload_apart if may_hang else self._reactor.offload)(job, outcome.append, outcome.append)
        yield outcome.__len__
        if isinstance(outcome[0], OSError):
            raise outcome[0]
        return outcome[0]
