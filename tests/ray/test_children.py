"""A program that only calls `kvcluster.start()`: what it prints, and what its child processes reach."""

import json

import pytest

from tests.ray.support import bare_machine

pytestmark = pytest.mark.ray

BY_NAME = """
import sys, kvcluster
print(kvcluster.connect(timeout_s=60).get_instance_info("", "absent")[0].name, "ray" in sys.modules)
"""

# As on a Ray that kvcluster did not start.
WITHOUT_A_DAEMON = "from kvcluster._ray.private_ray import control; control.folder_of_daemon = lambda _: None" + BY_NAME

WITHOUT_THE_TOKEN = """
import sys, grpc
from ray.core.generated import gcs_service_pb2, gcs_service_pb2_grpc
gcs = gcs_service_pb2_grpc.NodeInfoGcsServiceStub(grpc.insecure_channel(sys.argv[1]))
try:
    gcs.GetClusterId(gcs_service_pb2.GetClusterIdRequest(), timeout=60)
except grpc.RpcError as error:
    print(error.code().name)
"""

DRIVER = """
import io, json, logging, pathlib, subprocess, sys, time, traceback, ray, kvcluster
by_name, without_a_daemon, without_the_token = sys.argv[1:]

def run(*arguments):
    return subprocess.run([sys.executable, "-c", *arguments], capture_output=True, text=True).stdout.strip()

@ray.remote(num_cpus=0)
class Replica:
    def run(self, code):
        print("hello from an actor")
        print("a complaint", file=sys.stderr)
        return run(code)

level = logging.getLogger("ray").level
sys.stdout = sys.stderr = io.StringIO()
sys.excepthook = lambda *error: traceback.print_exception(*error, file=sys.__stderr__)
with kvcluster.start(memory_bytes="4MiB", num_managers=1, metrics_port=0):
    replica = Replica.remote()
    seen = {
        "of an actor": ray.get(replica.run.remote(by_name)),
        "of an actor, without a daemon": ray.get(replica.run.remote(without_a_daemon)),
        "of the driver": run(by_name),
        "without the token": run(without_the_token, ray.get_runtime_context().gcs_address),
        "same level": logging.getLogger("ray").level == level,
    }
    deadline_s = time.monotonic() + 60
    while not all(text in sys.stdout.getvalue() for text in ("hello", "complaint")) and time.monotonic() < deadline_s:
        time.sleep(0.1)
    logs = pathlib.Path(ray._private.worker._global_node.get_logs_dir_path()).glob("worker-*.err")
    seen["logged"] = "".join(log.read_text() for log in logs)
print(json.dumps(seen | {"printed": sys.stdout.getvalue()}), file=sys.__stdout__)
"""


@pytest.fixture(scope="module")
def seen():
    with bare_machine() as machine:
        result = machine.python("-c", DRIVER, BY_NAME, WITHOUT_A_DAEMON, WITHOUT_THE_TOKEN, RAY_AUTH_MODE="disabled")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_children_find_the_cluster_by_name_and_import_ray_only_if_they_must(seen):
    assert seen["of an actor"] == seen["of the driver"] == "ER_SERVICE_INSTANCE_NOT_EXIST False"
    assert seen["of an actor, without a daemon"] == "ER_SERVICE_INSTANCE_NOT_EXIST True"


def test_what_actors_print_reaches_the_driver(seen):
    assert "hello from an actor" in seen["printed"] and seen["same level"]


def test_the_clusters_own_log_stays_in_its_files(seen):
    assert "a complaint" in seen["printed"]
    assert "manager-0 leads" in seen["logged"] and " kvcluster." not in seen["printed"]


def test_the_private_ray_wants_a_token_even_if_the_user_has_turned_those_off(seen):
    assert seen["without the token"] == "UNAUTHENTICATED"
