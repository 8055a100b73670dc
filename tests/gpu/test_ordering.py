"""The staged route on streams that put its work off: its order, what overlaps, and how often it launches."""

import contextlib
import mmap
from collections import Counter

import numpy as np
import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")

from kvcluster.integrations._vllm.jobs import NO_PAGE  # noqa: E402
from kvcluster.integrations._vllm.routes import streams  # noqa: E402
from kvcluster.integrations._vllm.routes.ring import Ring  # noqa: E402
from kvcluster.integrations._vllm.routes.staged import Staged  # noqa: E402
from kvcluster.integrations._vllm.routes.streams import make_fence  # noqa: E402
from tests.gpu.deferred import DeferredDevice, Launch  # noqa: E402
from tests.gpu.rig import HEAD_BYTES, SHAPES, pages_of, split_heads  # noqa: E402

CPU = torch.device("cpu")
MIB = 1 << 20
NUM_PAGES = 24
SEEDS = range(40)


class Scenario:
    """Random jobs of two specs, each behind a pass that writes its pages. `_expected` is the model of the pages."""

    def __init__(self, monkeypatch, seed, ignored_wait=()):
        self._rng = rng = np.random.default_rng(seed)
        monkeypatch.setattr(streams, "PIECE_BYTES", int(rng.choice([256, 1024])))
        monkeypatch.setattr(streams, "_MAX_ROWS", int(rng.choice([5, 1000])))
        self._device = DeferredDevice(monkeypatch, seed, ignored_wait)
        self.route = Staged(CPU, int(rng.choice([100, 6000, 20000])))
        # One allocation with gaps, so that a broken route can write only to the test's own memory.
        self._expected = rng.integers(0, 256, (4, NUM_PAGES, 320), np.uint8)
        self._memory = torch.from_numpy(self._expected.copy())
        self._specs = [np.s_[:3, :, :256], np.s_[:2, :, 256 : 256 + int(rng.choice([32, 12]))]]
        self._pages = [pages_of(list(self._memory[spec])) for spec in self._specs]

    def run(self):
        for _ in range(6):
            table = self._rng.permutation(NUM_PAGES)[:20].reshape(-1, self._rng.choice([1, 2]))
            self._launch_pass()
            table[self._rng.random(table.shape) < 0.1] = NO_PAGE
            stops = np.unique(self._rng.integers(1, len(table), 6))
            (self._load if self._rng.integers(2) else self._save)(np.split(table, stops), make_fence(CPU))
            self.route.wait()
            assert np.array_equal(self._memory, self._expected)
        self._device.synchronize()
        assert np.array_equal(self._memory, self._expected)

    def _launch_pass(self):
        self._expected = self._rng.integers(0, 256, self._expected.shape, np.uint8)
        content = torch.from_numpy(self._expected.copy())
        with self._device.stream(self._device.model_stream):
            self._memory.copy_(content, non_blocking=True)

    def _parts(self, table):
        return [(pages, table) for pages in self._pages]

    def _lines(self, table, buffers):
        """Each page that is to move: its bytes in the buffers, and in the model."""
        for spec, buffer in zip(self._specs, buffers, strict=True):
            for page, line in zip(table.ravel(), buffer[: len(table)].reshape(table.size, -1), strict=True):
                if page != NO_PAGE:
                    expected = self._expected[spec][:, page]
                    yield line.reshape(expected.shape), expected

    def _save(self, tables, fence):
        for table, buffers in zip(tables, self.route.read(map(self._parts, tables), fence), strict=True):
            assert all(np.array_equal(*pair) for pair in self._lines(table, buffers))
            if self._rng.random() < 0.1:
                return

    def _load(self, tables, fence):
        for table in tables:
            num_good = len(table) if self._rng.random() < 0.9 else int(self._rng.integers(1, len(table) + 1))

            def get(buffers, good=table[:num_good]):
                for buffer in buffers:
                    buffer[:] = self._rng.integers(0, 256, buffer.shape, np.uint8)
                for line, expected in self._lines(good, buffers):
                    expected[:] = line
                return len(good)

            assert self.route.fill(self._parts(table), fence, get) == num_good


@pytest.mark.parametrize("seed", SEEDS)
def test_the_bytes_are_right_in_any_order_that_a_device_may_choose(monkeypatch, seed):
    Scenario(monkeypatch, seed).run()


def assert_caught(make_scenario):
    # Wrong row numbers may also be out of range.
    with pytest.raises((AssertionError, IndexError)):
        for seed in SEEDS:
            make_scenario(seed).run()


@pytest.mark.parametrize(
    "callers",
    [
        ("Staged.fill", "Streams.copy"),
        ("Staged.read", "Streams.copy"),
        ("Staged.fill", "Ring.take"),
        ("Staged.read", "_arrived"),
        ("Staged.wait",),
    ],
    ids=["load for the pass", "save for the pass", "before reusing the ring", "for a saved batch", "at a job's end"],
)
def test_a_wait_that_is_left_out_is_caught(monkeypatch, callers):
    assert_caught(lambda seed: Scenario(monkeypatch, seed, callers))


@pytest.mark.parametrize("buffer", ["_piece", "_rows"])
def test_a_buffer_that_both_streams_use_is_caught(monkeypatch, buffer):
    def make_scenario(seed):
        scenario = Scenario(monkeypatch, seed)
        one, other = scenario.route._streams._streams
        setattr(one, buffer, getattr(other, buffer))
        return scenario

    assert_caught(make_scenario)


def test_a_save_that_runs_ahead_into_a_batch_in_use_is_caught(monkeypatch):
    monkeypatch.setattr(Ring, "spares", lambda *_: True)
    assert_caught(lambda seed: Scenario(monkeypatch, seed))


class RealJob:
    """A job in a model's shape, for a ring of the default size. Each layer has an allocation of its own."""

    def __init__(self, monkeypatch, shape, job_bytes, ring_bytes=256 * MIB):
        num_layers, num_heads = SHAPES[shape]
        self.device, self.route = DeferredDevice(monkeypatch), Staged(CPU, ring_bytes)
        self.block_bytes = num_layers * num_heads * HEAD_BYTES
        num_blocks = job_bytes // self.block_bytes
        allocations = [mmap.mmap(-1, num_blocks * num_heads * HEAD_BYTES) for _ in range(num_layers)]
        layers = [torch.frombuffer(each, dtype=torch.uint8).view(num_blocks, -1) for each in allocations]
        specs = split_heads(layers, num_heads)
        assert [len(pages.stacks) for pages in specs] == [num_layers] * num_heads
        table = np.random.default_rng(0).permutation(num_blocks)[:, None]
        step = self.route.batch_bytes(job_bytes) // self.block_bytes
        self.batches = [[(pages, table[at : at + step]) for pages in specs] for at in range(0, num_blocks, step)]
        self.fence = make_fence(CPU)

    def load(self, on_get=lambda: None):
        for parts in self.batches:
            self.route.fill(parts, self.fence, lambda buffers: on_get() or len(buffers[0]))

    def waiting_launches(self):
        """The names of the launches that each of the route's streams has yet to run."""
        return [[work.name for work in each.queue if isinstance(work, Launch)] for each in self.device.streams[1:]]


@pytest.mark.parametrize("shape", SHAPES)
def test_a_batch_takes_a_dma_and_a_kernel_for_each_piece_and_an_upload_for_each_stream(monkeypatch, shape):
    job = RealJob(monkeypatch, shape, 1024 * MIB)
    batch = job.batches[0]
    assert 60 * MIB < job.block_bytes * len(batch[0][1]) <= 64 * MIB
    job.route.fill(batch, job.fence, lambda buffers: len(buffers[0]))
    assert job.waiting_launches() == [["copy_", *["copy_", "index_copy_"] * 4]] * 2
    job.device.launches.clear()
    # Running them would only touch memory.
    job.device.ignored_wait = {"Staged.read"}
    list(job.route.read([batch], job.fence))
    assert Counter(launch.name for launch in job.device.launches) == {"index_select": 8, "copy_": 10}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_load_that_would_fit_one_batch_is_copied_while_its_beginning_is_on_both_streams(monkeypatch, shape):
    job, busy_streams = RealJob(monkeypatch, shape, 32 * MIB), []
    job.load(lambda: busy_streams.append(sum(map(bool, job.waiting_launches()))))
    assert busy_streams[:4] == [0, 1, 2, 2]


def test_a_save_is_written_while_its_next_batch_is_on_the_streams(monkeypatch):
    job = RealJob(monkeypatch, "Qwen3-8B", 27 * MIB, ring_bytes=128 * MIB)
    with contextlib.closing(job.route.read(job.batches, job.fence)) as batches:
        assert [any(job.waiting_launches()) for _ in batches] == [True, True, True, False]
