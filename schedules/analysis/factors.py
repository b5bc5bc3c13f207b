"""Takes a product apart into its factors, so that they can be grouped by the axes that they use."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from schedules.ir import dtypes
from schedules.ir.expr import Call, Const, Expr
from schedules.ir.operations import call, constant, select


class Factor(NamedTuple):
    value: Expr
    divides: bool = False


def factors_of(term: Expr, opens: Callable[[Expr], bool] = lambda node: True) -> list[Factor]:
    """In the order written. A product stays one factor unless `opens` accepts it."""
    found, pending = [], [term]
    while pending:
        match node := pending.pop():
            case Call("multiply", (a, b)) if node.dtype != "bool" and opens(node):
                pending += b, a
            case Call("divide", (a, b)) if opens(node) and not isinstance(a, Const):
                found.append(Factor(b, divides=True))
                pending.append(a)
            case Call("negative", (a,)) if opens(node):
                pending += constant(-1, node.dtype), a
            case _:
                found.append(Factor(node))
    return sorted(found, key=lambda factor: factor.divides)


def product_of(factors: Iterable[Factor], dtype: str) -> Expr:
    total: Expr = constant(1, dtype)
    for value, divides in factors:
        total = call("divide" if divides else "multiply", dtype, total, value)
    return total


def zeroed(factor: Expr, mask: Expr) -> Expr:
    """`factor` where `mask` holds, and else 0. A widening cast stays outside, where instructions look for it."""
    match factor:
        case Call("cast", (narrow,)) if narrow.reads and dtypes.bits(narrow.dtype) < dtypes.bits(
            factor.dtype
        ):
            return call("cast", factor.dtype, zeroed(narrow, mask))
    return select(mask, factor, constant(0, factor.dtype))


def unmasked(value: Expr, nothing: Expr) -> tuple[Expr, Expr]:
    """`mask` and `kept`, such that `value` is `kept` where `mask` holds, and else the constant `nothing`."""
    mask: Expr = Const(True, "bool")
    while isinstance(value, Call) and value.op == "select" and isinstance(nothing, Const):
        condition, *choices = value.operands
        is_nothing = [isinstance(choice, Const) and choice.value == nothing.value for choice in choices]
        if not any(is_nothing):
            break
        # Only the outer condition may be evaluated everywhere.
        if mask.variables and condition.reads:
            break
        mask, value = mask & (condition if is_nothing[1] else ~condition), choices[is_nothing[0]]
    return mask, value
