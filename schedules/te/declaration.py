"""Declares variables, axes, inputs, computed tensors and library calls."""

from collections.abc import Callable, Iterable, Sequence
from inspect import Parameter
from typing import Any

from numpy.typing import DTypeLike

from genericfunc import signatures
from schedules.errors import DefinitionError, ExpressionTypeError
from schedules.ir import dtypes, expr
from schedules.ir.expr import ZERO, Axis, Const, Expr, Read, Reduce, Value, Var
from schedules.ir.promotion import apply, as_index, coerce, convert
from schedules.ir.simplifier import Simplifier
from schedules.ir.symbols import is_known, number
from schedules.ir.wrapping import with_wrapping
from schedules.te.tensor import ComputeOp, ExternOp, PlaceholderOp, Shape, Size, Tensor, plain, redeclared

MAX_RANK = 32
ShapeLike = Size | Iterable[Size]


def var(name: str = "n", dtype: DTypeLike = "int32") -> Var:
    """A symbolic size, or with another `dtype` than int32 or int64, a scalar argument of that type."""
    dtypes.check_arithmetic(dtype := dtypes.named(dtype))
    return Var(str(name), dtypes.INDEX if dtype in ("int32", "int64") else dtype)


def size_var(name: str = "n", dtype: DTypeLike = "int32") -> Var:
    """TVM's name for a `var` that is a size."""
    return var(name, dtype)


def const(value: Value, dtype: DTypeLike | None = None) -> Expr:
    """A constant of `dtype`; without one it is weak, like the Python scalar itself."""
    return convert(value) if dtype is None else coerce(convert(value), dtypes.named(dtype))


def placeholder(
    shape: ShapeLike,
    dtype: DTypeLike | None = "float32",
    name: str = "placeholder",
    *,
    strides: ShapeLike | None = None,
) -> Tensor:
    """An input. `strides`, in elements, describes one that is not row-major; they may be symbolic."""
    name = str(name)
    sizes = as_shape(shape, name)
    if strides is not None:
        given = strides if isinstance(strides, Iterable) else [strides]
        strides = tuple(plain(as_index(stride, f"A stride of {name!r}")) for stride in given)
        if len(strides) != len(sizes):
            raise DefinitionError(f"{name!r} has {len(sizes)} axes but {len(strides)} strides.")
    return PlaceholderOp(name=name, strides=strides).declare([sizes], [dtypes.named(dtype or "float32")])[0]


def reduce_axis(dom: Sequence[Value], name: str = "k") -> Axis:
    """An axis to reduce over, through ``range(*dom)``. Its bounds may use other axes, or come from data."""
    if not isinstance(dom, tuple | list) or len(dom) != 2:
        raise DefinitionError(f"The range of the axis {name!r} is a pair (begin, end), not {dom!r}.")
    bounds = (as_index(bound, f"A bound of the axis {name!r}") for bound in dom)
    start, stop = (with_wrapping([bound])[0] if expr.varies(bound) else bound for bound in bounds)
    return axis_between(start, stop, str(name))


def axis_between(start: Expr, stop: Expr, name: str) -> Axis:
    """A reduction axis whose bounds are known not to overflow."""
    extent = Simplifier()(stop - start)
    extent = apply("maximum", extent, 0) if isinstance(extent, Const) else extent
    return Axis(name, Simplifier()(start), extent, "reduce")


def compute(shape: ShapeLike, fcompute: Callable[..., Any], name: str = "compute", tag: str = "") -> Any:
    """The tensor whose element at each index is ``fcompute(*index)``; several, if that gives a tuple.

    A reduction inside a larger expression becomes a tensor of its own.
    """
    name = str(name)
    sizes = as_shape(shape, name)
    axes = axes_over(sizes, fcompute, name)
    result = fcompute(*axes)
    several = isinstance(result, tuple | list)
    if result is None or (several and not result):
        raise DefinitionError(f"The function of {name!r} must return the element's value.")
    body = with_wrapping([as_element(value) for value in (result if several else [result])], axes)
    return one_or_several(_declare(name, str(tag or ""), axes, body))


def extern(
    shape: Any,
    inputs: Sequence[Tensor],
    fcompute: Callable[[list[Any], list[Any]], object],
    name: str = "extern",
    dtype: Any = None,
    tag: str = "",
) -> Any:
    """A tensor filled by Python: ``fcompute(ins, outs)`` gets lists of the target's own arrays, row-major.

    A list of shapes gives several tensors. `dtype` is one or a list, and defaults to that of the inputs.
    """
    name = str(name)
    if not isinstance(inputs, tuple | list) or not all(isinstance(tensor, Tensor) for tensor in inputs):
        raise ExpressionTypeError(f"The inputs of {name!r} must be a list of tensors, not {inputs!r}.")
    if not callable(fcompute):
        raise ExpressionTypeError(f"{name!r} needs a function fcompute(ins, outs), not {fcompute!r}.")
    several = isinstance(shape, tuple | list) and bool(shape) and isinstance(shape[0], tuple | list)
    shapes = [as_shape(sizes, name) for sizes in (shape if several else [shape])]
    if dtype is None:
        found = sorted({tensor.dtype for tensor in inputs})
        if len(found) != 1:
            raise DefinitionError(f"Give {name!r} a dtype: it cannot be taken from inputs of {found}.")
        dtype = found[0]
    types = list(dtype) if isinstance(dtype, tuple | list) else [dtype] * len(shapes)
    if len(types) != len(shapes):
        raise DefinitionError(f"{name!r} has {len(shapes)} shapes but {len(types)} dtypes.")
    dense = tuple(
        tensor if tensor.op.strides is None else copy_of(tensor, f"{tensor.name}.dense") for tensor in inputs
    )
    op = ExternOp(name=name, tag=str(tag or ""), inputs=dense, function=fcompute)
    return one_or_several(op.declare(shapes, list(map(dtypes.named, types))))


def generated_extern(
    shapes: Sequence[Shape],
    inputs: Sequence[Tensor],
    meaning: Callable[[list[Any], list[Any]], object],
    kernels: Callable[..., None],
    name: str,
    types: Sequence[str],
    tag: str = "",
) -> list[Tensor]:
    """An extern that the reference evaluates by `meaning`, in NumPy, and that other targets compile from `kernels`."""
    made = extern(list(shapes), inputs, meaning, name, list(types), tag)
    return redeclared((made[0] if isinstance(made, tuple) else made).op, kernels=kernels)


def one_or_several(tensors: Sequence[Tensor]) -> Any:
    return tuple(tensors) if len(tensors) > 1 else tensors[0]


def copy_of(tensor: Tensor, name: str) -> Tensor:
    copy: Tensor = compute(tensor.shape, lambda *at: tensor(*at), name)
    return copy


def as_shape(shape: object, name: str) -> Shape:
    given = list(shape) if isinstance(shape, Iterable) and not isinstance(shape, str) else [shape]
    if len(given) > MAX_RANK:
        raise DefinitionError(f"{name!r} has {len(given)} axes; the most is {MAX_RANK}.")
    sizes = []
    for written in given:
        size = as_index(written, f"A size of {name!r}")
        if expr.varies(size):
            raise DefinitionError(f"The size `{size}` of {name!r} depends on an index or an element.")
        if is_known(size) and not 0 <= number(size) < 2**63:
            raise DefinitionError(f"{name!r} cannot have a size of {int(size)}: its shape is {tuple(given)}.")
        sizes.append(plain(Simplifier()(size) if size.operands else size))
    return tuple(sizes)


def as_element(value: object) -> Expr:
    element = convert(value)
    return coerce(element, dtypes.strong(element.dtype))


def axes_over(shape: Shape, function: Callable[..., object], name: str) -> tuple[Axis, ...]:
    """An axis for each size, named after the parameters of `function`."""
    if not callable(function):
        raise ExpressionTypeError(f"{name!r} needs a function of its indices, not {function!r}.")
    parameters = signatures.of(function).parameters.values()
    positional = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    named = [parameter for parameter in parameters if parameter.kind in positional]
    required = sum(parameter.default is parameter.empty for parameter in named)
    open_ended = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    if required > len(shape) or (len(named) < len(shape) and not open_ended):
        raise DefinitionError(
            f"{name!r} has shape {shape}, so its function must take {len(shape)} indices, not {required}."
        )
    names = [parameter.name for parameter in named] + [f"i{place}" for place in range(len(named), len(shape))]
    return tuple(Axis(names[place], ZERO, convert(size), "spatial") for place, size in enumerate(shape))


def without_reductions(name: str, values: Iterable[Expr]) -> list[Expr]:
    """`values`, reading each of their reductions from a tensor of its own."""
    lifted: dict[Expr, Expr] = {}

    def lift(node: Expr) -> Expr:
        if not isinstance(node, Reduce):
            return node
        if node not in lifted:
            outer = expr.axes_in(node)
            own = {axis: _as_spatial(axis, node, name) for axis in outer}
            moved = {axis: own[axis] + axis.start for axis in outer if own[axis] is not axis}
            results = node.combiner.over(node.axes, node.operands)
            body = [expr.substitute(result, moved) for result in results]
            tensors = _declare(f"{name}.{node.combiner.name}", "", tuple(own.values()), body)
            indices = tuple(axis - axis.start for axis in outer)
            lifted.update((result, Read(tensors[result.position], indices)) for result in results)
        return lifted[node]

    done: dict[Expr, Expr] = {}
    return [expr.rewrite(value, lift, done) for value in values]


def check_axes(name: str, own: Iterable[Axis], expressions: Iterable[Expr]) -> None:
    allowed = set(own)
    for axis in (axis for axis in expr.axes_in(*expressions) if axis not in allowed):
        if axis.kind == "reduce":
            raise DefinitionError(
                f"{name!r} uses the reduction axis {axis.name!r} outside a reduction over it. "
                f"Write te.sum(..., axis={axis.name})."
            )
        raise DefinitionError(f"{name!r} uses the index {axis.name!r}, which belongs to another tensor.")


def _as_spatial(axis: Axis, reduction: Reduce, name: str) -> Axis:
    """The axis that a lifted reduction has in place of one of the expression around it."""
    if axis.kind == "spatial":
        return axis
    bounds_use_it = any(axis in (reduced.start + reduced.extent).variables for reduced in reduction.axes)
    if bounds_use_it or expr.varies(axis.extent):
        raise DefinitionError(
            f"In {name!r}, a reduction inside the one over {axis.name!r} needs ranges that do not vary. "
            "Reduce over both axes at once, with axis=[...]."
        )
    return Axis(axis.name, ZERO, axis.extent, "spatial")


def _declare(name: str, tag: str, axes: tuple[Axis, ...], body: list[Expr]) -> list[Tensor]:
    check_axes(name, axes, body)
    first = body[0]
    results = first.combiner.over(first.axes, first.operands) if isinstance(first, Reduce) else ()
    if isinstance(first, Reduce) and list(map(id, body)) == list(map(id, results)):
        bounds = [bound for axis in first.axes for bound in (axis.start, axis.extent)]
        if any(isinstance(node, Reduce) for node in expr.walk(*bounds)):
            raise DefinitionError(f"In {name!r}, an axis has a reduction in its range. Compute that first.")
        operands = tuple(without_reductions(name, first.operands))
        body, reduced = [value.with_operands(operands) for value in body], first.axes
    else:
        body, reduced = without_reductions(name, body), ()
    return ComputeOp(name=name, tag=tag, axis=axes, reduce_axis=reduced, body=tuple(body)).declared().outputs
