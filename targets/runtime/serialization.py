"""Compiled programs as plain data, which strict JSON can hold and which is never unpickled or evaluated.

This is a stored format: a field may be added, but none may go or change its meaning. Expressions lie in one
table of rows, each after those that it refers to, and all else refers to them by their place in it.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

from genericfunc import Target
from schedules.ir import dtypes
from schedules.ir.expr import ONE, Axis, Call, Const, Expr, Read, Var
from schedules.ir.operations import OPERATIONS
from schedules.ir.promotion import convert
from schedules.lowering.bounds import Access
from schedules.lowering.loops import Buffer, Extern, Kernel, Program, Repeat
from schedules.te.tensor import PlaceholderOp, Tensor
from targets.backend import Compiler, Facts
from targets.errors import UnsupportedError
from targets.runtime.executable import THREAD_TAGS, Executable

Record = dict[str, Any]
_Item = TypeVar("_Item")

_DTYPES = frozenset({*dtypes.STORED, dtypes.INDEX, dtypes.REAL})
_OPERAND_COUNTS = {
    # But for erf, the meanings that are not NumPy's own functions take two.
    **{name: operation.arity for name, operation in OPERATIONS.items()},
    "erf": 1,
    "cast": 1,
    "reinterpret": 1,
    "select": 3,
}


class ExpressionWriter:
    """Gathers expressions into `rows`, in which a node that they share lies once."""

    def __init__(self) -> None:
        self.rows: list[Record] = []
        self._places: dict[Expr, int] = {}
        self._tensors: dict[Tensor, int] = {}

    def add(self, expr: Expr | int) -> int:
        """The place of its row. Raises `UnsupportedError` for a reduction, or a node that lowering adds."""
        root = convert(expr)
        pending = [root]
        while pending:
            node = pending.pop()
            if node in self._places:
                continue
            if missing := [part for part in _parts(node) if part not in self._places]:
                pending += [node, *reversed(missing)]
            else:
                self.rows.append(self._row(node))
                self._places[node] = len(self.rows) - 1
        return self._places[root]

    def add_all(self, values: Iterable[Expr | int]) -> list[int]:
        return [self.add(value) for value in values]

    def _row(self, node: Expr) -> Record:
        dtype, places = str(node.dtype), self._places
        operands = [places[operand] for operand in node.operands]
        match node if dtype in _DTYPES else None:
            case Const(value):
                # Strict JSON has no infinity or NaN, and not every reader of it keeps the sign of a zero.
                spelled = float(value).hex() if dtypes.is_float(dtype) else _python_type(dtype)(value)
                return {"kind": "const", "dtype": dtype, "value": spelled}
            case Axis(name=name, start=start, extent=extent, kind=kind):
                span = {"start": places[start], "extent": places[extent]}
                return {"kind": "axis", "name": name, **span, "reduces": kind == "reduce"}
            case Var(name=name):
                return {"kind": "var", "dtype": dtype, "name": name}
            case Call(op) if op in _OPERAND_COUNTS:
                return {"kind": "call", "dtype": dtype, "op": op, "operands": operands}
            case Read(tensor):
                return {
                    "kind": "read",
                    "dtype": dtype,
                    # Names do not tell tensors apart.
                    "tensor": self._tensors.setdefault(tensor, len(self._tensors)),
                    "name": tensor.name,
                    "shape": [places[convert(size)] for size in tensor.shape],
                    "indices": operands,
                }
        raise UnsupportedError(f"The expression `{node}` cannot be stored.")


def _parts(node: Expr) -> Sequence[Expr]:
    """The nodes that its row refers to."""
    if isinstance(node, Axis):
        return node.start, node.extent
    if isinstance(node, Read):
        return (*map(convert, node.tensor.shape), *node.operands)
    return node.operands


def _python_type(dtype: str) -> type[int]:
    return bool if dtype == "bool" else int


def read_expressions(rows: Sequence[Record], first: Sequence[Expr] = ()) -> list[Expr]:
    """The expression of each row, but for the `first`, which are known.

    Malformed ones raise `ValueError`, `TypeError` or `LookupError`.
    """
    found = list(first)
    tensors: dict[int, Tensor] = {}
    for row in _each(rows, dict)[len(first) :]:
        found.append(_expression(row, found, tensors))
    return found


def _expression(row: Record, earlier: Sequence[Expr], tensors: dict[int, Tensor]) -> Expr:
    match kind := row["kind"]:
        case "const":
            return _constant(row["value"], _dtype(row))
        case "var":
            return Var(_name(row), _dtype(row))
        case "axis":
            start, extent = _at(earlier, row["start"]), _at(earlier, row["extent"])
            return Axis(_name(row), start, extent, "reduce" if _typed(row["reduces"], bool) else "spatial")
        case "call":
            op, operands = _typed(row["op"], str), _all_at(earlier, row["operands"])
            if _OPERAND_COUNTS.get(op) != len(operands):
                raise ValueError(f"There is no operation {op!r} of {len(operands)} operands.")
            return Call(op, _dtype(row), operands)
        case "read":
            name, shape = _name(row), _sizes(earlier, row["shape"])
            (declared,) = PlaceholderOp(name=name).declare([tuple(map(_as_size, shape))], [_dtype(row)])
            tensor = tensors.setdefault(_typed(row["tensor"], int), declared)
            if len(indices := _all_at(earlier, row["indices"])) != tensor.ndim:
                raise ValueError(f"{name!r} has {tensor.ndim} axes, and is read at {len(indices)} indices.")
            return Read(tensor, indices)
    raise ValueError(f"There is no kind of expression {kind!r}.")


def _as_size(size: Expr) -> Expr | int:
    """As shapes hold it."""
    return int(size.value) if isinstance(size, Const) and size.dtype == dtypes.INDEX else size


def _constant(value: Any, dtype: str) -> Const:
    if dtypes.is_float(dtype):
        try:
            return Const(float.fromhex(_typed(value, str)), dtype)
        except OverflowError:
            raise ValueError(f"{value} does not fit in {dtype}.") from None
    low, high = dtypes.limits(dtype)
    if not low <= _typed(value, _python_type(dtype)) <= high and dtype != dtypes.INDEX:
        raise ValueError(f"{value} does not fit in {dtype}.")
    return Const(value, dtype)


def describe(executable: Executable, expressions: ExpressionWriter) -> Record:
    """All that it takes to plan and run `executable`, but for its binary and its source.

    Kernels name arrays by their places: the array parameters, then the temporaries, then the status.
    """
    program, add, add_all = executable.program, expressions.add, expressions.add_all
    for step in program.steps:
        if isinstance(step, Extern):
            raise UnsupportedError(
                f"{program.name!r} cannot be stored, since its step {step.label!r} calls a Python function."
            )

    def array(buffer: Buffer) -> Record:
        strides = None if buffer.strides is None else add_all(buffer.strides)
        return {
            "kind": "array",
            "name": buffer.name,
            "dtype": str(buffer.dtype),
            "shape": add_all(buffer.shape),
            "strides": strides,
        }

    def kernel(step: Kernel) -> Record:
        scalars = (step.derived.get(each, each) for each in step.parameters if isinstance(each, Var))
        return {
            "kind": "kernel",
            "name": step.name,
            "label": step.label,
            "arrays": [executable.places[each] for each in step.parameters if isinstance(each, Buffer)],
            "scalars": add_all(scalars),
            "extents": add_all(step.extents),
            "threads": {tag: add(extent) for tag, extent in step.threads.items()},
            "work": add(step.work),
        }

    def repeat(step: Repeat) -> Record:
        span = {"variable": add(step.variable), "start": add(step.start), "stop": add(step.stop)}
        return {"kind": "repeat", **span, "kernels": [kernel(each) for each in step.kernels]}

    def access(each: Access) -> Record:
        return {
            "stage": each.stage,
            "read": add(each.read),
            "dimension": each.dimension,
            "axes": add_all(each.axes),
            "path": add_all(each.path),
        }

    return {
        "name": program.name,
        "requires": list(executable.requires),
        "max_num_threads": executable.facts.max_num_threads,
        "parameters": [
            array(each) if isinstance(each, Buffer) else {"kind": "scalar", "variable": add(each)}
            for each in program.parameters
        ],
        "temporaries": [array(each) for each in program.temporaries],
        "steps": [
            repeat(each) if isinstance(each, Repeat) else kernel(each)
            for each in program.steps
            if not isinstance(each, Extern)
        ],
        "faults": list(program.faults),
        "accesses": [access(each) for each in program.accesses],
        "limits": add_all(program.limits),
    }


def restore(
    description: Mapping[str, Any],
    expressions: Sequence[Expr],
    target: Target,
    *,
    binary: bytes | Compiler,
    source: str,
) -> Executable:
    """What `describe` was given, with no need of a compiler or a device. It fails as `read_expressions` does.

    Its kernels have no bodies, and its facts hold only `max_num_threads`, so the cost model cannot judge it.
    """
    parameters = tuple(
        _variable(expressions, each["variable"]) if each["kind"] == "scalar" else _buffer(each, expressions)
        for each in _each(description["parameters"], dict)
    )
    temporaries = tuple(_buffer(each, expressions) for each in _each(description["temporaries"], dict))
    faults, status = _each(description["faults"], str), Buffer("status", "int32", (ONE,))
    arrays = [each for each in parameters if isinstance(each, Buffer)]
    arrays += [*temporaries, status] if faults else temporaries
    steps = tuple(
        (_repeat if each["kind"] == "repeat" else _kernel)(each, expressions, arrays)
        for each in _each(description["steps"], dict)
    )
    accesses = tuple(_access(each, expressions) for each in _each(description["accesses"], dict))
    limits = _sizes(expressions, description.get("limits", []))
    return Executable.from_binary(
        Program(_name(description), parameters, temporaries, steps, status, faults, accesses, limits),
        target,
        Facts(max_num_threads=_typed(description["max_num_threads"], int)),
        binary=binary,
        source=source,
        requires=_each(description["requires"], str),
    )


def _buffer(record: Record, expressions: Sequence[Expr]) -> Buffer:
    _check_kind(record, "array")
    strides = None if record["strides"] is None else _sizes(expressions, record["strides"])
    shape = _sizes(expressions, record["shape"])
    if strides is not None and len(strides) != len(shape):
        raise ValueError(f"{_name(record)!r} has {len(shape)} axes but {len(strides)} strides.")
    return Buffer(_name(record), _dtype(record), shape, strides)


def _kernel(record: Record, expressions: Sequence[Expr], arrays: Sequence[Buffer]) -> Kernel:
    _check_kind(record, "kernel")
    threads = _typed(record["threads"], dict)
    if unknown := threads.keys() - set(THREAD_TAGS):
        raise ValueError(f"There is no thread tag {unknown.pop()!r}.")
    derived = {Var("scalar", value.dtype): value for value in _sizes(expressions, record["scalars"])}
    return Kernel(
        _name(record),
        _typed(record["label"], str),
        (),
        parameters=(*_all_at(arrays, record["arrays"]), *derived),
        extents=_sizes(expressions, record["extents"]),
        threads={tag: _size(expressions, place) for tag, place in threads.items()},
        work=_size(expressions, record["work"]),
        derived=derived,
    )


def _repeat(record: Record, expressions: Sequence[Expr], arrays: Sequence[Buffer]) -> Repeat:
    return Repeat(
        _variable(expressions, record["variable"]),
        _size(expressions, record["start"]),
        _size(expressions, record["stop"]),
        tuple(_kernel(each, expressions, arrays) for each in _each(record["kernels"], dict)),
    )


def _access(record: Record, expressions: Sequence[Expr]) -> Access:
    read = _typed(_at(expressions, record["read"]), Read)
    _at(read.operands, record["dimension"])
    axes = tuple(_typed(each, Axis) for each in _all_at(expressions, record["axes"]))
    path = _all_at(expressions, record["path"])
    return Access(_typed(record["stage"], str), read, record["dimension"], axes, path)


def _typed(value: Any, kind: type[_Item]) -> _Item:
    # To Python, a bool is an int.
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise TypeError(f"Expected {kind.__name__}, not {type(value).__name__}.")
    return value


def _each(values: Any, kind: type[_Item]) -> tuple[_Item, ...]:
    return tuple(_typed(value, kind) for value in _typed(values, list))


def _at(items: Sequence[_Item], place: Any) -> _Item:
    if not 0 <= _typed(place, int) < len(items):
        raise IndexError(f"The reference {place} is not to one of the {len(items)} that it may name.")
    return items[int(place)]


def _all_at(items: Sequence[_Item], places: Any) -> tuple[_Item, ...]:
    return tuple(_at(items, place) for place in _typed(places, list))


def _size(expressions: Sequence[Expr], place: Any) -> Expr:
    """A size or a scalar, which must be known before any kernel runs."""
    if (value := _at(expressions, place)).reads:
        raise ValueError(f"The expression {place} reads a tensor, where a size or a scalar is needed.")
    return value


def _sizes(expressions: Sequence[Expr], places: Any) -> tuple[Expr, ...]:
    return tuple(_size(expressions, place) for place in _typed(places, list))


def _variable(expressions: Sequence[Expr], place: Any) -> Var:
    return _typed(_at(expressions, place), Var)


def _name(record: Mapping[str, Any]) -> str:
    return _typed(record["name"], str)


def _dtype(record: Record) -> str:
    if (dtype := _typed(record["dtype"], str)) not in _DTYPES:
        raise ValueError(f"There is no dtype {dtype!r}.")
    return dtype


def _check_kind(record: Record, kind: str) -> None:
    if record["kind"] != kind:
        raise ValueError(f"Expected the kind {kind!r}, not {record['kind']!r}.")
