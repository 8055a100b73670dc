"""Other processes that the benchmark needs: its own functions, and the peers' servers."""

import multiprocessing
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

from kvcluster._workloads.bench.rows import Unavailable
from kvcluster._workloads.processes import wait_for

LOOPBACK = "127.0.0.1"
_ANSWER_TIMEOUT_S = 120.0


@contextmanager
def helper(function: Callable[..., None], *arguments: Any, forked: bool = False) -> Iterator[Connection]:
    """Run `function(pipe, *arguments)` in a new interpreter, and yield the other end of the pipe.

    `forked` ones are copies of an interpreter that has only imported the function, so dozens start at once.
    """
    context = multiprocessing.get_context("forkserver") if forked else multiprocessing.get_context("spawn")
    context.set_forkserver_preload([function.__module__])
    ours, theirs = context.Pipe()
    process = context.Process(target=_run, args=(function, theirs, *arguments), daemon=True)
    process.start()
    try:
        theirs.close()
        yield ours
    finally:
        process.kill()
        process.join()
        ours.close()


def _run(function: Callable[..., None], pipe: Connection, *arguments: Any) -> None:
    try:
        function(pipe, *arguments)
    except Unavailable as reason:
        pipe.send(reason)
    except Exception as error:
        pipe.send(ChildProcessError(f"a helper process failed: {error}"))


def answer(pipe: Connection, timeout_s: float = _ANSWER_TIMEOUT_S) -> Any:
    if not pipe.poll(timeout_s):
        raise TimeoutError(f"a helper process was silent for {timeout_s:g} s")
    try:
        message = pipe.recv()
    except EOFError:
        raise ChildProcessError("a helper process ended without an answer") from None
    if isinstance(message, Exception):
        raise message
    return message


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def server(name: str, command: Sequence[str], port: int) -> Iterator[None]:
    """Run a peer's server in an empty folder, from the moment it accepts connections on `port`."""

    def is_listening() -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((LOOPBACK, port)) == 0

    with tempfile.TemporaryDirectory(prefix="kvcluster-bench-") as folder, tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            wait_for(lambda: process.poll() is not None or is_listening(), f"{name} to listen")
            if process.returncode is not None:
                log.seek(0)
                last_words = log.read().decode(errors="replace").strip().rpartition("\n")[2]
                raise Unavailable(f"{name} did not start: {last_words}")
            yield
        finally:
            process.kill()
            process.wait()
