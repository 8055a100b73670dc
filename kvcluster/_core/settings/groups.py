"""A group's settings, from a caller's arguments."""

from typing import Any

from pydantic import ValidationError

from kvcluster._core.settings.config import GroupConfig, describe_invalid


def group_config(**settings: Any) -> GroupConfig:
    """Raises `ValueError` with a one-line cause."""
    try:
        return GroupConfig.model_validate(settings)
    except ValidationError as error:
        raise ValueError(f"invalid group: {describe_invalid(error)}") from None
