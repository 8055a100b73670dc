"""The weights that a worker has started with, as they lie on its machine."""

import logging
import secrets
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from kvcluster.integrations._vllm.content.checkpoints import Checkpoint
from kvcluster.integrations._vllm.identity import unsupported
from kvcluster.integrations._vllm.settings import Settings

# These loaders read the model's own files. Others take weights from a server, another process or a file elsewhere.
_FILE_LOADERS = (
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "mistral", "pt", "npcache", "gguf"),
    *("bitsandbytes", "runai_streamer", "runai_streamer_sharded", "sharded_state"),
)
_log = logging.getLogger("kvcluster")


def identify_weights(config: Any, settings: Settings, secondary: Iterable[Any] = ()) -> "Future[list[str]]":
    """The model's, its `secondary_weights` and its draft model's. The engine starts and serves while they are read."""
    models = [config.model_config]
    if draft := getattr(config.speculative_config, "draft_model_config", None):
        models.append(draft)
    # With weights in an object store, `model` is a temporary folder that holds only the configuration.
    places = [(model.model_weights or model.model, model.revision, "") for model in models]
    places += [(each.model_or_path, each.revision, each.subfolder or "") for each in secondary]
    sources = [_source_of(*place, config, settings) for place in places]
    names: Future[list[str]] = Future()

    def read() -> None:
        names.set_result([settings.weights_version, *map(_name_of, sources)])

    threading.Thread(target=read, name="kvcluster-weights", daemon=True).start()
    return names


def _source_of(name: str, revision: str | None, subfolder: str, config: Any, settings: Settings) -> Checkpoint | str:
    if (loader := config.load_config.load_format) == "dummy":
        return f"dummy weights, seed {config.model_config.seed}"
    try:
        if loader not in _FILE_LOADERS:
            raise OSError(f"the load format {loader!r} does not read the model's files")
        checkpoint = Checkpoint(name, revision, config.load_config.download_dir, subfolder)
        changed_ns = checkpoint.last_change_ns()
    except OSError as error:
        if settings.weights_version:
            return str(name)
        raise unsupported(f"its weights cannot be fingerprinted ({error}); name them with weights_version") from None
    # vLLM's `instance_id` is the time at which the engine began to start.
    if config.instance_id.isdigit() and changed_ns > int(config.instance_id):
        return _private(f"{name} changed while the engine was starting")
    return checkpoint


def _name_of(source: Checkpoint | str) -> str:
    try:
        return source if isinstance(source, str) else source.fingerprint()
    except OSError as error:
        return _private(f"the weights could not be read as they were loaded ({error})")


def _private(reason: str) -> str:
    _log.warning("%s, so this engine shares no blocks with others", reason)
    return secrets.token_hex(16)
