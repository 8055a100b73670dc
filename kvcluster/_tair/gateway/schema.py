"""The protocol's services and message classes.

They come from a descriptor set, which every release of protobuf can load, unlike generated modules. The pool is
private, so tair-kvcache's own generated code can be imported into the same process.
"""

from importlib.resources import files
from typing import Any, NamedTuple, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# An instance of a class that is made at run time.
Proto: TypeAlias = Any

META = "kv_cache_manager.proto.meta.MetaService"
ADMIN = "kv_cache_manager.proto.admin.AdminService"
EVENT_STREAM = "kv_cache_manager.proto.optimizer.OptimizerEventStreamService"


class Method(NamedTuple):
    name: str
    request_class: type[Proto]
    response_class: type[Proto]

    @property
    def http_path(self) -> str:
        return f"/api/{self.name[0].lower()}{self.name[1:]}"


def _load() -> descriptor_pool.DescriptorPool:
    pool = descriptor_pool.DescriptorPool()
    data = (files("kvcluster._tair.gateway") / "protos" / "descriptors.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(data).file:
        pool.AddSerializedFile(file.SerializeToString())
    return pool


POOL = _load()


def methods_of(service: str) -> dict[str, Method]:
    class_of = message_factory.GetMessageClass
    return {
        method.name: Method(method.name, class_of(method.input_type), class_of(method.output_type))
        for method in POOL.FindServiceByName(service).methods
    }


def enum_name(message: Proto, field: str) -> str:
    """The name of a field's value. Raises `ValueError` for a number that has none."""
    number = getattr(message, field)
    if (value := message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number.get(number)) is None:
        raise ValueError(f"{number} is not a value of {field}")
    return str(value.name)
