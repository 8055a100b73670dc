"""What the tests on real Ray share."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import kvcluster

MEMORY_BYTES = 4 << 20
BLOCK_BYTES = 4096


def wait_for(condition, timeout_s=120):
    deadline_s = time.monotonic() + timeout_s
    while time.monotonic() < deadline_s:
        with contextlib.suppress(kvcluster.KVClusterError):
            if result := condition():
                return result
        time.sleep(0.1)
    raise AssertionError(f"still not so after {timeout_s} s")


def serving(cluster):
    return {pool.node_id: pool for pool in cluster.status().pools if pool.state == "serving"}


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def open_cache(stub, instance_id):
    model = kvcluster.ModelDeployment(model_name="test", dtype="bf16")
    return kvcluster.Cache(stub, instance_id, block_size=4, specs={"kv": BLOCK_BYTES}, model=model)


def blocks(num_blocks):
    return np.random.default_rng(0).integers(0, 256, (num_blocks, BLOCK_BYTES), np.uint8)


class Machine:
    """A user's bare environment: an empty home, and temporary and arena folders that nothing else uses."""

    def __init__(self, folder, shm):
        self.home, self.temp, self.shm = folder / "home", folder / "t", shm
        self.home.mkdir()
        self.temp.mkdir()
        self._mark = secrets.token_hex(8)
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.home),
            "TMPDIR": str(self.temp),
            "KVCLUSTER_SHM_PATH": str(shm),
            "TEST_MACHINE": self._mark,
        }

    def python(self, *arguments, prefix=(), **variables):
        command = [*prefix, sys.executable, *arguments]
        return subprocess.run(command, env=self.environment | variables, capture_output=True, text=True, timeout=280)

    def cli(self, *arguments, **options):
        return self.python("-m", "kvcluster", *arguments, **options)

    def processes(self):
        """The live processes that were started in this environment, with their descendants.

        Ray's agents set their titles, which overwrites the environment that other processes see.
        """
        found = set()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_MACHINE") == self._mark:
                    found.update([process, *process.children(recursive=True)])
        return list(found)

    def leftovers(self):
        return [*self.processes(), *self.home.iterdir(), *self.temp.iterdir(), *self.shm.iterdir()]


@contextlib.contextmanager
def shm_folder():
    with tempfile.TemporaryDirectory(prefix="kvtest-", dir="/dev/shm") as folder:
        yield Path(folder)


@contextlib.contextmanager
def bare_machine():
    # pytest's own temporary folders are too long for the paths of Ray's sockets.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, shm_folder() as shm:
        machine = Machine(Path(folder), shm)
        try:
            yield machine
        finally:
            for process in machine.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
