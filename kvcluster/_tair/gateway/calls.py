"""What gRPC and HTTP have in common: a request goes to its handler, and the outcome into the reply's header."""

import itertools
import logging
import secrets
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kvcluster._core.errors import ClientErrorCode, KVClusterError
from kvcluster._tair.gateway.schema import Method, Proto, methods_of

MAX_REQUEST_BYTES = 32 << 20
MAX_CONNECTIONS = 1024
# The longest that a call waits for a leader, which may itself wait 5 s for a file system.
TIMEOUT_S = 10.0

_SERVER_CODES = {
    # No leader answered. This is the code after which clients look for one and try again.
    ClientErrorCode.ER_INVALID_GRPCSTATUS: "SERVER_NOT_LEADER",
    ClientErrorCode.ER_SERVICE_UNSUPPORTED: "UNSUPPORTED",
    ClientErrorCode.ER_SERVICE_INVALID_ARGUMENT: "INVALID_ARGUMENT",
    ClientErrorCode.ER_SERVICE_DUPLICATE_ENTITY: "DUPLICATE_ENTITY",
    ClientErrorCode.ER_SERVICE_INSTANCE_NOT_EXIST: "INSTANCE_NOT_EXIST",
    ClientErrorCode.ER_SERVICE_NOT_LEADER: "SERVER_NOT_LEADER",
}
# gRPC and HTTP clients both limit what they take, and an error can quote the request.
_MAX_ERROR_CHARS = 2000
_log = logging.getLogger(__name__)
_request_ids = map(f"{secrets.token_hex(4)}-{{}}".format, itertools.count(1))


class Caller(NamedTuple):
    deadline_s: float
    # The `Host` header of an HTTP request.
    authority: str = ""


# A reply's fields by name, without the header.
Fields = dict[str, Any]
Handler = Callable[[Proto, Caller], Fields]


class Call(NamedTuple):
    method: Method
    handler: Handler

    def answer(self, request: Proto, caller: Caller, encode: Callable[[type[Proto], Fields], bytes]) -> bytes:
        """Run the handler, and encode its reply or its failure."""
        try:
            return encode(self.method.response_class, self.handler(request, caller) | {"header": header("OK")})
        except KVClusterError as error:
            failure = header(_SERVER_CODES.get(error.code, "INTERNAL_ERROR"), str(error))
        except ValueError as error:
            failure = header("INVALID_ARGUMENT", str(error))
        except Exception as error:
            _log.exception("the gateway failed to answer %s", self.method.name)
            failure = header("INTERNAL_ERROR", f"the gateway failed: {error!r}")
        return encode(self.method.response_class, {"header": failure})


def calls_of(service: str, handlers: Mapping[str, Handler]) -> list[Call]:
    return [Call(method, handlers[name]) for name, method in methods_of(service).items()]


def header(code: str, text: str = "") -> Fields:
    return {"status": {"code": code, "message": text[:_MAX_ERROR_CHARS]}, "request_id": next(_request_ids)}


def unsupported(text: str) -> KVClusterError:
    return KVClusterError(text, ClientErrorCode.ER_SERVICE_UNSUPPORTED)
