"""Other libraries' arrays where a copy could stand in for them unnoticed, and the array API's protocols."""

import array

import numpy as np
import pytest

import targets
import topi
from genericfunc import ArgumentError, Error, InvalidValueError, Target
from schedules import schedule_injective, te
from targets.runtime import dlpack
from tests.conftest import GPUS

X = np.arange(4, dtype="float32")


@pytest.fixture(autouse=True)
def interpreted():
    """Nothing here depends on the generated code, so the host needs no compiler."""
    Target.set_default("reference")
    yield
    Target.set_default(None)


class Sharing:
    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **request):
        return self.values.__dlpack__(**request)

    def __dlpack_device__(self):
        return 1, 0


class Preferring(Sharing):
    """Copies unless it is told not to, and does not say so."""

    def __dlpack__(self, *, copy=None, **request):
        return (self.values if copy is False else self.values.copy()).__dlpack__(**request)


class Copying(Sharing):
    """Can only copy, and does not say so."""

    def __dlpack__(self, *, copy=None, **request):
        if copy is False:
            raise BufferError("It has to copy.")
        return self.values.copy().__dlpack__(**request)


class Heedless(Sharing):
    """Copies whatever it is told, and says so."""

    def __dlpack__(self, *, copy=None, **request):
        capsule = self.values.copy().__dlpack__(**request)
        dlpack._opened(capsule)[1].flags |= 2
        return capsule


class Faraway(Sharing):
    """On a device that no back end serves."""

    def __dlpack__(self, *, dl_device=None, copy=None, **request):
        if dl_device != (1, 0) or copy is False:
            raise BufferError("It can only be copied to the host.")
        return self.values.copy().__dlpack__(**request)

    def __dlpack_device__(self):
        return 10, 0


def unaligned(values=X):
    moved = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype)
    moved[...] = values
    return moved


def by_a_kernel(out):
    x = te.placeholder((4,))
    y = te.compute((4,), lambda i: -x[i])
    with Target("reference"):
        targets.build(schedule_injective(y), [x, y])(X, out)


WRITERS = [
    lambda out: topi.negative(X, out=out),
    lambda out: np.negative(topi.asarray(X, dtype="float64"), out=(out,)),
    by_a_kernel,
]


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize(
    ("producer", "values"),
    [(Sharing, X.copy), (Sharing, unaligned), (Preferring, X.copy), (Preferring, unaligned)],
)
def test_an_output_is_written_where_its_own_memory_can_be_had(write, producer, values):
    write(out := producer(values()))
    assert np.array_equal(out.values, -X)


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("producer", [Copying, Heedless])
@pytest.mark.parametrize("values", [X.copy, unaligned])
def test_an_array_that_comes_only_as_a_copy_is_an_input_and_no_output(write, producer, values):
    given = producer(values())
    assert np.array_equal(topi.negative(given), -X)
    for out in (given, topi.reshape(given, (4,))):
        with pytest.raises(InvalidValueError, match="read-only"):
            write(out)


@pytest.mark.parametrize("write", WRITERS)
def test_a_read_only_or_broadcast_array_is_no_output(write):
    frozen = unaligned()
    frozen.flags.writeable = False
    for out in (frozen, Sharing(frozen), np.lib.stride_tricks.as_strided(X.copy(), (4,), (0,))):
        with pytest.raises(InvalidValueError, match=r"read-only|broadcast"):
            write(out)


def test_pytorch_outputs_that_are_read_through_a_copy_are_written_or_refused(torch):
    odd = torch.frombuffer(bytearray(9), dtype=torch.bfloat16, offset=1)
    assert topi.negative(torch.ones(4).bfloat16(), out=odd).tolist() == [-1] * 4
    negated = torch.ones(4, dtype=torch.complex64).conj().imag
    with pytest.raises(InvalidValueError, match="only as a copy"):
        topi.negative(X, out=negated)
    for tensor in (odd, negated):
        with pytest.raises(BufferError, match="without a copy"):
            topi.from_dlpack(tensor, copy=False)


@pytest.mark.parametrize(
    "given", [Copying(X), Heedless(X), Sharing(unaligned()), unaligned(), X.astype(">f4")]
)
def test_what_needs_a_copy_is_refused_without_one_and_else_is_an_array_of_its_own(given):
    for error in (BufferError, InvalidValueError):
        with pytest.raises(error, match="without a copy"):
            topi.from_dlpack(given, copy=False)
    with pytest.raises(InvalidValueError, match="copy=False"):
        topi.reshape(given, (2, 2), copy=False)
    own = topi.from_dlpack(given)
    own += 1
    assert np.array_equal(own, X + 1) and np.array_equal(topi.asarray(given), X)


def test_what_can_be_shared_is_shared_without_a_copy():
    for producer in (Sharing, Preferring):
        assert np.shares_memory(topi.from_dlpack(producer(X), copy=False).numpy(), X)
    assert np.shares_memory(topi.reshape(X, (2, 2), copy=False), X)
    buffer = array.array("f", [1, 2])
    topi.asarray(buffer, copy=False)[0] = 5
    assert buffer[0] == 5


def test_an_assignment_is_not_lost_to_an_override_that_copies():
    a = topi.asarray(X.copy())
    copying = topi.slice.scoped("reference", lambda x, key: te.compute((2,), lambda i: x[i]))
    with copying, pytest.raises(InvalidValueError, match="would be lost"):
        a[:2] = 9


def test_an_array_on_a_device_with_no_back_end_can_be_brought_to_the_host():
    assert np.array_equal(topi.from_dlpack(Faraway(X), device="cpu"), X)
    for options in ({}, {"device": "cpu", "copy": False}):
        with pytest.raises(BufferError):
            topi.from_dlpack(Faraway(X), **options)


@pytest.mark.parametrize("device", GPUS)
def test_an_array_on_any_device_can_be_taken_to_the_host_by_others(device, torch):
    a = topi.from_dlpack(Faraway(X), device=device)
    assert a.__dlpack_device__() == ({"cuda": 2, "opencl": 4}[device], 0)
    assert np.array_equal(np.from_dlpack(a, device="cpu"), X)
    for options in ({}, {"device": "cpu", "copy": False}):
        with pytest.raises((BufferError, RuntimeError)):
            np.from_dlpack(a, **options)
    if device == "opencl":  # For CUDA, PyTorch needs to have been built with it.
        assert torch.from_dlpack(a, device="cpu").tolist() == X.tolist()


@pytest.mark.parametrize("kind", [np.asarray, topi.asarray])
@pytest.mark.parametrize(
    ("ufunc", "given", "out"),
    [
        (np.add, X.astype("float64"), np.zeros(4, "float32")),
        (np.add, X, np.zeros((2, 4), "float64")),
        (np.add, X[1, ...], np.zeros(3, "float32")),
        (np.add, np.array([100], "int8"), np.zeros(4, "int32")),
        (np.add, X.astype("uint8"), np.zeros(4, "int8")),
        (np.less_equal, X, np.zeros(4, "float16")),
        (np.matmul, X.reshape(2, 2), np.zeros((3, 2, 2), "float64")),
    ],
)
def test_a_ufunc_casts_and_broadcasts_into_its_output_as_numpy_does(kind, ufunc, given, out):
    a, written = topi.asarray(given), kind(out.copy())
    assert ufunc(a, a, out=written) is written
    np.testing.assert_array_equal(np.asarray(written), ufunc(given, given, out=out.copy()), strict=True)


def test_an_ndarray_of_any_dtype_is_updated_by_an_array():
    for dtype in ("float32", ">f2", "complex64"):
        values = X.astype(dtype)
        values += topi.asarray(np.full(4, 0.5))
        np.testing.assert_array_equal(values, (X + 0.5).astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("ufunc", "given", "out", "error"),
    [
        (np.add, X, np.zeros(4, "int64"), TypeError),
        (np.add, X.astype("int8"), np.zeros(4, "uint64"), TypeError),
        (np.add, X, np.zeros(1, "float32"), ValueError),
        (np.add, X[None], np.zeros(4, "float32"), ValueError),
        (np.matmul, X[:1, None], np.zeros((1, 3), "float32"), ValueError),
    ],
)
def test_a_ufunc_refuses_the_outputs_that_numpy_does(ufunc, given, out, error):
    with pytest.raises(error):
        ufunc(given, given, out=out)
    with pytest.raises(error) as caught:
        ufunc(topi.asarray(given), given, out=out)
    assert isinstance(caught.value, Error) and not out.any()


def test_the_array_apis_arguments_and_errors():
    a = topi.asarray(X)
    assert a.to_device("cpu", stream=None) is a
    with pytest.raises(InvalidValueError, match="no streams"):
        a.to_device("cpu", stream=1)
    for error in (AttributeError, ArgumentError):
        with pytest.raises(error, match="no __dlpack__"):
            topi.from_dlpack([1])
    assert a.__array_namespace__(api_version="2023.12") is topi
    with pytest.raises(InvalidValueError, match=r"2024\.12"):
        a.__array_namespace__(api_version="1999.01")


def test_a_tensor_whose_storage_has_shrunk_is_refused(torch):
    for nbytes in (0, 12):
        for tensor in (torch.ones(4), torch.ones(6)[2:], torch.nn.Parameter(torch.ones(4), False)):
            tensor.untyped_storage().resize_(nbytes)
            with pytest.raises(ArgumentError, match="outside its storage"):
                topi.negative(tensor)


def test_a_view_of_a_tensor_survives_its_resizing(torch):
    tensor = torch.arange(6.0)
    view = topi.reshape(tensor[2:], (2, 2))
    tensor.resize_(1 << 20)[2] = 9
    assert view.tolist() == [[9, 3], [4, 5]]


def test_jit_checks_an_array_that_changes_between_its_looks_at_it():
    class Shrinking(Sharing):
        def __dlpack__(self, **request):
            values, self.values = self.values, self.values[1:]
            return values.__dlpack__(**request)

    with pytest.raises(topi.ShapeError, match="must be float32"):
        topi.jit(lambda x: x + 1)(Shrinking(np.ones(64, "float32")))


@pytest.mark.opencl
def test_a_byte_swapped_array_on_a_device_is_refused():
    from pyopencl.array import to_device

    on_device = topi.asarray(X, "opencl")
    queue = on_device.device.wrap(on_device._view).queue
    with pytest.raises(ArgumentError, match="byte-swapped"):
        topi.negative(to_device(queue, X.astype(">f4")))


@pytest.mark.parametrize("device", ["cpu", GPUS[0]])
def test_only_arrays_on_a_card_have_the_cuda_array_interface(device):
    assert not hasattr(topi.asarray(X, device), "__cuda_array_interface__")
