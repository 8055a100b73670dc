"""How a rank's pages are cut into specs that are the same at every tensor size, and that hold no byte twice.

vLLM deals a layer's heads out to the tensor ranks in order, and gives neighbours the same head if there are too few.
So a spec is a range of heads. A layer is cut only where its page is known to keep each head's bytes apart.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from kvcluster._core.limits import MAX_SPECS
from kvcluster.integrations._vllm.identity import FIXED_SIZE, Shard
from kvcluster.integrations._vllm.pages import Pages, with_row_per_page

# These index their cache by its axis of heads. Others put all of K before all of V, or pack heads together.
_BACK_ENDS_BY_HEAD = (
    *("FlashAttentionBackend", "FlashAttentionDiffKVBackend", "FlashInferBackend", "FlexAttentionBackend"),
    *("TritonAttentionBackend", "TritonAttentionDiffKVBackend", "TritonFlashAttentionBackend"),
    *("TritonFlashInferBackend", "CPUAttentionBackend"),
)
_PLAIN_QUANT_MODES = ("NONE", "FP8_PER_TENSOR")
# A spec's fields that follow from the tensor size. A shard's layout has what they say of its bytes.
_SIZED_FIELDS = ("num_kv_heads", "page_size_padded", "shapes", "component_specs")


class _Piece(NamedTuple):
    """A layer, or a part of its state. `view` is `[page, head, ...]`, with the heads that this rank has."""

    name: str
    view: Any
    # On all tensor ranks together, each counted once.
    num_heads: int
    # Why the piece cannot be cut into heads. Then it counts as one head on each rank.
    obstacle: str = ""


def cut_into_shards(
    config: Any,
    groups: list[dict[str, Any]],
    tensors: Mapping[str, Any],
    models: Iterable[Any],
    shared_tensor_size: int,
) -> tuple[dict[Shard, Pages], dict[str, Any]]:
    """The shards of the groups' layer specs, and the traits on which the meaning of their bytes depends."""
    layers, tp_size = _Layers(config, tensors, models), config.parallel_config.tensor_parallel_size
    pieces = [[piece for name, spec in group.items() for piece in layers.pieces(name, spec)] for group in groups]
    all_pieces = [piece for group in pieces for piece in group]
    obstacles = [layers.obstacle, *(piece.obstacle for piece in all_pieces)]
    if any(math.gcd(piece.num_heads, shared_tensor_size) % min(piece.num_heads, tp_size) for piece in all_pieces):
        obstacles.append(f"its tensor size does not divide shared_tensor_size, which is {shared_tensor_size}")
    num_specs = sum(sum({math.gcd(piece.num_heads, shared_tensor_size) for piece in group}) for group in pieces)
    if num_specs * config.parallel_config.pipeline_parallel_size > MAX_SPECS:
        obstacles.append(f"with a shared_tensor_size of {shared_tensor_size}, it would have over {MAX_SPECS} specs")
    obstacle = next(filter(None, obstacles), "")
    views: dict[Shard, dict[str, Any]] = {}
    for group, group_pieces in enumerate(pieces):
        # Like pieces of successive layers lie at equal distances, and so make one stack.
        for piece in sorted(group_pieces, key=lambda piece: piece.name.partition("/")[2]):
            # Each part costs the leader, so an engine that shares with no other size has as few as possible.
            num_shards = math.gcd(piece.num_heads, tp_size if obstacle else shared_tensor_size)
            for number, view in enumerate(piece.view.split(piece.num_heads // num_shards, dim=1)):
                views.setdefault(Shard(group, num_shards, number), {})[piece.name] = view
    shards = {
        shard: Pages(by_name, {name: view[0].nbytes for name, view in by_name.items()})
        for shard, by_name in sorted(views.items())
    }
    specs = [{name: layers.describe(name, spec) for name, spec in group.items()} for group in groups]
    return shards, {"specs": specs, FIXED_SIZE: obstacle}


class _Layers:
    """What the modules of a worker's models tell of their caches."""

    def __init__(self, config: Any, tensors: Mapping[str, Any], models: Iterable[Any]) -> None:
        self._tensors, self._modules = tensors, config.compilation_config.static_forward_context
        parallel, model, load_format = config.parallel_config, config.model_config, config.load_config.load_format
        self._tp_size, self._spreads_tokens = parallel.tensor_parallel_size, parallel.decode_context_parallel_size > 1
        # Each rank then takes its scales from its own slice of the weights.
        self._quantises_on_load = bool(getattr(model, "quantization_config", None)) or bool(
            model.quantization and not model.model_arch_config.quantization_config
        )
        self._parents = {id(child): one for each in models for one in each.modules() for child in one.children()}
        self.obstacle = ""
        if self._spreads_tokens:
            self.obstacle = "context parallelism spreads each block's tokens over its ranks"
        elif self._quantises_on_load:
            self.obstacle = "each rank quantises its own slice of the weights"
        elif load_format == "dummy" or "sharded" in load_format:
            self.obstacle = f"the load format {load_format!r} gives each tensor size weights of its own"

    def describe(self, name: str, spec: Any) -> list[object]:
        fields = {each.name: getattr(spec, each.name) for each in dataclasses.fields(spec)}
        # Without the shapes, the order of a whole state's axes would go unrecorded.
        order = is_conv_state_dim_first() if "shapes" in fields else None
        unsized = {key: value for key, value in fields.items() if key not in _SIZED_FIELDS}
        return [type(spec).__name__, unsized, order, self._scales(name)]

    def pieces(self, name: str, spec: Any) -> Iterable[_Piece]:
        """A page's padding is in none of them."""
        pages = with_row_per_page(name, self._tensors.get(name), spec.real_page_size_bytes)
        if self._spreads_tokens:
            return [_Piece(name, pages[:, None], self._tp_size)]
        if getattr(spec, "max_tp_shards", None) == 1 or getattr(spec, "tp_replicated", False):
            return [_Piece(name, pages[:, None], 1)]
        if hasattr(spec, "shapes"):
            return self._pieces_of_state(name, spec, pages)
        return [self._piece_of_attention(name, spec, pages)]

    def _piece_of_attention(self, name: str, spec: Any, pages: Any) -> _Piece:
        """`pages` is `[page, kernel's block, head, token, content]`."""
        module = self._modules.get(name)
        num_heads = None if self._quantises_on_load else self._num_projected_heads(module)
        if num_heads is None or spec.num_kv_heads != max(1, num_heads / self._tp_size):
            return _Piece(name, pages[:, None], self._tp_size, f"it is not known which heads layer {name} has")
        back_end, obstacle = module.get_attn_backend().__name__, ""
        is_plain = spec.kv_quant_mode.name in _PLAIN_QUANT_MODES and spec.num_head_slots is None
        if num_heads > 1 and not (back_end in _BACK_ENDS_BY_HEAD and is_plain and pages.ndim == 5):
            obstacle = f"it is not known where {back_end} keeps each head in a page of layer {name}"
        elif any(len(scales) > 1 for scales in self._scales(name)):
            obstacle = f"each head of layer {name} has scales of its own"
        if obstacle or num_heads == 1:
            return _Piece(name, pages[:, None], min(num_heads, self._tp_size), obstacle)
        return _Piece(name, pages.movedim(2, 1), num_heads)

    def _num_projected_heads(self, module: Any) -> int | None:
        """An attention module knows only its rank's heads, and layers differ. The projection beside it knows all."""
        if (parent := self._parents.get(id(module))) is None:
            return None
        counts = {each.total_num_kv_heads for each in parent.modules() if _is_a(each, "QKVParallelLinear")}
        return counts.pop() if len(counts) == 1 else None

    def _pieces_of_state(self, name: str, spec: Any, pages: Any) -> Iterator[_Piece]:
        """A convolution's state, whose channels are in three sections that are each dealt out, and then the heads'."""
        module, tp_size = self._modules.get(name), self._tp_size
        is_mamba = _is_a(module, "MambaMixer2")
        if not (is_mamba or _is_a(module, "GatedDeltaNetAttention")) or list(map(len, spec.shapes)) != [2, 3]:
            yield _Piece(name, pages[:, None], tp_size, f"it is not known how the state of layer {name} is dealt out")
            return
        (conv_shape, (num_heads, head_size, _)), page_bytes = spec.shapes, pages.view(len(pages), -1)
        conv_bytes = math.prod(conv_shape) * spec.dtypes[0].itemsize
        conv = page_bytes[:, :conv_bytes].unflatten(1, (*conv_shape, -1))
        conv = conv if is_conv_state_dim_first() else conv.transpose(1, 2)
        num_wide = num_heads * head_size
        num_narrow = (conv.shape[1] - num_wide) // 2
        sections = {"x": num_wide, "b": num_narrow, "c": num_narrow}
        sections = sections if is_mamba else {"q": num_narrow, "k": num_narrow, "v": num_wide}
        for section, view in zip(sections, conv.split(list(sections.values()), dim=1), strict=True):
            # Mamba 2 gives every rank a lone group. Its mixer counts those copies as groups, and its norm does not.
            if section in "bc" and module.norm.n_groups == 1:
                yield _Piece(f"{name}/{section}", view[:, None], 1)
            else:
                yield _Piece(f"{name}/{section}", view, view.shape[1] * tp_size)
        yield _Piece(f"{name}/heads", page_bytes[:, conv_bytes:].unflatten(1, (num_heads, -1)), num_heads * tp_size)

    def _scales(self, name: str) -> list[list[float]]:
        """Quantised KV means nothing without them, and they are not in its pages."""
        scales = (getattr(self._modules.get(name), each, None) for each in ("_k_scale", "_v_scale"))
        return [each.flatten().tolist() for each in scales if each is not None]


def _is_a(module: Any, class_name: str) -> bool:
    return any(kind.__name__ == class_name for kind in type(module).__mro__)
