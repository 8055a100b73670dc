"""A route from one client to one pool that a test can break, while the leader and other clients still reach it."""

import contextlib
import math
import socket
import threading

from kvcluster._net.sockets import split_address


class Route:
    """A TCP relay. It passes on `budget_bytes` more, and then holds everything back until it has a budget again."""

    def __init__(self, cache, pool):
        self._target, self._budget_bytes, self._changed = split_address(pool.address), math.inf, threading.Condition()
        self._listener, self._sockets = socket.create_server(("127.0.0.1", 0)), []
        network, own = cache._session.network, f"127.0.0.1:{self._listener.getsockname()[1]}"
        connect = network.connect
        network.connect = lambda address, *rest: connect(own if address == pool.address else address, *rest)
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.allow(math.inf)
        for sock in (self._listener, *self._sockets):
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            sock.close()

    def allow(self, budget_bytes):
        with self._changed:
            self._budget_bytes = budget_bytes
            self._changed.notify_all()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = self._listener.accept()[0], socket.create_connection(self._target)
                self._sockets += [near, far]
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    def _relay(self, source, target):
        with contextlib.suppress(OSError):
            data = b""
            while data := data or source.recv(1 << 16):
                with self._changed:
                    self._changed.wait_for(lambda: self._budget_bytes > 0)
                    count = min(len(data), self._budget_bytes)
                    self._budget_bytes -= count
                target.sendall(data[:count])
                data = data[count:]
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
