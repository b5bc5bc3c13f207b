"""A module as one file: a preamble, a header of JSON, and the weights and the code. docs/formats.md describes it.

This is a stored format. Each key is spelled out here, so that no change to a class can change it, and the reader
passes over keys that it does not know. Whatever an older reader must not pass over needs a new version.
"""

from __future__ import annotations

import errno
import hashlib
import io
import json
import os
import stat
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from genericfunc import ArgumentError, Error, Target
from genericfunc.target import TargetLike
from schedules.ir import dtypes
from schedules.ir.expr import Const, Expr, evaluate, walk
from schedules.lowering.loops import Extern
from targets.errors import OutOfMemoryError, UnsupportedError
from targets.runtime import serialization
from targets.runtime.host import HOST
from topi.dispatch.kinds import is_interpreted, is_on_host
from topi.dispatch.native import aligned
from topi.errors import ModuleFileError
from topi.graph.export.files import checked_path, mapped_content, read_into, replacing
from topi.graph.export.header import checked_header
from topi.graph.module import Module
from topi.graph.runtime.delegates import Delegate, as_delegates
from topi.graph.runtime.program import (
    Arrive,
    Batching,
    Choice,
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
_KINDS = {"compute": Compute, "delegated": Delegated, "send": Send, "fetch": Fetch, "arrive": Arrive}
_CHOICE_KEYS = ("node", "operator", "target", "key", "implementation", "schedule_key", "is_tuned")


def refuse_externs(steps: Iterable[Step], action: str) -> None:
    for step in (each for each in steps if isinstance(each, Compute)):
        if is_interpreted(target := step.executable.target):
            raise UnsupportedError(
                f"The node {step.name!r} runs on '{target}', which generates no code, so it cannot be {action}."
            )
        for extern in (each for each in step.executable.program.steps if isinstance(each, Extern)):
            raise UnsupportedError(
                f"The node {step.name!r} calls the Python function {extern.label!r}, which cannot be {action}. "
                "Compile without the override or the -libs that chose it, or leave the node outside the graph."
            )


class _Writer:
    def __init__(self, blueprint: ExecutionProgram) -> None:
        refuse_externs(blueprint.steps, "saved")
        self._expressions = serialization.ExpressionWriter()
        self._blobs: list[Any] = []
        self._length = 0
        self._storages = {each: at for at, each in enumerate(blueprint.storages)}
        self._steps = {each: at for at, each in enumerate(blueprint.steps)}
        found = dict.fromkeys(each.executable for each in blueprint.steps if isinstance(each, Compute))
        self._programs = {each: at for at, each in enumerate(found)}
        self._header = {
            "name": blueprint.name,
            "target": str(blueprint.target),
            "inputs": [self._port(*each) for each in blueprint.inputs.items()],
            "outputs": [self._port(*each) for each in blueprint.outputs.items()],
            "is_single": blueprint.is_single,
            "requirements": [
                [self._expressions.add(each), name] for each, name in blueprint.requirements.items()
            ],
            "storages": [self._storage(each) for each in self._storages],
            "programs": [
                {
                    "target": str(each.target),
                    "description": serialization.describe(each, self._expressions),
                    "binary": self._blob(each.binary()),
                    "source": self._blob(each.source.encode(errors="backslashreplace")),
                }
                for each in self._programs
            ],
            "steps": [self._step(each) for each in self._steps],
            "partitions": [
                {"target": each.target, "nodes": each.nodes, "reason": each.reason}
                for each in blueprint.partitions
            ],
            "choices": [{key: getattr(each, key) for key in _CHOICE_KEYS} for each in blueprint.choices],
            "refusals": blueprint.refusals,
            "origin": blueprint.origin,
            "batchings": [
                {"inputs": each.inputs, "axes": each.axes, "problem": each.problem}
                for each in blueprint.batchings()
            ],
            "expressions": self._expressions.rows,
        }

    def pieces(self) -> list[Any]:
        header = json.dumps(self._header, separators=(",", ":")).encode()
        header = header.ljust(aligned(len(header)))
        numbers = MAGIC, VERSION, _PREAMBLE.size + len(header) + self._length, len(header)
        return [_PREAMBLE.pack(*numbers, _checksum(numbers, [header, *self._blobs])), header, *self._blobs]

    def _blob(self, data: Any) -> list[int]:
        start, length = self._length, len(data)
        self._blobs += data, bytes(aligned(length) - length)
        self._length += aligned(length)
        return [start, length]

    def _port(self, name: str, port: Port) -> dict[str, Any]:
        sizes = self._expressions.add_all
        strides = None if port.strides is None else sizes(port.strides)
        return {
            "name": name,
            "storage": self._storages[port.storage],
            "shape": sizes(port.shape),
            "strides": strides,
        }

    def _storage(self, storage: Storage) -> dict[str, Any]:
        return {
            "name": storage.name,
            "home": storage.home and str(storage.home),
            "shape": self._expressions.add_all(storage.shape),
            "dtype": storage.dtype.name,
            "data": None if storage.data is None else self._blob(storage.data.reshape(-1).view(np.uint8)),
        }

    def _step(self, step: Step) -> dict[str, Any]:
        kind = next(name for name, each in _KINDS.items() if type(step) is each)
        record: dict[str, Any] = {"kind": kind, "name": step.name, "partition": step.partition}
        for side, operands in (("inputs", step.inputs), ("outputs", step.outputs)):
            record[side] = [
                [self._storages[storage], self._expressions.add(offset)] for storage, offset in operands
            ]
        if isinstance(step, Compute):
            record |= {
                "operator": step.operator,
                "program": self._programs[step.executable],
                "in_place": sorted(step.in_place),
            }
        elif isinstance(step, Delegated):
            shapes = [self._expressions.add_all(each) for each in step.shapes]
            record |= {"target": str(step.target), "compiled": self._blob(step.compiled), "shapes": shapes}
        elif isinstance(step, Arrive):
            record["fetch"] = self._steps[step.fetch]
        return record


def _checksum(numbers: Sequence[Any], pieces: Iterable[Any]) -> bytes:
    digest = hashlib.sha256(_PREAMBLE.pack(*numbers, b""))
    for each in pieces:
        digest.update(each)
    return digest.digest()


def to_bytes(blueprint: ExecutionProgram) -> bytes:
    return b"".join(_Writer(blueprint).pieces())


def save(blueprint: ExecutionProgram, path: str | os.PathLike[str]) -> None:
    pieces = _Writer(blueprint).pieces()
    with replacing(path) as part, open(part, "wb") as stream:
        stream.writelines(pieces)


def load(
    path: str | os.PathLike[str], *, delegates: Iterable[Delegate | TargetLike] = (), mmap: bool = False
) -> Module:
    """The module that `Module.save` wrote. It needs no compiler, and nothing done to the file later affects it.

    The file holds machine code, so trust it as you would a program. `delegates` are for subgraphs whose delegate
    no plugin supplies. With `mmap` the weights are mapped, so that processes share them; you then promise that
    nothing writes into the file while the module lives.
    """
    path, offered = checked_path(path), as_delegates(delegates)
    if not isinstance(mmap, bool | np.bool_):
        raise ArgumentError(f"mmap= is True or False, not {mmap!r}.")
    try:
        # Without O_NONBLOCK, a named pipe would hang the process.
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise ModuleFileError(f"{path} cannot be read: it is not a regular file.")
            content, checksum = (
                (mapped_content(file), None)
                if mmap and status.st_size
                else _copied(file, status.st_size, path)
            )
    except (OSError, MemoryError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise ModuleFileError(f"{path} cannot be read: {error.strerror}.") from error
        raise OutOfMemoryError(f"The host has no room for {path}.") from error
    return from_bytes(content, path, offered, checksum)


def _copied(file: io.BufferedReader, size: int, name: str) -> tuple[memoryview, bytes]:
    """Its content, and the checksum of that very copy."""
    start = file.read(_PREAMBLE.size)
    *numbers, _ = _preamble(start, size, name)  # Another kind of file may be huge.
    room, digest = HOST.allocate(max(size, len(start))).data, hashlib.sha256(_PREAMBLE.pack(*numbers, b""))
    room[: len(start)] = start
    count = read_into(room[len(start) :], file, digest.update)
    return room[: len(start) + count].toreadonly(), digest.digest()


def _preamble(start: bytes, size: int, name: str) -> tuple[Any, ...]:
    """Its fields, from the start of a file of this size."""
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


def from_bytes(
    content: Any, name: str = "The module", delegates: Sequence[Delegate] = (), found: bytes | None = None
) -> Module:
    """`found` is the checksum of `content`, if that has been worked out."""
    data = memoryview(content)
    *numbers, checksum = _preamble(bytes(data[: _PREAMBLE.size]), len(data), name)
    if (found or _checksum(numbers, [data[_PREAMBLE.size :]])) != checksum:
        raise ModuleFileError(f"{name} is damaged or was altered: its checksum does not match.")
    try:
        end = _PREAMBLE.size + numbers[-1]
        header = checked_header(json.loads(bytes(data[_PREAMBLE.size : end])))
        blueprint = _Reader(header, data[end:]).blueprint()
        _check_connected(blueprint)
        module = Module(blueprint, delegates)
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        cause = (
            error
            if isinstance(error, Error)
            else f"its header is not valid ({type(error).__name__}: {error})."
        )
        raise ModuleFileError(f"{name} cannot be loaded: {cause}") from error
    on_host = (each.executable for each in blueprint.steps if isinstance(each, Compute) and each.home is None)
    if lacking := HOST.lacks(sorted({each for executable in on_host for each in executable.requires})):
        raise ModuleFileError(
            f"{name} was built for instructions that this CPU lacks: {', '.join(lacking)}. Compile it here, or with "
            "a -mcpu that this machine has."
        )
    return module


def _check_connected(blueprint: ExecutionProgram) -> None:
    """Each step has the operands that it takes, each array is made before it is read, and each size is known."""
    made = {each.storage for each in blueprint.inputs.values()}
    made.update(each for each in blueprint.storages if each.data is not None)
    sizes = [*blueprint.requirements, *(size for each in blueprint.storages for size in each.shape)]
    for step in blueprint.steps:
        operands = (*step.inputs, *step.outputs)
        if isinstance(step, Compute) and not (
            step.outputs
            and len(operands) == len(step.executable.arrays)
            and all(each < len(step.inputs) for each in step.in_place)
        ):
            raise ValueError(f"the operands of {step.name!r} do not fit its program")
        if not made.issuperset(each.storage for each in step.inputs):
            raise ValueError(f"{step.name!r} reads an array that nothing has made")
        made.update(each.storage for each in step.outputs)
        sizes += [each.offset for each in operands]
    sizes += [size for port in blueprint.ports for size in (*port.shape, *(port.strides or ()))]
    ranks = [len(port.shape) for port in blueprint.outputs.values()]
    for axes in (each.axes for each in blueprint.batchings() if each.problem is None):
        if any(axis >= rank for axis, rank in zip(axes, ranks, strict=True)):
            raise ValueError("an output lacks its batch's axis")
    given = {size for port in blueprint.inputs.values() for size in port.shape if size.dtype == dtypes.INDEX}
    for node in walk(*sizes):
        is_folded = isinstance(node, Const) or node.variables
        if node.reads or not is_folded or not node.variables <= given:
            raise ValueError("a size does not follow from the inputs' shapes")


class _Reader:
    def __init__(self, header: dict[str, Any], blobs: memoryview) -> None:
        self._header, self._blobs = header, blobs
        self._expressions = serialization.read_expressions(header["expressions"])
        self._storages = [self._storage(each) for each in header["storages"]]
        self._programs = [
            serialization.restore(
                each["description"],
                self._expressions,
                Target(each["target"]),
                binary=bytes(self._blob(*each["binary"])),
                source=bytes(self._blob(*each["source"])).decode(),
            )
            for each in header["programs"]
        ]
        self._steps: list[Step] = []

    def blueprint(self) -> ExecutionProgram:
        header = self._header
        for each in header["steps"]:
            self._steps.append(self._step(each))
        return ExecutionProgram(
            name=header["name"],
            target=Target(header["target"]),
            inputs=dict(map(self._port, header["inputs"])),
            outputs=dict(map(self._port, header["outputs"])),
            is_single=header["is_single"],
            steps=self._steps,
            requirements={self._expressions[each]: name for each, name in header["requirements"]},
            partitions=[
                Partition(each["target"], tuple(each["nodes"]), each["reason"])
                for each in header["partitions"]
            ],
            choices=[Choice(**{key: each[key] for key in _CHOICE_KEYS}) for each in header["choices"]],
            refusals=header["refusals"],
            origin=header["origin"],
            batchings=[
                Batching(tuple(each["inputs"]), tuple(each["axes"]), each["problem"])
                for each in header["batchings"]
            ].copy,
        )

    def _blob(self, start: int, length: int) -> memoryview:
        if not 0 <= start <= start + length <= len(self._blobs):
            raise ValueError("a part lies outside the file")
        return self._blobs[start : start + length]

    def _sizes(self, places: Sequence[int]) -> tuple[Expr, ...]:
        return tuple(self._expressions[each] for each in places)

    def _port(self, record: dict[str, Any]) -> tuple[str, Port]:
        strides = None if record["strides"] is None else self._sizes(record["strides"])
        return record["name"], Port(self._storages[record["storage"]], self._sizes(record["shape"]), strides)

    def _storage(self, record: dict[str, Any]) -> Storage:
        sizes, dtype, array = (
            self._sizes(record["shape"]),
            dtypes.to_numpy(dtypes.named(record["dtype"])),
            None,
        )
        if record["data"] is not None:
            array = np.frombuffer(self._blob(*record["data"]), np.uint8).view(dtype)
            array = np.require(array.reshape([evaluate(each, {}) for each in sizes]), requirements="A")
        home = None if record["home"] is None else Target(record["home"])
        return Storage(record["name"], home, sizes, dtype, array)

    def _step(self, record: dict[str, Any]) -> Step:
        kind, fields = _KINDS[record["kind"]], {"name": record["name"], "partition": record["partition"]}
        for side in ("inputs", "outputs"):
            fields[side] = tuple(Operand(self._storages[a], self._expressions[b]) for a, b in record[side])
        if kind is Compute:
            executable = fields["executable"] = self._programs[record["program"]]
            fields["home"] = None if is_on_host(executable.target) else executable.target
            fields["operator"] = record["operator"]
            fields["in_place"] = frozenset(record["in_place"])
        elif kind is Delegated:
            fields["target"] = Target(record["target"])
            fields["compiled"] = bytes(self._blob(*record["compiled"]))
            fields["shapes"] = tuple(map(self._sizes, record["shapes"]))
        elif kind is Arrive:
            fields["fetch"] = self._steps[record["fetch"]]
        step: Step = kind(**fields)
        return step
