"""Promotion and constant folding, against NumPy."""

import itertools
import math
import operator

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from schedules import RangeError, te
from schedules.ir import dtypes
from schedules.ir.expr import Const, Var, substitute
from schedules.ir.operations import OPERATIONS, constant
from schedules.ir.promotion import apply, convert
from targets.reference.evaluator import evaluate

# Each has the types of this ufunc.
OWN = {"trunc_divide": np.floor_divide, "pow": np.power, "erf": np.exp, "nextafter": np.nextafter}
UFUNCS = {op: OWN.get(op, operation.meaning) for op, operation in OPERATIONS.items() if op != "fma"}
BINARY = [op for op, ufunc in UFUNCS.items() if ufunc.nin == 2]
COMPARISONS = [op for op in BINARY if OPERATIONS[op].rule == "comparison"]
NUMPYS = [dtype for dtype in dtypes.STORED if dtype != "bfloat16"]
INTEGERS = [dtype for dtype in NUMPYS if dtypes.is_integer(dtype)]


@pytest.fixture(autouse=True)
def _quiet():
    with np.errstate(all="ignore"):
        yield


def edges(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtypes.is_integer(dtype):
        low, high = dtypes.limits(dtype)
        values = {low, low + 1, -7, -1, 0, 1, 2, 7, dtypes.bits(dtype), high}
        return np.array(sorted(value for value in values if value >= low), dtype)
    info = ml_dtypes.finfo(dtypes.to_numpy(dtype))
    values = [-np.inf, -7.5, -1, -0.0, 0, info.smallest_subnormal, 0.75, 1, 2.5, info.max, np.inf, np.nan]
    return np.array([float(value) for value in values]).astype(info.dtype)


def on_grid(function, *arrays):
    """`function` of every combination of elements, with nothing folded."""
    inputs = [te.placeholder(array.shape, array.dtype) for array in arrays]
    out = te.compute(
        [len(array) for array in arrays], lambda *i: function(*(x[j] for x, j in zip(inputs, i, strict=True)))
    )
    return evaluate([out], dict(zip(inputs, arrays, strict=True)), {})[0]


def outcome(function, *arguments):
    try:
        return str(function(*arguments).dtype)
    except TypeError:
        return "refused"


def spelled(values):
    """Tells the zeros apart, and takes NaNs as equal."""
    return [repr(value) for value in values]


@pytest.mark.parametrize("op", UFUNCS)
def test_result_types_are_numpys(op):
    for types in itertools.product(NUMPYS, repeat=UFUNCS[op].nin):
        expected = outcome(UFUNCS[op], *(np.ones(1, dtype) for dtype in types))
        assert outcome(apply, op, *(Var("x", dtype) for dtype in types)) == expected, types


@pytest.mark.parametrize("op", BINARY)
def test_python_scalars_and_sizes_are_weak(op):
    scalars = [(True, True), (5, 5), (5, te.var()), (2.5, 2.5), (2.5, te.var() / 2)]
    for dtype, (scalar, ours), step in itertools.product(NUMPYS, scalars, (1, -1)):
        expected = outcome(UFUNCS[op], *(np.ones(1, dtype), scalar)[::step])
        assert outcome(apply, op, *(Var("x", dtype), ours)[::step]) == expected, (dtype, ours, step)


def test_a_conditional_has_the_type_of_numpys_where():
    sides = [*((np.ones(1, dtype), Var("x", dtype)) for dtype in NUMPYS), (5, 5), (2.5, 2.5)]
    for (a, ours), (b, other) in itertools.product(sides, repeat=2):
        assert dtypes.strong(te.if_then_else(te.var() > 0, ours, other).dtype) == np.where(True, a, b).dtype


def test_bfloat16_promotes_as_in_ml_dtypes_but_keeps_python_scalars_weak():
    half = Var("x", "bfloat16")
    for dtype in dtypes.STORED:
        expected = (np.ones(1, ml_dtypes.bfloat16) + np.ones(1, dtypes.to_numpy(dtype))).dtype
        assert (half + Var("y", dtype)).dtype == (Var("y", dtype) + half).dtype == expected.name
    assert (half * 2.5).dtype == (half / 3).dtype == te.exp(half).dtype == "bfloat16"


def test_numpy_scalars_are_strong():
    assert (np.float64(2) * Var("x", "float32")).dtype == "float64"
    assert (Var("x", "int8") + np.int32(2)).dtype == "int32"


@pytest.mark.parametrize("op", ["add", "divide", "floor_divide", "remainder", "maximum", *COMPARISONS])
def test_values_of_mixed_types_are_numpys(op):
    for types in itertools.product(["bool", "int8", "uint8", "int64", "uint64", "float32"], repeat=2):
        a, b = map(edges, types)
        found = on_grid(lambda x, y: apply(op, x, y), a, b)
        assert_array_equal(found, UFUNCS[op](a[:, None], b), strict=True, err_msg=str(types))


@pytest.mark.parametrize("op", COMPARISONS)
def test_integers_compare_by_value_with_any_python_integer(op):
    for dtype, scalar, step in itertools.product(INTEGERS, (-(2**70), -1, 200, 2**63, 2**70), (1, -1)):
        found = on_grid(lambda x, s=scalar, step=step: apply(op, *(x, s)[::step]), edges(dtype))
        assert found.tolist() == [
            UFUNCS[op](*np.array([value, scalar][::step], object)[:, None])[0]
            for value in edges(dtype).tolist()
        ]


@pytest.mark.parametrize("op", UFUNCS)
def test_folding_gives_what_running_gives(op):
    for dtype in ("bool", "int8", "int64", "uint64", "float16", "bfloat16", "float32", "float64"):
        arrays = [edges(dtype)] * UFUNCS[op].nin
        if outcome(apply, op, *(Var("x", dtype) for _ in arrays)) == "refused":
            continue
        points = list(itertools.product(*([convert(value) for value in array] for array in arrays)))
        folded = [apply(op, *point).value for point in points]
        expected = on_grid(lambda *values: apply(op, *values), *arrays).ravel().tolist()
        assert spelled(folded) == spelled(expected), dtype


@pytest.mark.parametrize("op", [op for op in BINARY if op not in OWN and OPERATIONS[op].cost < 20])
def test_folding_is_numpys(op):
    for dtype in ("int8", "uint64", "float16", "float64"):
        values = edges(dtype)
        if outcome(UFUNCS[op], values, values) != "refused":
            folded = [apply(op, a, b).value for a, b in itertools.product(values, repeat=2)]
            assert_array_equal(folded, UFUNCS[op](values[:, None], values).ravel().tolist(), dtype)


@pytest.mark.parametrize("op", BINARY)
def test_a_constant_operand_changes_no_value(op):
    for dtype, step in itertools.product(("bool", "int8", "float32"), (1, -1)):
        x, y = Var("x", dtype), Var("y", dtype)
        if outcome(apply, op, x, y) == "refused":
            continue
        for known in (constant(value, dtype) for value in (0, -0.0, 1, -1)):
            shortened = apply(op, *(x, known)[::step])
            for value in map(convert, edges(dtype)):
                assert substitute(shortened, {x: value}) is apply(op, *(value, known)[::step])


def test_casts_fold_as_numpy_converts():
    for source, target in itertools.product(dtypes.STORED, repeat=2):
        values = edges(source)
        if dtypes.is_float(source) and dtypes.is_integer(target):
            values = values[(values > -1) & (values < 100)]  # Out of range, C and NumPy promise nothing.
        expected = values.astype(dtypes.to_numpy(target)).tolist()
        assert spelled(convert(value).astype(target).value for value in values) == spelled(expected)


def test_a_wide_integer_is_rounded_once():
    value = np.int64(2**60 + 2**36 + 1)
    assert convert(value).astype("float32").value == float(value.astype("float32")) == 2**60 + 2**37


def test_reinterpreting_keeps_the_bits_of_a_nan():
    assert te.reinterpret("uint32", np.float32(-0.0)).value == 2**31
    assert not isinstance(te.reinterpret("float32", np.uint32(0x7FC00123)), Const)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "floordiv", "mod", "and_", "or_", "xor", "lt", "eq"])
def test_weak_integers_fold_as_pythons(name):
    function = getattr(operator, name)
    for a, b in itertools.product((-(2**70), -7, 2, 2**63, 2**64 - 1), repeat=2):
        assert function(convert(a), b).value == function(a, b)


def test_weak_integers_fold_beyond_64_bits():
    big = convert(-(2**70) - 1)
    assert [each.value for each in (abs(big), ~big, big >> 69, big << 70)] == [
        *(2**70 + 1, 2**70, -3, -(2**140) - 2**70)
    ]
    assert (te.truncdiv(big, 2).value, te.truncmod(big, 2).value) == (-(2**69), -1)
    assert (big**-1).value == -(2.0**-70)


def test_an_integer_too_large_for_any_float_is_refused():
    with pytest.raises(RangeError):
        Var("x", "float32") * 10**400


def test_division_floors_or_truncates_and_never_traps():
    pairs = [(-7, 2), (7, -2), (-7, -2), (7, 0)]
    for function, expected in [
        (te.floordiv, [-4, -4, 3, 0]),
        (te.floormod, [1, -1, -1, 0]),
        (te.truncdiv, [-3, -3, 3, 0]),
        (te.truncmod, [-1, 1, -1, 0]),
    ]:
        for kind in (int, np.int8, np.int64):
            assert [function(kind(a), kind(b)).value for a, b in pairs] == expected


def test_derived_functions_are_right_at_the_edges():
    values = np.array([-np.inf, -100, -2.5, -0.0, 0.5, 1.5, 800, np.inf, np.nan])
    for ours, numpys in [(te.isnan, np.isnan), (te.isinf, np.isinf), (te.isfinite, np.isfinite)]:
        for array in (values, values.astype("float16"), edges("int8")):
            assert_array_equal(on_grid(ours, array), numpys(array), strict=True)
    assert_array_equal(on_grid(te.round, values), np.round(values))
    assert_array_equal(on_grid(te.rsqrt, values), 1 / np.sqrt(values))
    np.testing.assert_allclose(on_grid(te.sigmoid, values), 1 / (1 + np.exp(-values)), rtol=1e-15)
    assert te.erf(0.5).value == math.erf(0.5)
