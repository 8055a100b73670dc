"""What is taken for a change of an engine's weights."""

import random
from types import SimpleNamespace as Fields

import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")

from kvcluster.integrations._vllm.hooks.weight_changes import ReachableModel, watch_calls  # noqa: E402


def test_any_call_to_the_workers_is_a_change_unless_it_is_known_not_to_be():
    executor, changes = Fields(collective_rpc=lambda *_, **__: "result"), []
    watch_calls(executor, changes.append, lambda: None)
    call = executor.collective_rpc
    assert call("execute_model", args=(None,), non_block=True) == "result"
    call("sleep", kwargs={"level": 1})
    call("discard", args=(("kv_cache",),))
    assert changes == []
    call("sleep", None, (2,))
    call("discard", kwargs={"tags": ("weights",)})
    call(method="an_extensions_method")
    call(len)
    assert changes == ["sleep", "discard", "an_extensions_method", "a function in collective_rpc"]


@pytest.mark.parametrize("is_cpu", [True, False], ids=["as on a CPU", "as on a device"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_an_edit_of_any_element_is_noticed_once(dtype, is_cpu, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", is_cpu)
    model, changes = torch.nn.Linear(97, 131, dtype=dtype), []
    model.load_weights = None
    model.weight.data = torch.randn(97 * 131 + 1, dtype=dtype)[1:].view(97, 131).T
    model.register_buffer("cache", torch.zeros(3), persistent=False)
    watched = ReachableModel(model, changes.append)
    model.cache += 1
    assert watched.check()
    chance = random.Random(0)
    for place in [(0, 0), (130, 96), *((chance.randrange(131), chance.randrange(97)) for _ in range(20))]:
        model.weight.data[place] *= -1
        assert [watched.check(), watched.check()] == [False, True]
    assert len(changes) == 22
