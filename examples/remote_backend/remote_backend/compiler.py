"""Translates loops into NumPy. The trips of a parallel loop are the lanes of arrays, and branches are masks."""

import marshal
import math
import re
import sys
from collections.abc import Iterator
from typing import Any

from schedules import loops
from schedules.loops import Allocate, Buffer, Call, Const, Expr, For, If, Let, Load, Store, Var, walk
from targets import Compiler, UnsupportedError

_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_TYPES = {"index": "int64", "real": "float64"} | {name: name for name in ("bool", "float32", *_INTEGERS)}
_OPERATIONS = {
    "add": "{} + {}", "subtract": "{} - {}", "multiply": "{} * {}", "divide": "{} / {}", "negative": "-{}",
    "floor_divide": "{} // {}", "remainder": "{} % {}", "less": "{} < {}", "less_equal": "{} <= {}",
    "equal": "{} == {}", "not_equal": "{} != {}", "and": "{} & {}", "or": "{} | {}", "xor": "{} ^ {}", "not": "~{}",
    "minimum": "np.minimum({}, {})", "maximum": "np.maximum({}, {})", "select": "np.where({}, {}, {})",
    "cast": "{}.astype({dtype})", "reinterpret": "{}.view({dtype})",
    **{name: f"np.{name}({{}})" for name in ("abs", "floor", "ceil", "sqrt", "exp", "log", "tanh")},
}  # fmt: skip


class RemoteCompiler(Compiler):
    identity = f"bytecode of Python {sys.version}"

    def generate(self, program: loops.Program) -> str:
        return "".join(f"{line}\n" for kernel in program.kernels for line in _Translator().kernel(kernel))

    def compile(self, source: str) -> bytes:
        try:
            return marshal.dumps(compile(source, "<remote kernel>", "exec"))
        except SyntaxError as error:  # Python nests only so many loops.
            raise UnsupportedError(f"The worker cannot run this kernel: {error.msg}.") from error


def _type(dtype: str) -> str:
    if dtype not in _TYPES:
        raise UnsupportedError(f"The worker has no {dtype}.")
    return f"np.{_TYPES[dtype]}"


class _Translator:
    def __init__(self) -> None:
        self._names: dict[object, str] = {}

    def name(self, thing: Any, label: str = "") -> str:
        word = re.sub("[^A-Za-z]+", "_", label or thing.name)  # A user's name is any text.
        return self._names.setdefault(thing, f"{word}_{len(self._names)}")

    def kernel(self, kernel: loops.Kernel) -> Iterator[str]:
        yield f"def {kernel.name}({', '.join(map(self.name, kernel.parameters))}):"
        for parameter in kernel.parameters:
            yield f"    {self.name(parameter)} = {self.name(parameter)}.astype({_type(parameter.dtype)})"
        yield from self.block(kernel.body, "np.True_", None)

    def block(self, block: loops.Block, on: str, lanes: str | None) -> Iterator[str]:
        """`on` names the mask of the lanes that take part, and `lanes` the parallel loop's variable."""
        return (f"    {line}" for line in [*self.statements(block, on, lanes)] or ["pass"])

    def statements(self, block: loops.Block, on: str, lanes: str | None) -> Iterator[str]:
        name, value, mask = self.name, self.value, self.name(object(), "on")
        for statement in block:
            match statement:
                case Store(buffer, index, stored):
                    yield from self.steps(index, stored)
                    yield f"{name(buffer)}.store({value(index)}, {value(stored)}, {on})"
                case Let(variable, named):
                    yield from self.steps(named)
                    yield f"{name(variable)} = {value(named)}"
                case Allocate(Buffer(scope="local", strides=None) as buffer):
                    size = math.prod(map(int, buffer.shape))
                    yield f"{name(buffer)} = local({size}, {_type(buffer.dtype)}, {lanes})"
                case If(condition, then, otherwise):
                    yield from self.steps(condition)
                    yield f"{mask} = {on} & {value(condition)}"
                    yield f"if {mask}.any():"
                    yield from self.block(then, mask, lanes)
                    if otherwise:
                        yield f"if ({mask} := {on} & ~{mask}).any():"
                        yield from self.block(otherwise, mask, lanes)
                case For(variable, start, stop, body, "parallel") if lanes is None:
                    yield from self.steps(start, stop)
                    yield f"for {name(variable)} in batches({value(start)}, {value(stop)}):"
                    yield from self.block(body, on, name(variable))
                case For(variable, start, stop, body, "serial" | "unrolled" | "vectorized" | "parallel"):
                    yield from self.steps(start, stop)
                    yield f"for {name(variable)}, {mask} in trips({value(start)}, {value(stop)}, {on}):"
                    yield from self.block(body, mask, lanes)
                case _:
                    raise UnsupportedError(
                        f"The worker cannot run this {type(statement).__name__} statement."
                    )

    def steps(self, *roots: Expr) -> Iterator[str]:
        """Computes each operation once, after its operands."""
        for node in walk(*roots):
            operands, dtype = [self.value(operand) for operand in node.operands], _type(node.dtype)
            match node:
                case Load(buffer):
                    yield f"{self.value(node)} = {self.name(buffer)}.load({', '.join(operands)})"
                case Call(op) if op in _OPERATIONS:
                    yield f"{self.value(node)} = {_OPERATIONS[op].format(*operands, dtype=dtype)}"
                case _ if not isinstance(node, Const | Var):
                    raise UnsupportedError(f"The worker has no {getattr(node, 'op', node)}.")

    def value(self, node: Expr) -> str:
        if isinstance(node, Const):
            return f"{_type(node.dtype)}({node.value})"
        return self.name(node, "" if isinstance(node, Var) else "t")
