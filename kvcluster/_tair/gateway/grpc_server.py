"""One gRPC port."""

import errno
import socket
import time
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import grpc
from google.protobuf.message import DecodeError

from kvcluster._net.sockets import family_of, join_address
from kvcluster._tair.gateway.calls import MAX_CONNECTIONS, MAX_REQUEST_BYTES, TIMEOUT_S, Call, Caller, Fields
from kvcluster._tair.gateway.schema import Proto

if TYPE_CHECKING:
    RpcHandler: TypeAlias = grpc.RpcMethodHandler[bytes, bytes]

NUM_THREADS = 32
MAX_CALLS = 1024
# A call that times out makes the shared session look for the leader again, so no client may choose a shorter timeout.
_SHORTEST_TIMEOUT_S = 0.5
_OPTIONS = [
    # Otherwise two gateways can both listen on a port, and each gets some of the clients.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.max_allowed_incoming_connections", MAX_CONNECTIONS),
    # Clients may ping as often as they like, and one whose host has vanished is dropped.
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_permit_without_calls", 1),
]


class GrpcServer:
    """Listens from construction, which can raise `OSError`, and serves from `start`."""

    def __init__(self, host: str, port: int) -> None:
        # gRPC does not say why it cannot listen, and is content with any one of a name's addresses.
        with socket.create_server((host, port), family=family_of(host)) as probe:
            host = probe.getsockname()[0]
        self._threads = ThreadPoolExecutor(NUM_THREADS, "kvcluster-grpc")
        self._server = grpc.server(self._threads, options=_OPTIONS, maximum_concurrent_rpcs=MAX_CALLS)
        self._is_started = False
        try:
            self.port = self._server.add_insecure_port(join_address(host, port))
        except RuntimeError as error:
            raise OSError(errno.EADDRINUSE, str(error)) from None

    def add(self, service: str, handlers: Mapping[str, "RpcHandler"]) -> None:
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, dict(handlers))])

    def add_calls(self, service: str, calls: Iterable[Call]) -> None:
        unary = grpc.unary_unary_rpc_method_handler
        self.add(service, {call.method.name: unary(partial(_serve, call)) for call in calls})

    def start(self) -> None:
        self._server.start()
        self._is_started = True

    def stop(self) -> None:
        if not self._is_started:
            self.start()  # Only a server that has started lets go of its port.
        self._server.stop(grace=None).wait(TIMEOUT_S)
        self._threads.shutdown(wait=False, cancel_futures=True)


def _serve(call: Call, data: bytes, context: grpc.ServicerContext) -> bytes:
    request_class = call.method.request_class
    try:
        request = request_class.FromString(data)
    except DecodeError:
        context.abort(grpc.StatusCode.INTERNAL, f"the message is not a {request_class.DESCRIPTOR.name}")
    remaining_s = context.time_remaining()
    timeout_s = TIMEOUT_S if remaining_s is None else max(_SHORTEST_TIMEOUT_S, min(remaining_s, TIMEOUT_S))
    return call.answer(request, Caller(time.monotonic() + timeout_s), _to_protobuf)


def _to_protobuf(message_class: type[Proto], fields: Fields) -> bytes:
    return bytes(message_class(**fields).SerializeToString())
