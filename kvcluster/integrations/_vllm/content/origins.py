"""Finds each request's `Origin`. Files and images are hashed on threads, so that takes a while."""

from concurrent.futures import Future
from typing import Any, NamedTuple

from kvcluster.integrations._vllm.content.adapters import Adapters, Claim
from kvcluster.integrations._vllm.content.media import Media
from kvcluster.integrations._vllm.content.provenance import Origin
from kvcluster.integrations._vllm.content.updates import WeightUpdates


class PendingOrigin(NamedTuple):
    weights: str
    features: list[Any]
    claim: "Future[Claim | None] | None"
    media: "Future[list[str | None]] | None"

    @property
    def unfinished(self) -> "list[Future[Any]]":
        return [future for future in (self.claim, self.media) if future is not None and not future.done()]

    def settle(self) -> Origin | None:
        """Whatever is not known by now stays unknown. Without its adapter, nothing of a request is known."""
        claim, media = _result(self.claim), _result(self.media) or [None] * len(self.features)
        return None if self.claim is not None and claim is None else Origin(self.weights, claim, self.features, media)


class Origins:
    def __init__(self, version_file: str | None, lora_config: Any = None, encodes_own_media: bool = True) -> None:
        self.updates, self.adapters, self._media = WeightUpdates(version_file), Adapters(lora_config), Media()
        self._encodes_own_media = encodes_own_media

    def find(self, request: Any) -> PendingOrigin:
        features = list(request.mm_features)
        claim = self.adapters.identify(request.lora_request) if request.lora_request else None
        media = self._media.identify(features) if features and self._encodes_own_media else None
        return PendingOrigin(self.updates.name_for_request(), features, claim, media)

    def close(self) -> None:
        self.adapters.close()
        self._media.close()


def _result(future: "Future[Any] | None") -> Any:
    # One that has not begun leaves its queue, which so holds at most one entry for each request.
    if future is None or future.cancel() or not future.done() or future.exception():
        return None
    return future.result()
