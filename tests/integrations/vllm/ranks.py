"""The rig for a whole model that is dealt out to any number of ranks, with stand-ins for its modules.

A layer's bytes follow from the tokens alone, and a rank's page holds its heads of them.
"""

import hashlib
import math
from typing import NamedTuple

import numpy as np
import torch
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from tests.integrations.vllm import rig
from tests.integrations.vllm.layers import BLOCK_SIZE, Layer

ITEM_BYTES = 2
CONV_LENGTH = 3


def _module(class_name, **fields):
    module = type(class_name, (torch.nn.Module,), {})()
    for name, value in fields.items():
        setattr(module, name, value)
    return module


def _share(whole, rank, num_ranks):
    """A rank's part of the first axis. If that is too short, neighbours have the same."""
    first = rank * len(whole) // num_ranks
    return whole[first : first + max(1, len(whole) // num_ranks)]


class Attention(NamedTuple):
    num_heads: int = 4
    head_size: int = 32
    window: int | None = None
    kind: str = "gqa"
    back_end: str = "FlashAttentionBackend"
    has_projection: bool = True
    has_scale_per_head: bool = False

    def token_bytes(self, num_ranks):
        return max(1, self.num_heads // num_ranks) * self.head_size * (1 if self.kind == "mla" else 2) * ITEM_BYTES

    def on_rank(self, num_ranks, block_size, _):
        layer = Layer(self.kind, self.window, self.head_size, max(1, self.num_heads // num_ranks), block_size)
        return layer._replace(is_replicated=self.kind == "mla")

    def modules(self, rank, num_ranks):
        """The layer's module, and its parent."""
        scales = _share(torch.arange(self.num_heads), rank, num_ranks) if self.has_scale_per_head else torch.ones(())
        module = _module("Attention", get_attn_backend=lambda: type(self.back_end, (), {}), _k_scale=scales)
        projection = _module("QKVParallelLinear", total_num_kv_heads=self.num_heads) if self.has_projection else None
        return module, _module("Parent", attn=module, qkv_proj=projection)

    def page(self, draw, shape, rank, num_ranks):
        return _share(draw(self.num_heads, *shape[1:]), rank, num_ranks)


class State(NamedTuple):
    """`group_size` is the channels of a group's B or C, or of a key head."""

    mixer: str = "MambaMixer2"
    num_heads: int = 8
    head_size: int = 8
    state_size: int = 16
    num_groups: int = 4
    group_size: int = 16

    def shapes(self, num_ranks):
        num_heads, num_groups = self.num_heads // num_ranks, max(1, self.num_groups // num_ranks)
        conv = num_heads * self.head_size + 2 * num_groups * self.group_size, CONV_LENGTH
        return conv if is_conv_state_dim_first() else conv[::-1], (num_heads, self.head_size, self.state_size)

    def on_rank(self, num_ranks, block_size, page_bytes):
        return Layer("mamba", block_size=block_size, shapes=self.shapes(num_ranks), page_bytes=page_bytes)

    def modules(self, *_):
        norm = _module("Norm", n_groups=self.num_groups)
        module = _module(self.mixer, get_attn_backend=lambda: type("RecurrentBackend", (), {}), norm=norm)
        return module, module

    def page(self, draw, shape, rank, num_ranks):
        wide = draw(self.num_heads, self.head_size, CONV_LENGTH, ITEM_BYTES)
        narrow = [draw(self.num_groups, self.group_size, CONV_LENGTH, ITEM_BYTES) for _ in range(2)]
        sections = [wide, *narrow] if self.mixer == "MambaMixer2" else [*narrow, wide]
        conv = np.concatenate([_share(each, rank, num_ranks).reshape(-1, CONV_LENGTH, ITEM_BYTES) for each in sections])
        conv = conv if is_conv_state_dim_first() else conv.swapaxes(0, 1)
        heads = _share(draw(self.num_heads, self.head_size * self.state_size * ITEM_BYTES), rank, num_ranks)
        return np.concatenate([conv.ravel(), heads.ravel()]).reshape(shape)


def layers_on_rank(layers, num_ranks, block_size):
    """As in vLLM, the block grows in steps of 16 tokens until an attention page holds a state."""
    token_bytes = max(layer.token_bytes(num_ranks) for layer in layers if isinstance(layer, Attention))
    for state in (layer for layer in layers if isinstance(layer, State)):
        state_bytes = sum(map(math.prod, state.shapes(num_ranks))) * ITEM_BYTES
        block_size = max(block_size, 16 * math.ceil(state_bytes / (16 * token_bytes)))
    return [layer.on_rank(num_ranks, block_size, block_size * token_bytes) for layer in layers]


class WorkerBase:
    """The connector looks among its callers for an object of this name, and asks it for the model."""

    def __init__(self, whole_layers, rank, num_ranks):
        pairs = [layer.modules(rank, num_ranks) for layer in whole_layers]
        self.modules = {f"model.layers.{index}.attn": module for index, (module, _) in enumerate(pairs)}
        self._model = torch.nn.ModuleList(parent for _, parent in pairs)

    def get_model(self):
        return self._model

    def call(self, function, *arguments):
        return function(*arguments)


class Ranks(rig.Rig):
    def __init__(self, cluster, model, layers, num_ranks, block_size=BLOCK_SIZE, changes=(), **options):
        """`changes` maps paths in vLLM's configuration, such as `load_config.load_format`, to values."""
        self._whole_layers, self._changes = layers, dict(changes)
        super().__init__(cluster, model, layers_on_rank(layers, num_ranks, block_size), num_ranks, **options)

    @property
    def identity(self):
        return self.connector._unsent_identity

    def _make_worker(self, config, cache_config, rank):
        worker = WorkerBase(self._whole_layers, rank, config.parallel_config.tensor_parallel_size)
        config.compilation_config.static_forward_context = worker.modules
        for path, value in self._changes.items():
            part, name = path.split(".")
            setattr(getattr(config, part), name, value)
        return worker.call(super()._make_worker, config, cache_config, rank)

    def _content(self, name, rank, tokens, page):
        random = np.random.default_rng(list(hashlib.sha256(repr((name, tokens)).encode()).digest()[:8]))
        layer = self._whole_layers[int(name.split(".")[2])]

        def draw(*shape):
            return random.integers(256, size=shape, dtype=np.uint8)

        return torch.from_numpy(layer.page(draw, page.shape, rank, len(self.workers)))
