"""Messages to and from proto3 JSON, for the kinds of field that the protocol has.

protobuf's own `json_format` takes microseconds for each token of a prompt, rounds large keys that are written as
floats, takes text for an empty message, and changes its keywords between releases. The tests compare the two.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import msgspec

from kvcluster._tair.gateway.schema import Proto

_Convert = Callable[[Any], Any]


def from_json(body: bytes, message_class: type[Proto]) -> Proto:
    """Raises `ValueError`. Unknown fields and unknown names of enum values are ignored."""
    try:
        return message_class(**_read_message(message_class.DESCRIPTOR, msgspec.json.decode(body)))
    except RecursionError:
        raise ValueError("the body is nested too deeply") from None
    except (msgspec.DecodeError, OverflowError) as error:
        raise ValueError(str(error)) from None


def to_json_object(message: Proto) -> dict[str, Any]:
    """Every field under its own name, except messages and members of a oneof that are not set."""
    return {
        name: write(getattr(message, name))
        for name, has_presence, write in _writers(message.DESCRIPTOR)
        if not has_presence or message.HasField(name)
    }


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


@cache
def _writers(descriptor: Any) -> list[tuple[str, bool, _Convert]]:
    return [(field.name, field.has_presence, _writer(field)) for field in descriptor.fields]


def _writer(field: Any) -> _Convert:
    write: _Convert
    if field.message_type is not None:
        if field.message_type.GetOptions().map_entry:
            return dict
        write = to_json_object
    elif field.enum_type is not None:
        write = partial(_write_enum, {value.number: value.name for value in field.enum_type.values})
    else:
        write = str if field.type == field.TYPE_INT64 else lambda value: value
    return (lambda values: [*map(write, values)]) if _is_repeated(field) else write


def _write_enum(names: dict[int, str], number: int) -> str | int:
    return names.get(number, number)


def _is_repeated(field: Any) -> bool:
    # protobuf 7 has only the first of these, and protobuf 4 and 5 only the second.
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED)
