import numpy as np
import pytest

import topi
from genericfunc import ArgumentError, InvalidValueError, Target
from schedules import te
from schedules.te.tensor import operations_behind
from tests.topi.ops.table_linalg import SUBSCRIPTS
from topi import AxisError, ShapeError


def ones(*shape, dtype="float32"):
    return np.ones(shape, dtype)


def reductions(result):
    """The shape of each, and the lengths that it runs over."""
    found = [op for op in operations_behind([result.op]) if getattr(op, "reduce_axis", ())]
    return [(op.output(0).shape, [int(axis.extent) for axis in op.reduce_axis]) for op in found]


def test_a_product_over_nothing_is_zeros(target):
    out = np.full((2, 3), np.nan, np.float32)
    topi.matmul(ones(2, 0), ones(0, 3), out=out)
    assert out.tolist() == [[0, 0, 0], [0, 0, 0]]
    assert topi.matmul(ones(0, 2), ones(2, 3)).shape == (0, 3)


def test_half_products_accumulate_in_float32(target):
    result = topi.matmul(ones(4096, dtype="float16"), ones(4096, dtype="float16"))
    assert (result.dtype, result) == (np.float16, 4096)


def test_a_wider_dtype_has_no_narrow_step(target):
    a = np.full((2, 300), -128, np.int8)
    result = topi.matmul(a, a.T, dtype="int32")
    assert result.dtype == np.int32
    assert (result == 300 * 128 * 128).all()


def test_operands_are_converted_to_the_dtype_first():
    assert topi.matmul(ones(4) * 1.75, ones(4) * 2.5, dtype=np.int32) == 8
    assert topi.vecdot(np.float32([2049, -2048]), ones(2), dtype="float16") == 0


def test_mixed_operands_promote_as_in_numpy():
    a, b = np.int8([[-3, 100]]), np.uint8([[200], [7]])
    np.testing.assert_array_equal(topi.matmul(a, b), a @ b, strict=True)


def test_a_chain_of_bools_does_not_overflow():
    with Target("reference"):
        full = ones(256, 256, dtype=bool)
        assert topi.einsum("a,ab,bc,cd,de,ef,fg,gh,h", full[0], *[full] * 7, full[0])


@pytest.mark.parametrize("subscripts", SUBSCRIPTS)
def test_einsum_reads_numpys_notation(subscripts):
    random, terms = np.random.default_rng(0), subscripts.replace(" ", "").partition("->")[0].split(",")
    shapes = [[2 + ord(letter) % 3 for letter in term.replace("...", "xy")] for term in terms]
    operands = [np.asarray(random.integers(-9, 9, shape)) for shape in shapes]
    with Target("reference"):
        result = topi.einsum(subscripts, *operands)
    np.testing.assert_array_equal(result, np.einsum(subscripts, *operands), strict=True)


def test_einsum_multiplies_the_cheap_pair_first():
    a, b, v = te.placeholder((50, 60)), te.placeholder((60, 70)), te.placeholder((70,))
    assert reductions(topi.einsum("ij,jk,k", a, b, v)) == [((60,), [70]), ((50,), [60])]


def test_einsum_first_sums_an_axis_that_only_one_operand_has():
    a, v = te.placeholder((50, 60)), te.placeholder((70,))
    assert sorted(reductions(topi.einsum("ij,k->i", a, v))) == [((), [70]), ((50,), [60])]


def test_products_take_symbolic_sizes():
    n, k = te.var("n"), te.var("k")
    result = topi.matmul(te.placeholder((n, 3, k)), te.placeholder((k, 5)))
    assert result.shape[0] is n
    assert result.shape[1:] == (3, 5)


def test_200_batch_sizes_cost_at_most_4_compiles(builds):
    for size in range(200):
        assert topi.matmul(ones(size, 3, 6), ones(6, 5)).sum() == size * 90
    assert builds() <= 4


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: topi.matmul(ones(2, 3), ones(4, 5)), ShapeError, "sizes 3 and 4 differ"),
        (lambda: topi.matmul(ones(2, 1), ones(4, 5)), ShapeError, "sizes 1 and 4 differ"),
        (lambda: topi.matmul(ones(2, 1, 3), ones(4, 3, 1)), ShapeError, r"batches \(2,\) and \(4,\)"),
        (lambda: topi.matmul(ones(), ones(3)), ShapeError, "at least one axis"),
        (lambda: topi.matmul(ones(3), 2.0), ArgumentError, "'x2' must be an array"),
        (lambda: topi.matmul(ones(3), ones(3), dtype="complex64"), TypeError, "not supported"),
        (lambda: topi.vecdot(ones(2, 3), ones(3), axis=1), AxisError, "axis 1"),
        (lambda: topi.vecdot(ones(2, 3), ones(1)), ShapeError, "differ"),
        (lambda: topi.tensordot(ones(2, 3), ones(3, 2)), ShapeError, "differ"),
        (lambda: topi.tensordot(ones(2), ones(2), axes=3), AxisError, "out of range"),
        (lambda: topi.tensordot(ones(2), ones(2), axes=2**60), AxisError, "out of range"),
        (lambda: topi.tensordot(ones(2), ones(2), axes=-1), InvalidValueError, "at least 0"),
        (lambda: topi.tensordot(ones(2, 2), ones(2), axes=([0, 1], [0])), ShapeError, "cannot pair"),
        (lambda: topi.tensordot(ones(2), ones(2), axes=(0, 0, 0)), ArgumentError, "'axes'"),
        (lambda: topi.einsum(ones(2), [0]), ArgumentError, "begins with a string"),
        (lambda: topi.einsum("i,i", ones(2)), ArgumentError, "2 operands, and there are 1"),
        (lambda: topi.einsum("ij", ones(2)), ShapeError, "does not fit"),
        (lambda: topi.einsum("...ij", ones(2)), ShapeError, "does not fit"),
        (lambda: topi.einsum("i1", ones(2, 2)), InvalidValueError, "has '1'"),
        (lambda: topi.einsum("...i...", ones(2)), InvalidValueError, "at most one"),
        (lambda: topi.einsum("i->j", ones(2)), InvalidValueError, "'j' is in no operand"),
        (lambda: topi.einsum("i->ii", ones(2)), InvalidValueError, "'i' is repeated"),
        (lambda: topi.einsum("...i->i", ones(2, 2)), InvalidValueError, "output needs"),
        (lambda: topi.einsum("ii", ones(1, 2)), ShapeError, "'i' has the sizes 1 and 2"),
        (lambda: topi.einsum("i,i,i", ones(1), ones(2), ones(3)), ShapeError, "'i' has the sizes 2 and 3"),
    ],
)
def test_a_mistake_says_what_is_wrong(call, error, words):
    with pytest.raises(error, match=words):
        call()
