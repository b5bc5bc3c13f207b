"""Element types, named by strings, and NumPy 2's rules for combining them.

Two more are weak, like Python's scalars: ``index`` for sizes, indices and integer literals, and ``real``
for what they become under ``/`` and for float literals. A weak type takes on the type of what it meets,
and is 64 bits wide when it stands alone. A vector type is spelled ``float32x8``.

The narrow types are stored, moved and converted, and have no arithmetic. Each element fills a byte.
"""

import functools
from typing import Any

import numpy as np

from genericfunc.errors import close_names
from schedules.errors import ExpressionTypeError

INDEX = "index"
REAL = "real"
HALVES = ("float16", "bfloat16")
STORED = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *HALVES,
    "float32",
    "float64",
)
NARROW = {
    **{f"float8_{form}": 8 for form in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
    "float6_e2m3fn": 6,
    "float6_e3m2fn": 6,
    "float4_e2m1fn": 4,
    **{f"{sign}int{bits}": bits for sign in ("", "u") for bits in (4, 2)},
}
"""How many bits of its byte each narrow type uses."""
HELD = (*STORED, *NARROW)
"""All that an array can hold."""

_STRONG = {INDEX: "int64", REAL: "float64"}
_NUMPY = {name: np.dtype(name) for name in STORED if name != "bfloat16"}
_NAMES = {dtype: name for name, dtype in _NUMPY.items()}


class DType(str):
    """A tensor's dtype: its name, which also equals NumPy's spellings of it."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, type | np.dtype):
            return bool(to_numpy(self) == other)
        return str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return self.__eq__(other) is not True


def named(dtype: Any) -> str:
    """The name of anything that NumPy takes as a dtype. Refuses those that no tensor can hold."""
    if isinstance(dtype, str) and dtype in HELD:
        return str(dtype)
    try:
        found = None if dtype is None else np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        found = None
    if found is not None and (name := _NAMES.get(found if found.isnative else found.newbyteorder())):
        return name
    spelled = str(dtype if found is None else found)
    if spelled == "bfloat16" or spelled in NARROW:
        return spelled
    raise ExpressionTypeError(f"The dtype {spelled} is not supported. {close_names(spelled, HELD)}")


def to_numpy(dtype: str) -> np.dtype[np.generic]:
    """NumPy's dtype of that name. A weak type is 64 bits wide."""
    if dtype == "bfloat16" or dtype in NARROW:
        import ml_dtypes  # It takes longer to import than all the rest.

        return np.dtype(getattr(ml_dtypes, dtype))  # type: ignore[no-any-return,unused-ignore]
    return _NUMPY[strong(dtype)]


def strong(dtype: str) -> str:
    """The type that a weak one has when it stands alone; any other is itself."""
    return _STRONG.get(dtype, dtype)


def is_weak(dtype: str) -> bool:
    """Whether `dtype` is ``index`` or ``real``."""
    return dtype in _STRONG


def is_float(dtype: str) -> bool:
    """Whether `dtype` is a float of any width, or ``real``."""
    return dtype.startswith(("float", "bfloat", REAL))


def is_integer(dtype: str) -> bool:
    """Whether `dtype` is an integer of any width, or ``index``."""
    return dtype.startswith(("int", "uint", INDEX))


def is_unsigned(dtype: str) -> bool:
    """Whether `dtype` is an unsigned integer."""
    return dtype.startswith("uint")


def vector(dtype: str, lanes: int) -> str:
    """The type of a vector with so many `lanes` of `dtype`."""
    return f"{dtype}x{lanes}"


def lanes(dtype: str) -> int:
    """The number of lanes in `dtype`: 1 unless it is a vector type."""
    return 1 if dtype == INDEX or "x" not in dtype else int(dtype.rpartition("x")[2])


def lane(dtype: str) -> str:
    """The type of one lane."""
    return dtype if dtype == INDEX else dtype.partition("x")[0]


def bits(dtype: str) -> int:
    """The width of one lane."""
    return to_numpy(lane(dtype)).itemsize * 8


def limits(dtype: str) -> tuple[int, int] | tuple[float, float]:
    """The least and the greatest value."""
    if is_float(dtype):
        return -np.inf, np.inf
    if dtype == "bool":
        return 0, 1
    width = NARROW.get(dtype) or bits(dtype)
    return (0, 2**width - 1) if is_unsigned(dtype) else (-(2 ** (width - 1)), 2 ** (width - 1) - 1)


def truncating_type(dtype: str) -> str:
    """The signed type through which a float is converted to this integer type."""
    return "int32" if bits(dtype) <= 32 and dtype != "uint32" else "int64"


def widened(dtype: str) -> str:
    """The type in which values of `dtype` are computed and accumulated."""
    return "float32" if dtype in HALVES else dtype


def check_arithmetic(*types: str) -> None:
    """Refuses the narrow types."""
    for dtype in NARROW.keys() & types:
        wide = "float32" if is_float(dtype) else "int8"
        raise ExpressionTypeError(
            f"Computing with {dtype} is not supported: it is only stored. Convert it first, as with astype({wide!r})."
        )


@functools.cache
def promote(first: str, second: str) -> str:
    if first == second:
        return first
    if is_weak(first) and is_weak(second):
        return REAL
    if is_weak(first):
        first, second = second, first
    if second == INDEX:
        return "int64" if first == "bool" else first
    if second == REAL:
        return first if is_float(first) else "float64"
    check_arithmetic(first, second)
    if "bfloat16" in (first, second):
        other = first if second == "bfloat16" else second
        return "bfloat16" if bits(other) == 8 else promote("float32", other)
    return _NAMES[np.promote_types(_NUMPY[first], _NUMPY[second])]


def floating(dtype: str) -> str:
    """The type in which NumPy computes a function such as ``exp`` of `dtype`."""
    if is_float(dtype):
        return dtype
    return REAL if dtype == INDEX else promote(dtype, "float16")
