"""The nodes of expressions, and walks over them that need no recursion.

Nodes are interned: two with the same content are one object. So ``is`` compares structure, dictionaries
are keyed by it, and ``==`` is free to build a comparison. Never look for a node in a list or a tuple.
"""

from __future__ import annotations

import itertools
import operator
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypeVar

import attrs
import numpy as np
from numpy.typing import DTypeLike

from schedules.errors import ExpressionTypeError
from schedules.ir import dtypes

if TYPE_CHECKING:
    from schedules.te.tensor import Tensor

Scalar: TypeAlias = bool | int | float
Value: TypeAlias = "Expr | Scalar | np.generic"
AxisKind: TypeAlias = Literal["spatial", "reduce", "time", "group"]
_Node = TypeVar("_Node", bound="Expr")

# Dead entries are swept now and then. A callback for each, as in a WeakValueDictionary, is a tenth of lowering's time.
_interned: dict[Hashable, weakref.ref[Expr]] = {}
_sweep_at = _LEAST_SWEPT = 4096
_interning = threading.RLock()
_serials = itertools.count()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_interning.acquire, after_in_parent=_interning.release, after_in_child=_interning.release
    )


def _fill(node: _Node, fields: Mapping[str, object]) -> _Node:
    for name, value in fields.items():
        object.__setattr__(node, name, value)
    return node


def intern(
    cls: type[_Node], key: Hashable, dtype: str, operands: tuple[Expr, ...], **fields: object
) -> _Node:
    """The one node of this class with this key, dtype and operands."""
    key = (cls, key, dtype, *map(id, operands))
    if (known := _interned.get(key)) is not None and (node := known()) is not None:
        return node  # type: ignore[return-value]
    variables: frozenset[Var] = frozenset()
    reads, depth = False, 0
    for operand in operands:
        variables = operand.variables if variables <= operand.variables else variables | operand.variables
        reads, depth = reads or operand.reads, max(depth, operand.depth)
    fields = {
        "dtype": dtype,
        "operands": operands,
        "variables": variables,
        "reads": reads,
        "depth": depth + 1,
        **fields,
    }
    made = _fill(object.__new__(cls), fields)
    with _interning:
        if (known := _interned.get(key)) is not None and (node := known()) is not None:
            return node  # type: ignore[return-value]
        _interned[key] = weakref.ref(made)
        if len(_interned) > _sweep_at:
            _sweep()
    return made


def _sweep() -> None:
    global _sweep_at
    for key, reference in _interned.copy().items():
        if reference() is None and _interned.get(key) is reference:
            del _interned[key]
    _sweep_at = _LEAST_SWEPT + 2 * len(_interned)


class _Rules:
    """What the methods of a node need from the modules that build on this one. `schedules.ir` fills it in."""

    apply: Callable[..., Expr]
    astype: Callable[[Expr, DTypeLike], Expr]
    call: Callable[..., Expr]
    fold: Callable[[Call, Sequence[Scalar]], Scalar]
    truth: Callable[[Expr], bool]
    value_of: Callable[[Expr], Scalar]
    show: Callable[[Expr], str]


rules = _Rules()


def _binary(op: str, *, swapped: bool = False) -> Callable[[Expr, object], Expr]:
    def method(self: Expr, other: object) -> Expr:
        if not isinstance(other, _OPERANDS) and not hasattr(other, "as_expr"):
            return NotImplemented  # type: ignore[no-any-return]
        return rules.apply(op, other, self) if swapped else rules.apply(op, self, other)

    return method


def _unary(op: str) -> Callable[[Expr], Expr]:
    return lambda self: rules.apply(op, self)


@attrs.frozen(eq=False, init=False, repr=False)
class Expr:
    """A scalar value: an index, a size, an element, or arithmetic on them."""

    dtype: str
    """The name of its type: a tensor's, or the weak ``index`` or ``real``."""
    operands: tuple[Expr, ...]
    """The expressions that it is made of."""
    variables: frozenset[Var]
    """The free variables in it, axes included."""
    reads: bool
    """Whether the value depends on a tensor's elements."""
    depth: int
    """Internal: the longest way down to a leaf."""

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        """Internal: the same node on other operands."""
        return self

    def astype(self, dtype: DTypeLike) -> Expr:
        """The value converted, as by NumPy's ``astype``."""
        return rules.astype(self, dtype)

    def __bool__(self) -> bool:
        return rules.truth(self)

    def __int__(self) -> int:
        return int(rules.value_of(self))

    def __float__(self) -> float:
        return float(rules.value_of(self))

    def __index__(self) -> int:
        if not dtypes.is_integer(self.dtype):
            raise ExpressionTypeError(f"`{self}` is {self.dtype}, where an integer is needed.")
        return int(self)

    def __repr__(self) -> str:
        return rules.show(self)

    def __pos__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    __array_ufunc__ = None  # So that np.float32(2) * expr comes to __rmul__ with its dtype.
    __add__, __radd__ = _binary("add"), _binary("add", swapped=True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", swapped=True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", swapped=True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", swapped=True)
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _binary("floor_divide", swapped=True)
    __mod__, __rmod__ = _binary("remainder"), _binary("remainder", swapped=True)
    __pow__, __rpow__ = _binary("pow"), _binary("pow", swapped=True)
    __and__, __rand__ = _binary("and"), _binary("and", swapped=True)
    __or__, __ror__ = _binary("or"), _binary("or", swapped=True)
    __xor__, __rxor__ = _binary("xor"), _binary("xor", swapped=True)
    __lshift__, __rlshift__ = _binary("left_shift"), _binary("left_shift", swapped=True)
    __rshift__, __rrshift__ = _binary("right_shift"), _binary("right_shift", swapped=True)
    __lt__, __gt__ = _binary("less"), _binary("less", swapped=True)
    __le__, __ge__ = _binary("less_equal"), _binary("less_equal", swapped=True)
    __eq__, __ne__ = _binary("equal"), _binary("not_equal")  # type: ignore[assignment]
    equal = _binary("equal")
    """TVM's spelling of ``==``."""
    __neg__, __invert__, __abs__ = _unary("negative"), _unary("not"), _unary("abs")
    __hash__ = object.__hash__


@attrs.frozen(eq=False, init=False, repr=False)
class Const(Expr):
    """A number or a truth value."""

    __match_args__ = ("value",)
    value: Any
    """A Python bool, int or float."""

    def __new__(cls, value: Scalar, dtype: str) -> Self:
        return intern(cls, value.hex() if isinstance(value, float) else value, dtype, (), value=value)


@attrs.frozen(eq=False, init=False, repr=False)
class Var(Expr):
    """A variable. Each is distinct, whatever its name."""

    name: str
    """Any text."""
    serial: int
    """Internal: the order in which it was made."""
    value: Scalar | None
    """Internal: for a size or a scalar of an operator's call, what it is in the call being traced."""

    def __new__(cls, name: str, dtype: str = dtypes.INDEX, value: Scalar | None = None) -> Self:
        node = _fill(
            object.__new__(cls), {"name": name, "dtype": dtype, "value": value, "serial": next(_serials)}
        )
        return _fill(node, {"operands": (), "variables": frozenset([node]), "reads": False, "depth": 1})


@attrs.frozen(eq=False, init=False, repr=False)
class Axis(Var):
    """A variable that runs over ``range(start, start + extent)``."""

    start: Expr
    """Its first value."""
    extent: Expr
    """How many values it takes."""
    kind: AxisKind
    """``spatial`` or ``reduce``; or in a scan, ``time`` for its steps and ``group`` for its groups of rows."""

    def __new__(cls, name: str, start: Expr, extent: Expr, kind: AxisKind) -> Self:
        return _fill(Var.__new__(cls, name), {"start": start, "extent": extent, "kind": kind})

    @property
    def var(self) -> Self:
        """The axis itself, for code written against TVM."""
        return self


@attrs.frozen(eq=False, init=False, repr=False)
class Call(Expr):
    """An operation on operands that already have the types it takes."""

    __match_args__ = ("op", "operands")
    op: str
    """Its name, such as ``add``. `schedules.loops` lists them."""

    def __new__(cls, op: str, dtype: str, operands: tuple[Expr, ...]) -> Self:
        # Lowering finds it among the reads, even if inlining has left only constants in it.
        if op == "checked":
            return intern(cls, op, dtype, operands, op=op, reads=True)
        return intern(cls, op, dtype, operands, op=op)

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        """Internal: folds what it can."""
        return rules.call(self.op, self.dtype, *operands)


@attrs.frozen(eq=False, init=False, repr=False)
class Read(Expr):
    """A tensor's element; the operands are its indices."""

    __match_args__ = ("tensor", "operands")
    tensor: Tensor
    """The tensor that it reads."""

    def __new__(cls, tensor: Tensor, indices: tuple[Expr, ...]) -> Self:
        return intern(cls, id(tensor), str(tensor.dtype), indices, tensor=tensor, reads=True)

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        """Internal: the element at other indices."""
        return Read(self.tensor, operands)


@attrs.frozen(eq=False)
class Combiner:
    """How a reduction joins two tuples of values: `results`, in terms of `left` and `right`."""

    name: str
    left: tuple[Var, ...]
    right: tuple[Var, ...]
    results: tuple[Expr, ...]
    identities: tuple[Expr, ...]

    def join(self, left: Iterable[Expr], right: Iterable[Expr]) -> list[Expr]:
        values: dict[Expr, Expr] = dict(zip((*self.left, *self.right), (*left, *right), strict=True))
        return [substitute(result, values) for result in self.results]

    def over(self, axes: tuple[Axis, ...], operands: tuple[Expr, ...]) -> tuple[Reduce, ...]:
        """A node for each result of one reduction."""
        return tuple(Reduce(self, axes, position, operands) for position in range(len(self.results)))

    @property
    def is_sum(self) -> bool:
        return len(self.results) == 1 and self.is_additive

    @property
    def is_additive(self) -> bool:
        """Whether each result is a sum of its own."""
        return all(total is a + b for total, a, b in zip(self.results, self.left, self.right, strict=True))


@attrs.frozen(eq=False, init=False, repr=False)
class Reduce(Expr):
    """Result number `position` of joining `initial` with `sources`, at each point of `axes` `where` holds."""

    combiner: Combiner
    """How two partial results are joined."""
    axes: tuple[Axis, ...]
    """The axes that are reduced over."""
    position: int
    """Which of the combiner's results it is."""

    def __new__(
        cls, combiner: Combiner, axes: tuple[Axis, ...], position: int, operands: tuple[Expr, ...]
    ) -> Self:
        bounds = [bound for axis in axes for bound in (axis.start, axis.extent)]
        free = variables_in(*operands, *bounds) - set(axes)
        key = (id(combiner), position, *map(id, axes))
        fields = {"combiner": combiner, "axes": axes, "position": position}
        dtype = operands[position].dtype
        return intern(cls, key, dtype, operands, variables=free, reads=True, **fields)

    @property
    def sources(self) -> tuple[Expr, ...]:
        """The terms, one for each result."""
        return self.operands[: len(self.combiner.results)]

    @property
    def initial(self) -> tuple[Expr, ...]:
        """The values from which the results start."""
        return self.operands[len(self.combiner.results) : -1]

    @property
    def where(self) -> Expr:
        """The condition under which a point of `axes` counts."""
        return self.operands[-1]

    def with_operands(self, operands: tuple[Expr, ...]) -> Expr:
        """Internal: the same reduction of other terms."""
        return Reduce(self.combiner, self.axes, self.position, operands)


TRUE, FALSE = Const(True, "bool"), Const(False, "bool")
ZERO, ONE = Const(0, dtypes.INDEX), Const(1, dtypes.INDEX)
BY_AGE = operator.attrgetter("serial")
_OPERANDS = (Expr, int, float, np.generic)


def walk(*roots: Expr, skip: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Each distinct node once, after its operands. Nodes that `skip` picks are neither given nor entered."""
    seen: set[Expr] = set()
    stack: list[Expr | None] = list(roots[::-1])  # None stands above a node whose operands are being walked.
    while stack:
        if (node := stack.pop()) is None:
            yield stack.pop()  # type: ignore[misc]
        elif node not in seen and not (skip and skip(node)):
            seen.add(node)
            if node.operands:
                stack += (node, None, *node.operands[::-1])
            else:
                yield node


def reads_in(*values: Expr) -> list[Read]:
    return [node for node in walk(*values, skip=lambda node: not node.reads) if isinstance(node, Read)]


def variables_in(*values: Expr) -> frozenset[Var]:
    return frozenset[Var]().union(*[value.variables for value in values])


def axes_in(*values: Expr) -> list[Axis]:
    """The free axes, in the order in which they were made."""
    return sorted((var for var in variables_in(*values) if isinstance(var, Axis)), key=BY_AGE)


def varies(value: Expr) -> bool:
    """Whether `value` depends on an axis or on an element, and so is not a size."""
    return value.reads or any(isinstance(variable, Axis) for variable in value.variables)


def rebuilt(node: Expr, done: Mapping[Expr, Expr]) -> Expr:
    """`node` with each operand that is a key of `done` replaced by its value there."""
    if not node.operands:
        return node
    operands = tuple(map(done.get, node.operands, node.operands))
    return node.with_operands(operands) if any(map(operator.is_not, operands, node.operands)) else node


def rewrite(root: Expr, rule: Callable[[Expr], Expr], done: dict[Expr, Expr] | None = None) -> Expr:
    """Applies `rule` to each node, from the leaves up. `done` holds results to reuse, and is added to."""
    done = {} if done is None else done
    stack: list[Expr | None] = [root]  # As in `walk`, which is too slow for this.
    while stack:
        if (node := stack.pop()) is None:
            parent: Expr = stack.pop()  # type: ignore[assignment]
            done[parent] = rule(rebuilt(parent, done))
        elif node not in done:
            if node.operands:
                stack += (node, None, *node.operands[::-1])
            else:
                done[node] = rule(node)
    return done[root]


def substitute(root: Expr, values: Mapping[Any, Expr]) -> Expr:
    """Replaces nodes, all at once, and folds what becomes constant."""
    return rewrite(root, lambda node: node, dict(values))


def substituter(values: Mapping[Any, Expr]) -> Callable[[Expr], Expr]:
    """`substitute` for several expressions, which rewrites what they share only once."""
    done = dict(values)
    return lambda root: rewrite(root, lambda node: node, done)


def evaluate(root: Expr | int, values: Mapping[Var, Any]) -> Any:
    """The value of an expression that reads no tensor, given that of each of its variables."""
    if not isinstance(root, Expr):
        return root
    if isinstance(root, Var):
        return values[root]
    if isinstance(root, Const):
        return root.value
    found: dict[Expr, Any] = {}
    for node in walk(root):
        if isinstance(node, Call):
            found[node] = rules.fold(node, [found[operand] for operand in node.operands])
        else:
            found[node] = node.value if isinstance(node, Const) else values[node]  # type: ignore[index]
    return found[root]
