"""Floats of 8 bits or fewer and integers of under 8, held against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest

import genericfunc
import topi
from genericfunc import Target
from schedules import ExpressionTypeError, te
from schedules.ir.dtypes import NARROW, to_numpy
from tests.topi.graph.test_exporting import build, example, files_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def every_code(name):
    return np.arange(2 ** NARROW[name], dtype="uint8").view(to_numpy(name))


def hard_floats(dtype):
    """Each narrow number, each tie between two, and their neighbours. The first are bfloat16 with short mantissas."""
    short = (np.arange(2**13, dtype="uint16") << 3).view(ml_dtypes.bfloat16).astype(dtype)
    return np.concatenate([short, np.nextafter(short, np.inf), np.nextafter(short, -np.inf)])


def conversions(floats, *codes):
    return [
        *(topi.astype(floats, each.dtype) for each in codes),
        *(topi.astype(each, "float32") for each in codes),
    ]


def check_conversions(convert, floats):
    codes = list(map(every_code, NARROW))
    found = convert(floats, *codes)
    for each, narrowed, widened in zip(codes, found, found[len(codes) :], strict=False):
        assert narrowed.dtype == each.dtype and narrowed.tobytes() == floats.astype(each.dtype).tobytes(), (
            each.dtype
        )
        assert np.array_equal(widened, expected := each.astype("float32"), equal_nan=True), each.dtype
        assert np.array_equal(np.signbit(widened[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_conversions_give_the_bits_of_ml_dtypes(dtype):
    with Target("reference"):
        check_conversions(conversions, hard_floats(dtype))


@pytest.mark.long
def test_every_target_converts_alike(target):
    check_conversions(topi.jit(conversions), hard_floats("float32"))


@pytest.mark.parametrize("name", NARROW)
def test_integers_constants_and_other_narrow_types_convert_too(name):
    dtype, whole = to_numpy(name), np.arange(-600, 600)
    with Target("reference"):
        assert topi.astype(whole, name).tobytes() == whole.astype(dtype).tobytes()
        assert topi.full(2, 1.25, name).tobytes() == np.full(2, 1.25, "float32").astype(dtype).tobytes()
        expected = every_code("uint4").astype("int32").astype(dtype)
        assert topi.astype(every_code("uint4"), name).tobytes() == expected.tobytes()


def moved(x):
    rows = topi.take(topi.concat([x.T, x[::-1].T]), np.array([70, 0, 5]), axis=0)
    return topi.pad(x.T, 1), rows


@pytest.mark.long
def test_moving_keeps_every_bit(target):
    x = np.resize(every_code("float8_e5m2"), (67, 40))
    for found, expected in zip(topi.jit(moved)(x), moved(x.view("uint8")), strict=True):
        assert found.dtype == x.dtype and found.tobytes() == expected.tobytes()
    assert topi.astype(topi.asarray(x), "float32").numpy().tobytes() == topi.astype(x, "float32").tobytes()
    assert topi.astype(topi.asarray(np.float32([1, -3])), "int4").numpy().tolist() == [1, -3]


def test_a_module_with_narrow_weights_and_ports_is_saved_and_exported(tmp_path):
    weights, x = every_code("float8_e4m3fn")[:96].reshape(6, 16), every_code("int4")

    def scaled(x, rows):
        picked = topi.astype(topi.take(weights, rows, axis=0), "float32")
        return topi.astype(picked * topi.astype(x, "float32"), "float8_e5m2")

    rows = np.array([5, 2])
    expected = (weights[rows].astype("float32") * x.astype("float32")).astype(ml_dtypes.float8_e5m2)
    module = topi.compile(topi.capture(scaled, x, rows), "cpu")
    module.save(tmp_path / "scaled.topi")
    for _ in range(2):  # The second call is launched from C.
        found = topi.load(tmp_path / "scaled.topi")(x, rows)
        assert found.dtype == expected.dtype and found.tobytes() == expected.tobytes()
    module.export_c(tmp_path / "c")
    build(tmp_path / "c")
    assert example(tmp_path / "c", *files_of(tmp_path, [x, rows]), tmp_path / "y").returncode == 0
    assert (tmp_path / "y").read_bytes() == expected.tobytes()


@pytest.mark.long
def test_pytorchs_eight_bit_floats_come_and_go(torch):
    x = torch.linspace(-3, 3, 50)
    for _ in range(3):
        narrowed = topi.astype(x, "float8_e5m2")
        assert narrowed.dtype == torch.float8_e5m2
        assert torch.equal(topi.astype(narrowed, "float32"), x.to(torch.float8_e5m2).float())
    with pytest.raises(genericfunc.Error, match="PyTorch has no float6_e2m3fn"):
        topi.astype(x, "float6_e2m3fn")


@pytest.mark.parametrize(
    "call",
    [
        lambda x: topi.add(x, 1),
        lambda x: topi.matmul(x, x),
        lambda x: topi.concat([x, np.ones(2)]),
        topi.sort,
        lambda x: te.var("scale", x.dtype),
        lambda x: topi.random.normal(topi.random.key(0), 2, "float8_e5m2"),
    ],
)
def test_arithmetic_is_refused_with_its_cure(call):
    with pytest.raises(ExpressionTypeError, match=r"only stored.*astype"):
        call(every_code("float8_e4m3fn"))


def test_dlpack_is_refused():
    with pytest.raises(genericfunc.Error, match="DLPack"):
        np.from_dlpack(topi.asarray(every_code("int4")))
