"""Host names. The system's resolver takes no deadline, so it runs on a thread that a caller can leave behind."""

import ipaddress
import os
import socket
import threading
import time
from concurrent.futures import Future

from kvcluster._net.sockets import family_of, join_address, split_address

# A name has one look-up under way at a time, so a resolver that hangs costs one thread for each name.
_lookups: dict[str, Future[list[str]]] = {}
os.register_at_fork(after_in_child=_lookups.clear)


def is_numeric(address: str) -> bool:
    try:
        ipaddress.ip_address(split_address(address)[0])
    except ValueError:
        return False
    return True


def resolve(address: str, deadline_s: float) -> list[str]:
    """The address once for each record of its host. Raises `OSError`."""
    if is_numeric(address):
        return [address]
    host, port = split_address(address)
    fresh: Future[list[str]] = Future()
    lookup = _lookups.setdefault(host, fresh)
    if lookup is fresh:
        try:
            threading.Thread(target=_look_up, args=(host, lookup), name="kvcluster-resolve", daemon=True).start()
        except RuntimeError:
            _lookups.pop(host).set_exception(OSError("this process cannot start a thread"))
    try:
        return [join_address(record, port) for record in lookup.result(max(0.0, deadline_s - time.monotonic()))]
    except TimeoutError:
        raise TimeoutError(f"timed out while resolving {host}") from None


def open_connection(address: str, deadline_s: float) -> socket.socket:
    """Connect to the first record that answers. Each gets its share of the time, so a dead one hides no other."""
    *others, last = resolve(address, deadline_s)
    for index, record in enumerate(others):
        try:
            return _connect(record, (deadline_s - time.monotonic()) / (len(others) + 1 - index))
        except OSError:
            continue
    return _connect(last, deadline_s - time.monotonic())


def _connect(address: str, timeout_s: float) -> socket.socket:
    host, port = split_address(address)
    sock = socket.socket(family_of(host))
    try:
        sock.settimeout(max(1e-3, timeout_s))
        sock.connect((host, port))
    except BaseException:
        sock.close()
        raise
    return sock


def _look_up(host: str, lookup: Future[list[str]]) -> None:
    try:
        records = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError as error:
        _lookups.pop(host, None)
        lookup.set_exception(OSError(f"cannot resolve {host}: {error.strerror}"))
    else:
        _lookups.pop(host, None)
        lookup.set_result(list(dict.fromkeys(str(record[4][0]) for record in records)))
