"""The instance that an engine's blocks belong to. Engines share blocks only if all of this is equal."""

import json
import logging
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import kvcluster
from kvcluster._client.stub import Stub
from kvcluster._contract.identity import identity_note
from kvcluster._contract.types import ModelDeployment
from kvcluster.integrations._hf_config import without_local_fields
from kvcluster.integrations._vllm import fingerprints
from kvcluster.integrations._vllm.settings import Settings

# The version of the keys' recipe and of the order of a block's bytes.
_FORMAT = 1
_IMAGE_SETTINGS = (
    "mm_processor_kwargs",
    "media_io_kwargs",
    "video_pruning_rate",
    "video_pruning_method",
    "mm_encoder_attn_dtype",
)
_log = logging.getLogger("kvcluster")


@dataclass(frozen=True)
class Rank:
    """What a worker tells the scheduler at start-up."""

    # For each cache group, the size of one of vLLM's blocks on this rank.
    page_bytes: list[int]
    traits: dict[str, Any]
    # By this the worker finds its own specs in the `Identity`.
    token: str = field(default_factory=lambda: secrets.token_hex(8))


@dataclass(frozen=True)
class Identity:
    instance_id: str
    group: str
    block_size: int
    specs: dict[str, int]
    model: ModelDeployment
    # For each rank's token, the spec of each cache group that it has layers of.
    specs_by_token: dict[str, dict[int, str]]

    def open(self, stub: Stub, moves_blocks: bool = True) -> "kvcluster.Cache":
        """A cache that only looks blocks up need not map the pools' memory."""
        return kvcluster.Cache(
            stub,
            self.instance_id,
            self.block_size,
            self.specs,
            self.model,
            group=self.group,
            shared_memory=moves_blocks,
        )


def identify(
    config: Any, group: str, block_size: int, pages_per_block: list[int], ranks: Mapping[tuple[int, int], Rank]
) -> Identity:
    """`config` is the `VllmConfig`, and `ranks` are by pipeline and tensor rank."""
    model, parallel = config.model_config, config.parallel_config
    if len(ranks) != parallel.world_size:
        raise unsupported(f"only {len(ranks)} of its {parallel.world_size} ranks report to this scheduler")
    specs: dict[str, int] = {}
    specs_by_token: dict[str, dict[int, str]] = {}
    for (pp_rank, tp_rank), rank in ranks.items():
        names = {index: f"pp{pp_rank}.tp{tp_rank}.g{index}" for index, size in enumerate(rank.page_bytes) if size}
        specs |= {name: rank.page_bytes[index] * pages_per_block[index] for index, name in names.items()}
        specs_by_token[rank.token] = names
    traits = [[place, ranks[place].traits] for place in sorted(ranks)]
    digest = sha256(_canonical([_FORMAT, group, block_size, specs, traits, _engine_traits(config)]).encode())
    name = str(model.hf_config.model_type or "model")[:64]
    deployment = ModelDeployment(
        model_name=name,
        dtype=str(model.dtype if config.cache_config.cache_dtype == "auto" else config.cache_config.cache_dtype),
        use_mla=bool(model.use_mla),
        tp_size=parallel.tensor_parallel_size,
        pp_size=parallel.pipeline_parallel_size,
        extra=digest.hexdigest(),
        user_data=_note(config, [ranks[place] for place in sorted(ranks)]),
    )
    return Identity(f"vllm-{name}-{digest.hexdigest()[:24]}", group, block_size, specs, deployment, specs_by_token)


def _note(config: Any, ranks: list[Rank]) -> str:
    """The parts of the digest that no other field shows, so that `kvcluster explain` can name the one that differs."""
    parts = {"format": _FORMAT} | json.loads(_canonical(_engine_traits(config)))
    parts["architecture"] = json.loads(parts["architecture"])
    for name in sorted({name for rank in ranks for name in rank.traits}):
        # As text, since some have an entry for each layer.
        values = [_canonical(rank.traits.get(name)) for rank in ranks]
        parts[name] = values[0] if len(set(values)) == 1 else ", ".join(values)
    return identity_note(parts)


def unsupported(reason: str) -> ValueError:
    return ValueError(f"kvcluster cannot cache for this engine: {reason}")


def identify_weights(config: Any, settings: Settings) -> list[str]:
    """The weights of the model, and of its draft model, as they lie on this machine."""
    models = [config.model_config]
    if draft := getattr(config.speculative_config, "draft_model_config", None):
        models.append(draft)
    return [settings.weights_version, *(_weights_of(model, config, settings) for model in models)]


def _weights_of(model: Any, config: Any, settings: Settings) -> str:
    if config.load_config.load_format == "dummy":
        return f"dummy weights, seed {model.seed}"
    # With weights in an object store, `model` is a temporary folder that holds only the configuration.
    name = model.model_weights or model.model
    try:
        files = fingerprints.find_files(name, model.revision, config.load_config.download_dir)
        fingerprint = fingerprints.fingerprint(files)
        changed_ns = fingerprints.last_change_ns(files)
    except OSError as error:
        if settings.weights_version:
            return str(name)
        raise unsupported(f"its weights cannot be fingerprinted ({error}); name them with weights_version") from None
    # vLLM's `instance_id` is the time at which the engine began to start.
    if not fingerprints.hub_commit(files) and config.instance_id.isdigit() and changed_ns > int(config.instance_id):
        _log.warning("%s changed while the engine was starting, so this engine shares no blocks with others", name)
        return secrets.token_hex(16)
    return fingerprint


def _engine_traits(config: Any) -> dict[str, Any]:
    model, parallel = config.model_config, config.parallel_config
    architecture = _canonical(without_local_fields(model.hf_config.to_dict()))
    return {
        "architecture": architecture,
        # These kinds of position encoding choose their factors by the longest context.
        "max_model_len": model.max_model_len if "longrope" in architecture or "dynamic" in architecture else None,
        "dtype": [model.dtype, config.cache_config.cache_dtype],
        "quantization": [model.quantization, getattr(model, "quantization_config", None)],
        "sliding_window": [model.disable_sliding_window, config.cache_config.sliding_window],
        "images": [getattr(model.multimodal_config, name, None) for name in _IMAGE_SETTINGS],
        "speculation": getattr(config.speculative_config, "method", None),
        "context_parallelism": [parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size],
    }


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True, default=_plain)


def _plain(value: Any) -> Any:
    """An object's content, without what differs between processes: a set's order, and addresses."""
    if isinstance(value, set | frozenset):
        return sorted(map(_canonical, value))
    return re.sub(r" at 0x[0-9a-f]+", "", str(value))
