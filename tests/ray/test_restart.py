"""The disk tier across the end of a whole Ray: in order, and by SIGKILL."""

import contextlib
import json

import psutil
import pytest

from tests.ray.support import bare_machine, is_running, wait_for

pytestmark = pytest.mark.ray

CLIENT = """
import sys, numpy, kvcluster
stub = kvcluster.connect()
model = kvcluster.ModelDeployment(model_name="m", dtype="bf16")
cache = kvcluster.Cache(stub, "llama", block_size=4, specs={"kv": 4096}, model=model, timeout_s=60)
keys, blocks = numpy.arange(1, 1025), numpy.random.default_rng(0).integers(0, 256, (1024, 4096), numpy.uint8)
out = numpy.zeros_like(blocks)
num_hits = cache.get(keys, out)
assert (out[:num_hits] == blocks[:num_hits]).all()
assert not cache.put(keys, blocks).num_failed
assert stub.remove_cache("", "llama", keys[int(sys.argv[1]) - 1 :]) == kvcluster.ClientErrorCode.ER_OK
print(num_hits)
"""


def output(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def kill_everything(machine):
    # All are stopped first, so that none can react to another's death.
    processes = machine.processes()
    for end in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                end(process)
    wait_for(lambda: not any(is_running(process.pid) for process in processes))


def test_blocks_outlive_down_and_a_killed_ray_until_they_are_purged(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with bare_machine() as machine:

        def up():
            sizes = ("--memory-bytes", "1MiB", "--disk-bytes", "16MiB", "--num-managers", "1")
            return json.loads(output(machine.cli("up", "--disk-path", tmp_path, *sizes, "--json")))

        def read_refill_and_cut_at(key):
            return int(output(machine.python("-c", CLIENT, str(key))))

        def is_all_on_disk():
            (pool,) = json.loads(output(machine.cli("status", "--json")))["pools"]
            return pool["disk_used_bytes"] == pool["used_bytes"]

        (first,) = up()["pools"]
        assert read_refill_and_cut_at(1001) == 0
        output(machine.cli("down"))

        status = up()
        assert [(each["instance_id"], each["num_blocks"]) for each in status["instances"]] == [("llama", 1000)]
        assert read_refill_and_cut_at(701) == 1000
        wait_for(is_all_on_disk)
        kill_everything(machine)

        (last,) = up()["pools"]
        assert last["pool_id"] == first["pool_id"] and last["node_id"] != first["node_id"]
        assert read_refill_and_cut_at(1001) == 700
        assert len(list(machine.shm.iterdir())) == 1
        psutil.Process(last["pid"]).kill()
        output(machine.cli("down", "--purge"))
        assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
        assert not list(machine.shm.iterdir())
