"""Reductions: sums, products, extremes, and those that a user defines."""

import builtins
import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

import attrs
from numpy.typing import DTypeLike

from schedules.errors import DefinitionError, ExpressionTypeError
from schedules.ir import dtypes
from schedules.ir.expr import TRUE, Axis, Combiner, Expr, Value, Var, varies
from schedules.ir.operations import cast, constant
from schedules.ir.promotion import apply, as_condition, coerce, convert
from schedules.te.declaration import as_element

_PARAMETERS = ("expr", "axis", "where", "init", "dtype")


@attrs.frozen(eq=False)
class Reducer:
    """Call it as ``reducer(expr, axis, where=None, init=None, dtype=None)``."""

    combine: Callable[[Any, Any], Any]
    """Internal: joins two values."""
    identity: Callable[..., Any]
    """Internal: gives what changes no value, for some dtypes."""
    name: str
    """For messages and printed loops."""
    _combiners: dict[tuple[object, ...], Combiner] = attrs.field(factory=dict, init=False, repr=False)
    """Kept so that a reduction which is written twice is one node, and is computed once."""

    @overload
    def __call__(self, values: Sequence[Value], /, *axis: object, **options: object) -> tuple[Expr, ...]: ...
    @overload
    def __call__(self, value: Value, /, *axis: object, **options: object) -> Expr: ...
    def __call__(self, /, *values: Any, **options: Any) -> Any:
        # As in TVM, te.max(a, b) is the greater of two values. te.max(a, axis=0) is a mistake, and not that.
        joins_values = self in (min, max) and len(values) > 1 and not options
        if joins_values and not (isinstance(values[1], tuple | list) or _is_reduce_axis(values[1])):
            return functools.reduce(self.combine, values)
        given = dict(zip(_PARAMETERS, values, strict=False)) | options
        if len(given) != len(values) + len(options) or not {"expr", "axis"} <= set(given) <= set(_PARAMETERS):
            raise ExpressionTypeError(
                f"{self.name} takes (expr, axis, where=None, init=None, dtype=None), "
                f"not ({', '.join(['...'] * len(values) + [f'{option}=...' for option in options])})."
            )
        return self._reduce(**given)

    def _reduce(
        self,
        expr: Any,
        axis: Any,
        where: "Value | None" = None,
        init: object = None,
        dtype: DTypeLike | None = None,
    ) -> Expr | tuple[Expr, ...]:
        axes = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
        if not all(map(_is_reduce_axis, axes)):
            raise DefinitionError(f"The axis of {self.name} must come from te.reduce_axis, not be {axis!r}.")
        if len(set(axes)) != len(axes):
            raise DefinitionError(f"{self.name} is given one axis twice: {list(axes)}.")
        for place, reduced in enumerate(axes):
            if (reduced.start + reduced.extent).variables & set(axes[place:]):
                raise DefinitionError(
                    f"List the axis {reduced.name!r} after those that its range depends on."
                )
        several = isinstance(expr, tuple | list)
        if several and self in (sum, prod, min, max):
            raise DefinitionError(f"{self.name} reduces one value. For a tuple, use te.comm_reducer.")
        if several and not expr:
            raise DefinitionError(f"{self.name} needs at least one value to reduce.")
        if several and dtype is not None:
            raise DefinitionError(f"{self.name} takes no dtype for a tuple. Convert each value with astype.")
        sources = [as_element(value) for value in (expr if several else [expr])]
        if dtype is not None:
            sources = [cast(source, dtypes.named(dtype)) for source in sources]
        elif self in (sum, prod):
            sources = [cast(source, _total_type(source.dtype)) for source in sources]
        types = [source.dtype for source in sources]
        combiner = self.combiner(types, several=several)
        initial = self._values(self.identity(*types) if init is None else init, types, "init")
        if any(value.variables & set(axes) for value in initial):
            raise DefinitionError(f"The init of {self.name} cannot depend on the axes that it reduces.")
        results = combiner.over(axes, (*sources, *initial, TRUE if where is None else as_condition(where)))
        return results if several else results[0]

    def combiner(self, types: Sequence[str], *, several: bool = False) -> Combiner:
        """Internal: for values of these types. It works in float32 on half types."""
        if (key := (several, *types)) in self._combiners:
            return self._combiners[key]
        wide = [dtypes.widened(dtype) for dtype in types]
        left, right = (tuple(Var(side, dtype) for dtype in wide) for side in "ab")
        joined = self.combine(left, right) if several else self.combine(left[0], right[0])
        results = self._values(joined, wide, "result")
        identities = self._values(self.identity(*types), wide, "identity")
        if any(map(varies, (*results, *identities))):
            raise DefinitionError(f"The reducer {self.name} may use only the values that it is given.")
        return self._combiners.setdefault(key, Combiner(self.name, left, right, results, identities))

    def _values(self, given: object, types: Sequence[str], what: str) -> tuple[Expr, ...]:
        values = given if isinstance(given, tuple | list) else [given]
        if len(values) != len(types):
            raise DefinitionError(
                f"{self.name} reduces {len(types)} values at once, but its {what} has {len(values)}."
            )
        return tuple(coerce(convert(value), dtype) for value, dtype in zip(values, types, strict=True))


def _total_type(dtype: str) -> str:
    if dtypes.is_float(dtype) or dtypes.bits(dtype) >= 32:
        return dtype
    return "uint64" if dtypes.is_unsigned(dtype) else "int64"


def _is_reduce_axis(value: object) -> bool:
    return isinstance(value, Axis) and value.kind == "reduce"


def comm_reducer(
    fcombine: Callable[[Any, Any], Any], fidentity: Callable[..., Any], name: str = "reduce"
) -> Reducer:
    """A reduction from an associative, commutative ``fcombine(a, b)`` and ``fidentity(*dtypes)``.

    Reduce a tuple of values, and both work on tuples: that is how argmax is written.
    """
    if not (callable(fcombine) and callable(fidentity)):
        raise ExpressionTypeError(
            f"The reducer {name} needs two functions, such as lambda a, b: a + b and lambda dtype: 0."
        )
    return Reducer(fcombine, fidentity, str(name))


def min_value(dtype: DTypeLike) -> Expr:
    """The least value of `dtype`: ``-inf`` for floats."""
    return constant(builtins.min(dtypes.limits(dtypes.named(dtype))), dtypes.named(dtype))


def max_value(dtype: DTypeLike) -> Expr:
    """The greatest value of `dtype`: ``inf`` for floats."""
    return constant(builtins.max(dtypes.limits(dtypes.named(dtype))), dtypes.named(dtype))


sum = Reducer(lambda a, b: apply("add", a, b), lambda dtype: constant(0, dtype), "sum")
"""``sum(expr, axis, where=None, init=None, dtype=None)``, over one reduction axis or a list.

`dtype` is the type of the terms, the accumulator and the result. By default it is that of `expr`, except that bools
and integers of under 32 bits are widened to 64. Half types always accumulate in float32.
"""
prod = Reducer(lambda a, b: apply("multiply", a, b), lambda dtype: constant(1, dtype), "prod")
"""The product, with the arguments of `sum`."""
min = Reducer(lambda a, b: apply("minimum", a, b), max_value, "min")
"""The least, with the arguments of `sum`. ``min(a, b)`` is the lesser of two values."""
max = Reducer(lambda a, b: apply("maximum", a, b), min_value, "max")
"""The greatest, with the arguments of `sum`. ``max(a, b)`` is the greater of two values."""
