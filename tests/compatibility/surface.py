"""All that users' programs may rely on, a line each. `python -m tests.compatibility.surface` records it."""

import ast
import dataclasses
import enum
import inspect
import re
import typing
from importlib import import_module
from pathlib import Path

import msgspec
import pydantic
import typer

import kvcluster
from kvcluster._cli import app
from kvcluster._gateway import schema
from kvcluster._metrics.definitions import METRICS, PREFIX
from kvcluster._wire import codec
from kvcluster.integrations._vllm.ledger import COUNTERS
from kvcluster.integrations._vllm.settings import Settings
from kvcluster.worker._tree import stats as tree_stats

RECORD = Path(__file__).with_name("surface.txt")
PACKAGES = ["kvcluster", "kvcluster.events", "kvcluster.worker", "kvcluster.integrations.transformers"]
_ONLY_RETURNED = {
    "kvcluster.Cluster",
    "kvcluster.worker.TreeRequest",
    "kvcluster.integrations.transformers.Conversation",
}
_PROTOCOLS = {"__init__", "__enter__", "__aenter__", "__iter__", "__len__", "__getitem__", "__call__"}


def surface():
    return sorted(
        {*_python(), *_command_line(typer.main.get_command(app), "kvcluster"), *_metrics(), *_routes(), *_messages()}
    )


def _python():
    pending = [
        (f"{package}.{name}", getattr(import_module(package), name))
        for package in PACKAGES
        for name in import_module(package).__all__
    ]
    yield from (f"vllm-setting {name}" for name in Settings.model_fields)
    seen = {value for _, value in pending if inspect.isclass(value)}
    while pending:
        name, value = pending.pop(0)
        if not inspect.isclass(value):
            yield f"python {name}{_parameters(value) if callable(value) else ''}"
            continue
        yield f"python {name}"
        for member, text, annotation in _members(value):
            if member == "__init__" and (name.startswith("<") or name in _ONLY_RETURNED):
                continue
            yield f"python {name}.{member}{text}"
            # What a public call returns is public too, although it has no name to be imported by.
            for found in _our_classes(annotation):
                if found not in seen:
                    seen.add(found)
                    pending.append((f"<{found.__name__}>", found))


def _members(cls):
    if issubclass(cls, enum.Enum):
        yield from ((member.name, f" = {member.value!r}", None) for member in cls)
        return
    if issubclass(cls, pydantic.BaseModel):
        fields = {name: field.annotation for name, field in cls.model_fields.items()}
    elif issubclass(cls, msgspec.Struct | tuple) or dataclasses.is_dataclass(cls):
        fields = _hints(cls)
    else:
        fields = {}
    yield from ((name, "", annotation) for name, annotation in fields.items() if not name.startswith("_"))
    for base in filter(_is_ours, cls.__mro__):
        yield from ((name, "", None) for name in _attributes(base))
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            if inspect.isfunction(function) and (name in _PROTOCOLS or not name.startswith("_")):
                text = "" if isinstance(member, property) else _parameters(function)
                yield name, text, _hints(function).get("return")


def _attributes(cls):
    """The public names that its methods assign to `self`."""
    for node in ast.walk(ast.parse(inspect.getsource(cls))):
        is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_assigned and ast.unparse(node.value) == "self" and not node.attr.startswith("_"):
            yield node.attr


def _hints(value):
    try:
        return typing.get_type_hints(value)
    except NameError:
        return dict.fromkeys(value.__annotations__)


def _is_ours(cls):
    return cls.__module__.startswith("kvcluster")


def _our_classes(annotation):
    if inspect.isclass(annotation) and _is_ours(annotation):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _our_classes(argument)


def _parameters(function):
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    text = str(inspect.Signature([each for each in parameters if each.name not in ("self", "cls")]))
    return re.sub(r"<(\w+\.\w+): \d+>", r"\1", text)


def _command_line(command, path):
    yield f"command {path}"
    for parameter in command.params:
        names = [*parameter.opts, *parameter.secondary_opts]
        yield from (f"command {path} {name if name.startswith('-') else name.upper()}" for name in names)
    for name, child in getattr(command, "commands", {}).items():
        yield from _command_line(child, f"{path} {name}")


def _metrics():
    for metric in METRICS.values():
        labels = [metric.owner, metric.variant and f"{metric.variant}={'|'.join(metric.variants)}"]
        yield f"metric {PREFIX}{metric.name} {metric.kind} {' '.join(filter(None, labels))}".strip()
    yield from (f"metric vllm:kvcluster_{name}_total" for name in COUNTERS)
    for metric in vars(tree_stats._metrics()).values():
        suffix = "_total" if metric._type == "counter" else ""
        yield f"metric {metric._name}{suffix} {metric._type} {' '.join(metric._labelnames)}"


def _routes():
    yield "route GET /metrics"
    for service in (schema.META, schema.ADMIN, schema.EVENT_STREAM):
        for method in schema.methods_of(service).values():
            yield f"route gRPC /{service}/{method.name}"
            if service != schema.EVENT_STREAM:
                yield f"route POST {method.http_path} of {service.rpartition('.')[2]}"


def _messages():
    """Each release serves the previous one's clients, so fields may only be appended."""
    for message in msgspec.inspect.type_info(codec.decoder.type).types:
        yield f"wire {message.tag} needs {sum(field.required for field in message.fields)}"
        yield from (f"wire {message.tag} {index} {field.name}" for index, field in enumerate(message.fields))


if __name__ == "__main__":
    assert Path(kvcluster.__file__).parents[1] == Path(__file__).parents[2]
    RECORD.write_text("".join(f"{line}\n" for line in surface()))
