"""Reductions: sums, products, extremes, and those that a user defines."""

import builtins
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from schedules.errors import DefinitionError
from schedules.ir import dtypes
from schedules.ir.expr import TRUE, Axis, Combiner, Expr, Reduce, Value, Var
from schedules.ir.operations import cast, constant
from schedules.ir.promotion import apply, as_condition, coerce, convert
from schedules.te.declaration import as_element


@attrs.frozen
class Reducer:
    """Call it as ``reducer(value, axis, where=None, init=None)``, or on several values to join them."""

    combine: Callable[[Any, Any], Any]
    identity: Callable[..., Any]
    name: str

    def __call__(self, expr: Any, axis: Any, where: Any = None, init: Any = None, *more: Value) -> Any:
        axes = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
        if not all(isinstance(each, Axis) and each.kind == "reduce" for each in axes):
            if isinstance(axis, tuple | list) or self.name not in ("min", "max"):
                raise DefinitionError(
                    f"The axis of {self.name} must come from te.reduce_axis, not be {axis!r}."
                )
            for other in (axis, where, init, *more):  # As in TVM, te.max(a, b) is the greater of two values.
                expr = expr if other is None else self.combine(expr, other)
            return expr
        if len(set(axes)) != len(axes):
            raise DefinitionError(f"{self.name} is given one axis twice: {list(axes)}.")
        for place, each in enumerate(axes):
            if (each.start + each.extent).variables & set(axes[place:]):
                raise DefinitionError(f"List the axis {each.name!r} after those that its range depends on.")
        several = isinstance(expr, tuple | list)
        sources = [as_element(value) for value in (expr if several else [expr])]
        if self.name in ("sum", "prod"):
            sources = [cast(each, "int64") if each.dtype == "bool" else each for each in sources]
        types = [source.dtype for source in sources]
        combiner = self.combiner(types, several=several)
        initial = self._values(self.identity(*types) if init is None else init, types, "init")
        if any(value.variables & set(axes) for value in initial):
            raise DefinitionError(f"The init of {self.name} cannot depend on the axes that it reduces.")
        operands = (*sources, *initial, TRUE if where is None else as_condition(where))
        results = tuple(Reduce(combiner, axes, place, operands) for place in range(len(sources)))
        return results if several else results[0]

    def combiner(self, types: Sequence[str], *, several: bool = False) -> Combiner:
        """For values of these types. It works in float32 on half types."""
        wide = [dtypes.widened(dtype) for dtype in types]
        left, right = (tuple(Var(side, dtype) for dtype in wide) for side in "ab")
        joined = self.combine(left, right) if several else self.combine(left[0], right[0])
        results = self._values(joined, wide, "result")
        if any(each.reads or any(isinstance(v, Axis) for v in each.variables) for each in results):
            raise DefinitionError(f"The reducer {self.name} may use only the values that it is given.")
        return Combiner(
            self.name, left, right, results, self._values(self.identity(*types), wide, "identity")
        )

    def _values(self, given: Any, types: Sequence[str], what: str) -> tuple[Expr, ...]:
        values = given if isinstance(given, tuple | list) else [given]
        if len(values) != len(types):
            raise DefinitionError(
                f"{self.name} reduces {len(types)} values at once, but its {what} has {len(values)}."
            )
        return tuple(coerce(convert(value), dtype) for value, dtype in zip(values, types, strict=True))


def comm_reducer(
    fcombine: Callable[[Any, Any], Any], fidentity: Callable[..., Any], name: str = "reduce"
) -> Reducer:
    """A reduction from an associative, commutative ``fcombine(a, b)`` and ``fidentity(*dtypes)``.

    Reduce a tuple of values, and both work on tuples: that is how argmax is written.
    """
    return Reducer(fcombine, fidentity, name)


def min_value(dtype: Any) -> Expr:
    """The least value of `dtype`: ``-inf`` for floats."""
    return constant(builtins.min(dtypes.limits(dtypes.named(dtype))), dtypes.named(dtype))


def max_value(dtype: Any) -> Expr:
    """The greatest value of `dtype`: ``inf`` for floats."""
    return constant(builtins.max(dtypes.limits(dtypes.named(dtype))), dtypes.named(dtype))


sum = Reducer(lambda a, b: apply("add", a, b), lambda dtype: constant(0, dtype), "sum")
prod = Reducer(lambda a, b: apply("multiply", a, b), lambda dtype: constant(1, dtype), "prod")
min = Reducer(lambda a, b: apply("minimum", a, b), max_value, "min")
max = Reducer(lambda a, b: apply("maximum", a, b), min_value, "max")
