"""The optimizer's stream: each query of the cluster as a `TraceQueryRequest`."""

import threading
from collections.abc import Iterator

import grpc

from kvcluster._client.admin.subscription import Subscription
from kvcluster._client.connection.session import Session
from kvcluster._core.errors import KVClusterError
from kvcluster._tair.gateway.schema import EVENT_STREAM, methods_of

# As in tair-kvcache. Each takes a thread of the gRPC server, and one of the publisher's connections.
MAX_SUBSCRIBERS = 4
SUBSCRIBE = methods_of(EVENT_STREAM)["SubscribeEvents"]
_POLL_S = 0.1


class EventStream:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._free_slots = threading.Semaphore(MAX_SUBSCRIBERS)

    def serve(self, _request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        if not self._free_slots.acquire(blocking=False):
            context.abort(grpc.StatusCode.UNAVAILABLE, f"the gateway is at its limit of {MAX_SUBSCRIBERS} subscribers")
        try:
            with Subscription(self._session, num_recent=0) as events:
                # This tells the subscriber from when on it misses nothing.
                context.send_initial_metadata(())
                while context.is_active():
                    if (event := events.poll(_POLL_S)) and (query := event.trace_query()):
                        fields = query._asdict() | {"block_keys": query.block_keys.tolist()}
                        yield SUBSCRIBE.response_class(**fields).SerializeToString()
        except KVClusterError as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        finally:
            self._free_slots.release()
