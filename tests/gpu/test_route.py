"""The connector's route between a device and the cluster. Without a GPU, the same code moves CPU tensors."""

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")

from tests.client.test_cache_faults import damage  # noqa: E402
from tests.gpu.deferred import DeferredDevice  # noqa: E402
from tests.gpu.rig import Model, Rank, random_layers  # noqa: E402
from tests.harness import LocalCluster  # noqa: E402


def content(layers):
    return torch.cat([layer.view(torch.uint8).flatten(1) for layer in layers], 1).cpu()


@pytest.fixture(params=[False, True], ids=["", "deterministic"])
def either_mode(request):
    """Trainers that hold an engine turn this on, and torch then indexes by other means."""
    torch.use_deterministic_algorithms(request.param)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("page_bytes", [32768, 16 * 576 * 2, 1001])
def test_loads_and_saves_side_by_side_beside_a_busy_model_move_their_pages_only(
    cluster, device, page_bytes, monkeypatch
):
    # A batch is several pieces, so that both streams have a share.
    monkeypatch.setattr("kvcluster.integrations._vllm.routes.streams.PIECE_BYTES", 128 << 10)
    if device.type == "cpu":
        DeferredDevice(monkeypatch)
    layers, model = random_layers(device, 12, 200, page_bytes), Model(device, 100)
    first, second, one_target, other_target = np.random.default_rng(0).permutation(200)[:160].reshape(4, 40)
    expected = content(layers)
    expected[one_target] = expected[other_target] = expected[first]
    # A batch is a few blocks, so that the pinned memory is used many times.
    with Rank(cluster, layers, staging_bytes=5 * 8 * 12 * page_bytes) as rank:
        rank.begin(saves=[(1, first)])
        assert rank.finish() == 40
        rank.begin(loads=[(1, one_target), (1, other_target)], saves=[(2, second)])
        model.launch()
        assert rank.finish() == 120
        assert torch.equal(content(layers), expected)
        rank.begin(loads=[(2, first)])
        assert rank.finish() == 40
    expected[first] = expected[second]
    assert torch.equal(content(layers), expected)


@pytest.mark.usefixtures("either_mode")
def test_layers_of_any_sizes_and_strides_arrive_whole(cluster, device):
    shared = random_layers(device, 1, 2 * 2 * 30, 3 * 512)[0].view(2, 2, 30, 3 * 512)
    # Keys apart from values, two layers in one allocation, and two of other types.
    layers = [*shared.transpose(1, 2), *random_layers(device, 2, 30, 20 << 10)]
    layers[2:] = layers[2].view(torch.bfloat16), layers[3][:, 256:].view(torch.float8_e4m3fn)
    expected = content(layers)
    expected[[29, 0, 7]] = expected[[3, 28, 1]]
    with Rank(cluster, layers, staging_bytes="1MiB") as rank:
        for jobs in ({"saves": [(1, [3, 28, 1])]}, {"loads": [(1, [29, 0, 7])]}):
            rank.begin(**jobs)
            assert rank.finish() == 3
        rank.begin(loads=[(1, [30])])
        assert rank.finish() == 0
    assert torch.equal(content(layers), expected)


def test_a_transfer_waits_for_the_pass_that_was_launched_before_it(cluster, device):
    layers, model = random_layers(device, 4, 8, 4096), Model(device, 200)
    expected = content(layers)
    expected[1] = expected[2] = 7
    with Rank(cluster, layers, staging_bytes="1MiB") as rank, torch.inference_mode():
        for page, value, jobs in ((1, 7, {"saves": [(1, [1])]}), (2, 9, {"loads": [(1, [2])]})):
            model.launch()
            for layer in layers:
                layer[page].fill_(value)
            rank.begin(**jobs)
            assert rank.finish() == 1
    assert torch.equal(content(layers), expected)


def test_no_byte_of_a_damaged_block_or_of_those_behind_it_reaches_the_device(device, monkeypatch):
    monkeypatch.setattr("kvcluster.integrations._vllm.mover._READ_THREADS", 4)
    layers = random_layers(device, 4, 40, 256 << 10)
    expected = content(layers)
    expected[20:31] = expected[:11]
    with LocalCluster(memory_bytes=32 << 20) as cluster:
        monkeypatch.setenv("KVCLUSTER_SECRET", cluster.run.secret)
        with Rank(cluster, layers, staging_bytes="100MiB") as rank:
            rank.begin(saves=[(1, range(20))])
            assert rank.finish() == 20
            damage(cluster, expected[11].numpy())
            rank.begin(loads=[(1, range(20, 40))])
            assert rank.finish() == 11
    assert torch.equal(content(layers), expected)
