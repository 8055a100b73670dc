"""A network namespace of a command's own: it hides the peers' ports, and a partition in it harms nothing else."""

import ctypes
import fcntl
import os
import shutil
import socket
import struct
import subprocess
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psutil

from kvcluster._core.errors import KVClusterError

_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 0x1
_COMMAND_TIMEOUT_S = 30.0
_RESCAN_S = 0.05
_TABLE = "inet kvcluster_partition"
# Dropping on input, unlike on output, tells the sender nothing.
_RULES = f"""
table {_TABLE} {{
    set listening {{ type inet_service; }}
    set dialled {{ type inet_service . inet_service; }}
    chain input {{
        type filter hook input priority 0;
        tcp dport @listening drop
        tcp sport @listening drop
        tcp sport . tcp dport @dialled drop
        tcp dport . tcp sport @dialled drop
    }}
}}
"""


def namespace_command() -> list[str]:
    """What to put before a command to give it a network of its own. Empty where that is not permitted."""
    if unshare := shutil.which("unshare"):
        for flags in (["--net"], ["--net", "--user", "--map-root-user"]):
            trial = subprocess.run([unshare, *flags, "true"], capture_output=True, timeout=_COMMAND_TIMEOUT_S)
            if trial.returncode == 0:
                return [unshare, *flags]
    return []


def move_to_own_network() -> None:
    """Move the calling thread, and whatever it starts from now on. It cannot come back."""
    # Python has os.unshare only from 3.12.
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        cause = os.strerror(ctypes.get_errno())
        raise KVClusterError(f"cannot make a network namespace ({cause}); run this under `unshare --map-root-user`")
    bring_up_loopback()


def bring_up_loopback() -> None:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def check_can_partition() -> None:
    _nft(f"{_RULES}\ndelete table {_TABLE}")


@contextmanager
def cut_off(pid: int) -> Iterator[None]:
    """Silently drop all TCP packets to and from a process. Only for use inside a namespace of the command's own.

    Rules cannot name a process, so they name its ports, and follow the connections that it opens later.
    """
    process = psutil.Process(pid)
    covered = _elements(process)
    healed = threading.Event()

    def follow() -> None:
        while not healed.wait(_RESCAN_S):
            if new := _elements(process) - covered:
                _nft("\n".join(new))
                covered.update(new)

    try:
        _nft("\n".join([_RULES, *covered]))
        with ThreadPoolExecutor(1, "partition") as executor:
            following = executor.submit(follow)
            try:
                yield
            finally:
                healed.set()
            following.result()
    finally:
        _nft(f"add table {_TABLE}\ndelete table {_TABLE}")


def _elements(process: psutil.Process) -> set[str]:
    try:
        connections = process.net_connections("tcp")
    except psutil.NoSuchProcess:
        return set()
    listening = {each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN}
    dialled = {(each.laddr.port, each.raddr.port) for each in connections if each.raddr}
    return {f"add element {_TABLE} listening {{ {port} }}" for port in listening} | {
        f"add element {_TABLE} dialled {{ {ours} . {theirs} }}" for ours, theirs in dialled if ours not in listening
    }


def _nft(script: str) -> None:
    # An ordinary user's PATH often lacks the sbin folders.
    program = shutil.which("nft", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"]))
    if program is None:
        raise KVClusterError("nft (nftables) is not installed")
    done = subprocess.run(
        [program, "-f", "-"], input=script + "\n", capture_output=True, text=True, timeout=_COMMAND_TIMEOUT_S
    )
    if done.returncode:
        raise KVClusterError(f"nft failed: {done.stderr.strip().partition(chr(10))[0]}")
