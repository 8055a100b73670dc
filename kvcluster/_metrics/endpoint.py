"""The HTTP endpoint that Prometheus scrapes."""

import contextlib
import socket
import socketserver
import threading
from http import HTTPStatus
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

_MAX_CONNECTIONS = 16
_PATIENCE_S = 10.0
_STOP_POLL_S = 0.2


class _Handler(MetricsHandler):
    timeout = _PATIENCE_S
    server: "_Server"

    def do_GET(self) -> None:
        if self.path.partition("?")[0] == "/metrics":
            self.registry = self.server.registry
            super().do_GET()
        else:
            self.send_error(HTTPStatus.NOT_FOUND, "Metrics are at /metrics")


class _Server(socketserver.ThreadingTCPServer):
    """prometheus-client's own server has no limit on connections or their time, and looks its host up in DNS."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = _MAX_CONNECTIONS

    def __init__(self, host: str, port: int, registry: CollectorRegistry) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.registry = registry
        self._room = threading.Semaphore(_MAX_CONNECTIONS)
        super().__init__((host, port), _Handler)
        threading.Thread(target=self.serve_forever, args=(_STOP_POLL_S,), name="kvcluster-metrics", daemon=True).start()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._room.acquire(blocking=False)

    def finish_request(self, request: Any, client_address: Any) -> None:
        try:
            with contextlib.suppress(OSError):
                super().finish_request(request, client_address)
        finally:
            self._room.release()


class Endpoint:
    """While `port` is taken it listens on a free one, and `claim_port` tries again."""

    def __init__(self, host: str, port: int, registry: CollectorRegistry) -> None:
        self.problem = ""
        self._host, self._port, self._registry = host, port, registry
        self._lock = threading.Lock()
        self._is_closed = False
        self._server = self._listen_on_port() or _Server(host, 0, registry)

    @property
    def url(self) -> str:
        host = f"[{self._host}]" if ":" in self._host else self._host
        return f"http://{host}:{self._server.server_address[1]}/metrics"

    def claim_port(self) -> None:
        with self._lock:
            if self.problem and not self._is_closed and (server := self._listen_on_port()):
                self._server, old = server, self._server
                _close(old)
                self.problem = ""

    def close(self) -> None:
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                _close(self._server)

    def _listen_on_port(self) -> _Server | None:
        try:
            return _Server(self._host, self._port, self._registry)
        except OSError as error:
            self.problem = f"cannot serve metrics on port {self._port}: {error.strerror}"
            return None


def _close(server: _Server) -> None:
    server.shutdown()
    server.server_close()
