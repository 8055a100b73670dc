"""Several hosts on one machine. Each has its own network, processes, `/dev/shm` and `/tmp`, and no route out."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tests.harness import wait_until

ROOT = Path(__file__).parents[2]
_UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
_EVALUATOR = """
import json, sys
from tests.faults.client import *
for line in sys.stdin:
    print(json.dumps(eval(line)), flush=True)
"""


def why_not_possible():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return "unshare, nsenter or ip is not installed"
    if subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode:
        return "this user may not make namespaces"
    return None


class Host:
    def __init__(self, address, folder):
        self.address = address
        folder.mkdir()
        (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        self._environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "PYTHONPATH": str(ROOT),
            "RAY_TMPDIR": "/mnt",
            "RAY_AUTH_TOKEN": "the-same-on-every-test-host",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        }
        self._clients = []
        set_up = "mount -t tmpfs shm /dev/shm && mount -t tmpfs ray /mnt && ip link set lo up && echo && sleep 3600"
        self._unshare = subprocess.Popen([*_UNSHARE, "sh", "-c", set_up], stdout=subprocess.PIPE)
        assert self._unshare.stdout.readline() == b"\n"
        (self._init,) = psutil.Process(self._unshare.pid).children()
        self.pid = self._init.pid

    def _inside(self, *command):
        return ["nsenter", "--target", str(self.pid), "--net", "--mount", "--pid", f"--wd={ROOT}", *command]

    def run(self, *command, exit_code=0, **variables):
        # Ray's daemons inherit the output, so a pipe would never close.
        with open(Path(self._environment["HOME"]) / "output", "w+") as output:
            done = subprocess.run(
                self._inside(*command), env=self._environment | variables, stdout=output, stderr=output, timeout=280
            )
            output.seek(0)
            text = output.read()
        assert done.returncode == exit_code, text
        return text

    def start_ray(self, *options):
        common = [f"--node-ip-address={self.address}", "--object-store-memory=100000000", "--num-cpus=0"]
        self.run(sys.executable, "-m", "ray.scripts.scripts", "start", *common, *options)

    def kill_processes(self):
        """End all that runs on the host, at once. Its files and its address stay."""
        processes = [each for each in self._init.children(recursive=True) if each.name() != "sleep"]
        for end in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    end(process)
        wait_until(lambda: not any(map(_holds_files, processes)))

    def name_hosts(self, name, hosts):
        """On this host, the name has a record for each of `hosts` from now on."""
        path = Path(self._environment["HOME"]) / "hosts"
        is_mounted = path.exists()
        path.write_text("".join(f"{host.address} {name}\n" for host in hosts))
        if not is_mounted:
            self.run("mount", "--bind", str(path), "/etc/hosts")

    def client(self, variables):
        """A function that evaluates an expression in a process on this host, with the names of `client.py`."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = self._inside(sys.executable, "-c", _EVALUATOR)
        process = subprocess.Popen(command, env=self._environment | variables, **pipes)
        self._clients.append(process)

        def evaluate(expression):
            print(expression, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        return evaluate

    def stop(self):
        self._init.kill()  # The kernel ends the rest of its namespace.
        for process in (*self._clients, self._unshare):
            process.communicate()
        wait_until(lambda: not self._init.is_running())


def _holds_files(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False


class Lan:
    """Hosts on one switch."""

    def __init__(self, stack, folder, num_hosts):
        self._switch = Host("", folder / "switch")
        stack.callback(self._switch.stop)
        self._switch.run("sh", "-c", "ip link add switch type bridge && ip link set switch up")
        self.hosts = []
        for index in range(num_hosts):
            host = Host(f"10.77.0.{index + 1}", folder / f"host-{index}")
            stack.callback(host.stop)
            self.hosts.append(host)
            ends = f"port{index} netns {self._switch.pid} type veth peer name eth0 netns {host.pid}"
            subprocess.run(["ip", "link", "add", *ends.split()], check=True)
            self._switch.run("ip", "link", "set", f"port{index}", "master", "switch", "up")
            host.run("sh", "-c", f"ip address add {host.address}/24 dev eth0 && ip link set eth0 up")

    def host_at(self, address):
        return next(host for host in self.hosts if address.startswith(f"{host.address}:"))

    @contextlib.contextmanager
    def cut_off(self, host):
        """Packets to and from the host vanish; its link stays up."""
        port = f"port{self.hosts.index(host)}"
        self._switch.run("ip", "link", "set", port, "nomaster")
        try:
            yield
        finally:
            self._switch.run("ip", "link", "set", port, "master", "switch")
