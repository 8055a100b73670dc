"""Which weights a LoRA request runs with."""

import json
import logging
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from kvcluster.integrations._vllm import fingerprints

_MAX_ADAPTERS = 1 << 16
_log = logging.getLogger("kvcluster")


@dataclass(slots=True)
class Adapter:
    stamp: object
    fingerprint: str
    # vLLM keeps an adapter by its number, and reads the files again when it sees fit. Once they have changed,
    # nobody can tell which of the two it computes with.
    is_ambiguous: bool = False


class Adapters:
    """Reads files on a thread of its own, so that a slow disk delays only the requests that need them."""

    def __init__(self, lora_settings: object) -> None:
        self._lora_settings = lora_settings
        self._by_number: dict[int, Adapter] = {}
        self._thread = ThreadPoolExecutor(1, "kvcluster-adapters")

    def identify(self, lora_request: Any) -> "Future[Adapter | None]":
        """Gives None if the adapter's files cannot be read."""
        return self._thread.submit(self._identify, lora_request)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _identify(self, request: Any) -> Adapter | None:
        known = self._by_number.get(request.lora_int_id)
        if (known is None and len(self._by_number) >= _MAX_ADAPTERS) or (known is not None and known.is_ambiguous):
            return None
        try:
            files = fingerprints.find_files(request.lora_path)
            stamp = request.lora_name, fingerprints.stamp(files)
            if known is not None and known.stamp == stamp:
                return known
            text = json.dumps([request.lora_name, fingerprints.fingerprint(files), self._lora_settings], default=str)
        except OSError as error:
            _log.debug("adapter %r is not cached: %s", request.lora_name, error)
            return None
        adapter = self._by_number.setdefault(request.lora_int_id, Adapter(stamp, text))
        if adapter.fingerprint != text:
            adapter.is_ambiguous = True
            _log.warning("adapter %r has changed in place; unload and load it to cache it again", request.lora_name)
        adapter.stamp = stamp
        return adapter
