"""Whose code a function or a class is, and which hooks are known to leave a model's KV as it is."""

import functools
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType
from typing import Any

# Their wrappers and decorators are part of a model as it was published.
_FRAMEWORKS = frozenset(
    ["torch", "transformers", "peft", "accelerate", "kernels", "kvcluster", *sys.stdlib_module_names]
)
# These record outputs, ask for gradients or spread the model over devices.
_NEUTRAL_HOOKS = (
    "transformers.utils.output_capturing.",
    "transformers.distributed.",
    "transformers.modeling_utils.PreTrainedModel.enable_input_require_grads.",
    "torch.distributed.",
)
_NEUTRAL_ACCELERATE_HOOKS = ("accelerate.hooks.AlignDevicesHook", "accelerate.hooks.CpuOffload")
_MAX_WRAPPERS = 32


def name_of(code: Any) -> str:
    """Where a function or class was really defined, whatever `functools.wraps` has made it say."""
    if isinstance(code, FunctionType):
        return f"{code.__globals__.get('__name__')}.{code.__code__.co_qualname}"
    if not hasattr(code, "__qualname__"):
        code = type(code)
    return f"{getattr(code, '__module__', None)}.{code.__qualname__}"


def package_of(code: Any) -> str:
    return name_of(code).partition(".")[0]


@functools.cache
def installed_version(package: str) -> str | None:
    """What stands for an installed package's code. None for a program's own, and for code that came with a model."""
    module = sys.modules.get(package)
    if package == "torch" or package in sys.stdlib_module_names:
        return ""  # Their releases compute the same.
    if package in _FRAMEWORKS or "-packages/" in (getattr(module, "__file__", None) or ""):
        return str(getattr(module, "__version__", ""))
    return None


def is_installed(code: Any) -> bool:
    return installed_version(package_of(code)) is not None


def wrappers_of(function: Any) -> Iterator[Any]:
    """A function, and then each that it wraps."""
    for _ in range(_MAX_WRAPPERS):
        function = function.__func__ if isinstance(function, MethodType | staticmethod | classmethod) else function
        yield function
        if (function := getattr(function, "__wrapped__", None)) is None:
            return


def belongs_to(function: Any, package: str) -> bool:
    """Whether the package or a framework has defined it, and all that it wraps."""
    packages = (package_of(each) if isinstance(each, FunctionType) else None for each in wrappers_of(function))
    return all(each in _FRAMEWORKS or each == package for each in packages)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def is_neutral_hook(hook: Any) -> bool:
    return name_of(hook.func if isinstance(hook, functools.partial) else hook).startswith(_NEUTRAL_HOOKS)


def is_own_forward(module: Any, forward: Any) -> bool:
    """Whether this runs the `forward` of the module's class, at most compiled or on other devices."""
    for _ in range(_MAX_WRAPPERS):
        if isinstance(forward, MethodType) and forward.__func__ is type(module).forward:
            return forward.__self__ is module
        if isinstance(forward, functools.partial) and package_of(forward.func) == "accelerate":
            if not _only_moves_tensors(getattr(module, "_hf_hook", None)):
                return False
            forward = module._old_forward
        elif name_of(forward).startswith("torch._dynamo."):
            forward = getattr(forward, "__wrapped__", None)
        else:
            return is_neutral_hook(forward)
    return False


def _only_moves_tensors(hook: Any) -> bool:
    if name_of(type(hook)) == "accelerate.hooks.SequentialHook":
        return all(map(_only_moves_tensors, hook.hooks))
    return name_of(type(hook)) in _NEUTRAL_ACCELERATE_HOOKS
