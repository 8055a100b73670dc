"""Whatever changes a model must neither be served another's KV, nor leave its own to another."""

import functools
import threading
from typing import ClassVar

import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")
transformers = pytest.importorskip("transformers", reason="needs the transformers extra")

from torch.nn.modules import module as every_module  # noqa: E402
from transformers.models.llama import modeling_llama  # noqa: E402

from kvcluster.integrations._transformers import contents  # noqa: E402
from kvcluster.integrations._transformers.config import PAIRINGS  # noqa: E402
from kvcluster.integrations._transformers.survey import Survey  # noqa: E402
from tests.harness import LocalCluster  # noqa: E402
from tests.integrations.transformers.rig import (  # noqa: E402
    GREEDY,
    WITH_LOGITS,
    assert_same_output,
    before_each_step,
    make_model,
    prompt,
)
from tests.integrations.transformers.test_generate import first_step, wrap  # noqa: E402


class Steering:
    offset = 0.0


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster() as cluster:
        yield cluster


class Adapter(torch.nn.Module):
    """Switches as PEFT's layers do."""

    adapter_layer_names: ClassVar = ("extra",)

    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, torch.nn.Linear(base.in_features, base.out_features)
        self._disable_adapters, self.scaling = False, {"default": 1.0}

    def set_scale(self, scale):
        self.scaling["default"] = scale

    def forward(self, hidden):
        added = 0 if self._disable_adapters else self.extra(hidden) * self.scaling["default"]
        return self.base(hidden) + added + Steering.offset


def adapted_model():
    model = make_model()
    attention = model.model.layers[1].self_attn
    attention.v_proj = Adapter(attention.v_proj)
    return model.eval()


def adapter_of(model):
    return model.model.layers[1].self_attn.v_proj


def mlp_of(model):
    return model.model.layers[0].mlp


def in_inference_mode(model, _):
    with torch.inference_mode():
        mlp_of(model).up_proj.weight.neg_()


def swap_rows(model, _):
    rows = model.model.layers[0].self_attn.k_proj.weight.detach().numpy()
    rows[[0, 1]] = rows[[1, 0]]


# A key can cover these.
EDITS = {
    "data": lambda model, _: mlp_of(model).up_proj.weight.data.mul_(2),
    "inference mode": in_inference_mode,
    "numpy": swap_rows,
    "frequencies": lambda model, _: model.model.rotary_emb.inv_freq.data.mul_(3),
    "attribute": lambda model, _: setattr(model.model.layers[0].self_attn, "scaling", 2.0),
    "config": lambda model, _: setattr(model.config, "rms_norm_eps", 0.5),
    "module": lambda model, _: setattr(mlp_of(model), "act_fn", torch.nn.Tanh().eval()),
    "adapter off": lambda model, _: setattr(adapter_of(model), "_disable_adapters", True),
    "adapter scale": lambda model, _: adapter_of(model).set_scale(3.0),
    "global of a module's own code": lambda _, patch: patch.setattr(Steering, "offset", 1.0),
}


def only_in_long_steps(module, arguments, output):
    return output * 3 if output.shape[1] > 4 else None


def add_hook(patch, register, hook):
    handle = register(hook)
    table = handle.hooks_dict_ref()
    patch.setitem(table, handle.id, table.pop(handle.id))


def doubled(function):
    return functools.wraps(function)(lambda *arguments, **keywords: 2 * function(*arguments, **keywords))


# No key can cover these.
PATCHES = {
    "hook": lambda model, patch: add_hook(patch, mlp_of(model).register_forward_hook, only_in_long_steps),
    "pre-hook": lambda model, patch: add_hook(patch, mlp_of(model).register_forward_pre_hook, lambda _, x: 2 * x[0]),
    "global hook": lambda model, patch: add_hook(
        patch, every_module.register_module_forward_hook, lambda m, _, out: 2 * out if m is mlp_of(model) else None
    ),
    "global pre-hook": lambda model, patch: add_hook(
        patch, every_module.register_module_forward_pre_hook, lambda m, x: 2 * x[0] if m is mlp_of(model) else None
    ),
    "forward": lambda model, patch: patch.setattr(mlp_of(model), "forward", doubled(mlp_of(model).forward)),
    "forward of a class": lambda model, patch: patch.setattr(
        modeling_llama.LlamaMLP, "forward", doubled(modeling_llama.LlamaMLP.forward)
    ),
    "object with hidden state": lambda model, patch: patch.setattr(adapter_of(model), "x", threading.local(), False),
    "function": lambda _, patch: patch.setattr(modeling_llama, "rotate_half", doubled(modeling_llama.rotate_half)),
}


@pytest.mark.parametrize("name", EDITS | PATCHES)
def test_a_changed_model_and_an_untouched_one_share_nothing(cluster, name):
    with wrap(adapted_model(), cluster.stub) as changed, wrap(adapted_model(), cluster.stub) as untouched:
        assert untouched.prefill(prompt(13), salt=name) and first_step(changed, prompt(13), salt=name) == 1
        with pytest.MonkeyPatch.context() as patch:
            (EDITS | PATCHES)[name](changed.model, patch)
            assert [first_step(changed, prompt(13), salt=name) for _ in range(2)] == [13, 1 if name in EDITS else 13]
            changed.generate(prompt(13, seed=1), salt=name, **GREEDY)
            changed.conversation(salt=name).generate(prompt(13, seed=2), **GREEDY)
            assert changed.prefill(prompt(13, seed=3), salt=name)
        assert [first_step(untouched, prompt(13, seed), salt=name) for seed in range(4)] == [1, 13, 13, 13]
        if name in PATCHES:
            assert first_step(changed, prompt(13), salt=name) == 1


@pytest.mark.parametrize("name", ["data", "adapter off", "hook"])
def test_a_conversation_keeps_no_kv_across_a_change(name):
    model = adapted_model()
    chat = wrap(model).conversation()

    def check_a_turn():
        before = chat.tokens
        expected = model.generate(torch.tensor([before]), **WITH_LOGITS)
        expected.sequences = expected.sequences[:, len(before) :]
        assert_same_output(chat.generate(**WITH_LOGITS), expected)

    chat.generate(prompt(9), **GREEDY)
    with pytest.MonkeyPatch.context() as patch:
        (EDITS | PATCHES)[name](model, patch)
        check_a_turn()
    check_a_turn()


def switches(model):
    """Pairs of a change and its undoing."""
    adapter, mlp, handles = adapter_of(model), mlp_of(model), []
    weight, data = mlp.up_proj.weight, mlp.up_proj.weight.data
    return {
        "adapter": [functools.partial(setattr, adapter, "_disable_adapters", value) for value in (True, False)],
        "scale": [functools.partial(adapter.set_scale, value) for value in (2.0, 1.0)],
        "hook": [lambda: handles.append(mlp.register_forward_hook(only_in_long_steps)), lambda: handles.pop().remove()],
        "forward": [lambda: setattr(mlp, "forward", doubled(mlp.forward)), lambda: delattr(mlp, "forward")],
        "training": [mlp.train, mlp.eval],
        "data": [functools.partial(setattr, weight, "data", value) for value in (2 * data, data)],
    }


@pytest.mark.parametrize("way", ["generate", "conversation"])
@pytest.mark.parametrize("name", ["adapter", "scale", "hook", "forward", "training", "data"])
def test_a_change_that_is_undone_a_step_later_keeps_the_call_from_storing(name, way):
    cached = wrap(adapted_model())
    steps = switches(cached.model)[name]

    def switch(_, scores):
        if steps:
            steps.pop(0)()
        return scores

    (cached if way == "generate" else cached.conversation()).generate(prompt(9), logits_processor=[switch], **GREEDY)
    assert not steps and cached.tree.peek(prompt(9)[0]) == []
    assert [first_step(cached, prompt(9)) for _ in range(2)] == [9, 1]


@pytest.mark.parametrize("name", ["adapter", "scale", "hook"])
def test_so_does_one_that_another_thread_makes_and_undoes_within_a_step(name):
    cached = wrap(adapted_model())

    def switch_twice(_):
        for step in switches(cached.model)[name]:
            (thread := threading.Thread(target=step)).start()
            thread.join()

    with before_each_step(cached.model, switch_twice):
        cached.prefill(prompt(9))
    assert cached.tree.peek(prompt(9)[0]) == []


def test_a_model_that_changes_by_itself_does_not_take_an_instance_for_every_call():
    cached = wrap(make_model())
    attention, instance_ids = cached.model.model.layers[0].self_attn, set()
    attention.num_steps = 0
    with before_each_step(cached.model, lambda _: setattr(attention, "num_steps", attention.num_steps + 1)):
        for _ in range(8):
            cached.generate(prompt(9), **GREEDY)
            instance_ids.add(cached._binding.latest.instance_id)
    assert len(instance_ids) == 3
    assert [first_step(cached, prompt(9)) for _ in range(3)] == [9, 9, 1]


def test_what_transformers_and_torch_put_on_a_model_by_themselves_changes_nothing():
    cached = wrap(model := make_model())
    cached.prefill(prompt(9))
    model(prompt(3), output_hidden_states=True)
    model.enable_input_require_grads()
    mlp_of(model).forward = torch.compile(mlp_of(model).forward, backend="eager")
    with torch.compiler.set_stance("force_eager"):
        assert first_step(cached, prompt(9)) == 1


def test_named_weights_are_checked_too():
    cached = wrap(model := make_model(), weights_version="1")
    EDITS["data"](model, None)
    with pytest.raises(ValueError, match="new weights_version"):
        cached.generate(prompt(4), **GREEDY)


@pytest.mark.parametrize("family", [*sorted(PAIRINGS), "gpt2", "bloom", "opt"])
def test_a_published_model_is_described_alike_before_and_after_it_has_run(family):
    before, model = Survey(make_model(family)), make_model(family)
    with torch.no_grad():
        model(prompt(5))
    assert before.bypass_reason is None and Survey(model).description == before.description


def test_the_fingerprint_does_not_depend_on_the_number_of_threads(monkeypatch):
    monkeypatch.setattr(contents, "_PIECE_BYTES", 64)
    monkeypatch.setattr(contents, "_MIN_BYTES_PER_THREAD", 64)
    tensors, found = [torch.arange(100.0).view(10, 10).t(), torch.tensor(1.0), torch.zeros(0), torch.arange(77)], set()
    for num_threads in (1, 2, 5):
        monkeypatch.setattr(torch, "get_num_threads", lambda num_threads=num_threads: num_threads)
        found.add(contents.fingerprint(tensors))
    assert len(found) == 1
