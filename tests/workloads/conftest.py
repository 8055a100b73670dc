import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from kvcluster._workloads.processes import is_running, wait_for

_MARK = "WORKLOAD_TEST_FOLDER"


class Command:
    """Runs `kvcluster` with a temporary folder of its own, and finds whatever that run has left behind."""

    def __init__(self, folder):
        self.folder = folder
        self.environment = {_MARK: str(folder)}

    def start(self, *arguments):
        return subprocess.Popen(
            [sys.executable, "-m", "kvcluster", *map(str, arguments)],
            env=os.environ | self.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments):
        with self.start(*arguments) as process:
            stdout, stderr = process.communicate()
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def json(self, *arguments):
        done = self.run(*arguments, "--json")
        assert done.returncode == 0, done.stderr + done.stdout
        return json.loads(done.stdout)

    def processes(self):
        """Those that inherited this run's environment. Ray's workers overwrite theirs, but not their parents."""
        marked = [
            process
            for process in psutil.process_iter(["environ"])
            if (process.info["environ"] or {}).get(_MARK) == str(self.folder) and is_running(process.pid)
        ]
        return {*marked, *(child for process in marked for child in _unless_gone(process.children))}

    def arenas(self):
        """Those that a process of this run has mapped. psutil's `memory_maps` is too slow to poll."""
        maps = (_unless_gone(Path(f"/proc/{process.pid}/maps").read_text) or "" for process in self.processes())
        return {Path(path) for text in maps for path in re.findall(r"/dev/shm/kvcluster\S+\.arena", text)}

    def assert_no_process_is_left(self):
        wait_for(lambda: not self.processes(), "the command's processes to end", 30)


def _unless_gone(list_things):
    try:
        return list_things()
    except (psutil.Error, OSError):
        return []


@pytest.fixture
def command(tmp_path):
    command = Command(tmp_path)
    yield command
    for process in command.processes():
        _unless_gone(process.kill)
