"""Tensors, and the operations that produce them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, Protocol, Self, TypeAlias, TypeGuard

import attrs

from schedules.errors import DefinitionError, ExpressionTypeError
from schedules.ir.cost import estimate
from schedules.ir.dtypes import DType
from schedules.ir.expr import Axis, Expr, Read, Reduce, axes_in, reads_in, rewrite
from schedules.ir.promotion import as_index
from schedules.ir.symbols import for_caller, is_known, number

Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]


LAYOUTS = ("contiguous", "channels_last", "strided", "broadcast")
COMPLAINT = "complaint: "
"""Begins a tag whose rest is the error to give if an index that comes from data is outside that tensor."""


def layout_of(shape: Sequence[Size], strides: Sequence[Size]) -> str:
    """A size from `te.var` is taken to be large."""
    shape, strides = ([estimate(n) if isinstance(n, Expr) else n for n in row] for row in (shape, strides))

    def runs_through(order: Iterable[int]) -> bool:
        step = 1
        for axis in order:
            if shape[axis] != 1 and strides[axis] != step:
                return False
            step = step * shape[axis]
        return True

    backward = range(len(shape) - 1, -1, -1)
    if runs_through(backward):
        return "contiguous"
    if len(shape) > 2 and runs_through([1, *backward[:-2], 0]):
        return "channels_last"
    return "broadcast" if any(b == 0 and a != 1 for a, b in zip(shape, strides, strict=True)) else "strided"


def dense_strides(shape: Sequence[Any], order: Sequence[int]) -> Shape:
    """Those of an array with no gaps whose axes lie in `order`, the slowest first."""
    strides, size = [1] * len(shape), 1
    for axis in reversed(order):
        strides[axis], size = size, size * shape[axis]
    return tuple(strides)


def _forward(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.as_expr(), name)(*others)


@attrs.frozen(eq=False, repr=False)
class Tensor:
    """An array that is described, not stored. Index it to get an element: ``x[i, j]``."""

    op: Operation
    """What produces it."""
    value_index: int
    """Its place among the outputs of `op`."""
    name: str
    """For messages and generated code. It need not be unique."""
    _shape: Shape
    dtype: str = attrs.field(converter=DType)
    """The name of its element type, which also equals NumPy's spellings of it."""

    @property
    def shape(self) -> Shape:
        """Integers, or expressions for symbolic sizes."""
        return for_caller(self._shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def size(self) -> Any:
        """The number of elements."""
        return math.prod(for_caller(self._shape))

    @property
    def strides(self) -> Shape:
        """The step along each axis, in elements."""
        if self.op.strides is not None:
            return for_caller(self.op.strides)
        return for_caller(tuple(math.prod(self._shape[axis + 1 :]) for axis in range(self.ndim)))

    @property
    def layout(self) -> str:
        """``contiguous``, ``channels_last``, ``strided`` or ``broadcast``."""
        return "contiguous" if self.op.strides is None else layout_of(self.shape, self.op.strides)

    @property
    def bounds_message(self) -> str | None:
        """The error to give if an index that comes from data is outside it; None for the usual one."""
        return self.op.tag.removeprefix(COMPLAINT) if self.op.tag.startswith(COMPLAINT) else None

    def __getitem__(self, indices: object) -> Any:
        """The element; or, given fewer indices than axes, something that takes the rest."""
        indices = tuple(indices) if isinstance(indices, tuple | list) else (indices,)
        return _Row(self, indices) if len(indices) < self.ndim else self(*indices)

    def __call__(self, *indices: object) -> Expr:
        if len(indices) != self.ndim:
            raise DefinitionError(
                f"{self.name!r} has shape {self.shape}, so an element takes {self.ndim} indices, "
                f"not {len(indices)}."
            )
        return Read(self, tuple(as_index(index, f"An index of {self.name!r}") for index in indices))

    def as_expr(self) -> Expr:
        """Internal: the one element of a tensor with no axes."""
        return self()

    def __eq__(self, other: object) -> Any:
        """Tensors are the same only if they are one; with a number, the element is compared."""
        return self.as_expr() == other if isinstance(other, Expr | int | float) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return self.as_expr() != other if isinstance(other, Expr | int | float) else NotImplemented

    __hash__ = object.__hash__

    def __iter__(self) -> NoReturn:
        raise ExpressionTypeError(f"The tensor {self.name!r} cannot be iterated over. Index it instead.")

    def __bool__(self) -> NoReturn:
        raise ExpressionTypeError(
            f"The tensor {self.name!r} has no truth value. Use `is None`, or te.if_then_else on its elements."
        )

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, shape={self.shape}, dtype={self.dtype!r})"


@attrs.frozen(eq=False)
class _Row:
    """``x[i]`` on the way to ``x[i][j]``."""

    tensor: Tensor
    indices: tuple[object, ...]

    def __getitem__(self, more: object) -> Any:
        return self.tensor[self.indices + (more if isinstance(more, tuple) else (more,))]

    def as_expr(self) -> Expr:
        return self.tensor(*self.indices)

    __bool__, __eq__, __ne__ = map(_forward, ("__bool__", "__eq__", "__ne__"))


# Arithmetic on a tensor with no axes is on its element; with indices missing, it is an error that says so.
for _name in "add sub mul truediv floordiv mod pow".split():  # noqa: SIM905
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(Tensor, _method, _forward(_method))
        setattr(_Row, _method, _forward(_method))
for _method in ("__neg__", "__abs__", "__lt__", "__le__", "__gt__", "__ge__", "astype"):
    setattr(Tensor, _method, _forward(_method))
    setattr(_Row, _method, _forward(_method))


class OverridableCall(Protocol):
    """Internal: a call of an operator on tensors, which each target may implement in its own way."""

    def implementation(self) -> Sequence[Tensor] | None:
        """The tensors that replace the call's results on the current target; None if nothing overrides it."""


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Operation:
    """What produces one tensor or several."""

    name: str
    """For messages and generated code."""
    tag: str = ""
    """Any text that its author gave it."""
    strides: Shape | None = None
    """Internal: of each output, in elements; None for row-major."""
    calls: tuple[tuple[OverridableCall, slice], ...] = ()
    """Internal: the calls that returned its outputs, the outermost first, each with their place among its results."""
    outputs: list[Tensor] = attrs.field(factory=list, init=False)
    """The tensors that it produces."""

    def declare(self, shapes: Sequence[Shape], dtypes: Sequence[str]) -> list[Tensor]:
        """Internal: creates the outputs, which refer back to the operation."""
        for position, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True)):
            name = self.name if len(shapes) == 1 else f"{self.name}.v{position}"
            self.outputs.append(Tensor(self, position, name, shape, dtype))
        return self.outputs

    def output(self, position: int) -> Tensor:
        """One of `outputs`."""
        return self.outputs[position]

    @property
    def num_outputs(self) -> int:
        """The length of `outputs`."""
        return len(self.outputs)

    @property
    def input_tensors(self) -> list[Tensor]:
        """The tensors that it reads."""
        return []

    @property
    def parts(self) -> Sequence[Operation]:
        """Internal: the operations that run, in order, to carry this one out. Each is a stage of a schedule."""
        return [self]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


@attrs.frozen(eq=False, repr=False, kw_only=True)
class PlaceholderOp(Operation):
    """The operation behind an input, from `placeholder`."""

    @property
    def parts(self) -> Sequence[Operation]:
        """Internal: nothing runs."""
        return []


@attrs.frozen(eq=False, repr=False, kw_only=True)
class ComputeOp(Operation):
    """The operation behind a tensor from `compute`."""

    axis: tuple[Axis, ...]
    """One for each dimension of the outputs."""
    reduce_axis: tuple[Axis, ...] = ()
    """Those that it reduces over."""
    body: tuple[Expr, ...]
    """The element of each output at a point of `axis`. All are reductions, or none is."""
    spans: tuple[tuple[Axis, Expr, Expr], ...] = ()
    """From `Schedule.narrow`: axes, each with a start and a stop. Other terms and results are left out."""

    @property
    def reduction(self) -> Reduce | None:
        """The first of `body`, if that is a reduction."""
        return self.body[0] if isinstance(self.body[0], Reduce) else None

    @property
    def destinations(self) -> Sequence[Tensor]:
        """The tensors that are written."""
        return self.outputs

    @property
    def indices(self) -> tuple[Expr, ...]:
        """Where in `destinations` it writes."""
        return self.axis

    @property
    def expressions(self) -> list[Expr]:
        """Every expression that it evaluates."""
        bounds = [bound for axis in self.reduce_axis for bound in (axis.start, axis.extent)]
        return [*self.body, *self.indices, *bounds, *(end for _, *ends in self.spans for end in ends)]

    @property
    def input_tensors(self) -> list[Tensor]:
        """The tensors that it reads, in the order of their first use."""
        return list(self._inputs)

    @functools.cached_property
    def scan_axes(self) -> tuple[Axis, ...]:
        """Internal: the loops of a scan that stand around it, if it uses their axes."""
        return tuple(axis for axis in axes_in(*self.expressions) if axis.kind in ("group", "time"))

    @property
    def time(self) -> Axis | None:
        """In a step of a scan, the axis of the recurrence if it uses that. It is in neither list of axes."""
        return next((axis for axis in self.scan_axes if axis.kind == "time"), None)

    def declared(self) -> Self:
        """Internal: creates an output for each of `body`, in the shape of `axis`."""
        shape = tuple(plain(axis.extent) for axis in self.axis)
        self.declare([shape] * len(self.body), [value.dtype for value in self.body])
        return self

    def with_body(self, body: tuple[Expr, ...]) -> Operation:
        """Internal: another way to compute outputs like these, over the same spatial axes."""
        reduced = body[0].axes if isinstance(body[0], Reduce) else ()
        return redeclared(self, body=body, reduce_axis=reduced, calls=())[0].op

    def reading(self, others: Mapping[Tensor, Tensor]) -> Operation:
        """Internal: the same computation, with reads of `others` in place of their keys."""
        return self.with_body(redirected(self.body, others))

    @functools.cached_property
    def _inputs(self) -> list[Tensor]:
        return tensors_read(self.expressions)


@attrs.frozen(eq=False, repr=False, kw_only=True)
class WriteOp(ComputeOp):
    """A part of a scan or a scatter: it writes `body` at `indices` in tensors that it does not own.

    Without a `Reduce` for a body, `reduce_axis` holds the axes whose points must be taken in order.
    """

    destinations: tuple[Tensor, ...]
    """The tensors that it writes."""
    indices: tuple[Expr, ...]
    """The indices that it writes at."""
    places: tuple[tuple[Expr, ...], ...] = attrs.Factory(
        lambda self: (self.indices,) * len(self.destinations), takes_self=True
    )
    """Internal: the indices for each destination. They differ where a schedule has fused a scan's stages."""
    stands_for: Operation | None = None
    """Internal: the operation by which a user finds this stage."""

    @property
    def is_intermediate(self) -> bool:
        """Internal: whether it is a stage within a scan's step, whose tensors only that same step reads."""
        return isinstance(self.stands_for, ComputeOp) and list(self.destinations) == self.stands_for.outputs


@attrs.frozen(eq=False, repr=False, kw_only=True)
class ExternOp(Operation):
    """The operation behind a tensor from `extern`."""

    inputs: tuple[Tensor, ...]
    """The same as `input_tensors`."""
    function: Callable[[list[Any], list[Any]], object]
    """Takes a list of arrays for the inputs and one for the outputs, and fills those."""
    kernels: Callable[..., None] | None = None
    """Internal: given a `Builder` and an array for each input and output, writes kernels that replace `function`."""

    @property
    def input_tensors(self) -> list[Tensor]:
        """The tensors whose arrays `function` is given."""
        return list(self.inputs)


def calls_python(op: Operation) -> TypeGuard[ExternOp]:
    """Whether `op` is still a step in Python once it is compiled."""
    return isinstance(op, ExternOp) and op.kernels is None


def redeclared(op: Operation, **changes: Any) -> list[Tensor]:
    """The outputs of a compute or an extern that is like `op` but for these fields."""
    shapes, types = [tensor.shape for tensor in op.outputs], [tensor.dtype for tensor in op.outputs]
    return attrs.evolve(op, **changes).declare(shapes, types)


def plain(size: Expr) -> Size:
    """A size as shapes hold it: a Python integer, or what passes for one, where its value is known."""
    return number(size) if is_known(size) else size


def tensors_read(expressions: Iterable[Expr]) -> list[Tensor]:
    return list(dict.fromkeys(read.tensor for read in reads_in(*expressions)))


def redirected(values: Iterable[Expr], others: Mapping[Tensor, Tensor]) -> tuple[Expr, ...]:
    """`values`, reading `others` in place of their keys."""

    def redirect(node: Expr) -> Expr:
        if isinstance(node, Read) and node.tensor in others:
            return Read(others[node.tensor], node.operands)
        return node

    done: dict[Expr, Expr] = {}
    return tuple(rewrite(value, redirect, done) for value in values)


def operations_behind(
    outputs: Iterable[Operation], chosen: Callable[[Operation], Operation] = lambda op: op
) -> list[Operation]:
    """`outputs` and all that they depend on, each after its inputs, if each is computed as `chosen` says."""
    ordered: list[Operation] = []
    seen: set[Operation] = set()
    stack = [(op, False) for op in reversed(list(outputs))]
    while stack:
        op, entered = stack.pop()
        if entered:
            ordered.append(op)
        elif op not in seen:
            seen.add(op)
            stack.append((op, True))
            stack.extend((tensor.op, False) for tensor in reversed(chosen(op).input_tensors))
    return ordered
