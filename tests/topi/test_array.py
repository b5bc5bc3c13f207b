import copy
import gc
import operator
import pickle

import numpy as np
import pytest

import topi
from genericfunc import ArgumentError, Error
from targets import DeviceError
from tests.conftest import GPUS

COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]
ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
BITWISE = ["and", "or", "xor", "lshift", "rshift"]


@pytest.fixture(params=["cpu", *GPUS])
def place(request):
    return request.param


def same(array, expected):
    assert type(array) is topi.Array
    np.testing.assert_array_equal(array.numpy(), expected, strict=True)


def test_it_describes_its_memory(place, x):
    a = topi.asarray(x, place)[1:, ::2]
    assert (a.shape, a.strides, a.offset, a.ndim, a.size, len(a)) == ((2, 2), (4, 2), 4, 2, 4, 2)
    assert a.dtype == np.float32
    assert a.device.name.startswith(place)
    assert repr(a) == f"Array([[ 4.,  6.],\n       [ 8., 10.]], dtype=float32, device={a.device.name!r})"
    assert a.__array_namespace__() is topi


def test_the_repr_gives_a_shape_that_the_elements_do_not_show():
    assert repr(topi.asarray(np.ones((0, 3)))) == "Array([], shape=(0, 3), dtype=float64, device='cpu')"
    assert "shape=(5000,)" in repr(topi.asarray(np.ones(5000)))


def test_asarray_copies_only_when_it_must_or_is_asked_to(place, x):
    assert np.shares_memory(topi.asarray(x.T, "cpu").numpy(), x)
    a = topi.asarray(x, place)
    assert topi.asarray(a) is topi.asarray(a, place) is a.to_device(a.device) is a
    topi.asarray(a, copy=True)[0] = -1
    same(a.to_device("cpu"), np.arange(12, dtype=np.float32).reshape(3, 4))
    same(topi.asarray(a, dtype="int8"), x.astype(np.int8))


def test_asarray_takes_lists_and_numbers(place):
    same(topi.asarray([[1, 2], [3, 4]], place), np.array([[1, 2], [3, 4]]))
    same(topi.asarray(2.5, device=place, dtype="float32"), np.array(2.5, np.float32))
    same(topi.asarray(np.int8(3), place), np.array(3, np.int8))


@pytest.mark.parametrize(
    "call",
    [
        lambda: topi.asarray([[1], [2, 3]]),
        lambda: topi.asarray(["a"]),
        lambda: topi.asarray(None),
        lambda: topi.asarray([300], dtype="int8"),
        lambda: topi.asarray(np.ma.ones(2)),
        lambda: topi.asarray([1], copy=False),
        lambda: topi.asarray(np.ones(2), dtype="int8", copy=False),
        lambda: topi.asarray(np.ones(2, np.dtype(float).newbyteorder()), copy=False),
        lambda: topi.from_dlpack([1]),
    ],
)
def test_what_cannot_become_an_array_is_refused(call):
    with pytest.raises(Error):
        call()


def test_dlpack_shares_memory_both_ways(x):
    assert np.shares_memory(np.from_dlpack(topi.from_dlpack(x).T), x)


def test_numpy_sees_its_values(place, x):
    a = topi.asarray(x, place)
    assert np.shares_memory(np.asarray(a), x) == (place == "cpu")
    assert not np.shares_memory(np.array(a), x)
    assert np.sum(a) == 66
    np.testing.assert_array_equal(np.cbrt(a), np.cbrt(x))


def test_a_creation_operator_takes_its_device(place, x):
    a = topi.asarray(x, place)
    assert topi.ones(3, device=a.device).device is a.device


@pytest.mark.parametrize("name", [*ARITHMETIC, *BITWISE, *COMPARISONS])
def test_an_operator_of_python_works_from_either_side_and_in_place(name):
    dtype, function = np.float64 if name == "truediv" else np.int64, getattr(operator, f"__{name}__")
    x, y = np.array([[7, 2], [3, 4]], dtype), np.array([[2, 2], [5, 1]], dtype)
    a, b, expected = topi.asarray(x), topi.asarray(y), function(x, y)
    for left, right in [(a, b), (a, y), (x, b), (a, y.tolist()), (x.tolist(), b)]:
        same(function(left, right), expected)
    if name not in COMPARISONS:
        assert getattr(operator, f"__i{name}__")(a, b) is a
        np.testing.assert_array_equal(x, expected)


def test_scalars_have_no_device(place, x):
    a = topi.asarray(x, place)
    same(2 - a, 2 - x)
    same(np.float32(2) * a, 2 * x)
    same(np.float32(2) < a, x > 2)


def test_unary_operators():
    x = np.array([-3, 0, 2])
    for function in (operator.neg, operator.pos, operator.invert, abs):
        same(function(topi.asarray(x)), function(x))


def test_an_ndarray_is_updated_in_place_by_an_array(x):
    alias, expected = x, x + 1
    x += topi.asarray(np.ones_like(x))
    assert x is alias
    np.testing.assert_array_equal(x, expected)


def test_an_update_in_place_keeps_the_dtype(x):
    a, expected = topi.asarray(x), x + 0.5
    a += np.full(4, 0.5)
    same(a, expected)
    whole = topi.asarray([1, 2, 3, 4])
    for other in (0.5, a[0]):
        with pytest.raises(ArgumentError):
            whole += other


def test_other_objects_are_left_to_python(x):
    a = topi.asarray(x)
    assert (a == "a") is False
    for call in (lambda: a + "a", lambda: hash(a)):
        with pytest.raises(TypeError):
            call()


@pytest.mark.parametrize("device", GPUS)
def test_arrays_on_different_devices_do_not_mix(device, x):
    with pytest.raises(DeviceError, match="different devices"):
        x + topi.asarray(x, device)


@pytest.mark.long
def test_a_view_keeps_its_memory_from_the_pool(place):
    view = topi.full(1 << 17, 3.0, "float32", device=place)[5:8]
    gc.collect()
    others = [topi.full(1 << 17, 4.0, "float32", device=place) for _ in range(3)]
    same(view, np.full(3, 3, np.float32))
    assert float(others[0][5]) == 4


def test_views_see_what_is_written(place, x):
    a, expected = topi.asarray(x.copy(), place), x.copy()
    for each in (a, expected):
        each.T[1] = -1
        each.mT[::-2, 0] = [20, 21]
        each[2] = np.arange(4)[None]
        each[1:] = each[:-1]
        each[0, 1:] += 1
    same(a, expected)


def test_a_write_that_cannot_be_made_is_refused(x):
    a = topi.asarray(x)
    with pytest.raises(topi.ShapeError):
        a[0] = [1, 2]
    before = np.array(a)
    with pytest.raises(IndexError):
        a[np.array([0, 7])] = 1
    assert np.array_equal(a, before)
    with pytest.raises(ValueError, match="read-only"):
        topi.broadcast_to(a, (2, 3, 4))[0] = 1


@pytest.mark.parametrize(
    "key",
    [
        np.s_[[1, -2]],
        np.s_[[]],
        np.s_[None, 1:, np.array([[0], [2]])],
        np.s_[..., [3, 0]],
        np.s_[:, 1, [3, 0, 0]],
        np.s_[1, :, [3, 0]],
    ],
    ids=str,
)
def test_one_array_of_indices_is_numpys(key):
    x = np.arange(24).reshape(2, 3, 4)
    same(topi.asarray(x)[key], x[key])


def test_indices_follow_the_array_to_its_device(place, x):
    a = topi.asarray(x, place)
    same(a[[2, 0]], x[[2, 0]])
    same(a[topi.asarray([2, 0], place)], x[[2, 0]])


@pytest.mark.parametrize("key", [[True, False, True], 1.5, "a"], ids=str)
def test_other_keys_are_refused(x, key):
    with pytest.raises(ArgumentError):
        topi.asarray(x)[key]


def test_one_element_becomes_a_python_number(place):
    a = topi.asarray([[0, 3]], place)
    assert (bool(a[0, 0]), int(a[0, 1]), float(a[:, 1]), "abcd"[a[0, 1]]) == (False, 3, 3.0, "d")
    assert [int(each) for each in a[0]] == [0, 3]
    with pytest.raises(topi.ShapeError):
        bool(a)
    for call in (len, iter):
        with pytest.raises(TypeError):
            call(a[0, 0])


def test_membership_looks_at_every_element(x):
    assert 7 in topi.asarray(x)
    assert 12 not in topi.asarray(x)


def test_copies_and_pickles_are_apart_on_the_same_device(place, x):
    a = topi.asarray(x, place)
    for other in (copy.copy(a), copy.deepcopy(a), pickle.loads(pickle.dumps(a))):
        assert other.device is a.device
        same(other, x)
        other[0, 0] = 9
    assert float(a[0, 0]) == 0
