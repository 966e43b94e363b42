"""The product and the transpose of small matrices.

On most CPUs BLAS first copies its operands into a layout of its own, which pays off only for large
ones. Here a tile of the result stays in vector registers while both are read where they lie. Numba
has no vector types, so the tile is written in LLVM's instructions.
"""

from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils

from rollyard.kernels import kernel, kernel_inlined

_HAS_AVX512 = "+avx512f" in (numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten())
# The rows and columns of a tile. A wide one fills half of the CPU's vector registers.
_WIDE_ROWS, _WIDE_COLUMNS = 4, 64 if _HAS_AVX512 else 16
_TALL_ROWS = 6  # and a tall one three quarters of them
_NARROW_ROWS, _NARROW_COLUMNS = 8, 16 if _HAS_AVX512 else 8
_ROW_COLUMNS, _SQUARE = 64, 8
# A part of a matrix that fits in the first-level cache. One of its rows fills eight registers.
PANEL_ROWS, PANEL_COLUMNS = 64, 128 if _HAS_AVX512 else 64
_FLOAT, _BYTE, _INDEX = ir.FloatType(), ir.IntType(8), ir.IntType(64)
_ALIGNMENT = ir.IntType(32)(4)


class _Matrix:
    """Emits reads and writes of a float32 matrix. Row indices are clamped to the last row."""

    def __init__(self, context: Any, builder: Any, kind: Any, value: Any) -> None:
        array = context.make_array(kind)(context, builder, value)
        self._builder, self._bytes = builder, builder.bitcast(array.data, _BYTE.as_pointer())
        self._strides = cgutils.unpack_tuple(builder, array.strides)
        self.rows, self.columns = cgutils.unpack_tuple(builder, array.shape)

    def row(self, index: Any) -> Any:
        builder, last = self._builder, self._builder.sub(self.rows, _INDEX(1))
        return builder.select(builder.icmp_signed("<", index, last), index, last)

    def number(self, row: Any, column: Any) -> Any:
        return self._builder.load(self._address(row, column, _FLOAT))

    def vector(self, row: Any, column: Any, mask: Any) -> Any:
        kind = ir.VectorType(_FLOAT, mask.type.count)
        arguments = self._address(row, column, kind), _ALIGNMENT, mask, kind(None)
        return _call(self._builder, f"masked.load.v{kind.count}f32.p0", kind, *arguments)

    def store(self, vector: Any, row: Any, column: Any, mask: Any) -> None:
        arguments = vector, self._address(row, column, vector.type), _ALIGNMENT, mask
        _call(self._builder, f"masked.store.v{mask.type.count}f32.p0", ir.VoidType(), *arguments)

    def _address(self, row: Any, column: Any, kind: Any) -> Any:
        builder = self._builder
        offset = builder.add(*map(builder.mul, (row, column), self._strides))
        return builder.bitcast(builder.gep(self._bytes, [offset]), kind.as_pointer())


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}")
    return builder.call(function, arguments)


def _repeated(builder: Any, value: Any, count: int) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, count)(None), value, _INDEX(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), count)(None))


def _first_lanes(builder: Any, count: Any, width: int) -> Any:
    lanes = ir.VectorType(_INDEX, width)(list(range(width)))
    return builder.icmp_signed("<", lanes, _repeated(builder, count, width))


def _tile(height: int, width: int, may_overhang: bool) -> Any:
    """`multiply` for the tile whose corner is at a given row and column."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        *arrays, top, column = arguments
        out, start, left, right = map(partial(_Matrix, context, builder), signature.args, arrays)
        room = builder.sub(out.columns, column) if may_overhang else _INDEX(width)
        mask = _first_lanes(builder, room, width)
        rows = [out.row(builder.add(top, _INDEX(offset))) for offset in range(height)]
        sums = [
            cgutils.alloca_once_value(builder, start.vector(start.row(row), column, mask))
            for row in rows
        ]
        with cgutils.for_range(builder, left.columns) as loop:
            across = right.vector(loop.index, column, mask)
            for row, total in zip(rows, sums, strict=True):
                factor = _repeated(builder, left.number(row, loop.index), width)
                terms = factor, across, builder.load(total)
                builder.store(_call(builder, f"fmuladd.v{width}f32", across.type, *terms), total)
        for row, total in zip(rows, sums, strict=True):
            out.store(builder.load(total), row, column, mask)

    @numba.extending.intrinsic
    def tile(_: Any, out: Any, start: Any, left: Any, right: Any, top: Any, column: Any) -> Any:
        return numba.void(out, start, left, right, numba.int64, numba.int64), emit

    return tile


_wide_tile = _tile(_WIDE_ROWS, _WIDE_COLUMNS, may_overhang=False)
_tall_tile = _tile(_TALL_ROWS, _WIDE_COLUMNS, may_overhang=False)
_row_tile = _tile(1, _ROW_COLUMNS, may_overhang=False)
_narrow_tile = _tile(_NARROW_ROWS, _NARROW_COLUMNS, may_overhang=True)


@numba.extending.intrinsic
def _sparse_row(
    _: Any, out: Any, start: Any, left: Any, panel: Any, row: Any, column: Any, bits: Any
) -> Any:
    """`multiply` for one row and a panel's columns. Bit i says whether left[row, i] counts."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        *arrays, row, column, bits = arguments
        out, start, left, panel = map(partial(_Matrix, context, builder), signature.args, arrays)
        mask = _first_lanes(builder, _INDEX(PANEL_COLUMNS), PANEL_COLUMNS)
        total = cgutils.alloca_once_value(builder, start.vector(start.row(row), column, mask))
        remaining = cgutils.alloca_once_value(builder, bits)
        with cgutils.for_range(builder, builder.ctpop(bits)):
            now = builder.load(remaining)
            index = builder.cttz(now, ir.IntType(1)(1))
            builder.store(builder.and_(now, builder.sub(now, _INDEX(1))), remaining)
            across = panel.vector(index, _INDEX(0), mask)
            factor = _repeated(builder, left.number(row, index), PANEL_COLUMNS)
            terms, name = (factor, across, builder.load(total)), f"fmuladd.v{PANEL_COLUMNS}f32"
            builder.store(_call(builder, name, across.type, *terms), total)
        out.store(builder.load(total), row, column, mask)

    return numba.void(out, start, left, panel, numba.int64, numba.int64, numba.int64), emit


@numba.extending.intrinsic
def _transpose_square(_: Any, out: Any, source: Any, top: Any, left: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        *arrays, top, left = arguments
        out, source = map(partial(_Matrix, context, builder), signature.args, arrays)
        mask, half = _first_lanes(builder, _INDEX(_SQUARE), _SQUARE), _SQUARE // 2
        offsets = [_INDEX(offset) for offset in range(_SQUARE)]
        rows = [source.vector(builder.add(top, offset), left, mask) for offset in offsets]
        # Zipping each row with the one half a square below, log2(side) times over, transposes it.
        zipped = [lane // 2 + lane % 2 * _SQUARE for lane in range(2 * _SQUARE)]
        halves = [
            ir.VectorType(ir.IntType(32), _SQUARE)(zipped[i:][:_SQUARE]) for i in (0, _SQUARE)
        ]
        for _ in range(_SQUARE.bit_length() - 1):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [builder.shuffle_vector(*pair, lanes) for pair in pairs for lanes in halves]
        for offset, row in zip(offsets, rows, strict=True):
            out.store(row, builder.add(left, offset), top, mask)

    return numba.void(out, source, numba.int64, numba.int64), emit


@numba.extending.intrinsic
def matrix(_: Any, flat: Any, start: Any, rows: Any, columns: Any) -> Any:
    """In a kernel, view `flat` from `start` on as a matrix, without `reshape`'s checks."""
    kind = flat.copy(ndim=2, layout="C")

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source = context.make_array(flat)(context, builder, arguments[0])
        view = context.make_array(kind)(context, builder)
        start, rows, columns = arguments[1:]
        strides = builder.mul(columns, source.itemsize), source.itemsize
        data = builder.gep(source.data, [start])
        layout = {"shape": (rows, columns), "strides": strides, "itemsize": source.itemsize}
        context.populate_array(view, data=data, meminfo=None, **layout)
        return view._getvalue()

    return kind(flat, numba.int64, numba.int64, numba.int64), emit


@kernel
def transpose(out: np.ndarray, source: np.ndarray) -> None:
    rows, columns = source.shape
    whole_rows, whole_columns = rows - rows % _SQUARE, columns - columns % _SQUARE
    for left in range(0, whole_columns, _SQUARE):
        for top in range(0, whole_rows, _SQUARE):
            _transpose_square(out, source, top, left)
    for row in range(rows):
        for column in range(whole_columns if row < whole_rows else 0, columns):
            out[column, row] = source[row, column]


@kernel
def multiply(out: np.ndarray, start: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """out = start + left @ right, in float32. `start` is one row, or `out` itself.

    Only `left` may be a transposed view.
    """
    rows, columns = out.shape
    if rows == 1 and columns % _ROW_COLUMNS == 0:
        for column in range(0, columns, _ROW_COLUMNS):
            _row_tile(out, start, left, right, 0, column)
        return
    whole = columns - columns % _WIDE_COLUMNS
    # Tall tiles read `right` less often. An even number of them leaves whole wide ones.
    tall = rows - rows % (2 * _TALL_ROWS)
    for column in range(0, whole, _WIDE_COLUMNS):
        for top in range(0, tall, _TALL_ROWS):
            _tall_tile(out, start, left, right, top, column)
        for top in range(tall, rows, _WIDE_ROWS):
            _wide_tile(out, start, left, right, top, column)
    for column in range(whole, columns, _NARROW_COLUMNS):
        for top in range(0, rows, _NARROW_ROWS):
            _narrow_tile(out, start, left, right, top, column)


@kernel
def multiply_sparse(
    out: np.ndarray,
    start: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    panel: np.ndarray,
    bits: np.ndarray,
) -> None:
    """`multiply`, skipping the zeros of `left`. After a ReLU those are half of it or more.

    The columns of `out` must be a multiple of PANEL_COLUMNS. `panel` is scratch for one, and `bits`
    for a number for each row.
    """
    for first in range(0, len(right), PANEL_ROWS):
        part = left[:, first : first + PANEL_ROWS]
        _mark_nonzeros(left, first, part.shape[1], bits)
        for column in range(0, out.shape[1], PANEL_COLUMNS):
            for i in range(part.shape[1]):
                source = right[first + i, column:]
                for j in range(PANEL_COLUMNS):
                    panel[i, j] = source[j]
            so_far = start if first == 0 else out
            for row in range(len(out)):
                _sparse_row(out, so_far, part, panel, row, column, bits[row])


@kernel_inlined
def _mark_nonzeros(left: np.ndarray, first: int, count: int, bits: np.ndarray) -> None:
    """Each of the two loops runs along memory, so that it vectorises."""
    if left.strides[1] < left.strides[0]:
        for row in range(len(left)):
            numbers, marks = left[row, first:], np.int64(0)
            for i in range(count):
                marks |= np.int64(numbers[i] != 0) << i
            bits[row] = marks
        return
    bits[:] = 0
    for i in range(count):
        numbers = left[:, first + i]
        for row in range(len(left)):
            bits[row] |= np.int64(numbers[row] != 0) << i


@kernel
def multiply_by_rows(
    out: np.ndarray, bias: np.ndarray, left: np.ndarray, right: np.ndarray
) -> None:
    """out = bias + left @ right.T, as dot products. It is quicker where `right` has few rows."""
    for column in range(len(right)):
        for row in range(len(left)):
            total = bias[0, column]
            for i in range(left.shape[1]):
                total += left[row, i] * right[column, i]
            out[row, column] = total
