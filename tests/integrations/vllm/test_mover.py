"""A worker's half against a real cluster. The staged route is the one that devices take, here on the CPU."""

import contextlib
import itertools
import threading
from types import SimpleNamespace as Fields
from unittest import mock

import numpy as np
import pytest

from kvcluster import Cache
from kvcluster._client.transfer.deadline import timeout_for
from tests.client.test_cache_faults import damage
from tests.harness import LocalCluster, wait_until
from tests.integrations.vllm.fakes import make_config

torch = pytest.importorskip("torch", reason="needs the torch extra")

from kvcluster.integrations._vllm import mover as mover_module  # noqa: E402
from kvcluster.integrations._vllm.identity import Shard, identify  # noqa: E402
from kvcluster.integrations._vllm.jobs import NO_PAGE, Job, Step, num_blocks_before_window  # noqa: E402
from kvcluster.integrations._vllm.mover import Loaded, Mover  # noqa: E402
from kvcluster.integrations._vllm.pages import Pages  # noqa: E402
from kvcluster.integrations._vllm.routes.staged import Staged  # noqa: E402
from kvcluster.integrations._vllm.settings import Settings  # noqa: E402

LAYER_BYTES = 2 * 4 * 64 * 2
both_routes = pytest.mark.parametrize("is_staged", [False, True])
names = itertools.count()


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster() as cluster, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KVCLUSTER_SECRET", cluster.run.secret)
        yield cluster


def make_layers(order="LBHNC", num_pages=8, dtype=torch.bfloat16, is_one_allocation=True):
    """Three layers of random bytes, [pages, heads, tokens, content], with their axes in memory in this order."""
    sizes = {"L": 3, "B": num_pages, "H": 2, "N": 4, "C": 128}
    with torch.inference_mode():
        memory = torch.randint(1, 256, [sizes[axis] for axis in order], dtype=torch.uint8).view(dtype)
        layers = memory.permute([order.index(axis) for axis in "LBHNC"])
        return {f"layer{index}": layer if is_one_allocation else layer.clone() for index, layer in enumerate(layers)}


def content(layers, pages):
    return torch.stack([layer.view(torch.uint8)[pages] for layer in layers.values()])


class Worker:
    """It also makes the scheduler's calls. A load's rows come in pieces of two blocks."""

    def __init__(self, cluster, name, layers, is_staged, pages_per_block=1, makes_puts=False, **settings):
        settings = Settings(**{"address": cluster.addresses[0], "transfer_timeout_s": 60} | settings)
        pages = Pages(layers, dict.fromkeys(layers, LAYER_BYTES))
        self.mover = Mover(settings, {Shard(0): pages}, {"test": name}, is_staged)
        self.identity = identify(make_config(), "default", 4, [pages_per_block], {(0, 0): self.mover.rank})
        self.mover.begin_step(Step([], [], self.identity, True, 0))
        self.cache, self.makes_puts = self.identity.open(cluster.stub, moves_blocks=False), makes_puts
        self.num_passes, self.plans = 0, {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.mover.close()

    def plan(self, is_load, pages, start=0, is_idle=False):
        keys = np.arange(1, 1 + start + len(pages))
        table = np.array(pages).reshape(len(pages), -1)
        job = Job(next(names), "request", keys, start, [table], may_end_early=NO_PAGE not in table)
        self.num_passes += not is_idle
        step = Step([], [], None, is_idle, self.num_passes)
        if is_load:
            offsets = range(start + num_blocks_before_window(job.pages[0]), len(keys), 2)
            job = job._replace(found=tuple(self.cache.find(keys[: offset + 2], offset) for offset in offsets))
        elif not self.makes_puts:
            step.plans[job.number] = self.plans[job.number] = self.cache.begin_put(keys, start)
            job = job._replace(write_number=job.number)
        (step.loads if is_load else step.saves).append(job)
        return step

    def submit(self, *arguments, **options):
        self.mover.begin_step(step := self.plan(*arguments, **options))
        self.mover.end_step(step)

    def result(self):
        wait_until(lambda: self.mover._ended)
        loaded, (outcome,) = self.mover.collect(), self.mover.take_outcomes()
        if (plan := self.plans.pop(outcome.job_number, None)) is not None:
            assert self.cache.finish_put(plan, outcome.receipts).num_stored == outcome.num_moved
        return outcome[1:3], loaded

    def save(self, pages, start=0):
        self.submit(False, pages, start)
        return self.result()[0]

    def load(self, pages, start=0):
        self.submit(True, pages, start)
        return self.result()


@both_routes
@pytest.mark.parametrize("makes_puts", [False, True])
@pytest.mark.parametrize("order", ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_pages_arrive_whole_in_every_layout_and_touch_nothing_else(cluster, order, makes_puts, is_staged):
    name, source = next(names), make_layers(order, dtype=torch.float8_e4m3fn)
    target = make_layers(order, 11, torch.float8_e4m3fn, is_one_allocation=False)
    expected = content(target, list(range(11)))
    expected[:, [9, 2, 4]] = content(source, [1, 7, 3])
    # The other route reads, and one block is a whole batch.
    with (
        Worker(cluster, name, source, is_staged, makes_puts=makes_puts) as saver,
        Worker(cluster, name, target, not is_staged, staging_bytes=1000) as loader,
    ):
        assert saver.save([5, 1, 7, 3]) == (4, 0)
        assert saver.save([5, 1, 7, 3]) == (0, 0)
        assert loader.load([9, 2, 4], start=1) == ((3, 0), Loaded({"request"}))
    assert torch.equal(content(target, list(range(11))), expected)


def test_layers_in_one_allocation_are_one_view_and_layouts_are_told_apart():
    pages = [Pages(layers, dict.fromkeys(layers, LAYER_BYTES)) for layers in (make_layers(), make_layers("LBNHC"))]
    assert [list(stack.shape) for stack in pages[0].stacks] == [[8, 3, LAYER_BYTES // 8]]
    assert pages[0].layout != pages[1].layout


def test_a_page_may_be_several_of_a_kernels_rows_but_not_part_of_one():
    layers = make_layers()
    (stack,) = Pages(layers, dict.fromkeys(layers, 2 * LAYER_BYTES)).stacks
    assert torch.equal(stack[1].view(torch.uint8), content(layers, [2, 3]).flatten(1))
    with pytest.raises(ValueError, match=r"layer0.*is not blocks of 512 bytes"):
        Pages(layers, dict.fromkeys(layers, LAYER_BYTES // 2))
    with pytest.raises(ValueError, match="state is not a tensor"):
        Pages({"state": list(layers.values())}, {"state": LAYER_BYTES})


@both_routes
def test_one_write_has_every_cache_group_and_a_device_takes_it_in_pieces(cluster, is_staged, monkeypatch):
    monkeypatch.setattr("kvcluster.integrations._vllm.routes.streams.PIECE_BYTES", 2 * 3 * LAYER_BYTES)
    # Pages of three bytes leave the next group's share of the buffer unaligned.
    groups = [{"odd": torch.randint(1, 256, (12, 3), dtype=torch.uint8)}, make_layers(num_pages=12)]
    pages = [Pages(layers, {name: layer[0].nbytes for name, layer in layers.items()}) for layers in groups]
    shards = {Shard(group): each for group, each in enumerate(pages)}
    mover = Mover(Settings(address=cluster.addresses[0], transfer_timeout_s=60), shards, {"": next(names)}, is_staged)
    identity = identify(make_config(), "default", 4, [1, 1], {(0, 0): mover.rank})
    source, target = np.arange(1, 6), np.arange(6, 11)
    save, load = (Job(0, "request", source, 0, [table[:, None]] * 2) for table in (source, target))
    cache = identity.open(cluster.stub, moves_blocks=False)
    plan = cache.begin_put(source)

    def run(step):
        mover.begin_step(step)
        mover.end_step(step)
        wait_until(lambda: not mover._num_open)
        mover.collect()
        return mover.take_outcomes()[0]

    with contextlib.closing(mover):
        (receipt,) = run(Step([], [save._replace(write_number=0)], identity, False, 1, plans={0: plan})).receipts
        cache.finish_put(plan, [receipt])
        run(Step([load._replace(found=(cache.find(source),))], [], None, False, 2))
    assert all(torch.equal(content(layers, source), content(layers, target)) for layers in groups)


def test_a_load_that_fails_on_the_device_is_reported_only_once_its_streams_are_done(cluster):
    calls = mock.MagicMock()
    calls.scatter.side_effect = RuntimeError("out of memory")
    calls.make_fences.return_value = [calls.fence]
    with Worker(cluster, next(names), make_layers(), True) as worker:
        worker.save([1])
        with (
            mock.patch.object(torch.Tensor, "index_copy_", calls.scatter),
            mock.patch("kvcluster.integrations._vllm.routes.streams.Streams.make_fences", calls.make_fences),
        ):
            assert worker.load([2])[0] == (0, 1)
    assert [name for name, *_ in calls.mock_calls] == ["scatter", "make_fences", "fence.synchronize"]


@both_routes
def test_pages_outside_the_window_are_neither_needed_nor_written(cluster, is_staged):
    layers = make_layers(num_pages=10)
    expected = content(layers, list(range(10)))
    expected[:, [7, 8, 9]] = expected[:, [2, 3, 4]]
    with Worker(cluster, next(names), layers, is_staged, pages_per_block=2) as worker:
        worker.save([[1, 2], [3, 4]], start=1)
        assert worker.load([[NO_PAGE, NO_PAGE], [NO_PAGE, 7], [8, 9]])[0] == (3, 0)
        assert torch.equal(content(layers, list(range(10))), expected)
        # Without the end of the window, the blocks before it are of no use.
        assert worker.load([[NO_PAGE, 7], [8, 9], [5, 6]], start=1) == ((0, 3), Loaded({"request"}, {"request"}))


@both_routes
def test_a_load_reports_its_pages_from_the_first_bad_one_and_leaves_no_bad_bytes(cluster, is_staged):
    layers = make_layers()
    with Worker(cluster, next(names), layers, is_staged) as worker:
        worker.save([1, 2, 3])
        damage(cluster, content(layers, 2).numpy().ravel())
        before = content(layers, [5, 6])
        assert worker.load([4, 5, 6]) == ((1, 2), Loaded({"request"}, set(), {5, 6}))
    assert torch.equal(content(layers, [5, 6]), before if is_staged else torch.zeros_like(before))


def test_a_step_does_not_wait_for_transfers_and_a_job_that_raises_is_reported(cluster):
    may_go_on = threading.Event()

    def hang_and_fail(*_):
        may_go_on.wait()
        raise RuntimeError("out of memory")

    with Worker(cluster, next(names), make_layers(), False) as worker:
        with mock.patch.object(worker.mover, "_open", hang_and_fail):
            worker.submit(True, [1, 2], is_idle=True)
            assert worker.mover.collect() == Loaded()
            may_go_on.set()
            assert worker.result() == ((0, 2), Loaded({"request"}, set(), {1, 2}))
        assert worker.save([1]) == (1, 0)


@pytest.mark.parametrize("fate", ["raises", "never ends", "never begins"])
def test_nothing_is_saved_from_a_pass_that_fails_or_from_any_later_one(cluster, caplog, fate):
    with Worker(cluster, next(names), make_layers(), False) as worker:
        assert worker.save([1]) == (1, 0)
        failing = worker.plan(False, [2], start=1)
        if fate != "never begins":
            worker.mover.begin_step(failing)
        if fate == "raises":
            worker.mover.end_step(failing, has_raised=True)
        worker.submit(False, [2, 3], start=1, is_idle=True)
        worker.submit(False, [2, 3, 4], start=1)
        worker.mover.collect()
        num_failed = [2, 3] if fate == "never begins" else [1, 2, 3]
        assert [outcome[1:3] for outcome in worker.mover.take_outcomes()] == [(0, count) for count in num_failed]
        assert worker.load([5, 6])[0] == (1, 1)
    assert caplog.text.count("saves no more") == 1


def test_a_thread_selects_its_ranks_device_before_it_enters_a_stream(cluster):
    calls = mock.MagicMock()
    with (
        mock.patch.multiple(torch.cpu, set_device=calls.set_device, stream=calls.stream),
        Worker(cluster, next(names), make_layers(), True) as worker,
    ):
        assert worker.save([1]) == worker.load([2])[0] == (1, 0)
    assert [name for name, *_ in calls.method_calls] == ["set_device", "stream"] * 2
    calls.set_device.assert_called_with(torch.device("cpu"))


def test_a_job_that_has_waited_too_long_is_not_begun(cluster):
    with Worker(cluster, next(names), make_layers(), False, transfer_timeout_s=1e-9) as worker:
        assert worker.save([1, 2]) == (0, 2)
        assert worker.mover._cache is None


@pytest.mark.parametrize(("batch_s", "is_begun"), [(0.5, True), (4.0, False)])
def test_a_job_waits_behind_one_that_moves_at_full_speed_however_long_that_takes(cluster, batch_s, is_begun):
    """On the mover's clock, a block stands for 1 GiB in half a second, or for 128 MiB in four."""
    clock, may_go_on, write = Fields(now_s=0.0), threading.Event(), Cache.write

    def write_slowly(*arguments):
        may_go_on.wait()
        clock.now_s += batch_s
        return write(*arguments)

    scale = (1 << 30 if is_begun else 128 << 20) // (3 * LAYER_BYTES)
    with (
        Worker(
            cluster, next(names), make_layers(num_pages=41), False, staging_bytes=1000, transfer_timeout_s=5
        ) as worker,
        mock.patch.object(Cache, "write", write_slowly),
        mock.patch.object(mover_module, "time", Fields(monotonic=lambda: clock.now_s)),
        mock.patch.object(mover_module, "timeout_for", lambda size, timeout_s: timeout_for(scale * size, timeout_s)),
    ):
        worker.submit(False, list(range(40)))
        worker.submit(False, [40], start=40)
        may_go_on.set()
        wait_until(lambda: not worker.mover._num_open)
    worker.mover.collect()
    assert [outcome.num_moved for outcome in worker.mover.take_outcomes()] == [40, is_begun]


def test_blocks_that_the_leader_does_not_want_stay_on_the_device(cluster):
    with Worker(cluster, next(names), make_layers(), True) as worker:
        assert worker.save([1, 2], start=0) == worker.save([5, 6], start=4) == (2, 0)
        with mock.patch.object(Staged, "_begin", autospec=True, side_effect=Staged._begin) as begin:
            assert worker.save([1, 2, 3, 4, 5, 6, 7]) == (3, 0)
        assert [call.args[1][0][1].ravel().tolist() for call in begin.call_args_list] == [[3, 4], [7]]


def test_a_load_with_no_keys_fails_its_request(cluster):
    with Worker(cluster, next(names), make_layers(), False) as worker:
        worker.mover.begin_step(Step([Job(0, "request", np.empty(0, np.int64), 0, [])], [], None, True, 0))
        assert worker.result() == ((0, 0), Loaded({"request"}, {"request"}))
