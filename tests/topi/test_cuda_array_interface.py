"""`__cuda_array_interface__` both ways, and other libraries' streams."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest

import topi
from genericfunc import Error, InvalidValueError
from targets.runtime import dlpack

pytestmark = pytest.mark.cuda
X = np.arange(12, dtype="float32").reshape(3, 4)


@pytest.fixture
def cupy():
    import cupy

    return cupy


def only_the_interface(array, **changes):
    return SimpleNamespace(array=array, __cuda_array_interface__=array.__cuda_array_interface__ | changes)


def test_cupy_shares_the_memory_of_an_array(cupy):
    a = topi.asarray(X, "cuda")
    part = cupy.asarray(a[::-1, 1:])
    assert np.array_equal(part.get(), X[::-1, 1:])
    a[2] = -1
    assert (part.get()[0] == -1).all()


def test_the_interface_says_what_the_array_is():
    a = topi.asarray(X, "cuda")
    interface = a.T.__cuda_array_interface__
    expected = {"version": 3, "shape": (4, 3), "strides": (4, 16), "typestr": "<f4", "stream": 1}
    assert {key: interface[key] for key in expected} == expected and interface["data"][1] is False
    assert topi.broadcast_to(a, (2, 3, 4)).__cuda_array_interface__["data"] == (interface["data"][0], True)
    assert a[:0].__cuda_array_interface__["data"][0] == 0
    assert not hasattr(topi.asarray(X, "cuda", dtype="bfloat16"), "__cuda_array_interface__")


def test_the_stream_that_it_names_waits_for_work_on_another(cupy):
    a = topi.asarray(X, "cuda")
    with cupy.cuda.Stream(non_blocking=True):
        negated = -a
    with cupy.cuda.Stream(non_blocking=True) as stream:
        assert negated.__cuda_array_interface__["stream"] == stream.ptr
        assert np.array_equal(cupy.asarray(negated).get(), -X)


def test_an_array_with_only_the_interface_is_read_in_place_and_kept_alive(cupy):
    for lay in (lambda x: x, lambda x: x[::-1, 1::2], lambda x: x[:0], lambda x: x[1, 1, ...]):
        assert np.array_equal(topi.negative(only_the_interface(lay(cupy.asarray(X)))).get(), -lay(X))
    given = only_the_interface(cupy.asarray(X))
    a = topi.asarray(given, copy=False)
    assert a.__cuda_array_interface__["data"] == given.__cuda_array_interface__["data"]
    del given
    gc.collect()
    cupy.asarray(2 * X)
    assert np.array_equal(a, X)


def test_work_is_ordered_after_the_producers_stream_and_before_its_next_use(cupy):
    source, out = cupy.asarray(X), cupy.asarray(0 * X)
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True) as writing:
        given = only_the_interface(topi.negative(source))
    with cupy.cuda.Stream(non_blocking=True) as reading:
        written = only_the_interface(out)
    with cupy.cuda.Stream(non_blocking=True):
        assert topi.negative(given, out=written) is written
    assert np.array_equal(out.get(stream=reading), X) and writing.done


def test_a_read_only_one_is_no_output(cupy):
    array = cupy.asarray(X)
    with pytest.raises(InvalidValueError, match="read-only"):
        topi.negative(array, out=only_the_interface(array, data=(array.data.ptr, True)))


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"mask": object()}, "mask would be lost"),
        ({"version": 4}, "version is 4"),
        ({"stream": 0}, "not 0"),
        ({"typestr": "<c8"}, "complex64 is not supported"),
        ({"typestr": ">f4"}, "byte-swapped|endian"),
        ({"strides": (16, 2)}, "not whole numbers"),
        ({"strides": (4,)}, "cannot be used"),
        ({"data": (X.ctypes.data, False)}, "no card can reach"),
        ({"data": None}, "cannot be used"),
    ],
)
def test_an_interface_that_a_kernel_cannot_follow_is_refused(cupy, changes, said):
    with pytest.raises(Error, match=said):
        topi.negative(only_the_interface(cupy.asarray(X), **changes))


def test_a_copy_to_or_from_a_card_goes_on_the_stream_that_is_named(cupy):
    stream = cupy.cuda.Stream(non_blocking=True)
    for name in (stream, stream.ptr):
        a = topi.asarray(X).to_device("cuda", stream=name)
        cupy.cuda.runtime.deviceSynchronize()
        theirs = only_the_interface(a)
        with stream:  # Work that `a` knows nothing of.
            topi.negative(theirs, out=only_the_interface(a, stream=None))
        assert np.array_equal(a.to_device("cpu", stream=name), -X)
    with pytest.raises(TypeError, match="__cuda_stream__"):
        a.to_device("cpu", stream="fast")


def test_a_flipped_array_has_a_negative_stride_in_dlpack():
    capsule = topi.asarray(X, "cuda")[::-1].__dlpack__()
    assert dlpack._opened(capsule)[0].strides[:2] == [-4, 1]
