"""The private Ray, from a bare environment in which nothing but kvcluster can have prepared its settings."""

import ipaddress
import json
import re
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from tests.ray.support import bare_machine, wait_for

pytestmark = pytest.mark.ray

HOLDER = """
import time, kvcluster
with kvcluster.start(memory_bytes="4MiB", num_managers=1):
    print("up", flush=True)
    time.sleep(300)
"""

OBSERVER = """
import json, os, psutil, ray
from kvcluster._ray.private_ray.local import LocalRay
before = dict(os.environ)
with LocalRay(dashboard=True) as local:
    in_task = ray.get(ray.remote(lambda: dict(os.environ)).remote())
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    listeners = [c.laddr.ip for p in family if p.is_running() for c in p.net_connections() if c.status == "LISTEN"]
    during = dict(os.environ)
print(json.dumps([before, during, dict(os.environ), in_task, listeners]))
"""

LASTING = """
from kvcluster._ray.private_ray.local import LocalRay
LocalRay(lasting=True).start()
"""


@pytest.fixture
def machine():
    with bare_machine() as machine:
        yield machine


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def run_traced(machine, tmp_path, *arguments):
    """Run Python under strace, check every address that it or a descendant connects to, and return its output."""
    if shutil.which("strace") is None:
        pytest.skip("needs strace")
    log = tmp_path / "connects"
    result = machine.python(*arguments, prefix=["strace", "-f", "--seccomp-bpf", "-e", "trace=connect", "-o", log])
    assert result.returncode == 0, result.stderr
    calls = [line for line in log.read_text().splitlines() if "AF_INET" in line]
    assert calls
    assert [line for line in calls if not is_loopback(re.search(r'"([^"]+)"', line)[1])] == []
    assert machine.leftovers() == []
    return result.stdout


def test_the_demo_connects_only_to_loopback_and_leaves_nothing(machine, tmp_path):
    output = run_traced(machine, tmp_path, "-m", "kvcluster", "replay", "--nodes", "2", "--requests", "100", "--json")
    assert json.loads(output)["wrong_blocks"] == 0


def test_even_with_a_dashboard_it_stays_on_loopback_and_changes_no_variable(machine, tmp_path):
    before, during, after, in_task, listeners = json.loads(run_traced(machine, tmp_path, "-c", OBSERVER))
    assert before == during == after
    assert {name: in_task.get(name) for name in machine.environment} == machine.environment
    assert listeners
    assert all(map(is_loopback, listeners))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=lambda number: number.name)
def test_nothing_outlives_the_owner(machine, number):
    with subprocess.Popen([sys.executable, "-c", HOLDER], env=machine.environment, stdout=subprocess.PIPE) as owner:
        assert owner.stdout.readline() == b"up\n"
        assert list(machine.shm.iterdir())
        descendants = psutil.Process(owner.pid).children(recursive=True)
        owner.send_signal(number)
        owner.wait(120)
    wait_for(lambda: not machine.leftovers())
    assert not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in descendants)


@pytest.mark.parametrize("name", ["gcs_server", "raylet"])
def test_a_lasting_ray_ends_with_a_process_that_it_cannot_do_without(machine, name):
    result = machine.python("-c", LASTING)
    assert result.returncode == 0, result.stderr
    (vital,) = [process for process in machine.processes() if process.name() == name]
    vital.kill()
    wait_for(lambda: not machine.leftovers())
