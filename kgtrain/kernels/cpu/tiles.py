"""A numba type for a block of floats that lives in vector registers, and its loads and stores.

A tile is `rows` x `vectors` registers of LANES floats; a plain vector is a 1 x 1 tile. Kernels
written with tiles are vectorised and blocked by construction, not at the optimiser's discretion.
Functions that take `like` use only its shape. Arithmetic is in `tile_math`.
"""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

from llvmlite import ir
from numba import float32, intp, none, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from kgtrain.kernels.cpu.jit import LANES, REGISTERS

# Inside a kernel a tile is no Python object, so there is nothing for a type checker to know.
Tile = Any

I32 = ir.IntType(32)
FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTS = ir.VectorType(I32, LANES)
ZERO = ir.Constant(FLOATS, None)


class TileType(types.Type):
    def __init__(self, rows: int, vectors: int) -> None:
        self.rows, self.vectors = rows, vectors
        super().__init__(name=f"Tile{rows}x{vectors}")

    def cells(self) -> list[tuple[int, int]]:
        return [(row, vector) for row in range(self.rows) for vector in range(self.vectors)]


@register_model(TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: TileType) -> None:
        super().__init__(manager, tile, ir.ArrayType(FLOATS, tile.rows * tile.vectors))


VECTOR = TileType(1, 1)


def call(builder: Any, name: str, returns: Any, arguments: Sequence[Any]) -> Any:
    """Emit a call to an LLVM intrinsic."""
    signature = ir.FunctionType(returns, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, arguments)


def shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(INTS, list(lanes)))


def splat(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), None)
    return shuffle(builder, builder.insert_element(empty, scalar, I32(0)), empty, [0] * LANES)


class _Row:
    """Emits accesses to one row of an array, from a given column on."""

    def __init__(self, builder: Any, array: Any, row: Any, column: Any) -> None:
        self.builder = builder
        shape = cgutils.unpack_tuple(builder, array.shape)
        strides = cgutils.unpack_tuple(builder, array.strides)
        start = builder.bitcast(array.data, cgutils.voidptr_t)
        if row is not None:
            start = builder.gep(start, [builder.mul(row, strides[0])])
        self.start = builder.gep(builder.bitcast(start, array.data.type), [column])
        self.remaining = builder.sub(shape[-1], column)

    def address(self, vector: int) -> Any:
        first = self.builder.gep(self.start, [I32(vector * LANES)])
        return self.builder.bitcast(first, FLOATS.as_pointer())

    def _either(self, vector: int, whole: Callable[[], Any], part: Callable[[Any], Any]) -> None:
        # Masks cost on CPUs without AVX-512, so only a row's last vector takes one.
        builder = self.builder
        count = builder.sub(self.remaining, self.remaining.type(vector * LANES))
        fits = builder.icmp_signed(">=", count, count.type(LANES))
        with builder.if_else(fits, likely=True) as (then, otherwise):
            with then:
                whole()
            with otherwise:
                limit = splat(builder, builder.trunc(count, I32))
                part(builder.icmp_signed("<", ir.Constant(INTS, list(range(LANES))), limit))

    def load(self, vector: int, fill: Any = ZERO) -> Any:
        builder, address = self.builder, self.address(vector)
        name = f"llvm.masked.load.v{LANES}f32.p0"
        out = cgutils.alloca_once(builder, FLOATS)
        self._either(
            vector,
            lambda: builder.store(builder.load(address, align=4), out),
            lambda on: builder.store(call(builder, name, FLOATS, [address, I32(4), on, fill]), out),
        )
        return builder.load(out)

    def store(self, vector: int, value: Any) -> None:
        builder, address = self.builder, self.address(vector)
        name = f"llvm.masked.store.v{LANES}f32.p0"
        self._either(
            vector,
            lambda: builder.store(value, address, align=4),
            lambda on: call(builder, name, ir.VoidType(), [value, address, I32(4), on]),
        )


def _rows_from(builder: Any, array: Any, first: Any, count: int) -> list[Any]:
    """Row numbers from `first` on. Past the end of the array, its last row is repeated."""
    last = builder.sub(builder.extract_value(array.shape, 0), first.type(1))
    rows = [builder.add(first, first.type(offset)) for offset in range(count)]
    return [builder.select(builder.icmp_signed("<", row, last), row, last) for row in rows]


class _Registers(list[Any]):
    """A tile, as the code of an intrinsic gets it."""

    def __init__(self, kind: TileType, registers: Sequence[Any]) -> None:
        super().__init__(registers)
        self.kind = kind


def _intrinsic(typing: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Make an intrinsic of a function that emits its code.

    `typing` gives its signature, from numba's context and the types of a call's arguments.
    """

    def generate(emit: Any, context: Any, builder: Any, signature: Any, values: Any) -> Any:
        def unwrap(kind: Any, value: Any) -> Any:
            if isinstance(kind, TileType):
                return _Registers(kind, cgutils.unpack_tuple(builder, value))
            is_array = isinstance(kind, types.Array)
            return context.make_array(kind)(context, builder, value) if is_array else value

        result, returns = emit(builder, *map(unwrap, signature.args, values)), signature.return_type
        if returns is none:
            return context.get_dummy_value()
        return cgutils.pack_array(builder, result) if isinstance(returns, TileType) else result

    return lambda emit: intrinsic(wraps(typing)(lambda *k: (typing(*k), partial(generate, emit))))


def zeros_of(rows: int, vectors: int) -> Callable[[], Tile]:
    """Make a function that gives, inside a kernel, a tile of zeros of this shape."""
    return _intrinsic(lambda _: TileType(rows, vectors)())(lambda _: [ZERO] * (rows * vectors))


zero = zeros_of(1, 1)


@_intrinsic(lambda _, row, k: VECTOR(row, intp))
def load(builder: Any, row: Any, k: Any) -> Any:
    """`row[k : k + LANES]`, with zeros past the end."""
    return [_Row(builder, row, None, k).load(0)]


@_intrinsic(lambda _, row, k, fill: VECTOR(row, intp, float32))
def load_or(builder: Any, row: Any, k: Any, fill: Any) -> Any:
    """`row[k : k + LANES]`, with `fill` past the end."""
    return [_Row(builder, row, None, k).load(0, splat(builder, fill))]


@_intrinsic(lambda _, row, k, vector: none(row, intp, VECTOR))
def store(builder: Any, row: Any, k: Any, vector: Any) -> None:
    """`row[k : k + LANES] = vector`, as far as the row goes."""
    _Row(builder, row, None, k).store(0, vector[0])


@_intrinsic(lambda _, like, matrix, i, j: like(like, matrix, intp, intp))
def load_tile(builder: Any, like: Any, matrix: Any, i: Any, j: Any) -> Any:
    """The tile at `matrix[i, j]`: zeros past the last column, the last row again past the last."""
    rows = [_Row(builder, matrix, row, j) for row in _rows_from(builder, matrix, i, like.kind.rows)]
    return [rows[row].load(vector) for row, vector in like.kind.cells()]


@_intrinsic(lambda _, like, matrix, i, j: like(like, matrix, intp, intp))
def load_within(builder: Any, like: Any, matrix: Any, i: Any, j: Any) -> Any:
    """`load_tile` with no check, where the tile ends before the last column does."""
    rows = [_Row(builder, matrix, row, j) for row in _rows_from(builder, matrix, i, like.kind.rows)]
    return [builder.load(rows[row].address(vector), align=4) for row, vector in like.kind.cells()]


@_intrinsic(lambda _, like, matrix, ids, i, j: like(like, matrix, ids, intp, intp))
def load_rows(builder: Any, like: Any, matrix: Any, ids: Any, i: Any, j: Any) -> Any:
    """`load_tile` of `matrix[ids]`."""
    places = _rows_from(builder, ids, i, like.kind.rows)
    rows = [_Row(builder, matrix, builder.load(builder.gep(ids.data, [at])), j) for at in places]
    return [rows[row].load(vector) for row, vector in like.kind.cells()]


@_intrinsic(lambda _, matrix, i, j, tile: none(matrix, intp, intp, tile))
def store_tile(builder: Any, matrix: Any, i: Any, j: Any, tile: Any) -> None:
    """Write a tile at `matrix[i, j]`, as far as the matrix goes."""
    # Backwards, so that the true last row overwrites those that fell on it from beyond.
    rows = [_Row(builder, matrix, row, j) for row in _rows_from(builder, matrix, i, tile.kind.rows)]
    for (row, vector), register in reversed(list(zip(tile.kind.cells(), tile, strict=True))):
        rows[row].store(vector, register)


@_intrinsic(lambda _, like, matrix, k, j: TileType(1, like.vectors)(like, matrix, intp, intp))
def across(builder: Any, like: Any, matrix: Any, k: Any, j: Any) -> Any:
    """Row `k` from column `j`, as wide as `like`. Only a one-vector tile may pass the edge."""
    row = _Row(builder, matrix, k, j)
    if like.kind.vectors == 1:
        return [row.load(0)]
    return [builder.load(row.address(vector), align=4) for vector in range(like.kind.vectors)]


@_intrinsic(lambda _, like, matrix, i, k: TileType(like.rows, 1)(like, matrix, intp, intp))
def down(builder: Any, like: Any, matrix: Any, i: Any, k: Any) -> Any:
    """Column `k` from row `i`, as tall as `like`, each value in all lanes. Any strides will do."""
    row_stride, column_stride = cgutils.unpack_tuple(builder, matrix.strides)
    start = builder.bitcast(matrix.data, cgutils.voidptr_t)
    registers = []
    for row in _rows_from(builder, matrix, i, like.kind.rows):
        address = builder.gep(start, [builder.mul(row, row_stride)])
        address = builder.gep(address, [builder.mul(k, column_stride)])
        value = builder.load(builder.bitcast(address, matrix.data.type))
        registers.append(splat(builder, value))
    return registers


@_intrinsic(lambda _, row, k: none(row, intp))
def prefetch(builder: Any, row: Any, k: Any) -> None:
    """Start to fetch the cache line of `row[k]`."""
    address = builder.bitcast(_Row(builder, row, None, k).start, cgutils.voidptr_t)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, I32(0), I32(3), I32(1)])


@_intrinsic(lambda _, like: none(like))
def keep_rolled(builder: Any, like: Any) -> None:
    """In a loop over a tile that takes most of the registers, forbid unrolling.

    LLVM would start the next turn's loads early, and move a sum to memory to free registers.
    """
    if 2 * len(like) > REGISTERS:
        nothing = builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
        nothing.attributes.add("convergent")


@_intrinsic(lambda _, tile: tile(tile))
def transposed(builder: Any, rows: Any) -> Any:
    """The transpose of a LANES x 1 tile."""
    half = LANES // 2
    low = [lane + source for lane in range(half) for source in (0, LANES)]
    orders = low, [lane + half for lane in low]
    for _ in range(LANES.bit_length() - 1):  # log2(LANES) perfect shuffles
        rows = [shuffle(builder, rows[r], rows[r + half], o) for r in range(half) for o in orders]
    return rows


@_intrinsic(lambda _, tile: VECTOR(tile))
def sum_rows(builder: Any, rows: Any) -> Any:
    """The sum of the rows of a one-vector-wide tile."""
    while len(rows) > 1:
        rows = [*rows[2:], builder.fadd(rows[0], rows[1])]
    return rows


@_intrinsic(lambda _, vector: intp(VECTOR))
def lanes_set(builder: Any, registers: Any) -> Any:
    """A number whose bit n says whether lane n is above zero."""
    bits = builder.bitcast(builder.fcmp_ordered(">", registers[0], ZERO), ir.IntType(LANES))
    return builder.zext(bits, cgutils.intp_t)


@_intrinsic(lambda _, bits: intp(intp))
def lowest_bit(builder: Any, bits: Any) -> Any:
    return builder.cttz(bits, cgutils.true_bit)


def _lane_reduction(combine: Callable[[Any, Any, Any], Any]) -> Callable[[Tile], float]:
    @_intrinsic(lambda _, vector: float32(VECTOR))
    def reduce(builder: Any, registers: Any) -> Any:
        (vector,) = registers
        for level in range(LANES.bit_length() - 1):
            partners = [lane ^ (LANES >> (level + 1)) for lane in range(LANES)]
            vector = combine(builder, vector, shuffle(builder, vector, vector, partners))
        return builder.extract_element(vector, I32(0))

    return reduce


sum_lanes = _lane_reduction(lambda builder, a, b: builder.fadd(a, b))
max_lanes = _lane_reduction(
    lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a)
)
