"""NumPy in place of the little that our operators need of NVIDIA's libraries, which come as machine code."""

import ctypes
import math
import sys
import types

import numpy as np

from tests.simulator import api
from tests.simulator.abi import exclusively

_DTYPES = {0: np.dtype("float32"), 1: np.dtype("float64"), 2: np.dtype("float16")}
"""By `cudaDataType`."""


def _array(address: int, dtype: np.dtype, shape, strides=None) -> np.ndarray:
    count = (
        math.prod(shape)
        if strides is None
        else 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
    )
    data = (ctypes.c_char * (count * dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, data, strides=strides and [step * dtype.itemsize for step in strides])


def _queue(work) -> None:
    handle = sys.modules["cupy"].cuda.get_current_stream().ptr
    with exclusively():
        api.stream_at(handle).add(work)


def replace_thrust(thrust) -> None:
    """As Thrust does, each waits for its stream."""

    def sort(dtype, data, keys, shape, descending=False):
        assert not descending
        sys.modules["cupy"].cuda.get_current_stream().synchronize()
        _array(data, dtype, shape).sort(kind="stable")

    def argsort(dtype, out, data, keys, shape, descending=False):
        assert not descending
        sys.modules["cupy"].cuda.get_current_stream().synchronize()
        _array(out, np.dtype("int64"), shape)[...] = _array(data, dtype, shape).argsort(kind="stable")

    thrust.sort, thrust.argsort = sort, argsort


def _multiply(turns, sizes, dtype, steps, addresses) -> None:
    """Matrices lie by columns. `addresses` is called when the work runs, and gives those of each product's three."""
    if sys.modules["cupy"].cuda.get_current_stream().is_capturing():  # CuPy's own wrappers refuse this.
        raise NotImplementedError("cuBLAS cannot be called during a capture.")
    m, n, k = sizes

    def work():
        for product in addresses():
            a, b, c = (
                _array(address, dtype, shape, (step, 1) if is_turned else (1, step))
                for address, shape, step, is_turned in zip(
                    product, [(m, k), (k, n), (m, n)], steps, [*turns, False], strict=True
                )
            )
            with np.errstate(all="ignore"):
                c[...] = a @ b

    _queue(work)


def _gemm(handle, turn_a, turn_b, m, n, k, one, a, kind, lda, b, _kind_b, ldb, zero, c, _kind_c, ldc, *_):
    _multiply((turn_a, turn_b), (m, n, k), _DTYPES[kind], (lda, ldb, ldc), lambda: [(a, b, c)])


def _strided_gemm(
    handle, turn_a, turn_b, m, n, k, one, a, kind, lda, stride_a, b, _kind_b, ldb, stride_b, zero, c, _kind_c, ldc,
    stride_c, count, *_,
):  # fmt: skip
    width = _DTYPES[kind].itemsize
    products = [
        (a + at * stride_a * width, b + at * stride_b * width, c + at * stride_c * width)
        for at in range(count)
    ]
    _multiply((turn_a, turn_b), (m, n, k), _DTYPES[kind], (lda, ldb, ldc), lambda: products)


def _listed_gemm(dtype):
    def gemm(handle, turn_a, turn_b, m, n, k, one, a, lda, b, ldb, zero, c, ldc, count):
        def addresses():
            return zip(
                *((ctypes.c_uint64 * count).from_address(address) for address in (a, b, c)), strict=True
            )

        _multiply((turn_a, turn_b), (m, n, k), dtype, (lda, ldb, ldc), addresses)

    return gemm


class _Cublas(types.ModuleType):
    CUBLASError = type("CUBLASError", (RuntimeError,), {})
    CUBLAS_OP_N, CUBLAS_OP_T = 0, 1
    create, destroy = staticmethod(lambda: 1), staticmethod(lambda handle: None)
    getVersion = staticmethod(lambda handle: 130000)
    gemmEx, gemmStridedBatchedEx = staticmethod(_gemm), staticmethod(_strided_gemm)
    sgemmBatched, dgemmBatched = (staticmethod(_listed_gemm(_DTYPES[kind])) for kind in (0, 1))

    def __getattr__(self, name: str) -> int:
        """The other constants choose algorithms."""
        if not name.startswith("CUBLAS_"):
            raise AttributeError(f"The CUDA simulator has no cuBLAS function {name}.")
        return 0


def replace_cusparse(cupyx) -> None:
    """Only so that a sparse matrix can be made from its parts."""
    cupyx.cusparse = sys.modules["cupyx.cusparse"] = types.ModuleType("cusparse")
    cupyx.cusparse.MatDescriptor = types.SimpleNamespace(create=object)


def replace_cublas(libraries) -> None:
    libraries.cublas = sys.modules[f"{libraries.__name__}.cublas"] = _Cublas("cublas")
