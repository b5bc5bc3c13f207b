"""Products through a vendor's library, for a target that names it in ``-libs``."""

from collections.abc import Callable, Sequence

import numpy as np
import numpy.typing as npt

from genericfunc import Target
from genericfunc.registry import BUILT_IN_PRIORITY
from schedules import te
from schedules.ir import dtypes
from schedules.te.tensor import Size
from topi.ops import linalg

Matrices = npt.NDArray[np.floating]
"""NumPy's arrays, or CuPy's, which are used alike."""
Multiply = Callable[[Matrices, Matrices, Matrices], None]


def _cblas(a: Matrices, b: Matrices, out: Matrices) -> None:
    with np.errstate(all="ignore"):  # Generated kernels overflow in silence too.
        np.matmul(a, b, out=out)


def _cublas(a: Matrices, b: Matrices, out: Matrices) -> None:
    import cupy

    from targets.cuda import device, libraries

    if libraries.can_be_called():
        with libraries.calling("cuBLAS, which -libs=cublas names,"):
            cupy.matmul(a, b, out=out)
    else:
        with device.device_of(out).target:  # It names no library, so the kernel is generated.
            linalg.matmul(a, b, out=out)


def _call(name: str, function: Multiply, a: te.Tensor, b: te.Tensor, shape: Sequence[Size]) -> te.Tensor:
    # Not te.extern, which would copy a transposed operand that the library takes as it lies.
    op = te.ExternOp(name=name, inputs=(a, b), function=lambda ins, outs: function(ins[0], ins[1], outs[0]))
    return op.declare([tuple(shape)], [a.dtype])[0]


def _register(key: str, library: str, multiply: Multiply) -> None:
    def serves(*operands: te.Tensor, dtype: npt.DTypeLike | None = None) -> bool:
        target = Target.current()
        if target is None or library not in (target.libs or ()):
            return False
        types = {operand.dtype if isinstance(operand, te.Tensor) else None for operand in operands}
        return types in ({"float32"}, {"float64"}) and (dtype is None or dtypes.named(dtype) in types)

    def linear_is_served(input: te.Tensor, weight: te.Tensor, bias: te.Tensor | None = None) -> bool:
        # Where `matmul` has another override, the definition's call of it decides.
        implementations, schedules = linalg.matmul.candidates(Target.current())
        is_alone = all(entry.key is None or entry.name == library for entry in (*implementations, *schedules))
        return is_alone and serves(input, weight, *(() if bias is None else (bias,)))

    def matmul(x1: te.Tensor, x2: te.Tensor, /, *, dtype: npt.DTypeLike | None = None) -> te.Tensor:
        return _call(library, multiply, x1, x2, linalg.matmul.fdefault(x1, x2).shape)

    def linear(input: te.Tensor, weight: te.Tensor, bias: te.Tensor | None = None) -> te.Tensor:
        shape = (*input.shape[:-1], *weight.shape[:-1])
        product = _call(library, lambda x, w, out: multiply(x, w.T, out), input, weight, shape)
        return linalg.with_bias(product, bias, product.dtype)

    linalg.matmul.register(key, matmul, when=serves, priority=BUILT_IN_PRIORITY, name=library)
    linalg.linear.register(key, linear, when=linear_is_served, priority=BUILT_IN_PRIORITY, name=library)


_register("cpu", "cblas", _cblas)
_register("cuda", "cublas", _cublas)
