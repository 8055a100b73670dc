"""A KV connector with which vLLM engines share their prefixes. docs/vllm.md is the guide."""

import platform
import sys
from dataclasses import dataclass
from typing import Any

import torch
import vllm
from vllm import envs
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.logger import init_logger

from kvcluster.integrations._vllm.adapters import Adapters
from kvcluster.integrations._vllm.backlogs import BATCH_TOKENS
from kvcluster.integrations._vllm.geometry import Geometry, check_engine, layer_specs
from kvcluster.integrations._vllm.identity import Identity, Rank, identify, identify_weights
from kvcluster.integrations._vllm.jobs import Outcome, Step
from kvcluster.integrations._vllm.ledger import Ledger
from kvcluster.integrations._vllm.lookups import Lookups
from kvcluster.integrations._vllm.mover import Loaded, Mover
from kvcluster.integrations._vllm.pages import Pages
from kvcluster.integrations._vllm.planner import Planner, Role
from kvcluster.integrations._vllm.settings import read_settings
from kvcluster.integrations._vllm.stats import Metrics, Stats

__all__ = ["KVClusterConnector"]

_LORA_SETTINGS = ("lora_dtype", "target_modules", "enable_tower_connector_lora")
# vLLM shows the messages of its own loggers only.
_log = init_logger("vllm.kvcluster")


@dataclass
class _Hello(base.KVConnectorHandshakeMetadata):  # type: ignore[misc]
    rank: Rank


@dataclass
class _Orders(base.KVConnectorMetadata):  # type: ignore[misc]
    step: Step


@dataclass
class _Report(base.KVConnectorWorkerMetadata):  # type: ignore[misc]
    outcomes: list[Outcome]

    def aggregate(self, other: "_Report") -> "_Report":
        return _Report(self.outcomes + other.outcomes)


class KVClusterConnector(base.KVConnectorBase_V1, base.SupportsHMA):  # type: ignore[misc]
    """vLLM makes one of these in its scheduler and one in each worker, and only vLLM calls them."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings = read_settings(vllm_config.kv_transfer_config.kv_connector_extra_config)
        check_engine(vllm_config, kv_cache_config)
        self._planner: Planner | None = None
        self._mover: Mover | None = None
        self._unsent_identity: Identity | None = None
        self._num_passes = 0
        self._failed_pages: set[int] = set()
        self._callers_error: BaseException | None = None
        self._unbegun_step: Step | None = None
        if role is base.KVConnectorRole.SCHEDULER:
            _warn_of_settings(vllm_config)

    def shutdown(self) -> None:
        for half in (self._planner, self._mover):
            if half is not None:
                half.close()

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @classmethod
    def supports_lookahead_block_hashes(cls, kv_transfer_config: Any) -> bool:
        return False

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        """Otherwise some back ends leave their fastest kernels, for fear of pages that vLLM has not written."""
        return True

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, int] | None = None) -> Stats:
        return Stats(dict(data or {}))

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: list[str], per_engine_labelvalues: Any
    ) -> Metrics:
        return Metrics(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    # In the scheduler.

    @property
    def _plans(self) -> Planner:
        assert self._planner is not None, "vLLM has not passed on the workers' handshake"
        return self._planner

    def bind_kv_cache_manager(self, kv_cache_manager: Any) -> None:
        super().bind_kv_cache_manager(kv_cache_manager)
        self._geometry = Geometry(kv_cache_manager)
        self._ledger = Ledger(self._geometry, self._vllm_config.parallel_config.world_size)

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], _Hello]) -> None:
        config, settings, geometry = self._vllm_config, self._settings, self._geometry
        ranks = {place: hello.rank for place, hello in metadata.items()}
        stub = settings.connect()
        group = stub._meant_group(settings.group)
        identity = identify(config, group, geometry.block_size, geometry.pages_per_block, ranks)
        transfer = config.kv_transfer_config
        role = Role(
            loads=transfer.is_kv_consumer,
            saves=transfer.is_kv_producer,
            drops_last_block=config.speculative_config is not None,
            batch_tokens=BATCH_TOKENS if _steps_while_idle() else 0,
        )
        lookups = Lookups(identity.open(stub, moves_blocks=False))
        adapters = Adapters([getattr(config.lora_config, name, None) for name in _LORA_SETTINGS])
        self._planner = Planner(settings, role, geometry, self._ledger, lookups, adapters)
        self._unsent_identity = identity
        _log.info("kvcluster instance %s, in group %s", identity.instance_id, identity.group)

    def may_load_async(self, request: Any) -> bool:
        return bool(self._kv_transfer_config.is_kv_consumer)

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        num_tokens = self._plans.num_loadable_tokens(request, num_computed_tokens)
        return num_tokens, bool(num_tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if num_external_tokens:
            self._plans.plan_load(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> _Orders:
        self._plans.plan_step(scheduler_output.num_scheduled_tokens, scheduler_output.preempted_req_ids or ())
        identity, self._unsent_identity = self._unsent_identity, None
        loads, saves = self._ledger.take_jobs()
        is_idle = not scheduler_output.total_num_scheduled_tokens
        self._num_passes += not is_idle
        return _Orders(Step(loads, saves, identity, is_idle, self._num_passes))

    def update_connector_output(self, connector_output: Any) -> None:
        if isinstance(report := connector_output.kv_connector_worker_meta, _Report):
            self._ledger.record(report.outcomes)

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, None]:
        # Saves hold their own pages, so the request can go.
        self._plans.finish(request)
        return False, None

    # `MultiConnector` calls this one if another of its connectors knows no cache groups.
    request_finished = request_finished_all_groups

    def has_pending_push_work(self) -> bool:
        return self._ledger.is_saving

    def has_pending_block_frees(self) -> bool:
        # vLLM asks this before each preemption, and has no other call there.
        return self._plans.forestall_preemption()

    def reset_cache(self) -> bool:
        return self._plans.reset()

    def get_kv_connector_stats(self) -> Stats | None:
        if self._planner is None or not (counts := dict(+self._ledger.counts)):
            return None
        self._ledger.counts.clear()
        return Stats(counts)

    # In a worker.

    @property
    def _moves(self) -> Mover:
        assert self._mover is not None, "vLLM has not registered its KV cache"
        return self._mover

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config = self._vllm_config
        specs = [layer_specs(group) for group in self._kv_cache_config.kv_cache_groups]
        groups = [Pages(kv_caches, {name: s.unpadded_page_size_bytes for name, s in one.items()}) for one in specs]
        layers = config.compilation_config.static_forward_context
        back_ends = {name: layers[name].get_attn_backend().__name__ for name in kv_caches if name in layers}
        traits = {
            "vllm": vllm.__version__,
            "weights": identify_weights(config, self._settings),
            "specs": specs,
            "windows": [str(getattr(group, "manager_config", "")) for group in self._kv_cache_config.kv_cache_groups],
            "back_ends": back_ends,
            "hardware": _hardware(next(iter(kv_caches.values())).device),
        }
        self._mover = Mover(self._settings, groups, traits)

    def get_handshake_metadata(self) -> _Hello:
        return _Hello(self._moves.rank)

    def bind_connector_metadata(self, connector_metadata: _Orders) -> None:
        super().bind_connector_metadata(connector_metadata)
        # An engine in its caller's process may be run from inside an `except`.
        self._callers_error = sys.exception()
        # The V2 model runner makes no further call after a pass that fails, yet that step's jobs hold pages.
        self._begin_step()
        self._unbegun_step = connector_metadata.step

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._begin_step()

    def _begin_step(self) -> None:
        step, self._unbegun_step = self._unbegun_step, None
        if step is not None:
            self._moves.begin_step(step)

    @property
    def _is_failing(self) -> bool:
        """The V1 model runner ends a step in a `finally`: also after half a pass, when it drops what it is told."""
        return sys.exception() not in (None, self._callers_error)

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only once all of its load has ended."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        """Blocks are saved whole, after the pass, which leaves CUDA graphs in one piece."""

    def wait_for_save(self) -> None:
        if self.has_connector_metadata():
            self._moves.end_step(self._get_connector_metadata().step, self._is_failing)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        loaded = Loaded() if self._is_failing else self._moves.collect()
        self._failed_pages |= loaded.failed_pages
        return base.KVConnectorTransferResults(set(), loaded.request_ids, loaded.failed_request_ids)

    def get_block_ids_with_load_errors(self) -> set[int]:
        failed, self._failed_pages = self._failed_pages, set()
        return failed

    def build_connector_worker_meta(self) -> _Report | None:
        outcomes = self._moves.take_outcomes()
        return _Report(outcomes) if outcomes else None


def _steps_while_idle() -> bool:
    """An engine in its caller's process stops with the last token, so a save at a request's end might never leave."""
    return bool(envs.VLLM_ENABLE_V1_MULTIPROCESSING)


def _warn_of_settings(config: Any) -> None:
    transfer = config.kv_transfer_config
    if transfer.is_kv_consumer and transfer.kv_load_failure_policy != "recompute":
        _log.error(
            "kvcluster: REQUESTS WILL FAIL whenever a block is evicted or lost between look-up and load. "
            'Add "kv_load_failure_policy": "recompute" to --kv-transfer-config.'
        )
    if config.weight_transfer_config is not None:
        _log.warning(
            "kvcluster: after each weight update, call reset_prefix_cache(reset_connector=True). "
            "Otherwise engines will load KV that other weights have computed."
        )


def _hardware(device: Any) -> list[object]:
    """A back end picks its kernels by this, and with them the arrangement of a page."""
    if device.type == "cuda":
        return [torch.version.hip is None, torch.cuda.get_device_capability(device)]
    if device.type == "cpu":
        return [platform.machine(), torch.backends.cpu.get_cpu_capability(), torch.cpu._is_amx_tile_supported()]
    return [device.type]
