import pytest

from kvcluster import Config, KVClusterError
from kvcluster._ray.actors.placement import MEMORY_LABEL, RayNode, is_selected, place_manager, pool_memory_bytes

HEAD = RayNode("a-head", is_head=True)
CPU = RayNode("b-cpu")
GPU = RayNode("c-gpu", labels={"tier": "gpu", "zone": "1"})


def spread(nodes, num_managers, config=None, failed=()):
    taken = []
    for _ in range(num_managers):
        taken.append(place_manager(nodes, config or Config(), taken, failed))
    return taken


def test_a_node_needs_every_label_of_the_selector():
    assert is_selected(CPU, Config())
    assert is_selected(GPU, Config(node_selector={"tier": "gpu"}))
    assert not is_selected(GPU, Config(node_selector={"tier": "gpu", "zone": "2"}))


def test_a_label_sizes_the_pool():
    assert pool_memory_bytes({}, Config(memory_bytes=8192)) == 8192
    assert pool_memory_bytes({MEMORY_LABEL: "1.5GiB"}, Config(memory_bytes=8192)) == 3 << 29
    for value in ("lots", "0", ""):
        with pytest.raises(KVClusterError, match=MEMORY_LABEL):
            pool_memory_bytes({MEMORY_LABEL: value}, Config())


def test_managers_spread_and_avoid_the_head_where_they_can():
    assert spread([HEAD], 2) == ["a-head", "a-head"]
    assert spread([HEAD, CPU], 2) == ["b-cpu", "a-head"]
    assert spread([HEAD, CPU, GPU], 2) == ["b-cpu", "c-gpu"]
    assert spread([HEAD, CPU, GPU], 1, Config(node_selector={"tier": "gpu"})) == ["c-gpu"]
    assert spread([HEAD, CPU], 2, failed={"b-cpu"}) == ["a-head", "a-head"]


def test_a_manager_moves_only_for_a_better_node():
    assert place_manager([HEAD, CPU, GPU], Config(), [], (), current="c-gpu") == "c-gpu"
    assert place_manager([HEAD, CPU, GPU], Config(), ["b-cpu"], (), current="a-head") == "c-gpu"
