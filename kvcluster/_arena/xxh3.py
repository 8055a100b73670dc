"""The inner steps of XXH3-64, as vector code for numba.

The xxhash package cannot be called from a compiled loop, and cannot copy while it hashes. Doing both in one pass over
memory is what lets a verified read keep up with a plain copy. The tests hold the result to that package's.
"""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from kvcluster._core.kernels import emit_prefetch

STRIPE_BYTES = LINE_BYTES = 64
STRIPES_PER_ROUND = 16
PRIME_32 = 0x9E3779B1
PRIME_64 = 0x9E3779B185EBCA87
FIRST_LANES = np.array(
    [
        *(0xC2B2AE3D, PRIME_64, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9),
        *(0x85EBCA77C2B2AE63, 0x85EBCA77, 0x27D4EB2F165667C5, PRIME_32),
    ],
    np.uint64,
)
# The algorithm's default secret, and where in it each step reads.
SECRET = np.frombuffer(
    bytes.fromhex(
        "b8fe6c3923a44bbe7c01812cf721ad1cded46de9839097db7240a4a4b7b3671fcb79e64eccc0e578825ad07dccff7221"
        "b8084674f743248ee03590e6813a264c3c2852bb91c300cb88d0658b1b532ea371644897a20df94e3819ef46a9deacd8"
        "a8fa763fe39c343ff9dcbbc7c70b4f1d8a51e04bcdb45931c89f7ec9d9787364eac5ac8334d3ebc3c581a0fffa1363eb"
        "170ddd51b7f0da49d316552629d4689e2b16be587d47a1fc8ff8b8d17ad031ce45cb3a8f95160428afd7fbcabb4b407e"
    ),
    np.uint8,
).copy()
SCRAMBLE_OFFSET = 128
LAST_STRIPE_OFFSET = 121
MERGE_OFFSET = 11

_I8, _I32, _I64, _I128 = map(ir.IntType, (8, 32, 64, 128))
_LANES = ir.VectorType(_I64, 8)


def _splat(value: int) -> Any:
    return ir.Constant(_LANES, [value] * 8)


def _pointer(builder: Any, address: Any, value_type: Any = _LANES) -> Any:
    return builder.inttoptr(address, value_type.as_pointer())


def _load(builder: Any, address: Any) -> Any:
    return builder.load(_pointer(builder, address), align=1)


def _store(builder: Any, value: Any, address: Any, align: int = 1) -> Any:
    return builder.store(value, _pointer(builder, address), align=align)


def _step(emit: Callable[..., Any], result: Any = numba.void) -> Callable[..., Any]:
    """Make `emit(builder, ...)` a function that kernels call without the builder. Arguments are addresses or counts."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        value = emit(builder, *arguments)
        return context.get_dummy_value() if value is None else value

    @functools.wraps(emit)
    def typed(_typing_context: Any, *argument_types: Any) -> Any:
        return result(*[numba.int64] * len(argument_types)), generate

    step: Callable[..., Any] = intrinsic(typed)
    return step


def _absorb(builder: Any, state: Any, secret: Any, source: Any, ahead: Any, target: Any, num_stripes: Any) -> None:
    """Hash stripes into the lanes at `state`, prefetch as many at `ahead`, and copy them to `target` if given."""
    lanes = cgutils.alloca_once_value(builder, _load(builder, state))
    with cgutils.for_range(builder, num_stripes) as loop:
        offset = builder.mul(loop.index, _I64(STRIPE_BYTES))
        emit_prefetch(builder, _pointer(builder, builder.add(ahead, offset)))
        # One load serves both the copy and the hash, so the hash is that of the copy even if the source changes.
        data = _load(builder, builder.add(source, offset))
        if target is not None:
            _store(builder, data, builder.add(target, offset))
        keyed = builder.xor(data, _load(builder, builder.add(secret, builder.mul(loop.index, _I64(8)))))
        product = builder.mul(builder.and_(keyed, _splat(0xFFFFFFFF)), builder.lshr(keyed, _splat(32)))
        swapped = builder.shuffle_vector(data, data, ir.Constant(ir.VectorType(_I32, 8), [1, 0, 3, 2, 5, 4, 7, 6]))
        builder.store(builder.add(builder.load(lanes), builder.add(product, swapped)), lanes)
    _store(builder, builder.load(lanes), state)


absorb_and_copy = _step(_absorb)


@_step
def absorb(builder: Any, state: Any, secret: Any, source: Any, ahead: Any, num_stripes: Any) -> None:
    _absorb(builder, state, secret, source, ahead, None, num_stripes)


@_step
def scramble(builder: Any, state: Any, secret: Any) -> None:
    lanes = _load(builder, state)
    lanes = builder.xor(builder.xor(lanes, builder.lshr(lanes, _splat(47))), _load(builder, secret))
    _store(builder, builder.mul(lanes, _splat(PRIME_32)), state)


@functools.partial(_step, result=numba.uint64)
def merge(builder: Any, state: Any, secret: Any, num_bytes: Any) -> Any:
    keyed = builder.xor(_load(builder, state), _load(builder, secret))
    total = builder.mul(num_bytes, _I64(PRIME_64))
    for lane in range(0, 8, 2):
        left, right = (builder.zext(builder.extract_element(keyed, _I32(lane + i)), _I128) for i in (0, 1))
        product = builder.mul(left, right)
        total = builder.add(total, builder.trunc(builder.xor(product, builder.lshr(product, _I128(64))), _I64))
    total = builder.mul(builder.xor(total, builder.lshr(total, _I64(37))), _I64(0x165667919E3779F9))
    return builder.xor(total, builder.lshr(total, _I64(32)))


@_step
def stream_lines(builder: Any, target: Any, source: Any, num_lines: Any) -> None:
    """Write whole cache lines past the cache, to a target that is aligned to one. `finish_stores` must follow."""
    with cgutils.for_range(builder, num_lines) as loop:
        offset = builder.mul(loop.index, _I64(LINE_BYTES))
        store = _store(builder, _load(builder, builder.add(source, offset)), builder.add(target, offset), LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))


@_step
def finish_stores(builder: Any) -> None:
    builder.fence("seq_cst")


@_step
def move_line(builder: Any, target: Any, source: Any) -> None:
    """The two may overlap."""
    _store(builder, _load(builder, source), target)


@_step
def copy_bytes(builder: Any, target: Any, source: Any, num_bytes: Any) -> None:
    cgutils.raw_memcpy(builder, _pointer(builder, target, _I8), _pointer(builder, source, _I8), num_bytes, 1)


@_step
def prefetch(builder: Any, address: Any) -> None:
    emit_prefetch(builder, _pointer(builder, address))
