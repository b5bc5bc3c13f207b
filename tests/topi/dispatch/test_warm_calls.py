"""A warm call, which C makes, gives exactly what the general path in Python gives. A trace takes that path."""

import gc
import weakref

import numpy as np
import pytest

import genericfunc
import targets
import topi
from schedules import te
from schedules.ir import dtypes
from targets.runtime import pytorch


def data(dtype="float32"):
    return np.arange(24).reshape(4, 6).astype(dtypes.to_numpy(dtype))


def read_only():
    array = data()
    array.flags.writeable = False
    return array


def unaligned():
    array = np.zeros(97, np.uint8)[1:].view("float32").reshape(4, 6)
    array[...] = data()
    return array


ARRAYS = {
    "plain": data,
    "part of another": lambda: np.concatenate([data(), data()])[3:7],
    "reversed": lambda: data()[::-1, ::-1],
    "transposed": lambda: data().reshape(6, 4).T,
    "broadcast": lambda: np.broadcast_to(data()[0], (4, 6)),
    "read-only": read_only,
    "byte-swapped": lambda: data().astype(">f4"),
    "unaligned": unaligned,
    "empty": lambda: data()[:0],
    "bfloat16": lambda: data("bfloat16"),
}
CALLS = {
    "a kernel": lambda x: topi.add(x, x),
    "a view": lambda x: topi.flip(x),
    "a view of a view": lambda x: topi.slice(topi.slice(x, slice(1, None)), (slice(1, None), slice(2, 5))),
    "a view of a result": lambda x: topi.slice(topi.add(x, x), slice(2, None)),
    "several views": lambda x: topi.unstack(x, axis=1),
    "a broadcast": lambda x: topi.broadcast_arrays(x, np.ones((2, 1, 6), "float32")),
    "in place": lambda x: topi.add(x, x, out=x),
    "overlapping": lambda x: topi.add(topi.flip(x), x, out=x),
    "out in a list": lambda x: topi.add(x, x, out=[x]),
}


def outcome(call, *arguments):
    """All that a user can see of the result, or of the error."""
    try:
        result = call(*arguments)
    except (genericfunc.Error, TypeError) as error:
        return type(error), str(error)
    return type(result), [
        described(part) for part in (result if isinstance(result, tuple | list) else [result])
    ]


def described(array):
    wrapped = topi.asarray(array)
    seen = wrapped.numpy()
    layout = (wrapped.strides, wrapped.offset) if seen.size else ()
    return type(array), seen.shape, seen.dtype, layout, seen.flags.writeable, seen.tobytes()


def check_warm(call, make):
    with genericfunc.trace():
        expected = outcome(call, make())
    assert [outcome(call, make()) for _ in range(3)] == [expected] * 3


@pytest.mark.parametrize("adopt", [np.asarray, topi.asarray], ids=["NumPy", "topi"])
@pytest.mark.parametrize("kind", ARRAYS)
def test_every_kind_of_array_gives_the_same_when_warm(kind, adopt):
    for call in CALLS.values():
        check_warm(call, lambda: adopt(ARRAYS[kind]()))


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
def test_every_kind_of_tensor_gives_the_same_when_warm(torch):
    def plain():
        return torch.from_numpy(data())

    def freed():
        tensor = plain().clone()
        tensor.untyped_storage().resize_(0)
        return tensor

    kinds = [
        plain,
        freed,
        lambda: plain().bfloat16(),
        lambda: plain()[:0],
        lambda: plain().reshape(6, 4).T,
        lambda: torch.cat([plain(), plain()])[3:7],
        lambda: plain()[0].expand(4, 6),
        lambda: torch.from_numpy(unaligned()),
        lambda: torch._neg_view(plain()),
        lambda: torch._efficientzerotensor((4, 6)),
        lambda: torch.nn.Parameter(plain(), requires_grad=False),
        lambda: plain().requires_grad_(),
        lambda: plain().to("meta"),
        lambda: plain().to_sparse(),
        lambda: plain().to(torch.complex64),
    ]
    for make in kinds:
        for name in ("a kernel", "a view", "in place"):
            check_warm(CALLS[name], make)


def test_a_pytorch_that_lacks_one_of_our_dtypes_still_works(torch, monkeypatch):
    monkeypatch.setattr(pytorch.native, "adapters", {})
    monkeypatch.delattr(torch, "uint16")
    pytorch.install_adapter.__wrapped__()
    assert torch.Tensor in pytorch.native.adapters


def test_a_view_that_numpy_cannot_describe_is_still_an_array():
    shape = 1 << 40, 1 << 40
    for _ in range(3):
        assert topi.broadcast_to(topi.asarray(np.ones(1, "float32")), shape).shape == shape


def test_out_of_none_is_an_argument_to_a_function_under_jit():
    shifted = topi.jit(lambda x, out=1: x + (out or 0))
    for _ in range(3):
        assert shifted(data())[0, 0] == 1 and shifted(data(), out=None)[0, 0] == 0


@pytest.fixture
def reverse():
    size, by = te.var("size"), te.var("by", "float32")
    x, first = te.placeholder((size,)), te.placeholder(())
    y = te.compute((size,), lambda i: x[size - 1 - i] * by + first[()])
    return targets.build(te.create_schedule(y), [y, by, x, first], "cpu")


@pytest.mark.parametrize("first", [np.float32(1), np.array(1, "float32")], ids=["a scalar", "no axes"])
@pytest.mark.parametrize("start", [0, 2, 4], ids=["the same", "overlapping", "apart"])
def test_a_built_kernel_gives_the_same_when_warm(reverse, start, first):
    for by in (2, 2, 2.0, np.float32(2), np.float32(2), 3):
        whole = np.arange(8, dtype="float32")
        reverse(whole[start : start + 4], by, whole[:4], first)
        assert whole[start : start + 4].tolist() == [by * value + 1 for value in (3, 2, 1, 0)]


def test_a_built_kernel_is_unloaded_without_a_garbage_collection():
    x = te.placeholder((4,))
    y = te.compute((4,), lambda i: x[i] + 1)
    kernel = targets.build(te.create_schedule(y), [x, y], "cpu")
    kernel(np.ones(4, "float32"), np.ones(4, "float32"))
    (loaded,) = kernel._executable.kernels_on(targets.runtime.HOST)
    library = weakref.ref(loaded.library)
    gc.disable()
    try:
        del kernel, loaded
        assert library() is None
    finally:
        gc.enable()
