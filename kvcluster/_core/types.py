"""The values that `Stub` and `Cache` take and return. Field names follow tair-kvcache."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

Int64Array: TypeAlias = NDArray[np.int64]
Int32Array: TypeAlias = NDArray[np.int32]
BoolArray: TypeAlias = NDArray[np.bool_]
# An array with a structured dtype.
Records: TypeAlias = NDArray[Any]

Integers: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]
# An offset selects the positions below it; a vector selects its true entries.
BlockMask: TypeAlias = int | Sequence[bool] | BoolArray | None


class QueryType(IntEnum):
    QT_UNSPECIFIED = 0
    QT_BATCH_GET = 1
    QT_PREFIX_MATCH = 2
    QT_REVERSE_ROLL_SW_MATCH = 3
    QT_PREFIX_MATCH_WITH_MAMBA = 4


class CacheLocationStatus(IntEnum):
    CLS_NOT_FOUND = 0
    CLS_NEW = 1
    CLS_WRITING = 2
    CLS_SERVING = 3
    CLS_DELETING = 4


class ModelDeployment(BaseModel):
    """What an instance's blocks were computed by. All fields but `user_data` are part of its identity."""

    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())

    model_name: str = ""
    dtype: str = ""
    use_mla: bool = False
    tp_size: int = 1
    dp_size: int = 1
    lora_name: str = ""
    pp_size: int = 1
    extra: str = ""
    user_data: str = ""
    use_eagle_pop: bool = False


class _PutCounts(NamedTuple):
    num_stored: int
    num_skipped: int
    num_failed: int


class PutResult(_PutCounts):
    """How many blocks were written, were already there or being written, and could not be written.

    `num_declined` counts those that the cache chose not to take. It is no item of the tuple, which unpacks into three.
    """

    num_declined = 0

    def __new__(cls, num_stored: int, num_skipped: int, num_failed: int, num_declined: int = 0) -> "PutResult":
        result = super().__new__(cls, num_stored, num_skipped, num_failed)
        if num_declined:
            result.num_declined = num_declined
        return result

    def __repr__(self) -> str:
        return super().__repr__()[:-1] + (f", num_declined={self.num_declined})" if self.num_declined else ")")


class LocationSpec(NamedTuple):
    """Where one spec of a block is. The URI is empty for a miss."""

    spec_name: str
    uri: str


Location: TypeAlias = list[LocationSpec]


@dataclass(frozen=True)
class InstanceInfo:
    instance_group_name: str
    instance_id: str
    block_size: int
    location_spec_infos: dict[str, int]
    model_deployment: ModelDeployment
    location_spec_groups: dict[str, list[str]]
    default_query_type: QueryType

    @property
    def quota_group_name(self) -> str:
        return self.instance_group_name


class WriteLocation(NamedTuple):
    """`block_mask` selects the blocks not to write; `locations` has one entry for each of the others."""

    write_session_id: str
    block_mask: int | list[bool]
    locations: Sequence[Location]


class Metas(NamedTuple):
    locations: list[Location]
    metas: list[str]


@dataclass(frozen=True)
class CacheLocationDetail:
    location_id: str
    status: CacheLocationStatus
    storage_type: str
    spec_size: int
    create_time: int
    location_specs: Location


@dataclass(frozen=True)
class CacheMetaDetailItem:
    error_code: int
    error_message: str
    request_index: int
    block_key: int
    prev_block_key: str
    properties: dict[str, str]
    locations: list[CacheLocationDetail]


class LeaderEndpoint(NamedTuple):
    node_id: str
    host: str
    meta_rpc_port: int
    meta_http_port: int = 0
    custom_info: str = ""


class ClusterInfo(NamedTuple):
    self_node_id: str
    leader_node_id: str
    leader_endpoint: LeaderEndpoint | None
