"""A cluster-wide KV cache for LLM inference, on Ray.

Names load on first use, so that `import kvcluster` loads neither Ray, numba nor torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvcluster._client.async_cache import AsyncCache
    from kvcluster._client.cache import Cache
    from kvcluster._client.stub import Stub
    from kvcluster._connect import connect
    from kvcluster._contract.config import Config, GroupConfig
    from kvcluster._contract.errors import ClientErrorCode, KVClusterError
    from kvcluster._contract.status import Status
    from kvcluster._contract.types import CacheLocationStatus, ModelDeployment, PutResult, QueryType
    from kvcluster._ray.cluster import Cluster, attach, start

__all__ = [
    "AsyncCache",
    "Cache",
    "CacheLocationStatus",
    "ClientErrorCode",
    "Cluster",
    "Config",
    "GroupConfig",
    "KVClusterError",
    "ModelDeployment",
    "PutResult",
    "QueryType",
    "Status",
    "Stub",
    "attach",
    "connect",
    "start",
]
__version__ = "0.1.0"

_NAMES_BY_MODULE = {
    "_client.async_cache": ("AsyncCache",),
    "_client.cache": ("Cache",),
    "_client.stub": ("Stub",),
    "_connect": ("connect",),
    "_contract.config": ("Config", "GroupConfig"),
    "_contract.errors": ("ClientErrorCode", "KVClusterError"),
    "_contract.status": ("Status",),
    "_contract.types": ("CacheLocationStatus", "ModelDeployment", "PutResult", "QueryType"),
    "_ray.cluster": ("Cluster", "attach", "start"),
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            value = globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
