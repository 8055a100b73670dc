"""Images, audio and video, by a hash of the tensors that the model is given.

vLLM's own identifier may be a counter, a name that a client chose, or a hash of such a name, and nothing tells which.
"""

import hashlib
import logging
import weakref
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

# With `mm_processor_cache_type="shm"`, the scheduler gets this place in shared memory instead of the content.
_HANDLE_FIELDS = {"address", "monotonic_id"}
_log = logging.getLogger("kvcluster")


class Media:
    """Hashes on a thread of its own, so that a long video delays no other request's tokens."""

    def __init__(self) -> None:
        # vLLM's processor cache hands every turn of a chat the same object. An entry goes with its object.
        self._by_object: dict[int, str] = {}
        self._thread = ThreadPoolExecutor(1, "kvcluster-media")

    def identify(self, features: list[Any]) -> "Future[list[str | None]]":
        """Gives None for each input whose content the scheduler does not have."""
        inputs = [(feature.data, feature.mm_position.is_embed) for feature in features]
        return self._thread.submit(lambda: [self._identify(data, mask) for data, mask in inputs])

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _identify(self, data: Any, mask: Any) -> str | None:
        if not data or data.keys() >= _HANDLE_FIELDS or any(field.data is None for field in data.values()):
            return None
        try:
            if id(data) not in self._by_object:
                content = _hash({name: field.data for name, field in data.items()})
                weakref.finalize(data, self._by_object.pop, id(data), None)
                self._by_object[id(data)] = content
            return _hash([self._by_object[id(data)], mask])
        except (TypeError, RuntimeError) as error:
            _log.debug("a multimodal input is not cached: %s", error)
            return None


def _hash(value: Any) -> str:
    # Clients choose these bytes, so the hash must be one for which they cannot make collisions.
    digest = hashlib.sha256()
    for piece in _pieces(value):
        digest.update(len(piece).to_bytes(8, "little"))
        digest.update(piece)
    return digest.hexdigest()


def _pieces(value: Any) -> Iterator[Any]:
    if value is None or isinstance(value, bool | int | float | str | bytes | np.generic):
        yield repr(value).encode()
    elif isinstance(value, Mapping):
        yield b"mapping"
        yield from _pieces(sorted(value.items()))
    elif isinstance(value, list | tuple):
        yield f"sequence {len(value)}".encode()
        for item in value:
            yield from _pieces(item)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield f"array {value.dtype} {value.shape}".encode()
        yield value.tobytes()
    else:
        import torch

        if not isinstance(value, torch.Tensor):
            raise TypeError(f"it holds a {type(value).__name__}")
        yield f"tensor {value.dtype} {tuple(value.shape)}".encode()
        if value.numel():
            yield value.detach().cpu().contiguous().view(-1).as_strided([value.numel()], [1]).view(torch.uint8).numpy()
