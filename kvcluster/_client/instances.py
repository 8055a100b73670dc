"""An instance's definition, from a caller's arguments and back."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from kvcluster._contract.config import describe_invalid
from kvcluster._contract.definition import InstanceDefinition
from kvcluster._contract.types import InstanceInfo, ModelDeployment, QueryType


def define_instance(
    group: str,
    instance_id: str,
    block_size: int,
    specs: Mapping[str, int],
    model: ModelDeployment | Mapping[str, Any],
    spec_groups: Mapping[str, Sequence[str]] | None = None,
    default_query_type: int = QueryType.QT_UNSPECIFIED,
) -> InstanceDefinition:
    """Raises `TypeError` or `ValueError` for arguments of the wrong kind. `check_definition` judges their values."""
    spec_groups = spec_groups or {}
    if not isinstance(specs, Mapping) or not isinstance(spec_groups, Mapping):
        raise TypeError("specs map names to sizes, and spec groups map names to lists of spec names")
    for name in (group, instance_id, *specs, *spec_groups, *(n for names in spec_groups.values() for n in names)):
        check_text(name, "a name")
    try:
        fields = ModelDeployment.model_validate(model).model_dump()
    except ValidationError as error:
        raise ValueError(f"invalid model_deployment: {describe_invalid(error)}") from None
    return InstanceDefinition(
        instance_id,
        group,
        check_integer(block_size, "block_size"),
        sorted((name, check_integer(size, f"the size of spec {name!r}")) for name, size in specs.items()),
        fields,
        sorted((name, list(members)) for name, members in spec_groups.items()),
        check_integer(default_query_type, "default_query_type"),
    )


def instance_info(definition: InstanceDefinition) -> InstanceInfo:
    return InstanceInfo(
        instance_group_name=definition.group,
        instance_id=definition.instance_id,
        block_size=definition.block_size,
        location_spec_infos=dict(definition.specs),
        model_deployment=ModelDeployment.model_validate(
            {name: value for name, value in definition.model.items() if name in ModelDeployment.model_fields}
        ),
        location_spec_groups={name: list(members) for name, members in definition.spec_groups},
        default_query_type=QueryType(definition.default_query_type),
    )


def check_text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be text, got {type(value).__name__}")
    return value


def check_integer(value: Any, what: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an integer, got {value!r:.80}") from None
    if not -(1 << 63) <= number < 1 << 63:
        raise ValueError(f"{what} must fit in 64 bits, got {number}")
    return int(number)
