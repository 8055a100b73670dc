"""The gateway on its four ports."""

import contextlib
import ipaddress
from collections.abc import Callable
from typing import TypeVar

import grpc
import numpy as np

from kvcluster._client.connection.session import Session
from kvcluster._core.announcements import manager_addresses
from kvcluster._core.errors import KVClusterError
from kvcluster._core.keys import block_keys
from kvcluster._core.run import Node, Run, Store
from kvcluster._net.sockets import join_address
from kvcluster._tair.gateway.admin import AdminCalls
from kvcluster._tair.gateway.calls import TIMEOUT_S, calls_of
from kvcluster._tair.gateway.event_stream import SUBSCRIBE, EventStream
from kvcluster._tair.gateway.grpc_server import GrpcServer
from kvcluster._tair.gateway.http_server import HttpServer
from kvcluster._tair.gateway.leadership import Endpoint, LeadershipCalls
from kvcluster._tair.gateway.meta import MetaCalls
from kvcluster._tair.gateway.schema import ADMIN, EVENT_STREAM, META

_Server = TypeVar("_Server", GrpcServer, HttpServer)


class GatewayService:
    """Serves from construction until `stop`, with or without a leader. Raises `KVClusterError` if it cannot listen."""

    def __init__(self, run: Run, store: Store, node: Node) -> None:
        config = run.config
        session = Session((), "", lambda: (manager_addresses(store), run.secret), TIMEOUT_S)
        with contextlib.ExitStack() as servers:

            def listen(make: Callable[[str, int], _Server], setting: str) -> _Server:
                host, port = config.gateway_host, getattr(config, setting)
                try:
                    server = make(host, port)
                except OSError as error:
                    reason = str(error.strerror or error).partition(" (while")[0]
                    raise KVClusterError(
                        f"the gateway cannot listen on {join_address(host, port)} ({setting}): {reason}"
                    ) from None
                servers.callback(server.stop)
                return server

            http, admin_http = listen(HttpServer, "http_port"), listen(HttpServer, "admin_http_port")
            rpc = listen(GrpcServer, "rpc_port")
            is_shared = config.admin_rpc_port == config.rpc_port != 0
            admin_rpc = rpc if is_shared else listen(GrpcServer, "admin_rpc_port")
            host = str(http.server_address[0])
            host = node.host if ipaddress.ip_address(host).is_unspecified else host

            # Load the kernel that hashes tokens now, because a client's deadline leaves no time for it.
            block_keys(np.zeros(1, np.int64), 1, "tair")
            meta = MetaCalls(session).handlers()
            endpoint = Endpoint(host, rpc.port, http.port, admin_rpc.port, admin_http.port)
            leadership = LeadershipCalls(session, endpoint).handlers()
            meta_calls = calls_of(META, meta | leadership)
            admin_calls = calls_of(ADMIN, leadership | AdminCalls(session, meta).handlers())
            rpc.add_calls(META, meta_calls)
            rpc.add(EVENT_STREAM, {SUBSCRIBE.name: grpc.unary_stream_rpc_method_handler(EventStream(session).serve)})
            admin_rpc.add_calls(ADMIN, admin_calls)
            for server in {rpc, admin_rpc}:
                server.start()
            http.start(meta_calls)
            admin_http.start(admin_calls)
            self._servers = servers.pop_all()
        ports = {"rpc": rpc.port, "http": http.port, "admin_rpc": admin_rpc.port, "admin_http": admin_http.port}
        self.endpoints = {name: join_address(host, port) for name, port in ports.items()}
        self.address = self.endpoints["rpc"]

    def stop(self) -> None:
        """Calls under way are cut off. Safe to repeat."""
        self._servers.close()
