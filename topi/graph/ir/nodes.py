"""What a graph is made of: typed values, and the calls of operators on them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

import attrs
import numpy as np
import numpy.typing as npt

from genericfunc import scope
from schedules import te
from schedules.ir.expr import Expr, Var, evaluate, substitute
from schedules.ir.promotion import convert
from schedules.ir.symbols import Symbol
from schedules.te.tensor import Size, plain
from topi.core.arguments import Arguments, bits_of
from topi.core.operator import Operator
from topi.core.pytree import tree_map
from topi.core.tracer import Interceptor, interceptors
from topi.dispatch.implementations import Results, defined
from topi.errors import CaptureError
from topi.methods import Traced

if TYPE_CHECKING:
    from topi.graph.ir.graph import Graph

Result = TypeVar("Result")
Order = tuple[int, ...]
"""An array's axes as they lie in memory, the slowest first."""


class Value(Traced):
    """An array in a graph. While the graph is being recorded, operators take it as they take any array."""

    __slots__ = ("constant", "dtype", "name", "strides")

    def __init__(
        self,
        name: str,
        shape: Sequence[Size],
        dtype: npt.DTypeLike,
        strides: Sequence[Size] | None = None,
        constant: npt.NDArray[Any] | None = None,
    ) -> None:
        self.name = name
        """The name that a listing shows."""
        self._shape = tuple(shape)
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.strides = None if strides is None else tuple(strides)
        """The strides that eager mode would give it, on which calls are dispatched; None for row-major."""
        self.constant = constant
        """Its data, if that is known before the graph runs."""

    def placeholder(self, name: str) -> te.Tensor:
        """Internal: a tensor of its type and layout."""
        return te.placeholder(self.shape, self.dtype, name, strides=self.strides)

    def _interceptor(self) -> Interceptor:
        for interceptor in reversed(interceptors.get()):
            if not interceptor.level:
                return interceptor
        raise CaptureError(
            f"{self!r} belongs to a graph that is no longer being recorded. Return it instead."
        )

    def __repr__(self) -> str:
        return f"{self.name}: {type_text(self.dtype, self.shape)}"


def type_text(dtype: np.dtype[Any], shape: Iterable[Size]) -> str:
    return f"{dtype}[{', '.join(str(convert(size)) for size in shape)}]"


def key_of(sizes: Iterable[Size] | None) -> Hashable:
    """Equal for sizes that are written alike, as long as they live. Hashing a symbol itself would pin it."""
    return tuple([size if type(size) is int else (id(convert(size)),) for size in sizes or ()])


def variables_of(sizes: Iterable[Size]) -> frozenset[Var]:
    return frozenset[Var]().union(*(convert(size).variables for size in sizes if type(size) is not int))


def bind_sizes(tree: Result, sizes: Mapping[Var, Size | float]) -> Result:
    """Attributes or shapes, with these values for their variables. The values may be symbolic themselves."""

    def bound(leaf: object) -> object:
        if type(leaf) is not Symbol and not isinstance(leaf, Expr):
            return leaf
        formula = convert(leaf)
        values = {variable: sizes.get(variable, variable) for variable in formula.variables}
        if any(isinstance(value, Expr | Symbol) for value in values.values()):
            return plain(substitute(formula, {old: convert(new) for old, new in values.items()}))
        number = evaluate(formula, values)
        return leaf.__class__(number) if type(leaf) is Symbol else number

    return cast(Result, tree_map(bound, tree))


Sizes = dict[Var, Any]
Apply = Callable[["Node", Sequence[object], Sizes], Sequence[object]]
"""Runs a node on its inputs. It may add to the sizes."""


@attrs.frozen(eq=False, repr=False, kw_only=True)
class Control:
    """What a node does that is no tensor expression: it runs other graphs, or gives symbolic sizes their values."""

    types: tuple[Value, ...]
    """Those of the node's outputs."""
    bodies: tuple[Graph, ...] = ()
    sizes: tuple[Var, ...] = ()
    """The sizes that it produces. Later nodes may use them, with no value to link them to this one."""
    has_own_sizes: bool = False
    """Whether its bodies produce sizes too, and check their own guards."""

    def apply(self, arrays: Sequence[Any], sizes: Sizes, apply: Apply) -> Sequence[Any]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.bodies}"


class Definition(NamedTuple):
    """What a node computes, as tensor expressions of placeholders."""

    inputs: list[te.Tensor]
    args: list[Any]
    kwargs: dict[str, Any]
    results: Results


_memo: ContextVar[dict[Hashable, tuple[Any, object]]] = ContextVar("topi.memo")


@contextlib.contextmanager
def tracing_once() -> Iterator[None]:
    """Turns on `Node.memoized` for one trace or compile. Later a definition may differ, since it can read state."""
    token = _memo.set({})
    try:
        yield
    finally:
        _memo.reset(token)


@attrs.frozen(eq=False, repr=False)
class Node:
    """One call of an operator."""

    names: tuple[str, ...]
    """The names of the recorded calls that it stands for."""
    operator: Operator
    """What it calls."""
    call: Arguments
    """Internal: its arguments as they were given."""
    outputs: tuple[Value, ...]
    """One for each array that the operator gives."""
    members: tuple[Node, ...] = ()
    """For a compound operator, the calls that were fused."""

    @property
    def name(self) -> str:
        """Its `names`, joined by ``+``."""
        return " + ".join(self.names)

    @property
    def inputs(self) -> Sequence[Value]:
        """The arrays among its arguments, in order."""
        return self.call.arrays

    @property
    def arguments(self) -> dict[str, Any]:
        """Its arguments by the names of the operator's parameters, with their defaults."""
        bound = self.operator.bound(self.call.args, self.call.kwargs)
        bound.apply_defaults()
        return dict(bound.arguments)

    @property
    def control(self) -> Control | None:
        """Internal: None for the call of an ordinary operator."""
        args = self.call.args
        return args[0] if args and type(args[0]) is not Value and isinstance(args[0], Control) else None

    @property
    def bodies(self) -> tuple[Graph, ...]:
        """The graphs that it holds, if it is a branch or a loop."""
        return self.control.bodies if self.control else ()

    @functools.cached_property
    def attributes(self) -> Hashable:
        """Internal: equal for calls that differ only in their inputs."""
        return self.operator, self.call.form, *map(bits_of, self.call.numbers)

    @functools.cached_property
    def signature(self) -> Hashable:
        """Internal: equal for calls that differ only in their inputs' data."""
        return self.attributes, *[
            (value.dtype, key_of(value._shape), key_of(value.strides)) for value in self.inputs
        ]

    def input_names(self) -> list[str]:
        """Internal: the parameter that takes each input."""
        return self.call.array_names(self.operator.signature)

    def placeholders(self) -> list[te.Tensor]:
        """Internal: a tensor for each input."""
        return list(map(Value.placeholder, self.inputs, self.input_names()))

    def memoized(self, question: Hashable, answer: Callable[[], Result]) -> Result:
        """Internal: inside `tracing_once`, nodes of one signature share the answer for each target."""
        memo, key = _memo.get({}), (question, self.signature, scope.current_target(), scope.choices())
        if key not in memo:
            memo[key] = answer(), answer  # The closure keeps alive what the key names by id.
        return cast(Result, memo[key][0])

    @property
    def definition(self) -> Definition:
        """Internal: traced under the current target, since it may call generic functions."""

        def trace() -> Definition:
            args, kwargs = self.call.rebuilt(inputs := self.placeholders())
            return Definition(inputs, args, kwargs, defined(self.operator, args, kwargs))

        return self.memoized(Definition, trace)

    def apply(self, arrays: Sequence[object], sizes: Sizes) -> Sequence[Any]:
        """Internal: calls its operator on these inputs."""
        if self.control is not None:
            return self.control.apply(arrays, sizes, Node.apply)
        args, kwargs = self.call.rebuilt(arrays)
        if self.call.has_symbols:
            args, kwargs = bind_sizes((args, kwargs), sizes)
        result = self.operator(*args, **kwargs)
        return result if isinstance(result, tuple | list) else [result]

    def reading(self, others: Mapping[Value, Value]) -> Node:
        """Internal: the same call, with these in place of some inputs."""
        if not any(value in others for value in self.inputs):
            return self
        call = Arguments(*self.call.rebuilt([others.get(value, value) for value in self.inputs]))
        return attrs.evolve(self, call=call, members=tuple(member.reading(others) for member in self.members))

    def __repr__(self) -> str:
        return f"<node {self.name}: {self.operator.name}>"
