"""Prints legal loops as C. What differs between its dialects is in a `Dialect`."""

import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import attrs
import numpy as np

from schedules import dtypes, loops
from schedules.dtypes import INDEX
from schedules.loops import TRUE, ZERO, Address, Buffer, Call, Const, Expr, Load, Var
from schedules.te import Intrinsic
from targets.codegen.legalize import stored_type
from targets.codegen.names import Identifiers
from targets.codegen.snippets import Snippets

SCALAR_SNIPPETS = Path(__file__).with_name("scalars.h")
"""The file of the scalar functions that every dialect needs."""

_SYMBOLS = {"quotient": "/", "modulo": "%", "shl": "<<", "shr": ">>"} | {
    name: operation.symbol
    for name, operation in loops.OPERATIONS.items()
    if operation.symbol not in ("", "//", "%", "<<", ">>")
}
# Lower binds more loosely. Operators that readers mix up share a level, and so get parentheses.
_CHOICE, _BITWISE, _COMPARISON, _SUM, _PRODUCT, _PREFIX, _ATOM = range(7)
_LEVELS = {"+": _SUM, "-": _SUM, "*": _PRODUCT, "/": _PRODUCT, "%": _PRODUCT}
_LEVELS |= dict.fromkeys(("<", "<=", "==", "!="), _COMPARISON)
_CAN_OVERFLOW = ("add", "subtract", "multiply", "negative", "shl")
_NAMED_BY_OPERAND = ("any", "bits", "narrow_half", "narrow_bfloat")


@attrs.frozen(kw_only=True)
class Dialect:
    """How one dialect of C spells what differs between them."""

    snippets: Snippets
    """Its scalar types, its maths library, and the small functions that it has."""
    boolean: str = "bool"
    """The type of a condition."""
    infinity: str
    """An expression for a float32 infinity."""
    nan: str
    """An expression for a float32 NaN."""
    unroll: str = "#pragma unroll"
    """Stands before a loop of ``{trips}`` trips."""
    most_unrolled: float = math.inf
    """The statements that nested unrolled loops may become. Past it, the outer ones stay loops."""
    restrict: str = "restrict"
    """The qualifier of a pointer that aliases no other."""
    scopes: Mapping[str, str] = attrs.field(factory=dict)
    """The qualifier of a pointer into each scope of memory that needs one."""
    arrays: Mapping[str, str] = attrs.field(factory=dict)
    """The declaration of the array ``{}`` in each scope that needs more than that."""
    barrier: str = ""
    """The statement that waits for a block's threads."""
    words: Mapping[int, str] = attrs.field(factory=dict)
    """The types of 4, 8 and 16 bytes through which any others may be copied. A GPU's accesses are then widened.

    That also needs the snippet ``misalignment``, which gives the address of a global pointer modulo 16.
    """
    prelude: tuple[str, ...] = ()
    """What stands before all else."""


def suffix(dtype: str) -> str:
    """The short name of a type in snippets, such as ``f32`` or ``u8x16``."""
    lanes = dtypes.lanes(dtype)
    return f"{dtype[0]}{dtypes.bits(dtype)}{f'x{lanes}' if lanes > 1 else ''}"


def function_name(node: Call) -> tuple[str, str]:
    """The name of the snippet for an operation, and the dtype that picks its instance."""
    return node.op, node.operands[0].dtype if node.op in _NAMED_BY_OPERAND else node.dtype


def indented(lines: Iterable[str]) -> Iterator[str]:
    """`lines`, one level further in."""
    return (f"  {line}" for line in lines)


def braced(head: str, lines: Iterable[str]) -> list[str]:
    """The lines of ``head { lines }``."""
    return [f"{head} {{".lstrip(), *indented(lines), "}"]


def signature(head: str, parameters: Iterable[str]) -> str:
    """A function's head with its parameters, on several lines if it is long."""
    listed = list(parameters)
    fits = len(head) + sum(len(parameter) + 2 for parameter in listed) < 110
    return f"{head}({', '.join(listed)})" if fits else f"{head}(\n    " + ",\n    ".join(listed) + ")"


def translation_unit(dialect: Dialect, functions: Iterable[str]) -> str:
    """`functions`, after the snippets that they use."""
    body = "\n\n".join(dict.fromkeys(functions))
    return "\n\n".join([*dialect.prelude, *dialect.snippets.used_by(body), body]) + "\n"


class Printer:
    """Prints the statements of one kernel. A back end adds its own kinds of loop by overriding `loop`."""

    def __init__(self, dialect: Dialect, *, index_type: str = "int64") -> None:
        self.dialect, self.index_type = dialect, index_type
        self.names = Identifiers()
        """Called with a variable or a buffer, it gives a distinct identifier."""
        self.scalars: set[Buffer] = set()
        """Local buffers of one element, which are plain variables."""
        self.routines: dict[str, None] = {}
        """The text of each intrinsic that was called."""

    def type(self, dtype: str) -> str:
        """The dialect's name for `dtype`."""
        if dtype == "bool":
            return self.dialect.boolean
        name = self._suffix(dtype)
        return self.dialect.snippets.scalar_types.get(name, name)

    def pointer(self, buffer: Buffer, *, is_written: bool) -> str:
        """The type of a pointer to the elements of `buffer`."""
        scope = self.dialect.scopes.get(buffer.scope, "")
        return f"{scope} {'' if is_written else 'const '}{self.type(stored_type(buffer.dtype))} *".lstrip()

    def block(self, block: loops.Block) -> list[str]:
        """The lines of some statements."""
        return [line for statement in block for line in self.statement(statement)]

    def statement(self, statement: loops.Statement) -> list[str]:
        """The lines of one statement."""
        match statement:
            case loops.Store(buffer, index, value, mask):
                if dtypes.lanes(value.dtype) <= dtypes.lanes(buffer.dtype):
                    return [f"{self._element(buffer, index)} = {self.text(value)};"]
                operands = (Address(buffer, index), value, *([] if mask is TRUE else [mask]))
                return [f"{self._call('store' if mask is TRUE else 'store_masked', value.dtype, operands)};"]
            case loops.Evaluate(Call("barrier")):
                return [f"{self.dialect.barrier};"]
            case loops.Evaluate(Call("copy", (Address() as to, Address() as source, Const(nbytes)))):
                if self._has(snippet := f"store_{to.buffer.scope}{nbytes}", "uint32"):
                    return [f"{snippet}_u32({self.text(to)}, {self._word(source, nbytes)});"]
                return [f"{self._word(to, nbytes)} = {self._word(source, nbytes)};"]
            case loops.Evaluate(Call(_, operands), _, Intrinsic() as intrinsic):
                return [f"{self._routine(intrinsic, operands)}({', '.join(map(self.text, operands))});"]
            case loops.Evaluate(value):
                return [f"{self.text(value)};"]
            case loops.Let(variable, value):
                return [f"{self.type(variable.dtype)} {self.names.declare(variable)} = {self.text(value)};"]
            case loops.Allocate(buffer) if buffer.scope == "local" and buffer.length == 1:
                self.scalars.add(buffer)
                return [f"{self.type(stored_type(buffer.dtype))} {self.names.declare(buffer)};"]
            case loops.Allocate(buffer):
                array = f"{self.type(stored_type(buffer.dtype))} {self.names.declare(buffer)}[{max(buffer.length, 1)}]"
                is_of_vectors = dtypes.lanes(buffer.dtype) > 1  # Their type aligns them.
                form = "{}" if is_of_vectors else self.dialect.arrays.get(buffer.scope, "{}")
                return [f"{form.format(array)};"]
            case loops.If(condition, then, otherwise):
                lines = braced(f"if ({self.text(condition)})", self.block(then))
                return [*lines[:-1], *braced("} else", self.block(otherwise))] if otherwise else lines
        assert isinstance(statement, loops.For)
        return self.loop(statement)

    def loop(self, loop: loops.For) -> list[str]:
        """The lines of a loop, with the pragma that its kind asks for."""
        pragma = []
        if loop.kind == "unrolled" and (trips := _unrolled_trips(loop, self.dialect.most_unrolled)[0]):
            pragma = [self.dialect.unroll.format(trips=trips)]
        return [*pragma, *self.counted(loop, self.text(loop.start), self.bound(loop.stop))]

    def bound(self, stop: Expr) -> str:
        """The text of a loop's end, to stand after ``<``."""
        return self.text(stop, _SUM)

    def counted(self, loop: loops.For, start: str, stop: str, step: str = "++") -> list[str]:
        """The lines of a plain ``for`` with the body of `loop`, between these bounds."""
        name = self.names(loop.variable)
        head = f"for ({self.type(INDEX)} {name} = {start}; {name} < {stop}; {name}{step})"
        return braced(head, self.block(loop.body))

    def text(self, value: Expr, level: int = _CHOICE) -> str:
        """The text of `value`, in parentheses if it binds more loosely than `level`. Name its shared parts first."""
        text, own = self._spelled(value)
        return f"({text})" if own < level else text

    def _suffix(self, dtype: str) -> str:
        return suffix(self.index_type if dtype == INDEX else dtype)

    def _element(self, buffer: Buffer, index: Expr) -> str:
        return self.names(buffer) if buffer in self.scalars else f"{self.names(buffer)}[{self.text(index)}]"

    def _word(self, address: Address, nbytes: int) -> str:
        pointer = (
            f"{self.dialect.scopes.get(address.buffer.scope, '')} {self.dialect.words[nbytes]} *".lstrip()
        )
        return f"*({pointer}){self.text(address)}"

    def _has(self, snippet: str, dtype: str) -> bool:
        return self.dialect.snippets.has(snippet, self._suffix(dtype))

    def _call(self, name: str, dtype: str, operands: Iterable[Expr]) -> str:
        snippets, instance = self.dialect.snippets, self._suffix(dtype)
        function = f"{name}_{instance}" if snippets.has(name, instance) else snippets.libm(name, instance)
        return f"{function}({', '.join(map(self.text, operands))})"

    def _routine(self, intrinsic: Intrinsic, operands: Sequence[Expr]) -> str:
        buffers = [operand.buffer for operand in operands if isinstance(operand, Address)]
        name = f"intrinsic_{intrinsic.name}_{''.join(buffer.scope[0] for buffer in buffers)}"
        parameters = []
        for tensor, buffer in zip((intrinsic.output, *intrinsic.inputs), buffers, strict=True):
            parameters.append(self.pointer(buffer, is_written=tensor is intrinsic.output) + tensor.name)
            parameters += [f"{self.type('int64')} {tensor.name}_stride{axis}" for axis in range(tensor.ndim)]
        head = signature(f"{self.dialect.snippets.inline} void {name}", parameters)
        body = "\n".join(braced(head, textwrap.dedent(intrinsic.code).strip().splitlines()))
        self.routines.update(dict.fromkeys(filter(None, [textwrap.dedent(intrinsic.prelude).strip(), body])))
        return name

    def _cast(self, dtype: str, text: str) -> tuple[str, int]:
        return f"({self.type(dtype)}){text}", _PREFIX

    def _spelled(self, node: Expr) -> tuple[str, int]:
        is_vector = dtypes.lanes(node.dtype) > 1
        match node:
            case Const():
                return self._constant(node)
            case Var():
                return self.names(node), _ATOM
            case Address(buffer) if node.index is ZERO and buffer not in self.scalars:
                return self.names(buffer), _ATOM
            case Address(buffer):
                return f"&{self._element(buffer, node.index)}", _PREFIX
            case Load(buffer) if is_vector and node.dtype != buffer.dtype:
                operands = (Address(buffer, node.index), *([] if node.mask is TRUE else [node.mask]))
                return self._call("load" if node.mask is TRUE else "load_masked", node.dtype, operands), _ATOM
            case Load(buffer) if node.mask is TRUE:
                return self._element(buffer, node.index), _ATOM
            case Load(buffer):
                return f"{self.text(node.mask, _BITWISE)} ? {self._element(buffer, node.index)} : 0", _CHOICE
            case Call("divide" | "select" as op) if not is_vector and self._has(op, node.dtype):
                pass  # The dialect cannot rely on C's own operator.
            case Call("select", (condition, a, b)) if condition.dtype == "bool":
                text = f"{self.text(condition, _BITWISE)} ? {self.text(a, _BITWISE)} : {self.text(b)}"
                if isinstance(a, Const) and isinstance(b, Const) and dtypes.is_integer(node.dtype):
                    return self._cast(node.dtype, f"({text})")  # C would take both for int.
                return text, _CHOICE
            case Call("cast", (value,)) if is_vector:
                return f"__builtin_convertvector({self.text(value)}, {self.type(node.dtype)})", _ATOM
            case Call("cast" | "reinterpret" as op, (value,)):
                if op == "cast" and self._suffix(value.dtype) == "i32" and self._has("widen_int", node.dtype):
                    return self._call("widen_int", node.dtype, (value,)), _ATOM
                return self._cast(node.dtype, self.text(value, _PREFIX))
            case Call("vector", lanes):
                return f"({self.type(node.dtype)}){{{', '.join(map(self.text, lanes))}}}", _PREFIX
            case Call("lane", (vector, lane)):
                return f"{self.text(vector, _ATOM)}[{self.text(lane)}]", _ATOM
            case Call(op) if op in _SYMBOLS:
                return self._operator(node)
        assert isinstance(node, Call)
        return self._call(*function_name(node), node.operands), _ATOM

    def _operator(self, node: Call) -> tuple[str, int]:
        symbol, dtype, operands = _SYMBOLS[node.op], node.dtype, node.operands
        if dtype == "bool":
            symbol = {"&": "&&", "|": "||", "~": "!"}.get(symbol, symbol)
        level = _PREFIX if len(operands) == 1 else _LEVELS.get(symbol, _BITWISE)
        is_data = dtypes.is_integer(dtype) and dtype != INDEX and dtypes.lanes(dtype) == 1
        is_narrow = is_data and dtypes.bits(dtype) < 32
        overflows = is_narrow or (is_data and not dtypes.is_unsigned(dtype))
        if overflows and node.op in _CAN_OVERFLOW:
            unsigned = f"uint{max(dtypes.bits(dtype), 32)}"
            parts = [self._cast(unsigned, self.text(operand, _PREFIX))[0] for operand in operands]
            is_narrow = True
        elif len(operands) == 1:
            parts = [self.text(operands[0], _ATOM)]
        else:
            a, b = _without_splat(operands)
            repeats = level >= _SUM or (isinstance(a, Call) and a.op == node.op and level == _BITWISE)
            least = _PRODUCT if level == _BITWISE and symbol not in ("&&", "||") else level + 1
            parts = [self.text(a, level if repeats else least), self.text(b, least)]
        text = f"{symbol}{parts[0]}" if len(parts) == 1 else f" {symbol} ".join(parts)
        return self._cast(dtype, f"({text})") if is_narrow else (text, level)

    def _constant(self, node: Const) -> tuple[str, int]:
        value, dtype = node.value, node.dtype
        if dtypes.is_float(dtype) and not math.isfinite(value):
            text = self.dialect.nan if value != value else ("-" if value < 0 else "") + self.dialect.infinity
            return (text, _PREFIX) if dtype == "float32" else self._cast(dtype, text)
        if dtypes.is_float(dtype) and value == 0 and self._has("zero", dtype):
            text = ("-" if math.copysign(1, value) < 0 else "") + self._call("zero", dtype, ())
        elif dtypes.is_float(dtype):
            text = f"{np.float32(value)!s}f" if dtype == "float32" else repr(value)
        elif value in (-(2**31), -(2**63)):
            return f"{value + 1} - 1", _SUM  # Its negation is no literal of the same type.
        else:
            text = f"{int(value)}{'u' if dtype in ('uint32', 'uint64') else ''}"
        return text, _PREFIX if text.startswith("-") else _ATOM


def _without_splat(operands: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """C spreads a scalar across a vector's lanes itself, if the scalar is surely of the right type."""
    for place in (1, 0):
        match operands[place]:
            case Call("splat", (scalar,)) if isinstance(scalar, Const) or dtypes.is_float(scalar.dtype):
                return (operands[0], scalar) if place else (scalar, operands[1])
    return operands


def _unrolled_trips(statement: loops.Statement, most: float) -> tuple[int, int]:
    """How often the compiler is told to repeat it, or 0 for not at all; and how many statements it then is."""
    inner = [nested for block in statement.blocks for nested in block]
    size = sum(_unrolled_trips(nested, most)[1] for nested in inner)
    match statement:
        case loops.For(kind="unrolled", start=Const(value=start), stop=Const(value=stop)):
            trips = int(stop - start)
            kinds = (node.kind for node in loops.statements(statement.body) if isinstance(node, loops.For))
            if trips * size <= most or "unrolled" not in kinds:
                return trips, trips * size
    return 0, 1 + size
