"""Ray's job API, with kvcluster present only in the jobs' runtime_env."""

import json
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

import kvcluster
from tests.ray.support import bare_machine

pytestmark = pytest.mark.ray

WORKER = """
import numpy as np, kvcluster
model = kvcluster.ModelDeployment(model_name="m", dtype="bf16")
cache = kvcluster.Cache(kvcluster.connect(), "job", block_size=4, specs={"kv": 4096}, model=model)
blocks, out = np.full((2, 4096), 7, np.uint8), np.zeros((2, 4096), np.uint8)
assert cache.put([1, 2], blocks).num_stored == 2
assert cache.get([1, 2], out) == 2 and (out == 7).all()
"""

# Runs in a Python without kvcluster. It imports the package by path, which Ray does not hand on to jobs.
SCENARIO = """
import json, os, sys
repository, field, upload = sys.argv[1:]
sys.path.insert(0, repository)
import psutil, ray
from ray.experimental.internal_kv import _internal_kv_list
from ray.job_submission import JobSubmissionClient
import kvcluster
from kvcluster._ray.private_ray.local import LocalRay
from tests.ray.support import serving, wait_for

with LocalRay(dashboard=True) as local:
    os.environ["RAY_AUTH_TOKEN_PATH"] = local.token_path
    client = JobSubmissionClient(local.dashboard_url)

    def job(command, runtime_env):
        job_id = client.submit_job(entrypoint=f"{sys.executable} {command}", runtime_env=runtime_env)
        wait_for(lambda: client.get_job_status(job_id).is_terminal(), 200)
        return client.get_job_status(job_id) == "SUCCEEDED", client.get_job_logs(job_id)

    def with_kvcluster():
        return {"working_dir": upload} if field == "working_dir" else {"py_modules": [upload + "/kvcluster"]}

    def check(command):
        succeeded, logs = job(command, with_kvcluster())
        assert succeeded, logs

    assert "No module named kvcluster" in job("-m kvcluster", {})[1]
    check("-m kvcluster up --memory-bytes 4MiB")
    cluster = kvcluster.attach()
    first = cluster.status()
    check("-m kvcluster up --memory-bytes 4MiB")
    assert cluster.status().leader.pid == first.leader.pid
    check(upload + "/worker.py")

    # Once Ray has deleted a later job's upload, only the actors can be keeping the first one.
    assert job("-c pass", {"working_dir": repository + "/scripts"})[0]
    wait_for(lambda: len(_internal_kv_list("gcs://")) == 1)
    node_id = local.add_node()
    wait_for(lambda: node_id in serving(cluster))
    killed = {first.leader.pid, first.pools[0].pid}
    for pid in killed:
        psutil.Process(pid).kill()

    def survivors():
        managers = [manager for manager in cluster.status().managers if manager.role != "unreachable"]
        return {each.pid for each in (*managers, *serving(cluster).values())} - killed

    wait_for(lambda: len(survivors()) == 4)
    assert kvcluster.connect().get_cache_location_len("", "job", 2, [1, 2], [], 0)[1] == 2
    check("-m kvcluster down")
    actors = [actor for actor in ray.util.list_named_actors(all_namespaces=True) if "kvcluster" in actor["namespace"]]
    print(json.dumps([*actors, *os.listdir(os.environ["KVCLUSTER_SHM_PATH"])]))
"""


def python_without_kvcluster(folder):
    """A virtual environment with links to all of this one's packages but kvcluster."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    [packages] = folder.glob("lib/python*/site-packages")
    entries = {entry.name: entry for source in site.getsitepackages()[::-1] for entry in Path(source).glob("*")}
    for name, entry in entries.items():
        if "kvcluster" not in name:
            (packages / name).symlink_to(entry)
    return folder / "bin" / "python"


@pytest.mark.parametrize("field", ["working_dir", "py_modules"])
def test_a_cluster_outlives_the_job_that_started_it(tmp_path, field):
    package, upload = Path(kvcluster.__file__).parent, tmp_path / "upload"
    shutil.copytree(package, upload / "kvcluster", ignore=shutil.ignore_patterns("*.pyc"))
    (upload / "worker.py").write_text(WORKER)
    python = python_without_kvcluster(tmp_path / "venv")
    with bare_machine() as machine:
        # By default Ray keeps an upload for ten minutes, which would hide that nothing else holds on to it.
        variables = {"RAY_RUNTIME_ENV_TEMPORARY_REFERENCE_EXPIRATION_S": "5"}
        variables |= {f"RAY_RUNTIME_ENV_{field.upper()}_CACHE_SIZE_GB": "0"}
        # Uploading __pycache__ too saves compiling the kernels again.
        variables |= {"RAY_OVERRIDE_RUNTIME_ENV_DEFAULT_EXCLUDES": ""}
        command = [python, "-P", "-c", SCENARIO, Path(__file__).parents[2], field, upload]
        result = subprocess.run(command, env=machine.environment | variables, cwd=machine.home, capture_output=True)
        assert result.returncode == 0, result.stderr.decode()
        assert json.loads(result.stdout.splitlines()[-1]) == []
