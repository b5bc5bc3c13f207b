"""Turns compiled programs into plain data and back. Strict JSON can hold it, and it is never unpickled or evaluated.

Malformed data raises `ValueError`, `TypeError` or `LookupError`.
"""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import TypeVar

import msgspec

from genericfunc import Target
from schedules.ir import dtypes
from schedules.ir.expr import ONE, Axis, Call, Const, Expr, Read, Var, walk
from schedules.ir.loops import Buffer, Kernel
from schedules.ir.operations import OPERATIONS
from schedules.ir.program import Extern, Program, Repeat
from schedules.ir.promotion import convert
from schedules.lowering.bounds import Access
from schedules.te.tensor import PlaceholderOp, Tensor, plain
from targets.backend import Compiler, Facts
from targets.errors import UnsupportedError
from targets.runtime import schema
from targets.runtime.executable import THREAD_TAGS, Executable

_Node = TypeVar("_Node", bound=Expr)

_OPERAND_COUNTS = {name: operation.arity for name, operation in OPERATIONS.items()}
_OPERAND_COUNTS |= {"erf": 1, "cast": 1, "reinterpret": 1, "select": 3}


class ExpressionWriter:
    """Gathers expressions into `rows`. A node that several of them share takes one row."""

    def __init__(self) -> None:
        self.rows: list[object] = []
        self._indices: dict[Expr, int] = {}
        self._tensors: dict[Tensor, int] = {}

    def add(self, expr: Expr | int) -> int:
        """Returns its row's index. Raises `UnsupportedError` for a reduction, or a node that lowering adds."""
        for node in walk(root := convert(expr), skip=self._indices.__contains__):
            self.rows.append(msgspec.to_builtins(self._row(node)))
            self._indices[node] = len(self.rows) - 1
        return self._indices[root]

    def add_all(self, values: Iterable[Expr | int]) -> list[int]:
        return [self.add(value) for value in values]

    def _row(self, node: Expr) -> schema.Row:
        dtype, operands = str(node.dtype), [self._indices[operand] for operand in node.operands]
        match node if dtype in schema.DTYPES else None:
            case Const(value) if dtypes.is_float(dtype):
                return schema.ConstRow(dtype, float(value).hex())
            case Const(value):
                return schema.ConstRow(dtype, bool(value) if dtype == "bool" else int(value))
            case Axis(name=name, start=start, extent=extent, kind=kind):
                return schema.AxisRow(name, self.add(start), self.add(extent), kind != "spatial")
            case Var(name=name):
                return schema.VarRow(dtype, name)
            case Call(op) if op in _OPERAND_COUNTS:
                return schema.CallRow(dtype, op, operands)
            case Read(tensor):
                number = self._tensors.setdefault(tensor, len(self._tensors))
                return schema.ReadRow(dtype, number, tensor.name, self.add_all(tensor.shape), operands)
        raise UnsupportedError(f"The expression `{node}` cannot be stored.")


def read_expressions(rows: object, first: Sequence[Expr] = ()) -> list[Expr]:
    """Returns the expression of each row. The `first` are known already, and their rows are skipped."""
    found = list(first)
    tensors: dict[int, Tensor] = {}
    for row in msgspec.convert(rows, list[schema.Row])[len(first) :]:
        found.append(_expression(row, found, tensors))
    return found


def _expression(row: schema.Row, earlier: Sequence[Expr], tensors: dict[int, Tensor]) -> Expr:
    match row:
        case schema.ConstRow(dtype, value):
            return _constant(value, dtype)
        case schema.VarRow(dtype, name):
            return Var(name, dtype)
        case schema.AxisRow(name, start, extent, reduces):
            return Axis(name, earlier[start], earlier[extent], "reduce" if reduces else "spatial")
        case schema.CallRow(dtype, op, operands):
            if _OPERAND_COUNTS.get(op) != len(operands):
                raise ValueError(f"There is no operation {op!r} of {len(operands)} operands.")
            return Call(op, dtype, tuple(earlier[index] for index in operands))
        case schema.ReadRow(dtype, number, name, sizes, indices):
            shape = tuple(map(plain, _sizes(earlier, *sizes)))
            tensor = tensors.setdefault(number, *PlaceholderOp(name=name).declare([shape], [dtype]))
            if len(indices) != tensor.ndim:
                raise ValueError(f"{name!r} has {tensor.ndim} axes, and is read at {len(indices)} indices.")
            return Read(tensor, tuple(earlier[index] for index in indices))


def _constant(value: int | str, dtype: str) -> Const:
    if not dtypes.is_float(dtype):
        low, high = dtypes.limits(dtype)
        is_typed = isinstance(value, bool) == (dtype == "bool")
        if isinstance(value, int) and is_typed and (low <= value <= high or dtype == dtypes.INDEX):
            return Const(value, dtype)
    elif isinstance(value, str):
        with contextlib.suppress(OverflowError):
            return Const(float.fromhex(value), dtype)
    raise ValueError(f"{value!r} does not fit in {dtype}.")


def describe(executable: Executable, expressions: ExpressionWriter) -> object:
    """Returns all that it takes to plan and run `executable`, except its binary and its source."""
    program, add, add_all = executable.program, expressions.add, expressions.add_all

    def array(buffer: Buffer) -> schema.ArrayRecord:
        strides = None if buffer.strides is None else add_all(buffer.strides)
        return schema.ArrayRecord(buffer.name, str(buffer.dtype), add_all(buffer.shape), strides)

    def kernel(step: Kernel | Extern) -> schema.KernelRecord:
        if isinstance(step, Extern):
            raise UnsupportedError(
                f"{program.name!r} cannot be stored, since its step {step.label!r} calls a Python function."
            )
        return schema.KernelRecord(
            step.name,
            step.label,
            [executable.places[buffer] for buffer in step.parameters if isinstance(buffer, Buffer)],
            add_all(step.derived.get(var, var) for var in step.parameters if isinstance(var, Var)),
            add_all(step.extents),
            {tag: add(extent) for tag, extent in step.threads.items()},
            add(step.work),
        )

    def repeat(step: Repeat) -> schema.RepeatRecord:
        kernels = list(map(kernel, step.kernels))
        return schema.RepeatRecord(add(step.variable), add(step.start), add(step.stop), kernels)

    def access(checked: Access) -> schema.AccessRecord:
        read, axes, path = add(checked.read), add_all(checked.axes), add_all(checked.path)
        return schema.AccessRecord(checked.stage, read, checked.dimension, axes, path)

    record = schema.ProgramRecord(
        program.name,
        list(executable.requires),
        executable.facts.max_num_threads,
        [
            array(arg) if isinstance(arg, Buffer) else schema.ScalarRecord(add(arg))
            for arg in program.parameters
        ],
        list(map(array, program.temporaries)),
        [repeat(step) if isinstance(step, Repeat) else kernel(step) for step in program.steps],
        list(program.faults),
        list(map(access, program.accesses)),
        add_all(program.limits),
    )
    return msgspec.to_builtins(record)


def restore(
    description: object, expressions: Sequence[Expr], target: Target, *, binary: bytes | Compiler, source: str
) -> Executable:
    """Returns what `describe` was given. It needs neither a compiler nor a device.

    Its kernels have no bodies, and its facts hold only `max_num_threads`, so the cost model cannot judge it.
    """
    record, sizes = msgspec.convert(description, schema.ProgramRecord), functools.partial(_sizes, expressions)

    def node(index: int, kind: type[_Node]) -> _Node:
        if not isinstance(found := expressions[index], kind):
            raise TypeError(f"The expression {index} is no {kind.__name__}.")
        return found

    def buffer(array: schema.ArrayRecord) -> Buffer:
        strides = None if array.strides is None else sizes(*array.strides)
        if strides is not None and len(strides) != len(array.shape):
            raise ValueError(f"{array.name!r} has {len(array.shape)} axes but {len(strides)} strides.")
        return Buffer(array.name, array.dtype, sizes(*array.shape), strides)

    def kernel(step: schema.KernelRecord) -> Kernel:
        if unknown := step.threads.keys() - set(THREAD_TAGS):
            raise ValueError(f"There is no thread tag {unknown.pop()!r}.")
        derived = {Var("scalar", value.dtype): value for value in sizes(*step.scalars)}
        return Kernel(
            step.name,
            step.label,
            (),
            parameters=(*(arrays[index] for index in step.arrays), *derived),
            extents=sizes(*step.extents),
            threads=dict(zip(step.threads, sizes(*step.threads.values()), strict=True)),
            work=sizes(step.work)[0],
            derived=derived,
        )

    def repeat(step: schema.RepeatRecord) -> Repeat:
        start, stop = sizes(step.start, step.stop)
        return Repeat(node(step.variable, Var), start, stop, tuple(map(kernel, step.kernels)))

    def access(checked: schema.AccessRecord) -> Access:
        if checked.dimension >= len((read := node(checked.read, Read)).operands):
            raise ValueError(f"`{read}` has no dimension {checked.dimension}.")
        axes = tuple(node(index, Axis) for index in checked.axes)
        path = tuple(expressions[index] for index in checked.path)
        return Access(checked.stage, read, checked.dimension, axes, path)

    parameters = tuple(
        buffer(arg) if isinstance(arg, schema.ArrayRecord) else node(arg.variable, Var)
        for arg in record.parameters
    )
    temporaries, status = tuple(map(buffer, record.temporaries)), Buffer("status", "int32", (ONE,))
    arrays = [arg for arg in parameters if isinstance(arg, Buffer)]
    arrays += [*temporaries, status] if record.faults else temporaries
    steps = tuple(
        repeat(step) if isinstance(step, schema.RepeatRecord) else kernel(step) for step in record.steps
    )
    accesses, limits = tuple(map(access, record.accesses)), sizes(*record.limits)
    program = Program(
        record.name, parameters, temporaries, steps, status, tuple(record.faults), accesses, limits
    )
    facts = Facts(max_num_threads=record.max_num_threads)
    return Executable(program, target, facts, source, record.requires, binary)


def _sizes(expressions: Sequence[Expr], *indices: int) -> tuple[Expr, ...]:
    """Returns sizes or scalars, which must be known before any kernel runs."""
    found = tuple([expressions[index] for index in indices])
    if any(size.reads for size in found):
        raise ValueError("An expression reads a tensor, where a size or a scalar is needed.")
    return found
