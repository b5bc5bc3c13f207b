"""The table of scalar operations, and `call`, which builds one and folds what it can."""

import math
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any, Literal

import attrs
import numpy as np

from schedules.errors import RangeError
from schedules.ir import dtypes, narrow
from schedules.ir.expr import FALSE, TRUE, Call, Const, Expr, Scalar


@attrs.frozen
class ScalarOp:
    rule: Literal["arithmetic", "numeric", "floating", "comparison", "bitwise"]
    """How operands' types are promoted. ``numeric`` is ``arithmetic`` with bool taken as int8."""
    meaning: Callable[..., Any]
    cost: int = 1
    """Roughly, in additions."""
    symbol: str = ""

    @property
    def arity(self) -> int:
        return 3 if self.meaning is fma else getattr(self.meaning, "nin", 2)


def fma(a: Any, b: Any, c: Any) -> Any:
    """``a * b + c`` with one rounding, which NumPy lacks, on float32 or float64 arrays."""
    if np.result_type(a, b, c) == np.float64:
        return np.vectorize(_fma_of_doubles, otypes=[np.float64])(a, b, c)
    # The product is exact in float64. An inexact sum is rounded to odd, so that rounding it again is right.
    product, addend = np.asarray(a, np.float64) * b, np.asarray(c, np.float64)
    total = np.asarray(product + addend)
    added = total - product
    lost = (product - (total - added)) + (addend - added)
    is_even = total.view(np.int64) & 1 == 0
    odd = np.nextafter(total, np.copysign(np.inf, lost))
    return np.where((abs(lost) > 0) & is_even, odd, total).astype(np.float32)


def _fma_of_doubles(a: float, b: float, c: float) -> float:
    if not (a and b and math.isfinite(a) and math.isfinite(b)):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _trunc_divide(a: Any, b: Any) -> Any:
    if np.result_type(a).kind not in "iu":
        return np.trunc(a / b)
    return np.floor_divide(a - np.fmod(a, b), b)


def _pow(base: Any, exponent: Any) -> Any:
    if np.result_type(exponent).kind != "i":
        # NumPy takes a square root for a lone exponent of 0.5, where the kernels have C's function.
        is_special = (exponent == 0.5) & (np.isinf(base) | (base == 0))
        return np.power(np.where(is_special, np.abs(base), base), exponent)
    reciprocal = np.where(np.abs(base) == 1, np.power(base, exponent & 1), 0)
    return np.where(exponent < 0, reciprocal, np.power(base, np.maximum(exponent, 0)))


def _floating(cost: int, names: str) -> dict[str, ScalarOp]:
    return {name: ScalarOp("floating", getattr(np, name), cost) for name in names.split()}


OPERATIONS: dict[str, ScalarOp] = {
    "add": ScalarOp("arithmetic", np.add, symbol="+"),
    "subtract": ScalarOp("arithmetic", np.subtract, symbol="-"),
    "multiply": ScalarOp("arithmetic", np.multiply, symbol="*"),
    "fma": ScalarOp("floating", fma),
    "negative": ScalarOp("arithmetic", np.negative, symbol="-"),
    "abs": ScalarOp("arithmetic", np.abs),
    "minimum": ScalarOp("arithmetic", np.minimum),
    "maximum": ScalarOp("arithmetic", np.maximum),
    "divide": ScalarOp("floating", np.divide, 6, "/"),
    "floor_divide": ScalarOp("numeric", np.floor_divide, 8, "//"),
    "remainder": ScalarOp("numeric", np.remainder, 8, "%"),
    "trunc_divide": ScalarOp("numeric", _trunc_divide, 8),
    "fmod": ScalarOp("numeric", np.fmod, 8),
    "pow": ScalarOp("numeric", _pow, 50),
    "less": ScalarOp("comparison", np.less, symbol="<"),
    "less_equal": ScalarOp("comparison", np.less_equal, symbol="<="),
    "equal": ScalarOp("comparison", np.equal, symbol="=="),
    "not_equal": ScalarOp("comparison", np.not_equal, symbol="!="),
    "and": ScalarOp("bitwise", np.bitwise_and, symbol="&"),
    "or": ScalarOp("bitwise", np.bitwise_or, symbol="|"),
    "xor": ScalarOp("bitwise", np.bitwise_xor, symbol="^"),
    "not": ScalarOp("bitwise", np.invert, symbol="~"),
    "left_shift": ScalarOp("bitwise", np.left_shift, symbol="<<"),
    "right_shift": ScalarOp("bitwise", np.right_shift, symbol=">>"),
    "sqrt": ScalarOp("floating", np.sqrt, 8),
    "erf": ScalarOp("floating", np.vectorize(math.erf, otypes=[np.float64]), 25),
    # From one float16 zero toward the other, NumPy 2.4 keeps the first (numpy/numpy#31472).
    "nextafter": ScalarOp("floating", lambda a, b: np.where(a == b, b, np.nextafter(a, b)), 40),
    **_floating(1, "floor ceil trunc rint copysign"),
    **_floating(20, "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan"),
    **_floating(20, "sinh cosh tanh asinh acosh atanh"),
    **_floating(40, "atan2 hypot"),
}
"""Each scalar operation by name, with its `meaning` on NumPy's arrays and its `cost` in additions.

Beside these, a `Call` may be ``select``, ``cast``, ``reinterpret``, or an operation that lowering adds.
"""

# Weak integers are exact, as Python's are.
EXACT: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": operator.neg,
    "abs": abs,
    "minimum": min,
    "maximum": max,
    "floor_divide": lambda a, b: a // b if b else 0,
    "remainder": lambda a, b: a % b if b else 0,
    "trunc_divide": lambda a, b: (a // b if a * b >= 0 else -(-a // b)) if b else 0,
    "fmod": lambda a, b: (a % abs(b) if a >= 0 else a % -abs(b)) if b else 0,
    "pow": lambda a, b: a**b if 0 <= b <= 1024 else int(_pow(*(np.int64(_wrap(x, "int64")) for x in (a, b)))),
    "left_shift": lambda a, b: a << b if 0 <= b <= 1024 else 0,
    "right_shift": lambda a, b: a >> b if b >= 0 else -(a < 0),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
}

_ARITHMETIC = frozenset({"add", "subtract", "multiply", "divide", "floor_divide", "remainder"})


def constant(value: Any, dtype: str) -> Const:
    """`value` converted to `dtype`. Integers wrap."""
    if dtype == "bool":
        return Const(bool(value), dtype)
    if dtype == dtypes.INDEX:
        return Const(int(value), dtype)
    if dtypes.is_float(dtype):
        if isinstance(value, int) and abs(value) > sys.float_info.max:
            raise RangeError(f"An integer of {value.bit_length()} bits is too large for a float.")
        # A 64-bit integer is rounded once, as in a kernel, and not by way of float64.
        exact = np.asarray(value if type(value) is int and -(2**63) <= value < 2**64 else float(value))
        with np.errstate(all="ignore"):
            return Const(float(exact.astype(dtypes.to_numpy(dtype))), dtype)
    is_whole = isinstance(value, int) or np.asarray(value).dtype.kind in "biu"
    return Const(_wrap(int(value if is_whole else truncated(value, dtype)), dtype), dtype)


def truncated(floats: Any, dtype: str) -> Any:
    """Floats as integers. Out of range, where NumPy's answer depends on the machine, this is the one on x86.

    It goes through a signed type, whose least value stands for NaN and for what does not fit, and then wraps.
    """
    wide, signed = np.asarray(floats, np.float64), dtypes.truncating_type(dtype)
    least = dtypes.limits(signed)[0]
    is_high = (wide >= 2.0**63) & (dtype == "uint64")
    low = np.where(is_high, wide - 2.0**63, wide)
    whole = np.where(abs(low) < -least, low, least).astype(signed)
    return np.where(is_high, whole ^ least, whole).astype(dtypes.to_numpy(dtype))


def _wrap(value: int, dtype: str) -> int:
    low, high = map(int, dtypes.limits(dtype))
    return (value - low) % (high - low + 1) + low


def cast(value: Expr, dtype: str) -> Expr:
    """`value` converted to `dtype`, which may be weak or a vector type."""
    if value.dtype in dtypes.NARROW and value.dtype != dtype:
        value = narrow.decoded(value)
    if dtype in dtypes.NARROW and value.dtype != dtype:
        return narrow.encoded(value, dtype)
    return call("cast", dtype, value)


def select(condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
    """`chosen` where `condition` holds, else `otherwise`. Both must have one dtype."""
    return call("select", chosen.dtype, condition, chosen, otherwise)


def conjunction(conditions: Iterable[Expr]) -> Expr:
    """The condition that all of `conditions` hold."""
    result: Expr = TRUE
    for condition in conditions:
        result = call("and", "bool", result, condition)
    return result


def conjuncts(condition: Expr) -> list[Expr]:
    """The conditions that all hold exactly when `condition` does."""
    found, pending = [], [condition]
    while pending:
        match node := pending.pop():
            case Call("and", operands):
                pending += reversed(operands)
            case Call("not", (Call("or", operands),)):
                pending += [call("not", "bool", operand) for operand in reversed(operands)]
            case _ if node is not TRUE:
                found.append(node)
    return list(dict.fromkeys(found))


def call(op: str, dtype: str, *operands: Expr) -> Expr:
    """The operation on operands of the right types. Only rewrites that keep every value are applied."""
    if not operands:
        return Call(op, dtype, ())
    constants = [operand.value for operand in operands if isinstance(operand, Const)]
    if op in _ARITHMETIC and len(constants) < 2 and 0 not in constants and 1 not in constants:
        return Call(op, dtype, operands)  # By far the most common call.
    folded = _fold(op, dtype, operands[0].dtype, constants) if len(constants) == len(operands) else None
    shorter = _shorten(op, dtype, operands) if folded is None else folded
    return Call(op, dtype, operands) if shorter is None else shorter


def folded_value(node: Call, values: Sequence[Scalar]) -> Any:
    """What `node` comes to if its operands have these values. For sizes, that builds no node."""
    if node.op in EXACT and node.operands[0].dtype == dtypes.INDEX:
        return EXACT[node.op](*values)
    operands = (Const(value, operand.dtype) for value, operand in zip(values, node.operands, strict=True))
    result = call(node.op, node.dtype, *operands)
    assert isinstance(result, Const)
    return result.value


def _fold(op: str, dtype: str, source: str, values: list[Scalar]) -> Expr | None:
    if source == dtypes.INDEX and op in EXACT:
        return Const(EXACT[op](*values), dtype)
    if dtypes.lanes(dtype) > 1:
        return None
    if op == "cast":
        return constant(values[0], dtype)
    if op == "reinterpret":
        if dtype in dtypes.NARROW:  # Several bytes may stand for one number.
            return None
        result = np.asarray(values[0], dtypes.to_numpy(source)).view(dtypes.to_numpy(dtype))
        return None if result != result else constant(result, dtype)  # A float constant has one NaN.
    if op not in OPERATIONS:
        return None
    working = source if op == "nextafter" else dtypes.widened(source)
    with np.errstate(all="ignore"):
        arguments = [np.asarray(value, dtypes.to_numpy(working)) for value in values]
        return constant(OPERATIONS[op].meaning(*arguments), dtype)


def _shorten(op: str, dtype: str, operands: tuple[Expr, ...]) -> Expr | None:
    exact = dtypes.is_integer(dtype)
    match op, operands:
        case "cast" | "reinterpret", (value,) if value.dtype == dtype:
            return value
        case "cast", (Call("select", (condition, Const() as a, Const() as b)),):
            return select(condition, cast(a, dtype), cast(b, dtype))
        case "select", (Const(value), chosen, otherwise):
            return chosen if value else otherwise
        case "select", (_, chosen, otherwise) if chosen is otherwise:
            return chosen
        case ("multiply", (Const(1), value)) | ("multiply" | "divide" | "pow", (value, Const(1))):
            return value
        case ("add", (Const(0), value)) | ("add" | "subtract", (value, Const(0))) if exact:
            return value
        case "floor_divide", (value, Const(1)) if exact:
            return value
        case "remainder", (value, Const(1)) if exact and not value.reads:
            return constant(0, dtype)
        case "multiply", (Const(0), value) | (value, Const(0)) if exact and not value.reads:
            return constant(0, dtype)
        case "pow", (base, Const(2 | 3 | 4 as count)):
            square = call("multiply", dtype, base, base)
            return square if count == 2 else call("multiply", dtype, square, base if count == 3 else square)
        case "pow", (base, Const(-1)) if not exact:
            return call("divide", dtype, constant(1, dtype), base)
        case "and" | "or", (Const(value), other) | (other, Const(value)) if dtype == "bool":
            return other if value == (op == "and") else Const(value, dtype)
        case "and" | "or" | "minimum" | "maximum", (a, b) if a is b:
            return a
        case "not", (Call("not", (value,)),):
            return value
        case "not", (Call("less" | "less_equal" as order, (a, b)),) if a.dtype == dtypes.INDEX:
            return call("less" if order == "less_equal" else "less_equal", dtype, b, a)
        case "not", (Call("equal" | "not_equal" as sameness, pair),):
            return call("equal" if sameness == "not_equal" else "not_equal", dtype, *pair)
        case "equal" | "less_equal" | "less" | "not_equal", (a, b) if a is b and a.dtype == dtypes.INDEX:
            return TRUE if op in ("equal", "less_equal") else FALSE
    return None
