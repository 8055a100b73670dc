import csv
import json
import sys

import pytest

from kvcluster._cli import main

EXAMPLE = [([1, 2, 3], 50), ([1, 4], 32), ([1, 2, 3], 48), ([1, 4], 40)]


@pytest.fixture
def optimize(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def optimize(*arguments, records=None):
        example = [
            {"type": "request", "instance_id": "m", "timestamp_ns": 1, "keys": keys, "input_len": num_tokens}
            for keys, num_tokens in EXAMPLE
        ]
        (tmp_path / "trace").write_text("".join(json.dumps(record) + "\n" for record in records or example))
        monkeypatch.setattr(sys, "argv", ["kvcluster", "optimize", "trace", *arguments])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return (exit_info.value.code or 0, *capsys.readouterr())

    return optimize


@pytest.mark.parametrize(("policy", "hit_tokens"), [("lru", 64), ("adaptive", 64), ("belady", 80)])
def test_one_point_has_a_hit_rate(optimize, policy, hit_tokens):
    code, output, errors = optimize("--policy", policy, "--capacity-blocks", "3", "--json")
    report = json.loads(output)
    assert (code, errors, report["hit_rate"], report["ceiling"]) == (0, "", hit_tokens / 170, 96 / 170)
    assert [(t["percent_of_ceiling"], t["capacity_blocks"]) for t in report["targets"]] == [(90, 4), (95, 4), (99, 4)]


def test_table_csv_and_plot(optimize, tmp_path):
    code, output, _ = optimize("--bytes-per-token", "64KiB", "--csv", "points.csv", "--plot", "curve.png")
    assert code == 0
    assert ["3", "3", "MiB", "0.3765", "0.3765", "0.4706"] in [line.split() for line in output.splitlines()]
    assert ["99%", "4", "4", "MiB", "0.5647"] in [line.split() for line in output.splitlines()]
    rows = list(csv.DictReader((tmp_path / "points.csv").read_text().splitlines()))
    assert rows[0] == {"policy": "lru", "capacity_blocks": "1", "capacity_bytes": "1048576", "hit_rate": str(48 / 170)}
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def test_capacities_in_bytes_use_the_models_size(optimize, tmp_path):
    model = {"num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 4, "dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(model))
    _, output, _ = optimize("--model-config", "config.json", "--capacity-bytes", "3.5KiB", "--policy=LRU", "--csv=-")
    assert output.splitlines()[1] == f"lru,3,3072,{64 / 170}"


def test_a_recurrent_model_hits_only_where_its_state_was_saved(optimize, tmp_path):
    model = {"num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 4, "dtype": "bfloat16", "hidden_size": 8}
    (tmp_path / "config.json").write_text(json.dumps(model | {"full_attn_idxs": [1], "conv_L_cache": 3}))
    _, output, _ = optimize("--model-config", "config.json", "--json", "--plot", "curve.png")
    report = json.loads(output)
    # The second request shares a block with the first, but no state lies there until it has saved one.
    assert (report["block_bytes"], report["end_bytes"], report["ceiling"]) == (512, 32, 80 / 170)
    assert all(point["hit_rate"] <= report["ceiling"] for point in report["points"])
    assert "up to 32 B each" in optimize("--model-config", "config.json")[1]


@pytest.mark.parametrize(
    ("arguments", "policy"), [([], "adaptive"), (["--policy", "lru", "--policy", "belady"], "lru")]
)
def test_the_advice_is_for_the_default_policy_unless_that_is_left_out(optimize, arguments, policy):
    assert {target["policy"] for target in json.loads(optimize("--json", *arguments)[1])["targets"]} == {policy}
    assert ["OF", "CEILING", "BLOCKS", policy.upper()] in [
        line.split() for line in optimize(*arguments)[1].splitlines()
    ]


def test_a_fleet_is_shown_with_and_without_the_cluster(optimize):
    arguments = ["--replicas", "3", "--own-cache-tokens", "1,000", "--capacity-blocks", "4"]
    fleet = json.loads(optimize(*arguments, "--json")[1])["fleet"]
    computed = {(point["capacity_blocks"], point["routing"]): round(point["computed_share"] * 170) for point in fleet}
    assert (len(computed), computed[0, "round-robin"], computed[4, "round-robin"]) == (6, 154, 74)
    table = optimize(*arguments, "--routing", "Round-Robin")[1].split("\n\n")[-1].splitlines()
    assert [line.split()[:5] for line in table[1:]] == [
        ["0", "round-robin", "0.0941", "0.0000", "0.9059"],
        ["4", "round-robin", "0.0941", "0.4706", "0.4353"],
    ]


def test_replicas_serve_one_instance(optimize):
    records = [
        {"type": "request", "instance_id": name, "timestamp_ns": 1, "keys": [1], "input_len": 16} for name in "ab"
    ]
    arguments = ["--replicas", "2", "--own-cache-tokens", "64", "--block-size", "16"]
    assert "choose with --instance from ['a', 'b']" in optimize(*arguments, records=records)[2]
    assert optimize(*arguments, "--instance", "b", records=records)[0] == 0


def test_biases_are_reported(optimize):
    query = {"version": 1, "source": "m", "type": "GetCacheLocation", "keys": [1], "block_size": 16, "num_tokens": 0}
    code, output, errors = optimize("--json", records=[query, {"type": "EventsDropped", "num_events": 3}])
    report = json.loads(output)
    assert (code, report["unknown_lengths"], report["dropped_events"], report["ceiling"]) == (0, 1, 3, 0)
    assert "unknown length" in errors
    assert "3 events were dropped" in errors


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--policy", "fifo"], "unknown policy 'fifo'"),
        (["--capacity-blocks", "-1"], "--capacity-blocks"),
        (["--capacity-bytes", "1GiB"], "bytes per token"),
        (["--capacity-bytes", "500", "--bytes-per-token", "1"], "add a unit"),
        (["--capacity-bytes", "1MiB", "--bytes-per-token", "1MiB"], "less than one block"),
        (["--bytes-per-token", "0"], "at least 1"),
        (["--bytes-per-token", "lots"], "not a size"),
        (["--model-config", "missing.json"], "cannot read"),
        (["--instance", "other"], "no instance 'other', only ['m']"),
        (["--block-size", "64"], "line 1"),
        (["--replicas", "2"], "needs --own-cache-tokens"),
        (["--routing", "sticky"], "need --replicas"),
        (["--replicas", "2", "--own-cache-tokens", "5"], "less than a block"),
        (["--replicas", "2", "--own-cache-tokens", "-64"], "--own-cache-tokens"),
        (["--replicas", "2", "--own-cache-tokens", "4GiB"], "--own-cache-tokens"),
        (["--replicas", "2", "--own-cache-tokens", "64", "--routing", "best"], "unknown routing 'best'"),
        (["--replicas", "2", "--own-cache-tokens", "64", "--csv", "-"], "nothing of the replicas"),
        (["--csv", "trace"], "overwritten"),
        (["--csv", "missing/points.csv"], "no such folder"),
        (["--plot", "curve.txt"], ".png"),
    ],
)
def test_mistakes_get_one_line(optimize, arguments, cause):
    code, output, errors = optimize(*arguments)
    assert code != 0
    assert (output, len(errors.splitlines())) == ("", 1)
    assert cause in errors
