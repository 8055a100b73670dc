"""The inner steps of XXH3-64, as vector code for numba.

The xxhash package cannot be called from a compiled loop, and cannot copy while it hashes. Doing both in one pass over
memory is what lets a verified read keep up with a plain copy. The tests hold the result to that package's.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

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

_I32, _I64, _I128 = ir.IntType(32), ir.IntType(64), ir.IntType(128)
_LANES = ir.VectorType(_I64, 8)


def _splat(value: int) -> Any:
    return ir.Constant(_LANES, [value] * 8)


def _load(builder: Any, address: Any, value_type: Any = _LANES) -> Any:
    return builder.load(builder.inttoptr(address, value_type.as_pointer()), align=1)


def _store(builder: Any, value: Any, address: Any, align: int = 1) -> Any:
    return builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=align)


def _prefetch_line(builder: Any, address: Any) -> None:
    function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
    function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, cgutils.voidptr_t), _I32(0), _I32(3), _I32(1)])


def _absorber(copies: bool) -> Callable[[int, int, int, int, int, int], None]:
    """Make `absorb(lanes, secret, source, ahead, target, num_stripes)`. It prefetches as many stripes at `ahead`."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        lanes_address, secret, source, ahead, target, num_stripes = arguments
        lanes = cgutils.alloca_once_value(builder, _load(builder, lanes_address))
        with cgutils.for_range(builder, num_stripes) as loop:
            offset = builder.mul(loop.index, _I64(STRIPE_BYTES))
            _prefetch_line(builder, builder.add(ahead, offset))
            # One load serves both the copy and the hash, so the hash is that of the copy even if the source changes.
            data = _load(builder, builder.add(source, offset))
            if copies:
                _store(builder, data, builder.add(target, offset))
            keyed = builder.xor(data, _load(builder, builder.add(secret, builder.mul(loop.index, _I64(8)))))
            product = builder.mul(builder.and_(keyed, _splat(0xFFFFFFFF)), builder.lshr(keyed, _splat(32)))
            swapped = builder.shuffle_vector(data, data, ir.Constant(ir.VectorType(_I32, 8), [1, 0, 3, 2, 5, 4, 7, 6]))
            builder.store(builder.add(builder.load(lanes), builder.add(product, swapped)), lanes)
        _store(builder, builder.load(lanes), lanes_address)
        return context.get_dummy_value()

    def absorb(_context: Any, lanes: Any, secret: Any, source: Any, ahead: Any, target: Any, num_stripes: Any) -> Any:
        return numba.void(*[numba.int64] * 6), generate

    compiled: Callable[[int, int, int, int, int, int], None] = intrinsic(absorb)
    return compiled


absorb = _absorber(copies=False)
absorb_and_copy = _absorber(copies=True)


def _stream_lines(_typing_context: Any, target: Any, source: Any, num_lines: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        target, source, num_lines = arguments
        with cgutils.for_range(builder, num_lines) as loop:
            offset = builder.mul(loop.index, _I64(LINE_BYTES))
            line = _load(builder, builder.add(source, offset))
            store = _store(builder, line, builder.add(target, offset), LINE_BYTES)
            store.set_metadata("nontemporal", builder.module.add_metadata([_I32(1)]))
        return context.get_dummy_value()

    return numba.void(*[numba.int64] * 3), generate


def _move_line(_typing_context: Any, target: Any, source: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        _store(builder, _load(builder, arguments[1]), arguments[0])
        return context.get_dummy_value()

    return numba.void(numba.int64, numba.int64), generate


def _prefetch(_typing_context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        _prefetch_line(builder, arguments[0])
        return context.get_dummy_value()

    return numba.void(numba.int64), generate


def _scramble(_typing_context: Any, lanes: Any, secret: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        lanes = _load(builder, arguments[0])
        lanes = builder.xor(builder.xor(lanes, builder.lshr(lanes, _splat(47))), _load(builder, arguments[1]))
        _store(builder, builder.mul(lanes, _splat(PRIME_32)), arguments[0])
        return context.get_dummy_value()

    return numba.void(numba.int64, numba.int64), generate


def _merge(_typing_context: Any, lanes: Any, secret: Any, num_bytes: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        keyed = builder.xor(_load(builder, arguments[0]), _load(builder, arguments[1]))
        total = builder.mul(arguments[2], _I64(PRIME_64))
        for lane in range(0, 8, 2):
            left, right = (builder.zext(builder.extract_element(keyed, _I32(lane + i)), _I128) for i in (0, 1))
            product = builder.mul(left, right)
            total = builder.add(total, builder.trunc(builder.xor(product, builder.lshr(product, _I128(64))), _I64))
        total = builder.mul(builder.xor(total, builder.lshr(total, _I64(37))), _I64(0x165667919E3779F9))
        return builder.xor(total, builder.lshr(total, _I64(32)))

    return numba.uint64(numba.int64, numba.int64, numba.int64), generate


def _copy_bytes(_typing_context: Any, target: Any, source: Any, num_bytes: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        target, source = (builder.inttoptr(address, cgutils.voidptr_t) for address in arguments[:2])
        cgutils.raw_memcpy(builder, target, source, arguments[2], 1)
        return context.get_dummy_value()

    return numba.void(*[numba.int64] * 3), generate


def _finish_stores(_typing_context: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        builder.fence("seq_cst")
        return context.get_dummy_value()

    return numba.void(), generate


scramble: Callable[[int, int], None] = intrinsic(_scramble)
merge: Callable[[int, int, int], int] = intrinsic(_merge)
copy_bytes: Callable[[int, int, int], None] = intrinsic(_copy_bytes)
# The two may overlap.
move_line: Callable[[int, int], None] = intrinsic(_move_line)
prefetch: Callable[[int], None] = intrinsic(_prefetch)
# Writes whole cache lines past the cache, to a target that is aligned to one. `finish_stores` must follow.
stream_lines: Callable[[int, int, int], None] = intrinsic(_stream_lines)
finish_stores: Callable[[], None] = intrinsic(_finish_stores)
