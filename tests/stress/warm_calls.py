"""Calls that between them take the ways through our C extensions, for a process that watches them."""

import gc
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import targets
import topi
from genericfunc import GenericFunc, Target, generic_func
from schedules import te
from targets.runtime import native
from targets.runtime.host import address_of

X = np.arange(1 << 17, dtype="float32").reshape(256, 512) % 7
SMALL, ROWS, LABEL = X[0, :6].copy(), np.array([3, 0]), f"label {id(X)}"
SPARSE = topi.sparse.CSR(np.ones(2, "float32"), np.array([1, 5]), np.array([0, 1, 2]), (2, 6))
WRAPPED = topi.asarray(SMALL)


class Borrowed:
    """Stands for another library's array, which C reads and makes through functions, as it does PyTorch's."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **request):
        return self.array.__dlpack__(**request)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def read(self):
        array = self.array
        if array.ndim != 1:
            raise KeyError(LABEL)
        return native.borrow(array, address_of(array), array.nbytes, 0, array.dtype, array.shape, (1,))


native.adapters[Borrowed] = native.Adapter(Borrowed.read, Borrowed)


@generic_func("f")
def f(x):
    return x


@topi.operator
def doubled(x, label=None):
    return te.compute(x.shape, lambda *at: x[at] * 2)


def centred_rows(x, rows):
    centred = x - topi.max(x, axis=0)
    return topi.take(centred, rows, axis=0), centred


def failing():
    raise KeyError(LABEL)


def make_calls():
    import plain  # noqa: F401  It overrides `f` for the key "npu", in C.

    module = topi.compile(topi.capture(centred_rows, X, ROWS), "cpu")
    outside = [SMALL]
    jitted, x = topi.jit(lambda x: x + outside[0]), te.placeholder(SMALL.shape)
    y = te.compute(x.shape, lambda i: x[5 - i])
    kernel = targets.build(te.create_schedule(y), [y, x], "cpu")
    npu, centred = Target("cpu -keys=npu"), X - X.max(0)

    def dispatch():
        assert f(X) is X and GenericFunc.get("f")(x=LABEL) is LABEL
        with Target("cpu"), f.scoped("cpu", len):
            assert f(X) == len(X)
        with pytest.raises(TypeError):
            f()

    def override_in_c():
        with npu:
            assert f(Target.current).kind.name == "reference"
            with pytest.raises(KeyError):
                f(failing)

    def launch():  # NumPy 2.1 itself keeps a reference to the dtype for each `2 * X`.
        own = SMALL.copy()
        assert doubled(own, LABEL, out=own) is own and np.array_equal(own, doubled(SMALL, label=LABEL))
        assert np.array_equal(doubled(X), X + X)

    def refused():
        with pytest.raises(ValueError, match="shape"):
            doubled(SMALL, out=X)
        with pytest.raises(IndexError):
            module(X, ROWS + len(X))

    def unspelled():
        assert np.array_equal(doubled(SMALL, 1 << 70), SMALL + SMALL)
        assert np.array_equal(doubled(SMALL.astype(">f4")), SMALL + SMALL)

    def sparse():
        assert topi.matmul(SPARSE, SMALL).tolist() == [1, 5]

    def run_module():
        assert all(map(np.array_equal, module(X, rows=ROWS), (centred[ROWS], centred)))

    def wrapped():
        own = WRAPPED + SMALL
        own += WRAPPED
        assert np.array_equal(own.numpy(), SMALL + SMALL + SMALL)

    def views():
        assert WRAPPED[1:][::2].offset == 1 and topi.flip(SMALL)[0] == SMALL[-1]
        assert [part.shape for part in topi.split(WRAPPED, 2)] == [(3,), (3,)]

    def borrowed():
        assert np.array_equal(doubled(Borrowed(SMALL)).array, SMALL + SMALL)
        with pytest.raises(KeyError):
            doubled(Borrowed(X))

    def guarded():
        outside[0] = SMALL.copy()
        assert np.array_equal(jitted(WRAPPED).numpy(), SMALL + SMALL)

    def built():
        own = np.empty_like(SMALL)
        kernel(own, WRAPPED)
        kernel(own, own)
        assert np.array_equal(own, SMALL)

    general = [dispatch, override_in_c, launch, refused, unspelled, sparse, run_module]
    return [*general, wrapped, views, borrowed, guarded, built]


def from_threads(rounds):
    """Each thread also registers, so that tables are dropped while the others are inside them."""
    calls = make_calls()

    def work(number):
        for turn in range(rounds):
            for call in calls[number:] + calls[:number]:
                call()
            if turn % 16 == number:
                for function in (f, doubled):
                    function.register(f"key{number}", function.fdefault)
                    function.unregister(f"key{number}")

    sys.setswitchinterval(1e-4)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def leaking(rounds):
    """The names of the calls that keep memory or change a reference count. `leak` does, to show that it is seen."""
    kept = []

    def leak():
        kept.append(X)

    def measure(call):
        for _ in range(rounds):
            call()
        gc.collect()
        watched = (
            X,
            SMALL,
            WRAPPED,
            WRAPPED._numpy,
            topi.Array,
            Borrowed,
            native.adapters[Borrowed],
            native.adapters[topi.Array],
            ROWS,
            LABEL,
            X.dtype,
            SPARSE,
            *SPARSE,
            f,
            f.fdefault,
            failing,
            None,
            NotImplemented,
        )
        return tracemalloc.get_traced_memory()[0], np.array([sys.getrefcount(value) for value in watched])

    for call in (*make_calls(), leak):
        measure(call)
        gc.freeze()
        tracemalloc.start()
        (before, counts), (after, later) = measure(call), measure(call)
        tracemalloc.stop()
        # The smallest object takes 16 bytes.
        if after - before >= 16 * rounds or abs(later - counts).max() >= rounds // 2:
            yield call.__name__
