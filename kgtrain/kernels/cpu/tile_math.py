"""Lane-by-lane arithmetic on tiles. Scalars, single rows and single columns broadcast.

Nothing is reordered or fused unless the kernel says `fma`, so a value does not depend on the
shape of the tile that computed it, nor on its place there.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from kgtrain.kernels.cpu.jit import FEATURES, LANES, inline
from kgtrain.kernels.cpu.tiles import FLOATS, INTS, ZERO, Tile, TileType, call, splat


def _define(function: Any, arity: int, emit: Callable[..., Any]) -> None:
    """Give `function` a meaning on tiles: `emit(builder, *registers)` for each register."""

    class Typing(AbstractTemplate):
        key = function

        def generic(self, operands: Sequence[Any], _: Any) -> Any:
            tiles = [operand for operand in operands if isinstance(operand, TileType)]
            if not tiles:
                return None
            shape = TileType(max(t.rows for t in tiles), max(t.vectors for t in tiles))
            return shape(*(kind if kind in tiles else types.float32 for kind in operands))

    def generate(_: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        def register(kind: Any, value: Any, row: int, vector: int) -> Any:
            if not isinstance(kind, TileType):
                return splat(builder, value)
            cell = row % kind.rows * kind.vectors + vector % kind.vectors
            return builder.extract_value(value, cell)

        operands = list(zip(signature.args, values, strict=True))
        results = [
            emit(builder, *(register(*operand, *cell) for operand in operands))
            for cell in signature.return_type.cells()
        ]
        return cgutils.pack_array(builder, results)

    infer_global(function, types.Function(Typing))
    for position in range(arity):  # the first tile may be any operand
        kinds = [types.Float] * position + [TileType] + [types.Any] * (arity - position - 1)
        lower_builtin(function, *kinds)(generate)


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Tile]:
    def function(*operands: Tile) -> Tile:
        raise TypeError(f"{emit.__name__} exists only inside kernels")

    function.__name__ = function.__qualname__ = emit.__name__
    _define(function, emit.__code__.co_argcount - 1, emit)
    return function


def _standard(builder: Any, name: str, *operands: Any) -> Any:
    return call(builder, f"llvm.{name}.v{LANES}f32", FLOATS, operands)


def _bits(value: int) -> Any:
    return ir.Constant(INTS, [value] * LANES)


for _operators, _instruction in [
    ((operator.add, operator.iadd), ir.IRBuilder.fadd),
    ((operator.sub, operator.isub), ir.IRBuilder.fsub),
    ((operator.mul, operator.imul), ir.IRBuilder.fmul),
    ((operator.truediv,), ir.IRBuilder.fdiv),
]:
    for _operator in _operators:
        _define(_operator, 2, _instruction)
_define(operator.neg, 1, ir.IRBuilder.fneg)
_define(abs, 1, lambda builder, x: _standard(builder, "fabs", x))


@_lanewise
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c."""
    return _standard(builder, "fmuladd", a, b, c)


@_lanewise
def sqrt(builder: Any, x: Any) -> Any:
    return _standard(builder, "sqrt", x)


@_lanewise
def rsqrt_estimate(builder: Any, x: Any) -> Any:
    """1 / sqrt(x) to 11 bits or more."""
    if LANES == 16:
        return call(builder, "llvm.x86.avx512.rsqrt14.ps.512", FLOATS, [x, x, ir.IntType(16)(-1)])
    if LANES == 8:
        return call(builder, "llvm.x86.avx.rsqrt.ps.256", FLOATS, [x])
    return builder.fdiv(ir.Constant(FLOATS, [1.0] * LANES), _standard(builder, "sqrt", x))


@_lanewise
def if_less(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` where a < b; `otherwise` elsewhere, and where either is NaN."""
    return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)


@_lanewise
def times_sign(builder: Any, value: Any, x: Any) -> Any:
    """value * sign(x), where the sign of zero is zero."""
    sign = builder.and_(builder.bitcast(x, INTS), _bits(1 << 31))
    flipped = builder.bitcast(builder.xor(builder.bitcast(value, INTS), sign), FLOATS)
    return builder.select(builder.fcmp_unordered("!=", x, ZERO), flipped, ZERO)


@_lanewise
def _nearest_whole(builder: Any, x: Any) -> Any:
    return _standard(builder, "rint", x)


@_lanewise
def _two_to_the(builder: Any, n: Any) -> Any:
    """2 ** n for whole n in [-126, 127]; zero for -127."""
    exponent = builder.add(builder.fptosi(n, INTS), _bits(127))
    return builder.bitcast(builder.shl(exponent, _bits(23)), FLOATS)


# A bfloat16 is the upper half of a float32, so one float's place holds a *pair* of them.


def _rounded(builder: Any, x: Any) -> Any:
    return builder.and_(builder.add(builder.bitcast(x, INTS), _bits(0x8000)), _bits(0xFFFF0000))


def _pair(builder: Any, low: Any, high: Any) -> Any:
    low = builder.lshr(_rounded(builder, low), _bits(16))
    return builder.bitcast(builder.or_(low, _rounded(builder, high)), FLOATS)


@_lanewise
def round_to_bfloat16(builder: Any, x: Any) -> Any:
    return builder.bitcast(_rounded(builder, x), FLOATS)


@_lanewise
def pair_lanes(builder: Any, a: Any, b: Any) -> Any:
    """The pairs (a[0], b[0]), (a[1], b[1]), ..."""
    return _pair(builder, a, b)


@_lanewise
def first_of_pairs(builder: Any, pairs: Any) -> Any:
    return builder.bitcast(builder.shl(builder.bitcast(pairs, INTS), _bits(16)), FLOATS)


@_lanewise
def second_of_pairs(builder: Any, pairs: Any) -> Any:
    return builder.bitcast(builder.and_(builder.bitcast(pairs, INTS), _bits(0xFFFF0000)), FLOATS)


@_lanewise
def fma_pairs(builder: Any, a: Any, b: Any, total: Any) -> Any:
    """total + the dot product of the pairs a and b, in float32."""
    pairs = [builder.bitcast(a, INTS), builder.bitcast(b, INTS)]
    if LANES == 16 and "avx512bf16" in FEATURES:
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, [total, *pairs])
    highs = [builder.and_(pair, _bits(0xFFFF0000)) for pair in pairs]
    lows = [builder.shl(pair, _bits(16)) for pair in pairs]
    for halves in (highs, lows):
        total = _standard(builder, "fmuladd", *(builder.bitcast(h, FLOATS) for h in halves), total)
    return total


# A float's place also holds a pair of int16, or the int32 sum of their products.

_SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)
_MADD = {16: ("avx512bw", "avx512.pmaddw.d.512"), 8: ("avx2", "avx2.pmadd.wd")}
_ROUNDER = 1.5 * 2**23  # added to a small float, it leaves the nearest integer in the low bits


@_lanewise
def power_of_two_below(builder: Any, x: Any) -> Any:
    """The greatest that is at most x > 0. A NaN gives an infinity."""
    return builder.bitcast(builder.and_(builder.bitcast(x, INTS), _bits(0x7F800000)), FLOATS)


def _packed(builder: Any, values: Sequence[Any], factor: Any) -> Any:
    """The nearest integers to each value * factor, which must fit, side by side."""
    rounder, bits, word = ir.Constant(FLOATS, [_ROUNDER] * LANES), 32 // len(values), _bits(0)
    for place, x in enumerate(values):
        whole = builder.bitcast(_standard(builder, "fmuladd", x, factor, rounder), INTS)
        part = builder.shl(builder.and_(whole, _bits(2**bits - 1)), _bits(place * bits))
        word = builder.or_(word, part)
    return builder.bitcast(word, FLOATS)


def _part(builder: Any, word: Any, place: int, bits: int, is_signed: bool = True) -> Any:
    top = builder.shl(builder.bitcast(word, INTS), _bits(32 - bits * (place + 1)))
    return (builder.ashr if is_signed else builder.lshr)(top, _bits(32 - bits))


def _madd(builder: Any, a: Any, b: Any) -> Any:
    feature, name = _MADD.get(LANES, ("sse2", "sse2.pmadd.wd"))
    if feature in FEATURES:
        return call(
            builder, f"llvm.x86.{name}", INTS, [builder.bitcast(x, _SHORTS) for x in (a, b)]
        )
    return builder.add(*(builder.mul(*(_part(builder, x, n, 16) for x in (a, b))) for n in (0, 1)))


@_lanewise
def pair_int16(builder: Any, a: Any, b: Any, factor: Any) -> Any:
    return _packed(builder, [a, b], factor)


@_lanewise
def add_int16_products(builder: Any, a: Any, b: Any, total: Any) -> Any:
    """The int32 total + the dot product of the pairs a and b. With VNNI that is one instruction."""
    return builder.bitcast(builder.add(builder.bitcast(total, INTS), _madd(builder, a, b)), FLOATS)


@_lanewise
def from_int32(builder: Any, total: Any) -> Any:
    return builder.sitofp(builder.bitcast(total, INTS), FLOATS)


# Or it holds four int8, a *quad*. Without VNNI the sum of their products is held as two int16, one
# for each pair. Those may wrap around on the way, as long as the result fits.

_VNNI = {16: "avx512vnni", 8: "avxvnni"}.get(LANES) in FEATURES
_SUMS_IN_INT16 = LANES == 8 and "avx2" in FEATURES and not _VNNI


@_lanewise
def quad_int8(builder: Any, a: Any, b: Any, c: Any, d: Any, factor: Any) -> Any:
    return _packed(builder, [a, b, c, d], factor)


@_lanewise
def unsigned(builder: Any, quads: Any) -> Any:
    """Each int8 + 128."""
    return builder.bitcast(builder.xor(builder.bitcast(quads, INTS), _bits(0x80808080)), FLOATS)


@_lanewise
def add_int8_products(builder: Any, a: Any, b: Any, total: Any) -> Any:
    """total + the dot product of the unsigned quads a, and the quads b, which lie within ±64."""
    if _SUMS_IN_INT16:
        quads = [builder.bitcast(x, ir.VectorType(ir.IntType(8), 4 * LANES)) for x in (a, b)]
        dots = call(builder, "llvm.x86.avx2.pmadd.ub.sw", _SHORTS, quads)
        return builder.bitcast(builder.add(builder.bitcast(total, _SHORTS), dots), FLOATS)
    total, a, b = (builder.bitcast(x, INTS) for x in (total, a, b))
    if _VNNI:
        total = call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, [total, a, b])
    for n in () if _VNNI else range(4):
        factors = _part(builder, a, n, 8, is_signed=False), _part(builder, b, n, 8)
        total = builder.add(total, builder.mul(*factors))
    return builder.bitcast(total, FLOATS)


@_lanewise
def from_int8_sums(builder: Any, total: Any, less: Any) -> Any:
    """The difference of two totals, as a float."""
    kind = _SHORTS if _SUMS_IN_INT16 else INTS
    whole = builder.sub(builder.bitcast(total, kind), builder.bitcast(less, kind))
    return builder.sitofp(
        _madd(builder, whole, _bits(0x10001)) if kind is _SHORTS else whole, FLOATS
    )


# libm's functions take one float at a time. These series are as exact as float32 on their ranges.
_EXP = tuple(math.log(2) ** n / math.factorial(n) for n in range(7, -1, -1))
_ATANH = tuple(2 / n for n in range(13, 0, -2))
_SIN = tuple((-1) ** (n // 2) * math.pi**n / math.factorial(n) for n in range(13, 0, -2))
_COS = tuple((-1) ** (n // 2) * math.pi**n / math.factorial(n) for n in range(12, -1, -2))
_LOG2_E = math.log2(math.e)


@inline
def _polynomial(coefficients: tuple[float, ...], x: Tile) -> Tile:
    value = fma(x, coefficients[0], coefficients[1])
    for power in range(2, len(coefficients)):
        value = fma(value, x, coefficients[power])
    return value


@inline
def maximum(a: Tile, b: Tile) -> Tile:
    """The larger of the two; NaN where `a` is."""
    return if_less(a, b, b, a)


@inline
def exp_nonpositive(x: Tile) -> Tile:
    power = maximum(x * _LOG2_E, -127.0)
    whole = _nearest_whole(power)
    return _polynomial(_EXP, power - whole) * _two_to_the(maximum(-127.0, whole))


@inline
def log1p_unit(x: Tile) -> Tile:
    """log(1 + x) for x in [0, 1], as 2 atanh(x / (2 + x))."""
    z = x / (2.0 + x)
    return z * _polynomial(_ATANH, z * z)


@inline
def cos_sin(turns: Tile) -> tuple[Tile, Tile]:
    """The cosine and sine of 2 pi turns, by way of half the angle."""
    t = turns - _nearest_whole(turns)
    cos, sin = _polynomial(_COS, t * t), t * _polynomial(_SIN, t * t)
    return cos * cos - sin * sin, 2.0 * sin * cos
