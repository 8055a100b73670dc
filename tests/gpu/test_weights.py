"""The checks by which the connectors notice an edit of weights that lie on a device."""

import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")

from kvcluster.integrations._transformers import contents  # noqa: E402
from kvcluster.integrations._vllm.hooks.weight_changes import ReachableModel  # noqa: E402


def test_the_reduction_on_a_device_depends_on_every_byte(monkeypatch, device):
    assert contents._can_reduce(device) == (device.type == "cuda")
    monkeypatch.setattr(contents, "_MAX_UNFOLDED_BYTES", 1 << 12)
    generator = torch.Generator().manual_seed(0)
    tensors = [
        torch.randn(size, generator=generator).to(device, torch.bfloat16)[1:]
        for size in (3, 1 << 15, 70_001, 3_000_000)
    ]
    seen = [contents.fingerprint([contents.reduce_on_device(tensors)])]
    assert contents.reduce_on_device(tensors).nbytes < 1 << 16
    for tensor in tensors:
        for edit in (lambda x: x[:1].neg_(), lambda x: x[-2:].copy_(x[-2:].flip(0)), lambda x: x[3::4].neg_()):
            before = tensor.clone()
            edit(tensor)
            if not torch.equal(tensor, before):
                seen.append(contents.fingerprint([contents.reduce_on_device(tensors)]))
    assert len(set(seen)) == len(seen) == 12 and seen[-1] == contents.fingerprint([contents.reduce_on_device(tensors)])


def test_an_edit_of_an_engines_model_in_its_callers_process_is_noticed(device):
    model, changes = torch.nn.Linear(1000, 333).to(device, torch.bfloat16), []
    model.load_weights = lambda: None
    reachable, weight = ReachableModel(model, changes.append), model.weight.data
    assert reachable.check()
    for edit in (lambda: weight[7, 5].add_(1), lambda: weight.copy_(weight.flip(0)), lambda: weight[-1, -1].add_(1)):
        edit()
        assert not reachable.check() and reachable.check()
    assert len(changes) == 3
