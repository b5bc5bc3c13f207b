"""Saves a module as one file, and loads it: a preamble, a header of JSON, and the weights and the code."""

from __future__ import annotations

import errno
import functools
import hashlib
import io
import json
import os
import stat
import struct
from collections.abc import Callable, Iterable, Sequence

import attrs
import msgspec
import numpy as np
from msgspec.structs import asdict

from genericfunc import ArgumentError, Error, Target
from schedules.ir import dtypes
from schedules.ir.expr import Const, Expr, evaluate, walk
from schedules.ir.program import Extern
from targets.errors import OutOfMemoryError, UnsupportedError
from targets.runtime import serialization
from targets.runtime.executable import Executable
from targets.runtime.host import HOST, aligned
from topi.core.files import checked_path, mapped_content, read_into, replacing
from topi.dispatch.choices import Choice
from topi.dispatch.kinds import is_interpreted, is_on_host
from topi.errors import ModuleFileError
from topi.graph.export import header
from topi.graph.runtime.program import (
    Arrive,
    Batching,
    Compute,
    Delegated,
    ExecutionProgram,
    Fetch,
    Operand,
    Partition,
    Port,
    Send,
    Step,
    Storage,
)  # fmt: skip

VERSION = 1
MAGIC = b"\x89topi\r\n\x1a"
_PREAMBLE = struct.Struct("<8sQQQ32s")
"""The magic, the version, the file's and the header's lengths, and a checksum."""
_Bytes = bytes | memoryview


def refuse_externs(steps: Iterable[Step], action: str) -> None:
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


class _ModuleWriter:
    def __init__(self, program: ExecutionProgram) -> None:
        refuse_externs(program.steps, "saved")
        self._program, self._expressions = program, serialization.ExpressionWriter()
        self._blobs: list[_Bytes] = []
        self._length = 0
        self._storages = {storage: index for index, storage in enumerate(program.storages)}
        self._steps = {step: index for index, step in enumerate(program.steps)}
        executables = dict.fromkeys(step.executable for step in program.steps if isinstance(step, Compute))
        self._executables = {executable: index for index, executable in enumerate(executables)}

    def pieces(self) -> list[_Bytes]:
        # Python's own JSON, unlike msgspec's, takes a name with a lone surrogate, as a file's name may have.
        text = json.dumps(msgspec.to_builtins(self._header()), separators=(",", ":")).encode()
        text = text.ljust(aligned(len(text)))
        fields = MAGIC, VERSION, _PREAMBLE.size + len(text) + self._length, len(text)
        return [_PREAMBLE.pack(*fields, _checksum(fields, [text, *self._blobs])), text, *self._blobs]

    def _header(self) -> header.Header:
        program, convert = self._program, functools.partial(msgspec.convert, from_attributes=True)
        return header.Header(
            name=program.name,
            target=str(program.target),
            inputs=[self._port(name, port) for name, port in program.inputs.items()],
            outputs=[self._port(name, port) for name, port in program.outputs.items()],
            is_single=program.is_single,
            requirements=[(self._expressions.add(test), node) for test, node in program.requirements.items()],
            storages=list(map(self._storage, self._storages)),
            programs=list(map(self._executable, self._executables)),
            steps=list(map(self._step, self._steps)),
            partitions=convert(list(program.partitions), list[header.PartitionRecord]),
            choices=convert(list(program.choices), list[header.ChoiceRecord]),
            refusals={node: dict(reasons) for node, reasons in program.refusals.items()},
            expressions=self._expressions.rows,
            origin=program.origin,
            batchings=[header.BatchingRecord(*batching) for batching in program.batchings()],
        )

    def _blob(self, data: _Bytes) -> header.Blob:
        start, length = self._length, len(data)
        self._blobs += data, bytes(aligned(length) - length)
        self._length += aligned(length)
        return start, length

    def _port(self, name: str, port: Port) -> header.PortRecord:
        sizes = self._expressions.add_all
        strides = None if port.strides is None else sizes(port.strides)
        return header.PortRecord(name, self._storages[port.storage], sizes(port.shape), strides)

    def _storage(self, storage: Storage) -> header.StorageRecord:
        home, shape = storage.home and str(storage.home), self._expressions.add_all(storage.shape)
        data = None if storage.data is None else self._blob(storage.data.reshape(-1).view(np.uint8).data)
        return header.StorageRecord(storage.name, home, shape, storage.dtype.name, data)

    def _executable(self, executable: Executable) -> header.ExecutableRecord:
        description = serialization.describe(executable, self._expressions)
        code = executable.binary(), executable.source.encode(errors="backslashreplace")
        return header.ExecutableRecord(str(executable.target), description, *map(self._blob, code))

    def _step(self, step: Step) -> header.AnyStep:
        inputs, outputs = (
            [(self._storages[storage], self._expressions.add(offset)) for storage, offset in operands]
            for operands in (step.inputs, step.outputs)
        )
        common = step.name, step.partition, inputs, outputs
        match step:
            case Compute(operator=operator, executable=executable, in_place=in_place):
                return header.ComputeRecord(
                    *common, operator, self._executables[executable], sorted(in_place)
                )
            case Delegated(target=target, compiled=compiled):
                shapes = list(map(self._expressions.add_all, step.shapes))
                return header.DelegatedRecord(*common, str(target), self._blob(compiled), shapes)
            case Arrive(fetch=fetch):
                return header.ArriveRecord(*common, self._steps[fetch])
        return header.SendRecord(*common) if isinstance(step, Send) else header.FetchRecord(*common)


def _checksum(fields: Sequence[bytes | int], pieces: Iterable[_Bytes]) -> bytes:
    digest = hashlib.sha256(_PREAMBLE.pack(*fields, b""))
    for piece in pieces:
        digest.update(piece)
    return digest.digest()


def to_bytes(program: ExecutionProgram) -> bytes:
    return b"".join(_ModuleWriter(program).pieces())


def save(program: ExecutionProgram, path: str | os.PathLike[str]) -> None:
    pieces = _ModuleWriter(program).pieces()
    with replacing(path) as part, open(part, "wb") as stream:
        stream.writelines(pieces)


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
            size = status.st_size
            content, checksum = (mapped_content(file), None) if mmap and size else _copied(file, size, path)
    except (OSError, MemoryError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise ModuleFileError(f"{path} cannot be read: {error.strerror}.") from error
        raise OutOfMemoryError(f"The host has no room for {path}.") from error
    return from_bytes(content, path, checksum)


def _copied(file: io.BufferedReader, size: int, name: str) -> tuple[memoryview, bytes]:
    """Returns a copy of the content, and the checksum of that very copy."""
    start = file.read(_PREAMBLE.size)
    *fields, _ = _preamble(start, size, name)  # Another kind of file may be huge.
    room, digest = HOST.allocate(max(size, len(start))).data, hashlib.sha256(_PREAMBLE.pack(*fields, b""))
    room[: len(start)] = start
    count = read_into(room[len(start) :], file, digest.update)
    return room[: len(start) + count].toreadonly(), digest.digest()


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
        program = _ModuleReader(stored, data[end:]).program()
        _check_connected(program)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        invalid = f"its header is not valid ({type(error).__name__}: {error})."
        cause = error if isinstance(error, Error) else invalid
        raise ModuleFileError(f"{name} cannot be loaded: {cause}") from error
    on_host = (step.executable for step in program.steps if isinstance(step, Compute) and step.home is None)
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
    for step in program.steps:
        operands = (*step.inputs, *step.outputs)
        if isinstance(step, Compute) and not (
            step.outputs
            and len(operands) == len(step.executable.arrays)
            and all(index < len(step.inputs) for index in step.in_place)
        ):
            raise ValueError(f"the operands of {step.name!r} do not fit its program")
        if not made.issuperset(operand.storage for operand in step.inputs):
            raise ValueError(f"{step.name!r} reads an array that nothing has made")
        made.update(operand.storage for operand in step.outputs)
        sizes += [operand.offset for operand in operands]
    sizes += [size for port in program.ports for size in (*port.shape, *(port.strides or ()))]
    ranks = [len(port.shape) for port in program.outputs.values()]
    for axes in (batching.axes for batching in program.batchings() if batching.problem is None):
        if any(axis >= rank for axis, rank in zip(axes, ranks, strict=True)):
            raise ValueError("an output lacks its batch's axis")
    given = {size for port in program.inputs.values() for size in port.shape if size.dtype == dtypes.INDEX}
    for node in walk(*sizes):
        is_folded = isinstance(node, Const) or node.variables
        if node.reads or not is_folded or not node.variables <= given:
            raise ValueError("a size does not follow from the inputs' shapes")


class _ModuleReader:
    def __init__(self, stored: header.Header, blobs: memoryview) -> None:
        self._header, self._blobs = stored, blobs
        self._expressions = serialization.read_expressions(stored.expressions)
        self._storages = list(map(self._storage, stored.storages))
        self._executables = list(map(self._executable, stored.programs))
        self._steps: list[Step] = []

    def program(self) -> ExecutionProgram:
        stored = self._header
        for record in stored.steps:
            self._steps.append(self._step(record))
        return ExecutionProgram(
            name=stored.name,
            target=Target(stored.target),
            inputs={record.name: self._port(record) for record in stored.inputs},
            outputs={record.name: self._port(record) for record in stored.outputs},
            is_single=stored.is_single,
            steps=self._steps,
            requirements={self._expressions[index]: node for index, node in stored.requirements},
            partitions=[Partition(**asdict(record)) for record in stored.partitions],
            choices=list(map(_choice, stored.choices)),
            refusals=stored.refusals,
            origin=stored.origin,
            batchings=[Batching(**asdict(record)) for record in stored.batchings].copy,
        )

    def _blob(self, start: int, length: int) -> memoryview:
        if start + length > len(self._blobs):
            raise ValueError("a part lies outside the file")
        return self._blobs[start : start + length]

    def _sizes(self, indices: Sequence[int]) -> tuple[Expr, ...]:
        return tuple(self._expressions[index] for index in indices)

    def _port(self, record: header.PortRecord) -> Port:
        strides = None if record.strides is None else self._sizes(record.strides)
        return Port(self._storages[record.storage], self._sizes(record.shape), strides)

    def _storage(self, record: header.StorageRecord) -> Storage:
        shape, dtype, array = self._sizes(record.shape), dtypes.to_numpy(dtypes.named(record.dtype)), None
        if record.data is not None:
            array = np.frombuffer(self._blob(*record.data), np.uint8).view(dtype)
            array = np.require(array.reshape([evaluate(size, {}) for size in shape]), requirements="A")
        return Storage(record.name, None if record.home is None else Target(record.home), shape, dtype, array)

    def _executable(self, record: header.ExecutableRecord) -> Executable:
        binary, source = bytes(self._blob(*record.binary)), bytes(self._blob(*record.source)).decode()
        target = Target(record.target)
        return serialization.restore(
            record.description, self._expressions, target, binary=binary, source=source
        )

    def _step(self, record: header.AnyStep) -> Step:
        def make(kind: Callable[..., Step], **fields: object) -> Step:
            inputs, outputs = (
                tuple(Operand(self._storages[storage], self._expressions[offset]) for storage, offset in side)
                for side in (record.inputs, record.outputs)
            )
            return kind(
                name=record.name, partition=record.partition, inputs=inputs, outputs=outputs, **fields
            )

        match record:
            case header.ComputeRecord(operator=operator):
                executable, in_place = self._executables[record.program], frozenset(record.in_place)
                home = None if is_on_host(executable.target) else executable.target
                return make(Compute, operator=operator, executable=executable, home=home, in_place=in_place)
            case header.DelegatedRecord():
                compiled, shapes = bytes(self._blob(*record.compiled)), tuple(map(self._sizes, record.shapes))
                return make(Delegated, target=Target(record.target), compiled=compiled, shapes=shapes)
            case header.ArriveRecord():
                if not isinstance(fetch := self._steps[record.fetch], Fetch):
                    raise ValueError(f"{record.name!r} ends a copy that no step has started")
                return make(Arrive, fetch=fetch)
        return make(Send if isinstance(record, header.SendRecord) else Fetch)


def _choice(record: header.ChoiceRecord) -> Choice:
    return attrs.evolve(Choice(**asdict(record)), inner=tuple(map(_choice, record.inner)))
