"""One rank of an engine without vLLM: layers of random pages, the connector's mover, and a model that keeps busy."""

import contextlib
import itertools
import secrets

import numpy as np
import torch

from kvcluster.integrations._vllm.identity import Shard, identify
from kvcluster.integrations._vllm.jobs import Job, Step
from kvcluster.integrations._vllm.mover import _READ_THREADS, Mover
from kvcluster.integrations._vllm.pages import Pages
from kvcluster.integrations._vllm.settings import Settings
from tests.integrations.vllm.fakes import make_config

# One rank's layers and KV heads. A page has 16 tokens, and a head's keys and values take 512 bytes for each.
SHAPES = {"Qwen3-8B": (36, 8), "Llama-70B, one of 8 ranks": (80, 1)}
TOKENS_PER_PAGE = 16
HEAD_BYTES = TOKENS_PER_PAGE * 512
_numbers = itertools.count()


def random_layers(device, num_layers, num_pages, page_bytes):
    """Each has an allocation of its own, as vLLM's have on CUDA."""
    shape = num_pages, page_bytes
    with torch.inference_mode():
        return [torch.randint(0, 256, shape, dtype=torch.uint8, device=device) for _ in range(num_layers)]


def pages_of(layers):
    by_name = {f"layer{index}": layer for index, layer in enumerate(layers)}
    return Pages(by_name, {name: layer[0].nbytes for name, layer in by_name.items()})


def split_heads(layers, num_heads):
    """A spec for each head, as the connector has. Pages hold token after token, which scatters a head most."""
    if num_heads == 1:
        return [pages_of(layers)]
    by_head = [layer.view(len(layer), TOKENS_PER_PAGE, num_heads, -1) for layer in layers]
    return [pages_of([layer[:, :, head] for layer in by_head]) for head in range(num_heads)]


class Rank(contextlib.AbstractContextManager):
    def __init__(self, cluster, layers, num_heads=1, **settings):
        self.specs = split_heads(layers, num_heads)
        shards = {Shard(0, num_heads, head): pages for head, pages in enumerate(self.specs)}
        settings = Settings(address=cluster.addresses[0], transfer_timeout_s=60, **settings)
        self._mover = Mover(settings, shards, {"test": secrets.token_hex(8)}, is_staged=True)
        identity = identify(make_config(), "default", 4, [1], {(0, 0): self._mover.rank})
        self.names = list(identity.specs)
        self._mover.begin_step(Step([], [], identity, True, 0))
        self._scheduler, self._plans = identity.open(cluster.stub, moves_blocks=False), {}

    def __exit__(self, *_):
        self._mover.close()

    def begin(self, loads=(), saves=()):
        """Each job is a chain's number and its pages. It begins behind what the current stream has been given."""
        step = Step([], [], None, False, 0)
        for job in map(_job, loads):
            step.loads.append(job._replace(found=(self._scheduler.find(job.keys),)))
        for job in map(_job, saves):
            step.plans[job.number] = self._plans[job.number] = self._scheduler.begin_put(job.keys)
            step.saves.append(job._replace(write_number=job.number))
        self._mover.begin_step(step)
        self._mover.end_step(step)

    def find(self, chain, num_blocks):
        return self._scheduler.find(_keys(chain, num_blocks))

    def prepare_copy(self, chain, out):
        """A call that does only a load's copy from the pool, into `out`, which has a row per spec and block."""
        found, cache = self.find(chain, out.shape[1]), self._mover._cache
        buffers = dict(zip(self.names, out, strict=True))

        def copy():
            assert cache.read(found, buffers, max_threads=_READ_THREADS) == out.shape[1]

        return copy

    def finish(self):
        """Wait for all jobs, and return how many blocks they moved."""
        with self._mover._changed:
            assert self._mover._changed.wait_for(lambda: not self._mover._num_open, 120)
        self._mover.collect()
        outcomes = self._mover.take_outcomes()
        for outcome in outcomes:
            if (plan := self._plans.pop(outcome.job_number, None)) is not None:
                self._scheduler.finish_put(plan, outcome.receipts)
        return sum(outcome.num_moved for outcome in outcomes)


def _keys(chain, num_blocks):
    return (chain << 32) + np.arange(num_blocks)


def _job(chain_and_pages):
    chain, pages = chain_and_pages
    return Job(next(_numbers), "", _keys(chain, len(pages)), 0, [np.array(pages)[:, None]], may_end_early=True)


class Model:
    """Matrix products that fill the GPU, in the shape of an 8B model's prefill of 4,096 tokens. On a CPU it is idle."""

    def __init__(self, device, num_products):
        self._graph = None
        if device.type == "cuda":
            self._tensors = [torch.randn(4096, width, device=device, dtype=torch.bfloat16) for width in (4096, 14336)]
            self._graph, self._out = torch.cuda.CUDAGraph(), torch.mm(*self._tensors)
            with torch.cuda.graph(self._graph):
                for _ in range(num_products):
                    torch.mm(*self._tensors, out=self._out)

    def launch(self):
        if self._graph is not None:
            self._graph.replay()
