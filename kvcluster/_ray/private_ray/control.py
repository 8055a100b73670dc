"""How to start, find and talk to a daemon: the process that owns a private Ray. Imports no Ray.

A daemon has a folder that only its user can enter, and answers one JSON line per connection on a socket there.
Nobody signals it by a stored process id, so a reused id can never be hit.
"""

import json
import os
import socket
import stat
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from kvcluster._core.errors import KVClusterError

PROTOCOL_VERSION = 1
SOCKET_NAME = "control"
MAX_LINE_BYTES = 1 << 20
START_TIMEOUT_S = 120.0
# Ray's sockets lie below the folder, and a socket's whole path must fit in 107 bytes.
_MAX_TEMP_DIR_BYTES = 40
_BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[2:]; from kvcluster._ray.private_ray.daemon import main; main(sys.argv[1])"
)

# The folder of the private Ray that this process is connected to.
connected_folder: Path | None = None


def temp_dir() -> Path:
    folder = tempfile.gettempdir()
    return Path(folder if len(os.fsencode(folder)) <= _MAX_TEMP_DIR_BYTES else "/tmp")


def lasting_folder() -> Path:
    """The folder of the Ray that `kvcluster up` starts. Each network namespace has its own, as it has a loopback."""
    return temp_dir() / f"kvcluster-{os.getuid()}-{os.stat('/proc/self/ns/net').st_ino:x}"


def check_private(folder: Path) -> None:
    """Refuse a folder that someone else could have put in the shared temporary folder."""
    info = folder.lstat()
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o077:
        raise KVClusterError(f"{folder} is not a folder that only this user can enter; remove it or set TMPDIR")


def spawn(folder: Path, *, lasting: bool, dashboard: bool = False) -> subprocess.Popen[bytes]:
    """Start a daemon. It has its own session, so that Ctrl-C reaches only the caller, who can then stop in order."""
    options = {"folder": str(folder), "owner_pid": None if lasting else os.getpid(), "dashboard": dashboard}
    return subprocess.Popen(
        [sys.executable, "-c", _BOOTSTRAP, json.dumps(options), *map(os.path.abspath, sys.path)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/" if lasting else None,
        start_new_session=True,
    )


def folder_of_daemon(command: list[str]) -> Path | None:
    """None unless this is the command line that `spawn` gives a daemon."""
    return Path(json.loads(command[3])["folder"]) if command[1:3] == ["-c", _BOOTSTRAP] and command[3:] else None


def ask(folder: Path, command: str, timeout_s: float = START_TIMEOUT_S, **arguments: Any) -> Any:
    """Run one of the daemon's commands. Raises `ConnectionError` if no daemon is there."""
    request = {"version": PROTOCOL_VERSION, "command": command, "arguments": arguments}
    try:
        check_private(folder)
        with socket.socket(socket.AF_UNIX) as connection, connection.makefile("rb") as replies:
            connection.settimeout(timeout_s)
            connection.connect(str(folder / SOCKET_NAME))
            connection.sendall(json.dumps(request).encode() + b"\n")
            line = replies.readline(MAX_LINE_BYTES)
    except FileNotFoundError:
        line = b""
    except TimeoutError:
        raise KVClusterError(f"the private Ray in {folder} did not answer within {timeout_s:g} s") from None
    if not line:
        raise ConnectionError(f"no private Ray is running in {folder}")
    reply = json.loads(line)
    if "error" in reply:
        raise KVClusterError(reply["error"])
    return reply["result"]
