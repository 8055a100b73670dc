"""Messages to and from proto3 JSON.

protobuf's `json_format` writes the replies, but does not read the requests. It would round a large key that is written
as a float, take a text for an empty message, and spend microseconds on each token of a prompt.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import msgspec
from google.protobuf import json_format

from kvcluster._tair.gateway.calls import Fields
from kvcluster._tair.gateway.schema import Proto

_Convert = Callable[[Any], Any]
# protobuf 5.26 renamed the option that writes empty and zero fields.
_WITH_DEFAULTS: dict[str, Any] = {
    option: True
    for option in ("including_default_value_fields", "always_print_fields_with_no_presence")
    if option in inspect.signature(json_format.MessageToDict).parameters
}


def from_json(body: bytes, message_class: type[Proto]) -> Proto:
    """Raises `ValueError`. Unknown fields and unknown names of enum values are ignored."""
    try:
        return message_class(**_read_message(message_class.DESCRIPTOR, msgspec.json.decode(body)))
    except RecursionError:
        raise ValueError("the body is nested too deeply") from None
    except (msgspec.DecodeError, OverflowError) as error:
        raise ValueError(str(error)) from None


def to_json(message_class: type[Proto], fields: Fields) -> bytes:
    """Write every field under its own name, except messages and members of a oneof that are not set."""
    # Locations are JSON's objects already. There may be thousands, which `json_format` would take long to rebuild.
    ready = {"locations": fields.pop("locations")} if "locations" in fields else {}
    document = json_format.MessageToDict(message_class(**fields), preserving_proto_field_name=True, **_WITH_DEFAULTS)
    return msgspec.json.encode(document | ready)


def _read_message(descriptor: Any, document: Any) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise ValueError(f"{descriptor.name} must be an object")
    readers, fields, oneofs = _readers(descriptor), {}, set()
    for key, value in document.items():
        if value is None or key not in readers:
            continue
        name, oneof, read = readers[key]
        if name in fields or oneof in oneofs:
            raise ValueError(f"{oneof or name} is given twice")
        if oneof:
            oneofs.add(oneof)
        try:
            fields[name] = read(value)
        except (ValueError, msgspec.ValidationError) as error:
            raise ValueError(f"{key}: {error}") from None
    return fields


@cache
def _readers(descriptor: Any) -> dict[str, tuple[str, str, _Convert]]:
    return {
        key: (field.name, field.containing_oneof.name if field.containing_oneof else "", _reader(field))
        for field in descriptor.fields
        for key in (field.name, field.json_name)
    }


def _reader(field: Any) -> _Convert:
    if field.message_type is not None:
        read = partial(_read_message, field.message_type)
        return (lambda values: [*map(read, msgspec.convert(values, list))]) if _is_repeated(field) else read
    if field.enum_type is not None:
        return partial(_read_enum, {value.name: value.number for value in field.enum_type.values})
    kind: Any = {field.TYPE_STRING: str, field.TYPE_BOOL: bool, field.TYPE_DOUBLE: float}.get(field.type, int)
    # Numbers may be written as text.
    return partial(msgspec.convert, type=list[kind] if _is_repeated(field) else kind, strict=kind in (str, bool))


def _read_enum(numbers: dict[str, int], value: Any) -> int:
    if isinstance(value, str) and not value.isdigit():
        return numbers.get(value, 0)
    return msgspec.convert(value, int, strict=False)


def _is_repeated(field: Any) -> bool:
    # protobuf 7 has only the first of these, and protobuf 4 and 5 only the second.
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED)
