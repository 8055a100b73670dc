"""The instance that a model's blocks belong to. It is named by what is in memory, wherever that came from."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import xxhash

from kvcluster.integrations._transformers.contents import checksum, fingerprint, is_plain, plain_parts
from kvcluster.integrations._transformers.survey import Survey
from kvcluster.worker._shape import KVShape

# The version of this recipe. Blocks of version 1 may have been computed by another model than their instance's.
_FORMAT = 2


class Stamp(NamedTuple):
    """Differs once anything has changed that shapes the model's KV. It compares only within a process."""

    description: list[Any]
    other_tensors: str
    weight_versions: list[tuple[int, int, int]]
    weights: str

    @classmethod
    def of(cls, survey: Survey) -> Self:
        """Reads every weight."""
        others, weights = checksum(_parts(survey.other_tensors)), checksum(_parts(survey.weights.values()))
        return cls(survey.description, others, survey.weight_versions, weights)

    def has_weights_of(self, other: "Stamp") -> bool:
        return (self.weight_versions, self.weights) == (other.weight_versions, other.weights)


def instance_id(model: Any, shape: KVShape, group: str, weights_version: str | None) -> str:
    survey = Survey(model)
    weights = ["version", weights_version] if weights_version else ["content", _fingerprint_weights(survey)]
    traits = [_FORMAT, group, shape.dtype, shape.block_shape, survey.description, weights]
    digest = xxhash.xxh3_128(json.dumps([*traits, fingerprint(_parts(survey.other_tensors))]).encode())
    return f"transformers-{model.config.model_type[:64]}-{digest.hexdigest()}"


def _fingerprint_weights(survey: Survey) -> str:
    for name, tensor in survey.weights.items():
        if not is_plain(tensor):
            raise ValueError(
                f"the weight {name} is offloaded or in a packed format, so it cannot be fingerprinted: "
                "name the weights with weights_version"
            )
    return fingerprint(list(survey.weights.values()))


def _parts(tensors: Iterable[Any]) -> list[Any]:
    return [part for tensor in tensors for part in plain_parts(tensor)]
