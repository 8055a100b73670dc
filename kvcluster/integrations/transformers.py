"""The shared prefix cache and context shift for a Hugging Face model. docs/transformers.md is the guide."""

try:
    import torch  # noqa: F401
    import transformers  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}: install kvcluster[transformers]", name=error.name) from error

from kvcluster.integrations._transformers.conversation import Conversation
from kvcluster.integrations._transformers.model import CachedModel

__all__ = ["CachedModel", "Conversation"]
