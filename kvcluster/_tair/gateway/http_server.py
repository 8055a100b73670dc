"""One HTTP port. Each connection has a thread, which calls the leader itself: a hand-over would cost more than that."""

import contextlib
import socket
import socketserver
import threading
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

import msgspec

from kvcluster._net.sockets import family_of, prepare
from kvcluster._tair.gateway.calls import MAX_CONNECTIONS, MAX_REQUEST_BYTES, TIMEOUT_S, Call, Caller, header
from kvcluster._tair.gateway.json_codec import from_json, to_json

# Clients do not repeat a request that meets a closed connection, so idle ones are kept for long.
IDLE_TIMEOUT_S = 3600.0
# The longest silence within a request, and the time in which its reply has to be taken.
REQUEST_TIMEOUT_S = 30.0
_LINGER_S = 2.0
_STOP_POLL_S = 0.05
_MAX_REASON_CHARS = 300


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: "HttpServer"

    def handle_one_request(self) -> None:
        self.connection.settimeout(IDLE_TIMEOUT_S)
        super().handle_one_request()

    def parse_request(self) -> bool:
        self.connection.settimeout(REQUEST_TIMEOUT_S)
        return super().parse_request()

    def do_POST(self) -> None:
        if (body := self._read_body()) is None:
            return
        path = self.path.partition("?")[0]
        if (call := self.server.calls.get(path)) is None:
            failure = header("UNSUPPORTED", f"this port has no call {path!r:.200}")
            self._send(HTTPStatus.NOT_FOUND, msgspec.json.encode({"header": failure}))
            return
        try:
            request = from_json(body, call.method.request_class)
        except ValueError as error:
            self._send(HTTPStatus.BAD_REQUEST, reason=str(error))
            return
        caller = Caller(time.monotonic() + TIMEOUT_S, self.headers.get("Host", ""))
        self._send(HTTPStatus.OK, call.answer(request, caller, to_json))

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        """Refuse a request whose body has not been read, and end the connection, so that it is not taken for one."""
        self.close_connection = True
        self._send(HTTPStatus(code), reason=message or "")
        # Closing with unread bytes would reset the connection, and the client might never see the reply.
        self.connection.shutdown(socket.SHUT_WR)
        self.connection.settimeout(_LINGER_S)
        give_up_at_s = time.monotonic() + _LINGER_S
        while self.connection.recv(1 << 16) and time.monotonic() < give_up_at_s:
            pass

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _read_body(self) -> bytes | None:
        lengths = self.headers.get_all("Content-Length") or []
        if "Origin" in self.headers or "Sec-Fetch-Site" in self.headers:
            # A browser sends these with every POST, also where a page's own name has been pointed at this address.
            self.send_error(HTTPStatus.FORBIDDEN, "requests from web pages are refused")
        elif not lengths or "Transfer-Encoding" in self.headers:
            self.send_error(HTTPStatus.LENGTH_REQUIRED, "a request needs Content-Length, and no Transfer-Encoding")
        elif len(lengths) > 1 or not ((length := lengths[0].strip()).isascii() and length.isdigit()):
            self.send_error(HTTPStatus.BAD_REQUEST, "Content-Length must be one number")
        elif len(length) > 20 or int(length) > MAX_REQUEST_BYTES:
            self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"a body is limited to {MAX_REQUEST_BYTES} bytes")
        elif len(body := self.rfile.read(int(length))) == int(length):
            return body
        self.close_connection = True
        return None

    def _send(self, status: HTTPStatus, body: bytes = b"{}", reason: str = "") -> None:
        self.connection.sendall(_response(status, body, reason, self.close_connection))


def _response(status: HTTPStatus, body: bytes, reason: str, is_last: bool) -> bytes:
    head = f"HTTP/1.1 {status:d} {status.phrase}\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n"
    if reason:
        # The protocol's body for an error is `{}`.
        head += f"Kvcluster-Error: {reason[:_MAX_REASON_CHARS].encode('unicode_escape').decode()}\r\n"
    return f"{head}Connection: {'close' if is_last else 'keep-alive'}\r\n\r\n".encode() + body


class HttpServer(socketserver.TCPServer):
    """Listens from construction, which can raise `OSError`, and serves from `start`."""

    allow_reuse_address = True
    request_queue_size = MAX_CONNECTIONS

    def __init__(self, host: str, port: int) -> None:
        self.address_family = family_of(host)
        super().__init__((host, port), _Handler)
        self.port = self.server_address[1]
        self.calls: dict[str, Call] = {}
        # Threads are reused, and with them their connections to the leader.
        self._threads = ThreadPoolExecutor(MAX_CONNECTIONS, "kvcluster-http")
        self._connections: set[socket.socket] = set()
        self._acceptor = threading.Thread(
            target=self.serve_forever, args=(_STOP_POLL_S,), name="kvcluster-http", daemon=True
        )

    def start(self, calls: Iterable[Call]) -> None:
        self.calls = {call.method.http_path: call for call in calls}
        self._acceptor.start()

    def stop(self) -> None:
        if self._acceptor.is_alive():
            self.shutdown()
        self.server_close()
        for connection in list(self._connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._threads.shutdown(wait=False)

    def process_request(self, request: Any, client_address: Any) -> None:
        if len(self._connections) < MAX_CONNECTIONS:
            self._connections.add(request)
            self._threads.submit(self._serve, request, client_address)
            return
        with request, contextlib.suppress(OSError):
            reason = f"this port is at its limit of {MAX_CONNECTIONS} connections"
            request.send(_response(HTTPStatus.SERVICE_UNAVAILABLE, b"{}", reason, is_last=True), socket.MSG_DONTWAIT)

    def _serve(self, connection: socket.socket, client_address: Any) -> None:
        try:
            with connection, contextlib.suppress(OSError):
                prepare(connection)
                self.finish_request(connection, client_address)
        except Exception:
            self.handle_error(connection, client_address)
        finally:
            self._connections.discard(connection)
