"""Saves a module as one file, and loads it: a preamble, a header of JSON, and the weights and the code."""

import errno
import io
import json
import mmap as mapping
import os
import stat
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import msgspec
import numpy as np

from genericfunc import ArgumentError, Error, Target
from schedules.ir import dtypes
from schedules.ir.expr import Const, Expr, Var, evaluate, walk
from schedules.ir.program import Extern
from targets.errors import OutOfMemoryError, UnsupportedError
from targets.runtime import serialization
from targets.runtime.executable import Executable
from targets.runtime.host import HOST, aligned
from topi.core.files import checked_path, replacing
from topi.dispatch.kinds import is_interpreted
from topi.errors import ModuleFileError
from topi.graph.export import checksum, header
from topi.graph.runtime import program as runtime
from topi.graph.runtime.program import Compute, ExecutionProgram, ProgramStep

VERSION = 2
MAGIC = b"\x89topi\r\n\x1a"
_PREAMBLE = struct.Struct("<8sQQQ32s")
"""The magic, the version, the file's and the header's lengths, and a checksum."""
_Bytes = bytes | memoryview
_CONDITIONALS: dict[type, type] = {
    runtime.Require: header.RequireRecord,
    runtime.Branch: header.BranchRecord,
    runtime.While: header.WhileRecord,
}


def refuse_externs(steps: Iterable[ProgramStep], action: str) -> None:
    for step in (step for step in steps if isinstance(step, Compute)):
        if is_interpreted(target := step.executable.target):
            raise UnsupportedError(
                f"The node {step.name!r} runs on '{target}', which generates no code, so it cannot be {action}."
            )
        for extern in (inner for inner in step.executable.program.steps if isinstance(inner, Extern)):
            raise UnsupportedError(
                f"The node {step.name!r} calls the Python function {extern.label!r}, which cannot be {action}. "
                "Compile without the override or the -libs that chose it, or leave the node outside the graph."
            )


def to_bytes(program: ExecutionProgram) -> bytes:
    return b"".join(_pieces(program))


def save(program: ExecutionProgram, path: str | os.PathLike[str]) -> None:
    pieces = _pieces(program)
    with replacing(path) as stream:
        stream.writelines(pieces)


def _pieces(program: ExecutionProgram) -> list[_Bytes]:
    refuse_externs(program.all_steps, "saved")
    stored, blobs = _describe(program)
    # Python's own JSON, unlike msgspec's, takes a name with a lone surrogate, as a file's name may have.
    text = json.dumps(msgspec.to_builtins(stored), separators=(",", ":")).encode()
    pieces = [text.ljust(aligned(len(text))), *blobs]
    fields = MAGIC, _version_for(program), _PREAMBLE.size + sum(map(len, pieces)), len(pieces[0])
    return [_PREAMBLE.pack(*fields, _checksum(fields, pieces)), *pieces]


def _version_for(program: ExecutionProgram) -> int:
    """The oldest that can hold it, so that earlier releases read all that they can."""
    is_new = any(
        isinstance(step, runtime.Control) or getattr(step, "is_resumed", False) for step in program.steps
    )
    return (
        2
        if is_new or program.written_inputs or program.groups or program.carries or not program.outputs
        else 1
    )


def _checksum(fields: Sequence[bytes | int], pieces: Iterable[_Bytes]) -> bytes:
    return checksum.checksum(_PREAMBLE.pack(*fields, b""), pieces, in_parts=fields[1] != 1)


def _describe(program: ExecutionProgram) -> tuple[header.Header, list[_Bytes]]:
    expressions, blobs, end = serialization.ExpressionWriter(), list[_Bytes](), 0
    add, add_all = expressions.add, expressions.add_all
    executables, code = program.executables, program.host_code
    places = {
        row: at
        for table in (program.storages, executables, program.all_steps)
        for at, row in enumerate(table)
    }

    def blob(data: _Bytes) -> header.Blob:
        nonlocal end
        start, end = end, end + aligned(len(data))
        blobs.extend([data, bytes(end - start - len(data))])
        return start, len(data)

    def port(name: str, port: runtime.Port) -> header.PortRecord:
        strides = None if port.strides is None else add_all(port.strides)
        return header.PortRecord(name, places[port.storage], add_all(port.shape), strides)

    def storage(storage: runtime.ArrayStorage) -> header.StorageRecord:
        home = storage.home and str(storage.home)
        data = None if storage.data is None else blob(storage.data.reshape(-1).view(np.uint8).data)
        return header.StorageRecord(storage.name, home, add_all(storage.shape), storage.dtype.name, data)

    def executable(executable: Executable) -> header.ExecutableRecord:
        description = serialization.describe(executable, expressions)
        texts = executable.binary(), executable.source.encode(errors="backslashreplace")
        return header.ExecutableRecord(str(executable.target), description, *map(blob, texts))

    def step_record(step: ProgramStep) -> header.AnyStep:
        inputs = [(places[storage], add(offset)) for storage, offset, _ in step.inputs]
        outputs = [(places[storage], add(offset)) for storage, offset, _ in step.outputs]
        common = step.name, step.partition, inputs, outputs
        match step:
            case Compute(operator=operator, in_place=in_place):
                return header.ComputeRecord(
                    *common, operator, places[step.executable], sorted(in_place), step.is_resumed
                )
            case runtime.Delegated(target=target, compiled=compiled, shapes=shapes):
                return header.DelegatedRecord(*common, str(target), blob(compiled), [*map(add_all, shapes)])
            case runtime.Arrive(fetch=fetch):
                return header.ArriveRecord(*common, places[fetch])
            case runtime.Assign(values=values):
                return header.AssignRecord(
                    *common, [(add(size), add(value)) for size, value in values.items()]
                )
            case runtime.Measure(sizes=sizes):
                return header.MeasureRecord(*common, add_all(sizes))
            case runtime.Count(size=size):
                return header.CountRecord(*common, add(size))
            case runtime.Reserve():
                return header.ReserveRecord(*common)
            case runtime.Conditional(condition=condition):
                blocks = [list(map(step_record, block)) for block in step.blocks]
                return _CONDITIONALS[type(step)](*common, add(condition), *blocks)  # type: ignore[no-any-return]
        return header.SendRecord(*common) if isinstance(step, runtime.Send) else header.FetchRecord(*common)

    without_call = attrs.filters.exclude("call")  # It holds a function.
    choices: list[Any] = [attrs.asdict(choice, filter=without_call) for choice in program.choices]
    stored = header.Header(
        name=program.name,
        target=str(program.target),
        inputs=[port(*named) for named in program.inputs.items()],
        outputs=[port(*named) for named in program.outputs.items()],
        is_single=program.is_single,
        requirements=[(add(test), node) for test, node in program.requirements.items()],
        storages=list(map(storage, program.storages)),
        programs=list(map(executable, executables)),
        steps=list(map(step_record, program.steps)),
        partitions=list(program.partitions),
        choices=choices,
        refusals={node: dict(reasons) for node, reasons in program.refusals.items()},
        expressions=expressions.rows,
        origin=program.origin,
        batchings=list(program.batchings()),
        groups=list(program.groups),
        carries=[
            header.CarryRecord(
                carry.output,
                carry.input,
                add(carry.flag),
                carry.axis,
                None if carry.capacity is None else add(carry.capacity),
            )
            for carry in program.carries
        ],
        host_code=None if code is None else header.HostCodeRecord(blob(code.binary), add_all(code.variables)),
    )
    return stored, blobs


def read(path: str | os.PathLike[str], *, mmap: bool) -> ExecutionProgram:
    path = checked_path(path)
    if not isinstance(mmap, bool | np.bool_):
        raise ArgumentError(f"mmap= is True or False, not {mmap!r}.")
    try:
        # Without O_NONBLOCK, a named pipe would hang the process.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise ModuleFileError(f"{path} cannot be read: it is not a regular file.")
            if mmap and status.st_size:
                content, found = memoryview(mapping.mmap(file.fileno(), 0, prot=mapping.PROT_READ)), None
            else:
                content, found = _copied(file, status.st_size, path)
    except (OSError, MemoryError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise ModuleFileError(f"{path} cannot be read: {error.strerror}.") from error
        raise OutOfMemoryError(f"The host has no room for {path}.") from error
    return from_bytes(content, path, found)


def _copied(file: io.BufferedReader, size: int, name: str) -> tuple[memoryview, bytes]:
    """Returns a copy of the content, and the checksum of that very copy."""
    start = file.read(_PREAMBLE.size)
    *fields, _ = _preamble(start, size, name)  # Another kind of file may be huge.
    room, preamble = HOST.allocate(max(size, len(start))).data, _PREAMBLE.pack(*fields, b"")
    room[: len(start)] = start
    count, found = checksum.copy(preamble, room[len(start) :], file, in_parts=fields[1] != 1)
    return room[: len(start) + count].toreadonly(), found


def _preamble(start: bytes, size: int, name: str) -> tuple[bytes, int, int, int, bytes]:
    """Checks and returns the fields at the start of a file of this size."""
    if not start or not MAGIC.startswith(start[: len(MAGIC)]):
        raise ModuleFileError(f"{name} is not a saved module{'' if start else ': it is empty'}.")
    if len(start) < _PREAMBLE.size:
        raise ModuleFileError(f"{name} is cut short: it has only {len(start)} bytes.")
    fields = _, version, length, _, _ = _PREAMBLE.unpack(start)
    if version > VERSION:
        raise ModuleFileError(
            f"{name} has the newer format version {version}, and this release reads up to {VERSION}. "
            "Upgrade genericfunc."
        )
    if size < length:
        raise ModuleFileError(f"{name} is cut short: it has {size:,} of its {length:,} bytes.")
    return fields


def from_bytes(content: _Bytes, name: str = "The module", found: bytes | None = None) -> ExecutionProgram:
    """`found` is the checksum of `content`, if that has been worked out."""
    data = memoryview(content)
    fields = _preamble(bytes(data[: _PREAMBLE.size]), len(data), name)
    if (found or _checksum(fields[:4], [data[_PREAMBLE.size :]])) != fields[4]:
        raise ModuleFileError(f"{name} is damaged or was altered: its checksum does not match.")
    try:
        end = _PREAMBLE.size + fields[3]
        stored = msgspec.convert(json.loads(bytes(data[_PREAMBLE.size : end])), header.Header)
        program = _restore(stored, data[end:])
        _check_connected(program)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        invalid = f"its header is not valid ({type(error).__name__}: {error})."
        cause = error if isinstance(error, Error) else invalid
        raise ModuleFileError(f"{name} cannot be loaded: {cause}") from error
    on_host = (executable for executable in program.executables if runtime.home_of(executable.target) is None)
    if lacking := HOST.lacks(sorted({feature for executable in on_host for feature in executable.requires})):
        raise ModuleFileError(
            f"{name} was built for instructions that this CPU lacks: {', '.join(lacking)}. Compile it here, or with "
            "a -mcpu that this machine has."
        )
    return program


def _check_connected(program: ExecutionProgram) -> None:
    """Each step must have its operands, each array be made before it is read, and each size be known."""
    made = {port.storage for port in program.inputs.values()}
    made.update(storage for storage in program.storages if storage.data is not None)
    sizes = [*program.requirements, *(size for storage in program.storages for size in storage.shape)]
    for step in program.all_steps:
        if isinstance(step, runtime.Measure | runtime.Reserve) and len(step.operands) != 1:
            raise ValueError(f"{step.name!r} must have one operand")
        if isinstance(step, Compute) and not (
            step.outputs
            and len(step.operands) == len(step.executable.arrays)
            and all(index < len(step.inputs) for index in step.in_place)
        ):
            raise ValueError(f"the operands of {step.name!r} do not fit its program")
        if not made.issuperset(operand.storage for operand in step.inputs):
            raise ValueError(f"{step.name!r} reads an array that nothing has made")
        made.update(operand.storage for operand in step.outputs)
        sizes += step.expressions
    sizes += [size for port in program.ports for size in (*port.shape, *(port.strides or ()))]
    ranks = [len(port.shape) for port in program.outputs.values()]
    for axes in (batching.axes for batching in program.batchings() if batching.problem is None):
        if any(not 0 <= axis < rank for axis, rank in zip(axes, ranks, strict=True)):
            raise ValueError("an output lacks its batch's axis")
    given = {size for port in program.inputs.values() for size in port.shape if size.dtype == dtypes.INDEX}
    given |= program.produced | program.defaults.keys()
    if program.groups and sum(group.count for group in program.groups) != len(program.outputs):
        raise ValueError("the results are not made of the outputs")
    if not {carry.input for carry in program.carries} <= program.inputs.keys():
        raise ValueError("a carried input is missing")
    for node in walk(*sizes):
        is_folded = isinstance(node, Const) or node.variables
        if node.reads or not is_folded or not node.variables <= given:
            raise ValueError("a size does not follow from the inputs' shapes")


def _restore(stored: header.Header, blobs: memoryview) -> ExecutionProgram:
    expressions = serialization.read_expressions(stored.expressions)

    def blob(start: int, length: int) -> memoryview:
        if start + length > len(blobs):
            raise ValueError("a part lies outside the file")
        return blobs[start : start + length]

    def sizes(indices: Sequence[int]) -> tuple[Expr, ...]:
        return tuple(expressions[index] for index in indices)

    def port(record: header.PortRecord) -> runtime.Port:
        strides = None if record.strides is None else sizes(record.strides)
        return runtime.Port(storages[record.storage], sizes(record.shape), strides)

    def storage(record: header.StorageRecord) -> runtime.ArrayStorage:
        shape, dtype, array = sizes(record.shape), dtypes.to_numpy(dtypes.named(record.dtype)), None
        if record.data is not None:
            array = np.frombuffer(blob(*record.data), np.uint8).view(dtype)
            array = np.require(array.reshape([evaluate(size, {}) for size in shape]), requirements="A")
        home = None if record.home is None else Target(record.home)
        return runtime.ArrayStorage(record.name, home, shape, dtype, array)

    def executable(record: header.ExecutableRecord) -> Executable:
        binary, source = bytes(blob(*record.binary)), bytes(blob(*record.source)).decode()
        target = Target(record.target)
        return serialization.restore(record.description, expressions, target, binary=binary, source=source)

    def operands(pairs: Sequence[tuple[int, int]]) -> tuple[runtime.Operand, ...]:
        return tuple(runtime.Operand(storages[storage], expressions[offset]) for storage, offset in pairs)

    def step(record: header.AnyStep) -> ProgramStep:
        common = record.name, operands(record.inputs), operands(record.outputs), record.partition
        match record:
            case header.ComputeRecord(operator=operator):
                code, in_place = executables[record.program], frozenset(record.in_place)
                return Compute(*common, operator, code, in_place, is_resumed=record.is_resumed)
            case header.DelegatedRecord(target=target):
                compiled, shapes = bytes(blob(*record.compiled)), tuple(map(sizes, record.shapes))
                return runtime.Delegated(*common, Target(target), compiled, shapes)
            case header.ArriveRecord():
                if not isinstance(fetch := steps[record.fetch], runtime.Fetch):
                    raise ValueError(f"{record.name!r} ends a copy that no step has started")
                return runtime.Arrive(*common, fetch)
            case header.AssignRecord(values=values):
                return runtime.Assign(*common, {variable(size): expressions[value] for size, value in values})
            case header.MeasureRecord():
                return runtime.Measure(*common, list(map(variable, record.sizes)))
            case header.CountRecord(size=size):
                return runtime.Count(*common, variable(size))
            case header.ReserveRecord():
                return runtime.Reserve(*common)
            case header.RequireRecord(condition=condition):
                return runtime.Require(*common, expressions[condition])
            case header.BranchRecord(condition=condition):
                return runtime.Branch(
                    *common, expressions[condition], block(record.then), block(record.otherwise)
                )
            case header.WhileRecord(condition=condition):
                return runtime.While(*common, expressions[condition], block(record.body))
        return runtime.Send(*common) if isinstance(record, header.SendRecord) else runtime.Fetch(*common)

    def block(records: Sequence[header.AnyStep]) -> list[ProgramStep]:
        made = []
        for record in records:
            steps.append(None)
            at = len(steps) - 1
            made.append(step(record))
            steps[at] = made[-1]
        return made

    def variable(index: int) -> Var:
        if not isinstance(found := expressions[index], Var):
            raise TypeError(f"the expression {index} is no variable")
        return found

    def carry(record: header.CarryRecord) -> runtime.Carry:
        capacity = None if record.capacity is None else variable(record.capacity)
        return runtime.Carry(record.output, record.input, variable(record.flag), record.axis, capacity)

    storages, executables = list(map(storage, stored.storages)), list(map(executable, stored.programs))
    steps: list[ProgramStep | None] = []  # All of them, each before those that it holds.
    code = stored.host_code
    return ExecutionProgram(
        name=stored.name,
        target=Target(stored.target),
        inputs={record.name: port(record) for record in stored.inputs},
        outputs={record.name: port(record) for record in stored.outputs},
        is_single=stored.is_single,
        steps=block(stored.steps),
        requirements={expressions[index]: node for index, node in stored.requirements},
        partitions=stored.partitions,
        choices=stored.choices,
        refusals=stored.refusals,
        origin=stored.origin,
        batchings=stored.batchings.copy,
        groups=stored.groups,
        carries=list(map(carry, stored.carries)),
        host_code=None
        if code is None
        else runtime.HostCode(bytes(blob(*code.binary)), list(map(variable, code.variables))),
    )
