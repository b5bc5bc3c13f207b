"""Python's operators and indexing, for arrays and for what stands in for them."""

from __future__ import annotations

import importlib
import linecache
import math
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Protocol, Self, TypeVar, cast

import numpy as np

from genericfunc import ArgumentError, InvalidValueError
from schedules.ir import dtypes
from schedules.ir.symbols import for_caller
from schedules.te import Expr
from targets.runtime.arrays import view_of
from topi.core.aliasing import WriteError
from topi.core.csr import is_sparse
from topi.core.operator import Operator
from topi.core.shapes import same_shape, same_size
from topi.core.tracer import Tracer
from topi.dispatch.fallback import callers_frame
from topi.errors import AxisError, CaptureError, ShapeError
from topi.ops import assignment, creation, elementwise, indexing, linalg, views
from topi.ops.parameters import fits_within, is_integer

Operand = TypeVar("Operand", bound="Methods")

SCALARS = (int, float, np.generic)
_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
UFUNCS: dict[np.ufunc, Operator] = {
    np.matmul: linalg.matmul,
    **{
        getattr(np, name): function
        for name, function in vars(elementwise).items()
        if isinstance(function, Operator) and isinstance(getattr(np, name), np.ufunc)
    },
}


class _Binary(Protocol):
    """The method for one of Python's operators, which gives an array of its own kind."""

    def __get__(self, array: Operand, owner: type, /) -> Callable[[object], Operand]: ...


def _operand_beside(array: Methods, value: object) -> object:
    """A sparse matrix goes to the operator as it is, although a `CSR` is a tuple."""
    is_common = isinstance(value, (Methods, *SCALARS))
    return array._operand(value) if is_common or not is_sparse(value) else value


def _unary(function: Operator) -> Callable[[Operand], Operand]:
    return lambda self: self._own(function(self))


def _forward(function: Operator) -> _Binary:
    def method(self: Methods, other: object) -> object:
        if type(other) in self._plain_operands:
            return function(self, other)
        other = _operand_beside(self, other)
        return other if other is NotImplemented else self._own(function(self, other))

    return cast(_Binary, method)


def _three_ways(function: Operator) -> tuple[_Binary, _Binary, _Binary]:
    """The methods for ``a + b``, for ``b + a`` and for ``a += b``."""

    def reflected(self: Methods, other: object) -> object:
        if type(other) in self._plain_operands:
            return function(other, self)
        other = _operand_beside(self, other)
        return other if other is NotImplemented else self._own(function(other, self))

    in_place = cast(_Binary, lambda self, other: self._assign(function, other))
    return _forward(function), cast(_Binary, reflected), in_place


class Methods:
    __slots__ = ()
    _plain_operands: ClassVar[frozenset[type]] = frozenset()
    """The types beside which an operator is called as it is, and gives this kind of array."""

    if TYPE_CHECKING:

        @property
        def shape(self) -> tuple[Any, ...]: ...
        @property
        def dtype(self) -> np.dtype[Any]: ...

    def _operand(self, value: Any) -> Any:
        """`value` as an operator is to get it beside this array, or `NotImplemented`."""
        raise NotImplementedError

    def _own(self, result: Any) -> Self:
        """An operator's result as this kind of array."""
        raise NotImplementedError

    def _assign(self, function: Operator, other: Any) -> object:
        """Does an augmented assignment, and returns what its name is bound to."""
        raise NotImplementedError

    def item(self) -> Any:
        raise NotImplementedError

    def _indices(self, given: Any) -> Any:
        return self._operand(given)

    @property
    def ndim(self) -> int:
        """How many axes it has."""
        return len(self.shape)

    @property
    def size(self) -> Any:
        """How many elements it has."""
        return math.prod(for_caller(self.shape))

    @property
    def T(self) -> Self:
        """A view with the axes reversed."""
        return self._own(views.permute_dims(self))

    @property
    def mT(self) -> Self:
        """A view with the last two axes swapped."""
        return self._own(views.matrix_transpose(self))

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        if api_version is not None and api_version not in _API_VERSIONS:
            raise InvalidValueError(
                f"{api_version!r} is no version of the array API that topi follows. The choices are "
                f"{', '.join(_API_VERSIONS)}."
            )
        return importlib.import_module("topi")

    def __len__(self) -> int:
        if not self.shape:
            raise ArgumentError("An array with no axes has no length.")
        return self.shape[0]  # type: ignore[no-any-return]

    def __iter__(self) -> Iterator[Self]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key: Any) -> Self:
        """A view, for integers, slices, None and ``...``; a copy, if some entries are arrays of integers."""
        if type(key) is int or type(key) is slice:
            return self._own(indexing.slice(self, key))
        plain, indices, axes, first = self._split_key(key)
        if any(index.dtype.kind == "b" for index in indices):
            raise ArgumentError("A mask would give a shape that depends on data. Use topi.where.")
        view = indexing.slice(self, plain)
        if not indices:  # With ``...``, NumPy gives a view even where it has no axes.
            is_view = key is ... or (type(key) is tuple and any(entry is ... for entry in key))
            return view if is_view and isinstance(view, Traced) else self._own(view)  # type: ignore[return-value]
        if len(indices) > 1:
            return self._own(assignment.gather(view, indices, axes, first))
        (index,), (axis,) = indices, axes
        result = indexing.take(view, index, axis)
        if first != axis:
            result = views.moveaxis(result, [*range(axis, axis + index.ndim)], [*range(index.ndim)])
        return self._own(result)

    def _split_key(self, key: Any) -> tuple[Any, list[Any], list[int], int]:
        """The key with slices in place of its arrays; those arrays; the axis of the view that each picks along; and
        how many other axes come before theirs in the result."""
        entries = key if isinstance(key, tuple) else (key,)
        plain, indices, wholes = list[Any](), list[Any](), list[slice]()
        for entry in entries:
            if not _is_array(entry):
                plain.append(entry)
                continue
            is_empty_list = isinstance(entry, list | tuple) and not entry
            indices.append(index := self._indices(np.zeros(0, np.int64) if is_empty_list else entry))
            wholes.append(slice(None))
            plain += [wholes[-1], *[slice(None)] * (index.ndim - 1 if index.dtype.kind == "b" else 0)]
        if not indices:
            return key, [], [], 0
        kept = [
            part
            for part in indexing.spelled_out(tuple(plain), self.ndim)
            if part is None or type(part) is slice
        ]
        axes = [next(axis for axis, entry in enumerate(kept) if entry is whole) for whole in wholes]
        # NumPy puts the indices' axes first when a slice parts them from each other, or from an integer.
        picks = [at for at, entry in enumerate(entries) if _is_array(entry) or is_integer(entry)]
        return tuple(plain), indices, axes, 0 if picks[-1] - picks[0] >= len(picks) else axes[0]

    def __setitem__(self, key: Any, value: Any) -> None:
        """The value is converted and broadcast. With a mask in the key, it must be the same for all that this picks."""
        plain, indices, axes, first = self._split_key(key)
        part = indexing.slice(self, plain)
        if not isinstance(value, (Expr, *SCALARS)) and (value := self._assigned(value)) is NotImplemented:
            raise ArgumentError(
                "Only arrays, numbers and lists of numbers can be assigned to an array's elements."
            )
        if any(index.dtype.kind == "b" for index in indices):
            self._write(part, _masked(part, value, indices, axes[0], first))
            return
        rank = part.ndim - len(indices) + max((index.ndim for index in indices), default=0)
        extra = list(getattr(value, "shape", ()))[: -rank or None]
        if extra and all(same_size(size, 1) for size in extra):
            value = indexing.slice(value, (0,) * len(extra))
        self._write(part, value, *([indices, axes, first] if indices else []))

    def _assigned(self, value: Any) -> Any:
        return self._operand(value)

    def _write(self, part: Any, value: Any, *selection: Any) -> None:
        """Writes to a view of this array: to all of it, or to what `selection` picks as it does for `assign`."""
        raise NotImplementedError

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    __neg__, __pos__ = _unary(elementwise.negative), _unary(elementwise.positive)
    __abs__, __invert__ = _unary(elementwise.abs), _unary(elementwise.bitwise_invert)
    __add__, __radd__, __iadd__ = _three_ways(elementwise.add)
    __sub__, __rsub__, __isub__ = _three_ways(elementwise.subtract)
    __mul__, __rmul__, __imul__ = _three_ways(elementwise.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _three_ways(elementwise.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _three_ways(elementwise.floor_divide)
    __mod__, __rmod__, __imod__ = _three_ways(elementwise.remainder)
    __pow__, __rpow__, __ipow__ = _three_ways(elementwise.pow)
    __matmul__, __rmatmul__, __imatmul__ = _three_ways(linalg.matmul)
    __and__, __rand__, __iand__ = _three_ways(elementwise.bitwise_and)
    __or__, __ror__, __ior__ = _three_ways(elementwise.bitwise_or)
    __xor__, __rxor__, __ixor__ = _three_ways(elementwise.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _three_ways(elementwise.bitwise_left_shift)
    __rshift__, __rrshift__, __irshift__ = _three_ways(elementwise.bitwise_right_shift)
    __lt__, __le__ = _forward(elementwise.less), _forward(elementwise.less_equal)
    __gt__, __ge__ = _forward(elementwise.greater), _forward(elementwise.greater_equal)
    __eq__, __ne__ = _forward(elementwise.equal), _forward(elementwise.not_equal)  # type: ignore[assignment]


def _is_array(entry: object) -> bool:
    if entry is None or entry is ... or isinstance(entry, (slice, *SCALARS)):
        return False
    return isinstance(entry, list | tuple | Tracer) or view_of(entry) is not None


def _masked(part: Any, value: Any, indices: Sequence[Any], axis: int, first: int) -> Any:
    """`part`, with `value` where the one mask among `indices` is true."""
    mask, *others = indices
    end = axis + mask.ndim
    spread = getattr(value, "shape", ())[: -(part.ndim - end) or None]
    if others or not mask.ndim or first != axis or not all(same_size(size, 1) for size in spread[-1:]):
        raise WriteError("A mask would give a shape that depends on data. Use topi.where.")
    if not same_shape(mask.shape, part.shape[axis:end]):
        raise AxisError(f"A mask of the shape {mask.shape} does not fit the axes {part.shape[axis:end]}.")
    if len(spread) > 1:
        value = views.expand_dims(value, list(range(len(spread), len(spread) + mask.ndim - 1)))
    mask = views.expand_dims(mask, list(range(mask.ndim, part.ndim - axis)))
    return elementwise.where(mask, creation.full(part.shape, value, part.dtype.name), part)


def unboxed(operand: object) -> object:
    """NumPy hands some of its scalars to a ufunc as arrays, which would then count as lying on the host."""
    return operand[()] if type(operand) is np.ndarray and not operand.ndim else operand


def kind_of(dtype: np.dtype[np.generic]) -> int:
    """A ufunc casts its result within its kind, or to a later one."""
    return "buif".index("f" if dtypes.is_float(dtypes.named(dtype)) else dtype.kind)


def fitted(result: Any, target: Any, function: Operator) -> Any:
    """The tracer `result`, as it would be once it is written to `target`."""
    if kind_of(result.dtype) > kind_of(target.dtype):
        result._refuse(f"it is not cast to {target.dtype} in place, as in NumPy", "Write y = y + x instead.")
    if not same_shape(result.shape, target.shape):
        if function is linalg.matmul or not fits_within(result.shape, target.shape):
            raise ShapeError(f"{function.name} gives the shape {result.shape}, and writes to {target.shape}.")
        return creation.full(target.shape, result, target.dtype.name)
    return result if result.dtype == target.dtype else elementwise.astype(result, target.dtype.name)


def _check_distinct(tracer: Traced) -> None:
    steps = zip(tracer.shape, getattr(tracer, "strides", None) or (), strict=False)
    if any(type(step) is int and not step and not same_size(size, 1) for size, step in steps):
        raise InvalidValueError("A broadcast array cannot be written to, since its elements share memory.")


class MissingMethodError(CaptureError, AttributeError):
    """A tracer was asked for one of NumPy's methods. To `hasattr`, it has none."""


class Traced(Methods, Tracer):
    """A tracer that passes for an array wherever no data is needed."""

    __slots__ = ("_shape",)
    _shape: tuple[Any, ...]
    __hash__ = object.__hash__
    _takes_symbols = True  # Or ``rate * x`` would pin `rate`, and compile for each value.

    @property
    def shape(self) -> tuple[Any, ...]:
        """The size of each axis."""
        return for_caller(self._shape)

    def _refuse(self, what: str, cure: str, error: type[CaptureError] = CaptureError) -> NoReturn:
        frame = callers_frame()[0]
        file, line = frame.f_code.co_filename, frame.f_lineno
        text = linecache.getline(file, line, frame.f_globals).strip()
        shown = f"\n    {text}" if text else ""
        raise error(f"{file}, line {line}: {self!r} is being recorded, so {what}.{shown}\n{cure}")

    def _operand(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return np.asarray(value)
        is_taken = isinstance(value, (Tracer, Expr, *SCALARS))
        return value if is_taken or view_of(value) is not None else NotImplemented

    def _own(self, result: Any) -> Any:
        if isinstance(result, Traced) and not result.shape:
            result._interceptor().aliases.note_scalar(result)
        return result

    def _assign(self, function: Operator, other: Any) -> object:
        interceptor = self._interceptor()
        if not interceptor.has_memory or self in interceptor.aliases.scalars:
            return NotImplemented
        if (other := _operand_beside(self, other)) is NotImplemented:
            return NotImplemented
        _check_distinct(self)
        interceptor.aliases.write(self, fitted(function(self, other), self, function))
        return self

    def copy(self) -> Self:
        """An array that does not see assignments to this one."""
        return elementwise.astype(self, self.dtype.name)  # type: ignore[no-any-return]

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Self:
        return self.copy()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method == "__call__" and ufunc in UFUNCS and set(options) == {"out"}:
            (out,), function = options["out"], UFUNCS[ufunc]
            if isinstance(out, Traced) and out._interceptor().has_memory:
                out._write(out, fitted(function(*map(unboxed, inputs)), out, function))
                return out
        if method != "__call__" or ufunc not in UFUNCS or options:
            is_write = set(options) == {"out"} and options["out"][0] is inputs[0]
            what = f"NumPy's {ufunc.__name__} cannot take it this way"
            self._refuse(what, "Use an operator of topi.", WriteError if is_write else CaptureError)
        return UFUNCS[ufunc](*map(unboxed, inputs))

    def __array__(self, dtype: object = None, copy: bool | None = None) -> NoReturn:
        self._refuse(
            "NumPy cannot have its data", "Use an operator of topi, or define one with topi.operator."
        )

    def __setitem__(self, key: Any, value: Any) -> None:
        interceptor = self._interceptor()
        if interceptor.level or not interceptor.has_memory or self in interceptor.aliases.scalars:
            self._refuse("it cannot be written to", "Use topi.where, topi.scatter or topi.concat.")
        _check_distinct(self)
        super().__setitem__(key, value)

    def _assigned(self, value: Any) -> Any:
        value = self._operand(value)
        return (
            value
            if value is NotImplemented or isinstance(value, Tracer)
            else self._interceptor().value_of(value)
        )

    def _write(self, part: Any, value: Any, *selection: Any) -> None:
        interceptor = self._interceptor()
        if selection:
            interceptor.write_at(part, value, *selection)
        elif not interceptor.aliases.is_same(part, value):  # As at the end of ``x[i] += 1``.
            interceptor.aliases.write(part, creation.full(part.shape, value, part.dtype.name))

    def __bool__(self) -> bool:
        self._refuse(
            "Python cannot branch on it", "Use topi.cond or topi.while_loop, or choose with topi.where."
        )

    def item(self) -> Any:
        """Raises `CaptureError`, since it has no data."""
        self._refuse("it has no value as a Python number", "Keep it an array, or return it.")

    def __index__(self) -> int:
        return int(self.item())

    def numpy(self) -> NoReturn:
        """Raises `CaptureError`, since it has no data."""
        self.__array__()


def _missing_method(name: str, operator: str) -> property:
    """A property, because `__getattr__` would slow down the reading of every attribute of a tracer."""

    def refuse(tracer: Traced) -> NoReturn:
        """Internal: names the operator to use."""
        tracer._refuse(f"it has no method {name!r}", f"Use topi.{operator}(x, ...).", MissingMethodError)

    return property(refuse)


_SAME_NAMES = (
    "all any argmax argmin argsort astype clip max mean min prod repeat reshape round squeeze std sum var"
)
_OTHER_NAMES = {
    "cumprod": "cumulative_prod", "cumsum": "cumulative_sum", "dot": "matmul", "flatten": "reshape",
    "ravel": "reshape", "swapaxes": "permute_dims", "transpose": "permute_dims",
}  # fmt: skip
for _name in (*_SAME_NAMES.split(), *_OTHER_NAMES):
    setattr(Traced, _name, _missing_method(_name, _OTHER_NAMES.get(_name, _name)))
