"""Turning a few pairs of channels at once, written as LLVM vectors.

A head has too few pairs for the compiler's own vectorizer, whose overlap checks and scalar tails would be paid for on
every token. numba has no 16-bit floats, so an array's type says what it holds: see `KERNEL_VIEWS`.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

KERNEL_VIEWS: dict[str, type[np.generic]] = {"bfloat16": np.uint16, "float16": np.int16, "float32": np.float32}


class _Vectors:
    """Emits code for `lanes` values, which are stored as `element` and computed as float32."""

    def __init__(self, builder: Any, element: Any, lanes: int) -> None:
        self.builder, self.element, self.lanes = builder, element, lanes
        self.floats, self.words, self.halves = (
            ir.VectorType(scalar, lanes) for scalar in (ir.FloatType(), ir.IntType(32), ir.IntType(16))
        )

    def load(self, pointer: Any, index: Any) -> Any:
        builder = self.builder
        if self.element == numba.float32:
            return builder.load(self._at(pointer, index, self.floats), align=1)
        bits = builder.zext(builder.load(self._at(pointer, index, self.halves), align=1), self.words)
        widened = builder.shl(bits, self._each(16)) if self.element == numba.uint16 else self._from_float16(bits)
        return builder.bitcast(widened, self.floats)

    def store(self, values: Any, pointer: Any, index: Any, truncate: bool) -> None:
        builder = self.builder
        if self.element != numba.float32:
            bits = builder.bitcast(values, self.words)
            if self.element == numba.int16:
                bits = self._to_float16(bits)
            else:
                # A NaN here is the processor's own or came from a bf16, so its low half is zero and it survives both.
                bits = builder.lshr(bits, self._each(16)) if truncate else self._round_off(bits, 16)
            values = builder.trunc(bits, self.halves)
        builder.store(values, self._at(pointer, index, values.type), align=1)

    def _round_off(self, bits: Any, count: int) -> Any:
        """Drop `count` bits, rounding to the nearest and ties to even."""
        builder, each = self.builder, self._each
        is_odd = builder.and_(builder.lshr(bits, each(count)), each(1))
        return builder.lshr(builder.add(builder.add(bits, each((1 << count - 1) - 1)), is_odd), each(count))

    # LLVM's own float16 conversions call a library that numba does not link, on processors without F16C.

    def _from_float16(self, bits: Any) -> Any:
        builder, each = self.builder, self._each
        magnitude = builder.shl(builder.and_(bits, each(0x7FFF)), each(13))
        rebiased = builder.fmul(builder.bitcast(magnitude, self.floats), self.floats([2.0**112] * self.lanes))
        is_finite = builder.icmp_signed("<", magnitude, each(0x7C00 << 13))
        widened = builder.select(
            is_finite, builder.bitcast(rebiased, self.words), builder.or_(magnitude, each(0x7F800000))
        )
        return builder.or_(widened, builder.shl(builder.and_(bits, each(0x8000)), each(16)))

    def _to_float16(self, bits: Any) -> Any:
        builder, each = self.builder, self._each
        magnitude = builder.and_(bits, each(0x7FFFFFFF))
        # The last place of 0.5 is the smallest float16, so adding it rounds a subnormal into the low bits.
        aligned = builder.fadd(builder.bitcast(magnitude, self.floats), self.floats([0.5] * self.lanes))
        narrowed = builder.sub(builder.bitcast(aligned, self.words), each(0x3F000000))
        normal = self._round_off(builder.sub(magnitude, each(112 << 23)), 13)
        for least, result in ((113 << 23, normal), (143 << 23, each(0x7C00)), (0x7F800001, each(0x7E00))):
            narrowed = builder.select(builder.icmp_signed(">=", magnitude, each(least)), result, narrowed)
        return builder.or_(narrowed, builder.and_(builder.lshr(bits, each(16)), each(0x8000)))

    def _each(self, value: int) -> Any:
        return self.words([value] * self.lanes)

    def _at(self, pointer: Any, index: Any, vector_type: Any) -> Any:
        return self.builder.bitcast(self.builder.gep(pointer, [index]), vector_type.as_pointer())


def _pick(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(ir.IntType(32), len(lanes))(lanes))


def turner(num_pairs: int, *, adjacent: bool) -> Callable[..., None]:
    """`turn(data, dst, src, gap, cosines, sines, pair, truncate)`, which reads pairs at `src` and writes at `dst`.

    Either the pairs are `adjacent` (x y x y), or their first channels are, with the second ones `gap` further on.
    """

    def turn(
        _typing: Any, data: Any, dst: Any, src: Any, gap: Any, cosines: Any, sines: Any, pair: Any, truncate: Any
    ) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            keys, cos_table, sin_table = (
                context.make_array(signature.args[place])(context, builder, arguments[place]).data
                for place in (0, 4, 5)
            )
            _, write_at, read_at, distance, _, _, first_pair, is_truncated = arguments
            tables = _Vectors(builder, numba.float32, num_pairs)
            cos, sin = tables.load(cos_table, first_pair), tables.load(sin_table, first_pair)
            vectors = _Vectors(builder, data.dtype, 2 * num_pairs if adjacent else num_pairs)
            if adjacent:
                both = vectors.load(keys, read_at)
                x, y = (_pick(builder, both, both, list(range(side, 2 * num_pairs, 2))) for side in (0, 1))
            else:
                x, y = vectors.load(keys, read_at), vectors.load(keys, builder.add(read_at, distance))
            new_x = builder.fsub(builder.fmul(x, cos), builder.fmul(y, sin))
            new_y = builder.fadd(builder.fmul(x, sin), builder.fmul(y, cos))
            if adjacent:
                zipped = [lane + side for lane in range(num_pairs) for side in (0, num_pairs)]
                results = [(_pick(builder, new_x, new_y, zipped), write_at)]
            else:
                results = [(new_x, write_at), (new_y, builder.add(write_at, distance))]
            with builder.if_else(is_truncated) as branches:
                for branch, truncates in zip(branches, (True, False), strict=True):
                    with branch:
                        for values, index in results:
                            vectors.store(values, keys, index, truncates)
            return context.get_dummy_value()

        index = numba.int64
        return numba.void(data, index, index, index, cosines, sines, index, numba.boolean), generate

    compiled: Callable[..., None] = intrinsic(turn)
    return compiled


def _move_elements(_typing: Any, data: Any, dst: Any, src: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        start = context.make_array(data)(context, builder, arguments[0]).data
        target, source = (builder.gep(start, [index]) for index in arguments[1:3])
        cgutils.raw_memmove(builder, target, source, arguments[3], data.dtype.bitwidth // 8)
        return context.get_dummy_value()

    return numba.void(data, numba.int64, numba.int64, numba.int64), generate


# move_elements(data, dst, src, count) is memmove within one array.
move_elements: Callable[..., None] = intrinsic(_move_elements)
