import json
from dataclasses import asdict
from pathlib import Path

import pytest

from kvcluster.worker import KVShape, ParallelLayout, RnnShape
from kvcluster.worker._transfer.routing import Mesh, Route, find_counterparts

CASES = Path(__file__).resolve().parents[4] / "shared" / "spec" / "counterparts.json"


def cases():
    if not CASES.exists():
        return [pytest.param(None, marks=pytest.mark.skip(reason=f"{CASES} is not there"))]
    return [pytest.param(case, id=case["id"]) for case in json.loads(CASES.read_text())["cases"]]


def mesh(side, attention):
    dp_size, dp_rank = (side["dp_size"], side["dp_rank"]) if side["attention_dp"] else (1, 0)
    kv_heads = 1 if attention == "mla" else side["kv_heads"]
    stages = side["layers_per_pp"], side.get("rnn_layers_per_pp", ())
    return Mesh(side["tp"], side["cp"], dp_size, dp_rank, kv_heads, *stages)


@pytest.mark.parametrize("case", cases())
def test_counterpart_case(case):
    own, peer = (mesh(case[side], case["attention"]) for side in ("self", "peer"))
    found = find_counterparts(own, peer, case["self_rank"])
    answers = asdict(found.kv) | {"rnn_ranks": found.rnn.ranks, "rnn_layers": found.rnn.layers}
    answers["counterparts"] = found.ranks
    assert {key: answers[key] for key in case["expect"]} == case["expect"]


def test_counterparts_with_repeated_heads_and_uneven_stages():
    shape = KVShape(num_layers=5, num_kv_heads=2, head_dim=8)
    prefill = ParallelLayout(shape, tp=2, pp=2, layers_per_pp=[3, 2])
    decode = ParallelLayout(shape, tp=4, pp=2, layers_per_pp=[1, 4])
    assert (prefill.shard(1).heads, prefill.shard(1).layers) == (range(1, 2), range(3))
    assert [decode.shard(rank).heads[0] for rank in range(4)] == [0, 0, 1, 1]
    sent, received = prefill.counterparts(1, decode).kv, decode.counterparts(6, prefill).kv
    assert (sent.ranks, sent.layers, sent.peer_dup) == ([2, 6, 3, 7], [1, 2], 2)
    assert (received.recv_from, received.layers, received.dup) == ([1, 3], [2, 2], 2)
    assert [rank for rank in decode.ranks if decode.counterparts(rank, prefill).kv.need_send] == [0, 2, 4, 6]


def test_counterparts_of_a_hybrid_model():
    rnn = RnnShape(num_layers=12, num_heads=4, head_dim=2, d_state=2, d_conv=4, num_groups=2)
    shape = KVShape(num_layers=4, num_kv_heads=2, head_dim=8, rnn=rnn)
    own = ParallelLayout(shape, pp=2, layers_per_pp=[1, 3], rnn_layers_per_pp=[7, 5])
    peer = ParallelLayout(shape, tp=2, pp=3, layers_per_pp=[1, 1, 2], rnn_layers_per_pp=[4, 5, 3])
    found = own.counterparts(0, peer)
    assert (found.kv.ranks, found.rnn.ranks, found.ranks) == ([0, 1], [0, 2, 1, 3], [0, 1, 2, 3])


def test_an_empty_stage_has_no_counterparts_and_is_none():
    shape = KVShape(num_layers=2, num_kv_heads=1, head_dim=8)
    gapped = ParallelLayout(shape, pp=3, layers_per_pp=[1, 0, 1])
    assert gapped.counterparts(1, ParallelLayout(shape)).kv == Route([], [], 0, 0, 0, 1, 1, False, [])
    assert ParallelLayout(shape).counterparts(0, gapped).ranks == [0, 2]
