"""Error codes, and the one exception that kvcluster raises for anything but a caller's bad argument."""

from enum import IntEnum


class ClientErrorCode(IntEnum):
    """The codes that tair-kvcache's `Stub` returns, with its names and numbers."""

    ER_OK = 0
    ER_INVALID_STUB = 1
    ER_INVALID_GRPCSTATUS = 2
    ER_CONNECT_FAIL = 9
    ER_SERVICE_NO_STATUS = 50
    ER_SERVICE_INTERNAL_ERROR = 51
    ER_SERVICE_UNSUPPORTED = 52
    ER_SERVICE_INVALID_ARGUMENT = 53
    ER_SERVICE_DUPLICATE_ENTITY = 54
    ER_SERVICE_INSTANCE_NOT_EXIST = 55
    ER_SERVICE_NOT_LEADER = 56


class KVClusterError(Exception):
    """An operation failed. The text is one line that names the cause."""

    def __init__(self, message: str, code: ClientErrorCode = ClientErrorCode.ER_SERVICE_INTERNAL_ERROR) -> None:
        super().__init__(message)
        self.code = code


def invalid_argument(message: str) -> KVClusterError:
    return KVClusterError(message, ClientErrorCode.ER_SERVICE_INVALID_ARGUMENT)
