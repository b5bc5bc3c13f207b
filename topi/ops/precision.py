"""The types in which products and network operators work: half types are widened, and rounded once at the end."""

import functools

from genericfunc import ArgumentError
from schedules import te
from schedules.ir import dtypes
from topi.ops.declaring import tensor
from topi.ops.views import made


def floats(value: object, name: str) -> te.Tensor:
    """`value`, which the parameter `name` requires to be an array of floats."""
    found = tensor(value, name)
    if not dtypes.is_float(found.dtype):
        raise ArgumentError(f"{name!r} must hold floats, not {found.dtype}. Convert it with astype.")
    return found


def common_dtype(*tensors: te.Tensor | None) -> str:
    """The type that the tensors promote to. None is passed over."""
    return functools.reduce(dtypes.promote, (str(given.dtype) for given in tensors if given is not None))


def widened(value: te.Expr, dtype: str | None = None) -> te.Expr:
    """`value`, converted to `dtype` if there is one, in the type that it is computed in."""
    converted = value if dtype is None else value.astype(dtype)
    return converted.astype(dtypes.widened(converted.dtype))


def converted(values: te.Tensor, dtype: str, name: str) -> te.Tensor:
    """`values` as `dtype`, with no stage if they are that already."""
    if values.dtype == dtype:
        return values
    return made(name, values.shape, lambda *at: values(*at).astype(dtype))
