import json
import os
import shutil
import signal
from collections import OrderedDict

import pytest

from kvcluster._workloads.fleet.chat import generate_chats
from kvcluster._workloads.network import namespace_command
from kvcluster._workloads.processes import wait_for


def lru_hit_rate(requests, capacity_blocks):
    cached, hit_tokens = OrderedDict(), 0
    for request in requests:
        keys = request.keys.tolist()
        hit_tokens += request.block_size * next((n for n, key in enumerate(keys) if key not in cached), len(keys))
        for key in reversed(keys):
            cached[key] = cached.pop(key, None)
        while len(cached) > capacity_blocks:
            cached.popitem(last=False)
    return hit_tokens / sum(request.num_tokens for request in requests)


@pytest.mark.ray
def test_a_trace_on_two_nodes_hits_like_one_lru_cache(command, tmp_path):
    requests = generate_chats(1500, seed=3)
    ids = {}
    with (tmp_path / "trace.jsonl").open("w") as trace:
        for number, request in enumerate(requests):
            hash_ids = [ids.setdefault(key, len(ids)) for key in request.keys.tolist()]
            line = {"timestamp": number, "input_length": 512 * len(hash_ids), "output_length": 1, "hash_ids": hash_ids}
            print(json.dumps(line), file=trace)
    whole_blocks = [request._replace(num_tokens=len(request.keys) * request.block_size) for request in requests]

    sizes = ("--capacity-blocks", 3000, "--block-bytes", 999)
    report = command.json(
        "replay", trace.name, "--nodes", 2, "--policy", "lru", *sizes, "--ranks", 2, "--routing", "sticky"
    )

    assert (report["requests"], report["wrong_blocks"], report["capacity_blocks"]) == (1500, 0, 3000)
    assert report["hit_rate"] == pytest.approx(lru_hit_rate(whole_blocks, 3000), abs=0.01)
    assert report["mapped_bytes"] > 0 and report["streamed_bytes"] > 0
    assert (report["ranks"], report["block_bytes"], report["routing"]) == (2, 1000, "sticky")
    assert 0.5 < report["local_read_share"] < 1
    assert report["copies_per_write"] > 0 and report["moves_per_write"] >= 0
    command.assert_no_process_is_left()


@pytest.mark.ray
def test_chaos_breaks_no_promise(command):
    faults = ["kill-leader", "kill-client", "stop-pool", "replace-node"]
    if os.geteuid() == 0 and namespace_command() and shutil.which("nft"):
        faults += ["partition-leader", "partition-pool"]
    fleet = ("--nodes", 2, "--ranks", 2, "--routing", "random")
    report = command.json("replay", "--chaos", *fleet, *(f"--fault={fault}" for fault in faults))

    assert sorted(fault["kind"] for fault in report["faults"]) == sorted(faults)
    assert [report[name] for name in ("wrong_blocks", "lost_blocks", "revived_blocks", "leaked_bytes")] == [0] * 4
    assert min(report[name] for name in ("witness_blocks", "read_blocks", "elections", "longest_outage_s")) > 0
    assert report["memory"][-1]["leader_bytes"] > 0
    command.assert_no_process_is_left()


@pytest.mark.parametrize(
    ("arguments", "number"),
    [(("replay", "--duration", 600), signal.SIGTERM), (("bench", "--only", "failover", "--quick"), signal.SIGINT)],
)
@pytest.mark.ray
def test_a_signal_leaves_nothing_behind(command, arguments, number):
    with command.start(*arguments) as process:
        arenas = wait_for(command.arenas, "an arena")
        process.send_signal(number)
        stdout, stderr = process.communicate()
    assert (process.returncode, stdout) == (130, "")
    assert "Traceback" not in stderr
    assert not any(arena.exists() for arena in arenas)
    command.assert_no_process_is_left()


def test_a_bad_trace_is_one_line_that_says_where(command, tmp_path):
    (tmp_path / "trace.jsonl").write_text(
        '{"input_length": 512, "hash_ids": [1]}\n{"input_length": 512, "hash_ids": 7}\n'
    )
    done = command.run("replay", tmp_path / "trace.jsonl")
    assert done.returncode == 1
    assert len(done.stderr.splitlines()) == 1 and "line 2" in done.stderr
