"""The event loop of a manager or a pool: one thread runs the handler, and others move bulk bytes and block."""

import logging
import os
import resource
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kvcluster._core.limits import MAX_CONNECTIONS
from kvcluster._net.channel import SocketChannel
from kvcluster._net.interfaces import TICK_S, Handler
from kvcluster._net.polling import Polling
from kvcluster._net.sockets import family_of, join_address, prepare, split_address
from kvcluster._protocol import handshake

_Result = TypeVar("_Result")
_MAX_STREAM_THREADS = 32
_MAX_JOB_THREADS = 8
_SPARE_FILES = 2048
_STOP_TIMEOUT_S = 10.0
_log = logging.getLogger(__name__)


class SocketReactor:
    """The real `Reactor`. It listens from construction, and serves between `start` and `stop`.

    asyncio would do, but it takes about 40 µs per request and cannot poll before it sleeps.
    """

    now_s = staticmethod(time.monotonic)
    wall_s = staticmethod(time.time)

    def __init__(self, host: str, secret: str, port: int = 0, max_connections: int = MAX_CONNECTIONS) -> None:
        self._listener = socket.create_server((host, port), family=family_of(host), backlog=1024)
        self.secret = secret
        self.epoll = select.epoll()
        self.receive_buffer = memoryview(bytearray(1 << 20))
        # Slow readers must not keep jobs waiting, so they have threads of their own.
        self.stream_threads = ThreadPoolExecutor(_MAX_STREAM_THREADS, "kvcluster-stream")
        self._job_threads = ThreadPoolExecutor(_MAX_JOB_THREADS, "kvcluster-job")
        # Peers must not take every descriptor, or this process could no longer dial or open a file.
        max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._max_connections = min(max_connections, max(max_files - _SPARE_FILES, max_files // 2))
        self._listener.setblocking(False)
        self.address = join_address(host, self._listener.getsockname()[1])
        self._wakeup, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self.epoll.register(self._listener, select.EPOLLIN)
        self.epoll.register(self._wakeup, select.EPOLLIN)
        self._channels: dict[int, SocketChannel] = {}
        self._callbacks: deque[Callable[[], None]] = deque()
        self._is_accepting = True
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="kvcluster-reactor", daemon=True)

    def start(self, handler: Handler) -> None:
        self.handler = handler
        self._thread.start()

    def stop(self, wait_for_jobs: bool = False) -> None:
        """Close every connection. Once this returns, the handler is not called again and no bytes are moving."""
        if self._is_stopping:
            return
        self._is_stopping = True
        if self._thread.is_alive():
            self.call_soon(lambda: None)
            self._thread.join(_STOP_TIMEOUT_S)
        for channel in self._channels.values():
            channel.interrupt()
        self.stream_threads.shutdown()
        self._job_threads.shutdown(wait=wait_for_jobs, cancel_futures=True)
        for channel in self._channels.values():
            channel.socket.close()
        for opened in (self._listener, self._wakeup, self._waker, self.epoll):
            opened.close()

    def call_soon(self, callback: Callable[[], None]) -> None:
        """Run `callback` on the handler's thread. Any thread may call this."""
        self._callbacks.append(callback)
        try:
            self._waker.send(b"\0")
        except OSError:
            return  # The loop has wake-ups enough, or has stopped.

    def dial(self, address: str) -> SocketChannel:
        host, port = split_address(address)
        sock = socket.socket(family_of(host))
        prepare(sock)
        error = sock.connect_ex((host, port))
        channel = self._channels[sock.fileno()] = SocketChannel(self, sock)
        channel.greet(error)
        return channel

    def offload(
        self, job: Callable[[], _Result], done: Callable[[_Result], None], failed: Callable[[OSError], None]
    ) -> None:
        self._job_threads.submit(self._run_job, job, done, failed)

    def offload_apart(
        self, job: Callable[[], _Result], done: Callable[[_Result], None], failed: Callable[[OSError], None]
    ) -> None:
        threading.Thread(target=self._run_job, args=(job, done, failed), name="kvcluster-apart", daemon=True).start()

    def _run_job(
        self, job: Callable[[], _Result], done: Callable[[_Result], None], failed: Callable[[OSError], None]
    ) -> None:
        try:
            result = job()
        except Exception as error:
            if not isinstance(error, OSError):
                _log.exception("a background job failed")
            cause = error if isinstance(error, OSError) else OSError(repr(error))
            self.call_soon(lambda: failed(cause))
        else:
            self.call_soon(lambda: done(result))

    def forget(self, channel: SocketChannel) -> None:
        del self._channels[channel.socket.fileno()]

    def _run(self) -> None:
        try:
            self._serve()
        except BaseException:
            # The handler's state may be half changed. A restart rebuilds it; carrying on could serve wrong answers.
            _log.critical("the event loop failed, so this process ends", exc_info=True)
            os._exit(70)

    def _serve(self) -> None:
        poll, channels, handler, clock = self.epoll.poll, self._channels, self.handler, time.monotonic
        polling = Polling()
        tick_at_s = 0.0
        has_work = False
        while not self._is_stopping:
            now_s = clock()
            if now_s >= tick_at_s:
                tick_at_s = now_s + TICK_S
                self._tick(now_s)
                has_work = True
            events = poll(0 if has_work or polling.pause() else tick_at_s - now_s, 256)
            for descriptor, event in events:
                channel = channels.get(descriptor)
                if channel is not None:
                    channel.on_event(event, polling)
                elif descriptor == self._wakeup.fileno():
                    self._run_callbacks()
                elif descriptor == self._listener.fileno():
                    self._accept()
            if events or has_work:
                has_work = handler.work()

    def _tick(self, now_s: float) -> None:
        if not self._is_accepting:
            self._is_accepting = True
            self.epoll.register(self._listener, select.EPOLLIN)
        # Once a second is enough, and spares thousands of idle connections the check.
        if int(now_s) != int(now_s - 2 * TICK_S):
            for channel in [channel for channel in self._channels.values() if channel.handshake_deadline_s < now_s]:
                channel.close()
        self.handler.on_tick()

    def _run_callbacks(self) -> None:
        self._wakeup.recv(4096)
        for _ in range(len(self._callbacks)):
            self._callbacks.popleft()()

    def _accept(self) -> None:
        try:
            sock, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            _log.warning("cannot accept a connection: %s", error)
            self._is_accepting = False
            self.epoll.unregister(self._listener)
            return
        try:
            prepare(sock)
            if len(self._channels) < self._max_connections:
                self._channels[sock.fileno()] = SocketChannel(self, sock)
                return
            sock.send(handshake.BUSY, socket.MSG_NOSIGNAL)
        except OSError:
            pass
        sock.close()
