"""Turns what a user writes into typed operations, by NumPy 2's rules of promotion."""

import functools

import numpy as np
from numpy.typing import DTypeLike

from schedules.errors import ExpressionTypeError, RangeError
from schedules.ir import dtypes
from schedules.ir.expr import Call, Const, Expr, Value
from schedules.ir.operations import OPERATIONS, call, cast, constant, select
from schedules.ir.symbols import is_known, number

_ON_BOOLS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}
_ON_INDICES = ("add", "subtract", "multiply", "floor_divide", "remainder", "minimum", "maximum")
_ROUNDING = ("floor", "ceil", "trunc")
_EASY_EXPONENTS = (2, 0.5)  # These are worked out another way, even where the exponent varies.


def convert(value: object) -> Expr:
    """The expression for a Python scalar (weak), a NumPy scalar, or a tensor with no axes."""
    if isinstance(value, Expr):
        return value
    if hasattr(value, "as_expr"):
        return value.as_expr()  # type: ignore[no-any-return]
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and not value.ndim):
        return constant(value, dtypes.named(value.dtype))
    if isinstance(value, bool):
        return Const(value, "bool")
    if isinstance(value, int):
        return Const(int(value), dtypes.INDEX)
    if isinstance(value, float):
        return Const(float(value), dtypes.REAL)
    raise ExpressionTypeError(
        f"A tensor expression is made of numbers, indices and tensors' elements, not {type(value).__name__}."
    )


def coerce(value: Expr, dtype: str) -> Expr:
    """An implicit conversion, which refuses a weak integer that does not fit, as NumPy does."""
    if value.dtype == dtypes.INDEX != dtype and dtypes.is_integer(dtype) and is_known(value):
        low, high = dtypes.limits(dtype)
        if not low <= number(value) <= high:
            raise RangeError(f"{int(value)} does not fit in {dtype}. Convert the tensor with astype first.")
    return cast(value, dtype)


def astype(value: Value, dtype: DTypeLike) -> Expr:
    source, name = convert(value), dtypes.named(dtype)
    if name in dtypes.HALVES and source.dtype == name and isinstance(source, Call) and source.op != "cast":
        source = cast(source, "float32")  # It is computed that wide, so this cast has something to round.
    return cast(source, name)


def as_condition(value: Value) -> Expr:
    return cast(convert(value), "bool")


def as_index(value: object, what: str) -> Expr:
    """`value` as a weak integer. `what` names it in the error."""
    if issubclass(type(value), np.integer):
        value = int(value)  # type: ignore[call-overload]
    try:
        index = convert(value)
    except ExpressionTypeError:
        raise ExpressionTypeError(f"{what} must be an integer, not {type(value).__name__}.") from None
    if not dtypes.is_integer(index.dtype):
        raise ExpressionTypeError(
            f"{what} must be an integer, but `{index}` is {dtypes.strong(index.dtype)}. "
            'Divide with //, or convert with .astype("int64").'
        )
    return cast(index, dtypes.INDEX)


def apply(op: str, *values: Value) -> Expr:
    """The operation `op` of the table, with its operands promoted."""
    operands = [convert(value) for value in values]
    if op in _ON_INDICES and operands[0].dtype == operands[1].dtype == dtypes.INDEX:
        return call(op, dtypes.INDEX, *operands)  # Most calls are these, and there is nothing to promote.
    if op == "pow" and is_known(exponent := operands[1]) and (now := number(exponent)) in _EASY_EXPONENTS:
        operands[1] = constant(now, exponent.dtype) if exponent.variables else exponent
    dtype = functools.reduce(dtypes.promote, (operand.dtype for operand in operands))
    if dtype in dtypes.NARROW:
        dtypes.check_arithmetic(dtype)
    match OPERATIONS[op].rule:
        case "comparison":
            return _compare(op, *operands)
        case "floating" if op in _ROUNDING and not dtypes.is_float(dtype):
            return operands[0]
        case "floating" if op == "divide" and not (dtypes.is_float(dtype) or dtypes.is_weak(dtype)):
            dtype = "float64"
        case "floating":
            types = [dtypes.floating(dtype if dtypes.is_weak(x.dtype) else x.dtype) for x in operands]
            dtype = dtypes.floating(functools.reduce(dtypes.promote, types))
        case "bitwise" if dtypes.is_float(dtype):
            spelled = " and ".join(f"`{operand}` ({dtypes.strong(operand.dtype)})" for operand in operands)
            raise ExpressionTypeError(f"{OPERATIONS[op].symbol} takes integers or conditions, not {spelled}.")
        case "arithmetic" if dtype == "bool":
            if op == "abs":
                return operands[0]
            if op not in _ON_BOOLS:
                raise ExpressionTypeError("Booleans have no -. Use ^ or ~, or convert them with astype.")
            op = _ON_BOOLS[op]
        case rule if dtype == "bool" and (rule == "numeric" or op.endswith("shift")):
            dtype = "int8"
        case _ if op == "pow" and dtype == dtypes.INDEX and is_known(operands[1]) and number(operands[1]) < 0:
            dtype = dtypes.REAL
        case _ if op == "pow" and isinstance(operands[1], Const) and operands[1].value == 0.5:
            # As in NumPy, only where it is written so: an array that fusion turns into 0.5 keeps C's function.
            return call("sqrt", dtype, coerce(operands[0], dtype))
    return call(op, dtype, *(coerce(operand, dtype) for operand in operands))


def _compare(op: str, a: Expr, b: Expr) -> Expr:
    """Integers compare by value, whatever their types."""
    dtype = dtypes.promote(a.dtype, b.dtype)
    if a.dtype == b.dtype or not (dtypes.is_integer(a.dtype) and dtypes.is_integer(b.dtype)):
        return call(op, "bool", cast(a, dtype), cast(b, dtype))
    for weak, other in ((a, b), (b, a)):
        if weak.dtype != dtypes.INDEX:
            continue
        low, high = dtypes.limits(other.dtype)
        if not isinstance(weak, Const):
            dtype = "float64" if other.dtype == "uint64" else dtypes.INDEX
        elif not low <= weak.value <= high:
            inside = Const(int(low), dtypes.INDEX)
            return call(op, "bool", *((weak, inside) if weak is a else (inside, weak)))
    if dtype != "float64":
        return call(op, "bool", cast(a, dtype), cast(b, dtype))
    # One is uint64 and the other signed: no type holds both, but a negative one decides the matter.
    signed = b if a.dtype == "uint64" else a
    if_negative = op == "not_equal" or (op != "equal" and signed is a)
    by_bits = call(op, "bool", cast(a, "uint64"), cast(b, "uint64"))
    return select(signed < 0, Const(if_negative, "bool"), by_bits)
