"""Every target gives NumPy's numbers. Many operations share each kernel, so that there are few compiles."""

import math
import operator

import ml_dtypes
import numpy as np
import pytest

import targets
from genericfunc import Target
from schedules import schedule_injective, te

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool", *INTEGERS, *FLOATS]

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.fixture(
    params=[
        "cpu",
        "cpu-scalar",
        "reference",
        pytest.param("opencl", marks=pytest.mark.opencl),
        pytest.param("cuda", marks=pytest.mark.cuda),
    ]
)
def run(request):
    """Builds some tensors, and gives their values for the arrays that `inputs` maps each placeholder to."""
    kind, _, scalar = request.param.partition("-")

    def run(outputs, inputs):
        with Target(kind):
            schedule = te.create_schedule(outputs) if scalar else schedule_injective(outputs)
            kernel = targets.build(schedule, [*inputs, *outputs])
        results = [np.empty(each.shape, str(each.dtype)) for each in outputs]
        kernel(*inputs.values(), *results)
        return results

    run.keeps_denormals = targets.facts(kind).keeps_denormals
    run.has_float64 = kind != "opencl" or "fp64" in targets.facts(kind).features
    return run


def edges(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        near = [0, 1, 2, 3, 7, info.bits - 1, info.bits, 100, info.max // 2 + 1, info.max - 1, info.max]
        return np.array(near + ([-1, -2, -7, -100, info.min + 1, info.min] if info.min else []), dtype)
    info = ml_dtypes.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, 0.1, 0.5, 1, 1.5, 2.5, 7, 300, info.max, math.inf]
    return np.array([*map(float, sizes), *(-float(each) for each in sizes), math.nan]).astype(dtype)


def pairs(dtype):
    """Each edge value with each, in a number that fills several vectors and part of one."""
    a, b = (each.ravel() for each in np.meshgrid(edges(dtype), edges(dtype)))
    return (np.resize(each, max(a.size, 131)) for each in (a, b))


def elementwise(run, functions, *arrays):
    """The values of all `functions`, from one kernel."""
    inputs = {te.placeholder(each.shape, each.dtype, f"x{at}"): each for at, each in enumerate(arrays)}
    outputs = te.compute(arrays[0].shape, lambda i: [f(*(x[i] for x in inputs)) for f in functions.values()])
    return dict(zip(functions, run(outputs, inputs), strict=True))


def differences(name, found, expected, operands, *, where=True, signed_zeros=True):
    if found.dtype != expected.dtype:
        return [f"{name} is {found.dtype}, not {expected.dtype}"]
    same = found == expected
    if found.dtype.name in FLOATS:
        same &= (np.signbit(found) == np.signbit(expected)) | (not signed_zeros)
        same |= np.isnan(found) & np.isnan(expected)
    return [
        f"{name}{tuple(each[at].item() for each in operands)} is {found[at]}, not {expected[at]}"
        for at in np.flatnonzero(~same & where)[:3]
    ]


def truncated(a, b):
    if a.dtype.name in FLOATS:
        wide = np.promote_types(a.dtype, np.float32)
        return np.trunc(a.astype(wide) / b.astype(wide)).astype(a.dtype)
    return (a - np.fmod(a, b)) // b


def next_after(a, b):
    # NumPy 2.4 gives `a` for two float16 zeros, unlike for its other types (numpy/numpy#31472).
    return np.where(a == b, b, np.nextafter(a, b))


def exact_operations(dtype):
    """For each name, what is written in `te` and what it means in NumPy."""
    alike = {name: getattr(operator, name) for name in ("add", "mul", "lt", "le", "eq", "ne")}
    table = {
        "minimum": (te.minimum, np.minimum),
        "maximum": (te.maximum, np.maximum),
        "abs": (lambda a, b: te.abs(a), lambda a, b: np.abs(a)),
        "choice": (lambda a, b: te.if_then_else(a > b, a, b), lambda a, b: np.where(a > b, a, b)),
    }
    if dtype != "bool":
        alike |= {name: getattr(operator, name) for name in ("sub", "truediv", "floordiv", "mod")}
        alike["negative"] = lambda a, b: -a
        table |= {"truncdiv": (te.truncdiv, truncated), "truncmod": (te.truncmod, np.fmod)}
    if dtype not in FLOATS:
        alike |= {name: getattr(operator, name) for name in ("and_", "or_", "xor")}
        alike["invert"] = lambda a, b: ~a
    if dtype in INTEGERS:
        alike |= {"lshift": operator.lshift, "rshift": operator.rshift, "pow": lambda a, b: a ** (b & 7)}
        alike |= {"by 7": lambda a, b: a // 7 ^ b % 7, "by 4": lambda a, b: a // 4 ^ b % 4}
        alike |= {"shifts": lambda a, b: a << 3 ^ b >> 3, "wraps": lambda a, b: a + 1 > a}
    if dtype in FLOATS:
        for name in ("floor", "ceil", "trunc", "round", "sqrt", "isnan", "isinf", "isfinite"):
            ours, theirs = getattr(te, name), getattr(np, "rint" if name == "round" else name)
            table[name] = (lambda a, b, f=ours: f(a), lambda a, b, f=theirs: f(a))
        table |= {"copysign": (te.copysign, np.copysign), "nextafter": (te.nextafter, next_after)}
        table["weak"] = (lambda a, b: a * 2.0, lambda a, b: a * a.dtype.type(2))
        table["maximum with 0"] = (lambda a, b: te.maximum(0, a), lambda a, b: np.maximum(a.dtype.type(0), a))
        # Older releases of ml_dtypes make float32 of a bfloat16 array and a Python number.
        table["plus 0"] = (lambda a, b: a + 0, lambda a, b: a + a.dtype.type(0))
        table["times 0"] = (lambda a, b: a * 0, lambda a, b: a * a.dtype.type(0))
        alike["less itself"] = lambda a, b: a - a
    return table | {name: (function, function) for name, function in alike.items()}


def casts(dtype):
    return {to: (lambda a, b, to=to: a.astype(to),) * 2 for to in DTYPES if to != dtype}


def is_defined(name, a, b):
    """Where NumPy's answer is the same on every machine."""
    if name in INTEGERS and a.dtype.name in FLOATS:
        whole, info = np.trunc(a.astype(np.float64)), np.iinfo(name)
        return (whole >= info.min) & (whole < float(info.max + 1))
    return True


@pytest.mark.parametrize("dtype", DTYPES)
def test_arithmetic_and_casts_are_numpys_on_edge_values(run, dtype):
    a, b = pairs(dtype)
    table = exact_operations(dtype) | casts(dtype)
    if not run.has_float64 and dtype != "float64":
        table = {name: pair for name, pair in table.items() if pair[1](a, b).dtype != "float64"}
    found = elementwise(run, {name: ours for name, (ours, _) in table.items()}, a, b)
    wrong = []
    for name, (_, theirs) in table.items():
        # Which of two zeros is the greater differs between NumPy's own loops.
        options = {"where": is_defined(name, a, b), "signed_zeros": "imum" not in name}
        wrong += differences(name, found[name], theirs(a, b), (a, b), **options)
    assert not wrong, "\n".join(wrong)


@pytest.mark.parametrize("dtype", ["int8", "uint64", "float16", "float32"])
def test_the_constant_folder_gives_the_kernels_numbers(dtype):
    a, b = pairs(dtype)
    wrong = []
    for name, (ours, theirs) in exact_operations(dtype).items():
        folded = [ours(te.const(x), te.const(y)) for x, y in zip(a[::3], b[::3], strict=True)]
        found = np.array([each.value for each in folded], str(folded[0].dtype))
        wrong += differences(
            name, found, theirs(a, b)[::3], (a[::3], b[::3]), signed_zeros="imum" not in name
        )
    assert not wrong, "\n".join(wrong)


UNARY = "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
MATHS = {name: getattr(np, name) for name in UNARY.split()} | {
    "erf": np.vectorize(lambda x: math.erf(float(x))),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: np.exp(np.minimum(x, 0)) / (1 + np.exp(-np.abs(x))),
}
BINARY_MATHS = {"power": np.power, "atan2": np.arctan2, "hypot": np.hypot}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_maths_is_within_4_ulp_and_right_at_the_ends(run, dtype):
    random = np.random.default_rng(0)
    spread = random.choice([-1, 1], 400) * np.exp(random.uniform(-12, 7, 400))
    a, b = (np.concatenate([each, random.permutation(spread).astype(dtype)]) for each in pairs(dtype))
    functions = {name: lambda a, b, name=name: getattr(te, name)(a) for name in MATHS}
    found = elementwise(run, functions | {name: getattr(te, name) for name in BINARY_MATHS}, a, b)
    wide = [each.astype(np.longdouble) for each in (a, b)]
    wrong = []
    for name, values in found.items():
        expected = (MATHS[name](wide[0]) if name in MATHS else BINARY_MATHS[name](*wide)).astype(dtype)
        is_near = (np.abs(values - expected) <= 4 * np.spacing(np.abs(expected))) & (values != expected)
        if not run.keeps_denormals:
            is_near |= (values == 0) & (expected != 0) & (np.abs(expected) < np.finfo(dtype).tiny)
        wrong += differences(name, values, expected, (a, b), where=~is_near)
    assert not wrong, "\n".join(wrong)


def test_mixed_types_promote_as_in_numpy(run):
    types = ["bool", "int8", "uint8", "int32", "uint32", "int64", "uint64", "float16", "float32"]
    functions = {
        "int8 + uint8": lambda *x: x[1] + x[2],
        "bool * int32": lambda *x: x[0] * x[3],
        "int32 < uint32": lambda *x: x[3] < x[4],
        "int64 < uint64": lambda *x: x[5] < x[6],
        "int64 == uint64": lambda *x: x[5] == x[6],
        "int64 + uint64": lambda *x: x[5] + x[6],
        "uint8 < 300": lambda *x: x[2] < 300,
        "uint8 > -1": lambda *x: x[2] > -1,
        "uint8 * 0.5": lambda *x: x[2] * 0.5,
        "int8 + float16": lambda *x: x[1] + x[7],
        "int32 + float32": lambda *x: x[3] + x[8],
        "float16 * float32": lambda *x: x[7] * x[8],
        "float32 == 0.1": lambda *x: x[8] == 0.1,
        "float16 == 0.1": lambda *x: x[7] == 0.1,
        "a cast survives": lambda *x: x[8].astype("float16").astype("float32"),
        "a narrowing survives": lambda *x: x[3].astype("int8").astype("int32"),
    }
    random = np.random.default_rng(0)
    arrays = [random.choice(edges(dtype), 1001) for dtype in types]
    found = elementwise(run, functions, *arrays)
    wrong = [line for name, f in functions.items() for line in differences(name, found[name], f(*arrays), ())]
    assert not wrong, "\n".join(wrong)


def test_quotients_and_roots_that_are_whole_come_out_whole(run):
    whole, divisor = (each.ravel().astype("float32") for each in np.mgrid[1:60, 1:60])
    functions = {
        "truncdiv": lambda q, b: te.truncdiv(q * b, b),
        "floordiv": lambda q, b: q * b // b,
        "cast": lambda q, b: (q * b / b).astype("int32"),
        "root": lambda q, b: te.floor(te.sqrt(q * q)),
    }
    for name, found in elementwise(run, functions, whole, divisor).items():
        assert np.array_equal(found, whole), name


def test_narrow_integers_are_compared_and_chosen_after_widening(run):
    functions = {
        "compared": lambda a, b: a.astype("int64") < 9,
        "clipped": lambda a, b: te.minimum(te.maximum(b, 0), 50),
        "chosen": lambda a, b: te.if_then_else(b > 50, 7, b.astype("float32")),
    }
    found = elementwise(run, functions, *(np.array([-20, 5, 100], dtype) for dtype in ("int32", "int8")))
    assert [each.tolist() for each in found.values()] == [[True, True, False], [0, 5, 50], [-20, 5, 7]]


def test_narrowing_rounds_once_and_halves_to_even(run):
    ties = np.array([-300, -1.5, 0.5, 2.5, 300, 1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 65519, 65520, 2**-25])
    wide = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    functions = {
        "from float64": lambda x, y: x.astype("float16"),
        "from float32": lambda x, y: y.astype("float16"),
        "to bfloat16": lambda x, y: y.astype("bfloat16"),
    }
    quantise = {"int8": lambda x, y: te.minimum(te.maximum(te.round(y), -128), 127).astype("int8")}
    arrays = wide, wide.astype("float32")
    found = elementwise(run, functions | quantise, *arrays)
    assert found["int8"][:5].tolist() == [-128, -2, 0, 2, 127]
    for name, function in functions.items():
        assert not differences(name, found[name], function(*arrays), arrays)


def test_reductions_accumulate_widely_and_keep_nan(run):
    ones, tenths = np.ones(4096, "float16"), np.full(10**6, 0.1, "float32")
    arrays = ones, ones.astype("bfloat16"), np.full(4096, -128, "int8"), np.ones(4096, "float32")
    arrays[3][100] = np.nan
    inputs = {te.placeholder(each.shape, each.dtype): each for each in (*arrays, tenths)}
    half, brain, small, holed, long = inputs
    k, far = te.reduce_axis((0, 4096)), te.reduce_axis((0, 10**6))
    outputs = [
        te.compute((), lambda: te.sum(half[k], axis=k)),
        te.compute((), lambda: te.sum(brain[k], axis=k)),
        te.compute((), lambda: te.sum(small[k].astype("int32") * small[k], axis=k)),
        te.compute((), lambda: te.max(holed[k], axis=k)),
        te.compute((), lambda: te.sum(long[far], axis=far)),
    ]
    *exact, greatest, total = run(outputs, inputs)
    assert [each.item() for each in exact] == [4096, 4096, 4096 * 128 * 128]
    assert np.isnan(greatest)
    assert total == pytest.approx(100_000, rel=1e-6)
