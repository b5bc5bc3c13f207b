"""How a scan or a scatter carries a running total, so that its error does not grow with the number of terms.

A reduction takes its terms in blocks. These cannot, since a scan stores every step and a scatter learns each place
from data. So half types are carried in float32, and a long total as a pair of floats: the nearest to it, and the
remainder. That is about as exact as a float of twice the width, which some devices lack.
"""

import math
from collections.abc import Sequence

import attrs

from schedules.ir import dtypes
from schedules.ir.expr import FALSE, ONE, TRUE, Axis, Call, Expr, Read, walk
from schedules.ir.operations import cast, constant, select
from schedules.te.maths import fma
from schedules.te.tensor import Operation, Tensor

_LONGEST_PLAIN = 128  # Terms. A reduction of no more is not taken in blocks either.


def renormalised(rough: Expr, error: Expr) -> tuple[Expr, Expr]:
    """The pair for a total and its error, which may have grown past the total's last place."""
    # Beside an infinity the error is NaN, and adding a zero would lose the sign of -0.0.
    counts = (abs(error) > 0) & (abs(error) < math.inf)
    total = select(counts, rough + error, rough)
    return total, select(counts, error - (total - rough), constant(0, error.dtype))


def two_sum(total: Expr, remainder: Expr, term: Expr) -> tuple[Expr, Expr]:
    """The rounded sum, and the remainder with what that rounds away, by Knuth's method."""
    rough = total + term
    taken = rough - total
    return rough, ((total - (rough - taken)) + (term - taken)) + remainder


def compensated_sum(total: Expr, remainder: Expr, term: Expr) -> tuple[Expr, Expr]:
    """The pair after `term` is added."""
    return renormalised(*two_sum(total, remainder, term))


def compensated_product(total: Expr, remainder: Expr, factor: Expr) -> tuple[Expr, Expr]:
    """The pair once it is multiplied by `factor`."""
    rough = total * factor
    return renormalised(rough, fma(remainder, factor, fma(total, factor, -rough)))


COMPENSATED = {"add": compensated_sum, "multiply": compensated_product}
"""For each operation that can be, its form on a pair."""


def compensated_step(values: Sequence[Expr], total: Expr, remainder: Expr) -> tuple[str, Expr] | None:
    """The operation and the term, if `values` are this pair after one step."""
    for node in walk(values[0]):
        if isinstance(node, Call) and node.op in COMPENSATED and node.operands[0] is total:
            pair = COMPENSATED[node.op](total, remainder, node.operands[1])
            if all(a is b for a, b in zip(pair, values, strict=False)):
                return node.op, node.operands[1]
    return None


@attrs.frozen(eq=False)
class RunningTotal:
    """What holds the total of `result` on the way: `result` itself, or a wider tensor; and perhaps a remainder."""

    result: Tensor
    total: Tensor
    remainder: Tensor | None = None
    is_long: Expr = TRUE
    """Whether the remainder is used. A kernel for any size then gives the bits of one for a single size."""

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.total,) if self.remainder is None else (self.total, self.remainder)

    def start(self, value: Expr) -> tuple[Expr, ...]:
        """What `tensors` hold for a total of `value`."""
        wide = self.total.dtype
        return (cast(value, wide), constant(0, wide))[: len(self.tensors)]

    def step(self, operation: str, place: tuple[Expr, ...], term: Expr) -> tuple[Expr, ...]:
        """What they hold once `term` has joined the total at `place`."""
        total, term = Read(self.total, place), cast(term, self.total.dtype)
        plain = self.start(Call(operation, total.dtype, (total, term)))
        if self.remainder is None:
            return plain
        pair = COMPENSATED[operation](total, Read(self.remainder, place), term)
        return tuple(select(self.is_long, a, b) for a, b in zip(pair, plain, strict=True))


def carried(result: Tensor, operation: str | None, axes: Sequence[Axis]) -> RunningTotal:
    """For terms that `operation` joins, one at each point of `axes`. None stands for a user's own way to join."""
    wide = dtypes.widened(str(result.dtype))
    is_long = math.prod((axis.extent for axis in axes), start=ONE) > _LONGEST_PLAIN

    def beside(role: str) -> Tensor:
        return Operation(name=f"{result.name}.{role}").declare([result.shape], [wide])[0]

    is_compensated = dtypes.is_float(wide) and operation in COMPENSATED and is_long is not FALSE
    is_widened = wide != result.dtype and bool(axes) and operation not in ("minimum", "maximum")
    total = beside("total") if is_widened else result
    return RunningTotal(result, total, beside("remainder") if is_compensated else None, is_long)
