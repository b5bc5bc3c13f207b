import numpy as np
import pytest

from tests.topi.onnx.evaluating import assert_close, compiled, drawn, result
from topi.onnx import InferenceError


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize(("alpha", "beta"), [(1.0, 1.0), (0.5, -2.0)])
def test_gemm_takes_a_symbolic_batch(transposed, alpha, beta):
    b, c = drawn(4, 3), drawn(3)
    run = compiled("Gemm", ["n", 4], b.T if transposed else b, c, transB=transposed, alpha=alpha, beta=beta)
    for a in (drawn(1, 4), drawn(5, 4)):
        assert_close(run(a), alpha * a @ b + beta * c)


def test_gemm_rounds_half_types_once():
    a, b = np.float16([[60000, 60000]]), np.float16([[1], [1]])
    assert_close(result("Gemm", a, b, np.float16([-60000])), [[60000]], "float16")
    assert_close(result("Gemm", a, b, alpha=0.5), [[60000]], "float16")


def test_gemm_of_integers_is_exact():
    a, b = np.int64([[2**55 + 1]]), np.int64([[3]])
    assert result("Gemm", a, b, b, alpha=2.0, beta=-1.0).tolist() == [[6 * (2**55 + 1) - 3]]
    assert_close(result("Gemm", b, b, alpha=0.5), [[4]], "int64")


@pytest.mark.parametrize("size", [0, 1, 2, 5])
def test_determinants_of_any_size(size):
    x = drawn(3, size, size)
    assert_close(compiled("Det", ["batch", "n", "n"])(x), np.linalg.det(x))


def test_determinants_that_need_pivots_or_have_none(target):
    x = np.float32([np.eye(3)[[1, 0, 2]], np.eye(3)[[1, 2, 0]], np.ones((3, 3)), np.full((3, 3), np.nan)])
    assert_close(np.asarray(compiled("Det", [4, 3, 3], target=target)(x)), [-1, 1, 0, np.nan])


@pytest.mark.parametrize("group", [-1, 2])
def test_a_group_that_does_not_exist_is_an_error(group):
    with pytest.raises(IndexError):
        result("GroupedMatMul", drawn(1, 3), drawn(2, 3, 4), [[group]])


@pytest.mark.parametrize(
    ("op_type", "inputs", "keywords", "message"),
    [
        ("Gemm", [drawn(2, 2, 3), drawn(3, 4)], {"opset": 13}, "multiplies matrices"),
        ("Gemm", [drawn(1, 3), drawn(3, 4), drawn(2, 4)], {}, "does not broadcast"),
        ("MatMul", [drawn(2, 3), drawn(2, 3)], {}, "differ"),
        ("Einsum", [drawn(2, 3)], {"equation": "ij->k"}, "no operand"),
        ("GroupedMatMul", [drawn(1, 3), drawn(2, 4, 3), [[0]]], {}, "takes the shapes"),
        ("Det", [drawn(2, 3)], {}, "square"),
    ],
)
def test_bad_input_is_refused(op_type, inputs, keywords, message):
    with pytest.raises(InferenceError, match=message):
        result(op_type, *inputs, **keywords)
