import os
import subprocess
import sys

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollyard.nn.compiled.matrices import (
    PANEL_COLUMNS,
    PANEL_ROWS,
    matrix,
    multiply,
    multiply_by_rows,
    multiply_sparse,
    transpose,
)
from rollyard.nn.compiled.mlp import exp

# Around the edges of every tile.
sides = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 63, 64, 65, 130])


def drawn(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def fenced(rows, columns):
    """A matrix, and the numbers on both sides of it."""
    flat = np.full(rows * columns + 2000, 7, np.float32)
    return flat[1000:-1000].reshape(rows, columns), (flat[:1000], flat[-1000:])


@given(sides, sides, sides, st.booleans(), st.booleans())
def test_a_product_is_numpys_and_writes_nowhere_else(rows, inner, columns, is_view, adds):
    left = drawn(0, inner, rows).T if is_view else drawn(0, rows, inner)
    right, (out, fence) = drawn(1, inner, columns), fenced(rows, columns)
    out[:] = drawn(2, rows, columns)
    start = out if adds else drawn(3, 1, columns)
    expected = start + left.astype(float) @ right
    multiply(out, start, left, right)
    np.testing.assert_allclose(out, expected, atol=1e-4)
    assert (np.concatenate(fence) == 7).all()


@given(sides, sides, st.sampled_from([128, 256]), st.booleans(), st.booleans())
def test_skipping_zeros_changes_no_bit_of_a_product(rows, inner, columns, is_view, adds):
    left = drawn(0, inner, rows).clip(0).T if is_view else drawn(0, rows, inner).clip(0)
    right, (out, fence) = drawn(1, inner, columns), fenced(rows, columns)
    out[:] = expected = drawn(2, rows, columns)
    bias = drawn(3, 1, columns)
    multiply(expected, expected if adds else bias, left, right)
    scratch = drawn(4, PANEL_ROWS, PANEL_COLUMNS), np.full(rows, -1)
    multiply_sparse(out, out if adds else bias, left, right, *scratch)
    np.testing.assert_array_equal(out, expected)
    assert (np.concatenate(fence) == 7).all()


@given(sides, sides)
def test_a_transpose_is_numpys_and_writes_nowhere_else(rows, columns):
    source, (out, fence) = drawn(0, rows, columns), fenced(columns, rows)
    transpose(out, source)
    np.testing.assert_array_equal(out, source.T)
    assert (np.concatenate(fence) == 7).all()


@given(sides, sides, st.sampled_from([1, 2]))
def test_a_product_by_rows_is_numpys(rows, inner, columns):
    left, right, bias = drawn(0, rows, inner), drawn(1, columns, inner), drawn(2, 1, columns)
    multiply_by_rows(out := np.empty((rows, columns), np.float32), bias, left, right)
    np.testing.assert_allclose(out, bias + left.astype(float) @ right.T, atol=1e-4)


def test_a_matrix_is_a_view_from_its_start():
    @numba.njit
    def negate_second_row(flat):
        view = matrix(flat, 2, 2, 3)
        view[1] = -view[1]

    negate_second_row(flat := np.arange(10, dtype=np.float32))
    assert flat.tolist() == [0, 1, 2, 3, 4, -5, -6, -7, 8, 9]


PLAIN_CPU = """
from rollyard.nn.compiled import matrices
from tests.unit import test_matrices

assert matrices._WIDE_COLUMNS == 16
test_matrices.test_a_product_is_numpys_and_writes_nowhere_else()
test_matrices.test_a_transpose_is_numpys_and_writes_nowhere_else()
"""


@pytest.mark.slow
def test_the_same_holds_on_a_cpu_without_wide_vectors(tmp_path):
    plainest = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "+sse2"}
    variables = os.environ | plainest | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run(
        [sys.executable, "-c", f"import tests.conftest\n{PLAIN_CPU}"], env=variables, check=True
    )


def test_the_compiled_exp_is_within_its_stated_error():
    points = np.float32([*np.linspace(-40, 0, 4001), -1e9])
    np.testing.assert_allclose(list(map(exp, points)), np.exp(points), rtol=0, atol=3e-6)
