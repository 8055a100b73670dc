"""What each of vLLM's pages was computed from.

vLLM finds its own hits by an adapter's name and an image's identifier, whatever the weights are by now, and other
connectors fill pages too. So a request may build on KV that its keys do not describe. Each page therefore has a label
for all that shaped it besides tokens and salt, and a request saves only as far as it builds on its own labels.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

from kvcluster._core.types import Int64Array
from kvcluster.integrations._vllm.content.adapters import Claim
from kvcluster.integrations._vllm.geometry import Geometry
from kvcluster.integrations._vllm.jobs import NO_PAGE
from kvcluster.integrations._vllm.states import State

_UNKNOWN = 0
_NO_LIMIT = 1 << 62


class Origin:
    """All that shapes one request's KV besides its tokens and salt. `media` has the content of each of `features`."""

    def __init__(
        self, weights: str, claim: Claim | None = None, features: Sequence[Any] = (), media: Sequence[str | None] = ()
    ) -> None:
        self.weights, self.claim, self.features, self.media = weights, claim, list(features), list(media)
        places = [feature.mm_position for feature in features]
        # Keys describe the request up to its first input of unknown content.
        unknown = (place.offset for place, content in zip(places, media, strict=True) if content is None)
        self.num_keyed_tokens: int = min(unknown, default=_NO_LIMIT)
        # Up to here its pages hold what the keys describe. It only ever falls.
        self.num_true_tokens = self.num_keyed_tokens
        inputs = sorted(
            (place.offset, place.length, content or "") for place, content in zip(places, media, strict=True)
        )
        labels = [_label(weights, claim and claim.serial)]
        for item in inputs:
            labels.append(_label(labels[-1], item))
        self._offsets, self._labels = np.array([item[0] for item in inputs], np.int64), np.array(labels, np.int64)

    def labels_at(self, ends: Int64Array) -> Int64Array:
        """For the pages that end at these tokens."""
        return np.where(ends <= self.num_true_tokens, self._labels[np.searchsorted(self._offsets, ends)], _UNKNOWN)

    def distrust_from(self, position: int) -> None:
        self.num_true_tokens = min(self.num_true_tokens, position)


class Provenance:
    def __init__(self, geometry: Geometry, adapters_shape_media: bool = False) -> None:
        self._geometry, self._adapters_shape_media = geometry, adapters_shape_media
        self._page_sizes = [group.page_tokens for group in geometry.groups]
        self._page_labels = np.full(geometry.num_pages, _UNKNOWN, np.int64)
        # Up to two of the labels that pages have been computed under.
        self._some_labels: set[int] = set()
        # By vLLM's identifier, for each entry of its cache of encoder outputs.
        self._encoded: dict[str, int] = {}

    def check_prefix(self, request_id: str, origin: Origin, num_tokens: int) -> None:
        """The request begins to run on top of `num_tokens` that it did not compute."""
        for pages, ends in self._pages(request_id, 0, num_tokens):
            is_foreign = (self._page_labels[pages] != origin.labels_at(ends)) & (ends <= num_tokens)
            if is_foreign.any():
                # Pages before it may have left their window, and nothing then speaks for them.
                origin.distrust_from(0)
        # A hit that ends inside a page is a copy, of a page that vLLM does not name.
        is_inside_page = any(num_tokens % size for size in self._page_sizes)
        if is_inside_page and self._some_labels != set(origin.labels_at(np.array([num_tokens])).tolist()):
            origin.distrust_from(0)

    def label(self, request_id: str, origin: Origin | None, start: int, stop: int) -> int:
        """These tokens are being written. Returns the token up to which the request needs no further page."""
        for pages, ends in self._pages(request_id, start, stop):
            self._page_labels[pages] = labels = _UNKNOWN if origin is None else origin.labels_at(ends)
            if len(self._some_labels) < 2:
                self._some_labels.update(np.unique(labels)[:2].tolist())
        return min(-(-stop // size) * size for size in self._page_sizes)

    def label_states(self, origin: Origin | None, states: Iterable[State]) -> None:
        """vLLM may keep a state in a page that is not in its request's table."""
        for state in states:
            label = _UNKNOWN if origin is None else origin.labels_at(np.array([state.num_tokens]))[0]
            self._page_labels[state.page] = label

    def forget_pages(self, request_id: str, start: int, stop: int) -> None:
        """Another connector may fill these, and vLLM shares them before their request has run."""
        for pages, _ in self._pages(request_id, start, stop):
            self._page_labels[pages] = _UNKNOWN

    def encode(self, feature: Any, origin: Origin | None, index: int) -> None:
        label = _UNKNOWN if origin is None else self._media_label(origin, index)
        # A worker that still has an output under this identifier may keep it.
        if self._encoded.setdefault(feature.identifier, label) != label:
            self._encoded[feature.identifier] = _UNKNOWN

    def forget_encoded(self, identifiers: Iterable[str] | None = None) -> None:
        """vLLM has dropped these encoder outputs, or all of them."""
        for identifier in list(self._encoded) if identifiers is None else identifiers:
            self._encoded.pop(identifier, None)

    def check_media(self, origin: Origin, start: int, stop: int) -> None:
        """These tokens are computed from whatever encoder outputs vLLM has under their inputs' identifiers."""
        for index, feature in enumerate(origin.features):
            place = feature.mm_position
            is_read = place.offset < stop and start < place.offset + place.length
            if is_read and self._encoded.get(feature.identifier) != self._media_label(origin, index):
                origin.distrust_from(place.offset)

    def _media_label(self, origin: Origin, index: int) -> int:
        serial = origin.claim.serial if origin.claim and self._adapters_shape_media else None
        return _UNKNOWN if origin.media[index] is None else _label(origin.weights, serial, origin.media[index])

    def _pages(self, request_id: str, start: int, stop: int) -> Iterator[tuple[Int64Array, Int64Array]]:
        """For each cache group, the pages that have any of these tokens, and the token at which each ends."""
        block_size = self._geometry.block_size
        first_block = start // block_size
        if stop > start:
            tables = self._geometry.all_pages_of(request_id, first_block, -(-stop // block_size))
            for table, size in zip(tables, self._page_sizes, strict=True):
                pages = table.ravel()
                ends = first_block * block_size + size * np.arange(1, len(pages) + 1)
                is_meant = (pages != NO_PAGE) & (ends > start) & (ends - size < stop)
                yield pages[is_meant], ends[is_meant]


def _label(*parts: object) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps(parts).encode()) >> 1 | 1
